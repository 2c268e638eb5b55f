//! What keeps an adapter, a device or a port from being used.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::kind::Driver;
use crate::library::install_hint;
use crate::{Access, Device, Interface, Inventory, Kind, PhysicalState, PortState, Stack};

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
        let ports = self.devices.values().flat_map(|device| device.ports.values());
        let members = ports.flat_map(|port| &port.bond).flat_map(|bond| &bond.members);
        let bonded: Vec<_> = members.flat_map(|member| &member.pci_address).collect();
        let unused = self.pci.iter().filter(|(address, adapter)| {
            !self.devices.values().any(|device| serves(device, *address, &adapter.driver))
                && !bonded.contains(address)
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
        unused.map(fault).collect()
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
        let interface = |name| Some((String::as_str(name), self.netdevs.get(name)?.enabled?));
        let condition = PortCondition {
            kind: port.kind,
            state: port.state,
            physical_state: port.physical_state,
            zero_guid: (device.node_guid.as_deref())
                .is_some_and(|guid| guid.chars().all(|digit| matches!(digit, '0' | ':'))),
            interface: port.netdev.as_ref().and_then(interface),
        };
        condition.fault(&format!("{name} port {number}"))
    }

    /// The first thing that keeps PSM2 from using an adapter, apart from the library itself.
    pub fn psm2_fault(&self) -> Option<Fault> {
        if !self.has_kind(Kind::OmniPath) {
            return Some(Fault::new(
                "hardware",
                "PSM2 needs an Omni-Path adapter, and this host has none",
                "Use `--transport auto`, or run on a host with one",
            ));
        }
        let fault = |(name, device): (&String, &Device)| {
            let node = device.native_node.as_ref()?;
            let ports: Option<Vec<_>> =
                device.ports.keys().map(|&port| self.port_fault(name, port)).collect();
            node_fault(name, node, device.nodes.get(node).copied().unwrap_or_default())
                .or_else(|| ports?.into_iter().next())
                .or_else(|| self.renamed_fault(name))
                .or_else(|| self.no_free_context_fault(name))
        };
        let units = self.devices.iter().filter(|(_, device)| device.kind == Kind::OmniPath);
        let faults: Vec<_> = units.map(fault).collect::<Option<_>>()?;
        faults.into_iter().next().or_else(|| self.driver_faults().into_iter().next())
    }

    /// Whether udev renamed the Omni-Path devices, of which `name` is one, so that PSM2 misses them.
    pub fn renamed_fault(&self, name: &str) -> Option<Fault> {
        let is_found =
            self.devices.contains_key("hfi1_0") || self.environment.contains_key("HFI_SYSFS_PATH");
        (!is_found).then(|| {
            Fault::new(
                "device-name",
                format!("udev renamed the hfi1 device to {name}, but PSM2 looks for hfi1_0"),
                format!(
                    "Set HFI_SYSFS_PATH=/sys/class/infiniband/{name} (through a link named \
                     hfi1_0 if that does not end in 0), or keep kernel names \
                     (NAME_KERNEL in /etc/udev/rules.d/60-rdma-persistent-naming.rules)"
                ),
            )
        })
    }

    fn no_free_context_fault(&self, name: &str) -> Option<Fault> {
        self.contexts(name).filter(|contexts| contexts.free == 0).map(|_| {
            Fault::new(
                "contexts",
                format!("{name} has no free hardware context"),
                "End other jobs on this host, or raise hfi1's num_user_contexts",
            )
        })
    }
}

/// What is known of a port's link, from sysfs or from a library.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortCondition<'a> {
    /// The port's family.
    pub kind: Kind,
    /// Its logical state.
    pub state: PortState,
    /// Its physical state.
    pub physical_state: PhysicalState,
    /// Whether its GUID is zero.
    pub zero_guid: bool,
    /// Its network interface, and whether that is enabled.
    pub interface: Option<(&'a str, bool)>,
}

impl PortCondition<'_> {
    /// What keeps the port from carrying traffic. The message starts with `label`.
    pub fn fault(&self, label: &str) -> Option<Fault> {
        Some(match (self.state, self.interface) {
            (PortState::Active | PortState::Unknown, _) => return None,
            _ if self.zero_guid && self.kind == Kind::InfiniBand => Fault::new(
                "port-guid",
                format!(
                    "{label} is not active: it has a zero GUID, as a new virtual function does"
                ),
                "On the physical host give it GUIDs (`ip link set PF vf N node_guid GUID`, and \
                 `port_guid`), rebind its driver, and enable virtualization in the subnet manager",
            ),
            (PortState::Init | PortState::Armed, _) if self.kind.has_subnet_manager() => {
                subnet_manager_fault(label, self)
            }
            (_, Some((name, enabled))) if !self.kind.has_subnet_manager() => {
                interface_down_fault(label, name, enabled)
            }
            _ => link_fault(label, self),
        })
    }
}

fn interface_down_fault(label: &str, netdev: &str, enabled: bool) -> Fault {
    let (state, remedy) = match enabled {
        false => ("is disabled", format!("Run `ip link set {netdev} up` as root")),
        true => (
            "is up but has no carrier",
            format!("Check the cable and the switch port; `ethtool {netdev}` shows the link"),
        ),
    };
    Fault::new("port-state", format!("{label} is down: its interface {netdev} {state}"), remedy)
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

fn subnet_manager_fault(label: &str, port: &PortCondition) -> Fault {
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

fn link_fault(label: &str, port: &PortCondition) -> Fault {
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
        PhysicalState::Unknown => ("it has no link", cable),
        PhysicalState::LinkUp => {
            ("the driver gives no reason", "Read `dmesg`, and check the cable and the switch port")
        }
    };
    Fault::new("port-state", format!("{label} is down: {cause}"), remedy)
}
