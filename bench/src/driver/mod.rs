//! The one driver of every benchmark: connect, calibrate, sweep the sizes, disconnect.
//!
//! It runs independent groups of ranks side by side, each with a [`Benchmark`] of its own. The
//! launcher fixes every count before a step starts, so timed loops need no signal to stop.

mod calibration;
mod groups;
pub mod over_time;
mod sweep;

pub use groups::Driver;
pub use sweep::run;

use crate::catalog::Effort;
use crate::control::{Phase, Requests};
use crate::exit::Failure;
use crate::job::Job;
use crate::measure::meter::Costs;
use crate::output::Output;
use crate::protocol::{Call, Connected};
use fabbench_results::{Condition, Round, Series};
use std::time::Duration;

/// How much slower than last seen a link may get before it is taken for dead.
pub const SLACK: u32 = 4;
/// The slowest that a host may map, register and fill its buffers, in bytes a second.
pub const FILL_RATE: f64 = 20e6;

/// One test on one group of ranks, as the launcher sees it.
pub trait Benchmark {
    type Setup: Call<Reply = Connected>;
    type Step: Call<Reply = (Self::Timing, Costs)>;
    type Timing;

    fn name(&self) -> &str;

    fn ranks(&self) -> Vec<usize>;

    /// Checks that the test fits these hosts, before it connects.
    fn prepare(&mut self, job: &mut Job, output: &mut Output) -> Result<(), Failure>;

    fn setups(&self, job: &Job) -> Result<Requests<Self::Setup>, Failure>;

    /// The rows to measure, once the links' limits are known.
    fn cases(&mut self, job: &Job, output: &mut Output) -> Result<Vec<Case>, Failure>;

    /// Whether each round is measured twice: first on idle links, and then under load.
    fn has_load(&self) -> bool {
        false
    }

    /// Whether its ranks give up their CPUs between samples.
    fn sleeps(&self) -> bool {
        false
    }

    /// Whether it is fitted to the link's round trip, which a [`StepKind::RoundTrip`] then measures.
    fn needs_round_trip(&self) -> bool {
        false
    }

    fn note_round_trip(&mut self, _round_trip: Duration, _cases: &mut [Case]) {}

    /// Settles what depends on the link. It is called with the latest calibration step of a case,
    /// again and again until it returns `None`.
    fn adjust(&mut self, _: &Job, _case: usize, _latest: &Round) -> Option<Adjustment> {
        None
    }

    /// Each thing that calibration found to keep the figures below the link's own.
    fn limitations(&self, _: &Job) -> Vec<String> {
        Vec::new()
    }

    /// `seed` is new in each step.
    fn steps(&self, job: &Job, counts: Counts, seed: u64) -> (Phase, Requests<Self::Step>);

    /// Turns the ranks' replies, in the order of their steps, into figures.
    fn figures(&self, job: &Job, counts: Counts, timings: Vec<Self::Timing>) -> Measured;
}

/// One row to measure.
pub struct Case {
    pub series: Series,
    pub effort: Effort,
    /// The bytes that must cross a link before a rank can see one sample end.
    pub bytes_per_sample: u64,
}

/// The iteration counts of one step, which is one run of a timed loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// An index into the benchmark's cases.
    pub case: usize,
    /// At least 1.
    pub warm_up: u64,
    pub samples: u64,
    /// Above 1 only in calibration, where a sample should then move this many times fewer bytes.
    pub shrink: u64,
    /// How long one sample may take, if that is more than `--timeout`.
    pub time_limit: Duration,
    pub kind: StepKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    Plain,
    /// See [`Benchmark::has_load`].
    Loaded,
    /// One short message at a time.
    RoundTrip,
}

pub enum Adjustment {
    /// The benchmark's setups have changed.
    Reconnect,
    /// Its steps have changed, and this one shows their new pace.
    Probe(Counts),
}

impl Counts {
    /// With a tenth as many iterations to warm up.
    pub fn new(case: usize, samples: u64) -> Self {
        let (warm_up, time_limit) = (samples.div_ceil(10), Duration::ZERO);
        Self { case, warm_up, samples, shrink: 1, time_limit, kind: StepKind::Plain }
    }
}

/// The figures of one step.
pub struct Measured {
    pub round: Round,
    /// How long the samples took, with anything untimed between them.
    pub wall_time: Duration,
    /// What the ranks chose that defines the series.
    pub condition: Option<Condition>,
    /// The messages that were kept in flight, in a stream.
    pub in_flight: Option<u64>,
}
