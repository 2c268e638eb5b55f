//! One rank's part in one round: which loops it runs, and in what order.

use super::carrier::Carrier;
use super::flow::Flow;
use super::notices::Gate;
use crate::measure::timer::Stopwatch;
use crate::protocol::pair::{Part, Pattern, Step};
use fabbench_fabric::{Messaging, Result};
use std::time::Duration;

pub struct Round<'a, T, C, const HANDS_ON: bool> {
    pub transport: &'a mut T,
    pub flows: Vec<Flow<'a, T, C, HANDS_ON>>,
    pub gate: &'a mut Gate,
    pub watch: &'a mut Stopwatch,
    pub part: &'a Part,
    pub step: Step,
    pub interval: Duration,
}

impl<T: Messaging, C: Carrier<T>, const HANDS_ON: bool> Round<'_, T, C, HANDS_ON> {
    /// Posts the receives that must be there before any partner starts.
    pub fn arm(&mut self) -> Result<()> {
        let Part { pattern, leads, .. } = *self.part;
        self.gate.arm(self.transport, pattern.is_stream())?;
        self.flows.iter_mut().try_for_each(|flow| match pattern {
            Pattern::PingPong | Pattern::Paced => {
                flow.arm(self.transport, flow.ahead() + u64::from(!leads))
            }
            Pattern::Stream if leads => Ok(()),
            Pattern::Stream => flow.arm(self.transport, self.step.depth),
            Pattern::TwoWay | Pattern::PingPing => {
                flow.lane.notices.expect(self.transport, 2)?;
                flow.arm(self.transport, self.step.depth)
            }
        })
    }

    /// Warms up and measures. Returns the time until this pair's data had arrived, and all pairs'.
    pub fn lead(&mut self) -> Result<(Duration, Duration)> {
        let Self { transport, flows, gate, watch, part, step, interval } = self;
        let flow = &mut flows[0];
        for windows in [0..step.warm_up, step.warm_up..flow.total] {
            if windows.start == 0 {
                watch.start();
            } else {
                gate.open(*transport, watch)?;
            }
            match part.pattern {
                Pattern::PingPong => flow.ping(transport, windows, watch),
                Pattern::Paced => {
                    flow.ping_on_time(transport, windows, watch.ticks(*interval), watch)
                }
                Pattern::Stream => flow.stream(transport, windows, watch),
                Pattern::TwoWay | Pattern::PingPing => flow.cross(transport, windows, true, watch),
            }?;
        }
        let elapsed = if matches!(part.pattern, Pattern::TwoWay | Pattern::Paced) {
            watch.since_start()
        } else {
            watch.elapsed()
        };
        if !part.pattern.is_stream() || part.parent.is_none() && part.children.is_empty() {
            return Ok((elapsed, elapsed));
        }
        gate.gather(*transport, watch)?;
        Ok((elapsed, watch.since_start()))
    }

    pub fn follow(&mut self) -> Result<()> {
        let flow = &mut self.flows[0];
        match self.part.pattern {
            Pattern::TwoWay | Pattern::PingPing => {
                [0..self.step.warm_up, self.step.warm_up..flow.total]
                    .into_iter()
                    .try_for_each(|windows| flow.cross(self.transport, windows, false, self.watch))
            }
            _ if !C::SEEN => Ok(()),
            Pattern::PingPong | Pattern::Paced => flow.pong(self.transport, self.watch),
            Pattern::Stream => self.absorb_until(|| Ok(false)),
        }
    }

    /// Serves every incoming stream until all have ended, or `enough` says so while none has data.
    pub fn absorb_until(&mut self, mut enough: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut stop = false;
        while !stop && self.flows.iter().any(|flow| flow.taken < flow.total) {
            self.watch.wait(|| {
                let any = self.flows.iter_mut().try_fold(false, |any, flow| {
                    flow.absorb(self.transport).map(|one| any | one)
                })?;
                stop = !any && enough()?;
                Ok(any || stop)
            })?;
            self.watch.beat();
        }
        Ok(())
    }

    /// Waits until nothing that this rank has posted is in flight.
    pub fn flush(&mut self) -> Result<()> {
        for flow in &self.flows {
            flow.flush(self.transport, self.watch)?;
            flow.lane.notices.flush(self.transport, self.watch)?;
        }
        self.gate.flush(self.transport, self.watch)
    }
}
