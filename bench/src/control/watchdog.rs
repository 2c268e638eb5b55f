//! One request to some ranks, until all have replied: who is heard, and who gets anything done.

use super::Phase;
use crate::exit::Failure;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const PINGS_PER_TIMEOUT: u32 = 10;

/// What is known of a rank that has yet to reply.
pub struct Pending {
    pub heard: Instant,
    pulse: Option<u64>,
    /// When its pulse last changed, or it was last seen waiting for mail.
    moved: Instant,
}

pub struct Watch<'a> {
    pub phase: &'a Phase,
    pub asked: Vec<usize>,
    pub pending: BTreeMap<usize, Pending>,
    replies: BTreeMap<usize, Value>,
    /// When any rank last got something done.
    moved: Instant,
    timeout: Duration,
}

impl<'a> Watch<'a> {
    pub fn new(phase: &'a Phase, asked: Vec<usize>, timeout: Duration) -> Self {
        let now = Instant::now();
        let pending = asked
            .iter()
            .map(|&rank| (rank, Pending { heard: now, pulse: None, moved: now }))
            .collect();
        Self { phase, asked, pending, replies: BTreeMap::new(), moved: now, timeout }
    }

    pub fn finish(&mut self, rank: usize) {
        self.pending.remove(&rank);
        self.moved = Instant::now();
    }

    pub fn note_reply(&mut self, rank: usize, body: Value) {
        self.finish(rank);
        self.replies.insert(rank, body);
    }

    pub fn note_mail(&mut self, rank: usize) {
        self.moved = Instant::now();
        self.note_pulse(rank, None);
    }

    pub fn note_pulse(&mut self, rank: usize, pulse: Option<u64>) {
        let Some(pending) = self.pending.get_mut(&rank) else { return };
        pending.heard = Instant::now();
        if pulse.is_none() || pulse != pending.pulse {
            pending.moved = pending.heard;
        }
        if pulse.is_some() && pulse != pending.pulse {
            (pending.pulse, self.moved) = (pulse, pending.heard);
        }
    }

    /// Time during which the launcher itself was held up counts against nobody.
    pub fn excuse(&mut self, delay: Duration) {
        self.moved += delay;
        for pending in self.pending.values_mut() {
            pending.heard += delay;
            pending.moved += delay;
        }
    }

    /// How long the ranks may go without progress.
    pub fn patience(&self) -> Duration {
        self.timeout.max(self.phase.patience)
    }

    /// The ranks that have not answered a ping for the whole timeout.
    pub fn silent(&self) -> impl Iterator<Item = usize> {
        self.ranks(|pending| self.due(pending.heard, self.timeout))
    }

    /// A rank that has missed several pings, and so explains its peers' troubles.
    pub fn gone_quiet(&self) -> Option<usize> {
        self.ranks(|pending| pending.heard.elapsed() > self.timeout / 2).next()
    }

    /// The ranks that have got nothing done for `time`, and are not waiting for mail.
    pub fn stuck_for(&self, time: Duration) -> impl Iterator<Item = usize> {
        self.ranks(move |pending| self.due(pending.moved, time))
    }

    /// Whether patience has run out, with all ranks or with one.
    pub fn is_stalled(&self) -> bool {
        self.due(self.moved, self.patience()) || self.stuck_for(self.patience()).next().is_some()
    }

    /// The replies, in the order of the requests.
    pub fn into_replies<A: DeserializeOwned>(mut self) -> Result<Vec<A>, Failure> {
        let decode = |rank| serde_json::from_value(self.replies.remove(rank).unwrap_or_default());
        self.asked.iter().map(decode).collect::<Result<_, _>>().map_err(Failure::incomplete)
    }

    /// Checks come a ping apart, so one that is nearly due must count.
    fn due(&self, since: Instant, limit: Duration) -> bool {
        since.elapsed() + self.timeout / PINGS_PER_TIMEOUT / 2 >= limit
    }

    fn ranks(&self, wanted: impl Fn(&Pending) -> bool) -> impl Iterator<Item = usize> {
        self.pending.iter().filter(move |(_, pending)| wanted(pending)).map(|(&rank, _)| rank)
    }
}
