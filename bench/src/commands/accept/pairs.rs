//! One batch: measures several independent pairs at once, each for about the same time.

use super::long_links;
use crate::benchmarks::pair::plan::{Message, Plan, Planned};
use crate::benchmarks::pair::{PairBenchmark, roles};
use crate::catalog::{Effort, Op, Test};
use crate::control::{Fault, OnFault};
use crate::driver::{Counts, Driver};
use crate::exit::Failure;
use crate::job::Job;
use crate::measure::payload::Verify;
use crate::protocol::pair::{Addresses, Handling};
use fabbench_accept::{Batch, Metric, Stage, Tuning};
use fabbench_fabric::verbs;
use fabbench_results::{Condition, Round, Series};
use std::time::Duration;

/// (size, window) that fill an adapter's link. A long link gets more than two such windows.
const LARGE: (usize, u64) = (512 << 10, 4);
/// For slow or unknown links, where a large window would outlast a whole measurement.
const SMALL: (usize, u64) = (64 << 10, 2);
const LEAST_SAMPLES: u64 = 2;
/// Enough for a 99th percentile.
const LEAST_EXCHANGES: u64 = 200;
/// The most by which a step's samples may exceed the previous step's.
const GROWTH: u64 = 256;

/// The queue pairs of a retest with writes, for each link of a port.
const WRITE_QUEUE_PAIRS: usize = 4;

/// A pair's row and the longest time that one of its samples took, or what went wrong.
pub type PairResult = Result<(Series, Round, Duration), Fault>;

/// What it takes to fill the links of a batch.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// Whether they need large windows.
    pub is_fast: bool,
    /// The most members of a bond. A queue pair uses only one.
    pub bonded_links: usize,
}

/// Two ranks, and their own settings on verbs.
pub struct Pair {
    pub ranks: (usize, usize),
    pub flow_label: Option<u32>,
    /// Whether to give up quickly on a port that does not answer.
    pub brief_discovery: bool,
}

/// Measures from the first rank of each pair to the second.
pub fn measure(
    job: &mut Job,
    mut batch: Batch,
    capacity: Capacity,
    pairs: &[Pair],
    label: &str,
) -> Result<Vec<PairResult>, Failure> {
    let plan = plan(batch, capacity.is_fast)?;
    let planned = &plan.tests[0];
    let per_link = if batch.tuning == Tuning::Writes { WRITE_QUEUE_PAIRS } else { 1 };
    let queue_pairs = Some(per_link * capacity.bonded_links.max(1));
    let queue_pairs = queue_pairs.filter(|&count| count > 1 && !batch.metric.is_latency());
    let is_strict = batch.tuning == Tuning::StrictOrdering;
    let tunes =
        Vec::from_iter(pairs.iter().map(|&Pair { flow_label, brief_discovery, .. }| {
            move |config: &mut verbs::Config| {
                config.strict_ordering |= is_strict;
                config.queue_pairs = config.queue_pairs.max(queue_pairs);
                config.flow_label = config.flow_label.or(flow_label);
                config.brief_discovery = brief_discovery;
            }
        }));
    let benchmark = |(index, pair): (usize, &Pair)| {
        let roles = roles::pairs(planned.test.pattern, &[pair.ranks]);
        let mut benchmark = PairBenchmark::new(job, &plan, planned, roles);
        benchmark.tune = &tunes[index];
        benchmark
    };
    let needs_tail = batch.metric.is_latency() && !job.is_oversubscribed();
    let first = Counts::new(0, if needs_tail { LEAST_EXCHANGES } else { LEAST_SAMPLES });
    let benchmarks = pairs.iter().enumerate().map(benchmark).collect();
    let mut driver = Driver::new(job, benchmarks, OnFault::Continue);
    driver.connect(&driver.healthy())?;

    let mut next = Vec::from_iter(driver.healthy().into_iter().map(|pair| (pair, first)));
    let (mut rounds, mut is_first) = (vec![None; pairs.len()], true);
    let mut waits = vec![Duration::ZERO; pairs.len()];
    while !next.is_empty() {
        let mut results = driver.measure(&std::mem::take(&mut next))?;
        if is_first {
            let round_trip = long_links::fill(&mut driver, &results)?;
            if let Effort::Time(time) = Effort::Time(batch.time).covering(round_trip, 1) {
                batch.time = time;
            }
            results.retain(|(pair, ..)| driver.faults[*pair].is_none());
        }
        let steps = results.iter().map(|(_, counts, step)| (counts.samples, step.round.elapsed));
        let samples = next_samples(batch, &Vec::from_iter(steps), std::mem::take(&mut is_first));
        for ((pair, _, measured), samples) in results.into_iter().zip(samples) {
            let longest = measured.round.samples.max_picos().unwrap_or(0) / 1000;
            waits[pair] = waits[pair].max(Duration::from_nanos(longest));
            rounds[pair] = Some((measured.round, measured.in_flight));
            // An outage during the warm-up would not be seen.
            let counts = samples.map(|samples| match batch.stage {
                Stage::Soak => Counts { warm_up: 1, ..Counts::new(0, samples) },
                _ => Counts::new(0, samples),
            });
            next.extend(counts.map(|counts| (pair, counts)));
        }
    }
    driver.disconnect(&driver.healthy())?;

    let result = |(pair, fault): (usize, Option<Fault>)| {
        fault.map_or(Ok(()), Err)?;
        let mut series = driver.benchmarks[pair].series(driver.job, label, &planned.sizes[0]);
        series.conditions.extend(queue_pairs.map(|count| Condition::QueuePairs(count as u64)));
        let (round, in_flight) = rounds[pair].take().expect("a pair without a fault has run");
        Ok((Series { in_flight, ..series }, round, waits[pair]))
    };
    Ok(driver.faults.into_iter().enumerate().map(result).collect())
}

