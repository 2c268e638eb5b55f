//! One end of a lossy link: numbering, checking and waiting.
//!
//! A datagram's number holds its kind, the number of its window, and its place in that window.

use crate::measure::payload::Verify;
use crate::measure::payload::{Area, Payload, verification_failed};
use crate::measure::timer::Timer;
use crate::protocol::pair::Step;
use fabbench_fabric::{Arrival, Burst, Datagram, Lent, Result, Sent};
use std::time::Duration;

const PLACE_BITS: u32 = 12;
const WINDOW_BITS: u32 = 18;
pub const MOST_IN_A_WINDOW: u64 = 1 << PLACE_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Data,
    /// Says that a window has been sent, when its acknowledgement is overdue.
    Reminder,
    Acknowledgement,
}

#[inline]
fn number(kind: Kind, window: u64) -> u32 {
    (kind as u32) << 30 | (window as u32 % (1 << WINDOW_BITS)) << PLACE_BITS
}

/// The kind, the window nearest to `near` that the number can mean, and the place.
#[inline]
fn decode(number: u32, near: u64) -> (Kind, u64, u64) {
    let kind = [Kind::Data, Kind::Reminder, Kind::Acknowledgement][(number as usize >> 30).min(2)];
    let spare = u32::BITS - WINDOW_BITS;
    let ahead = (((number >> PLACE_BITS).wrapping_sub(near as u32) << spare) as i32) >> spare;
    (kind, near.wrapping_add_signed(ahead.into()), u64::from(number) % MOST_IN_A_WINDOW)
}

/// How long to wait before taking a message for lost, in ticks: a few times what it usually takes.
#[derive(Clone, Copy)]
pub struct LossTimeout {
    usual: u64,
    least: u64,
    most: u64,
}

impl LossTimeout {
    fn new(timer: &Timer) -> Self {
        let ticks = |millis| timer.ticks(Duration::from_millis(millis));
        Self { usual: ticks(10), least: ticks(1), most: ticks(1000) }
    }

    #[inline]
    pub fn limit(self) -> u64 {
        (4 * self.usual).clamp(self.least, self.most)
    }

    #[inline]
    pub fn learn(&mut self, ticks: u64) {
        self.usual = (3 * self.usual + ticks.min(self.most)) / 4;
    }
}

/// Checks payloads where they land: all of them, or those of the warm-up and at least one.
struct Verifier {
    payload: Payload,
    expected: Vec<u8>,
    verify: Verify,
    checked: bool,
    failure: Result<()>,
}

impl Verifier {
    #[inline]
    fn verify(&mut self, payload: &[u8], warming_up: bool) {
        let wanted = self.verify == Verify::All
            || self.verify == Verify::Ends && (warming_up || !self.checked);
        if wanted {
            self.checked = true;
            if payload != self.expected {
                self.failure = self.explain(payload);
            }
        }
    }

    #[cold]
    fn explain(&self, payload: &[u8]) -> Result<()> {
        let size = self.expected.len();
        if payload.len() != size {
            return Err(verification_failed(format_args!(
                "a datagram of {size} bytes arrived as {}",
                payload.len()
            )));
        }
        self.payload.check(&Area::Own(&mut payload.to_vec()), 0..size)
    }
}

/// This rank's end of the link, for one step.
pub struct Endpoint<'a, T> {
    transport: &'a mut T,
    outgoing: &'a Lent,
    /// Where a window's messages lie in it.
    messages: Burst,
    verifier: Verifier,
    pub loss_timeout: LossTimeout,
    pub step: Step,
    /// The step's first window.
    pub first: u64,
    last_sent: Sent,
}

impl<'a, T: Datagram> Endpoint<'a, T> {
    /// `partners` is what the partner's datagrams should hold.
    pub fn new(
        transport: &'a mut T,
        (outgoing, messages): (&'a Lent, Burst),
        partners: Payload,
        verify: Verify,
        step: Step,
        first: u64,
        timer: &Timer,
    ) -> Self {
        let expected = (0..step.size).map(|offset| partners.byte(offset)).collect();
        let verifier =
            Verifier { payload: partners, expected, verify, checked: false, failure: Ok(()) };
        Self {
            transport,
            outgoing,
            messages,
            verifier,
            loss_timeout: LossTimeout::new(timer),
            step,
            first,
            last_sent: Sent::default(),
        }
    }

    pub fn flush(&mut self, timer: &Timer) -> Result<()> {
        timer.wait(|| self.transport.poll_sent(self.last_sent))
    }

    #[inline]
    pub fn send(&mut self, kind: Kind, window: u64) -> Result<()> {
        let burst = if kind == Kind::Data { self.messages } else { Burst::of(0) };
        self.last_sent =
            self.transport.send_datagrams(0, self.outgoing, burst, number(kind, window))?;
        Ok(())
    }

    /// Shows `sink` the kind, window and place of each of this step's datagrams that has arrived.
    #[inline]
    pub fn receive(&mut self, near: u64, mut sink: impl FnMut(Kind, u64, u64)) -> Result<()> {
        self.transport.poll_datagrams(|Arrival { number, payload }| {
            let (kind, window, place) = decode(number, near);
            if window.wrapping_sub(self.first) as i64 >= 0 {
                if kind == Kind::Data {
                    self.verifier.verify(payload, window - self.first < self.step.warm_up);
                }
                sink(kind, window, place);
            }
        })?;
        std::mem::replace(&mut self.verifier.failure, Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_survive_wrapping_in_both_directions() {
        for near in [100, (1 << WINDOW_BITS) - 1, 1 << WINDOW_BITS, 1 << 40] {
            for window in [near - 100, near, near + 100] {
                assert_eq!(
                    decode(number(Kind::Data, window) + 4095, near),
                    (Kind::Data, window, 4095)
                );
                assert_eq!(
                    decode(number(Kind::Acknowledgement, window), near),
                    (Kind::Acknowledgement, window, 0)
                );
            }
        }
    }
}
