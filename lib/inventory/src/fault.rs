//! What keeps an adapter, a device or a port from being used.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::kind::Driver;
use crate::library::install_hint;
use crate::{Access, Device, Interface, Inventory, Kind, PhysicalState, Port, PortState, Stack};

/// A cause, with its evidence, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// The doctor check that reports it, such as `subnet-manager`.
    pub check: String,
    /// What is wrong.
    pub message: String,
    /// What to do.
    pub remedy: String,
}

impl Fault {
    /// Makes a fault of its three parts.
    pub fn new(check: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { check: check.to_owned(), message: message.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}. {}.", self.message, self.remedy)
    }
}

impl Inventory {
    /// The adapters on the PCI bus that have no RDMA device, each with the reason.
    pub fn driver_faults(&self) -> Vec<Fault> {
        // Where a device's address is unknown, it may be any adapter that has its driver.
        let serves = |device: &Device, address, driver: &Option<String>| match &device.pci_address {
            Some(own) if crate::pci::is_address(own) => own == address,
            _ => !device.software && (driver.is_none() || device.driver == *driver),
        };
        let idle = self.pci.iter().filter(|(address, adapter)| {
            !self.devices.values().any(|device| serves(device, *address, &adapter.driver))
        });
        let fault = |(address, adapter): (&String, &crate::PciDevice)| {
            let card = format!("the {} adapter at PCI {address} ({})", adapter.kind, adapter.id);
            let usual = adapter.usual_driver.as_deref().and_then(Driver::named);
            let load = usual.map_or("its driver".into(), |d| format!("`modprobe {}`", d.module));
            let remedy = format!(
                "Load the RDMA driver ({load}, as root) and read `dmesg` if that fails; \
                 {} loads it at boot",
                install_hint("rdma-core", "rdma-core")
            );
            match adapter.driver.as_deref() {
                None => Fault::new("driver", format!("{card} has no driver bound"), remedy),
                Some(stub @ ("vfio-pci" | "pci-stub")) => Fault::new(
                    "driver",
                    format!("{card} is reserved for a virtual machine by the {stub} driver"),
                    "Run inside that machine, or bind the adapter to its own driver",
                ),
                Some(driver) => Fault::new(
                    "driver",
                    format!("{card} is bound to the {driver} driver but has no RDMA device"),
                    remedy,
                ),
            }
        };
        idle.map(fault).collect()
    }

    /// What keeps a device from being opened through an interface: its node, then its libraries.
    pub fn interface_fault(&self, name: &str, interface: Interface) -> Option<Fault> {
        let device = self.devices.get(name)?;
        let uses_verbs = interface == Interface::Verbs || device.kind == Kind::Efa;
        let node = if uses_verbs { &device.verbs_node } else { &device.native_node };
        let Some(node) = node else {
            return Some(Fault::new(
                "device-node",
                format!(
                    "{name} has no /dev/infiniband/uverbs device node, nor one listed in sysfs"
                ),
                "Run `modprobe ib_uverbs` as root; in a container, also pass /dev/infiniband in",
            ));
        };
        let needs_cm = device.kind == Kind::Iwarp;
        node_fault(name, node, device.nodes.get(node).copied().unwrap_or_default())
            .or_else(|| needs_cm.then(|| self.connection_manager_fault(name)).flatten())
            .or_else(|| self.library_fault(name, device.kind, interface.stack()))
            .or_else(|| uses_verbs.then(|| self.provider_fault(name, device)).flatten())
    }

    fn connection_manager_fault(&self, name: &str) -> Option<Fault> {
        let user = format!("{name}, an iWARP device that connects only through rdma_cm,");
        let mut fault = node_fault(&user, "/dev/infiniband/rdma_cm", self.rdma_cm);
        if let (Some(fault), Access::Missing) = (&mut fault, self.rdma_cm) {
            fault.remedy =
                "Run `modprobe rdma_ucm` as root; in a container, pass the node in".into();
        }
        fault.or_else(|| self.library_fault(name, Kind::Iwarp, Stack::Rdmacm))
    }

    fn library_fault(&self, name: &str, kind: Kind, stack: Stack) -> Option<Fault> {
        (self.software.has(stack) == Some(false)).then(|| {
            Fault::new(
                "library",
                format!("{name} ({kind}) needs {stack}, but {} is not installed", stack.soname()),
                format!("Run {}, or add its folder to LD_LIBRARY_PATH", stack.install_hint()),
            )
        })
    }

    fn provider_fault(&self, name: &str, device: &Device) -> Option<Fault> {
        let wanted = Driver::named(device.driver.as_deref()?)?.providers;
        let found = wanted.iter().any(|provider| self.software.verbs_providers.contains(*provider));
        let provider = wanted.first().filter(|_| self.software.visible && !found)?;
        Some(Fault::new(
            "provider",
            format!(
                "libibverbs will not list {name}: its {provider} provider library \
                 (lib{provider}-rdmav*.so) is not installed"
            ),
            format!("Run {}", install_hint("libibverbs", "ibverbs-providers")),
        ))
    }

