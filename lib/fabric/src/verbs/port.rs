//! What is known of a port, as plain data.

use super::Config;
use super::handle::{invalid, unsupported};
use crate::error::listed;
use crate::{Error, ErrorKind, Result};
use fabbench_inventory::{self as inventory, PortCondition, PortFilter};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// The bits of a partition key that name the partition. The top bit marks a full member.
pub(super) const PARTITION: u16 = 0x7fff;

/// The kind of network behind a port, from least to most preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Network {
    /// RDMA over TCP.
    Iwarp,
    /// RDMA over Converged Ethernet.
    Roce,
    /// InfiniBand or Omni-Path.
    InfiniBand,
}

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PortState {
    /// It carries traffic.
    Active,
    /// The link is up, but no subnet manager has configured it.
    Unmanaged,
    /// It has been switched off.
    Disabled,
    /// There is no link.
    Down,
}

/// An entry of a port's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gid {
    /// Its place in the table, which means nothing on another host.
    pub index: u8,
    /// The address.
    pub address: Ipv6Addr,
    /// Whether it is for RoCE v2, which IP routers carry.
    pub roce_v2: bool,
}

impl Gid {
    /// The IP address that a RoCE entry stands for.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }

    pub(super) fn is_link_local(&self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

/// A port, as it was when queried.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    /// The adapter's name.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// The kind of network.
    pub network: Network,
    /// How far it has come up.
    pub state: PortState,
    /// Whether the adapter is soft-RoCE or soft-iWARP.
    pub software: bool,
    /// Bits per second after line encoding, if known.
    pub line_rate: Option<u64>,
    /// The active MTU in bytes.
    pub mtu: usize,
    /// The longest message in bytes.
    pub max_message: usize,
    /// The address within an InfiniBand subnet.
    pub lid: u16,
    /// Whether packets need a global route header even on InfiniBand.
    pub needs_grh: bool,
    /// The address table, without its holes.
    pub gids: Vec<Gid>,
    /// The partition keys, each after its place in the table.
    pub pkeys: Vec<(u16, u16)>,
}

impl Port {
    /// The port that [`Config`] leads to on a host with `ports`, if its peers are like it:
    /// an active one, hardware before software, the fastest, then InfiniBand before Ethernet.
    pub fn choose(ports: &[Self], config: &Config) -> Result<Self> {
        Ok(Self::candidates(ports, config)?.swap_remove(0))
    }

    /// The ports that `config` allows, best first and never none, each cut down to what it allows.
    pub(super) fn candidates(ports: &[Self], config: &Config) -> Result<Vec<Self>> {
        let filter = PortFilter::new(config.device.as_deref(), config.port).map_err(invalid)?;
        let mut named: Vec<_> =
            ports.iter().filter(|port| filter.allows(&port.device, port.number)).collect();
        named.sort_by_key(|port| {
            let is_active = port.state == PortState::Active;
            let quality = Reverse((is_active, !port.software, port.line_rate, port.network));
            // libibverbs lists devices in no order. `mlx5_10` comes after `mlx5_9`.
            (quality, port.device.len(), &port.device, port.number)
        });
        let Some(best) = named.first() else { return Err(no_such_port(ports, config)) };
        let usable: Vec<_> = named.iter().filter_map(|port| port.narrowed(config).ok()).collect();
        if usable.is_empty() { best.narrowed(config).map(|port| vec![port]) } else { Ok(usable) }
    }

