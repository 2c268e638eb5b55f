//! Devices that are parts of one card, and are not what they seem when read alone.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::folder::Folder;
use crate::{Device, Kind, PciDevice, device, pci};

/// HGX B200 and B300 boards manage their NVSwitches through a ConnectX-7 with this many InfiniBand
/// functions. Cards for a fabric have at most two.
const NVSWITCH_FUNCTIONS: usize = 4;

/// Sets [`Device::manages_nvswitch`] and [`Device::shares_wire_with`].
pub(crate) fn find_roles(
    root: &Folder,
    adapters: &BTreeMap<String, PciDevice>,
    devices: &mut BTreeMap<String, Device>,
) {
    let functions = devices.iter().filter_map(|(name, device)| {
        let address = device.pci_address.as_deref()?;
        let pci = adapters.get(address).filter(|pci| !pci.virtual_function)?;
        Some(Function {
            name,
            address,
            device,
            pci,
            folder: device::folder(root, name, device.kind),
        })
    });
    let functions = functions.collect_vec();
    let (for_nvswitch, shared_wires) = (for_nvswitch(&functions), shared_wires(&functions));
    for (name, device) in devices {
        device.manages_nvswitch = for_nvswitch.contains(name);
        let wire = shared_wires.iter().find(|names| names.contains(name));
        device.shares_wire_with =
            wire.into_iter().flatten().filter(|n| *n != name).cloned().collect();
    }
}

/// A physical PCI function with its RDMA device.
struct Function<'a> {
    name: &'a str,
    address: &'a str,
    device: &'a Device,
    pci: &'a PciDevice,
    folder: Folder,
}

fn for_nvswitch(functions: &[Function]) -> BTreeSet<String> {
    let candidates =
        functions.iter().filter(|f| f.device.kind == Kind::InfiniBand && f.pci.id == "15b3:1021");
    let cards = candidates.into_group_map_by(|function| pci::slot(function.address));
    // The product data settles it, but it is slow to read and usually needs root.
    let is_marked = |function: &Function| {
        let data = function.folder.bytes("device/vpd", 4096);
        data.is_none_or(|data| memchr::memmem::find(&data, b"SW_MNG").is_some())
    };
    let marked = cards.values().filter(|all| all.len() == NVSWITCH_FUNCTIONS && is_marked(all[0]));
    marked.flatten().map(|function| function.name.to_owned()).collect()
}

/// Socket Direct: one card in several slots, each too slow for the port, with the same functions.
fn shared_wires(functions: &[Function]) -> Vec<BTreeSet<String>> {
    let key = |function: &Function| {
        let guid = function.folder.text("sys_image_guid")?;
        let is_set = guid.contains(|digit| !matches!(digit, '0' | ':'));
        let number = function.address.split_once('.')?.1.to_owned();
        is_set.then_some((guid, number))
    };
    let is_too_slow = |function: &&Function| {
        let mut rates = function.device.ports.values().filter_map(|port| port.rate.as_ref());
        function.pci.link.is_some_and(|link| rates.any(|rate| link.gbps() < rate.gbps))
    };
    let wires = functions.iter().filter_map(|f| Some((key(f)?, f))).into_group_map().into_values();
    let shared = wires.filter(|all| all.len() > 1 && all.iter().all(is_too_slow));
    shared.map(|all| all.iter().map(|function| function.name.to_owned()).collect()).collect()
}
