//! Starts each iteration at an instant that all ranks agree on, and finds how well each kept to it.

use super::extremes::BATCH;
use super::runner::Context;
use crate::measure::timer::Timer;
use fabbench_fabric::collective::{CommonClock, LocalClock};
use fabbench_fabric::{Messaging, Result};

impl LocalClock for Timer {
    #[inline]
    fn now(&self) -> u64 {
        self.now()
    }

    fn nanos_per_tick(&self) -> f64 {
        self.nanos(1 << 40) as f64 / (1u64 << 40) as f64
    }
}

/// This rank's starts in one batch.
pub struct Starts {
    clock: CommonClock,
    /// The instant of the iteration under way, if it has one.
    agreed: Option<f64>,
    /// Each sample's agreed instant and first tick, until the next synchronisation can relate them.
    unsettled: Vec<(f64, u64)>,
    /// The nanoseconds from each sample's agreed instant to this rank's start.
    pub delays: Vec<i64>,
    /// The most nanoseconds by which this rank's clock was found wrong after a sample.
    pub clock_error: Option<f64>,
}

impl Starts {
    pub fn new(clock: CommonClock) -> Self {
        let (unsettled, delays) = (Vec::with_capacity(BATCH), Vec::with_capacity(BATCH));
        Self { clock, agreed: None, unsettled, delays, clock_error: None }
    }

    /// Notes the tick at which a sample began.
    #[inline]
    pub fn note(&mut self, tick: u64) {
        self.unsettled.extend(self.agreed.take().map(|instant| (instant, tick)));
    }
}

impl<T: Messaging> Context<T> {
    /// Returns at the same instant on all ranks, or later on one that learns of it too late.
    pub fn await_common_start(&mut self) -> Result<()> {
        let mut agreement = self.starts.clock.agree(&mut self.transport, &self.timer)?;
        if self.starts.clock.is_stale_at(agreement.instant) {
            self.synchronise_clocks()?;
            agreement = self.starts.clock.agree(&mut self.transport, &self.timer)?;
        }
        let Self { transport, timer, starts, .. } = self;
        starts.agreed = Some(agreement.instant);
        // The transport finishes its housekeeping first, but a poll near the instant would overrun it.
        let quiet = if timer.is_oversubscribed() { 0.0 } else { agreement.margin / 3.0 };
        let [last_poll, start] = [agreement.instant - quiet, agreement.instant]
            .map(|nanos| starts.clock.prediction().ticks(nanos));
        timer.wait(|| Ok(timer.now() >= last_poll || transport.progress().map(|()| false)?))?;
        timer.idle_until(start);
        Ok(())
    }

    /// Synchronises the clocks, which settles when the samples since the last time began.
    pub fn synchronise_clocks(&mut self) -> Result<()> {
        let Starts { clock, unsettled, delays, clock_error, .. } = &mut self.starts;
        let found = clock.synchronise(&mut self.transport, &self.timer)?;
        if !unsettled.is_empty() {
            *clock_error = Some(found.error.max(clock_error.unwrap_or(0.0)));
        }
        let delay = |(instant, tick): (f64, u64)| (found.conversion.nanos(tick) - instant).round();
        delays.extend(unsettled.drain(..).map(|start| delay(start) as i64));
        Ok(())
    }
}
