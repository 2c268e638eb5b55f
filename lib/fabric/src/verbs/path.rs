//! How two ends agree on addresses, MTU and partition. Both run the same pure functions on
//! the same data, and break ties by the order of the end that leads.

use super::port::PARTITION;
use super::{Config, Gid, Network, Port};
use crate::{Error, ErrorKind, Result};
use fabbench_sys::verbs::{ibv_ah_attr, ibv_gid, ibv_global_route, ibv_mtu};
use std::cmp::Reverse;
use std::fmt;

/// The way from a local port to a remote one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// The local port's number.
    pub port: u8,
    /// The remote port's LID.
    pub lid: u16,
    /// The local and the remote GID, where packets need a global route header.
    pub gids: Option<(Gid, Gid)>,
    /// The smaller of the ports' MTUs.
    pub mtu: usize,
    /// The longest message that both ports carry.
    pub max_message: usize,
    /// The local partition key, after its place in the table.
    pub pkey: (u16, u16),
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The traffic class in the global route header.
    pub traffic_class: u8,
    /// The flow label in that header. With 0, the kernel chooses RoCE v2's UDP source port.
    pub flow_label: u32,
}

impl Path {
    /// Chooses the path from `mine` to `theirs`. Exactly one of the two ends `leads`.
    pub fn between(mine: &Port, theirs: &Port, leads: bool) -> Result<Self> {
        if mine.network != theirs.network {
            let cause = format!(
                "port {mine} is {} but the peer's {theirs} is {}",
                mine.network, theirs.network
            );
            return Err(mismatch(cause, "Name devices on one network"));
        }
        let needs_gids = match mine.network {
            Network::Iwarp => false,
            Network::Roce => true,
            Network::InfiniBand => mine.needs_grh || theirs.needs_grh,
        };
        Ok(Self {
            port: mine.number,
            lid: theirs.lid,
            gids: needs_gids.then(|| choose_gids(mine, theirs, leads)).transpose()?,
            mtu: mine.mtu.min(theirs.mtu),
            max_message: mine.max_message.min(theirs.max_message),
            pkey: choose_pkey(mine, theirs, leads)?,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
        })
    }

    /// Takes the service level, the traffic class and the flow label from `config`.
    pub(super) fn apply_settings(&mut self, config: &Config) {
        self.service_level = config.service_level.unwrap_or(0);
        self.traffic_class = config.traffic_class.unwrap_or(0);
        self.flow_label = config.flow_label.unwrap_or(0);
    }

    pub(super) fn address_vector(&self) -> ibv_ah_attr {
        let route = |(mine, theirs): (Gid, Gid)| ibv_global_route {
            dgid: ibv_gid { raw: theirs.address.octets() },
            flow_label: self.flow_label,
            sgid_index: mine.index,
            hop_limit: 64,
            traffic_class: self.traffic_class,
        };
        ibv_ah_attr {
            grh: self.gids.map(route).unwrap_or_default(),
            dlid: self.lid,
            sl: self.service_level,
            is_global: self.gids.is_some().into(),
            port_num: self.port,
            ..Default::default()
        }
    }

    pub(super) fn mtu_code(&self) -> ibv_mtu {
        ibv_mtu(self.mtu.clamp(256, 4096).ilog2() - 7)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { port, lid, mtu, pkey: (index, pkey), service_level, .. } = self;
        write!(
            f,
            "port {port}, MTU {mtu}, pkey {pkey:#06x} at index {index}, SL {service_level}, "
        )?;
        match self.gids {
            Some((mine, theirs)) => {
                write!(f, "from GID {} ({}) to {}, LID {lid}", mine.index, mine.ip(), theirs.ip())
            }
            None => write!(f, "to LID {lid} without a GRH"),
        }
    }
}

/// The bytes that an MTU code stands for.
pub(super) fn mtu_bytes(code: ibv_mtu) -> usize {
    128 << code.0.clamp(1, 5)
}

fn mismatch(cause: String, remedy: &str) -> Error {
    Error::new(ErrorKind::Connect, cause).advise(remedy)
}

/// The pair with the highest score, which must not depend on which end asks.
fn best_pair<'a, T, S: Ord>(
    mine: &'a [T],
    theirs: &'a [T],
    leads: bool,
    score: impl Fn(&T, &T) -> Option<S>,
) -> Option<(&'a T, &'a T)> {
    let pairs = (0..mine.len()).flat_map(|m| (0..theirs.len()).map(move |t| (m, t)));
    let scored = pairs.filter_map(|(m, t)| {
        let order = if leads { (m, t) } else { (t, m) };
        Some((score(&mine[m], &theirs[t])?, Reverse(order), m, t))
    });
    scored.max().map(|(_, _, m, t)| (&mine[m], &theirs[t]))
}

/// Whether two addresses seem to share a subnet. The tables hold no masks.
pub(super) fn are_near(one: &Gid, other: &Gid) -> bool {
    let common = (one.address.to_bits() ^ other.address.to_bits()).leading_zeros();
    common >= if one.ip().is_ipv4() { 96 + 24 } else { 64 }
}

