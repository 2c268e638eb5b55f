//! The messages of `doctor`.

use fabbench_doctor::{ProbePort, ProbeResult, Requirements};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// Keeps this doctor's transfers apart from other jobs on Omni-Path.
pub type JobKey = [u8; 16];

/// Reads a host's inventory and runs its probes.
#[derive(Serialize, Deserialize)]
pub struct Examine {
    /// By default, each host's own `FABBENCH_ROOT` or `/`.
    pub root: Option<PathBuf>,
    /// Runs the probes under another root too.
    pub live: bool,
    pub requirements: Requirements,
}

/// Runs this host's ends of transfers between hosts, all at once.
#[derive(Serialize, Deserialize)]
pub struct Reach {
    pub ends: Vec<End>,
    pub key: JobKey,
}

#[derive(Serialize, Deserialize)]
pub struct End {
    /// Ends 2N and 2N + 1 belong together.
    pub number: usize,
    pub port: ProbePort,
    /// The rank that has the other end.
    pub peer: usize,
}

/// How one end of a transfer ended.
#[derive(Serialize, Deserialize)]
pub struct EndResult {
    pub result: ProbeResult,
    /// Whether it failed only because the other end did.
    pub peer_gave_up: bool,
}
