//! The timed loops. None allocates, locks, formats or makes a dynamic call.
//!
//! Each runs over a range of windows: once for the warm-up and, with no pause, once timed.
//! On RC, receives are always posted before the partner can have a reason to send.

use super::carrier::Carrier;
use super::flow::Flow;
use crate::measure::timer::Stopwatch;
use fabbench_fabric::{Messaging, Result};
use std::ops::Range;

impl<T: Messaging, C: Carrier<T>, const HANDS_ON: bool> Flow<'_, T, C, HANDS_ON> {
    /// Only the clock is read between a reply and the next message. All else happens while that travels.
    pub fn ping(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let mut unrecorded = None;
        for index in windows {
            self.launch(transport, watch)?;
            if let Some(ticks) = unrecorded {
                watch.record(ticks);
            }
            self.await_reply(transport, index, watch)?;
            unrecorded = Some(watch.split());
        }
        unrecorded.inspect(|&ticks| watch.record(ticks));
        Ok(())
    }

    /// Times each exchange from when it was due, so that one stall shows in all that it delays.
    pub fn ping_on_time(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        interval: u64,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let mut due = watch.now();
        for index in windows {
            watch.idle_until(due);
            self.launch(transport, watch)?;
            self.await_reply(transport, index, watch)?;
            watch.count_from(due);
            watch.lap();
            due += interval;
        }
        watch.idle_until(due);
        Ok(())
    }

    #[inline]
    fn await_reply(&mut self, transport: &mut T, index: u64, watch: &Stopwatch) -> Result<()> {
        if !C::SEEN {
            return self.complete(transport, index, watch);
        }
        self.arm(transport, index + 1 + self.ahead())?;
        self.take(transport, watch)
    }

    pub fn pong(&mut self, transport: &mut T, watch: &Stopwatch) -> Result<()> {
        for index in 0..self.total {
            self.take(transport, watch)?;
            self.launch(transport, watch)?;
            self.arm(transport, index + 2 + self.ahead())?;
            watch.beat();
        }
        Ok(())
    }

    /// A window ends when the target has acknowledged it or, if one-sided, when it is complete.
    pub fn stream(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let launch = |flow: &mut Self, transport: &mut T, _, watch: &Stopwatch| {
            if C::SEEN {
                flow.lane.notices.expect(transport, 1)?;
            }
            flow.launch(transport, watch)
        };
        let finish = |flow: &mut Self, transport: &mut T, index, watch: &Stopwatch| {
            if C::SEEN {
                flow.lane.notices.take(transport, watch)
            } else {
                flow.complete(transport, index, watch)
            }
        };
        self.pipeline(transport, windows, watch, launch, finish)
    }

    /// Acknowledges the next window of a stream, if it has arrived.
    #[inline]
    pub fn absorb(&mut self, transport: &mut T) -> Result<bool> {
        let arrived = self.taken < self.total && self.poll(transport)?;
        if arrived {
            self.arm(transport, self.taken + self.contents.step.depth)?;
            self.lane.notices.give(transport)?;
        }
        Ok(arrived)
    }

    /// Streams both ways. The follower starts after the leader's clock does and reports its end
    /// before that stops, so the leader's time covers every byte.
    pub fn cross(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        leads: bool,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let notices = &mut self.lane.notices;
        if leads { notices.give(transport) } else { notices.take(transport, watch) }?;
        let launch = |flow: &mut Self, transport: &mut T, index, watch: &Stopwatch| {
            flow.arm(transport, index + flow.contents.step.depth + 1)?;
            flow.launch(transport, watch)
        };
        let finish = |flow: &mut Self, transport: &mut T, index, watch: &Stopwatch| {
            if C::SEEN {
                flow.take(transport, watch)?;
            }
            flow.complete(transport, index, watch)
        };
        self.pipeline(transport, windows, watch, launch, finish)?;
        let notices = &mut self.lane.notices;
        if leads { notices.take(transport, watch) } else { notices.give(transport) }
    }

    /// Keeps `depth` windows in flight. A sample runs from one window's end to the next one's.
    #[inline]
    fn pipeline(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        watch: &mut Stopwatch,
        launch: impl Fn(&mut Self, &mut T, u64, &Stopwatch) -> Result<()>,
        finish: impl Fn(&mut Self, &mut T, u64, &Stopwatch) -> Result<()>,
    ) -> Result<()> {
        let depth = self.contents.step.depth;
        for index in windows.clone().take(depth as usize) {
            launch(self, transport, index, watch)?;
        }
        for index in windows.clone() {
            finish(self, transport, index, watch)?;
            let ticks = watch.split();
            if index + depth < windows.end {
                launch(self, transport, index + depth, watch)?;
            }
            watch.record(ticks);
        }
        Ok(())
    }
}
