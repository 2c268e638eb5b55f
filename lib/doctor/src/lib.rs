//! Says why a fabric does not work, and how to fix it.
//!
//! Everything here is a pure function of [`Host`]s: their inventories and, where they were run,
//! the results of live [`Probe`]s. Running the probes is the caller's work.
//!
//! ```
//! use fabbench_doctor::{Host, diagnose};
//! use fabbench_inventory::{Inventory, default_root};
//!
//! let host = Host::new("here", Inventory::read(&default_root()));
//! for check in diagnose(&[host]).iter().filter(|check| check.is_finding()) {
//!     println!("{check}");
//! }
//! ```
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod addresses;
mod check;
mod cluster;
mod explain;
mod host;
mod networks;
mod probe;
mod reach;
mod recognise;
mod report;

use std::collections::BTreeMap;
use std::path::Path;

use fabbench_inventory::{Counters, Interface, Inventory, PortFilter, UsablePort};
use serde::{Deserialize, Serialize};

pub use check::{Check, Status};
pub use explain::explain;
pub use host::contexts_fault;
pub use networks::are_direct_cables;
pub use probe::{Probe, ProbeError, ProbeOutput, ProbePort, ProbeResult, ProbeStatus};
pub use reach::{PairProbe, REACH_ROUNDS, check_reach, plan_reach};
pub use recognise::{KnownMessage, Recognised, known_messages, recognise};
pub use report::{Report, Verdict};

/// What is known of one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Host {
    /// Its name in reports.
    pub name: String,
    /// What it has.
    pub inventory: Inventory,
    /// What is to run on it.
    pub requirements: Requirements,
    /// Counters by device and port, where they were read.
    pub counters: BTreeMap<String, BTreeMap<u8, Counters>>,
    /// `None` if live probes were not run.
    pub probes: Option<Vec<ProbeResult>>,
    /// What [`check_reach`] found for each port that it tried. Ports with the same number, on any
    /// host, are on one network. A port with `None` reached no other host.
    #[serde(skip)]
    pub networks: BTreeMap<(String, u8), Option<usize>>,
}

impl Host {
    /// A host of which only the inventory is known.
    pub fn new(name: impl Into<String>, inventory: Inventory) -> Self {
        Self { name: name.into(), inventory, ..Self::default() }
    }

    /// Reads the counters of the ports that `requirements` allows, under the root of its inventory.
    pub fn read_counters(&mut self, root: &Path) {
        for (name, device) in &self.inventory.devices {
            for &port in device.ports.keys().filter(|&&n| self.requirements.devices.allows(name, n))
            {
                let counters = Counters::read(root, name, port);
                self.counters.entry(name.clone()).or_default().insert(port, counters);
            }
        }
    }
}

/// What the user means to run. The default is one rank per host, on whatever works.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Requirements {
    /// Ranks on each host.
    pub ranks_per_host: Option<u32>,
    /// The interface that must work.
    pub interface: Option<Interface>,
    /// The ports that must work.
    pub devices: PortFilter,
    /// The GID index that must exist.
    pub gid_index: Option<u8>,
    /// The partition that hosts must be in.
    pub pkey: Option<u16>,
    /// Whether GPU memory must work, or is left unchecked. By default it is checked where there are GPUs.
    pub gpu_memory: Option<bool>,
}

impl Requirements {
    /// The usable ports that `devices` allows, best first.
    pub fn ports(&self, inventory: &Inventory) -> Vec<UsablePort> {
        inventory.port_classes(&self.devices).into_iter().flat_map(|class| class.ports).collect()
    }
}

/// Checks each host from the bottom of the stack up, then the hosts against each other.
pub fn diagnose(hosts: &[Host]) -> Vec<Check> {
    let mut checks: Vec<_> = hosts.iter().flat_map(|host| host::check(host, hosts.len())).collect();
    cluster::check(hosts, &mut checks);
    checks
}

/// The findings that can keep a benchmark from starting, failures first. Those that only slow it, or
/// that concern other programs, are left out.
pub fn startup_faults(hosts: &[Host]) -> Vec<Check> {
    const HARMLESS: &str =
        "pcie port-rate bond link-flaps numa counters firmware discovery odd-host";
    let on_verbs = hosts.iter().all(|host| host.requirements.interface == Some(Interface::Verbs));
    let mut checks = diagnose(hosts);
    checks.retain(|check| match &*check.id {
        "hardware" => check.status == Status::Fail,
        "environment" | "device-name" if on_verbs => false,
        id => check.is_finding() && !HARMLESS.split(' ').any(|harmless| harmless == id),
    });
    checks.sort_by_key(|check| std::cmp::Reverse(check.status));
    checks
}
