//! Finds each iteration's time over all ranks, in memory that does not grow with the iterations.
//!
//! Each rank notes a batch of times. A maximum over all ranks, outside the timed part, then leaves
//! the extremes of each iteration at rank 0. A word holds its rank in its low bits, so that rank is
//! known too. An iteration lasts from the first rank's start to the last rank's end, so a rank that
//! starts late can only make it longer.

use crate::protocol::all_ranks::Extremes;
use fabbench_fabric::Result;
use fabbench_fabric::collective::{
    Algorithm, Call, Collective, Datatype, MAX_RANKS, Operator, Reduction, Schedule,
};
use fabbench_results::Recorder;

/// The most iterations between two reductions.
pub const BATCH: usize = 1024;
const RANK_BITS: u32 = MAX_RANKS.ilog2();
/// The last end, the shortest time, the last start and the first start.
type Entry = [[u8; 8]; 4];
pub const ENTRY_BYTES: usize = size_of::<Entry>();
/// An iteration started late if its ranks started further apart than its time over this...
const LATE_DIVISOR: i64 = 20;
/// ...and than these nanoseconds, which a few readings of the clock take.
const LEAST_LATE_NANOS: i64 = 100;

/// A rank's part in the reduction of a batch. Its links are among the barrier's.
pub fn schedule(rank: usize, ranks: usize, batch: usize) -> Result<Schedule> {
    let reduction = Reduction { operator: Operator::Max, datatype: Datatype::I64 };
    let call = Call { reduction, ..Call::new(Collective::Reduce, ranks, batch * ENTRY_BYTES) };
    Schedule::new(&call, Algorithm::Binomial, rank)
}

/// Writes one rank's input to the reduction. `delays` is empty if there was no agreed start.
pub fn encode(rank: usize, nanos: &[u64], delays: &[i64], input: &mut [u8]) {
    let key = |nanos: i64| nanos << RANK_BITS | rank as i64;
    let times = nanos.iter().zip(delays.iter().chain(std::iter::repeat(&0)));
    for (entry, (&nanos, &start)) in input.as_chunks_mut::<ENTRY_BYTES>().0.iter_mut().zip(times) {
        let words = [key(start + nanos as i64), !key(nanos as i64), key(start), !key(start)];
        entry.copy_from_slice(words.map(i64::to_ne_bytes).as_flattened());
    }
}

/// Collects a step's results on rank 0.
pub struct Collector {
    /// A sample is an iteration over this.
    divisor: u64,
    slowest: Recorder,
    times_slowest: Vec<u64>,
    times_fastest: Vec<u64>,
    times_started_late: Vec<u64>,
}

impl Collector {
    pub fn new(ranks: usize, divisor: u64) -> Self {
        Self {
            divisor,
            slowest: Recorder::new(),
            times_slowest: vec![0; ranks],
            times_fastest: vec![0; ranks],
            times_started_late: vec![0; ranks],
        }
    }

    /// Takes in the first `count` iterations of the reduction's output.
    pub fn add(&mut self, output: &[u8], count: usize) {
        let count_rank = |times: &mut [u64], key: i64| {
            times.get_mut(key as usize % MAX_RANKS).into_iter().for_each(|times| *times += 1);
        };
        let entries: &[Entry] = output.as_chunks().0.as_chunks().0;
        for entry in entries.iter().take(count) {
            let [last_end, shortest, last_start, first_start] = entry.map(i64::from_ne_bytes);
            let since_first = |key: i64| (key >> RANK_BITS) - (!first_start >> RANK_BITS);
            let nanos = since_first(last_end);
            self.slowest.record_picos(nanos as u64 * 1000 / self.divisor);
            count_rank(&mut self.times_slowest, last_end);
            count_rank(&mut self.times_fastest, !shortest);
            if since_first(last_start) > LEAST_LATE_NANOS.max(nanos / LATE_DIVISOR) {
                count_rank(&mut self.times_started_late, last_start);
            }
        }
    }

    pub fn finish(self) -> Extremes {
        let Self { slowest, times_slowest, times_fastest, times_started_late, .. } = self;
        Extremes { slowest: slowest.samples(), times_slowest, times_fastest, times_started_late }
    }
}
