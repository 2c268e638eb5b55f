//! Bonds: several Ethernet links behind one RDMA port.

use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::{Port, Rate};

/// The links that an adapter has joined into one port, as in `mlx5_bond_0`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bond {
    /// The bond's interface.
    pub name: String,
    /// Whether only one member carries traffic at a time.
    pub active_backup: bool,
    /// At least two.
    pub members: Vec<BondMember>,
}

/// One link of a [`Bond`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BondMember {
    /// Its interface.
    pub name: String,
    /// Its PCI function, which may have no RDMA device of its own.
    pub pci_address: Option<String>,
    /// Whether it has a link.
    pub up: bool,
    /// Its speed, if known.
    pub gbps: Option<f64>,
}

impl Bond {
    /// The bond that `netdev` is, or belongs to, with the members that `device` serves.
    pub(crate) fn read(root: &Folder, device: &str, netdev: &str) -> Option<Self> {
        let interfaces = root.at("sys/class/net");
        let name = interfaces.at(netdev).link_name("master").unwrap_or_else(|| netdev.to_owned());
        let bonding = interfaces.at(&name).at("bonding");
        let member = |name: &str| {
            let interface = interfaces.at(name);
            let has_own_device = interface.at("device/infiniband").names().any(|own| own != device);
            (!has_own_device).then(|| BondMember {
                name: name.to_owned(),
                pci_address: interface.link_name("device"),
                up: interface.text("operstate").is_none_or(|state| state != "down"),
                gbps: Rate::of_interface(&interface).map(|rate| rate.gbps),
            })
        };
        let members: Vec<_> = bonding.text("slaves")?.split(' ').filter_map(member).collect();
        let active_backup = bonding.text("mode").is_some_and(|m| m.starts_with("active-backup"));
        (members.len() > 1).then_some(Self { name, active_backup, members })
    }
}

impl Port {
    /// How many links of [`Port::rate`] each the port should carry traffic on at once.
    ///
    /// A queue pair uses one link, so it takes at least this many queue pairs to fill the port.
    pub fn parallel_links(&self) -> usize {
        self.bond.as_ref().filter(|bond| !bond.active_backup).map_or(1, |bond| bond.members.len())
    }
}
