//! Getting an agent onto every host, and then giving each its ranks.

mod callers;
mod greeting;
mod seating;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::join::Knock;
use crate::peer::{Peer, Side};
use crate::placement::Route;
use crate::process::{self, explain};
use crate::ssh::Ssh;
use crate::wait::{Watch, after};
use crate::wire::{Claim, Down};
use crate::{HostFailure, Identity, Job, LaunchError, Placement};
use callers::Callers;
use greeting::{Greeting, Phase, VERSION_CHECK};

/// How many ssh connections are being set up at any moment.
const AT_ONCE: usize = 64;

pub fn start(
    placement: &Placement,
    role: &str,
    timeout: Duration,
    tolerant: bool,
) -> Result<(Job, Vec<HostFailure>), LaunchError> {
    static FOLLOWERS_SPENT: AtomicBool = AtomicBool::new(false);
    placement.follow(timeout);
    if placement.is_joined() && FOLLOWERS_SPENT.swap(true, Ordering::Relaxed) {
        let why = "ranks started by srun, mpirun or --join serve a single run; repeat the whole command instead";
        return Err(io::Error::other(why).into());
    }
    process::make_room_for(placement.agents.len());
    let mut muster = Muster::new(placement, timeout)?;
    let gathered = muster.gather(tolerant);
    let Muster { mut job, greetings, arrived, failures, callers, .. } = muster;
    for (_, greeting) in greetings {
        greeting.peer.kill();
        job.adopt_idle(greeting.peer);
    }
    let going_ahead = gathered.is_ok() && (tolerant || failures.is_empty());
    if let Some(srun) = callers.and_then(|callers| callers.srun) {
        if !going_ahead {
            srun.kill();
        }
        job.adopt_idle(srun);
    }
    if going_ahead {
        seating::seat(&mut job, placement, arrived, role, timeout);
        return Ok((job, failures));
    }
    arrived.into_values().for_each(|arrival| job.adopt_idle(arrival.peer));
    Err(gathered.err().unwrap_or(LaunchError::Hosts(failures)))
}

/// An agent that awaits its orders.
struct Arrival {
    peer: Peer,
    host: String,
    identity: Identity,
}

#[derive(Clone, Copy)]
enum Ready {
    Signal,
    Greeting(usize, Side),
    Door(Knock),
    Srun(Side),
}

/// The agents of a job that is starting, each under its index in the placement.
struct Muster<'a> {
    placement: &'a Placement,
    timeout: Duration,
    job: Job,
    ssh: Option<Ssh>,
    callers: Option<Callers>,
    queued: VecDeque<usize>,
    /// A caller has no index until it has said who it is, so it gets one past the placement's.
    greetings: BTreeMap<usize, Greeting>,
    arrived: BTreeMap<usize, Arrival>,
    failures: Vec<HostFailure>,
}

impl<'a> Muster<'a> {
    fn new(placement: &'a Placement, timeout: Duration) -> io::Result<Self> {
        let route = |index: &usize| placement.agents[*index].route;
        let ours =
            (0..placement.agents.len()).filter(|it| matches!(route(it), Route::Local | Route::Ssh));
        let queued: VecDeque<_> = ours.collect();
        let ssh =
            || Ssh::new(placement.ssh.as_deref(), placement.remote_binary.as_deref(), timeout);
        Ok(Self {
            placement,
            timeout,
            job: Job::empty()?,
            ssh: queued.iter().any(|index| route(index) == Route::Ssh).then(ssh).transpose()?,
            callers: Callers::invite(placement, timeout)?,
            queued,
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
            } else if self.greetings.range(..self.placement.agents.len()).next().is_none()
                && self.callers.as_ref().is_none_or(Callers::all_in)
            {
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
            _ => (Peer::local(), Phase::Starting, "this program again by its own path"),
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
        for ready in self.wait() {
            match ready {
                Ready::Signal if self.job.signals.take().interrupted => {
                    return Err(LaunchError::Interrupted);
                }
                Ready::Signal => {
                    self.greetings
                        .values_mut()
                        .for_each(|greeting| _ = greeting.peer.notice_exit());
                    self.srun().map(Peer::notice_exit);
                }
                Ready::Greeting(index, side) => {
                    self.greetings.entry(index).and_modify(|greeting| greeting.peer.service(side));
                }
                Ready::Srun(side) => self.srun().into_iter().for_each(|srun| srun.service(side)),
                Ready::Door(knock) => self.answer(knock)?,
            }
        }
        for (index, greeting) in std::mem::take(&mut self.greetings) {
            self.advance(index, greeting);
        }
        if let Some(callers) = &mut self.callers {
            self.failures.extend(callers.give_up(self.placement));
        }
        Ok(())
    }

    fn srun(&mut self) -> Option<&mut Peer> {
        self.callers.as_mut()?.srun.as_mut()
    }

    fn wait(&self) -> Vec<Ready> {
        let mut watch = Watch::new();
        self.job.signals.watch(&mut watch, Ready::Signal);
        for (&index, greeting) in &self.greetings {
            greeting.peer.watch(&mut watch, |side| Ready::Greeting(index, side));
        }
        let callers = self.callers.as_ref().filter(|callers| !callers.all_in());
        if let Some(callers) = callers {
            callers.door.watch(&mut watch, Ready::Door);
            callers.srun.iter().for_each(|srun| srun.watch(&mut watch, Ready::Srun));
        }
        let deadlines = self.greetings.values().map(|greeting| greeting.deadline);
        let deadline = deadlines.chain(callers.map(|callers| callers.deadline)).min();
        watch.until(deadline.unwrap_or(after(self.timeout)))
    }

    fn answer(&mut self, knock: Knock) -> io::Result<()> {
        if let Some(callers) = &mut self.callers
            && let Some((link, address)) = callers.door.answer(knock)?
        {
            let last = self.greetings.keys().next_back().map_or(0, |&last| last + 1);
            let host = address.ip().to_canonical().to_string();
            let greeting = Greeting::new(Peer::caller(link), &host, Phase::Starting, self.timeout);
            self.greetings.insert(last.max(self.placement.agents.len()), greeting);
        }
        Ok(())
    }

    fn advance(&mut self, index: usize, mut greeting: Greeting) {
        let called_in = index >= self.placement.agents.len();
        match greeting.advance(self.ssh.as_ref()) {
            Ok(None) => drop(self.greetings.insert(index, greeting)),
            Ok(Some((identity, claim))) if called_in => self.admit(greeting.peer, identity, claim),
            Ok(Some((identity, _))) => {
                self.arrived
                    .insert(index, Arrival { peer: greeting.peer, host: greeting.host, identity });
            }
            // An agent that tried several addresses at once hangs up on all but one.
            Err(failure) if called_in && failure.phase != VERSION_CHECK => {}
            Err(failure) => self.failures.push(failure),
        }
    }

    fn admit(&mut self, mut peer: Peer, identity: Identity, claim: Option<Claim>) {
        let Some(callers) = &mut self.callers else { return };
        match callers.admit(claim, self.placement.size()) {
            Ok(index) => {
                let agent = &self.placement.agents[index];
                let host =
                    if agent.route == Route::Srun { &agent.host } else { &identity.host_name };
                self.arrived.insert(index, Arrival { peer, host: host.clone(), identity });
            }
            Err(why) => peer.link.send(&Down::Refused(why)),
        }
    }
}
