//! Collectives: their schedules in a simulator, and their programs on real transports.

mod allocations;
mod credits;
mod schedules;
mod simulator;
mod thresholds;
mod transports;

use fabbench_fabric::collective::{Algorithm, Collective};
use proptest::test_runner::{Config, RngSeed};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(120);

fn every_algorithm() -> impl Iterator<Item = (Collective, Algorithm)> {
    let of = |collective| Algorithm::of(collective).map(move |algorithm| (collective, algorithm));
    Collective::ALL.into_iter().flat_map(of)
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