/// The pairs of GIDs that are worth trying, best first: those of the best kind that both ports have.
pub(super) fn gid_pairs(mine: &Port, theirs: &Port, leads: bool) -> Vec<(Gid, Gid)> {
    let kind = |gid: &Gid| match mine.network {
        Network::InfiniBand => Default::default(),
        _ => ((!gid.is_link_local(), gid.roce_v2), gid.ip().is_ipv4()),
    };
    let all = mine.gids.iter().flat_map(|one| theirs.gids.iter().map(move |other| (*one, *other)));
    let mut pairs = Vec::from_iter(all.filter(|(one, other)| kind(one) == kind(other)));
    let best = pairs.iter().map(|(one, _)| kind(one).0).max();
    pairs.retain(|(one, _)| Some(kind(one).0) == best);
    pairs.sort_by_key(|(one, other)| {
        let near = mine.network != Network::InfiniBand && are_near(one, other);
        let indexes = if leads { (one.index, other.index) } else { (other.index, one.index) };
        (Reverse((near, kind(one).1)), indexes)
    });
    pairs
}

fn choose_gids(mine: &Port, theirs: &Port, leads: bool) -> Result<(Gid, Gid)> {
    gid_pairs(mine, theirs, leads).first().copied().ok_or_else(|| {
        let cause = format!(
            "no GID of port {mine} [{}] matches one of the peer's {theirs} [{}] in family, scope and RoCE version",
            mine.listed_gids(),
            theirs.listed_gids()
        );
        mismatch(cause, "Give both interfaces IP addresses of one family")
    })
}

fn choose_pkey(mine: &Port, theirs: &Port, leads: bool) -> Result<(u16, u16)> {
    // Ethernet has no partitions, and some of its drivers no table.
    if mine.network != Network::InfiniBand {
        return Ok(mine.pkeys.first().copied().unwrap_or((0, 0xffff)));
    }
    let talk = |(_, one): &(u16, u16), (_, other): &(u16, u16)| {
        ((one ^ other) & PARTITION == 0 && (one | other) > PARTITION).then_some(())
    };
    best_pair(&mine.pkeys, &theirs.pkeys, leads, talk).map(|(own, _)| *own).ok_or_else(|| {
        let cause = format!(
            "port {mine} [{}] and the peer's {theirs} [{}] share no partition with a full member",
            mine.listed_pkeys(),
            theirs.listed_pkeys()
        );
        mismatch(cause, "Ask the fabric's administrator to put both hosts in one partition")
    })
}

#[cfg(test)]
mod tests {
    use super::super::port::tests::port;
    use super::*;

    fn roce(gids: &[&str]) -> Port {
        port("roce", Network::Roce, 25, gids)
    }

    /// The GID indices that both ends agree on.
    fn agreed(one: &Port, other: &Port) -> (u8, u8) {
        let (here, there) = Path::between(one, other, true).unwrap().gids.unwrap();
        assert_eq!(Path::between(other, one, false).unwrap().gids, Some((there, here)));
        (here.index, there.index)
    }

    #[test]
    fn gids_match_by_family_scope_version_and_subnet_whatever_their_order() {
        let full =
            roce(&["v1:fe80::1", "fe80::1", "v1:10.0.0.1", "10.9.0.1", "10.0.0.1", "fd00::1"]);
        assert_eq!(agreed(&full, &roce(&["fd00::2", "10.0.0.2", "fe80::2"])), (4, 1));
        assert_eq!(agreed(&full, &roce(&["fe80::2", "fd00::2"])), (5, 1));
        assert_eq!(agreed(&full, &roce(&["v1:fe80::2", "v1:10.0.0.2"])), (2, 1));
        assert_eq!(agreed(&full, &roce(&["fe80::2"])), (1, 0));
        assert_eq!(agreed(&full, &roce(&["10.0.0.2", "10.9.0.2"])), (3, 1));
        let error = Path::between(&roce(&["10.0.0.1"]), &roce(&["fd00::2"]), true).unwrap_err();
        assert!(error.cause().contains("[0 (fd00::2, RoCE v2)]"), "{error}");
    }

    #[test]
    fn infiniband_uses_lids_the_smaller_mtu_and_a_shared_partition() {
        let base = port("ib", Network::InfiniBand, 100, &["fe80::1"]);
        let one = Port { pkeys: vec![(0, 0x7fff), (3, 0x8002)], ..base.clone() };
        let other = Port { pkeys: vec![(0, 0x7fff), (1, 0x0002)], mtu: 2048, lid: 9, ..base };
        let path = Path::between(&one, &other, true).unwrap();
        assert_eq!((path.lid, path.gids, path.mtu, path.pkey), (9, None, 2048, (3, 0x8002)));
        assert_eq!(mtu_bytes(path.mtu_code()), 2048);
        assert_eq!(Path::between(&other, &one, false).unwrap().pkey, (1, 0x0002));
        assert!(Path::between(&other, &other, true).unwrap_err().cause().contains("full member"));
        assert_eq!(agreed(&one, &Port { needs_grh: true, ..other }), (0, 0));
    }

    #[test]
    fn ports_on_different_kinds_of_network_have_no_path() {
        let infiniband = port("ib", Network::InfiniBand, 200, &["fe80::1"]);
        let error = Path::between(&infiniband, &roce(&["10.2.0.2"]), true).unwrap_err();
        assert_eq!(error.cause(), "port ib:1 is InfiniBand but the peer's roce:1 is RoCE");
    }
}
