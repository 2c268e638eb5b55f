//! Plans few rounds that cross every cable that the routes use.

use std::collections::HashSet;

use super::Wiring;
use crate::Link;

/// What two links of one round must not share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Resource {
    Port { host: usize, rail: usize },
    Cable { cable: usize, from_end: usize },
}

impl Wiring {
    /// Adds links until the routes of these rails have no uncrossed cable, and deals them all into
    /// rounds in which no two share a port or a cable.
    pub(crate) fn quick_rounds(&self, rails: &[usize], mut links: Vec<Link>) -> Vec<Vec<Link>> {
        let mut crossed: HashSet<_> = links.iter().flat_map(|&link| self.resources(link)).collect();
        for &rail in rails {
            let leaves = Vec::from_iter(self.hosts_by_leaf(rail).into_values());
            let mut uses = vec![0; self.adapters[rail].len()];
            // A route depends on the leaf at which it starts, and on the host at which it ends.
            for shift in 1..leaves.len() {
                for (index, senders) in leaves.iter().enumerate() {
                    for &to in &leaves[(index + shift) % leaves.len()] {
                        let mut is_new = false;
                        self.follow(Link { rail, from: senders[0], to }, |cable, from_end| {
                            is_new |= !crossed.contains(&Resource::Cable { cable, from_end });
                        });
                        let least_used =
                            senders.iter().filter(|_| is_new).min_by_key(|&&h| uses[h]);
                        let Some(&from) = least_used else { continue };
                        (uses[from], uses[to]) = (uses[from] + 1, uses[to] + 1);
                        let link = Link { rail, from, to }.unordered();
                        crossed.extend(self.resources(link));
                        links.push(link);
                    }
                }
            }
        }
        let mut rounds = Vec::<(HashSet<Resource>, Vec<Link>)>::new();
        for link in links {
            let needs = self.resources(link);
            let free = rounds.iter().position(|(used, _)| !needs.iter().any(|n| used.contains(n)));
            let index = free.unwrap_or(rounds.len());
            rounds.resize_with(rounds.len().max(index + 1), Default::default);
            rounds[index].0.extend(needs);
            rounds[index].1.push(link);
        }
        rounds.into_iter().map(|(_, links)| links).collect()
    }

    fn resources(&self, link: Link) -> Vec<Resource> {
        let mut resources = Vec::new();
        for link in [link, link.reversed()] {
            resources.push(Resource::Port { host: link.from, rail: link.rail });
            self.follow(link, |cable, from_end| {
                resources.push(Resource::Cable { cable, from_end })
            });
        }
        resources
    }
}
