//! One collective call as a test: its timed loop, its formula, and who is late in it.

use crate::benchmarks::all_ranks::{Figures, Footing, Gear, Runner, Step, Timing, Work};
use crate::cli::Verify;
use crate::measure::payload::verification_failed;
use fabbench_fabric::collective::{
    self, Algorithm, Call, Check, Collective, Program, Schedule, Spread,
};
use fabbench_fabric::{Messaging, Result};
use fabbench_results::{Condition, Round, Series, Traffic};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A late rank stands out in this share of the iterations...
const CONSISTENT: f64 = 0.8;
/// ...and its mean differs from the median rank's by this factor, which is more than the extra hop
/// that some algorithms give some ranks.
const MARKED: f64 = 2.0;
const LEAST_SAMPLES: u64 = 10;

/// One call, done one way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    #[serde(flatten)]
    pub call: Call,
    pub algorithm: Algorithm,
    pub verify: Verify,
}

impl Work for Operation {
    const MIXES_SHM: bool = true;

    fn ranks(&self) -> usize {
        self.call.ranks
    }

    fn size(&self) -> usize {
        self.call.size
    }

    fn volume(&self) -> usize {
        self.call.volume()
    }

    fn shrunk(mut self, factor: usize) -> Self {
        self.call.size = self.call.size.div_ceil(factor).next_multiple_of(self.call.unit());
        self
    }

    fn footing(&self, rank: usize) -> Result<Footing> {
        let schedule = Schedule::new(&self.call, self.algorithm, rank)?;
        let sent = |step: &collective::Step| match *step {
            collective::Step::Send { len, .. } => len,
            _ => 0,
        };
        let largest_message = schedule.steps().iter().map(sent).max().unwrap_or(0);
        Ok(Footing {
            peers: schedule.peers(),
            buffers: vec![schedule.footprint()],
            largest_message,
        })
    }

    fn run<T: Messaging>(runner: &mut Runner<T>, step: &Step<Self>) -> Result<Timing> {
        let Self { call, algorithm, verify } = step.work;
        let schedule = Schedule::new(&call, algorithm, runner.rank())?;
        let mut program = Program::new(&schedule, runner.peers())?;
        let mut seed = step.seed << 40;
        let mut prepare = |gear: &mut Gear<T>| -> Result<Check> {
            seed += 1;
            let check = Check::new(&schedule, seed);
            check.prepare(gear.buffers[0].borrow_back()?);
            Ok(check)
        };
        if verify == Verify::All {
            return runner.measure(step, 1, |gear, ticks| {
                ticks.chunks_mut(1).try_for_each(|ticks| {
                    let check = prepare(gear)?;
                    time(gear, &mut program, ticks)?;
                    inspect(gear, &check)
                })
            });
        }
        let check = prepare(&mut runner.gear)?;
        let timing = runner.measure(step, 1, |gear, ticks| {
            // One is not kept, as the tally has just disturbed the caches.
            time(gear, &mut program, &mut [0])?;
            time(gear, &mut program, ticks)
        })?;
        if verify == Verify::Ends {
            inspect(&mut runner.gear, &check)?;
        }
        Ok(timing)
    }

    fn describe(&self, series: &mut Series, by_shm: bool) {
        let Call { collective, root, reduction, spread, .. } = self.call;
        let from_cache = by_shm && self.verify != Verify::All && collective != Collective::Barrier;
        let conditions = &mut series.conditions;
        conditions.insert_if(from_cache, Condition::CacheResident);
        conditions.insert_if(spread == Spread::Uneven, Condition::UnevenBlocks);
        conditions.insert_if(root != 0 && collective.has_root(), Condition::Root(root as u64));
        series.algorithm = self.algorithm.to_string();
        if collective.reduces() {
            series.op = format!("{}-{}", reduction.operator.name(), reduction.datatype.name());
        }
    }

    /// Algorithm bandwidth is the call's volume over the slowest ranks' times.
    fn round(&self, figures: Figures) -> Round {
        let slowest = &figures.standings.slowest;
        let messages = u128::from(slowest.count());
        let traffic = Traffic { bytes: self.volume() as u128 * messages, messages };
        Round {
            elapsed: Duration::from_nanos((slowest.sum_picos() / 1000) as u64),
            traffic: (self.call.collective != Collective::Barrier).then_some(traffic),
            late_rank: self.late_rank(&figures).map(|rank| rank as u32),
            ..figures.into_round(1)
        }
    }
}

