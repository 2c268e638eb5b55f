//! Measures one test's sizes in rounds, and decides how many samples each round takes.
//!
//! The launcher fixes every count before a round starts, so timed loops need no signal to stop.

use crate::cli::Amount;
use crate::exit::Failure;
use crate::output::{Output, first_of};
use fabbench_results::{Round, Series, text};
use serde::Serialize;
use std::time::Duration;

const DEFAULT_TIME: Duration = Duration::from_millis(100);
const LONGEST_DEFAULT_TIME: Duration = Duration::from_secs(5);
const ROUND_TRIPS_IN_A_ROUND: f64 = 100.0;
/// Enough to fault in a transport's rings and settle its queues.
const LEAST_WARM_UP: Duration = Duration::from_micros(500);
/// What may be put in flight on a link whose speed is unknown.
const FIRST_BYTES: u64 = 32 << 10;
/// The most by which a probe may outweigh, or outnumber, the one before.
const GROWTH: u64 = 16;
/// How much slower than last seen a link may get before it is taken for dead.
pub const SLACK: u32 = 4;
/// The slowest that a host may map, register and fill its buffers, in bytes a second.
pub const FILL_RATE: f64 = 20e6;

/// How much of one size to measure, over all rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    Time(Duration),
    /// Without `warm_up`, a tenth of each round.
    Samples {
        count: u64,
        warm_up: Option<u64>,
    },
}

impl Effort {
    /// What the user asked for, or else the test's own counts, or else the default time.
    pub fn choose(amount: &Amount, own: Option<Self>) -> Self {
        let asked = amount
            .iters
            .map(|count| Self::Samples { count, warm_up: None })
            .or(amount.duration.map(Self::Time));
        asked.or(own).unwrap_or(Self::Time(DEFAULT_TIME))
    }

    /// Lengthens a default time on a long link. Each round includes the round trip in which its
    /// last window is acknowledged, which must be a small part of it.
    pub fn covering(self, round_trip: Duration, rounds: u64) -> Self {
        let enough = round_trip.mul_f64(ROUND_TRIPS_IN_A_ROUND * rounds as f64);
        match self {
            Self::Time(time) => Self::Time(time.max(enough.min(LONGEST_DEFAULT_TIME))),
            samples => samples,
        }
    }

    /// OSU's counts, which drop above 8 KiB: (timed, warm-up) for small and for large messages.
    pub fn osu(size: usize, small: (u64, u64), large: (u64, u64)) -> Self {
        let (count, warm_up) = if size <= 8 << 10 { small } else { large };
        Self::Samples { count, warm_up: Some(warm_up) }
    }

    /// IMB's counts: `most`, or fewer if they would move more than `volume` bytes.
    pub fn imb(size: usize, most: u64, volume: u64) -> Self {
        Self::Samples { count: (volume / size.max(1) as u64).clamp(1, most), warm_up: None }
    }
}

/// One row to measure.
pub struct Case {
    pub series: Series,
    pub effort: Effort,
    /// The bytes that must cross a link before a rank can see one sample end.
    pub bytes_per_sample: u64,
}

/// One run of a timed loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dose {
    /// At least 1.
    pub warm_up: u64,
    pub samples: u64,
    /// Above 1 only in probes, which should then move this many times fewer bytes in a sample.
    pub shrink: u64,
    /// How long one sample may take, if that is more than `--timeout`.
    pub patience: Duration,
}

/// What a sweep drives.
pub trait Benchmark {
    /// Runs the case with this index once. It may add what it learns to `series`.
    fn measure(&mut self, case: usize, series: &mut Series, dose: Dose) -> Result<Round, Failure>;

    /// Settles what depends on the link, after the last probe of a case. Returns the time of a
    /// sample, if that has changed.
    fn calibrate(
        &mut self,
        _case: usize,
        _series: &mut Series,
        _probe: &Round,
        _output: &mut Output,
    ) -> Result<Option<Duration>, Failure> {
        Ok(None)
    }

    /// How long the samples of the round just measured took, with anything untimed between them.
    fn wall_time(&self, round: &Round) -> Duration {
        round.elapsed
    }
}

/// Measures every case once in each round, so that drift shows as spread and not as a size effect.
///
/// After a failure, the rounds that were finished still become rows, except those of the case that
/// failed: its link may have been wrong all along.
pub fn sweep(
    benchmark: &mut impl Benchmark,
    cases: Vec<Case>,
    rounds: u64,
    output: &mut Output,
) -> Result<(), Failure> {
    let mut tracks: Vec<_> = cases.into_iter().map(|case| Track::new(case, rounds)).collect();
    let mut last_seen = None;
    output.expect_steps(
        &tracks.first().map_or_else(String::new, |track| track.case.series.test.clone()),
        rounds * tracks.len() as u64,
    );
    for left in (1..=rounds).rev() {
        for index in 0..tracks.len() {
            let measured = tracks[index].advance(index, benchmark, left, &mut last_seen, output);
            if let Err(failure) = measured {
                if !failure.is_interruption() {
                    tracks[index].rounds.clear();
                }
                let delivered = tracks.iter_mut().try_for_each(|track| track.deliver(output));
                return first_of(Err(failure), delivered);
            }
            output.step()?;
            if left == 1 {
                tracks[index].deliver(output)?;
            }
        }
    }
    Ok(())
}

