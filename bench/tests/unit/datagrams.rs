//! The timed loops for datagrams, on a fake clock and under a counting allocator.

use super::pair::{DELAY, PLAIN, step};
use super::without_allocating;
use crate::benchmarks::pair::rank::datagram::endpoint::{Endpoint, Kind};
use crate::benchmarks::pair::rank::datagram::pings::{Pings, echo};
use crate::benchmarks::pair::rank::datagram::streams::Streams;
use crate::catalog::Test;
use crate::measure::payload::{Payload, Verify};
use crate::measure::timer::Timer;
use crate::protocol::pair::Step;
use fabbench_fabric::{Arrival, Burst, Datagram, Lent, Result, Sent, Transport};
use quanta::{Clock, Mock};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

const SIZE: usize = 8;

/// Returns each datagram to its sender after a round trip, so a rank is its own partner.
struct Mirror {
    clock: Arc<Mock>,
    /// When each arrives, and its number.
    in_flight: VecDeque<(u64, u32)>,
    payload: [u8; SIZE],
    sent: u64,
    /// Which datagram is lost, counted from 1.
    lost: u64,
    /// Whether the last poll found nothing. Time passes only if the next finds nothing either.
    idle: bool,
}

impl Transport for Mirror {
    super::unconnected!();

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll_sent(&mut self, _: Sent) -> Result<bool> {
        Ok(true)
    }
}

impl Datagram for Mirror {
    fn send_datagrams(&mut self, link: usize, _: &Lent, burst: Burst, first: u32) -> Result<Sent> {
        for number in (first..).take(burst.count as usize) {
            self.sent += 1;
            if self.sent != self.lost {
                self.in_flight.push_back((self.clock.value() + 2 * DELAY, number));
            }
        }
        Ok(Sent { link, count: self.sent })
    }

    fn poll_datagrams(&mut self, mut sink: impl FnMut(Arrival<'_>)) -> Result<()> {
        let (now, next) = (self.clock.value(), self.in_flight.pop_front());
        let waited = std::mem::replace(&mut self.idle, next.is_none());
        self.clock.increment(
            next.map_or(DELAY * u64::from(waited), |(time, _)| time.saturating_sub(now)),
        );
        next.into_iter().for_each(|(_, number)| sink(Arrival { number, payload: &self.payload }));
        Ok(())
    }
}

fn run<R>(
    step: Step,
    lost: u64,
    timed: impl FnOnce(&mut Endpoint<Mirror>, &mut Timer) -> R,
) -> (R, Timer) {
    let ((clock, mock), payload) = (Clock::mock(), Payload::new(1, 0));
    let mut mirror = Mirror {
        clock: mock,
        in_flight: VecDeque::with_capacity(1 << 12),
        payload: std::array::from_fn(|offset| payload.byte(offset)),
        sent: 0,
        idle: false,
        lost,
    };
    let mut timer = Timer::new(clock, Arc::default(), false);
    let buffer = mirror.allocate(SIZE).unwrap().lend();
    let messages = (&buffer, Burst::of(SIZE).times(step.window));
    let mut end = Endpoint::new(&mut mirror, messages, payload, Verify::All, step, 0, &timer);
    (without_allocating(|| timed(&mut end, &mut timer)), timer)
}

fn step_of(name: &str) -> Step {
    step(&Test::find(name).unwrap(), SIZE, 10, PLAIN)
}

#[test]
fn a_lost_ping_is_counted_and_its_wait_is_in_no_sample() {
    for (lost, expected) in [(0, 0), (8, 1)] {
        let (found, timer) = run(step_of("latency"), lost, |end, timer| {
            let mut pings = Pings::new(0);
            pings.run(end, 3, true, timer).and_then(|_| pings.run(end, 10, false, timer)).unwrap()
        });
        let samples = timer.samples();
        assert_eq!((found, samples.count(), samples.mean_picos()), (expected, 10, Some(2e6)));
    }
}

#[test]
fn each_ping_is_answered_once() {
    let (newest, timer) = run(step_of("latency"), 0, |end, timer| {
        let mut newest = 0;
        end.send(Kind::Data, 7).unwrap();
        (0..5).try_for_each(|_| echo(end, &mut newest, timer)).map(|()| newest).unwrap()
    });
    assert_eq!((newest, timer.now()), (7, 5 * 2 * DELAY));
}

#[test]
fn a_stream_runs_until_its_last_acknowledgement_and_counts_what_arrived() {
    let step = step_of("bw");
    for (two_way, lost, missing) in [(false, 0, 0), (true, 0, 0), (false, 5 * step.window, 1)] {
        let ((elapsed, arrived), _) = run(step, lost, |end, timer| {
            let mut streams = Streams::new(0, step);
            (streams.send_all(end, true, two_way, timer).unwrap(), streams.arrived)
        });
        // Two windows are in flight, and their data and acknowledgements each take a round trip.
        assert_eq!(elapsed, Duration::from_nanos(10 / 2 * 4 * DELAY));
        assert_eq!(arrived, 10 * step.window - missing);
    }
}