fn plan(batch: Batch, fast: bool) -> Result<Plan, Failure> {
    let stream = if fast { LARGE } else { SMALL };
    let (name, (bytes, window)) = match batch.metric {
        Metric::Latency | Metric::Tail => ("latency", (8, 1)),
        Metric::OneWay => ("bw", stream),
        Metric::TwoWay | Metric::Integrity | Metric::Bisection => ("bibw", stream),
    };
    let test = Test::find(name).map_err(Failure::incomplete)?;
    let verify = if batch.metric == Metric::Integrity { Verify::All } else { Verify::Ends };
    let handling = Handling { verify, touch: false, cold_bytes: 0, addresses: Addresses::Same };
    let planned = Planned {
        test,
        op: if batch.tuning == Tuning::Writes { Op::Write } else { Op::Send },
        depth: if handling.touches_data() { 1 } else { test.depth() },
        default_window: test.pattern.is_stream(),
        fills_link: test.pattern.is_stream() && !handling.touches_data(),
        stepped_addresses: false,
        sizes: vec![Message { bytes, window, effort: Effort::Time(batch.time) }],
    };
    Ok(Plan {
        tests: vec![planned],
        rounds: 1,
        handling,
        rate: None,
        sizes_named: true,
        effort_named: true,
        queues_named: true,
    })
}

/// From each pair's (samples, time) in a step, its next count, or `None` if that step was its
/// measurement.
///
/// Each pair has its own count, so that a slow one delays no other. A step counts if it is not the
/// first and lasts at least half the time asked for. The bisection's rates are added up, so they
/// must all come from one step.
fn next_samples(batch: Batch, steps: &[(u64, Duration)], is_first: bool) -> Vec<Option<u64>> {
    let shortfall = |time: Duration| batch.time.div_duration_f64(time.max(Duration::from_nanos(1)));
    let counts = |time| !is_first && shortfall(time) <= 2.0;
    let all_go_on = batch.metric == Metric::Bisection && !steps.iter().all(|step| counts(step.1));
    let next = |&(samples, time): &(u64, Duration)| {
        // Counts never fall, so the steps come to an end.
        let wanted = (samples as f64 * shortfall(time)).ceil() as u64;
        (all_go_on || !counts(time)).then(|| wanted.clamp(samples, samples.saturating_mul(GROWTH)))
    };
    steps.iter().map(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pair's next count, or `None` if it has ended, after a step of 100 samples.
    fn next(metric: Metric, milliseconds: [u64; 2]) -> Vec<Option<u64>> {
        let (stage, time) = (Stage::FirstPass, Duration::from_secs(1));
        let batch = Batch {
            metric,
            stage,
            tuning: Tuning::Default,
            path: None,
            all_rails: false,
            gpus: [false; 2],
            time,
        };
        next_samples(batch, &milliseconds.map(|time| (100, Duration::from_millis(time))), false)
    }

    #[test]
    fn no_pair_of_the_bisection_is_measured_after_another_has_stopped() {
        assert_eq!(next(Metric::TwoWay, [500, 250]), [None, Some(400)]);
        assert_eq!(next(Metric::Bisection, [500, 250]), [Some(200), Some(400)]);
        assert_eq!(next(Metric::Bisection, [500, 2000]), [None, None]);
    }
}
