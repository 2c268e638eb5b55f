//! Each pattern's timed loops. None allocates, locks, formats or makes a dynamic call.
//!
//! Each runs over a range of windows: once for the warm-up and, with no pause, once timed.
//! On RC, receives are always posted before the partner can have a reason to send.

use super::flow::Flow;
use super::signals::LeaderTree;
use super::transfer::TransferMethod;
use crate::catalog::Pattern;
use crate::measure::timer::{LONG_PAUSE, Timer, WAKING};
use crate::protocol::pair::{Role, Step};
use fabbench_fabric::{Messaging, Result};
use std::ops::Range;
use std::time::Duration;

/// One rank's role in one step: which loops it runs, and in what order.
pub struct StepRunner<'a, T, M, const TOUCHES_DATA: bool> {
    pub transport: &'a mut T,
    pub flows: Vec<Flow<'a, T, M, TOUCHES_DATA>>,
    pub leaders: &'a mut LeaderTree,
    pub timer: &'a mut Timer,
    pub role: &'a Role,
    pub step: Step,
    pub interval: Duration,
}

impl<T: Messaging, M: TransferMethod<T>, const TOUCHES_DATA: bool>
    StepRunner<'_, T, M, TOUCHES_DATA>
{
    /// Posts the receives that must be there before any partner starts.
    pub fn post_receives(&mut self) -> Result<()> {
        let Role { pattern, leads, .. } = *self.role;
        self.leaders.post_receives(self.transport, pattern.is_stream())?;
        self.flows.iter_mut().try_for_each(|flow| match pattern {
            Pattern::PingPong | Pattern::Paced | Pattern::OneAtATime => {
                flow.post_receives(self.transport, flow.ahead() + u64::from(!leads))
            }
            Pattern::Stream if leads => Ok(()),
            Pattern::Stream => flow.post_receives(self.transport, self.step.depth),
            Pattern::TwoWay | Pattern::PingPing => {
                flow.buffers.signals.post_receives(self.transport, 2)?;
                flow.post_receives(self.transport, self.step.depth)
            }
        })
    }

    /// Warms up and measures. Returns the time until this pair's data had arrived, and all pairs'.
    pub fn lead(&mut self) -> Result<(Duration, Duration)> {
        let Self { transport, flows, leaders, timer, role, step, interval } = self;
        let flow = &mut flows[0];
        for windows in [0..step.warm_up, step.warm_up..flow.total] {
            if windows.start == 0 {
                timer.start();
            } else {
                leaders.open(*transport, timer)?;
            }
            match role.pattern {
                Pattern::PingPong | Pattern::OneAtATime => flow.ping(transport, windows, timer),
                Pattern::Paced => {
                    flow.ping_paced(transport, windows, timer.ticks(*interval), timer)
                }
                Pattern::Stream => flow.stream(transport, windows, timer),
                Pattern::TwoWay | Pattern::PingPing => {
                    flow.stream_both_ways(transport, windows, true, timer)
                }
            }?;
        }
        let elapsed = if matches!(role.pattern, Pattern::TwoWay | Pattern::Paced) {
            timer.since_start()
        } else {
            timer.elapsed()
        };
        if !role.pattern.is_stream() || role.parent.is_none() && role.children.is_empty() {
            return Ok((elapsed, elapsed));
        }
        leaders.gather(*transport, timer)?;
        Ok((elapsed, timer.since_start()))
    }

    pub fn follow(&mut self) -> Result<()> {
        let flow = &mut self.flows[0];
        match self.role.pattern {
            Pattern::TwoWay | Pattern::PingPing => {
                [0..self.step.warm_up, self.step.warm_up..flow.total].into_iter().try_for_each(
                    |windows| flow.stream_both_ways(self.transport, windows, false, self.timer),
                )
            }
            _ if !M::NOTIFIES_TARGET => Ok(()),
            Pattern::Paced if flow.sleeps(self.timer.ticks(self.interval), self.timer) => {
                flow.pong_sleeping(self.transport, self.timer.ticks(self.interval), self.timer)
            }
            Pattern::PingPong | Pattern::Paced | Pattern::OneAtATime => {
                flow.pong(self.transport, self.timer)
            }
            Pattern::Stream => self.acknowledge_until(|| Ok(false)),
        }
    }

    /// Serves every incoming stream until all have ended, or `enough` says so while none has data.
    pub fn acknowledge_until(&mut self, mut enough: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut stop = false;
        while !stop && self.flows.iter().any(|flow| flow.taken < flow.total) {
            self.timer.wait(|| {
                let any = self.flows.iter_mut().try_fold(false, |any, flow| {
                    flow.acknowledge(self.transport).map(|one| any | one)
                })?;
                stop = !any && enough()?;
                Ok(any || stop)
            })?;
            self.timer.show_progress();
        }
        Ok(())
    }

    /// Waits until nothing that this rank has posted is in flight.
    pub fn flush(&mut self) -> Result<()> {
        for flow in &self.flows {
            flow.flush(self.transport, self.timer)?;
            flow.buffers.signals.flush(self.transport, self.timer)?;
        }
        self.leaders.flush(self.transport, self.timer)
    }
}