/// How long a sample took, and how many bytes it moved.
#[derive(Clone, Copy)]
struct Pace {
    sample: Duration,
    bytes: u64,
}

impl Pace {
    fn of(time: Duration, samples: u64, bytes: u64) -> Self {
        Self { sample: time.div_f64(samples as f64).max(Duration::from_nanos(1)), bytes }
    }

    /// The longest that a sample of `bytes` should take.
    fn scaled(self, bytes: u64) -> Duration {
        self.sample.mul_f64(
            bytes.max(self.bytes).max(FIRST_BYTES) as f64 / self.bytes.max(FIRST_BYTES) as f64,
        )
    }

    fn samples_in(self, time: Duration) -> u64 {
        time.div_duration_f64(self.sample).round() as u64
    }
}

/// One case on its way through the rounds.
struct Track {
    case: Case,
    planned_rounds: u64,
    rounds: Vec<Round>,
    taken: u64,
    spent: Duration,
    pace: Option<Pace>,
}

impl Track {
    fn new(case: Case, planned_rounds: u64) -> Self {
        Self {
            case,
            planned_rounds,
            rounds: Vec::new(),
            taken: 0,
            spent: Duration::ZERO,
            pace: None,
        }
    }

    fn advance(
        &mut self,
        index: usize,
        benchmark: &mut impl Benchmark,
        left: u64,
        last_seen: &mut Option<Pace>,
        output: &mut Output,
    ) -> Result<(), Failure> {
        let pace = match self.pace {
            Some(pace) => pace,
            None => {
                self.announce("warming up", output);
                self.probe(index, benchmark, last_seen, output)?
            }
        };
        let (samples, warm_up) = match self.case.effort {
            Effort::Samples { count, warm_up } => ((count - self.taken).div_ceil(left), warm_up),
            Effort::Time(time) => {
                // A round that overran must not starve the others.
                let share = (time.saturating_sub(self.spent) / left as u32)
                    .max(time / self.planned_rounds as u32 / 2);
                (pace.samples_in(share).max(2), None)
            }
        };
        if samples > 0 {
            let warm_up =
                warm_up.unwrap_or((samples / 10).max(pace.samples_in(LEAST_WARM_UP))).max(1);
            let dose = Dose { warm_up, samples, shrink: 1, patience: pace.sample * SLACK };
            self.announce("timing", output);
            let round = benchmark.measure(index, &mut self.case.series, dose)?;
            let time = benchmark.wall_time(&round);
            self.spent += time;
            self.pace = Some(Pace::of(time, samples, self.case.bytes_per_sample));
            self.taken += samples;
            self.rounds.push(round);
        }
        Ok(())
    }

    /// Finds the time of a sample with runs that are not kept.
    ///
    /// The bytes in flight grow by steps, so that a slow link has shown its rate before it needs
    /// more time than `--timeout` gives.
    fn probe(
        &mut self,
        index: usize,
        benchmark: &mut impl Benchmark,
        last_seen: &mut Option<Pace>,
        output: &mut Output,
    ) -> Result<Pace, Failure> {
        let bytes = self.case.bytes_per_sample;
        let long_enough = match self.case.effort {
            Effort::Time(time) => (time / self.planned_rounds as u32 / 8).min(DEFAULT_TIME),
            Effort::Samples { .. } => Duration::ZERO,
        };
        let mut most = GROWTH;
        loop {
            let bearable = last_seen
                .map_or(FIRST_BYTES, |pace| pace.bytes.saturating_mul(GROWTH).max(FIRST_BYTES));
            let shrink = bytes.div_ceil(bearable).next_power_of_two();
            let expected =
                last_seen.map(|pace| Pace { sample: pace.scaled(bytes / shrink), bytes });
            let samples = expected
                .filter(|_| shrink == 1)
                .map_or(1, |pace| pace.samples_in(2 * long_enough).clamp(1, most * GROWTH));
            let patience = expected.map_or(Duration::ZERO, |pace| pace.sample * SLACK);
            let dose = Dose { warm_up: samples.div_ceil(10), samples, shrink, patience };
            let round = benchmark.measure(index, &mut self.case.series, dose)?;
            let time = benchmark.wall_time(&round);
            let pace = *last_seen.insert(Pace::of(time, samples, bytes / shrink));
            if shrink == 1 && (time >= long_enough || most > u64::from(u32::MAX)) {
                let sample = benchmark.calibrate(index, &mut self.case.series, &round, output)?;
                let pace = sample.map_or(pace, |sample| Pace::of(sample, 1, bytes));
                return Ok(*self.pace.insert(pace));
            }
            most = most.max(samples * GROWTH);
        }
    }

    fn deliver(&mut self, output: &mut Output) -> Result<(), Failure> {
        let rounds = std::mem::take(&mut self.rounds);
        if rounds.is_empty() {
            return Ok(());
        }
        self.announce("collecting", output);
        output.row(&self.case.series, &rounds)
    }

    fn announce(&self, doing: &str, output: &Output) {
        let Series { test, size_bytes, .. } = &self.case.series;
        output.announce(format_args!("{doing} {test} at size {}", text::size(*size_bytes)));
    }
}
