//! Tells from a few trials which ports of a job are on one network, and which port a rank prefers.
//!
//! An address takes the network of the one that it reaches on its lower partner. If it reaches none
//! there, it starts a network. So equal networks prove a way, and different ones prove nothing.

use super::candidates::{Candidate, End, Offered};
use super::trial::Trial;
use crate::verbs::Config;
use crate::{Mailbox, Result, receive_mail, send_mail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// A network, by the address that started it: the place of its port on its host, and a hash of it.
/// All ranks of that host give it the same name.
type NetworkId = (usize, u64);

/// Where a rank is in the fabric.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Position {
    /// The addresses that have carried a probe, in order.
    networks: Vec<(End, NetworkId)>,
    /// The port that it uses for every peer that this port reaches.
    preferred: usize,
}

impl Position {
    /// Each of the trials' peers must make the same call.
    pub(super) fn find(
        config: &Config,
        mailbox: &mut dyn Mailbox,
        mine: &[Offered],
        trials: &[Trial],
    ) -> Result<Self> {
        let rank = mailbox.rank();
        // With whether this host starts the network, so that a partner's comes first.
        let mut networks = BTreeMap::<End, (bool, NetworkId)>::new();
        let mut joined = BTreeMap::<(usize, End), Vec<End>>::new();
        for trial in trials {
            let theirs: Vec<(End, NetworkId)> =
                if trial.peer < rank { receive_mail(mailbox, trial.peer)? } else { Vec::new() };
            for (own, far) in trial.proven().map(Candidate::ends) {
                let known = networks.entry(own).or_insert_with(|| (true, new_network(mine, own)));
                if let Some(network) = network_of(&theirs, far) {
                    *known = (*known).min((false, network));
                }
                joined.entry((trial.peer, far)).or_default().push(own);
            }
        }
        // Addresses that reach the same one are on one network.
        for ends in joined.values() {
            let Some(first) = ends.iter().map(|end| networks[end]).min() else { continue };
            networks.extend(ends.iter().map(|&end| (end, first)));
        }
        let networks = Vec::from_iter(networks.into_iter().map(|(end, (_, id))| (end, id)));
        for trial in trials.iter().filter(|trial| trial.peer > rank) {
            send_mail(mailbox, trial.peer, &networks)?;
        }
        Ok(Self { preferred: nth_rail(mine, &networks, config.rail.unwrap_or(0)), networks })
    }

    pub(super) fn shares_network(&self, peer: &Self, way: &Candidate) -> bool {
        let (own, far) = way.ends();
        let network = network_of(&self.networks, own);
        network.is_some() && network == network_of(&peer.networks, far)
    }

    /// The way between the preferred ports, or else from that of the end which `leads`. Both ends
    /// choose the same.
    pub(super) fn best_way<'a>(
        &self,
        peer: &Self,
        ways: &mut dyn Iterator<Item = &'a Candidate>,
        leads: bool,
    ) -> Option<&'a Candidate> {
        ways.min_by_key(|way| {
            let (here, there) = (way.own != self.preferred, way.far != peer.preferred);
            (way.class, if leads { (here, there) } else { (there, here) })
        })
    }
}

fn new_network(mine: &[Offered], (port, gid): End) -> NetworkId {
    let mut hasher = DefaultHasher::new();
    (&mine[port].port, gid).hash(&mut hasher);
    (port, hasher.finish())
}

fn network_of(networks: &[(End, NetworkId)], end: End) -> Option<NetworkId> {
    networks.binary_search_by_key(&end, |(end, _)| *end).ok().map(|place| networks[place].1)
}

/// Counts through the working ports of the best class. They are in the order of their networks,
/// so the nth is on the same rail on every host, whatever its name.
fn nth_rail(mine: &[Offered], networks: &[(End, NetworkId)], n: usize) -> usize {
    let mut ports = BTreeMap::new();
    for &((port, _), (place, _)) in networks {
        ports.entry(port).or_insert((mine[port].class, place, port));
    }
    let mut ports = Vec::from_iter(ports.into_values());
    ports.sort_unstable();
    let best = ports.partition_point(|(class, ..)| *class == ports[0].0);
    n.checked_rem(best).map_or(0, |n| ports[n].2)
}
