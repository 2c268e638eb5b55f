//! Keeps more in flight on links whose round trip is too long for the usual two windows.

use crate::benchmarks::pair::PairBenchmark;
use crate::driver::{Benchmark, Counts, Driver, Measured};
use crate::exit::Failure;
use std::collections::BTreeMap;
use std::time::Duration;

/// A link is long if the windows in flight last less than this many round trips.
const ROUND_TRIPS: u32 = 4;

/// Sizes each long link as `p2p` does, from its `first` step. Returns the longest round trip of those.
pub fn fill(
    driver: &mut Driver<PairBenchmark>,
    first: &[(usize, Counts, Measured)],
) -> Result<Duration, Failure> {
    // Ranks that wait for a CPU would make every link look long.
    if driver.job.is_oversubscribed() {
        return Ok(Duration::ZERO);
    }
    let round_trips = BTreeMap::from_iter(driver.round_trips()?);
    let (mut latest, mut longest) = (BTreeMap::new(), Duration::ZERO);
    for (pair, _, Measured { round, .. }) in first {
        let Some(&round_trip) = round_trips.get(pair) else { continue };
        if round.elapsed < round_trip * ROUND_TRIPS {
            driver.benchmarks[*pair].note_round_trip(round_trip, &mut []);
            latest.insert(*pair, round.clone());
            longest = longest.max(round_trip);
        }
    }
    while !latest.is_empty() {
        let mut adjustments = Vec::new();
        latest.retain(|&pair, round| {
            let adjustment = driver.benchmarks[pair].adjust(driver.job, 0, round);
            let adjustment = adjustment.filter(|_| driver.faults[pair].is_none());
            adjustment.map(|adjustment| adjustments.push((pair, adjustment))).is_some()
        });
        let probes = driver.adjust(adjustments)?.into_iter();
        latest.extend(probes.map(|(pair, _, step)| (pair, step.round)));
    }
    Ok(longest)
}
