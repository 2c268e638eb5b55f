//! Ports, their address tables and their network interfaces.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::{Bond, Device, Kind};

/// A port's logical state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PortState {
    /// No link.
    Down,
    /// Linked, but not yet configured by a subnet manager.
    Init,
    /// Configured, but not yet activated by the subnet manager.
    Armed,
    /// Carrying traffic.
    Active,
    /// Unreadable, or a value that this version does not know.
    #[default]
    Unknown,
}

/// A port's physical state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PhysicalState {
    /// Waiting to hear from the other end.
    Polling,
    /// Switched off; on Ethernet, also without carrier.
    Disabled,
    /// Negotiating with the other end, or recovering from errors.
    Training,
    /// Linked.
    LinkUp,
    /// Omni-Path's state without a cable, or without a usable one.
    Offline,
    /// Unreadable, or a value that this version does not know.
    #[default]
    Unknown,
}

/// A port's rate, as in `100 Gb/sec (4X EDR)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    /// The nominal rate of all lanes together.
    pub gbps: f64,
    /// The number of lanes.
    pub lanes: Option<u8>,
    /// The name of the lane speed, such as `EDR`.
    pub speed: Option<String>,
}

impl Rate {
    /// Gb/s without the 8b/10b coding that InfiniBand's nominal rates include up to QDR.
    pub fn data_gbps(&self, kind: Kind) -> f64 {
        let coded = matches!(self.speed.as_deref(), Some("SDR" | "DDR" | "QDR"));
        self.gbps * if coded && kind.has_subnet_manager() { 0.8 } else { 1.0 }
    }

    /// The fewest lanes of a sound link. From HDR on, two are a product (HDR100, NDR200).
    pub fn full_lanes(&self) -> u8 {
        match self.speed.as_deref() {
            Some("SDR" | "DDR" | "QDR" | "FDR10" | "FDR" | "EDR") => 4,
            Some("HDR" | "NDR") => 2,
            _ => 1,
        }
    }

    /// An Ethernet interface's own speed. The port's `rate` is that put in InfiniBand's terms, in
    /// which older kernels make 100 Gb/s of every speed above 40.
    pub(crate) fn of_interface(interface: &Folder) -> Option<Self> {
        const UNKNOWN: [u32; 3] = [0, u16::MAX as u32, u32::MAX];
        let megabits = interface.parse("speed").filter(|speed| !UNKNOWN.contains(speed))?;
        Some(Self { gbps: f64::from(megabits) / 1000.0, lanes: None, speed: None })
    }

    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split([' ', '(', ')']).filter(|word| !word.is_empty());
        let gbps = words.next()?.parse().ok().filter(|gbps| (0.001..1e6).contains(gbps))?;
        words.next().filter(|unit| unit.starts_with("Gb"))?;
        let lanes = words.next().and_then(|width| width.strip_suffix('X')?.parse().ok());
        Some(Self { gbps, lanes, speed: words.next().map(str::to_owned) })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} Gb/s", self.gbps)?;
        match (self.lanes, &self.speed) {
            (Some(lanes), Some(speed)) => write!(f, " ({lanes}X {speed})"),
            (Some(lanes), None) => write!(f, " ({lanes}X)"),
            _ => Ok(()),
        }
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// The 128 bits; on RoCE an IPv6 address or a mapped IPv4 one.
    pub address: Ipv6Addr,
    /// 1 or 2 on RoCE, where the kernel says.
    pub roce_version: Option<u8>,
    /// The interface that has the address.
    pub netdev: Option<String>,
}

impl Gid {
    fn read(port: &Folder, index: u16, kind: Kind) -> Option<Self> {
        let address: Ipv6Addr = port.parse(&format!("gids/{index}"))?;
        // Unused entries are all zero, or on InfiniBand a subnet prefix with a zero GUID.
        let is_prefix_only = address.to_bits() as u64 == 0;
        if address.is_unspecified() || (is_prefix_only && kind != Kind::Iwarp) {
            return None;
        }
        let attribute = |name| port.text(&format!("gid_attrs/{name}/{index}"));
        let version = attribute("types").map(|kind| if kind.ends_with("v2") { 2 } else { 1 });
        let roce_version = version.filter(|_| kind == Kind::Roce);
        Some(Self { address, roce_version, netdev: attribute("ndevs") })
    }

    /// The address as people write it.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }
}

/// One port of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    /// The family; one card can have an InfiniBand and a RoCE port.
    pub kind: Kind,
    /// The logical state.
    pub state: PortState,
    /// The physical state.
    pub physical_state: PhysicalState,
    /// `None` if it is unreadable or in an unknown notation.
    pub rate: Option<Rate>,
    /// The local identifier, once a subnet manager has given one.
    pub lid: Option<u32>,
    /// The subnet manager's LID.
    pub sm_lid: Option<u32>,
    /// The GIDs in use, by index.
    pub gids: BTreeMap<u16, Gid>,
    /// The partition keys in use, by index. The top bit marks full membership.
    pub pkeys: BTreeMap<u16, u16>,
    /// Its key in [`Inventory::netdevs`](crate::Inventory::netdevs).
    pub netdev: Option<String>,
    /// The links behind it, if it is a bond. [`Port::rate`] is then the rate of one link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bond: Option<Bond>,
}

