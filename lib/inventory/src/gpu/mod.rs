//! NVIDIA GPUs on the PCI bus, and the way from each to the adapters.

mod obstacles;
mod pairing;
mod route;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::{PciDevice, PcieLink, pci};
use route::Place;
pub use route::{Distance, Route};

const NVIDIA: u32 = 0x10de;

/// A host's GPUs, and the kernel's software for them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpus {
    /// By PCI address.
    pub devices: BTreeMap<String, Gpu>,
    /// The version of the loaded `nvidia` module.
    pub driver_version: Option<String>,
    /// The loaded module that lets `ibv_reg_mr` take GPU addresses.
    pub peer_memory: Option<String>,
}

/// One GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// Vendor and device, as `lspci -n` prints them.
    pub id: String,
    /// The driver that has claimed it.
    pub driver: Option<String>,
    /// The lanes that its link has trained to. The speed is left out: an idle GPU lowers it.
    pub lanes: Option<u8>,
    /// The best link that it can train to.
    pub capable: Option<PcieLink>,
    /// The size of BAR1, through which adapters reach its memory.
    pub bar1_bytes: Option<u64>,
    /// Whether an IOMMU translates its addresses.
    pub iommu_translates: bool,
    /// The way to each adapter, by that one's PCI address.
    pub routes: BTreeMap<String, Route>,
}

impl Gpus {
    pub(crate) fn read(root: &Folder, adapters: &BTreeMap<String, PciDevice>) -> Self {
        let bus = root.at("sys/bus/pci/devices");
        let gpus = Vec::from_iter(bus.names().filter(|address| is_gpu(&bus.at(address))));
        if gpus.is_empty() {
            return Self::default();
        }
        let in_guest = route::is_guest(root);
        let place = |address: &String| Place::read(&bus.at(address), in_guest);
        let adapters = Vec::from_iter(adapters.keys().map(|address| (address, place(address))));
        let read = |address: String| {
            let (function, own) = (bus.at(&address), place(&address));
            let routes = adapters.iter().map(|(to, place)| ((*to).clone(), own.route_to(place)));
            let gpu = Gpu {
                id: format!("{NVIDIA:04x}:{:04x}", function.number("device").unwrap_or(0)),
                driver: pci::driver(&function),
                lanes: function.parse("current_link_width").filter(|&lanes| lanes > 0),
                capable: PcieLink::read(&function, "max"),
                bar1_bytes: bar1_bytes(&function),
                iommu_translates: (function.text("iommu_group/type"))
                    .is_some_and(|kind| kind.starts_with("DMA")),
                routes: routes.collect(),
            };
            (address, gpu)
        };
        Self {
            devices: gpus.into_iter().map(read).collect(),
            driver_version: root.text("sys/module/nvidia/version"),
            peer_memory: peer_memory_module(root.path()),
        }
    }

    /// Whether the host has no GPU.
    pub fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }
}

/// The name of the peer-memory module that is loaded on the host under `root`.
pub fn peer_memory_module(root: &std::path::Path) -> Option<String> {
    let modules = [
        ("sys/module", "nvidia_peermem"),
        ("sys/kernel/mm/memory_peers", "nv_mem"),
        ("sys/kernel/mm/memory_peers", "nv_mem_nc"),
    ];
    let is_loaded = |(folder, name): &(&str, &str)| root.join(folder).join(name).is_dir();
    modules.into_iter().find(is_loaded).map(|(_, name)| name.to_owned())
}

/// Display and 3D controllers. NVSwitches have the same vendor, and are bridges.
fn is_gpu(function: &Folder) -> bool {
    function.number("class").is_some_and(|class| class >> 16 == 0x03)
        && function.number("vendor") == Some(NVIDIA)
}

/// Each line of `resource` has a region's first and last address. BAR1 is the second in use.
fn bar1_bytes(function: &Folder) -> Option<u64> {
    let table = function.text("resource")?;
    let size = |line: &str| {
        let mut numbers = line.split(' ').map(|hex| u64::from_str_radix(hex.get(2..)?, 16).ok());
        let (first, last) = (numbers.next()??, numbers.next()??);
        last.checked_sub(first).filter(|&span| span > 0)?.checked_add(1)
    };
    table.lines().take(6).filter_map(size).nth(1)
}
