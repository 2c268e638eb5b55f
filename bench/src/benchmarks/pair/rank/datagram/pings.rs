//! Ping-pong over a lossy link.

use super::endpoint::{Endpoint, Kind};
use crate::measure::timer::Timer;
use fabbench_fabric::{Datagram, Result};

/// Exchanges whose late replies are still told apart.
const REMEMBERED: usize = 64;

/// Answers the pings that have arrived. `newest` is the last one answered.
#[inline]
pub fn echo<T: Datagram>(end: &mut Endpoint<T>, newest: &mut u64, timer: &Timer) -> Result<()> {
    let (mut asked, mut count) = ([0; REMEMBERED], 0);
    end.receive(*newest, |_, window, _| {
        asked[count % REMEMBERED] = window;
        count += 1;
    })?;
    for &window in &asked[..count.min(REMEMBERED)] {
        end.send(Kind::Data, window)?;
        *newest = window;
        timer.show_progress();
    }
    Ok(())
}

/// The leading side of ping-pong. A reply that comes after its wait was given up is a sample too.
pub struct Pings {
    pub next: u64,
    /// The window and start of recent exchanges that have had no reply.
    unanswered: [Option<(u64, u64)>; REMEMBERED],
    answered: u64,
}

impl Pings {
    pub fn new(first: u64) -> Self {
        Self { next: first, unanswered: [None; REMEMBERED], answered: 0 }
    }

    /// Runs until `count` exchanges have been answered, and returns how many others were not.
    pub fn run<T: Datagram>(
        &mut self,
        end: &mut Endpoint<T>,
        count: u64,
        warming_up: bool,
        timer: &mut Timer,
    ) -> Result<u64> {
        let first = self.next;
        (self.unanswered, self.answered) = ([None; REMEMBERED], 0);
        timer.start();
        while self.answered < count {
            let (window, started) = (self.next, timer.now());
            end.send(Kind::Data, window)?;
            self.unanswered[window as usize % REMEMBERED] = Some((window, started));
            self.next += 1;
            if !self.await_replies(end, started, timer, |pings| {
                pings.unanswered[window as usize % REMEMBERED].is_none()
            })? {
                end.loss_timeout.learn(end.loss_timeout.limit());
            }
        }
        if !warming_up {
            self.await_replies(end, timer.now(), timer, |pings| {
                pings.next - first == pings.answered
            })?;
        }
        Ok(self.next - first - self.answered)
    }

    /// Records replies until `enough` holds. Returns false if the loss timeout passes first.
    #[inline]
    fn await_replies<T: Datagram>(
        &mut self,
        end: &mut Endpoint<T>,
        since: u64,
        timer: &mut Timer,
        enough: impl Fn(&Self) -> bool,
    ) -> Result<bool> {
        let deadline = since + end.loss_timeout.limit();
        while !enough(self) {
            let (mut replies, mut count) = ([0; REMEMBERED], 0);
            timer.wait(|| {
                end.receive(self.next, |_, window, _| {
                    let slot = &mut self.unanswered[window as usize % REMEMBERED];
                    if let Some((_, started)) = slot.take_if(|(asked, _)| *asked == window) {
                        replies[count] = started;
                        count += 1;
                    }
                })?;
                Ok(count > 0 || timer.now() > deadline)
            })?;
            if count == 0 {
                return Ok(false);
            }
            for &started in &replies[..count] {
                timer.count_from(started);
                let ticks = timer.split();
                timer.record(ticks);
                end.loss_timeout.learn(ticks);
                self.answered += 1;
            }
        }
        Ok(true)
    }
}
