//! A running job, as its launcher sees it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::agent::GRACE;
use crate::connection::{Connection, Side};
use crate::mail::RankList;
use crate::wait::{Poller, Signals, after};
use crate::wire::{self, FromAgent, Start, ToAgent};
use crate::{
    Cause, HostFailure, Identity, LaunchError, LinkError, MAX_MESSAGE_BYTES, Placement, start,
};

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

/// What has crossed the launcher since the agents were told to start their ranks.
#[derive(Debug, Clone, Copy, Default)]
struct Traffic {
    /// Messages to and from agents.
    messages: u64,
    bytes: u64,
    /// Packets of mail that it forwarded between agents.
    mail_packets: u64,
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
    /// For each agent, its ranks that have not been reported lost.
    running: Vec<BTreeSet<usize>>,
    agent_of: Vec<usize>,
    pub(crate) ranks: Vec<RankInfo>,
    events: VecDeque<Event<ByteBuf>>,
    interrupted: bool,
    /// The latest answer to [`Job::last_output`], and whose it is.
    answer: Option<(usize, String)>,
    traffic: Traffic,
    show_traffic: bool,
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

    pub(crate) fn empty(show_traffic: bool) -> io::Result<Self> {
        let (agents, running, agent_of, ranks, events) = Default::default();
        let (signals, poller) = (Signals::listen()?, Poller::new()?);
        signals.register(&poller, SIGNAL_KEY)?;
        Ok(Self {
            signals,
            poller,
            agents,
            running,
            agent_of,
            ranks,
            events,
            interrupted: false,
            answer: None,
            traffic: Traffic::default(),
            show_traffic,
        })
    }

    /// Takes charge of an agent, and has it start its ranks.
    pub(crate) fn adopt(&mut self, mut agent: Connection, start: Start) {
        self.agent_of.resize(self.ranks.len(), 0);
        let ranks = BTreeSet::from_iter(start.assignments.iter().map(|it| it.rank));
        ranks.iter().for_each(|&rank| self.agent_of[rank] = self.agents.len());
        agent.link.bytes_moved = 0;
        agent.link.send(&ToAgent::Start(start));
        self.traffic.messages += 1;
        self.add_agent(agent, ranks);
    }

    /// Takes charge of an agent only to see it end.
    pub(crate) fn adopt_idle(&mut self, mut agent: Connection) {
        agent.notice_exit();
        self.add_agent(agent, BTreeSet::new());
    }

    fn add_agent(&mut self, agent: Connection, ranks: BTreeSet<usize>) {
        let index = self.agents.len();
        let output =
            agent.process.as_ref().map(|it| it.register(&self.poller, 2 * index as u64 + 1));
        self.running.push(ranks);
        self.agents.push(Some(agent));
        match output {
            Some(Err(error)) => self.lose(index, &cannot_poll(&error)),
            _ => self.collect(index),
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
            self.lose(index, &cannot_poll(&error));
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
        // What is left is stopped or unreachable. An agent that connected by TCP has nothing here to kill.
        self.agents
            .iter_mut()
            .for_each(|agent| drop(agent.take_if(|agent| agent.process.is_none())));
        self.agents.iter().flatten().for_each(Connection::kill);
        self.await_agents(GRACE);
        if self.show_traffic {
            let Traffic { messages, bytes, mail_packets } = self.traffic;
            let cpu =
                Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
            let _ = writeln!(
                io::stderr(),
                "[launcher] {messages} control messages, {bytes} bytes, {mail_packets} packets \
                 forwarded between ranks, {:.3} s of CPU time",
                cpu.as_secs_f64()
            );
        }
    }
}

fn cannot_poll(error: &io::Error) -> Cause {
    Cause::Disconnected(format!("the launcher cannot wait for its agent: {error}"))
}
