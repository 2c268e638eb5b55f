//! Live probes: which to run on a host, and their results.

use std::fmt;

use fabbench_inventory::{Interface, Inventory, Stack, UsablePort};
use serde::{Deserialize, Serialize};

use crate::Requirements;

/// A port to move data through.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbePort {
    /// How to drive it.
    pub interface: Interface,
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// The N of `/dev/hfi1_N`, by which PSM2 knows the device.
    pub unit: Option<u8>,
    /// The GID index that the user asked for.
    pub gid_index: Option<u8>,
    /// The partition that the user asked for.
    pub pkey: Option<u16>,
    /// Between hosts with several verbs ports: all that are to be tried, as a list for `--device`.
    /// The transfer then takes the best of them.
    pub all_ports: Option<String>,
}

impl ProbePort {
    fn new(
        inventory: &Inventory,
        port: &UsablePort,
        interface: Interface,
        requirements: &Requirements,
    ) -> Self {
        let node = inventory.devices[&port.device].native_node.as_ref();
        let unit = node.and_then(|node| node.strip_prefix("/dev/hfi1_")?.parse().ok());
        let (gid_index, pkey) = (requirements.gid_index, requirements.pkey);
        let (device, port) = (port.device.clone(), port.port);
        Self { interface, device, port, unit, gid_index, pkey, all_ports: None }
    }
}

impl fmt::Display for ProbePort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} port {} through {}", self.device, self.port, self.interface.stack())
    }
}

/// A call into a foreign library, to be made in a child process with a deadline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probe {
    /// Loads a library and lets it look for hardware, as an MPI start does.
    Discover(Stack),
    /// Asks libfabric what it offers with `FI_PROVIDER` unset.
    AllProviders,
    /// Sends data through a port and back.
    Loopback(ProbePort),
    /// Registers a GPU's memory with an adapter.
    GpuMemory {
        /// The GPU's PCI address.
        gpu: String,
        /// The adapter's name.
        device: String,
    },
}

impl Probe {
    /// The probes for a host.
    pub fn plan(inventory: &Inventory, requirements: &Requirements) -> Vec<Self> {
        let installed = |stack: &Stack| inventory.software.has(*stack) != Some(false);
        let mut probes: Vec<_> =
            Stack::ALL.into_iter().filter(installed).map(Self::Discover).collect();
        if installed(&Stack::Libfabric) && inventory.environment.contains_key("FI_PROVIDER") {
            probes.push(Self::AllProviders);
        }
        for port in requirements.ports(inventory) {
            let transfers = port
                .interfaces
                .iter()
                .map(|&interface| ProbePort::new(inventory, &port, interface, requirements));
            probes.extend(transfers.map(Self::Loopback));
        }
        probes.extend(crate::host::gpu::probes(inventory, requirements));
        probes
    }

    /// Whether this is a transfer through a library that stalled or crashed in discovery.
    pub fn is_blocked_by(&self, results: &[ProbeResult]) -> bool {
        let Self::Loopback(transfer) = self else { return false };
        let discovery = Self::Discover(transfer.interface.stack());
        results.iter().any(|result| result.probe == discovery && result.status.stalled_or_crashed())
    }
}

/// What a probe found out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeOutput {
    /// The library's release, as it states it.
    pub version: Option<String>,
    /// The devices or providers that it offers.
    pub names: Vec<String>,
    /// What a transfer moved, and how.
    pub detail: String,
    /// With [`ProbePort::all_ports`]: each port of the first host with each of the second that it reaches.
    pub reached: Vec<[(String, u8); 2]>,
}

/// A library's error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeError {
    /// The call, its error code and its meaning.
    pub message: String,
    /// The first message size that failed, if the connection itself was made.
    pub failed_bytes: Option<usize>,
    /// The next step, if the library knows one.
    pub remedy: Option<String>,
    /// As [`ProbeOutput::reached`], if all ports were tried before the failure.
    pub reached: Option<Vec<[(String, u8); 2]>>,
}

/// How a probe ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeStatus {
    /// It completed without an error.
    Succeeded(ProbeOutput),
    /// The library returned an error.
    Failed(ProbeError),
    /// The loader could not load the library, for this reason.
    LoadFailed(String),
    /// It was ended at its deadline.
    Stalled,
    /// It died in this way.
    Crashed(String),
    /// It could not be started, for this reason.
    NotRun(String),
}

impl ProbeStatus {
    pub(crate) fn stalled_or_crashed(&self) -> bool {
        matches!(self, Self::Stalled | Self::Crashed(_))
    }
}

/// A probe and its result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    /// What was tried.
    pub probe: Probe,
    /// How it ended.
    pub status: ProbeStatus,
    /// How long it ran.
    pub seconds: f64,
    /// How much of that it slept, rather than working or waiting for a CPU or a disk.
    pub asleep_seconds: f64,
    /// The last line that the library printed.
    pub printed: Option<String>,
}

impl ProbeResult {
    /// The result of a probe that could not be started.
    pub fn not_run(probe: Probe, why: impl fmt::Display) -> Self {
        let status = ProbeStatus::NotRun(why.to_string());
        Self { probe, status, seconds: 0.0, asleep_seconds: 0.0, printed: None }
    }

    /// What went wrong, as the end of a sentence.
    pub(crate) fn describe(&self) -> String {
        let what = match &self.status {
            ProbeStatus::Succeeded(_) => "answered".to_owned(),
            ProbeStatus::Failed(ProbeError { message, failed_bytes: None, .. }) => message.clone(),
            ProbeStatus::Failed(ProbeError { message, failed_bytes: Some(bytes), .. }) => {
                format!("the first size that fails is {bytes} B: {message}")
            }
            ProbeStatus::LoadFailed(why) => format!("does not load: {why}"),
            ProbeStatus::Stalled => format!("stalls: no answer after {:.0} s", self.seconds),
            ProbeStatus::Crashed(how) => format!("crashes ({how})"),
            ProbeStatus::NotRun(why) => format!("was not tried: {why}"),
        };
        match &self.printed {
            Some(line) if !what.contains(line) => format!("{what}; it printed \"{line}\""),
            _ => what,
        }
    }
}
