//! Decides how many samples each step of one group takes.

use super::{Case, Counts, Measured, SLACK};
use crate::catalog::Effort;
use fabbench_results::Round;
use std::time::Duration;

/// Enough to fault in a transport's rings and settle its queues.
const LEAST_WARM_UP: Duration = Duration::from_micros(500);
/// A calibration step that lasts this long is enough, however long the rounds are.
const LONGEST_PROBE: Duration = Duration::from_millis(100);
/// What may be put in flight on a link whose speed is unknown.
const FIRST_BYTES: u64 = 32 << 10;
/// The most by which a calibration step's bytes, or its samples, may exceed the previous step's.
const GROWTH: u64 = 16;

/// How long a sample took, and how many bytes it moved.
#[derive(Clone, Copy)]
pub struct Pace {
    sample: Duration,
    bytes: u64,
}

impl Pace {
    fn of(time: Duration, samples: u64, bytes: u64) -> Self {
        Self { sample: time.div_f64(samples as f64).max(Duration::from_nanos(1)), bytes }
    }

    /// The longest that a sample of `bytes` should take.
    fn scaled(self, bytes: u64) -> Self {
        let known = self.bytes.max(FIRST_BYTES);
        Self { sample: self.sample.mul_f64(bytes.max(known) as f64 / known as f64), bytes }
    }

    fn samples_in(self, time: Duration) -> u64 {
        time.div_duration_f64(self.sample).round() as u64
    }
}

/// One case on its way through calibration and the rounds.
pub struct CaseState {
    pub case: Case,
    pub rounds: Vec<Round>,
    index: usize,
    planned_rounds: u64,
    samples_taken: u64,
    time_spent: Duration,
    /// Known once the case is calibrated.
    pace: Option<Pace>,
    most_probe_samples: u64,
    has_run: bool,
}

impl CaseState {
    pub fn new(index: usize, case: Case, planned_rounds: u64) -> Self {
        Self {
            case,
            rounds: Vec::new(),
            index,
            planned_rounds,
            samples_taken: 0,
            time_spent: Duration::ZERO,
            pace: None,
            most_probe_samples: GROWTH,
            has_run: false,
        }
    }

    /// The next calibration step, if the pace is not known yet. `last_seen` is from this group's last one.
    ///
    /// The bytes in flight grow by steps, so that a slow link has shown its rate before it needs
    /// more time than `--timeout` gives.
    pub fn next_probe(&self, last_seen: Option<Pace>) -> Option<Counts> {
        if self.pace.is_some() {
            return None;
        }
        let bytes = self.case.bytes_per_sample;
        let safe_bytes = last_seen.map_or(0, |pace| pace.bytes.saturating_mul(GROWTH));
        let shrink = bytes.div_ceil(safe_bytes.max(FIRST_BYTES)).next_power_of_two();
        let expected = last_seen.map(|pace| pace.scaled(bytes / shrink));
        let samples = expected.filter(|_| shrink == 1).map_or(1, |pace| {
            pace.samples_in(2 * self.probe_time()).clamp(1, self.most_probe_samples * GROWTH)
        });
        let time_limit = expected.map_or(Duration::ZERO, |pace| pace.sample * SLACK);
        Some(Counts { shrink, time_limit, ..Counts::new(self.index, samples) })
    }

    pub fn note_probe(&mut self, counts: Counts, time: Duration) -> Pace {
        let pace = Pace::of(time, counts.samples, self.case.bytes_per_sample / counts.shrink);
        // A first step is slow, and its pace would make the warm-up too short.
        let is_cold = self.warms_up_by_pace() && !self.has_run;
        let needed = if is_cold { LONGEST_PROBE } else { self.probe_time() };
        let enough = time >= needed || self.most_probe_samples > u64::from(u32::MAX);
        self.has_run |= counts.shrink == 1;
        if counts.shrink == 1 && (enough || self.pace.is_some()) {
            self.pace = Some(pace);
        }
        self.most_probe_samples = self.most_probe_samples.max(counts.samples * GROWTH);
        pace
    }

    /// Known once the case is calibrated.
    pub fn sample_time(&self) -> Option<Duration> {
        self.pace.map(|pace| pace.sample)
    }

    /// How long a calibration step must last to count.
    fn probe_time(&self) -> Duration {
        match self.case.effort {
            Effort::Time(time) => (time / self.planned_rounds as u32 / 8).min(LONGEST_PROBE),
            Effort::Samples { .. } if self.warms_up_by_pace() => LEAST_WARM_UP,
            Effort::Samples { .. } => Duration::ZERO,
        }
    }

    /// Whether the number of samples is given, and that of the warm-up is not.
    fn warms_up_by_pace(&self) -> bool {
        matches!(self.case.effort, Effort::Samples { warm_up: None, .. })
    }

    /// The next round of those `left`, unless all samples have been taken.
    pub fn next_round(&self, left: u64) -> Option<Counts> {
        let pace = self.pace?;
        let (samples, warm_up) = match self.case.effort {
            Effort::Samples { count, warm_up } => {
                ((count - self.samples_taken).div_ceil(left), warm_up)
            }
            Effort::Time(time) => {
                // A round that took too long must still leave time for the others.
                let share = (time.saturating_sub(self.time_spent) / left as u32)
                    .max(time / self.planned_rounds as u32 / 2);
                (pace.samples_in(share).max(2), None)
            }
        };
        let warm_up = warm_up.unwrap_or((samples / 10).max(pace.samples_in(LEAST_WARM_UP))).max(1);
        let time_limit = pace.sample * SLACK;
        (samples > 0).then_some(Counts { warm_up, time_limit, ..Counts::new(self.index, samples) })
    }

    pub fn note_round(&mut self, counts: Counts, measured: Measured) {
        self.time_spent += measured.wall_time;
        self.samples_taken += counts.samples;
        self.pace = Some(Pace::of(measured.wall_time, counts.samples, self.case.bytes_per_sample));
        self.case.series.conditions.extend(measured.condition);
        self.case.series.in_flight = measured.in_flight;
        self.rounds.push(measured.round);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_first_sample_does_not_shorten_the_warm_up() {
        for first_nanos in [20_000, 2_000_000] {
            let effort = Effort::Samples { count: 1000, warm_up: None };
            let case = Case { series: Default::default(), effort, bytes_per_sample: 8 };
            let (mut state, mut last_seen) = (CaseState::new(0, case, 1), None);
            while let Some(counts) = state.next_probe(last_seen) {
                let each = Duration::from_nanos(last_seen.map_or(first_nanos, |_| 250));
                last_seen = Some(state.note_probe(counts, each * counts.samples as u32));
            }
            assert_eq!(state.next_round(1).unwrap().warm_up, 2000, "{first_nanos}");
        }
    }
}
