//! The agents that connect by TCP: those that `srun` starts for us, and ranks started by others.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use tempfile::TempPath;

use super::pending::quoting;
use crate::connection::Connection;
use crate::join::{CONTACT_VARIABLE, Contact, Listener, Rendezvous, Token};
use crate::placement::Route;
use crate::process::explain;
use crate::wait::after;
use crate::wire::Slot;
use crate::{HostFailure, Placement};

/// Settings of the user's allocation that would shrink or reshape a step of one agent a node.
const STEP_VARIABLES: [&str; 13] = [
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_THREADS_PER_CORE",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
];

pub struct IncomingAgents {
    pub listener: Listener,
    pub srun: Option<Connection>,
    pub deadline: Instant,
    /// Who is still to come, and its index in the placement.
    expected: HashMap<Slot, usize>,
    timeout: Duration,
    _contact_files: Vec<TempPath>,
}

impl IncomingAgents {
    /// Listens, and tells the agents where, unless the placement has no such agents.
    pub fn listen(placement: &Placement, timeout: Duration) -> io::Result<Option<Self>> {
        let slots =
            placement.agents.iter().enumerate().filter_map(|(index, agent)| match agent.route {
                Route::Srun => Some((Slot::Node(agent.host.clone()), index)),
                Route::Joins => Some((Slot::Rank { rank: index, size: placement.size() }, index)),
                Route::Local | Route::Ssh => None,
            });
        let expected: HashMap<_, _> = slots.collect();
        if expected.is_empty() {
            return Ok(None);
        }
        let rendezvous = placement.joining.as_ref().map(|joining| &joining.rendezvous);
        let (host, port, token) = match rendezvous {
            Some(Rendezvous::Address { host, port, token }) => {
                (Some(host.as_str()), *port, token.clone())
            }
            _ => (None, 0, Token::random()?),
        };
        let listener = Listener::open(host, port, token.clone(), expected.len())?;
        let contact = Contact::new(listener.port()?, token, timeout)?;
        let (srun, _contact_files) = match rendezvous {
            None => (Some(srun(placement, &contact)?), Vec::new()),
            Some(Rendezvous::Files(paths)) => (None, contact.write(paths)?),
            Some(Rendezvous::Address { .. }) => (None, Vec::new()),
        };
        let timeout =
            placement.joining.as_ref().map_or(timeout, |joining| joining.timeout(timeout));
        Ok(Some(Self {
            listener,
            srun,
            deadline: after(timeout),
            expected,
            timeout,
            _contact_files,
        }))
    }

    pub fn all_connected(&self) -> bool {
        self.expected.is_empty()
    }

    /// The agent's index in the placement, or why it has none.
    pub fn admit(&mut self, slot: Option<Slot>, size: usize) -> Result<usize, String> {
        if let Some(index) = slot.as_ref().and_then(|slot| self.expected.remove(slot)) {
            self.deadline = after(self.timeout);
            return Ok(index);
        }
        Err(match slot {
            Some(Slot::Rank { size: theirs, .. }) if theirs != size => {
                format!(
                    "rank 0 was started with --ranks {size}, and this rank with --ranks {theirs}"
                )
            }
            Some(Slot::Rank { rank, .. }) => {
                format!("rank {rank} has joined already; give each its own --rank")
            }
            _ => "the launcher expects no agent on this node".to_owned(),
        })
    }

    /// Reports those still missing, once srun has ended or the deadline has passed.
    pub fn give_up(&mut self, placement: &Placement) -> Vec<HostFailure> {
        let ending = self.srun.as_mut().and_then(Connection::ending);
        let late = || format!("it did not connect within {:?}", self.timeout);
        let Some(what) = ending.or_else(|| (Instant::now() >= self.deadline).then(late)) else {
            return Vec::new();
        };
        let cause =
            quoting(&what, &self.srun.as_mut().map(Connection::last_output).unwrap_or_default());
        let (phase, remedy) = match &placement.joining {
            Some(joining) => ("joining", joining.remedy()),
            None => (
                "starting through srun",
                "check that the node sees this binary (or name one with --remote-binary PATH) and \
                 can reach this host by TCP; or raise --timeout, or use --ssh ssh"
                    .to_owned(),
            ),
        };
        let mut missing: Vec<_> = self.expected.drain().map(|(_, index)| index).collect();
        missing.sort_unstable();
        let failure =
            |index: usize| HostFailure::new(&placement.agents[index].host, phase, &cause, &remedy);
        missing.into_iter().map(failure).collect()
    }
}

/// One step with an agent on each node, which has all of the job's CPUs there.
fn srun(placement: &Placement, contact: &Contact) -> io::Result<Connection> {
    let nodes: Vec<_> = placement.agents.iter().map(|agent| agent.host.as_str()).collect();
    let mut command = Command::new("srun");
    command.args([format!("--nodes={}", nodes.len()), format!("--ntasks={}", nodes.len())]);
    command.arg(format!("--nodelist={}", nodes.join(",")));
    command.args(["--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--input=none"]);
    command.args(["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--job-name=fabbench", "--"]);
    command.arg(
        placement.remote_binary.as_ref().map_or_else(env::current_exe, |path| Ok(path.into()))?,
    );
    command.arg("agent").env(CONTACT_VARIABLE, contact.to_text());
    // As variables, because Slurm before 20.11 would reject the options.
    command.env("SLURM_OVERLAP", "1").env("SLURM_WHOLE", "1");
    STEP_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    Connection::srun(command).map_err(|error| {
        let why =
            format!("cannot run srun: {}; put it on the PATH, or use --ssh ssh", explain(&error));
        io::Error::new(error.kind(), why)
    })
}