    /// What keeps a port from carrying traffic.
    pub fn port_fault(&self, name: &str, number: u8) -> Option<Fault> {
        let device = self.devices.get(name)?;
        let port = device.ports.get(&number)?;
        let label = format!("{name} port {number}");
        let zero_guid = (device.node_guid.as_deref())
            .is_some_and(|guid| guid.chars().all(|digit| matches!(digit, '0' | ':')));
        match port.state {
            PortState::Active | PortState::Unknown => None,
            _ if zero_guid && port.kind == Kind::InfiniBand => Some(Fault::new(
                "port-guid",
                format!(
                    "{label} is not active: it has a zero GUID, as a new virtual function does"
                ),
                "On the physical host give it GUIDs (`ip link set PF vf N node_guid GUID`, and \
                 `port_guid`), rebind its driver, and enable virtualization in the subnet manager",
            )),
            PortState::Init | PortState::Armed if port.kind.has_subnet_manager() => {
                Some(subnet_manager_fault(&label, port))
            }
            _ if port.kind.has_subnet_manager() => Some(link_fault(&label, port)),
            _ => Some(self.ethernet_fault(&label, port)),
        }
    }

    fn ethernet_fault(&self, label: &str, port: &Port) -> Fault {
        let netdev = port.netdev.as_deref().unwrap_or("INTERFACE");
        match self.netdevs.get(netdev).and_then(|netdev| netdev.enabled) {
            Some(false) => Fault::new(
                "port-state",
                format!("{label} is down: its interface {netdev} is disabled"),
                format!("Run `ip link set {netdev} up` as root"),
            ),
            Some(true) => Fault::new(
                "port-state",
                format!("{label} is down: its interface {netdev} is up but has no carrier"),
                format!("Check the cable and the switch port; `ethtool {netdev}` shows the link"),
            ),
            None => link_fault(label, port),
        }
    }
}

fn node_fault(user: &str, node: &str, access: Access) -> Option<Fault> {
    match access {
        Access::Granted => None,
        Access::Missing => Some(Fault::new(
            "device-node",
            format!("{user} is in sysfs, but the device node {node} is missing"),
            format!(
                "In a container, pass it in (`--device {node}`); on a host, reload the driver or \
                 run `udevadm trigger` as root"
            ),
        )),
        Access::Denied => Some(Fault::new(
            "device-node",
            format!("{user} is in sysfs, but this user has no permission to open {node}"),
            format!(
                "Run `chmod 666 {node}` as root, as rdma-core's udev rules do; in a container or \
                 a batch job, allow the device in its cgroup"
            ),
        )),
    }
}

fn subnet_manager_fault(label: &str, port: &Port) -> Fault {
    let (manager, packages) = match port.kind {
        Kind::OmniPath => ("opafm", install_hint("opa-fm", "opa-fm")),
        _ => ("opensm", install_hint("opensm", "opensm")),
    };
    let message = match port.state {
        PortState::Armed => "stays in state ARMED: the subnet manager has not activated it",
        _ => "stays in state INIT: no subnet manager has configured it",
    };
    Fault::new(
        "subnet-manager",
        format!("{label} has a link but {message}"),
        format!(
            "Start the switch's subnet manager, or {manager} on one host: {packages}, then \
             `systemctl enable --now {manager}`. If one runs already, read its log"
        ),
    )
}

fn link_fault(label: &str, port: &Port) -> Fault {
    let cable = "Check the cable at both ends, and that the switch port is powered and enabled";
    let (cause, remedy) = match port.physical_state {
        PhysicalState::Disabled if port.kind == Kind::OmniPath => {
            ("it is disabled", "Run `opaportconfig enable` as root")
        }
        PhysicalState::Disabled if port.kind.has_subnet_manager() => {
            ("it is disabled", "Enable it as root: `ibportstate -C DEVICE -D 0 PORT enable`")
        }
        PhysicalState::Disabled => {
            ("it is disabled or has no carrier", "Bring its interface up, and check the cable")
        }
        PhysicalState::Polling => {
            ("it is polling, with no cable or nothing at the other end", cable)
        }
        PhysicalState::Offline => ("it is offline, with no cable or an unsupported one", cable),
        PhysicalState::Training => (
            "link training does not finish",
            "Reseat or replace the cable, and check that both ends share a speed",
        ),
        PhysicalState::LinkUp | PhysicalState::Unknown => {
            ("the driver gives no reason", "Read `dmesg`, and check the cable and the switch port")
        }
    };
    Fault::new("port-state", format!("{label} is down: {cause}"), remedy)
}
