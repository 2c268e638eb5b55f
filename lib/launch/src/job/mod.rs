//! A running job, as its launcher sees it.

mod assign;
mod routes;
mod traffic;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::agent::GRACE;
use crate::connection::{Connection, Side};
use crate::mail::RankList;
use crate::wait::{Poller, Signals, after};
use crate::wire::{self, FromAgent, ToAgent};
use crate::{
    Cause, HostFailure, Identity, LaunchError, LinkError, MAX_MESSAGE_BYTES, Placement, start,
};
pub(crate) use assign::{AgentHost, Settings};
use traffic::Traffic;

/// Where one rank runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankInfo {
    /// Its host, as the user or the scheduler named it.
    pub host: String,
    /// Its number among the ranks whose identity is the same.
    pub local_rank: usize,
    /// How many ranks have the same identity.
    pub local_count: usize,
    /// What its host says about itself.
    pub identity: Identity,
}

/// Something that happened to a job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event<M> {
    /// A rank sent this.
    Message(usize, M),
    /// A rank has ended, perhaps with status 0. Reported once, after all its messages.
    Lost {
        /// Which rank.
        rank: usize,
        /// How it ended.
        cause: Cause,
        /// The end of what it printed or, if it was cut off, of what ssh printed.
        output: String,
    },
    /// The launcher got SIGINT, SIGTERM or SIGHUP.
    Interrupted,
    /// The deadline passed.
    TimedOut,
}

/// In the poller, an agent's link has twice the agent's index as its key, and its output the next.
const SIGNAL_KEY: u64 = u64::MAX;

/// A set of running ranks. Dropping it ends them.
#[derive(Debug)]
pub struct Job {
    pub(crate) signals: Signals,
    poller: Poller,
    /// `None` once an agent is gone.
    agents: Vec<Option<Connection>>,
    hosts: Vec<AgentHost>,
    /// For each agent, its ranks that have not been reported lost.
    running: Vec<BTreeSet<usize>>,
    agent_of: Vec<usize>,
    ranks: Vec<RankInfo>,
    events: VecDeque<Event<ByteBuf>>,
    interrupted: bool,
    /// See [`Job::hold_joined`].
    holds_joined: bool,
    /// The latest answer to [`Job::last_output`], and whose it is.
    answer: Option<(usize, String)>,
    traffic: Traffic,
    settings: Settings,
}

impl Job {
    /// Starts `PROGRAM rank ROLE` for every rank of the placement, or none if any host fails.
    /// A host fails after `timeout` without progress. Begins with [`Placement::follow`].
    pub fn start(
        placement: &Placement,
        role: &str,
        timeout: Duration,
    ) -> Result<Self, LaunchError> {
        start::start(placement, role, timeout, false).map(|(job, _)| job)
    }

    /// Like [`Job::start`], but goes on without the hosts that fail, and returns those. The
    /// remaining ranks are numbered from 0 without gaps; there may be none.
    pub fn start_tolerant(
        placement: &Placement,
        role: &str,
        timeout: Duration,
    ) -> Result<(Self, Vec<HostFailure>), LaunchError> {
        start::start(placement, role, timeout, true)
    }

    pub(crate) fn empty(signals: Signals, settings: Settings) -> io::Result<Self> {
        let (agents, hosts, running, agent_of, ranks, events) = Default::default();
        let poller = Poller::new()?;
        signals.register(&poller, SIGNAL_KEY)?;
        Ok(Self {
            signals,
            poller,
            agents,
            hosts,
            running,
            agent_of,
            ranks,
            holds_joined: false,
            events,
            interrupted: false,
            answer: None,
            traffic: Traffic::default(),
            settings,
        })
    }

    /// Takes charge of an agent that is to start ranks, and gives its index.
    pub(crate) fn adopt(&mut self, mut agent: Connection, host: AgentHost) -> io::Result<usize> {
        let index = self.agents.len();
        if let Some(process) = &agent.process {
            process.register(&self.poller, 2 * index as u64 + 1)?;
        }
        agent.notice_exit();
        agent.link.bytes_moved = 0;
        self.agents.push(Some(agent));
        self.hosts.push(host);
        self.running.push(BTreeSet::new());
        Ok(index)
    }

    /// Takes charge of an agent only to see it end. If that fails, it is killed.
    pub(crate) fn adopt_idle(&mut self, agent: Connection) {
        if let Ok(index) = self.adopt(agent, AgentHost::default()) {
            self.collect(index);
        }
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.ranks
    }

