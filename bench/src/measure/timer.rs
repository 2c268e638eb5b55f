//! The clock, the histogram and the waiting inside timed loops.

use super::progress::Progress;
use fabbench_fabric::Result;
use fabbench_results::{Recorder, Samples};
use quanta::Clock;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

/// Fractional bits of `picos_per_tick`.
const SCALE_SHIFT: u32 = 24;
/// Polls between looks at the clock in a wait.
const SPINS: u32 = 512;
/// A wait this long may be for a process that needs this CPU, and is too long to notice a yield.
const YIELD_AFTER: Duration = Duration::from_millis(1);

/// Ranks sleep through most of a pause this long, so that a slow probe needs little CPU.
pub const LONG_PAUSE: Duration = Duration::from_millis(10);
/// They wake this long before its end, so that waking is no part of a sample.
pub const WAKING: Duration = Duration::from_millis(2);

/// What reading the clock costs, and the smallest step that it shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClockFacts {
    /// `counter` for the CPU's own counter, or `monotonic` for the kernel's clock.
    pub source: String,
    pub cost_ns: f64,
    pub resolution_ns: f64,
}

/// Times consecutive samples, so that they add up to the elapsed time.
pub struct Timer {
    clock: Clock,
    picos_per_tick: u64,
    /// One more than `SCALE_SHIFT` halves each sample.
    shift: u32,
    started: u64,
    last: u64,
    recorder: Recorder,
    /// Takes over after the warm-up, which so runs the very code that is timed.
    fresh: Recorder,
    progress: Arc<Progress>,
    oversubscribed: bool,
}

impl Timer {
    /// An `oversubscribed` rank gives up its CPU at every poll that finds nothing.
    pub fn new(clock: Clock, progress: Arc<Progress>, oversubscribed: bool) -> Self {
        let picos_per_tick = clock.delta_as_nanos(0, 1000 << SCALE_SHIFT);
        let (recorder, fresh) = Default::default();
        Self {
            clock,
            picos_per_tick,
            shift: SCALE_SHIFT,
            started: 0,
            last: 0,
            recorder,
            fresh,
            progress,
            oversubscribed,
        }
    }

    /// Forgets all samples. With `halve`, each new one is half the time that it took.
    pub fn reset(&mut self, halve: bool) {
        self.shift = SCALE_SHIFT + u32::from(halve);
        self.recorder.reset();
        self.fresh.reset();
    }

    /// Starts the warm-up on the first call after a reset, and the timed part on the second.
    #[inline]
    pub fn start(&mut self) {
        std::mem::swap(&mut self.recorder, &mut self.fresh);
        self.started = self.now();
        self.last = self.started;
    }

    /// The time in ticks.
    #[inline]
    pub fn now(&self) -> u64 {
        self.clock.raw()
    }

    /// Ends one sample and begins the next. Returns the ticks to [`record`](Self::record), which
    /// is best done once the next message is on its way.
    #[inline]
    pub fn split(&mut self) -> u64 {
        let now = self.now();
        now.saturating_sub(std::mem::replace(&mut self.last, now))
    }

    #[inline]
    pub fn record(&mut self, ticks: u64) {
        self.recorder.record_picos(
            ((u128::from(ticks) * u128::from(self.picos_per_tick)) >> self.shift) as u64,
        );
        self.progress.set(self.last);
    }

    #[inline]
    pub fn lap(&mut self) {
        let ticks = self.split();
        self.record(ticks);
    }

    /// Makes the current sample count from `tick`.
    #[inline]
    pub fn count_from(&mut self, tick: u64) {
        self.last = tick;
    }

    /// Shows progress that is not a sample.
    #[inline]
    pub fn show_progress(&self) {
        self.progress.advance();
    }

    /// From the start to the end of the last sample.
    pub fn elapsed(&self) -> Duration {
        self.clock.delta(self.started, self.last)
    }

    pub fn since_start(&self) -> Duration {
        self.clock.delta(self.started, self.now())
    }

    pub fn ticks(&self, time: Duration) -> u64 {
        (((time.as_nanos() * 1000) << SCALE_SHIFT) / u128::from(self.picos_per_tick)) as u64
    }

    /// Rounded to the nearest.
    pub fn nanos(&self, ticks: u64) -> u64 {
        ((((u128::from(ticks) * u128::from(self.picos_per_tick)) >> SCALE_SHIFT) + 500) / 1000)
            as u64
    }

    pub fn is_oversubscribed(&self) -> bool {
        self.oversubscribed
    }

    pub fn samples(&self) -> Samples {
        self.recorder.samples()
    }

    /// Spins until `ready`. The launcher ends a wait that goes on too long: see [`Progress`].
    #[inline]
    pub fn wait(&self, mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let (mut spins, mut since) = (if self.oversubscribed { 1 } else { SPINS }, None);
        while !ready()? {
            spins -= 1;
            if spins == 0 {
                spins = self.yield_if_useful(&mut since)?;
            }
        }
        Ok(())
    }

    /// Sleeps until shortly before `tick`.
    #[cold]
    pub fn sleep_towards(&self, tick: u64) {
        std::thread::sleep(self.clock.delta(self.now(), tick).saturating_sub(WAKING));
    }

    /// Spins until `tick`, which counts as progress.
    #[inline]
    pub fn idle_until(&self, tick: u64) {
        let _ = self.wait(|| {
            self.show_progress();
            Ok(self.now() >= tick)
        });
    }

    /// Yields if that could help, and returns the polls until the next call.
    #[cold]
    fn yield_if_useful(&self, since: &mut Option<u64>) -> Result<u32> {
        self.progress.check_cancelled()?;
        if self.oversubscribed {
            std::thread::yield_now();
            return Ok(1);
        }
        let now = self.now();
        if self.clock.delta(*since.get_or_insert(now), now) > YIELD_AFTER {
            std::thread::yield_now();
        }
        Ok(SPINS)
    }

    pub fn clock_facts(&self) -> ClockFacts {
        let readings: [u64; 257] = std::array::from_fn(|_| self.now());
        let mut steps: Vec<u64> =
            readings.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
        steps.sort_unstable();
        let nanos = |ticks: f64| {
            (ticks * self.picos_per_tick as f64 / f64::from(1 << SCALE_SHIFT) / 100.0).round()
                / 10.0
        };
        // The slowest eighth holds interrupts.
        let usual = &steps[..steps.len() * 7 / 8];
        let gaps =
            usual.iter().scan(0, |before, &step| Some(step - std::mem::replace(before, step)));
        let is_counter = self.picos_per_tick != 1000 << SCALE_SHIFT;
        ClockFacts {
            source: if is_counter { "counter" } else { "monotonic" }.to_owned(),
            cost_ns: nanos(usual.iter().sum::<u64>() as f64 / usual.len() as f64),
            resolution_ns: nanos(gaps.filter(|&gap| gap > 0).min().unwrap_or(0) as f64),
        }
    }
}
