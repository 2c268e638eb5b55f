//! Decides which ports of different hosts form a rail: those that reached each other, and where
//! that leaves a choice, those at the same place in the order of names.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use fabbench_doctor::{Host, are_direct_cables};
use fabbench_inventory::PortState;
use itertools::Itertools;

use super::find::{Name, Network};

/// Each rail's port by host.
type Rails = Vec<Vec<Option<Name>>>;

/// A port, and what says where it belongs.
pub(super) struct Member {
    pub host: usize,
    pub name: Name,
    rail_by_name: usize,
    /// Ports with the same number reach each other.
    reaches: Option<usize>,
}

/// The rails, and the ports that are on none: without a switch, those whose cables lead nowhere.
pub(super) fn align(network: &Network, known: &[Option<&Host>]) -> (Rails, Vec<Member>) {
    let named = by_name(network, known);
    let mut rails = vec![vec![None; known.len()]; named.len()];
    let (mut linked, mut rest) = (Vec::new(), Vec::new());
    for (rail_by_name, names) in named.into_iter().enumerate() {
        for (host, name) in names.into_iter().enumerate() {
            let Some(name) = name else { continue };
            let reaches = known[host].and_then(|host| *host.networks.get(&name)?);
            let list = if reaches.is_some() { &mut linked } else { &mut rest };
            list.push(Member { host, name, rail_by_name, reaches });
        }
    }
    let is_direct = are_direct_cables(linked.iter().filter_map(|p| Some((p.host, p.reaches?))));
    let groups = linked.into_iter().into_group_map_by(|port| port.reaches).into_iter();
    let groups = groups.sorted_by_key(|(number, ports)| (Reverse(ports.len()), *number));
    if is_direct {
        let cable = |(_, ends): (_, Vec<Member>)| {
            let mut rail = vec![None; known.len()];
            ends.into_iter().for_each(|end| rail[end.host] = Some(end.name));
            rail
        };
        return (groups.map(cable).collect(), rest);
    }
    // Two groups that reach different ports may share a rail. It is then tested as one, which
    // shows whether a fault divides it.
    for (_, ports) in groups {
        let own = choose_rails(&mut rails, &ports);
        let left = place(&mut rails, ports, &own);
        rest.extend(left);
    }
    while !rest.is_empty() {
        let all = Vec::from_iter(0..rails.len());
        rest = place(&mut rails, rest, &all);
        rails.push(vec![None; known.len()]);
    }
    rails.retain(|rail| rail.iter().any(Option::is_some));
    (rails, Vec::new())
}

/// As many free rails as a usual host has ports in this group: those that most names point to.
fn choose_rails(rails: &mut Rails, ports: &[Member]) -> Vec<usize> {
    let counts = ports.iter().counts_by(|port| port.host).into_values().sorted().collect_vec();
    let (usual, hosts) =
        (counts[(counts.len() - 1) / 2], BTreeSet::from_iter(ports.iter().map(|p| p.host)));
    let votes = ports.iter().counts_by(|port| port.rail_by_name);
    let free =
        (0..rails.len()).filter(|&rail| hosts.iter().all(|&host| rails[rail][host].is_none()));
    let mut chosen = free.sorted_by_key(|rail| Reverse(votes.get(rail))).take(usual).collect_vec();
    while chosen.len() < usual {
        chosen.push(rails.len());
        rails.push(vec![None; rails[0].len()]);
    }
    chosen
}

/// Puts each port on one of these rails, if possible that of its name. Returns those that do not fit.
fn place(rails: &mut Rails, mut ports: Vec<Member>, allowed: &[usize]) -> Vec<Member> {
    for needs_name in [true, false] {
        ports.retain(|port| {
            let fits = |&&rail: &&usize| {
                rails[rail][port.host].is_none() && (rail == port.rail_by_name || !needs_name)
            };
            let rail = allowed.iter().find(fits);
            rail.map(|&rail| rails[rail][port.host] = Some(port.name.clone())).is_none()
        });
    }
    ports
}

/// A host's nth port, by name, is on the nth rail. A port that is down does not shift the others.
fn by_name(network: &Network, known: &[Option<&Host>]) -> Rails {
    // `mlx5_10` comes after `mlx5_9`.
    let by_name = |name: &Name| (name.0.len(), name.clone());
    let sorted = |names: &Vec<Name>| Vec::from_iter(names.iter().cloned().sorted_by_key(by_name));
    let hosts = Vec::from_iter(network.ports.iter().map(sorted));
    let lists = hosts.iter().sorted().dedup_with_count();
    let fullest = lists.max_by_key(|&(count, names)| (names.len(), count, Reverse(names)));
    let fullest = fullest.map(|(_, names)| names.clone()).unwrap_or_default();

    let mut rails = vec![vec![None; hosts.len()]; fullest.len()];
    for (host, names) in hosts.into_iter().enumerate() {
        let Some(Host { inventory, .. }) = known[host] else { continue };
        let mut with_down = names.clone();
        for (device, found) in &inventory.devices {
            let ports = found.ports.iter().filter(|(_, port)| port.state != PortState::Active);
            let is_alike = inventory.board(device) == network.port_type.board;
            with_down.extend(ports.filter(|_| is_alike).map(|(&n, _)| (device.clone(), n)));
        }
        let with_down = sorted(&with_down);
        let order = match names.iter().all(|name| fullest.contains(name)) {
            true => &fullest,
            false if with_down.len() == fullest.len() => &with_down,
            false => &names,
        };
        for (rail, name) in rails.iter_mut().zip(order) {
            rail[host] = names.contains(name).then(|| name.clone());
        }
    }
    rails
}
