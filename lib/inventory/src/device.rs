//! RDMA devices and their device nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use serde::{Deserialize, Serialize};

use crate::folder::{Folder, field};
use crate::kind::{Driver, Kind};
use crate::{Bond, Port, pci};

/// Whether this user can open a device node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// It can be opened for reading and writing.
    Granted,
    /// It exists, but permissions or a container's device rules forbid it.
    Denied,
    /// There is no such node.
    #[default]
    Missing,
}

impl Access {
    pub(crate) fn read(root: &Folder, node: &str) -> Self {
        use rustix::fs::{Access as Mode, access};
        let node = root.at(node);
        let granted = match node.path().metadata() {
            Ok(found) if found.file_type().is_char_device() => {
                access(node.path(), Mode::READ_OK | Mode::WRITE_OK).is_ok()
            }
            // In a copied tree a plain file stands for the node, whoever owns the copy.
            Ok(found) if found.is_file() => found.permissions().mode() & 0o444 != 0,
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => false,
            _ => return Self::Missing,
        };
        if granted { Self::Granted } else { Self::Denied }
    }
}

/// The hardware contexts of an Omni-Path or TrueScale adapter. Each PSM process needs one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contexts {
    /// How many user processes can have.
    pub total: u32,
    /// How many are not in use.
    pub free: u32,
}

/// An RDMA device as the kernel shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    /// The family; where ports differ, that of the first.
    pub kind: Kind,
    /// Whether the CPU emulates it (soft-RoCE, soft-iWARP).
    pub software: bool,
    /// The kernel driver.
    pub driver: Option<String>,
    /// The driver's own version, which only out-of-tree drivers tend to have.
    pub driver_version: Option<String>,
    /// The firmware's version.
    pub firmware: Option<String>,
    /// The adapter's type, such as `MT4123`.
    pub model: Option<String>,
    /// The board's identifier (Mellanox's PSID).
    pub board_id: Option<String>,
    /// The serial number, where the driver shows it.
    pub serial: Option<String>,
    /// The node GUID.
    pub node_guid: Option<String>,
    /// Its key in [`Inventory::pci`](crate::Inventory::pci).
    pub pci_address: Option<String>,
    /// The node that libibverbs opens; `None` if the kernel offers none.
    pub verbs_node: Option<String>,
    /// The node that PSM2, PSM or libcxi opens.
    pub native_node: Option<String>,
    /// Access to those nodes, by path.
    pub nodes: BTreeMap<String, Access>,
    /// Hardware contexts for user processes, on Omni-Path and TrueScale.
    pub contexts: Option<u32>,
    /// Whether it only manages this host's NVSwitches, and reaches no other host.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub manages_nvswitch: bool,
    /// With Socket Direct, the other devices that lead to the same wire through their own slots.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub shares_wire_with: BTreeSet<String>,
    /// Ports by number, from 1.
    pub ports: BTreeMap<u8, Port>,
}

impl Device {
    fn read(root: &Folder, name: &str, folder: &Folder, verbs_node: Option<String>) -> Self {
        let emulator = emulator(name, folder);
        let driver = emulator.map(str::to_owned).or_else(|| pci::driver(&folder.at("device")));
        let driver = driver.or_else(|| Some(Driver::guessed_from(name)?.names[0].to_owned()));
        let known = driver.as_deref().and_then(Driver::named);
        let is_iwarp = folder.text("node_type").is_some_and(|kind| kind.contains("RNIC"));
        let fixed_kind = known.and_then(|driver| driver.kind).or(is_iwarp.then_some(Kind::Iwarp));
        let mut ports: BTreeMap<u8, Port> = (folder.at("ports").numbered(""))
            .map(|(number, port)| (number, Port::read(folder, &port, number, fixed_kind)))
            .collect();
        for port in ports.values_mut().filter(|p| p.kind == Kind::Roce && emulator.is_none()) {
            port.bond = port.netdev.as_ref().and_then(|netdev| Bond::read(root, name, netdev));
        }
        let kind = fixed_kind.or(ports.values().next().map(|port| port.kind)).unwrap_or_default();
        let native_node = native_node(root, name, folder, kind);
        let nodes = verbs_node.iter().chain(&native_node);
        Self {
            kind,
            software: emulator.is_some(),
            driver_version: (driver.as_ref())
                .and_then(|driver| root.text(&format!("sys/module/{driver}/version"))),
            driver,
            firmware: folder.text("fw_ver"),
            model: folder.text("hca_type"),
            board_id: folder.text("board_id"),
            serial: folder.text("serial"),
            node_guid: folder.text("node_guid"),
            pci_address: emulator.is_none().then(|| pci_address(name, folder)).flatten(),
            nodes: nodes.map(|node| (node.clone(), Access::read(root, node))).collect(),
            verbs_node,
            native_node,
            contexts: folder.parse("nctxts"),
            ports,
            ..Self::default()
        }
    }
}