    /// Fails, with the likely cause, unless the port can carry traffic.
    pub fn check_active(&self) -> Result<()> {
        use inventory::{Kind, PhysicalState as Physical, PortState as Logical};
        let (state, physical_state) = match self.state {
            PortState::Active => (Logical::Active, Physical::LinkUp),
            PortState::Unmanaged => (Logical::Init, Physical::LinkUp),
            PortState::Disabled => (Logical::Down, Physical::Disabled),
            PortState::Down => (Logical::Down, Physical::Unknown),
        };
        let kind = match self.network {
            Network::Iwarp => Kind::Iwarp,
            Network::Roce => Kind::Roce,
            Network::InfiniBand => Kind::InfiniBand,
        };
        let zero_guid = self.gids.first().is_some_and(|gid| gid.address.to_bits() as u64 == 0);
        let condition = PortCondition { kind, state, physical_state, zero_guid, interface: None };
        condition.fault(&format!("port {self}")).map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// The port with only the MTU, addresses and partitions that `config` allows.
    fn narrowed(&self, config: &Config) -> Result<Self> {
        self.check_active()?;
        let mut port = self.clone();
        port.needs_grh |= config.gid_index.is_some()
            || config.traffic_class.is_some()
            || config.flow_label.is_some();
        if let Some(mtu) = config.mtu {
            if mtu > self.mtu {
                let cause = format!("an MTU of {mtu} is above port {self}'s MTU of {}", self.mtu);
                return Err(unsupported(cause).advise("Ask for less, or raise the link's MTU"));
            }
            port.mtu = mtu;
        }
        if let Some(index) = config.gid_index {
            port.gids.retain(|gid| gid.index == index);
            if port.gids.is_empty() {
                return Err(invalid(format_args!("port {self} has no GID at index {index}"))
                    .advise(format_args!("Its GIDs are: {}", self.listed_gids())));
            }
        }
        if let Some(pkey) = config.pkey {
            port.pkeys.retain(|(_, held)| (held ^ pkey) & PARTITION == 0);
            if port.pkeys.is_empty() {
                return Err(invalid(format_args!("port {self} lacks partition key {pkey:#06x}"))
                    .advise(format_args!("Its keys are: {}", self.listed_pkeys())));
            }
        }
        Ok(port)
    }

    pub(super) fn describe_gid(&self, gid: &Gid) -> String {
        let version = match (self.network, gid.roce_v2) {
            (Network::Roce, true) => ", RoCE v2",
            (Network::Roce, false) => ", RoCE v1",
            _ => "",
        };
        format!("{} ({}{version})", gid.index, gid.ip())
    }

    pub(super) fn listed_gids(&self) -> String {
        listed(self.gids.iter().map(|gid| self.describe_gid(gid)))
    }

    pub(super) fn listed_pkeys(&self) -> String {
        listed(self.pkeys.iter().map(|(_, pkey)| format!("{pkey:#06x}")))
    }
}

fn no_such_port(ports: &[Port], config: &Config) -> Error {
    if ports.is_empty() {
        return Error::new(ErrorKind::Unavailable, "libibverbs lists no RDMA device").advise(
            "Check that the driver is loaded, /dev/infiniband is accessible and the provider \
             library (ibverbs-providers) is installed",
        );
    }
    let device = config.device.as_deref().unwrap_or("any device");
    let port = config.port.map_or_else(|| "port".into(), |number| format!("port {number}"));
    Error::new(ErrorKind::Unavailable, format_args!("there is no {port} of {device}"))
        .advise(format_args!("Choose one of: {}", listed(ports)))
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Iwarp => "iWARP",
            Self::Roce => "RoCE",
            Self::InfiniBand => "InfiniBand",
        })
    }
}