impl Port {
    pub(crate) fn read(device: &Folder, port: &Folder, number: u8, kind: Option<Kind>) -> Self {
        let kind = kind.unwrap_or_else(|| match port.text("link_layer").as_deref() {
            Some("Ethernet") => Kind::Roce,
            Some("InfiniBand") => Kind::InfiniBand,
            _ => Kind::Unknown,
        });
        let code = |file| port.text(file)?.split(':').next()?.parse::<u8>().ok();
        let lid = |file| port.number(file).filter(|lid| ![0, 0xffff].contains(lid));
        let gids: BTreeMap<u16, Gid> = (port.at("gids").numbered(""))
            .filter_map(|(index, _)| Some((index, Gid::read(port, index, kind)?)))
            .collect();
        let netdev = (gids.values().find_map(|gid| gid.netdev.clone()))
            .or_else(|| device.text("parent"))
            .or_else(|| netdev_of(device, number));
        let rate = port.text("rate").and_then(|rate| Rate::parse(&rate));
        let ethernet = netdev.as_ref().filter(|_| matches!(kind, Kind::Roce | Kind::Iwarp));
        let corrected = ethernet
            .and_then(|name| Rate::of_interface(&device.at("device/net").at(name)))
            .filter(|own| rate.as_ref().is_none_or(|rate| rate.gbps != own.gbps));
        Self {
            kind,
            state: match code("state") {
                Some(1) => PortState::Down,
                Some(2) => PortState::Init,
                Some(3) => PortState::Armed,
                Some(4 | 5) => PortState::Active,
                _ => PortState::Unknown,
            },
            physical_state: match code("phys_state") {
                Some(1 | 2) => PhysicalState::Polling,
                Some(3) => PhysicalState::Disabled,
                Some(4 | 6) => PhysicalState::Training,
                Some(5) => PhysicalState::LinkUp,
                Some(9) => PhysicalState::Offline,
                _ => PhysicalState::Unknown,
            },
            rate: corrected.or(rate),
            lid: lid("lid"),
            sm_lid: lid("sm_lid"),
            pkeys: partition_keys(&port.at("pkeys")),
            netdev,
            gids,
            bond: None,
        }
    }
}

fn partition_keys(table: &Folder) -> BTreeMap<u16, u16> {
    let entry = |name: String| Some((name.parse().ok()?, table.number(&name)?.try_into().ok()?));
    table.names().filter_map(entry).filter(|(_, key)| key & 0x7fff != 0).collect()
}

fn netdev_of(device: &Folder, port: u8) -> Option<String> {
    let interfaces = device.at("device/net");
    let port_of = |name: &str| interfaces.at(name).parse::<u8>("dev_port").unwrap_or(0);
    interfaces.names().filter(|name| Some(port_of(name)) == port.checked_sub(1)).min()
}

/// A network interface that belongs to an RDMA port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Netdev {
    /// The interface's MTU in bytes.
    pub mtu: Option<u32>,
    /// Whether it is switched on, with or without a carrier.
    pub enabled: Option<bool>,
    /// The IPv4 subnets that it is directly on, as `10.0.0.0/24`.
    pub subnets: BTreeSet<String>,
    /// Whether IPv6 is switched off on it.
    pub ipv6_disabled: bool,
    /// Whether it answers ARP only for its own addresses (`arp_ignore` or `arp_filter`).
    pub strict_arp: bool,
}

impl Netdev {
    fn read(root: &Folder, name: &str, routes: &str) -> Self {
        let folder = root.at("sys/class/net").at(name);
        let is_set = |family, setting| {
            let value =
                |scope| root.number(&format!("proc/sys/net/{family}/conf/{scope}/{setting}"));
            [name, "all"].into_iter().any(|scope| value(scope).is_some_and(|value| value != 0))
        };
        Self {
            mtu: folder.parse("mtu"),
            enabled: folder.number("flags").map(|flags| flags & 1 != 0),
            subnets: routes.lines().filter_map(|route| direct_subnet(route, name)).collect(),
            ipv6_disabled: root.number(&format!("proc/sys/net/ipv6/conf/{name}/disable_ipv6"))
                == Some(1),
            strict_arp: is_set("ipv4", "arp_ignore") || is_set("ipv4", "arp_filter"),
        }
    }

    /// The largest RoCE MTU whose packets, with their headers, fit this interface.
    pub fn roce_mtu(&self) -> Option<u32> {
        const HEADERS: u32 = 96;
        let room = self.mtu?.saturating_sub(HEADERS);
        [4096, 2048, 1024, 512, 256].into_iter().find(|&mtu| mtu <= room)
    }
}

/// The destination of a line of `/proc/net/route`, if it needs no gateway.
fn direct_subnet(route: &str, netdev: &str) -> Option<String> {
    let columns: Vec<_> = route.split_whitespace().collect();
    let hex = |column: usize| u32::from_str_radix(columns.get(column)?, 16).ok();
    let (network, gateway, mask) = (hex(1)?, hex(2)?, hex(7)?);
    let network = Ipv4Addr::from(network.to_le_bytes());
    (columns[0] == netdev && gateway == 0 && mask != 0 && !network.is_link_local())
        .then(|| format!("{network}/{}", mask.count_ones()))
}

pub(crate) fn read_netdevs(
    root: &Folder,
    devices: &BTreeMap<String, Device>,
) -> BTreeMap<String, Netdev> {
    let ports = devices.values().flat_map(|device| device.ports.values());
    let names: BTreeSet<&String> = ports
        .flat_map(|port| port.gids.values().flat_map(|gid| &gid.netdev).chain(&port.netdev))
        .collect();
    let routes = names.first().and_then(|_| root.text("proc/net/route")).unwrap_or_default();
    names.into_iter().map(|name| (name.clone(), Netdev::read(root, name, &routes))).collect()
}
