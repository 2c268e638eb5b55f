//! Finds Omni-Path hardware from sysfs and `/dev`. Asking the library instead can take 15 s.

use crate::{Error, ErrorKind};
use std::fs;
use std::path::{Path, PathBuf};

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

const INTEL: &str = "0x8086";
const ADAPTERS: [&str; 2] = ["0x24f0", "0x24f1"];

impl Hardware {
    /// Looks under `root`, which is `/` except in tests.
    pub fn find(root: &Path) -> Self {
        let units = units(root);
        if !has_device_node(root) {
            return match (units.is_empty(), is_on_the_bus(root)) {
                (false, _) => Self::NoDeviceNode,
                (true, true) => Self::NoDriver,
                (true, false) => Self::Absent,
            };
        }
        let redirected = std::env::var_os("HFI_SYSFS_PATH").is_some();
        let active: Vec<_> = units.iter().filter(|unit| is_active(unit)).collect();
        match active.first() {
            None => Self::PortDown,
            Some(unit) if !redirected && !units.iter().any(|unit| is_hfi1(unit)) => {
                Self::Renamed(name(unit))
            }
            _ if active.iter().all(|unit| read(unit, "nfreectxts") == "0") => Self::NoFreeContext,
            _ => Self::Ready,
        }
    }

    /// Whether the library can start, if only for shared memory.
    pub fn has_device_node(&self) -> bool {
        !matches!(self, Self::Absent | Self::NoDriver | Self::NoDeviceNode)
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

/// The sysfs folders of the devices that hfi1 drives, whatever their names.
pub(super) fn units(root: &Path) -> Vec<PathBuf> {
    let driven = |unit: &PathBuf| {
        fs::read_link(unit.join("device/driver")).is_ok_and(|driver| driver.ends_with("hfi1"))
    };
    children(&root.join("sys/class/infiniband")).into_iter().filter(driven).collect()
}

pub(super) fn is_active(unit: &Path) -> bool {
    children(&unit.join("ports")).iter().any(|port| read(port, "state").starts_with("4:"))
}

pub(super) fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned()
}

fn is_hfi1(path: &Path) -> bool {
    name(path).strip_prefix("hfi1_").is_some_and(|unit| unit.parse::<u8>().is_ok())
}

fn has_device_node(root: &Path) -> bool {
    children(&root.join("dev")).iter().any(|node| is_hfi1(node))
}

fn is_on_the_bus(root: &Path) -> bool {
    children(&root.join("sys/bus/pci/devices")).iter().any(|device| {
        read(device, "vendor") == INTEL && ADAPTERS.contains(&read(device, "device").as_str())
    })
}

fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_towards_a_working_port_is_told_apart() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let after = |path: &str, text: &str| {
            fs::create_dir_all(at(path).parent().unwrap()).unwrap();
            fs::write(at(path), text).unwrap();
            Hardware::find(root.path())
        };
        assert_eq!(after("sys/bus/pci/devices/a/vendor", "0x8086\n"), Hardware::Absent);
        assert_eq!(after("sys/bus/pci/devices/a/device", "0x24f0\n"), Hardware::NoDriver);
        let unit = "sys/class/infiniband/opap1s0";
        fs::create_dir_all(at(unit).join("device")).unwrap();
        std::os::unix::fs::symlink("../drivers/hfi1", at(unit).join("device/driver")).unwrap();
        let state = format!("{unit}/ports/1/state");
        assert_eq!(after(&state, "2: INIT\n"), Hardware::NoDeviceNode);
        assert_eq!(after("dev/hfi1_0", ""), Hardware::PortDown);
        assert_eq!(after(&state, "4: ACTIVE\n"), Hardware::Renamed("opap1s0".into()));
        fs::rename(at(unit), at("sys/class/infiniband/hfi1_0")).unwrap();
        let free = "sys/class/infiniband/hfi1_0/nfreectxts";
        assert_eq!(after(free, "0\n"), Hardware::NoFreeContext);
        assert_eq!(after(free, "16\n"), Hardware::Ready);
    }
}