/// The timed loop. It ends with a barrier too, so that what follows disturbs no rank's timing.
fn time<T: Messaging>(gear: &mut Gear<T>, program: &mut Program, ticks: &mut [u64]) -> Result<()> {
    gear.barrier()?;
    for ticks in ticks {
        let Gear { transport, watch, buffers, .. } = gear;
        let buffer = &mut buffers[0];
        let start = watch.now();
        program.run(transport, buffer, watch)?;
        *ticks = watch.now().saturating_sub(start);
        watch.beat();
        gear.barrier()?;
    }
    Ok(())
}

fn inspect<T>(gear: &mut Gear<T>, check: &Check) -> Result<()> {
    check.verify(gear.buffers[0].borrow_back()?).map_err(|error| verification_failed(error.cause()))
}

impl Operation {
    /// The rank that keeps holding up the others.
    ///
    /// One that finishes late takes longest. One that starts late is the quickest, as it alone never
    /// waits. With two ranks these look alike, and in a tree they are a rank's place and not its fault.
    fn late_rank(&self, Figures { standings, own_nanos }: &Figures) -> Option<usize> {
        let (call, samples) = (self.call, standings.slowest.count());
        let alike = !call.collective.has_root() && self.algorithm != Algorithm::Binomial;
        let all_talk = call.collective == Collective::Barrier || call.size > 0;
        if !alike || !all_talk || call.ranks < 3 || samples < LEAST_SAMPLES {
            return None;
        }
        let median = *own_nanos.clone().select_nth_unstable(own_nanos.len() / 2).1;
        let ratio = |rank: usize| own_nanos[rank] as f64 / median as f64;
        let usual = |votes: &[u64]| {
            votes.iter().position(|&votes| votes as f64 >= CONSISTENT * samples as f64)
        };
        let finishes_late = usual(&standings.times_slowest).filter(|&rank| ratio(rank) >= MARKED);
        finishes_late
            .or(usual(&standings.times_quickest).filter(|&rank| ratio(rank) <= 1.0 / MARKED))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::benchmarks::all_ranks::rehearsal::{rehearse, tallied};
    use fabbench_results::Row;

    fn operation(collective: Collective, ranks: usize) -> Operation {
        let call = Call::new(collective, ranks, 1000);
        Operation { call, algorithm: Algorithm::auto(&call), verify: Verify::Ends }
    }

    fn late(collective: Collective, time: fn(usize, u64) -> u64) -> Option<u32> {
        operation(collective, 5).round(tallied(5, 1, time)).late_rank
    }

    #[test]
    fn a_stall_that_moves_between_ranks_is_in_every_sample_though_means_hide_it() {
        let work = operation(Collective::Allreduce, 4);
        let moving = |rank, iteration| if iteration as usize % 4 == rank { 5000 } else { 1000 };
        let series = Series { test: "allreduce".into(), ranks: 4, ..Series::default() };
        let row = Row::of(&series, &[work.round(tallied(4, 1, moving))]);
        assert_eq!((row.samples, row.min_us, row.mean_us), (Some(100), Some(5.0), Some(5.0)));
        assert_eq!([row.rank_min_us, row.rank_avg_us, row.rank_max_us], [Some(2.0); 3]);
        assert_eq!((row.bandwidth_mb_s, row.bus_bandwidth_mb_s), (Some(200.0), Some(300.0)));
        assert_eq!(row.late_rank, None);
    }

    #[test]
    fn a_rank_is_named_if_it_finishes_late_or_starts_late() {
        assert_eq!(
            late(Collective::Allreduce, |rank, _| if rank == 3 { 300 } else { 100 }),
            Some(3)
        );
        assert_eq!(late(Collective::Barrier, |rank, _| if rank == 1 { 100 } else { 300 }), Some(1));
    }

    #[test]
    fn a_small_lag_one_long_stall_or_a_roots_work_is_not_lateness() {
        assert_eq!(late(Collective::Allreduce, |rank, _| if rank == 3 { 150 } else { 100 }), None);
        let once =
            |rank, at| if (rank, at) == (2, 7) { 1 << 40 } else { 100 + (rank as u64 + at) % 5 };
        assert_eq!(late(Collective::Allreduce, once), None);
        assert_eq!(late(Collective::Gather, |rank, _| if rank == 0 { 900 } else { 100 }), None);
    }

    #[test]
    fn a_message_that_goes_astray_fails_the_round_unless_checks_are_off() {
        for (verify, passes) in [(Verify::Off, true), (Verify::Ends, false), (Verify::All, false)] {
            let work = Operation { verify, ..operation(Collective::Alltoall, 3) };
            assert_eq!(rehearse(work, 5, None).unwrap().standings.slowest.count(), 5);
            match rehearse(work, 5, Some(1000)) {
                Ok(_) => assert!(passes),
                Err(error) => assert!(
                    !passes && error.cause().contains("result of alltoall is wrong"),
                    "{error}"
                ),
            }
        }
    }
}
