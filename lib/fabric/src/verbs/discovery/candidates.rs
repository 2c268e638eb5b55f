//! Ranks the ways from this host's ports to a peer's. Both ends compute the same list.

use crate::Result;
use crate::verbs::path::{are_near, gid_pairs};
use crate::verbs::{Network, Path, Port};
use fabbench_inventory::{Inventory, PortFilter, default_root};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::sync::LazyLock;

/// More than two hosts of 32 ports with two addresses each have.
const MAX_CANDIDATES: usize = 4096;

/// A port that a rank could use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offered {
    pub(super) port: Port,
    /// Its class on its host, from 0 for the compute fabric.
    pub(super) class: usize,
}

/// Gives ports their classes, which tell compute ports from storage ports of the same rate.
pub(super) fn classify(ports: Vec<Port>) -> Vec<Offered> {
    static CLASSES: LazyLock<Vec<fabbench_inventory::PortClass>> =
        LazyLock::new(|| Inventory::read(&default_root()).port_classes(&PortFilter::default()));
    let class_of = |port: &Port| {
        let is_it = |device: &str, number| device == port.device && number == port.number;
        let class = CLASSES.iter().position(|c| c.ports.iter().any(|p| is_it(&p.device, p.port)));
        class.unwrap_or(CLASSES.len())
    };
    let has_choice = ports.len() > 1;
    let offer = |port| Offered { class: if has_choice { class_of(&port) } else { 0 }, port };
    ports.into_iter().map(offer).collect()
}

/// Hardware comes before software, and then the rate of the slower end decides.
pub(super) type Speed = (bool, Option<u64>);

/// One way to a peer.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    /// The places of its ports in this end's offer and in the peer's.
    pub(super) own: usize,
    pub(super) far: usize,
    pub(super) path: Path,
    pub(super) speed: Speed,
    /// The sum of its ports' classes.
    pub(super) class: usize,
}

/// The place of a port in its offer, and the index of one of its GIDs if the path needs one.
pub(super) type End = (usize, Option<u8>);

impl Candidate {
    /// This rank's end, and the peer's.
    pub(super) fn ends(&self) -> (End, End) {
        let (own, far) = self.path.gids.map(|(own, far)| (own.index, far.index)).unzip();
        ((self.own, own), (self.far, far))
    }
}

/// All ways between two offers: the fastest first, then the compute fabric, then ports that seem to
/// share a subnet. Never none. Exactly one of the two ends `leads`.
pub(super) fn candidates(
    mine: &[Offered],
    theirs: &[Offered],
    leads: bool,
) -> Result<Vec<Candidate>> {
    let mut ranked = Vec::new();
    for (own, one) in mine.iter().enumerate() {
        for (far, other) in theirs.iter().enumerate() {
            let (a, b) = (&one.port, &other.port);
            let Ok(path) = Path::between(a, b, leads) else { continue };
            let speed = (!a.software && !b.software, a.line_rate.min(b.line_rate));
            let addresses = match gid_pairs(a, b, leads) {
                pairs if a.network == Network::InfiniBand || pairs.is_empty() => vec![path.gids],
                pairs => pairs.into_iter().map(Some).collect(),
            };
            let class = one.class + other.class;
            for (choice, gids) in addresses.into_iter().enumerate() {
                let ends = gids.or_else(|| Some((*a.gids.first()?, *b.gids.first()?)));
                // Every Ethernet link has the same link-local prefix, so that proves nothing.
                let near = ends.is_some_and(|(x, y)| {
                    (a.network == Network::InfiniBand || !x.is_link_local()) && are_near(&x, &y)
                });
                let (first, second) = if leads { (own, far) } else { (far, own) };
                let kind = (Reverse(speed), class, Reverse((a.network, near)));
                let order = (kind, first, first.abs_diff(second), second, choice);
                ranked.push((
                    order,
                    Candidate { own, far, path: Path { gids, ..path }, speed, class },
                ));
            }
        }
    }
    if ranked.is_empty() {
        Path::between(&mine[0].port, &theirs[0].port, leads)?;
    }
    ranked.sort_by_key(|(order, _)| *order);
    Ok(ranked.into_iter().map(|(_, candidate)| candidate).take(MAX_CANDIDATES).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::port::tests::port;

    fn roce(name: &str, gigabits: u64, class: usize, gids: &[&str]) -> Offered {
        Offered { port: port(name, Network::Roce, gigabits, gids), class }
    }

    /// The candidates as `a0>b1`, once both ends are seen to agree on them.
    fn ranking(one: &[Offered], other: &[Offered]) -> Vec<String> {
        let (here, there) =
            (candidates(one, other, true).unwrap(), candidates(other, one, false).unwrap());
        let mirrored = there.iter().map(|c| (c.far, c.own, c.path.gids.map(|(x, y)| (y, x))));
        assert!(here.iter().map(|c| (c.own, c.far, c.path.gids)).eq(mirrored));
        let name =
            |c: &Candidate| format!("{}>{}", one[c.own].port.device, other[c.far].port.device);
        here.iter().map(name).collect()
    }

    #[test]
    fn a_routed_fast_port_beats_a_management_port_in_the_peers_subnet_and_slower_infiniband() {
        let host = |fast, management| {
            let slow =
                Offered { port: port("ib", Network::InfiniBand, 100, &["fe80::1"]), class: 1 };
            [slow, roce("mgmt", 25, 2, &[management]), roce("fast", 400, 0, &[fast])]
        };
        let order = ranking(&host("10.1.1.1", "10.0.0.1"), &host("10.1.2.1", "10.0.0.2"));
        assert_eq!(order[..2], ["fast>fast", "ib>ib"]);
    }

    #[test]
    fn at_one_rate_the_compute_class_and_then_a_shared_subnet_decide() {
        let one = [roce("a0", 100, 0, &["10.1.0.1"]), roce("a1", 100, 0, &["10.2.0.1"])];
        let crossed = [roce("b0", 100, 0, &["10.2.0.2"]), roce("b1", 100, 0, &["10.1.0.2"])];
        assert_eq!(ranking(&one, &crossed), ["a0>b1", "a1>b0", "a0>b0", "a1>b1"]);
        let host = |store, gpu| [roce("store", 400, 1, &[store]), roce("gpu", 400, 0, &[gpu])];
        let order = ranking(&host("10.0.0.1", "10.1.1.1"), &host("10.0.0.2", "10.1.2.1"));
        assert_eq!(order[0], "gpu>gpu");
    }

    #[test]
    fn every_routable_address_is_tried_and_no_link_local_one() {
        let one = [roce("a", 100, 0, &["fe80::1", "10.8.1.1", "10.100.1.1"])];
        let other = [roce("b", 100, 0, &["10.100.2.1", "fe80::2", "10.8.2.1"])];
        assert_eq!(ranking(&one, &other).len(), 4);
    }
}
