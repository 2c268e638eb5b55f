//! Getting an agent onto every host, and then giving each its ranks.

mod greeting;
mod seating;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use crate::peer::{Peer, Side};
use crate::placement::Route;
use crate::process::{self, explain};
use crate::ssh::Ssh;
use crate::wait::{Watch, after};
use crate::{HostFailure, Identity, Job, LaunchError, Placement};
use greeting::{Greeting, Phase};

/// How many agents are being started at any moment.
const AT_ONCE: usize = 64;

pub fn start(
    placement: &Placement,
    role: &str,
    timeout: Duration,
    tolerant: bool,
) -> Result<(Job, Vec<HostFailure>), LaunchError> {
    process::make_room_for(placement.agents.len());
    let mut muster = Muster::new(placement, timeout)?;
    let gathered = muster.gather(tolerant);
    let Muster { mut job, greetings, arrived, failures, .. } = muster;
    for (_, greeting) in greetings {
        greeting.peer.kill();
        job.adopt_idle(greeting.peer);
    }
    if gathered.is_ok() && (tolerant || failures.is_empty()) {
        seating::seat(&mut job, placement, arrived, role, timeout);
        return Ok((job, failures));
    }
    arrived.into_values().for_each(|arrival| job.adopt_idle(arrival.peer));
    Err(gathered.err().unwrap_or(LaunchError::Hosts(failures)))
}

/// An agent that awaits its orders.
struct Arrival {
    peer: Peer,
    identity: Identity,
}

#[derive(Clone, Copy)]
enum Ready {
    Signal,
    Greeting(usize, Side),
}

/// The agents of a job that is starting, each under its index in the placement.
struct Muster<'a> {
    placement: &'a Placement,
    timeout: Duration,
    job: Job,
    ssh: Option<Ssh>,
    queued: VecDeque<usize>,
    greetings: BTreeMap<usize, Greeting>,
    arrived: BTreeMap<usize, Arrival>,
    failures: Vec<HostFailure>,
}

impl<'a> Muster<'a> {
    fn new(placement: &'a Placement, timeout: Duration) -> io::Result<Self> {
        let needs_ssh = placement.agents.iter().any(|agent| agent.route == Route::Ssh);
        let ssh =
            || Ssh::new(placement.ssh.as_deref(), placement.remote_binary.as_deref(), timeout);
        Ok(Self {
            placement,
            timeout,
            job: Job::empty()?,
            ssh: needs_ssh.then(ssh).transpose()?,
            queued: (0..placement.agents.len()).collect(),
            greetings: BTreeMap::new(),
            arrived: BTreeMap::new(),
            failures: Vec::new(),
        })
    }

    fn gather(&mut self, tolerant: bool) -> Result<(), LaunchError> {
        while tolerant || self.failures.is_empty() {
            if self.greetings.len() < AT_ONCE
                && let Some(index) = self.queued.pop_front()
            {
                self.launch(index);
            } else if self.greetings.is_empty() {
                break;
            } else {
                self.turn()?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, index: usize) {
        let agent = &self.placement.agents[index];
        let (peer, phase, program) = match &self.ssh {
            Some(ssh) if agent.route == Route::Ssh => {
                (Peer::through(ssh, &agent.host), Phase::Connecting, ssh.name())
            }
            _ => (Peer::local(), Phase::Starting, "the agent"),
        };
        match peer {
            Ok(peer) => drop(
                self.greetings.insert(index, Greeting::new(peer, &agent.host, phase, self.timeout)),
            ),
            Err(error) => {
                let remedy = match error.kind() {
                    io::ErrorKind::NotFound if phase == Phase::Connecting => {
                        "install an ssh client, or name one with --ssh 'COMMAND'"
                    }
                    _ => "mend that on the launcher's host",
                };
                let cause = format!("cannot run {program}: {}", explain(&error));
                self.failures.push(HostFailure::new(&agent.host, "connecting", &cause, remedy));
            }
        }
    }

    fn turn(&mut self) -> Result<(), LaunchError> {
        let mut watch = Watch::new();
        self.job.signals.watch(&mut watch, Ready::Signal);
        for (&index, greeting) in &self.greetings {
            greeting.peer.watch(&mut watch, |side| Ready::Greeting(index, side));
        }
        let deadline = self.greetings.values().map(|greeting| greeting.deadline).min();
        for ready in watch.until(deadline.unwrap_or(after(self.timeout))) {
            match ready {
                Ready::Signal if self.job.signals.take().interrupted => {
                    return Err(LaunchError::Interrupted);
                }
                Ready::Signal => {
                    self.greetings.values_mut().for_each(|it| _ = it.peer.notice_exit())
                }
                Ready::Greeting(index, side) => {
                    self.greetings.entry(index).and_modify(|it| it.peer.service(side));
                }
            }
        }
        for (index, mut greeting) in std::mem::take(&mut self.greetings) {
            match greeting.advance(self.ssh.as_ref()) {
                Ok(None) => drop(self.greetings.insert(index, greeting)),
                Ok(Some((identity, _))) => {
                    drop(self.arrived.insert(index, Arrival { peer: greeting.peer, identity }))
                }
                Err(failure) => self.failures.push(failure),
            }
        }
        Ok(())
    }
}