    /// Queues a message for one rank, without ever blocking. What the connection does not take at
    /// once goes out during [`Job::next_event`]. A message to a lost rank is dropped.
    pub fn send(&mut self, rank: usize, message: &impl Serialize) -> Result<(), LinkError> {
        self.multicast(&[rank], message)
    }

    /// Like [`Job::send`] to each of `ranks`, but the message crosses each connection only once.
    pub fn multicast(
        &mut self,
        ranks: &[usize],
        message: &impl Serialize,
    ) -> Result<(), LinkError> {
        let (bytes, mut by_agent) = (wire::encode(message)?, BTreeMap::<usize, RankList>::new());
        for &rank in ranks {
            let agent = *self.agent_of.get(rank).ok_or(LinkError::Closed)?;
            by_agent.entry(agent).or_default().push(rank);
        }
        for (agent, ranks) in by_agent {
            self.send_frame(agent, &wire::frame(&ToAgent::Message(ranks, bytes.clone())));
        }
        Ok(())
    }

    /// Like [`Job::multicast`] to every rank.
    pub fn broadcast(&mut self, message: &impl Serialize) -> Result<(), LinkError> {
        let frame = wire::frame(&ToAgent::Broadcast(wire::encode(message)?));
        (0..self.agents.len()).for_each(|agent| self.send_frame(agent, &frame));
        Ok(())
    }

    fn send_frame(&mut self, index: usize, frame: &[u8]) {
        match &mut self.agents[index] {
            Some(agent) if agent.link.backlog() > 4 * MAX_MESSAGE_BYTES => {
                self.lose(index, &Cause::Disconnected("its agent stopped reading".to_owned()));
            }
            Some(agent) => {
                agent.link.send_bytes(frame);
                self.traffic.messages += 1;
                self.note_link_use(index);
            }
            None => {}
        }
    }

    /// Follows each read or write on a link, which may change what there is to wait for.
    fn note_link_use(&mut self, index: usize) {
        let Some(agent) = &mut self.agents[index] else { return };
        self.traffic.bytes += std::mem::take(&mut agent.link.bytes_moved);
        if let Err(error) = agent.link.register(&self.poller, 2 * index as u64) {
            let why = format!("the launcher cannot wait for its agent: {error}");
            self.lose(index, &Cause::Disconnected(why));
        }
    }

    /// Sleeps until something happens. With a deadline in the past, only looks.
    pub fn next_event<M: DeserializeOwned>(&mut self, deadline: Instant) -> Event<M> {
        let mut expired = false;
        loop {
            if std::mem::take(&mut self.interrupted) {
                return Event::Interrupted;
            }
            match self.events.pop_front() {
                Some(Event::Message(rank, bytes)) => {
                    return wire::decode(&bytes).map_or_else(
                        |error| self.reject(rank, &error),
                        |message| Event::Message(rank, message),
                    );
                }
                Some(Event::Lost { rank, cause, output }) => {
                    return Event::Lost { rank, cause, output };
                }
                _ if expired => return Event::TimedOut,
                _ => self.poll_once(deadline),
            }
            expired = Instant::now() >= deadline;
        }
    }

    /// The end of what a running rank has printed, which may say why it has stalled. Empty if its
    /// agent has not answered by the deadline. Events meanwhile are kept for [`Job::next_event`].
    pub fn last_output(&mut self, rank: usize, deadline: Instant) -> String {
        let Some(&agent) = self.agent_of.get(rank) else { return String::new() };
        self.answer = None;
        self.send_frame(agent, &wire::frame(&ToAgent::AskLastOutput(rank)));
        while self.running[agent].contains(&rank) && !self.interrupted && Instant::now() < deadline
        {
            self.poll_once(deadline);
            if let Some((_, output)) = self.answer.take_if(|(from, _)| *from == rank) {
                return output;
            }
        }
        String::new()
    }

    /// Gives up on a rank whose message made no sense.
    fn reject<M>(&mut self, rank: usize, error: &LinkError) -> Event<M> {
        self.running[self.agent_of[rank]].remove(&rank);
        self.events.retain(
            |event| !matches!(event, Event::Message(from, _) | Event::Lost { rank: from, .. } if *from == rank),
        );
        Event::Lost { rank, cause: Cause::Garbled(error.to_string()), output: String::new() }
    }

