//! The content of `run.json`.

use std::sync::OnceLock;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The version of the run format that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// Everything about a run but its figures.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunInfo {
    /// See [`FORMAT_VERSION`].
    pub format_version: u32,
    /// The program that measured the run.
    pub tool: String,
    /// That program's version.
    pub tool_version: String,
    /// The command line.
    pub command: Vec<String>,
    /// When the run began, in RFC 3339 form and UTC. Empty if unknown.
    pub started: String,
    /// The same in all runs that one command made, as with `--repeat`.
    pub invocation: String,
    /// Whether everything that was planned was measured.
    pub complete: bool,
    /// Why the run ended early, if it lived to say so.
    pub failure: Option<String>,
    /// The transport's name.
    pub transport: String,
    /// What was to be measured. As in an inventory, "what changed" ignores its key `state`.
    pub plan: Value,
    /// Choices that were made, and why.
    pub notes: Vec<String>,
    /// Reasons to distrust the figures.
    pub warnings: Vec<String>,
    /// The lines that end a run of `p2p`: its main figures, what looks wrong, and any verdict.
    pub summary: Vec<String>,
    /// The hosts, in rank order.
    pub hosts: Vec<Host>,
    /// The hosts that the run went on without. The run is then incomplete, but its rows are whole.
    pub lost_hosts: Vec<LostHost>,
}

/// A host that could not be started, or that stopped answering.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LostHost {
    /// The name that the user gave it.
    pub name: String,
    /// What happened to it.
    pub reason: String,
    /// False if it never started. It is then not one of the run's `hosts`.
    pub during_run: bool,
}

/// One host of a run. Text that is unknown or does not apply is empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// The name that the user gave it.
    pub name: String,
    /// The kernel's boot id: runs that share it share their boot-to-boot noise.
    pub boot_id: String,
    /// The kernel release.
    pub kernel: String,
    /// The device and port in use.
    pub device: String,
    /// The link's rate. Absent where it is unknown, as for a software device.
    pub link_gbit_s: Option<f64>,
    /// The MTU in use.
    pub mtu: Option<u32>,
    /// What the host has. "What changed" ignores its top-level key `state`.
    pub inventory: Value,
    /// Each rank's pinning, clock, GID and so on. "What changed" ignores each one's key `state`.
    pub ranks: Vec<Value>,
}

impl RunInfo {
    /// Describes a run that this process starts now.
    pub fn new(plan: Value) -> Self {
        static INVOCATION: OnceLock<String> = OnceLock::new();
        let started = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let invocation = INVOCATION.get_or_init(|| format!("{started}/{}", std::process::id()));
        Self {
            format_version: FORMAT_VERSION,
            tool: "fabbench".into(),
            tool_version: env!("CARGO_PKG_VERSION").into(),
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            started,
            invocation: invocation.clone(),
            plan,
            ..Self::default()
        }
    }

    /// Whether the run is complete, or why not.
    pub fn outcome(&self) -> Result<(), &str> {
        match &self.failure {
            _ if self.complete => Ok(()),
            Some(failure) => Err(failure),
            None => Err("it was killed, or is still going"),
        }
    }

    pub(crate) fn conclude(&mut self, outcome: Result<(), &str>) {
        self.complete = outcome.is_ok();
        self.failure = outcome.err().map(str::to_owned);
    }
}
