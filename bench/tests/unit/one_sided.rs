//! The one-sided timed loops, on a fake clock and under a counting allocator.

use super::pair::{DELAY, PLAIN, assert_rate, step, with_runner};
use super::without_allocating;
use crate::benchmarks::figures;
use crate::benchmarks::pair::rank::buffers::PeerBuffers;
use crate::benchmarks::pair::rank::transfer::{
    OneSided, PolledWrite, TransferMethod, WriteThenSend, WriteWithImmediate,
};
use crate::benchmarks::pair::roles;
use crate::catalog::{Op, Test};
use crate::measure::payload::{Payload, Verify};
use crate::measure::timer::Timer;
use crate::protocol::pair::{Handling, PairReply, Timing};
use fabbench_fabric::{
    Access, Buffer, Burst, Exposed, Lent, Messaging, Received, Remote, Result, Rma, Sent, Transport,
};
use fabbench_results::{Row, Series};
use quanta::{Clock, Mock};
use std::sync::Arc;

/// A link of 1000 MB/s, and a partner that answers the latest message at once.
struct FakeAdapter {
    clock: Arc<Mock>,
    /// When each message had left. It starts with a 0, for none.
    departures: Vec<u64>,
    size: u64,
    window: u64,
    receives: [u64; 2],
    /// The last byte of the exposed buffer, what the partner writes there, and how often it has.
    polled: (*mut u8, Payload, u64),
}

impl FakeAdapter {
    fn reach(&self, time: u64) -> Result<bool> {
        self.clock.increment(time.saturating_sub(self.clock.value()));
        Ok(true)
    }

    fn await_answer(&self) -> Result<bool> {
        self.reach(self.departures[self.departures.len() - 1] + 2 * DELAY + self.size)
    }
}

impl Transport for FakeAdapter {
    super::unconnected!();

    fn progress(&mut self) -> Result<()> {
        let (place, payload, writes) = &mut self.polled;
        // SAFETY: the byte lies in the exposed buffer, which outlives the loop and gives no slices.
        unsafe { place.write(payload.generation(*writes & 1).byte(self.size as usize - 1)) };
        *writes += 1;
        self.await_answer().map(drop)
    }

    fn poll_sent(&mut self, Sent { count, .. }: Sent) -> Result<bool> {
        self.reach(if count == 0 { 0 } else { self.departures[count as usize] + 2 * DELAY })
    }
}

// SAFETY: it never touches a posted buffer.
unsafe impl Messaging for FakeAdapter {
    fn send(&mut self, link: usize, _: &Lent, burst: Burst) -> Result<Sent> {
        for _ in (0..burst.count).filter(|_| link == 0) {
            let free = self.departures[self.departures.len() - 1];
            self.departures.push(free.max(self.clock.value()) + burst.len as u64);
        }
        Ok(Sent { link, count: self.departures.len() as u64 - 1 })
    }

    fn recv(&mut self, link: usize, _: &Lent, burst: Burst) -> Result<Received> {
        self.receives[link] += burst.count;
        Ok(Received { link, count: self.receives[link] })
    }

    fn poll_received(&mut self, Received { link, count }: Received) -> Result<bool> {
        match link {
            0 => self.await_answer(),
            _ => self.poll_sent(Sent { link: 0, count: count * self.window }),
        }
    }
}

impl Rma for FakeAdapter {
    fn expose(&mut self, _: Buffer) -> Result<Exposed> {
        unreachable!()
    }

    fn access(
        &mut self,
        link: usize,
        _: Access,
        buffer: &Lent,
        burst: Burst,
        _: &Remote,
    ) -> Result<Sent> {
        self.send(link, buffer, burst)
    }

    fn complete_writes_have_arrived(&self) -> bool {
        true
    }

    fn longest_polled_write(&self, _: usize) -> usize {
        usize::MAX
    }
}

/// Runs the leader's loop and then the follower's, each against the fake.
fn row<M: TransferMethod<FakeAdapter>, const TOUCHES_DATA: bool>(
    name: &str,
    op: Op,
    size: usize,
) -> Row {
    let test = Test::find(name).unwrap();
    let handling =
        Handling { verify: if TOUCHES_DATA { Verify::All } else { Verify::Ends }, ..PLAIN };
    let step = step(&test, size, 10, handling);
    let replies = roles::pairs(test.pattern, &[(0, 1)]).into_iter().map(|role| {
        let ((clock, mock), mut target) =
            (Clock::mock(), Buffer::new(step.capacity.max(8)).unwrap());
        let last_byte = target.as_mut_ptr().wrapping_add(size.saturating_sub(1));
        let mut adapter = FakeAdapter {
            clock: mock,
            departures: Vec::with_capacity(1 << 16),
            size: size as u64,
            window: step.window,
            receives: [0; 2],
            polled: (last_byte, Payload::new(step.seed, 1 - role.0), 0),
        };
        adapter.departures.push(0);
        let expose = |buffers: &mut PeerBuffers| {
            buffers.exposed.0.push(Exposed::unregistered(target));
            buffers.remotes.0.push(buffers.exposed.0[0].remote());
        };
        let (timer, settings) = (Timer::new(clock, Arc::default(), false), (op, step, handling));
        let timing = with_runner::<_, M, TOUCHES_DATA, _>(
            &mut adapter,
            timer,
            &role,
            settings,
            expose,
            |runner| {
                if !role.1.leads {
                    return without_allocating(|| runner.follow()).map(|()| None).unwrap();
                }
                let (elapsed, until_all) = without_allocating(|| runner.lead()).unwrap();
                Some(Timing { samples: runner.timer.samples(), elapsed, until_all })
            },
        );
        PairReply { timing, ..PairReply::default() }
    });
    let series = Series { sample: figures::sample_kind(test.pattern, op), ..Series::default() };
    Row::of(&series, &[figures::pair(&test, op, &step, &Vec::from_iter(replies))])
}

#[test]
fn reads_and_atomics_take_a_whole_round_trip_and_writes_take_half() {
    assert_eq!(row::<OneSided, false>("latency", Op::Read, 500).mean_us, Some(2.5));
    for op in [Op::FetchAdd, Op::CmpSwap] {
        assert_eq!(row::<OneSided, false>("latency", op, 8).mean_us, Some(2.008));
    }
    assert_eq!(row::<WriteWithImmediate, false>("latency", Op::WriteImm, 500).mean_us, Some(1.5));
    assert_eq!(row::<PolledWrite, false>("latency", Op::Write, 500).mean_us, Some(1.5));
}

#[test]
fn a_one_sided_stream_runs_until_its_last_completion() {
    let bytes = 10 * 64 * 1000;
    for row in [
        row::<OneSided, false>("bw", Op::Write, 1000),
        row::<OneSided, false>("bw", Op::Read, 1000),
        row::<WriteWithImmediate, false>("bw", Op::WriteImm, 1000),
    ] {
        assert_rate(&row, bytes, bytes + 2 * DELAY);
    }
}

/// The messages are empty, since the fake moves no data.
#[test]
fn checking_every_message_costs_a_plain_write_one_more_round_trip() {
    assert_eq!(row::<OneSided, true>("latency", Op::Read, 0).mean_us, Some(2.0));
    assert_eq!(row::<WriteWithImmediate, true>("latency", Op::WriteImm, 0).mean_us, Some(1.0));
    assert_eq!(row::<WriteThenSend, true>("latency", Op::Write, 0).mean_us, Some(2.0));
}
