//! Finds each iteration's slowest rank, in memory that does not grow with the iterations.
//!
//! Each rank notes a batch of times. A maximum over all ranks, outside the timed part, then leaves
//! the longest and the shortest of each iteration at rank 0. An entry holds its rank in its low bits,
//! so the winner is known too.

use super::protocol::{Standings, Work};
use fabbench_fabric::collective::{
    Algorithm, Call, Collective, Datatype, MAX_RANKS, Operator, Reduction,
};
use fabbench_results::Recorder;

/// The most iterations between two tallies.
pub const BATCH: usize = 1024;
const RANK_BITS: u32 = MAX_RANKS.ilog2();
const ENTRY_BYTES: usize = 16;

/// A late rank stands out in this share of the iterations...
const CONSISTENT: f64 = 0.8;
/// ...and its mean differs from the median rank's by this factor, which is more than the extra hop
/// that some algorithms give some ranks.
const MARKED: f64 = 2.0;
const LEAST_SAMPLES: u64 = 10;

/// The reduction that tallies a batch. Its links are among the barrier's.
pub fn work(ranks: usize, batch: usize) -> Work {
    let reduction = Reduction { operator: Operator::Max, datatype: Datatype::I64 };
    let call = Call { reduction, ..Call::new(Collective::Reduce, ranks, batch * ENTRY_BYTES) };
    Work { call, algorithm: Algorithm::Binomial }
}

/// Writes one rank's input to the tally.
pub fn enter(rank: usize, nanos: &[u64], input: &mut [u8]) {
    for (entry, &nanos) in input.as_chunks_mut::<ENTRY_BYTES>().0.iter_mut().zip(nanos) {
        let key = (nanos << RANK_BITS | rank as u64) as i64;
        entry.copy_from_slice([key, !key].map(i64::to_ne_bytes).as_flattened());
    }
}

/// Rank 0's account of a round.
pub struct Tally {
    slowest: Recorder,
    times_slowest: Vec<u64>,
    times_quickest: Vec<u64>,
}

impl Tally {
    pub fn new(ranks: usize) -> Self {
        Self {
            slowest: Recorder::new(),
            times_slowest: vec![0; ranks],
            times_quickest: vec![0; ranks],
        }
    }

    /// Takes in the first `count` iterations of the tally's output.
    pub fn add(&mut self, output: &[u8], count: usize) {
        let vote = |votes: &mut [u64], key: u64| {
            votes.get_mut(key as usize % MAX_RANKS).into_iter().for_each(|votes| *votes += 1);
        };
        for &[longest, shortest] in output.as_chunks::<8>().0.as_chunks().0.iter().take(count) {
            let longest = u64::from_ne_bytes(longest);
            self.slowest.record_picos((longest >> RANK_BITS) * 1000);
            vote(&mut self.times_slowest, longest);
            vote(&mut self.times_quickest, !u64::from_ne_bytes(shortest));
        }
    }

    pub fn standings(self) -> Standings {
        let Self { slowest, times_slowest, times_quickest } = self;
        Standings { slowest: slowest.samples(), times_slowest, times_quickest }
    }
}

/// The rank that keeps holding up the others, given each rank's mean time.
///
/// One that finishes late takes longest. One that starts late is the quickest, as it alone never
/// waits. With two ranks these look alike, and in a tree they are a rank's place and not its fault.
pub fn late_rank(work: &Work, standings: &Standings, means: &[f64]) -> Option<usize> {
    let (call, samples) = (work.call, standings.slowest.count());
    let alike = !call.collective.has_root() && work.algorithm != Algorithm::Binomial;
    let all_talk =
        call.collective == Collective::Barrier || call.volume() >= call.ranks * call.unit();
    if !alike || !all_talk || call.ranks < 3 || samples < LEAST_SAMPLES {
        return None;
    }
    let mut sorted = means.to_vec();
    let (_, &mut median, _) = sorted.select_nth_unstable_by(means.len() / 2, f64::total_cmp);
    let usual =
        |votes: &[u64]| votes.iter().position(|&votes| votes as f64 >= CONSISTENT * samples as f64);
    let finishes_late =
        usual(&standings.times_slowest).filter(|&rank| means[rank] >= median * MARKED);
    finishes_late
        .or(usual(&standings.times_quickest).filter(|&rank| means[rank] <= median / MARKED))
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANKS: usize = 5;

    /// Tallies 100 iterations in which `time(rank, iteration)` is each rank's time.
    fn judge(collective: Collective, time: fn(usize, u64) -> u64) -> (Standings, Option<usize>) {
        let (mut output, mut means) = (vec![i64::MIN; 200], Vec::new());
        for rank in 0..RANKS {
            let nanos: Vec<u64> = (0..100).map(|iteration| time(rank, iteration)).collect();
            means.push(nanos.iter().sum::<u64>() as f64 / 100.0);
            let mut input = [0; 100 * ENTRY_BYTES];
            enter(rank, &nanos, &mut input);
            for (most, &entry) in output.iter_mut().zip(input.as_chunks().0) {
                *most = i64::from_ne_bytes(entry).max(*most);
            }
        }
        let mut tally = Tally::new(RANKS);
        tally.add(&output.iter().flat_map(|most| most.to_ne_bytes()).collect::<Vec<_>>(), 100);
        let (call, standings) = (Call::new(collective, RANKS, 64), tally.standings());
        let late = late_rank(&Work { call, algorithm: Algorithm::auto(&call) }, &standings, &means);
        (standings, late)
    }

    #[test]
    fn a_stall_that_moves_between_ranks_shows_in_every_sample_and_blames_nobody() {
        let moving = |rank, iteration| if iteration as usize % RANKS == rank { 900 } else { 100 };
        let (standings, late) = judge(Collective::Allreduce, moving);
        assert_eq!(
            (standings.slowest.min_picos(), standings.slowest.count()),
            (Some(900_000), 100)
        );
        assert_eq!((standings.times_slowest, late), (vec![20; RANKS], None));
    }

    #[test]
    fn a_rank_is_named_if_it_finishes_late_or_starts_late() {
        assert_eq!(
            judge(Collective::Allreduce, |rank, _| if rank == 3 { 300 } else { 100 }).1,
            Some(3)
        );
        assert_eq!(
            judge(Collective::Barrier, |rank, _| if rank == 1 { 100 } else { 300 }).1,
            Some(1)
        );
    }

    #[test]
    fn a_small_lag_one_long_stall_or_a_roots_work_is_not_lateness() {
        assert_eq!(
            judge(Collective::Allreduce, |rank, _| if rank == 3 { 150 } else { 100 }).1,
            None
        );
        let once =
            |rank, at| if (rank, at) == (2, 7) { 1 << 40 } else { 100 + (rank as u64 + at) % 5 };
        assert_eq!(judge(Collective::Allreduce, once).1, None);
        assert_eq!(judge(Collective::Gather, |rank, _| if rank == 0 { 900 } else { 100 }).1, None);
    }
}
