//! Tests in which all of a job's ranks work together, and each sample is the slowest rank's time.
//!
//! Such a test is a list of [`Work`]. This module connects the ranks that it needs, runs it in
//! rounds, and tallies the times.

pub mod collective;
pub mod exchange;
mod launcher;
mod rank;
#[cfg(test)]
pub mod rehearsal;
mod runner;
mod tally;

pub use crate::protocol::all_ranks::{Figures, Step, Timing};
pub use launcher::{Test, run};
pub use rank::serve;
pub use runner::{Gear, Runner};

use fabbench_fabric::{Messaging, Result};
use fabbench_results::{Round, Series};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeSet;

/// What the ranks do for one row.
pub trait Work: Copy + Serialize + DeserializeOwned {
    /// Whether ranks on one host talk through shared memory in a job of several hosts.
    const MIXES_SHM: bool;

    fn ranks(&self) -> usize;

    /// The size that its row shows.
    fn size(&self) -> usize;

    /// The most bytes that one rank moves in an iteration, roughly.
    fn volume(&self) -> usize;

    /// Bytes that a rank fills before a round, though an iteration does not move them.
    fn spare_bytes(&self) -> usize {
        0
    }

    /// The same with messages this many times smaller, which must need no more than before.
    fn shrunk(self, factor: usize) -> Self;

    fn footing(&self, rank: usize) -> Result<Footing>;

    /// Does one rank's part of a round.
    fn run<T: Messaging>(runner: &mut Runner<T>, step: &Step<Self>) -> Result<Timing>;

    /// Fills in its own columns. `by_shm` if some of its messages are copies within a host.
    fn describe(&self, series: &mut Series, by_shm: bool);

    /// Applies its formula.
    fn round(&self, figures: Figures) -> Round;
}

/// What some work takes on one rank.
#[derive(Default)]
pub struct Footing {
    pub peers: BTreeSet<usize>,
    /// The size of each buffer.
    pub buffers: Vec<usize>,
    pub largest_message: usize,
}

impl Footing {
    /// Makes room for `other` as well, at another time.
    fn cover(&mut self, other: Self) {
        self.peers.extend(other.peers);
        self.buffers.resize(self.buffers.len().max(other.buffers.len()), 1);
        self.buffers.iter_mut().zip(other.buffers).for_each(|(own, other)| *own = other.max(*own));
        self.largest_message = self.largest_message.max(other.largest_message);
    }
}
