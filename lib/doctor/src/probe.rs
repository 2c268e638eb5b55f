//! Live probes: which to run on a host, and what came of them.

use std::fmt;

use fabbench_inventory::{Interface, Inventory, Stack, UsablePort};
use serde::{Deserialize, Serialize};

use crate::{Check, Status, Wants};

/// A port to move data through.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// How to drive it.
    pub interface: Interface,
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// The GID index that the user asked for.
    pub gid_index: Option<u16>,
    /// The partition that the user asked for.
    pub pkey: Option<u16>,
}

impl Transfer {
    /// A transfer through `port` by `interface`, with the user's wishes.
    pub fn new(port: &UsablePort, interface: Interface, wants: &Wants) -> Self {
        let (gid_index, pkey) = (wants.gid_index, wants.pkey);
        Self { interface, device: port.device.clone(), port: port.port, gid_index, pkey }
    }
}

impl fmt::Display for Transfer {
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
    Loopback(Transfer),
}

impl Probe {
    /// The probes for a host.
    pub fn plan(inventory: &Inventory, wants: &Wants) -> Vec<Self> {
        let installed = |stack: &Stack| inventory.software.has(*stack) != Some(false);
        let mut probes: Vec<_> =
            Stack::ALL.into_iter().filter(installed).map(Self::Discover).collect();
        if installed(&Stack::Libfabric) && inventory.environment.contains_key("FI_PROVIDER") {
            probes.push(Self::AllProviders);
        }
        for port in wants.ports(inventory) {
            let transfers = port.interfaces.iter().map(|&way| Transfer::new(&port, way, wants));
            probes.extend(transfers.map(Self::Loopback));
        }
        probes
    }
}

/// What a probe found out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The library's release, as it states it.
    pub version: Option<String>,
    /// The devices or providers that it offers.
    pub names: Vec<String>,
    /// What a transfer moved, and how.
    pub detail: String,
}

/// A library's error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The call, its error code and its meaning.
    pub message: String,
    /// The first message size that failed, if the connection itself was made.
    pub failed_bytes: Option<usize>,
}

/// How a probe ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It did all that was asked.
    Answered(Answer),
    /// The library returned an error.
    Refused(Refusal),
    /// The loader could not load the library, for this reason.
    Unloadable(String),
    /// It was ended at its deadline.
    Stalled,
    /// It died in this way.
    Crashed(String),
    /// It could not be started, for this reason.
    NotRun(String),
}

impl Outcome {
    pub(crate) fn is_abnormal(&self) -> bool {
        matches!(self, Self::Stalled | Self::Crashed(_))
    }
}

/// A probe and what came of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    /// What was tried.
    pub probe: Probe,
    /// How it ended.
    pub outcome: Outcome,
    /// How long it ran.
    pub seconds: f64,
    /// How much of that it slept, rather than working or waiting for a CPU or a disk.
    pub asleep_seconds: f64,
    /// The last line that the library printed.
    pub printed: Option<String>,
}

impl ProbeResult {
    /// What went wrong, to follow a subject.
    pub(crate) fn trouble(&self) -> String {
        let what = match &self.outcome {
            Outcome::Answered(_) => "answered".to_owned(),
            Outcome::Refused(Refusal { message, failed_bytes: None }) => message.clone(),
            Outcome::Refused(Refusal { message, failed_bytes: Some(bytes) }) => {
                format!("the first size that fails is {bytes} B: {message}")
            }
            Outcome::Unloadable(why) => format!("does not load: {why}"),
            Outcome::Stalled => format!("stalls: no answer after {:.0} s", self.seconds),
            Outcome::Crashed(how) => format!("crashes ({how})"),
            Outcome::NotRun(why) => format!("was not tried: {why}"),
        };
        match &self.printed {
            Some(line) if !what.contains(line) => format!("{what}; it printed \"{line}\""),
            _ => what,
        }
    }
}

/// Judges an exchange between `host` and `peer` over the fabric, from the result at `host`.
pub fn reach_check(host: &str, peer: &str, result: &ProbeResult) -> Check {
    let failed = |id| {
        let message = format!("no exchange with {peer} over the fabric: {}", result.trouble());
        Check::new(id, host, Status::Fail, message)
    };
    match &result.outcome {
        Outcome::Answered(answer) => {
            Check::new("reach", host, Status::Pass, format!("reaches {peer}: {}", answer.detail))
        }
        Outcome::NotRun(why) => Check::new("reach", host, Status::Skip, why),
        Outcome::Refused(Refusal { failed_bytes: Some(bytes @ 2..), .. }) => Check {
            message: format!(
                "1 B reaches {peer}, but the first size that fails is {bytes} B: something \
                 between them drops frames of the hosts' MTU"
            ),
            ..failed("mtu")
        }
        .remedy("Raise the MTU of every switch port on the path, or lower it on the hosts"),
        _ => failed("reach").remedy(
            "Check that both are cabled to one fabric and share a partition or VLAN; on RoCE, \
             that they can ping each other there and that UDP port 4791 is open",
        ),
    }
}
