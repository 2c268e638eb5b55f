//! The agents that call in: those that `srun` starts for us, and ranks started by others.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use tempfile::TempPath;

use super::greeting::quoting;
use crate::join::{Door, INVITATION_VARIABLE, Invitation, Meeting, Token};
use crate::peer::Peer;
use crate::placement::Route;
use crate::process::explain;
use crate::wait::after;
use crate::wire::Claim;
use crate::{HostFailure, Placement};

/// Settings of the user's allocation that would shrink or reshape a step of one agent a node.
const STEP_SHAPERS: [&str; 12] = [
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
];

pub struct Callers {
    pub door: Door,
    pub srun: Option<Peer>,
    pub deadline: Instant,
    /// Who is still to come, and its index in the placement.
    expected: HashMap<Claim, usize>,
    patience: Duration,
    _invitations: Vec<TempPath>,
}

impl Callers {
    /// Opens the door and sends out word, unless the placement has no callers.
    pub fn invite(placement: &Placement, timeout: Duration) -> io::Result<Option<Self>> {
        let claims =
            placement.agents.iter().enumerate().filter_map(|(index, agent)| match agent.route {
                Route::Srun => Some((Claim::Node(agent.host.clone()), index)),
                Route::Joins => Some((Claim::Rank { rank: index, size: placement.size() }, index)),
                Route::Local | Route::Ssh => None,
            });
        let expected: HashMap<_, _> = claims.collect();
        if expected.is_empty() {
            return Ok(None);
        }
        let meeting = placement.joining.as_ref().map(|joining| &joining.meeting);
        let (host, port, token) = match meeting {
            Some(Meeting::Address { host, port, token }) => {
                (Some(host.as_str()), *port, token.clone())
            }
            _ => (None, 0, Token::random()?),
        };
        let door = Door::open(host, port, token.clone())?;
        let invitation = Invitation::new(door.port()?, token, timeout)?;
        let (srun, _invitations) = match meeting {
            None => (Some(srun(placement, &invitation)?), Vec::new()),
            Some(Meeting::Files(paths)) => (None, invitation.post(paths)?),
            Some(Meeting::Address { .. }) => (None, Vec::new()),
        };
        let patience =
            placement.joining.as_ref().map_or(timeout, |joining| joining.patience(timeout));
        Ok(Some(Self { door, srun, deadline: after(patience), expected, patience, _invitations }))
    }

    pub fn all_in(&self) -> bool {
        self.expected.is_empty()
    }

    /// The caller's index in the placement, or why it has none.
    pub fn admit(&mut self, claim: Option<Claim>, size: usize) -> Result<usize, String> {
        if let Some(index) = claim.as_ref().and_then(|claim| self.expected.remove(claim)) {
            self.deadline = after(self.patience);
            return Ok(index);
        }
        Err(match claim {
            Some(Claim::Rank { size: theirs, .. }) if theirs != size => {
                format!(
                    "rank 0 was started with --ranks {size}, and this rank with --ranks {theirs}"
                )
            }
            Some(Claim::Rank { rank, .. }) => {
                format!("rank {rank} has joined already; give each its own --rank")
            }
            _ => "the launcher expects no agent on this node".to_owned(),
        })
    }

    /// Writes off those still missing, once there is no hope for them.
    pub fn give_up(&mut self, placement: &Placement) -> Vec<HostFailure> {
        let ending = self.srun.as_mut().and_then(Peer::ending);
        let late = || format!("it did not call in within {:?}", self.patience);
        let Some(what) = ending.or_else(|| (Instant::now() >= self.deadline).then(late)) else {
            return Vec::new();
        };
        let cause = quoting(&what, &self.srun.as_mut().map(Peer::last_words).unwrap_or_default());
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
fn srun(placement: &Placement, invitation: &Invitation) -> io::Result<Peer> {
    let nodes: Vec<_> = placement.agents.iter().map(|agent| agent.host.as_str()).collect();
    let mut command = Command::new("srun");
    command.args([format!("--nodes={}", nodes.len()), format!("--ntasks={}", nodes.len())]);
    command.arg(format!("--nodelist={}", nodes.join(",")));
    command.args(["--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--input=none"]);
    command.args(["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--job-name=fabbench", "--"]);
    command.arg(
        placement.remote_binary.as_ref().map_or_else(env::current_exe, |path| Ok(path.into()))?,
    );
    command.arg("agent").env(INVITATION_VARIABLE, invitation.to_text());
    // As variables, because Slurm before 20.11 would reject the options.
    command.env("SLURM_OVERLAP", "1").env("SLURM_WHOLE", "1");
    STEP_SHAPERS.iter().for_each(|name| _ = command.env_remove(name));
    Peer::srun(command).map_err(|error| {
        let why =
            format!("cannot run srun: {}; put it on the PATH, or use --ssh ssh", explain(&error));
        io::Error::new(error.kind(), why)
    })
}
