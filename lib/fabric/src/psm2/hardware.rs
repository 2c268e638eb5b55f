//! Finds Omni-Path hardware from sysfs and `/dev`. Asking the library instead can take 15 s.

use crate::Error;
use fabbench_inventory::{Device, Inventory, Kind, PortState};
use std::path::Path;

/// What keeps PSM2 from using an adapter of the host under `root`, and what to do about it.
pub(crate) fn hardware_fault(root: &Path) -> Option<Error> {
    Inventory::read(root).psm2_fault().map(Error::from)
}

/// The Omni-Path adapters, whatever their names.
pub(super) fn units(host: &Inventory) -> impl Iterator<Item = (&String, &Device)> {
    host.devices.iter().filter(|(_, device)| device.kind == Kind::OmniPath)
}

pub(super) fn is_active(unit: &Device) -> bool {
    unit.ports.values().any(|port| port.state == PortState::Active)
}

fn is_hfi1(name: &str) -> bool {
    name.strip_prefix("hfi1_").is_some_and(|unit| unit.parse::<u8>().is_ok())
}

/// Whether the library can start, if only for shared memory. It looks at nothing but a node's name.
pub(crate) fn has_device_node(root: &Path) -> bool {
    let mut nodes = std::fs::read_dir(root.join("dev")).into_iter().flatten().flatten();
    nodes.any(|node| node.file_name().to_str().is_some_and(is_hfi1))
}
