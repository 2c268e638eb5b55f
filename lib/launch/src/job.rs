//! A running job, as its launcher sees it.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::agent::GRACE;
use crate::peer::{Peer, Side};
use crate::wait::{Signals, Watch, after};
use crate::wire::{self, Down, Orders, Up};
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

/// A set of running ranks. Dropping it ends them.
#[derive(Debug)]
pub struct Job {
    pub(crate) signals: Signals,
    /// `None` once an agent is gone.
    peers: Vec<Option<Peer>>,
    /// For each peer, its ranks that have not been reported lost.
    living: Vec<BTreeSet<usize>>,
    peer_of: Vec<usize>,
    pub(crate) ranks: Vec<RankInfo>,
    events: VecDeque<Event<ByteBuf>>,
    interrupted: bool,
    /// The latest answer to [`Job::last_words`], and whose it is.
    answer: Option<(usize, String)>,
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

    pub(crate) fn empty() -> io::Result<Self> {
        let (peers, living, peer_of, ranks, events) = Default::default();
        Ok(Self {
            signals: Signals::listen()?,
            peers,
            living,
            peer_of,
            ranks,
            events,
            interrupted: false,
            answer: None,
        })
    }

    /// Takes charge of an agent, and has it start its ranks.
    pub(crate) fn adopt(&mut self, mut peer: Peer, orders: Orders) {
        self.peer_of.resize(self.ranks.len(), 0);
        orders.seats.iter().for_each(|seat| self.peer_of[seat.rank] = self.peers.len());
        self.living.push(orders.seats.iter().map(|seat| seat.rank).collect());
        peer.link.send(&Down::Start(orders));
        self.peers.push(Some(peer));
        self.collect(self.peers.len() - 1);
    }

    /// Takes charge of an agent only to see it end.
    pub(crate) fn adopt_idle(&mut self, mut peer: Peer) {
        peer.notice_exit();
        self.living.push(BTreeSet::new());
        self.peers.push(Some(peer));
        self.collect(self.peers.len() - 1);
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.ranks
    }

    /// Queues a message for one rank, without ever blocking. What the connection does not take at
    /// once goes out during [`Job::next_event`]. A message to a lost rank is dropped.
    pub fn send(&mut self, rank: usize, message: &impl Serialize) -> Result<(), LinkError> {
        let peer = *self.peer_of.get(rank).ok_or(LinkError::Closed)?;
        self.post(peer, &wire::frame(&Down::Message(rank, wire::encode(message)?)));
        Ok(())
    }

    /// Like [`Job::send`] to every rank, but the message crosses each connection only once.
    pub fn broadcast(&mut self, message: &impl Serialize) -> Result<(), LinkError> {
        let frame = wire::frame(&Down::Broadcast(wire::encode(message)?));
        (0..self.peers.len()).for_each(|peer| self.post(peer, &frame));
        Ok(())
    }

