//! Adapters on the PCI bus, and the links between them and the processor.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::folder::{Folder, field};
use crate::kind::{self, Kind};
use crate::{CpuList, Device, device};

/// One PCI function of an RDMA adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PciDevice {
    /// Vendor and device, as `lspci -n` prints them.
    pub id: String,
    /// The family, as far as the identifiers tell.
    pub kind: Kind,
    /// The driver that has claimed it.
    pub driver: Option<String>,
    /// The driver that usually claims it.
    pub usual_driver: Option<String>,
    /// Whether it is an SR-IOV virtual function.
    pub virtual_function: bool,
    /// `None` where the firmware does not say.
    pub numa_node: Option<u32>,
    /// The CPUs nearest to it.
    pub local_cpus: CpuList,
    /// Its link as trained.
    pub link: Option<PcieLink>,
    /// The best link that it can train to.
    pub capable: Option<PcieLink>,
    /// The trained links of the real bridges above it, by address.
    pub bridges: BTreeMap<String, PcieLink>,
    /// Whether a hypervisor emulates a bridge above it, and so hides the real ones.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub behind_hypervisor: bool,
}

impl PciDevice {
    fn read(function: &Folder) -> Self {
        let [vendor, device, class] = identifiers(function);
        let (kind, usual_driver) = kind::of_pci(vendor, device, class).unwrap_or_default();
        let (emulated, real): (Vec<_>, Vec<_>) =
            bridges(function).into_iter().partition(is_emulated);
        let link =
            |bridge: &Folder| Some((bridge.name()?.to_owned(), PcieLink::read(bridge, "current")?));
        Self {
            id: format!("{vendor:04x}:{device:04x}"),
            kind,
            driver: driver(function),
            usual_driver: usual_driver.map(str::to_owned),
            virtual_function: function.at("physfn").path().symlink_metadata().is_ok(),
            numa_node: function.parse("numa_node"),
            local_cpus: CpuList::read(function, "local_cpulist"),
            link: PcieLink::read(function, "current"),
            capable: PcieLink::read(function, "max"),
            bridges: real.iter().filter_map(link).collect(),
            behind_hypervisor: !emulated.is_empty(),
        }
    }

    /// The slowest link on the way to the processor, and its bridge if it is not the card's own.
    pub fn bottleneck(&self) -> Option<(Option<&str>, PcieLink)> {
        let above = self.bridges.iter().map(|(address, link)| (Some(address.as_str()), *link));
        let links = self.link.map(|link| (None, link)).into_iter().chain(above);
        links.min_by(|a, b| a.1.gbps().total_cmp(&b.1.gbps()))
    }
}

/// The speed and width of a PCIe link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PcieLink {
    /// Transfers per lane, in GT/s.
    pub gt_per_s: f64,
    /// The number of lanes.
    pub lanes: u8,
}

impl PcieLink {
    pub(crate) fn read(function: &Folder, which: &str) -> Option<Self> {
        let speed = function.text(&format!("{which}_link_speed"))?;
        let gt_per_s = speed.split(' ').next()?.parse().ok().filter(|s| (1.0..1e4).contains(s))?;
        // Virtual functions and absent links show 0 lanes, or all bits set.
        let lanes = function.parse(&format!("{which}_link_width"))?;
        (1..=32).contains(&lanes).then_some(Self { gt_per_s, lanes })
    }

    /// Gb/s in one direction after line coding, before packet headers.
    pub fn gbps(self) -> f64 {
        let coding = match self.gt_per_s {
            ..8.0 => 8.0 / 10.0,
            8.0..64.0 => 128.0 / 130.0,
            _ => 242.0 / 256.0,
        };
        self.gt_per_s * f64::from(self.lanes) * coding
    }
}

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gt_per_s, self.lanes)
    }
}

fn identifiers(function: &Folder) -> [u32; 3] {
    ["vendor", "device", "class"].map(|file| function.number(file).unwrap_or(0))
}

pub(crate) fn driver(function: &Folder) -> Option<String> {
    let from_uevent = || Some(field(&function.text("uevent")?, "DRIVER", '=')?.to_owned());
    function.link_name("driver").or_else(from_uevent)
}

/// Whether a folder is named like `0000:3b:00.0`.
pub(crate) fn is_address(name: &str) -> bool {
    name.split([':', '.']).filter(|part| u32::from_str_radix(part, 16).is_ok()).count() == 4
}

/// An address without its function number, which all functions of a card share.
pub(crate) fn slot(address: &str) -> &str {
    address.split_once('.').map_or(address, |(slot, _)| slot)
}

pub(crate) fn bridges(function: &Folder) -> Vec<Folder> {
    let Some(function) = function.resolved() else { return Vec::new() };
    let above = function.path().ancestors().skip(1).map(Folder::new);
    above.take_while(|bridge| bridge.name().is_some_and(is_address)).collect()
}

/// QEMU's root ports and switch ports, and VMware's root port. Their links are made up.
pub(crate) fn is_emulated(bridge: &Folder) -> bool {
    matches!(
        identifiers(bridge),
        [0x1b36, ..] | [0x104c, 0x8232 | 0x8233, _] | [0x8086, 0x3420, _] | [0x15ad, 0x07a0, _]
    )
}

fn is_adapter(function: &Folder) -> bool {
    // A big server has hundreds of functions, nearly all ruled out by their class alone.
    function.number("class").is_none_or(|class| matches!(class >> 16, 0x02 | 0x0c)) && {
        let [vendor, device, class] = identifiers(function);
        kind::of_pci(vendor, device, class).is_some()
    }
}

pub(crate) fn read_adapters(
    root: &Folder,
    devices: &BTreeMap<String, Device>,
) -> BTreeMap<String, PciDevice> {
    let mut adapters = BTreeMap::new();
    for (name, device) in devices {
        if let Some(address) = &device.pci_address {
            let function = device::folder(root, name, device.kind).at("device");
            adapters.insert(address.clone(), PciDevice::read(&function));
        }
    }
    let bus = root.at("sys/bus/pci/devices");
    for address in bus.names() {
        let function = bus.at(&address);
        if !adapters.contains_key(&address) && is_adapter(&function) {
            adapters.insert(address, PciDevice::read(&function));
        }
    }
    adapters
}