impl<T: Messaging, M: TransferMethod<T>, const TOUCHES_DATA: bool> Flow<'_, T, M, TOUCHES_DATA> {
    /// Only the clock is read between a reply and the next message. All else happens while that travels.
    pub fn ping(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        timer: &mut Timer,
    ) -> Result<()> {
        let mut unrecorded = None;
        for index in windows {
            self.post(transport, timer)?;
            if let Some(ticks) = unrecorded {
                timer.record(ticks);
            }
            self.await_reply(transport, index, timer)?;
            unrecorded = Some(timer.split());
        }
        unrecorded.inspect(|&ticks| timer.record(ticks));
        Ok(())
    }

    /// Times each exchange from when it was due, so that one stall shows in all that it delays.
    pub fn ping_paced(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        interval: u64,
        timer: &mut Timer,
    ) -> Result<()> {
        let (mut due, sleeps) = (timer.now(), self.sleeps(interval, timer));
        let pause = |timer: &Timer, due| {
            if sleeps {
                timer.sleep_towards(due);
            }
            timer.idle_until(due);
        };
        for index in windows {
            pause(timer, due);
            self.post(transport, timer)?;
            self.await_reply(transport, index, timer)?;
            timer.count_from(due);
            timer.lap();
            due += interval;
        }
        pause(timer, due);
        Ok(())
    }

    /// A large reply may need its sender's help for longer than that stays awake.
    fn sleeps(&self, interval: u64, timer: &Timer) -> bool {
        interval >= timer.ticks(LONG_PAUSE) && self.contents.step.size <= 1 << 10
    }

    /// Sleeps between replies. The earliest arrival so far shows the leader's timetable.
    fn pong_sleeping(&mut self, transport: &mut T, interval: u64, timer: &Timer) -> Result<()> {
        let mut due = u64::MAX;
        for index in 0..self.total {
            self.answer(transport, index, timer)?;
            let now = timer.now();
            due = due.min(now) + interval;
            let awake = due.min(now + timer.ticks(WAKING) / 2);
            timer.wait(|| transport.progress().map(|()| timer.now() >= awake))?;
            timer.sleep_towards(due);
        }
        Ok(())
    }

    #[inline]
    fn await_reply(&mut self, transport: &mut T, index: u64, timer: &Timer) -> Result<()> {
        if !M::NOTIFIES_TARGET {
            return self.complete(transport, index, timer);
        }
        self.post_receives(transport, index + 1 + self.ahead())?;
        self.take(transport, timer)
    }

    pub fn pong(&mut self, transport: &mut T, timer: &Timer) -> Result<()> {
        (0..self.total).try_for_each(|index| self.answer(transport, index, timer))
    }

    #[inline(always)]
    fn answer(&mut self, transport: &mut T, index: u64, timer: &Timer) -> Result<()> {
        self.take(transport, timer)?;
        self.post(transport, timer)?;
        self.post_receives(transport, index + 2 + self.ahead())?;
        timer.show_progress();
        Ok(())
    }

    /// A window ends when the target has acknowledged it or, if one-sided, when it is complete.
    pub fn stream(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        timer: &mut Timer,
    ) -> Result<()> {
        let post = |flow: &mut Self, transport: &mut T, _, timer: &Timer| {
            if M::NOTIFIES_TARGET {
                flow.buffers.signals.post_receives(transport, 1)?;
            }
            flow.post(transport, timer)
        };
        let finish = |flow: &mut Self, transport: &mut T, index, timer: &Timer| {
            if M::NOTIFIES_TARGET {
                flow.buffers.signals.take(transport, timer)
            } else {
                flow.complete(transport, index, timer)
            }
        };
        self.pipeline(transport, windows, timer, post, finish)
    }

    /// Acknowledges the next window of a stream, if it has arrived.
    #[inline]
    pub fn acknowledge(&mut self, transport: &mut T) -> Result<bool> {
        let arrived = self.taken < self.total && self.poll(transport)?;
        if arrived {
            self.post_receives(transport, self.taken + self.contents.step.depth)?;
            self.buffers.signals.send(transport)?;
        }
        Ok(arrived)
    }

    /// Streams both ways. The follower starts after the leader's clock does and reports its end
    /// before that stops, so the leader's time covers every byte.
    pub fn stream_both_ways(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        leads: bool,
        timer: &mut Timer,
    ) -> Result<()> {
        let signals = &mut self.buffers.signals;
        if leads { signals.send(transport) } else { signals.take(transport, timer) }?;
        let post = |flow: &mut Self, transport: &mut T, index, timer: &Timer| {
            flow.post_receives(transport, index + flow.contents.step.depth + 1)?;
            flow.post(transport, timer)
        };
        let finish = |flow: &mut Self, transport: &mut T, index, timer: &Timer| {
            if M::NOTIFIES_TARGET {
                flow.take(transport, timer)?;
            }
            flow.complete(transport, index, timer)
        };
        self.pipeline(transport, windows, timer, post, finish)?;
        let signals = &mut self.buffers.signals;
        if leads { signals.take(transport, timer) } else { signals.send(transport) }
    }

    /// Keeps `depth` windows in flight. A sample runs from one window's end to the next one's.
    #[inline]
    fn pipeline(
        &mut self,
        transport: &mut T,
        windows: Range<u64>,
        timer: &mut Timer,
        post: impl Fn(&mut Self, &mut T, u64, &Timer) -> Result<()>,
        finish: impl Fn(&mut Self, &mut T, u64, &Timer) -> Result<()>,
    ) -> Result<()> {
        let depth = self.contents.step.depth;
        for index in windows.clone().take(depth as usize) {
            post(self, transport, index, timer)?;
        }
        for index in windows.clone() {
            finish(self, transport, index, timer)?;
            let ticks = timer.split();
            if index + depth < windows.end {
                post(self, transport, index + depth, timer)?;
            }
            timer.record(ticks);
        }
        Ok(())
    }
}