/// Bits per second from the width and speed codes of `ibv_port_attr`; `None` for unknown codes.
pub(super) fn line_rate(network: Network, width: u8, speed: u32) -> Option<u64> {
    let lanes = match width {
        1 => 1,
        16 => 2,
        2 => 4,
        4 => 8,
        8 => 12,
        _ => return None,
    };
    // Ethernet drivers borrow InfiniBand's codes for their nominal rates, and the slowest for
    // anything up to it.
    let megabits = match (speed, network == Network::InfiniBand) {
        (1, true) => 2_000,
        (2, true) => 4_000,
        (2, false) => 5_000,
        (4, true) => 8_000,
        (4 | 8, _) => 10_000,
        (16, true) => 13_636,
        (16, false) => 14_000,
        (32, _) => 25_000,
        (64, _) => 50_000,
        (128, _) => 100_000,
        (256, _) => 200_000,
        _ => return None,
    };
    Some(lanes * megabits * 1_000_000)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// An active port whose GIDs are given as addresses, with `v1:` before those of RoCE v1.
    pub fn port(device: &str, network: Network, gigabits: u64, gids: &[&str]) -> Port {
        let gid = |(index, text): (usize, &&str)| Gid {
            index: index as u8,
            address: match text.trim_start_matches("v1:").parse().unwrap() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            },
            roce_v2: network == Network::Roce && !text.starts_with("v1:"),
        };
        Port {
            device: device.into(),
            number: 1,
            network,
            state: PortState::Active,
            software: false,
            line_rate: Some(gigabits * 1_000_000_000),
            mtu: 4096,
            max_message: 1 << 30,
            lid: 7,
            needs_grh: false,
            gids: gids.iter().enumerate().map(gid).collect(),
            pkeys: vec![(0, 0xffff)],
        }
    }

    fn infiniband(device: &str, gigabits: u64) -> Port {
        port(device, Network::InfiniBand, gigabits, &["fe80::1"])
    }

    #[test]
    fn the_fastest_active_hardware_port_is_chosen_unless_one_is_named() {
        let ports = [
            Port { state: PortState::Down, ..infiniband("down", 400) },
            Port { software: true, ..infiniband("soft", 400) },
            infiniband("slow", 56),
            infiniband("fast", 100),
            infiniband("twin", 100),
        ];
        let chosen = |device: Option<&str>| {
            let config = Config { device: device.map(Into::into), ..Config::default() };
            Port::choose(&ports, &config).map_or_else(|error| error.to_string(), |port| port.device)
        };
        assert_eq!(chosen(None), "fast");
        assert_eq!(chosen(Some("slow")), "slow");
        assert!(chosen(Some("down")).starts_with("port down:1 is down: it has no link. Check"));
        assert!(chosen(Some("other")).contains("Choose one of: down:1, soft:1"));
    }

    #[test]
    fn a_setting_that_the_port_lacks_lists_what_it_has() {
        let ports = [Port { mtu: 1024, ..port("a", Network::Roce, 25, &["fe80::1", "10.0.0.1"]) }];
        let refusal = |config| Port::choose(&ports, &config).unwrap_err().to_string();
        let default = Config::default;
        assert!(
            refusal(Config { gid_index: Some(2), ..default() }).contains("1 (10.0.0.1, RoCE v2)")
        );
        assert!(refusal(Config { pkey: Some(0x8001), ..default() }).ends_with("0xffff"));
        assert!(refusal(Config { mtu: Some(2048), ..default() }).contains("MTU of 1024"));
    }

    #[test]
    fn each_way_of_being_down_has_its_own_cause() {
        let cause = |state, gid| {
            let port = Port { state, ..port("a", Network::InfiniBand, 100, &[gid]) };
            port.check_active().unwrap_err().to_string()
        };
        assert!(cause(PortState::Unmanaged, "fe80::1").contains("subnet manager"));
        assert!(cause(PortState::Disabled, "fe80::1").contains("disabled"));
        assert!(cause(PortState::Down, "fe80::").contains("zero GUID"));
    }

    #[test]
    fn rates_allow_for_line_encoding_and_unknown_codes() {
        assert_eq!(line_rate(Network::InfiniBand, 2, 4), Some(32_000_000_000));
        assert_eq!(line_rate(Network::Roce, 2, 4), Some(40_000_000_000));
        assert_eq!(line_rate(Network::InfiniBand, 16, 64), Some(100_000_000_000));
        assert_eq!(line_rate(Network::InfiniBand, 2, 512), None);
        assert_eq!(line_rate(Network::InfiniBand, 0, 32), None);
    }
}
