//! Streams over a lossy link.

use super::endpoint::{Endpoint, Kind};
use crate::measure::timer::Timer;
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
        end: &mut Endpoint<T>,
        leads: bool,
        two_way: bool,
        timer: &mut Timer,
    ) -> Result<Duration> {
        self.send(end, self.timed.start, timer)?;
        // The follower's timed data leaves only once the leader's clock runs.
        let (ended, seen) = if leads { (self.timed.start, 0) } else { (0, self.timed.start + 1) };
        timer.wait(|| {
            self.poll(end, timer).map(|()| !two_way || self.ended >= ended && self.seen >= seen)
        })?;
        self.send(end, self.timed.end, timer)?;
        timer.wait(|| self.poll(end, timer).map(|()| !two_way || self.ended >= self.timed.end))?;
        Ok(timer.since_start())
    }

    fn send<T: Datagram>(
        &mut self,
        end: &mut Endpoint<T>,
        until: u64,
        timer: &mut Timer,
    ) -> Result<()> {
        let mut posted = self.acknowledged;
        timer.start();
        for window in self.acknowledged..until {
            while posted < until.min(window + end.step.depth) {
                end.send(Kind::Data, posted)?;
                posted += 1;
            }
            let mut deadline = timer.now() + end.loss_timeout.limit();
            timer.wait(|| {
                self.poll(end, timer)?;
                if self.acknowledged <= window && timer.now() > deadline {
                    end.send(Kind::Reminder, posted - 1)?;
                    deadline = timer.now() + end.loss_timeout.limit();
                }
                Ok(self.acknowledged > window)
            })?;
            let ticks = timer.split();
            timer.record(ticks);
            end.loss_timeout.learn(ticks);
        }
        Ok(())
    }

    #[inline]
    pub fn poll<T: Datagram>(&mut self, end: &mut Endpoint<T>, timer: &Timer) -> Result<()> {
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
            timer.show_progress();
        }
        Ok(())
    }
}