/// The driver of a software device. Some kernels link these to the Ethernet card beneath them.
fn emulator(name: &str, folder: &Folder) -> Option<&'static str> {
    let description = folder.text("node_desc").unwrap_or_default();
    let is_bare = !folder.at("device").path().exists();
    if description.starts_with("Software iWARP") || (is_bare && name.starts_with("siw")) {
        return Some("siw");
    }
    let is_rxe = description == "rxe" || folder.text("parent").is_some();
    (is_rxe || (is_bare && name.starts_with("rxe"))).then_some("rdma_rxe")
}

fn pci_address(name: &str, folder: &Folder) -> Option<String> {
    let function = folder.at("device");
    let from_uevent = || Some(field(&function.text("uevent")?, "PCI_SLOT_NAME", '=')?.to_owned());
    // A tree copied without its links has the function's files, but not its address.
    let unnamed = || function.at("current_link_speed").path().exists().then(|| name.to_owned());
    folder
        .link_name("device")
        .filter(|link| pci::is_address(link))
        .or_else(from_uevent)
        .or_else(unnamed)
}

fn native_node(root: &Folder, name: &str, folder: &Folder, kind: Kind) -> Option<String> {
    match kind {
        Kind::OmniPath => Some(format!("/dev/{}", hfi_unit(root, name, folder))),
        Kind::TrueScale => Some("/dev/ipath".to_owned()),
        Kind::Slingshot => Some(format!("/dev/{name}")),
        _ => None,
    }
}

/// The node keeps its unit's name when udev renames the device; units follow PCI order.
fn hfi_unit(root: &Folder, name: &str, folder: &Folder) -> String {
    if name.starts_with("hfi1_") {
        return name.to_owned();
    }
    let address = folder.link_name("device").unwrap_or_default();
    let bound = root.at("sys/bus/pci/drivers/hfi1").names();
    format!("hfi1_{}", bound.filter(|other| pci::is_address(other) && *other < address).count())
}

pub(crate) fn folder(root: &Folder, name: &str, kind: Kind) -> Folder {
    root.at(if kind == Kind::Slingshot { "sys/class/cxi" } else { "sys/class/infiniband" }).at(name)
}

/// The verbs node of each device. Without the kernel's list of them, nodes go in order of name.
fn verbs_nodes(root: &Folder, names: &[String]) -> BTreeMap<String, String> {
    let node = |number: usize| format!("/dev/infiniband/uverbs{number}");
    let class = root.at("sys/class/infiniband_verbs");
    if !class.is_listable() && root.at("dev/infiniband").numbered::<u32>("uverbs").next().is_some()
    {
        return names.iter().cloned().zip((0..).map(node)).collect();
    }
    class
        .numbered("uverbs")
        .filter_map(|(n, entry)| Some((entry.text("ibdev")?, node(n))))
        .collect()
}

pub(crate) fn read_all(root: &Folder) -> BTreeMap<String, Device> {
    let mut devices = BTreeMap::new();
    for class in ["sys/class/infiniband", "sys/class/cxi"].map(|class| root.at(class)) {
        let mut names: Vec<_> = class.names().filter(|n| class.at(n).path().is_dir()).collect();
        names.sort();
        let mut nodes = verbs_nodes(root, &names);
        for name in names {
            let device = Device::read(root, &name, &class.at(&name), nodes.remove(&name));
            devices.insert(name, device);
        }
    }
    devices
}

pub(crate) fn free_contexts(
    root: &Folder,
    devices: &BTreeMap<String, Device>,
) -> BTreeMap<String, u32> {
    let free = |(name, device): (&String, &Device)| {
        Some((name.clone(), folder(root, name, device.kind).parse("nfreectxts")?))
    };
    devices.iter().filter_map(free).collect()
}

impl crate::Inventory {
    /// A device's hardware contexts, if it is of a kind that has them.
    pub fn contexts(&self, device: &str) -> Option<Contexts> {
        let free = self.state.free_contexts.get(device).copied();
        let total = self.devices.get(device)?.contexts.or(free)?;
        Some(Contexts { total, free: free.unwrap_or(total) })
    }
}
