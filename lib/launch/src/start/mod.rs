//! Getting an agent onto every host, and then giving each its ranks.

mod incoming;
mod pending;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::connection::{Connection, Side};
use crate::job::{AgentHost, Settings};
use crate::join::{ListenerEvent, Token};
use crate::placement::Route;
use crate::process::{self, explain};
use crate::ssh::Ssh;
use crate::wait::{Signals, Watch, after};
use crate::wire::{Hello, ToAgent};
use crate::{HostFailure, Job, LaunchError, Placement};
use incoming::IncomingAgents;
use pending::{PendingAgent, Phase, VERSION_CHECK};

/// How many ssh connections are being set up at any moment.
const MAX_PARALLEL_LOGINS: usize = 64;

pub fn start(
    placement: &Placement,
    role: &str,
    timeout: Duration,
    tolerant: bool,
) -> Result<(Job, Vec<HostFailure>), LaunchError> {
    static JOINED_RANKS_USED: AtomicBool = AtomicBool::new(false);
    placement.follow(timeout);
    if placement.is_joined() && JOINED_RANKS_USED.swap(true, Ordering::Relaxed) {
        let why = "ranks started by srun, mpirun or --join serve a single run; repeat the whole command instead";
        return Err(io::Error::other(why).into());
    }
    process::raise_file_limit(placement.agents.len());
    let mut startup = Startup::new(placement, role, timeout)?;
    let gathered = startup.gather(tolerant);
    let Startup { mut job, pending, ready, failures, incoming, .. } = startup;
    for (_, agent) in pending {
        agent.connection.kill();
        job.adopt_idle(agent.connection);
    }
    let going_ahead = gathered.is_ok() && (tolerant || failures.is_empty());
    if let Some(srun) = incoming.and_then(|incoming| incoming.srun) {
        if !going_ahead {
            srun.kill();
        }
        job.adopt_idle(srun);
    }
    if going_ahead {
        start_ranks(&mut job, placement, ready)?;
        return Ok((job, failures));
    }
    ready.into_values().for_each(|agent| job.adopt_idle(agent.connection));
    Err(gathered.err().unwrap_or(LaunchError::Hosts(failures)))
}

fn start_ranks(
    job: &mut Job,
    placement: &Placement,
    ready: BTreeMap<usize, ReadyAgent>,
) -> io::Result<()> {
    let mut adopted = BTreeMap::new();
    for (index, ReadyAgent { mut connection, host, hello }) in ready {
        // What the login printed would only mislead if the connection drops later.
        connection.process.iter_mut().for_each(|process| process.forget_output());
        adopted.insert(index, job.adopt(connection, AgentHost { name: host, hello })?);
    }
    job.start_ranks(placement.agent_of.iter().filter_map(|it| adopted.get(it)).copied().collect());
    Ok(())
}

/// An agent that waits to be told which ranks to start.
struct ReadyAgent {
    connection: Connection,
    host: String,
    hello: Hello,
}

#[derive(Clone, Copy)]
enum Ready {
    Signal,
    PendingAgent(usize, Side),
    Listener(ListenerEvent),
    Srun(Side),
}

/// The agents of a job that is starting, each under its index in the placement.
struct Startup<'a> {
    placement: &'a Placement,
    timeout: Duration,
    job: Job,
    ssh: Option<Ssh>,
    incoming: Option<IncomingAgents>,
    queued: VecDeque<usize>,
    /// An incoming agent has no index until it has said who it is, so it gets one past the placement's.
    pending: BTreeMap<usize, PendingAgent>,
    ready: BTreeMap<usize, ReadyAgent>,
    failures: Vec<HostFailure>,
}

impl<'a> Startup<'a> {
    fn new(placement: &'a Placement, role: &str, timeout: Duration) -> io::Result<Self> {
        let route = |index: &usize| placement.agents[*index].route;
        let ours =
            (0..placement.agents.len()).filter(|it| matches!(route(it), Route::Local | Route::Ssh));
        let queued: VecDeque<_> = ours.collect();
        let ssh =
            || Ssh::new(placement.ssh.as_deref(), placement.remote_binary.as_deref(), timeout);
        let signals = Signals::listen()?;
        let incoming = IncomingAgents::listen(placement, timeout)?;
        let token = incoming.as_ref().map(|incoming| incoming.listener.token().clone());
        let token = token.map_or_else(Token::random, Ok)?;
        let (role, show_output) = (role.to_owned(), placement.show_output);
        Ok(Self {
            placement,
            timeout,
            job: Job::empty(signals, Settings { role, token, timeout, show_output })?,
            ssh: queued.iter().any(|index| route(index) == Route::Ssh).then(ssh).transpose()?,
            incoming,
            queued,
            pending: BTreeMap::new(),
            ready: BTreeMap::new(),
            failures: Vec::new(),
        })
    }

