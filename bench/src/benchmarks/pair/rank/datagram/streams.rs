//! Streams over a lossy link.

use super::end::{End, Kind};
use crate::measure::timer::Stopwatch;
use crate::protocol::pair::Step;
use fabbench_fabric::{Datagram, Result};
use std::ops::Range;
use std::time::Duration;

/// Both halves of streaming. Acknowledgements keep a sender from overrunning its receiver, which
/// would count as loss though the fabric had lost nothing.
pub struct Streams {
    timed: Range<u64>,
    /// This rank's windows below this one have been acknowledged.
    acknowledged: u64,
    /// The partner's windows below this one are over.
    ended: u64,
    /// The newest of the partner's windows that has shown itself, plus one.
    seen: u64,
    /// Timed datagrams from the partner.
    pub arrived: u64,
}

impl Streams {
    pub fn new(first: u64, step: Step) -> Self {
        let timed = first + step.warm_up..first + step.warm_up + step.samples;
        Self { timed, acknowledged: first, ended: first, seen: first, arrived: 0 }
    }

    /// Returns the time from the first timed post until all the timed data was accounted for.
    pub fn send_all<T: Datagram>(
        &mut self,
        end: &mut End<T>,
        leads: bool,
        two_way: bool,
        watch: &mut Stopwatch,
    ) -> Result<Duration> {
        self.send(end, self.timed.start, watch)?;
        // The follower's timed data leaves only once the leader's clock runs.
        let (ended, seen) = if leads { (self.timed.start, 0) } else { (0, self.timed.start + 1) };
        watch.wait(|| {
            self.poll(end, watch).map(|()| !two_way || self.ended >= ended && self.seen >= seen)
        })?;
        self.send(end, self.timed.end, watch)?;
        watch.wait(|| self.poll(end, watch).map(|()| !two_way || self.ended >= self.timed.end))?;
        Ok(watch.since_start())
    }

    fn send<T: Datagram>(
        &mut self,
        end: &mut End<T>,
        until: u64,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let mut launched = self.acknowledged;
        watch.start();
        for window in self.acknowledged..until {
            while launched < until.min(window + end.step.depth) {
                end.send(Kind::Data, launched)?;
                launched += 1;
            }
            let mut deadline = watch.now() + end.patience.limit();
            watch.wait(|| {
                self.poll(end, watch)?;
                if self.acknowledged <= window && watch.now() > deadline {
                    end.send(Kind::Reminder, launched - 1)?;
                    deadline = watch.now() + end.patience.limit();
                }
                Ok(self.acknowledged > window)
            })?;
            let ticks = watch.split();
            watch.record(ticks);
            end.patience.learn(ticks);
        }
        Ok(())
    }

    #[inline]
    pub fn poll<T: Datagram>(&mut self, end: &mut End<T>, watch: &Stopwatch) -> Result<()> {
        let (window_len, mut answer) = (end.step.window, false);
        end.receive(self.acknowledged.max(self.ended), |kind, window, place| {
            if kind == Kind::Acknowledgement {
                self.acknowledged = self.acknowledged.max(window + 1);
                return;
            }
            let ended = window + u64::from(kind == Kind::Reminder || place + 1 == window_len);
            answer |= ended > self.ended || kind == Kind::Reminder;
            (self.ended, self.seen) = (self.ended.max(ended), self.seen.max(window + 1));
            self.arrived += u64::from(kind == Kind::Data && self.timed.contains(&window));
        })?;
        if answer {
            end.send(Kind::Acknowledgement, self.ended - 1)?;
            watch.beat();
        }
        Ok(())
    }
}
