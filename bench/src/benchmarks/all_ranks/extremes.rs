//! Finds each iteration's slowest rank, in memory that does not grow with the iterations.
//!
//! Each rank notes a batch of times. A maximum over all ranks, outside the timed part, then leaves
//! the longest and the shortest of each iteration at rank 0. An entry holds its rank in its low bits,
//! so that rank is known too.

use crate::protocol::all_ranks::Extremes;
use fabbench_fabric::Result;
use fabbench_fabric::collective::{
    Algorithm, Call, Collective, Datatype, MAX_RANKS, Operator, Reduction, Schedule,
};
use fabbench_results::Recorder;

/// The most iterations between two reductions.
pub const BATCH: usize = 1024;
const RANK_BITS: u32 = MAX_RANKS.ilog2();
const ENTRY_BYTES: usize = 16;

/// A rank's part in the reduction of a batch. Its links are among the barrier's.
pub fn schedule(rank: usize, ranks: usize, batch: usize) -> Result<Schedule> {
    let reduction = Reduction { operator: Operator::Max, datatype: Datatype::I64 };
    let call = Call { reduction, ..Call::new(Collective::Reduce, ranks, batch * ENTRY_BYTES) };
    Schedule::new(&call, Algorithm::Binomial, rank)
}

/// Writes one rank's input to the reduction.
pub fn encode(rank: usize, nanos: &[u64], input: &mut [u8]) {
    for (entry, &nanos) in input.as_chunks_mut::<ENTRY_BYTES>().0.iter_mut().zip(nanos) {
        let key = (nanos << RANK_BITS | rank as u64) as i64;
        entry.copy_from_slice([key, !key].map(i64::to_ne_bytes).as_flattened());
    }
}

/// Collects a step's results on rank 0.
pub struct Collector {
    /// A sample is an iteration over this.
    divisor: u64,
    slowest: Recorder,
    times_slowest: Vec<u64>,
    times_fastest: Vec<u64>,
}

impl Collector {
    pub fn new(ranks: usize, divisor: u64) -> Self {
        Self {
            divisor,
            slowest: Recorder::new(),
            times_slowest: vec![0; ranks],
            times_fastest: vec![0; ranks],
        }
    }

    /// Takes in the first `count` iterations of the reduction's output.
    pub fn add(&mut self, output: &[u8], count: usize) {
        let count_rank = |times: &mut [u64], key: u64| {
            times.get_mut(key as usize % MAX_RANKS).into_iter().for_each(|times| *times += 1);
        };
        for &[longest, shortest] in output.as_chunks::<8>().0.as_chunks().0.iter().take(count) {
            let longest = u64::from_ne_bytes(longest);
            self.slowest.record_picos((longest >> RANK_BITS) * 1000 / self.divisor);
            count_rank(&mut self.times_slowest, longest);
            count_rank(&mut self.times_fastest, !u64::from_ne_bytes(shortest));
        }
    }

    pub fn finish(self) -> Extremes {
        let Self { slowest, times_slowest, times_fastest, .. } = self;
        Extremes { slowest: slowest.samples(), times_slowest, times_fastest }
    }
}
