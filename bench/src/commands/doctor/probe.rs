//! The child process that calls a fabric library, so that a stall or a crash harms nothing else.

use super::transfer;
use crate::exit::{Failure, Status};
use crate::protocol::probe::JobKey;
use fabbench_doctor::{Probe, ProbeError, ProbeOutput, ProbeStatus};
use fabbench_fabric::foreign::Foreign;
use fabbench_fabric::{Error, ErrorKind, ofi, psm2, verbs};
use fabbench_inventory::Stack;
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::time::Duration;

/// Starts the line that holds the outcome, among whatever the library prints.
pub(super) const ANSWER_MARK: &str = "fabbench-probe: ";

/// What a child prints: how its probe ended, and whether only because the other end gave up.
pub(super) type Answer = (ProbeStatus, bool);

pub(super) fn job_key() -> Result<JobKey, Failure> {
    Ok(psm2::Config::new(psm2::Devices::Adapter).map_err(Failure::incomplete)?.job_key)
}

/// What a child is to do.
#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    pub probe: Probe,
    pub timeout: Duration,
    /// Which end of a transfer it is: 0 or 1.
    pub side: usize,
    pub key: JobKey,
}

impl Task {
    pub fn alone(probe: Probe, timeout: Duration) -> Self {
        Self { probe, timeout, side: 0, key: JobKey::default() }
    }
}

/// Runs this process as `fabbench probe TASK`.
pub fn serve(task: &str) -> Result<Status, Failure> {
    answer(task).map(|()| Status::Fine).map_err(Failure::incomplete)
}

fn answer(task: &str) -> io::Result<()> {
    let task: Task = serde_json::from_str(task)?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let outcome: Answer = match &task.probe {
        Probe::Discover(stack) => (discover(*stack), false),
        Probe::AllProviders => (discover(Stack::Libfabric), false),
        Probe::Loopback(port) => transfer::run(port, &task),
        Probe::GpuMemory { gpu, device } => (super::gpu::register(gpu, device), false),
    };
    let line = format!("\n{ANSWER_MARK}{}\n", serde_json::to_string(&outcome)?);
    io::stdout().write_all(line.as_bytes())
}

pub(super) fn refusal(error: &Error) -> ProbeError {
    let remedy = error.remedy().map(str::to_owned);
    ProbeError { message: error.cause().to_owned(), remedy, ..ProbeError::default() }
}

/// Does what a program that uses the library does as it starts.
fn discover(stack: Stack) -> ProbeStatus {
    let library = match Foreign::load(stack) {
        Ok(library) => library,
        Err(error) => return ProbeStatus::LoadFailed(error.to_string()),
    };
    let answer = match stack {
        Stack::Verbs => {
            verbs::Device::names().map(|names| ProbeOutput { names, ..ProbeOutput::default() })
        }
        Stack::Psm2 => psm2::Library::init_regardless()
            .and_then(|psm2| psm2.units())
            .map(|_| ProbeOutput::default()),
        Stack::Libfabric => providers(),
        Stack::Ucx => Ok(ProbeOutput { version: library.ucx_version(), ..ProbeOutput::default() }),
        Stack::Rdmacm | Stack::Psm | Stack::Dapl => Ok(ProbeOutput::default()),
    };
    match answer {
        Ok(answer) => ProbeStatus::Succeeded(answer),
        Err(error) if stack == Stack::Libfabric && error.kind() == ErrorKind::Unsupported => {
            ProbeStatus::NotRun(error.to_string())
        }
        Err(error) => ProbeStatus::Failed(refusal(&error)),
    }
}

fn providers() -> Result<ProbeOutput, Error> {
    let found = ofi::providers()?;
    let cores = found.usable.iter().filter_map(|usable| usable.provider.split(';').next());
    let names: std::collections::BTreeSet<_> = cores.map(str::to_owned).collect();
    if names.is_empty() {
        return Err(Error::new(ErrorKind::Unavailable, "fi_getinfo: -61"));
    }
    Ok(ProbeOutput {
        version: Some(found.version),
        names: names.into_iter().collect(),
        ..ProbeOutput::default()
    })
}
