//! GIDs and partition keys, as one host's checks and the comparison of hosts both see them.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fabbench_inventory::{Gid, Inventory, Kind, Port};
use itertools::Itertools;

pub const FULL_MEMBER: u16 = 0x8000;

/// What two RoCE GIDs must have in common to talk. A greater one is the better choice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GidClass {
    pub routable: bool,
    pub roce_version: Option<u8>,
    pub ipv4: bool,
}

impl GidClass {
    pub fn of(gid: &Gid) -> Self {
        let ipv4 = gid.address.to_ipv4_mapped();
        let link_local = ipv4.map_or(gid.address.is_unicast_link_local(), |ip| ip.is_link_local());
        Self { routable: !link_local, roce_version: gid.roce_version, ipv4: ipv4.is_some() }
    }
}

impl std::fmt::Display for GidClass {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let scope = if self.routable { "" } else { "link-local " };
        write!(f, "{scope}IPv{}", if self.ipv4 { 4 } else { 6 })?;
        self.roce_version.map_or(Ok(()), |version| write!(f, ", RoCE v{version}"))
    }
}

pub fn gid_classes(port: &Port) -> BTreeSet<GidClass> {
    port.gids.values().map(GidClass::of).collect()
}

/// The table for people: `0 = fe80::1 (RoCE v1), 3 = 10.0.0.1 (RoCE v2)`.
pub fn gid_table(port: &Port) -> String {
    let entry = |(index, gid): (&u16, &Gid)| {
        let version = gid.roce_version.map(|v| format!(" (RoCE v{v})")).unwrap_or_default();
        format!("{index} = {}{version}", gid.ip())
    };
    or_none(port.gids.iter().map(entry).join(", "))
}

pub fn pkey_table(port: &Port) -> String {
    or_none(port.pkeys.iter().map(|(slot, key)| format!("{key:#06x} in slot {slot}")).join(", "))
}

/// The keys that programs may use: Omni-Path keeps the default partition for management.
pub fn data_pkeys(port: &Port) -> impl Iterator<Item = (u16, u16)> {
    let is_management = |key| port.kind == Kind::OmniPath && key | FULL_MEMBER == 0xffff;
    port.pkeys.iter().map(|(&slot, &key)| (slot, key)).filter(move |&(_, key)| !is_management(key))
}

pub const SHARED_SUBNET_REMEDY: &str = "Give each port its own subnet, or set arp_ignore=1 and \
                                        arp_announce=2 and route by source address";

/// A port's IP subnets. Without a routing table, the usual prefix lengths are assumed.
pub fn subnets(inventory: &Inventory, port: &Port) -> BTreeSet<String> {
    let netdev = port.netdev.as_ref().and_then(|name| inventory.netdevs.get(name));
    let mut subnets = netdev.map(|netdev| netdev.subnets.clone()).unwrap_or_default();
    let routed = !subnets.is_empty();
    let gids = port.gids.values().filter(|gid| GidClass::of(gid).routable);
    subnets.extend(gids.filter(|_| port.kind == Kind::Roce).filter_map(|gid| match gid.ip() {
        IpAddr::V4(_) if routed => None,
        IpAddr::V4(ip) => Some(format!("{}/24", ip & Ipv4Addr::new(255, 255, 255, 0))),
        IpAddr::V6(ip) => Some(format!("{}/64", ip & Ipv6Addr::from_bits(u128::MAX << 64))),
    }));
    subnets
}

/// An IP subnet that two ports of a host are both in, unless each answers ARP only for itself.
pub fn shared_subnet(inventory: &Inventory, a: &Port, b: &Port) -> Option<String> {
    let netdev = |port: &Port| inventory.netdevs.get(port.netdev.as_ref()?);
    let is_strict = |port| netdev(port).is_some_and(|netdev| netdev.strict_arp);
    let is_harmless = a.netdev.is_some() && a.netdev == b.netdev || is_strict(a) && is_strict(b);
    let [a, b] = [a, b].map(|port| subnets(inventory, port));
    a.intersection(&b).next().filter(|_| !is_harmless).cloned()
}

pub fn or_none(list: String) -> String {
    if list.is_empty() { "none".into() } else { list }
}
