//! Finds Omni-Path hardware from sysfs and `/dev`. Asking the library instead can take 15 s.

use crate::{Error, ErrorKind};
use fabbench_inventory::{Device, Inventory, Kind, PortState};
use std::path::Path;

/// How far this host is from a working Omni-Path port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hardware {
    /// No adapter is on the PCI bus.
    Absent,
    /// There is an adapter, but the hfi1 driver has not claimed it.
    NoDriver,
    /// The driver runs, but there is no `/dev/hfi1_N`.
    NoDeviceNode,
    /// udev gave the adapter this other name, under which PSM2 does not look for it.
    Renamed(String),
    /// No port is active.
    PortDown,
    /// Other processes hold all the hardware contexts.
    NoFreeContext,
    /// An adapter has an active port and a free context.
    Ready,
}

impl Hardware {
    /// Looks under `root`, which is `/` except in tests.
    pub fn find(root: &Path) -> Self {
        let host = Inventory::read(root);
        if !has_device_node(root) {
            let on_the_bus = host.pci.values().any(|function| function.kind == Kind::OmniPath);
            return match (units(&host).next(), on_the_bus) {
                (Some(_), _) => Self::NoDeviceNode,
                (None, true) => Self::NoDriver,
                (None, false) => Self::Absent,
            };
        }
        let redirected = host.environment.contains_key("HFI_SYSFS_PATH");
        let active = || units(&host).filter(|(_, unit)| is_active(unit)).map(|(name, _)| name);
        match active().next() {
            None => Self::PortDown,
            Some(name) if !redirected && !units(&host).any(|(name, _)| is_hfi1(name)) => {
                Self::Renamed(name.clone())
            }
            _ if active().all(|name| host.contexts(name).is_some_and(|its| its.free == 0)) => {
                Self::NoFreeContext
            }
            _ => Self::Ready,
        }
    }

    /// What stands in the way of using the adapter, and what to do about it.
    pub fn obstacle(&self) -> Option<Error> {
        let (cause, remedy): (_, String) = match self {
            Self::Ready => return None,
            Self::Absent => (
                "PSM2 needs an Omni-Path adapter, and this host has none",
                "Use `--transport auto`, or run on a host with one".into(),
            ),
            Self::NoDriver => (
                "this host has an Omni-Path adapter, but its driver is not running",
                "Run `modprobe hfi1` as root, and look in `dmesg` for missing firmware".into(),
            ),
            Self::NoDeviceNode => (
                "the hfi1 driver is running, but there is no /dev/hfi1_N",
                "In a container, pass in /dev/hfi1_0; on a host, run `udevadm trigger`".into(),
            ),
            Self::Renamed(name) => (
                "udev has renamed the Omni-Path adapter, and PSM2 looks only for hfi1_N",
                format!(
                    "Point HFI_SYSFS_PATH at a link named hfi1_0 to /sys/class/infiniband/{name}"
                ),
            ),
            Self::PortDown => (
                "no Omni-Path port is active",
                "Check the cable with `opainfo`, and that a fabric manager (opafm) is running"
                    .into(),
            ),
            Self::NoFreeContext => (
                "the Omni-Path adapter has no free hardware context",
                "End other jobs on this host, or raise hfi1's num_user_contexts".into(),
            ),
        };
        Some(Error::new(ErrorKind::Unavailable, cause).advise(remedy))
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use fabbench_mockhost::{Card, MockHost};

    #[test]
    fn each_step_towards_a_working_port_is_told_apart() {
        let find = |host: &MockHost| Hardware::find(host.root());
        assert_eq!(find(&MockHost::infiniband(1)), Hardware::Absent);
        let renamed = MockHost::bare(1).with("opap1s0", &Card::OMNI_PATH);
        assert_eq!(find(&renamed), Hardware::Renamed("opap1s0".into()));
        let host = MockHost::omni_path(1);
        assert_eq!(find(&host), Hardware::Ready);
        assert_eq!(find(host.device("nfreectxts", 0)), Hardware::NoFreeContext);
        assert_eq!(find(host.port("state", "2: INIT")), Hardware::PortDown);
        assert_eq!(find(host.remove("dev/hfi1_0")), Hardware::NoDeviceNode);
        assert_eq!(find(host.remove("sys/class/infiniband")), Hardware::NoDriver);
    }
}