    fn gather(&mut self, tolerant: bool) -> Result<(), LaunchError> {
        while tolerant || self.failures.is_empty() {
            if self.pending.len() < MAX_PARALLEL_LOGINS
                && let Some(index) = self.queued.pop_front()
            {
                self.launch(index);
            } else if self.pending.range(..self.placement.agents.len()).next().is_none()
                && self.incoming.as_ref().is_none_or(IncomingAgents::all_connected)
            {
                break;
            } else {
                self.poll_once()?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, index: usize) {
        let agent = &self.placement.agents[index];
        let (connection, phase, program) = match &self.ssh {
            Some(ssh) if agent.route == Route::Ssh => {
                (Connection::through(ssh, &agent.host), Phase::Connecting, ssh.name())
            }
            _ => (Connection::local(), Phase::Starting, "this program again by its own path"),
        };
        match connection {
            Ok(connection) => drop(
                self.pending
                    .insert(index, PendingAgent::new(connection, &agent.host, phase, self.timeout)),
            ),
            Err(error) => {
                let remedy = match error.kind() {
                    io::ErrorKind::NotFound if phase == Phase::Connecting => {
                        "install an ssh client, or name one with --ssh 'COMMAND'"
                    }
                    _ => "fix that on the launcher's host",
                };
                let cause = format!("cannot run {program}: {}", explain(&error));
                self.failures.push(HostFailure::new(&agent.host, "connecting", &cause, remedy));
            }
        }
    }

    fn poll_once(&mut self) -> Result<(), LaunchError> {
        for ready in self.wait() {
            match ready {
                Ready::Signal if self.job.signals.take().interrupted => {
                    return Err(LaunchError::Interrupted);
                }
                Ready::Signal => {
                    self.pending.values_mut().for_each(|agent| _ = agent.connection.notice_exit());
                    self.srun().map(Connection::notice_exit);
                }
                Ready::PendingAgent(index, side) => {
                    self.pending.entry(index).and_modify(|agent| agent.connection.service(side));
                }
                Ready::Srun(side) => self.srun().into_iter().for_each(|srun| srun.service(side)),
                Ready::Listener(event) => self.accept(event)?,
            }
        }
        for (index, agent) in std::mem::take(&mut self.pending) {
            self.advance(index, agent);
        }
        if let Some(incoming) = &mut self.incoming {
            self.failures.extend(incoming.give_up(self.placement));
        }
        Ok(())
    }

    fn srun(&mut self) -> Option<&mut Connection> {
        self.incoming.as_mut()?.srun.as_mut()
    }

    fn wait(&self) -> Vec<Ready> {
        let mut watch = Watch::new();
        self.job.signals.watch(&mut watch, Ready::Signal);
        for (&index, agent) in &self.pending {
            agent.connection.watch(&mut watch, |side| Ready::PendingAgent(index, side));
        }
        let incoming = self.incoming.as_ref().filter(|incoming| !incoming.all_connected());
        if let Some(incoming) = incoming {
            incoming.listener.watch(&mut watch, Ready::Listener);
            incoming.srun.iter().for_each(|srun| srun.watch(&mut watch, Ready::Srun));
        }
        let deadlines = self.pending.values().map(|agent| agent.deadline);
        let deadline = deadlines.chain(incoming.map(|incoming| incoming.deadline)).min();
        watch.until(deadline.unwrap_or(after(self.timeout)))
    }

    fn accept(&mut self, event: ListenerEvent) -> io::Result<()> {
        if let Some(incoming) = &mut self.incoming
            && let Some((link, address)) = incoming.listener.handle(event)?
        {
            let last = self.pending.keys().next_back().map_or(0, |&last| last + 1);
            let host = address.ip().to_canonical().to_string();
            let agent =
                PendingAgent::new(Connection::accepted(link), &host, Phase::Starting, self.timeout);
            self.pending.insert(last.max(self.placement.agents.len()), agent);
        }
        Ok(())
    }

    fn advance(&mut self, index: usize, mut agent: PendingAgent) {
        let is_incoming = index >= self.placement.agents.len();
        match agent.advance(self.ssh.as_ref()) {
            Ok(None) => drop(self.pending.insert(index, agent)),
            Ok(Some(hello)) if is_incoming => self.admit(agent.connection, hello),
            Ok(Some(hello)) => {
                self.ready.insert(
                    index,
                    ReadyAgent { connection: agent.connection, host: agent.host, hello },
                );
            }
            // An agent that tried several addresses at once closes all but one.
            Err(failure) if is_incoming && failure.phase != VERSION_CHECK => {}
            Err(failure) => self.failures.push(failure),
        }
    }

    fn admit(&mut self, mut connection: Connection, hello: Hello) {
        let Some(incoming) = &mut self.incoming else { return };
        match incoming.admit(hello.slot.clone(), self.placement.size()) {
            Ok(index) => {
                let agent = &self.placement.agents[index];
                let host = if agent.route == Route::Srun {
                    &agent.host
                } else {
                    &hello.identity.host_name
                };
                self.ready.insert(index, ReadyAgent { connection, host: host.clone(), hello });
            }
            Err(why) => connection.link.send(&ToAgent::Refused(why)),
        }
    }
}
