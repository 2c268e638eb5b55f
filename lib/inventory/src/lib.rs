//! What a host has for RDMA, read from `/sys`, `/proc`, `/dev` and the library folders.
//!
//! Reading never fails, blocks, loads a library or starts a process: what cannot be read is `None`
//! or absent. Everything is read under a root folder, so an unpacked sosreport serves as a host.
//!
//! ```
//! use fabbench_inventory::{Inventory, Readiness, default_root};
//!
//! match Inventory::read(&default_root()).readiness() {
//!     Readiness::NoHardware => println!("no RDMA hardware"),
//!     Readiness::Unusable(fault) => println!("{fault}"),
//!     Readiness::Usable(ports) => println!("best port: {}:{}", ports[0].device, ports[0].port),
//! }
//! ```
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod bond;
mod capacity;
mod card;
mod cgroup;
mod class;
mod counters;
mod device;
mod fault;
mod filter;
mod folder;
mod gpu;
mod kind;
mod library;
mod pci;
mod port;
mod readiness;
mod system;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use bond::{Bond, BondMember};
pub use cgroup::memory_limit;
pub use class::PortClass;
pub use counters::{CounterClass, Counters, Growth};
pub use device::{Access, Contexts, Device};
pub use fault::{Fault, PortCondition};
pub use filter::PortFilter;
use folder::Folder;
pub use gpu::{Distance, Gpu, Gpus, Route, peer_memory_module};
pub use kind::Kind;
pub use library::{Library, Software, Stack};
pub use pci::{PciDevice, PcieLink};
pub use port::{Gid, Netdev, PhysicalState, Port, PortState, Rate};
pub use readiness::{Interface, Readiness, UsablePort};
pub use system::{Cpu, CpuList, Kernel, Limit, Limits};

/// The folder to read a host from: `FABBENCH_ROOT` if set, else `/`.
pub fn default_root() -> PathBuf {
    std::env::var_os("FABBENCH_ROOT").filter(|root| !root.is_empty()).unwrap_or("/".into()).into()
}

/// One host. Outside [`Inventory::state`], two readings differ only if the host was changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    /// The host's own name for itself.
    pub hostname: Option<String>,
    /// The distribution, such as `Rocky Linux 9.4 (Blue Onyx)`.
    pub os: Option<String>,
    /// The running kernel.
    pub kernel: Kernel,
    /// Processors and their layout.
    pub cpu: Cpu,
    /// The reading process's limits, which often differ inside ssh or a batch job.
    pub limits: Limits,
    /// RDMA adapters on the PCI bus by address, whether or not a driver has claimed them.
    pub pci: BTreeMap<String, PciDevice>,
    /// RDMA devices by name.
    pub devices: BTreeMap<String, Device>,
    /// GPUs, and the way from each to the adapters.
    #[serde(skip_serializing_if = "Gpus::is_empty")]
    pub gpus: Gpus,
    /// The network interfaces that belong to RDMA ports, by name.
    pub netdevs: BTreeMap<String, Netdev>,
    /// Access to `/dev/infiniband/rdma_cm`.
    pub rdma_cm: Access,
    /// Installed libraries and providers.
    pub software: Software,
    /// The environment variables that configure fabric libraries, and no others.
    pub environment: BTreeMap<String, String>,
    /// What changes by itself from one reading to the next.
    pub state: State,
}

/// The volatile part of an [`Inventory`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    /// Differs after each boot.
    pub boot_id: Option<String>,
    /// Seconds since the boot.
    pub uptime_seconds: Option<u64>,
    /// The CPUs that the reading process may run on.
    pub allowed_cpus: CpuList,
    /// Whether the list of PCI devices could be read; if not, an adapter may have been missed.
    pub pci_visible: bool,
    /// Hardware contexts not in use, by device.
    pub free_contexts: BTreeMap<String, u32>,
}

impl Inventory {
    /// Reads the host under `root`, with this process's environment.
    pub fn read(root: &Path) -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self::read_with_environment(root, &variables.collect())
    }

    /// Reads the host under `root` as a process with these environment variables would see it.
    pub fn read_with_environment(root: &Path, variables: &BTreeMap<String, String>) -> Self {
        let root = Folder::new(root);
        let status = root.text("proc/self/status").unwrap_or_default();
        let mut devices = device::read_all(&root);
        let pci = pci::read_adapters(&root, &devices);
        card::find_roles(&root, &pci, &mut devices);
        let bus = root.at("sys/bus/pci/devices");
        Self {
            hostname: root.text("proc/sys/kernel/hostname").or_else(|| root.text("etc/hostname")),
            os: system::distribution(&root),
            kernel: Kernel::read(&root),
            cpu: Cpu::read(&root),
            limits: Limits::read(&root, &status),
            gpus: Gpus::read(&root, &pci),
            pci,
            netdevs: port::read_netdevs(&root, &devices),
            rdma_cm: Access::read(&root, "/dev/infiniband/rdma_cm"),
            software: Software::read(&root, variables),
            environment: system::fabric_variables(variables),
            state: State {
                boot_id: root.text("proc/sys/kernel/random/boot_id"),
                uptime_seconds: (root.text("proc/uptime"))
                    .and_then(|times| times.split('.').next()?.parse().ok()),
                allowed_cpus: CpuList::parse(
                    folder::field(&status, "Cpus_allowed_list", ':').unwrap_or_default(),
                ),
                pci_visible: bus.is_listable(),
                free_contexts: device::free_contexts(&root, &devices),
            },
            devices,
        }
    }

    /// The CPUs nearest to a device, or none if the host does not say.
    pub fn cpus_near(&self, device: &str) -> &[usize] {
        let Some(pci) = self.devices.get(device).and_then(|device| self.pci_of(device)) else {
            return &[];
        };
        match pci.numa_node.and_then(|node| self.cpu.numa_nodes.get(&node)) {
            Some(cpus) if pci.local_cpus.is_empty() => cpus,
            _ => &pci.local_cpus,
        }
    }

    /// The PCI function behind a device; software devices have none.
    pub fn pci_of(&self, device: &Device) -> Option<&PciDevice> {
        self.pci.get(device.pci_address.as_ref()?)
    }

    /// A port, by device name and number.
    pub fn port(&self, device: &str, port: u8) -> Option<&Port> {
        self.devices.get(device)?.ports.get(&port)
    }
}
