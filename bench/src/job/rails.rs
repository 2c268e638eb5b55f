//! Spreads the ranks of a host over its rails.

use super::Job;
use fabbench_inventory::{Interface, UsablePort};
use std::collections::HashSet;

impl Job {
    /// Gives each rank a rail, where a host has several of both and has other hosts to reach.
    pub(super) fn spread_over_rails(&mut self) {
        if !self.transport.uses(Interface::Verbs) || self.hosts.len() < 2 {
            return;
        }
        for host in self.hosts.iter().filter(|host| host.ranks.len() > 1) {
            let ports = self.compute_ports(host.ranks[0]);
            let near = Vec::from_iter(ports.iter().map(|p| host.inventory.cpus_near(&p.device)));
            let allowed = host.ranks.iter().map(|&rank| &self.ranks[rank].allowed_cpus[..]);
            for (&rank, rail) in host.ranks.iter().zip(choose(allowed, &near)) {
                self.ranks[rank].rail = Some(rail).filter(|_| ports.len() > 1);
            }
        }
    }

    /// The best class of the ports that a rank may use.
    pub(super) fn compute_ports(&self, rank: usize) -> Vec<UsablePort> {
        let allowed = self.transport.requirements(self.named_device(rank)).devices;
        let classes = self.host_of(rank).inventory.port_classes(&allowed);
        classes.into_iter().next().map(|class| class.ports).unwrap_or_default()
    }

    /// How many cables the ports of these connected ranks have. Socket Direct has two ports on one.
    pub fn count_cables(&self, ranks: &[usize]) -> usize {
        let cable = |&rank: &usize| {
            let (link, devices) = (self.description(rank), &self.host_of(rank).inventory.devices);
            let adapter = link.and_then(|link| link.adapter()).unwrap_or_default();
            let sharing = devices.get(adapter).into_iter().flat_map(|one| &one.shares_wire_with);
            let first = sharing.map(String::as_str).fold(adapter, Ord::min);
            (self.ranks[rank].host, first, link.and_then(|link| link.port))
        };
        HashSet::<_>::from_iter(ranks.iter().map(cable)).len()
    }
}

/// For each rank, given as the CPUs that it may use, the least used of the ports near those. The
/// numbers count on round the ports, so that they still spread if some port turns out not to work.
fn choose<'a>(allowed: impl Iterator<Item = &'a [usize]>, near: &[&[usize]]) -> Vec<usize> {
    let mut users = vec![0; near.len()];
    let choice = |allowed: &[usize]| {
        let is_far = |port: usize| !near[port].iter().any(|cpu| allowed.contains(cpu));
        let port = (0..near.len()).min_by_key(|&port| (is_far(port), users[port]))?;
        users[port] += 1;
        Some(port + near.len() * (users[port] - 1))
    };
    allowed.map_while(choice).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEAR: [&[usize]; 4] = [&[0, 1], &[0, 1], &[2, 3], &[2, 3]];

    #[test]
    fn ranks_take_the_rails_in_turn() {
        assert_eq!(choose([&[0, 1, 2, 3][..]; 5].into_iter(), &NEAR), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn a_rank_that_its_launcher_has_bound_takes_a_rail_near_its_cpus() {
        let bound: [&[usize]; 5] = [&[2], &[0], &[3], &[1], &[3]];
        assert_eq!(choose(bound.into_iter(), &NEAR), [2, 0, 3, 1, 6]);
    }
}
