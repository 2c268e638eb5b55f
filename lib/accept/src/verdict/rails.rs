//! Whether every host has the ports that the others have, and whether the rails join all hosts.

use std::collections::BTreeSet;

use fabbench_results::text::{self, count};
use itertools::Itertools;

use super::Analysis;
use super::findings::Subject;
use super::ports::PortRemarks;
use crate::layout::Unused;

const SHOWN: usize = 4;

impl Analysis<'_> {
    pub(super) fn judge_rails(&mut self, remarks: &mut PortRemarks) {
        let layout = &self.plan.layout;
        for (why, words) in [
            (Unused::SlowerNetwork, "a slower network beside the compute fabric"),
            (Unused::NoOtherHost, "ports that reach no other host"),
        ] {
            let ports = layout.unused.iter().filter(|unused| unused.2 == why);
            let ports = text::some_of(ports.map(|(_, port, _)| port).unique(), 2 * SHOWN);
            if !ports.is_empty() {
                self.notes.push(format!(
                    "not tested, as {words}: {ports}. --device or a class in the spec adds them"
                ));
            }
        }
        for (host, port, _) in layout.unused.iter().filter(|unused| unused.2 == Unused::DeadCable) {
            self.blame.add(
                Subject::Host(*host),
                format!("the cable of {port} reaches no host of this run"),
            );
        }
        if layout.is_switchless() {
            self.notes.push("the hosts are cabled without a switch, so each cable was tested between its two hosts".into());
        }
        if layout.hosts.len() == 1 {
            return;
        }
        let alive = (0..layout.hosts.len()).filter(|host| !self.evidence.lost.contains_key(host));
        let alive = alive.collect_vec();
        for (rail, ports) in layout.rails.iter().enumerate() {
            if let Ok(host) = ports.members().exactly_one() {
                remarks.problem(
                    (host, rail),
                    "no other host has a matching port (--device leaves it out)",
                );
            }
        }
        for class in layout.rails.iter().map(|rail| rail.class).unique() {
            self.find_missing_ports(&alive, class);
        }
        self.find_islands(&alive);
    }

    /// Hosts are compared by their numbers of ports, since in a ring each has other rails.
    fn find_missing_ports(&mut self, hosts: &[usize], class: Option<usize>) {
        let layout = &self.plan.layout;
        let is_shared = |&rail: &usize| {
            layout.rails[rail].class == class && layout.rails[rail].members().nth(1).is_some()
        };
        let rails = (0..layout.rails.len()).filter(is_shared).collect_vec();
        let dead =
            layout.unused.iter().filter(|unused| class.is_none() && unused.2 == Unused::DeadCable);
        let dead = dead.counts_by(|unused| unused.0);
        let ports = |host: usize| {
            let on_rails = rails.iter().filter(|&&rail| layout.port(host, rail).is_some());
            on_rails.count() + dead.get(&host).unwrap_or(&0)
        };
        let mut unsure = BTreeSet::new();
        for &host in hosts {
            let own = ports(host);
            let fuller = hosts.iter().filter(|&&other| ports(other) > own).collect_vec();
            let Some(&&other) = fuller.first() else { continue };
            let lacking = rails.iter().filter(|&&rail| {
                layout.port(other, rail).is_some() && layout.port(host, rail).is_none()
            });
            let names = text::join(lacking.map(|&rail| layout.rail_name(rail)).unique(), ", ");
            let is_down =
                layout.unused.iter().any(|unused| (unused.0, unused.2) == (host, Unused::Inactive));
            if 2 * fuller.len() + usize::from(is_down) > hosts.len() || own == 0 {
                let words = format!("it has no active port where other hosts have {names}");
                self.blame.add(Subject::Host(host), words);
            } else if self.plan.spec.terms(class).ports_per_host.is_none() {
                unsure.insert(host);
            }
        }
        // A few hosts may be meant to have more ports, or the port may be dead on all the others.
        if let Some(most) =
            hosts.iter().map(|&host| ports(host)).max().filter(|_| !unsure.is_empty())
        {
            let full = hosts.iter().filter(|&&host| ports(host) == most);
            let full = text::some_of(full.map(|&host| &layout.hosts[host]), SHOWN);
            let fewer = text::some_of(unsure.iter().map(|&host| &layout.hosts[host]), SHOWN);
            self.problems.push(format!(
                "there are {} on {full}, and fewer on {fewer}; say which is right with ports_per_host in a spec, or with --device",
                count(most, "active port"),
            ));
        }
    }

    /// Groups of hosts that no chain of compute rails joins were never tested against each other.
    fn find_islands(&mut self, hosts: &[usize]) {
        let layout = &self.plan.layout;
        let mut islands = Vec::<BTreeSet<usize>>::new();
        for rail in layout.rails.iter().filter(|rail| rail.is_compute) {
            let members = BTreeSet::from_iter(rail.members());
            let (joined, apart): (Vec<_>, Vec<_>) =
                islands.into_iter().partition(|island| !island.is_disjoint(&members));
            islands = apart;
            islands.push(joined.into_iter().flatten().chain(members).collect());
        }
        let is_elsewhere = |host: &usize| {
            layout.ports_of(*host).next().is_some()
                && islands.iter().all(|island| !island.contains(host))
        };
        let elsewhere = hosts.iter().copied().filter(is_elsewhere).collect();
        islands.push(elsewhere);
        let living = |island: BTreeSet<usize>| {
            hosts.iter().copied().filter(|h| island.contains(h)).collect_vec()
        };
        let islands = islands.into_iter().map(living).filter(|island| !island.is_empty());
        let mut islands = islands.sorted_by_key(|island| std::cmp::Reverse(island.len()));
        let Some(largest) = islands.next() else { return };
        for island in islands {
            let (subject, words) = match island[..] {
                [host] if largest.len() > 1 => {
                    (Subject::Host(host), "it shares no rail with the other hosts")
                }
                _ => {
                    let (near, far) =
                        (largest.clone().min(island.clone()), largest.clone().max(island));
                    let words =
                        "these hosts share no rail, so no link between them could be tested";
                    (Subject::Between(layout.all_rails(), near, far), words)
                }
            };
            self.blame.add(subject, words);
        }
    }
}
