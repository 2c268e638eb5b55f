//! The deadlines of one request to one group of ranks: who answers pings, and who makes progress.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const PINGS_PER_TIMEOUT: u32 = 10;

/// What the ranks are doing, for messages, and how long it may go without progress.
#[derive(Clone, Debug)]
pub struct Phase {
    /// Follows the word "while", such as "connecting".
    pub doing: String,
    /// Counts only where it is longer than `--timeout`.
    pub time_limit: Duration,
}

impl Phase {
    pub fn new(doing: impl Into<String>) -> Self {
        Self { doing: doing.into(), time_limit: Duration::ZERO }
    }
}

/// What is known of a rank that has yet to reply.
pub struct Pending {
    heard: Instant,
    progress: Option<u64>,
    /// When its progress counter last changed, or it was last seen waiting for mail.
    moved: Instant,
}

pub struct Watchdog {
    pub pending: BTreeMap<usize, Pending>,
    /// How long the ranks may go without progress.
    pub time_limit: Duration,
    /// When any rank last completed something.
    moved: Instant,
    timeout: Duration,
}

impl Watchdog {
    pub fn new(ranks: impl Iterator<Item = usize>, phase: &Phase, timeout: Duration) -> Self {
        let now = Instant::now();
        let pending = ranks.map(|rank| (rank, Pending { heard: now, progress: None, moved: now }));
        let time_limit = timeout.max(phase.time_limit);
        Self { pending: pending.collect(), time_limit, moved: now, timeout }
    }

    pub fn finish(&mut self, rank: usize) {
        self.pending.remove(&rank);
        self.moved = Instant::now();
    }

    pub fn note_pong(&mut self, rank: usize, progress: u64, awaiting_mail: bool) {
        let Some(pending) = self.pending.get_mut(&rank) else { return };
        pending.heard = Instant::now();
        let advanced = pending.progress.replace(progress) != Some(progress);
        if advanced || awaiting_mail {
            pending.moved = pending.heard;
        }
        if advanced {
            self.moved = pending.heard;
        }
    }

    /// Time during which the launcher itself was delayed counts against no rank.
    pub fn discount(&mut self, delay: Duration) {
        self.moved += delay;
        for pending in self.pending.values_mut() {
            pending.heard += delay;
            pending.moved += delay;
        }
    }

    /// The ranks that have answered no ping for `time`, and for how long.
    pub fn silent_for(&self, time: Duration) -> impl Iterator<Item = (usize, Duration)> {
        let silent = self.pending.iter().filter(move |(_, pending)| self.due(pending.heard, time));
        silent.map(|(&rank, pending)| (rank, pending.heard.elapsed()))
    }

    /// The ranks that have completed nothing for `time`, and are not waiting for mail.
    pub fn stuck_for(&self, time: Duration) -> impl Iterator<Item = usize> {
        let stuck = self.pending.iter().filter(move |(_, pending)| self.due(pending.moved, time));
        stuck.map(|(&rank, _)| rank)
    }

    /// Whether the time limit has passed, for all ranks together or for one.
    pub fn is_stalled(&self) -> bool {
        self.due(self.moved, self.time_limit) || self.stuck_for(self.time_limit).next().is_some()
    }

    /// Checks are one ping apart, so a deadline that is nearly due must count.
    fn due(&self, since: Instant, limit: Duration) -> bool {
        since.elapsed() + self.timeout / PINGS_PER_TIMEOUT / 2 >= limit
    }
}