    fn poll_once(&mut self, deadline: Instant) {
        for key in self.poller.until(deadline, 2 * self.agents.len() + 1) {
            if key == SIGNAL_KEY {
                self.read_signals();
                continue;
            }
            let (index, side) =
                (key as usize / 2, if key % 2 == 0 { Side::Link } else { Side::Output });
            self.agents[index].iter_mut().for_each(|agent| agent.service(side));
            self.collect(index);
        }
    }

    fn read_signals(&mut self) {
        let signalled = self.signals.take();
        self.interrupted |= signalled.interrupted;
        for index in (0..self.agents.len()).filter(|_| signalled.child_ended) {
            if self.agents[index].as_mut().is_some_and(Connection::notice_exit) {
                self.collect(index);
            }
        }
    }

    /// Turns what an agent has sent into events.
    fn collect(&mut self, index: usize) {
        while let Some(agent) = &mut self.agents[index] {
            match agent.link.take() {
                Ok(Some(report)) => self.record(index, report),
                Ok(None) => match agent.ending() {
                    Some(ending) => self.lose(index, &Cause::Disconnected(ending)),
                    None => return self.note_link_use(index),
                },
                Err(error) => self.lose(index, &Cause::Garbled(error.to_string())),
            }
        }
    }

    fn record(&mut self, index: usize, report: FromAgent) {
        self.traffic.messages += 1;
        let running = &mut self.running[index];
        match report {
            FromAgent::Mail(packet) => {
                if let Some(&to) = self.agent_of.get(packet.to) {
                    self.traffic.mail_packets += 1;
                    self.send_frame(to, &wire::frame(&ToAgent::Mail(packet)));
                }
            }
            FromAgent::Message(rank, bytes) if running.contains(&rank) => {
                self.events.push_back(Event::Message(rank, bytes));
            }
            FromAgent::Ended { rank, cause, output } if running.remove(&rank) => {
                self.events.push_back(Event::Lost { rank, cause, output });
            }
            FromAgent::LastOutput(rank, output) => self.answer = Some((rank, output)),
            FromAgent::Output(rank, text) if running.contains(&rank) => {
                for line in text.lines() {
                    let _ =
                        writeln!(io::stderr(), "[{} rank {rank}] {line}", self.ranks[rank].host);
                }
            }
            _ => {}
        }
    }

    fn lose(&mut self, index: usize, cause: &Cause) {
        let output =
            self.agents[index].take().map(|mut agent| agent.last_output()).unwrap_or_default();
        for rank in std::mem::take(&mut self.running[index]) {
            self.events.push_back(Event::Lost {
                rank,
                cause: cause.clone(),
                output: output.clone(),
            });
        }
    }

    /// Delivers what was sent, closes every rank's link and waits until the ranks are gone. Those
    /// that take more than half a second are killed. The same as dropping the job.
    pub fn finish(self) {}

    /// While they are held, the processes that joined exit only after this one, and with status 3.
    ///
    /// As soon as one process exits without having ended MPI, MPI's launcher kills the others, and
    /// may give that process's status as the job's.
    pub fn hold_joined(&mut self, hold: bool) -> io::Result<()> {
        self.holds_joined = hold;
        let frame = wire::frame(&ToAgent::Hold(hold));
        for index in 0..self.agents.len() {
            if let Some(agent) = self.agents[index].as_ref().filter(|it| it.process.is_none()) {
                if hold {
                    agent.link.hold_until_exit()?;
                }
                self.send_frame(index, &frame);
            }
        }
        Ok(())
    }

    fn await_agents(&mut self, timeout: Duration) {
        let deadline = after(timeout);
        while self.agents.iter().any(Option::is_some) && Instant::now() < deadline {
            self.poll_once(deadline);
            self.events.clear();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let end = wire::frame(&ToAgent::End);
        (0..self.agents.len()).for_each(|agent| self.send_frame(agent, &end));
        self.await_agents(3 * GRACE);
        // Hydra would wait for ever for a stopped process, if all others had signed off.
        if self.holds_joined && self.agents.iter().flatten().all(|agent| agent.process.is_some()) {
            crate::hydra::finalize();
        }
        // What is left is stopped or unreachable. An agent that connected by TCP has nothing here to kill.
        self.agents
            .iter_mut()
            .for_each(|agent| drop(agent.take_if(|agent| agent.process.is_none())));
        self.agents.iter().flatten().for_each(Connection::kill);
        self.await_agents(GRACE);
        if self.settings.show_output {
            let _ = writeln!(io::stderr(), "[launcher] {}", self.traffic);
        }
    }
}
