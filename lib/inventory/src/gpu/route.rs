//! The way between two PCI functions.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::folder::{Folder, field};
use crate::{PcieLink, pci};

/// What lies between a GPU and an adapter, nearest first. The names are those of `nvidia-smi topo`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Distance {
    /// One PCIe switch.
    Pix,
    /// Several PCIe switches.
    Pxb,
    /// A host bridge.
    Phb,
    /// Two host bridges of one NUMA node.
    Node,
    /// The host does not say, as in most virtual machines.
    #[default]
    Unknown,
    /// The link between two NUMA nodes.
    Sys,
}

impl Distance {
    /// Whether the data is known to pass through a CPU, which is often slower than the adapter.
    pub fn crosses_cpu(self) -> bool {
        matches!(self, Self::Phb | Self::Node | Self::Sys)
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Unknown => "unknown",
            Self::Sys => "SYS",
        })
    }
}

/// The way from a GPU to an adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    /// What lies between them.
    pub distance: Distance,
    /// The narrowest link on the way, as it is built. How it has trained does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub narrowest: Option<PcieLink>,
    /// The switch ports on the way whose ACS sends the data up to the CPU. Only root can see them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub redirects: Vec<String>,
}

/// Where a function is in the PCI tree.
pub(super) struct Place {
    /// From the root port down to the function itself, each with the best link that it can have.
    chain: Vec<(Folder, Option<PcieLink>)>,
    host_bridge: Option<std::path::PathBuf>,
    numa_node: Option<u32>,
    /// Whether a hypervisor may have made the tree up.
    in_guest: bool,
}

impl Place {
    pub(super) fn read(function: &Folder, in_guest: bool) -> Self {
        let mut chain = pci::bridges(function);
        let in_guest = in_guest || chain.iter().any(pci::is_emulated);
        chain.reverse();
        chain.push(function.resolved().unwrap_or_else(|| function.clone()));
        let with_link = |part: Folder| {
            let link = PcieLink::read(&part, "max").filter(|_| !pci::is_emulated(&part));
            (part, link)
        };
        Self {
            host_bridge: chain[0].path().parent().map(Into::into),
            chain: chain.into_iter().map(with_link).collect(),
            numa_node: function.parse("numa_node"),
            in_guest,
        }
    }

    pub(super) fn route_to(&self, other: &Self) -> Route {
        let pairs = self.chain.iter().zip(&other.chain);
        let shared = pairs.take_while(|(a, b)| a.0.path() == b.0.path()).count();
        let sides = [&self.chain[shared..], &other.chain[shared..]];
        let nodes = self.numa_node.zip(other.numa_node);
        let distance = match shared {
            // Below one switch, each side has a port of it and the function.
            1.. if sides.iter().all(|side| side.len() <= 2) => Distance::Pix,
            1.. => Distance::Pxb,
            _ if nodes.is_some_and(|(a, b)| a != b) => Distance::Sys,
            _ if self.in_guest || other.in_guest => Distance::Unknown,
            _ if self.host_bridge == other.host_bridge => Distance::Phb,
            _ => Distance::Node,
        };
        let links = sides.into_iter().flatten().filter_map(|(_, link)| *link);
        let bridges = sides.into_iter().flat_map(|side| side.iter().rev().skip(1));
        let redirecting = bridges.filter(|(bridge, _)| shared > 0 && redirects(bridge));
        Route {
            distance,
            narrowest: links.min_by(|a, b| a.gbps().total_cmp(&b.gbps())),
            redirects: redirecting.filter_map(|(bridge, _)| Some(bridge.name()?.into())).collect(),
        }
    }
}

pub(super) fn is_guest(root: &Folder) -> bool {
    let flags = root.head("proc/cpuinfo", 8 << 10).unwrap_or_default();
    field(&flags, "flags", ':').is_some_and(|all| all.split(' ').any(|flag| flag == "hypervisor"))
}

/// Whether a bridge's Access Control Services redirect requests or completions between its peers.
fn redirects(bridge: &Folder) -> bool {
    const FIRST_EXTENDED: usize = 0x100;
    const ACS: u32 = 0x0d;
    const REDIRECT_REQUESTS_OR_COMPLETIONS: u32 = 0x4 | 0x8;
    let config = bridge.bytes("config", 4096).unwrap_or_default();
    let word = |at: usize| Some(u32::from_le_bytes(*config.get(at..)?.first_chunk()?));
    let next = |&at: &usize| Some((word(at)? >> 20) as usize & !3).filter(|&next| next > 0);
    // A damaged list can loop.
    let mut capabilities = std::iter::successors(Some(FIRST_EXTENDED), next).take(config.len() / 4);
    let acs = capabilities.find(|&at| word(at).is_some_and(|header| header & 0xffff == ACS));
    acs.and_then(|at| word(at + 4))
        .is_some_and(|both| both >> 16 & REDIRECT_REQUESTS_OR_COMPLETIONS != 0)
}