    fn post(&mut self, index: usize, frame: &[u8]) {
        match &mut self.peers[index] {
            Some(peer) if peer.link.backlog() > 4 * MAX_MESSAGE_BYTES => {
                self.lose(index, &Cause::Disconnected("its agent stopped reading".to_owned()));
            }
            Some(peer) => peer.link.send_bytes(frame),
            None => {}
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
                        |error| self.disown(rank, &error),
                        |message| Event::Message(rank, message),
                    );
                }
                Some(Event::Lost { rank, cause, output }) => {
                    return Event::Lost { rank, cause, output };
                }
                _ if expired => return Event::TimedOut,
                _ => self.turn(deadline),
            }
            expired = Instant::now() >= deadline;
        }
    }

    /// The end of what a living rank has printed, which may say why it has stalled. Empty if its
    /// agent has not answered by the deadline. Events meanwhile are kept for [`Job::next_event`].
    pub fn last_words(&mut self, rank: usize, deadline: Instant) -> String {
        let Some(&peer) = self.peer_of.get(rank) else { return String::new() };
        self.answer = None;
        self.post(peer, &wire::frame(&Down::AskLastWords(rank)));
        while self.living[peer].contains(&rank) && !self.interrupted && Instant::now() < deadline {
            self.turn(deadline);
            if let Some((_, words)) = self.answer.take_if(|(from, _)| *from == rank) {
                return words;
            }
        }
        String::new()
    }

    /// Gives up on a rank whose message made no sense.
    fn disown<M>(&mut self, rank: usize, error: &LinkError) -> Event<M> {
        self.living[self.peer_of[rank]].remove(&rank);
        self.events.retain(
            |event| !matches!(event, Event::Message(from, _) | Event::Lost { rank: from, .. } if *from == rank),
        );
        Event::Lost { rank, cause: Cause::Garbled(error.to_string()), output: String::new() }
    }

    fn turn(&mut self, deadline: Instant) {
        let mut watch = Watch::<Option<(usize, Side)>>::new();
        self.signals.watch(&mut watch, None);
        for (index, peer) in self.peers.iter().enumerate() {
            peer.iter().for_each(|peer| peer.watch(&mut watch, |side| Some((index, side))));
        }
        for ready in watch.until(deadline) {
            match ready {
                None => self.read_signals(),
                Some((index, side)) => {
                    self.peers[index].iter_mut().for_each(|peer| peer.service(side));
                    self.collect(index);
                }
            }
        }
    }

    fn read_signals(&mut self) {
        let signalled = self.signals.take();
        self.interrupted |= signalled.interrupted;
        for index in (0..self.peers.len()).filter(|_| signalled.child_ended) {
            if self.peers[index].as_mut().is_some_and(Peer::notice_exit) {
                self.collect(index);
            }
        }
    }

    /// Turns what a peer has sent into events.
    fn collect(&mut self, index: usize) {
        while let Some(peer) = &mut self.peers[index] {
            match peer.link.take() {
                Ok(Some(report)) => self.record(index, report),
                Ok(None) => match peer.ending() {
                    Some(ending) => self.lose(index, &Cause::Disconnected(ending)),
                    None => return,
                },
                Err(error) => self.lose(index, &Cause::Garbled(error.to_string())),
            }
        }
    }

    fn record(&mut self, index: usize, report: Up) {
        let living = &mut self.living[index];
        match report {
            Up::Message(rank, bytes) if living.contains(&rank) => {
                self.events.push_back(Event::Message(rank, bytes));
            }
            Up::Ended { rank, cause, output } if living.remove(&rank) => {
                self.events.push_back(Event::Lost { rank, cause, output });
            }
            Up::LastWords(rank, words) => self.answer = Some((rank, words)),
            Up::Output(rank, text) if living.contains(&rank) => {
                for line in text.lines() {
                    let _ =
                        writeln!(io::stderr(), "[{} rank {rank}] {line}", self.ranks[rank].host);
                }
            }
            _ => {}
        }
    }

    fn lose(&mut self, index: usize, cause: &Cause) {
        let output = self.peers[index].take().map(|mut peer| peer.last_words()).unwrap_or_default();
        for rank in std::mem::take(&mut self.living[index]) {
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

    fn await_agents(&mut self, patience: Duration) {
        let deadline = after(patience);
        while self.peers.iter().any(Option::is_some) && Instant::now() < deadline {
            self.turn(deadline);
            self.events.clear();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.peers.iter_mut().flatten().for_each(|peer| peer.link.send(&Down::End));
        self.await_agents(3 * GRACE);
        // What is left is stopped or unreachable. An agent that called in has nothing here to kill.
        self.peers.iter_mut().for_each(|peer| drop(peer.take_if(|peer| peer.process.is_none())));
        self.peers.iter().flatten().for_each(Peer::kill);
        self.await_agents(GRACE);
    }
}
