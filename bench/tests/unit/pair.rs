//! The two-sided timed loops: on a fake clock for their formulas, and under a counting allocator.

use crate::benchmarks::layout::Layout;
use crate::benchmarks::pair::rank::buffers::{Contents, PeerBuffers};
use crate::benchmarks::pair::rank::flow::Flow;
use crate::benchmarks::pair::rank::patterns::StepRunner;
use crate::benchmarks::pair::rank::signals::LeaderTree;
use crate::benchmarks::pair::rank::transfer::{Exchanges, Sends, TransferMethod};
use crate::benchmarks::{figures, pair::roles};
use crate::catalog::{Op, Pattern, Test};
use crate::measure::payload::Payload;
use crate::measure::payload::Verify;
use crate::measure::timer::Timer;
use crate::protocol::pair::{Addresses, Handling, PairReply, Role, Step, Timing};
use fabbench_fabric::{
    Burst, ExchangeCalls, Lent, Mailbox, Messaging, Received, Result, Sent, ThreadMailbox,
    Transport, exchange, shm, tcp,
};
use fabbench_results::{Row, Series};
use quanta::{Clock, Mock};
use std::sync::Arc;
use std::time::Duration;

pub const PLAIN: Handling =
    Handling { verify: Verify::Ends, touch: false, cold_bytes: 0, addresses: Addresses::Same };
/// One way, in nanoseconds. The fake link also takes a nanosecond a byte: 1000 MB/s.
pub const DELAY: u64 = 1000;

/// A link and the partner behind it. Waiting for something moves the clock to when it happens.
struct FakeLink {
    clock: Arc<Mock>,
    pattern: Pattern,
    window: u64,
    /// When each message had left.
    departures: Vec<u64>,
    size: u64,
    receives: [u64; 2],
    /// The message whose reply is late, and by how much.
    stall: (u64, u64),
}

impl FakeLink {
    fn reach(&self, time: u64) -> Result<bool> {
        self.clock.increment(time.saturating_sub(self.clock.value()));
        Ok(true)
    }

    fn departure(&self, count: u64) -> u64 {
        count.checked_sub(1).map_or(0, |last| self.departures[last as usize])
    }
}

impl Transport for FakeLink {
    super::unconnected!();

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.reach(self.departure(sent.count))
    }
}

// SAFETY: it never touches a buffer.
unsafe impl Messaging for FakeLink {
    fn send(&mut self, link: usize, _: &Lent, burst: Burst) -> Result<Sent> {
        for _ in (0..burst.count).filter(|_| link == 0) {
            let free = self.departure(self.departures.len() as u64);
            self.departures.push(free.max(self.clock.value()) + self.size);
        }
        Ok(Sent { link, count: self.departures.len() as u64 })
    }

    fn recv(&mut self, link: usize, _: &Lent, burst: Burst) -> Result<Received> {
        self.receives[link] += burst.count;
        Ok(Received { link, count: self.receives[link] })
    }

    fn poll_received(&mut self, Received { link, count }: Received) -> Result<bool> {
        let stall = if count == self.stall.0 { self.stall.1 } else { 0 };
        self.reach(match (link, self.pattern) {
            (0, Pattern::PingPong | Pattern::Paced) => {
                self.departure(count) + DELAY + self.size + DELAY + stall
            }
            // The partner mirrors this rank.
            (0, _) => self.departure(count) + DELAY + stall,
            (_, Pattern::Stream) => self.departure(count * self.window) + 2 * DELAY,
            _ => self.departure(self.departures.len() as u64) + 2 * DELAY,
        })
    }

    fn exchange(
        &mut self,
        _: ExchangeCalls,
        (_, outgoing): (&[usize], &Lent),
        (_, incoming): (&[usize], &Lent),
        places: Burst,
    ) -> Result<()> {
        self.send(0, outgoing, places)?;
        let received = self.recv(0, incoming, places)?;
        self.poll_received(received).map(drop)
    }
}

pub fn step(test: &Test, size: usize, samples: u64, handling: Handling) -> Step {
    let (window, depth) =
        (test.window(size), if handling.touches_data() { 1 } else { test.depth() });
    let capacity = Layout::new(size, window, handling).capacity(handling);
    Step { size, window, depth, warm_up: 3, samples, seed: 1, capacity, loaded: false }
}

/// Sets up one rank's step, and gives it to `run` with its first receives posted.
pub fn with_runner<T: Messaging, M: TransferMethod<T>, const TOUCHES_DATA: bool, R>(
    transport: &mut T,
    mut timer: Timer,
    (rank, role): &(usize, Role),
    (op, step, handling): (Op, Step, Handling),
    expose: impl FnOnce(&mut PeerBuffers),
    run: impl FnOnce(&mut StepRunner<T, M, TOUCHES_DATA>) -> R,
) -> R {
    let (sending, receiving) = role.buffers(op, handling);
    let counts = (sending * M::GENERATIONS as usize, if op == Op::Send { receiving } else { 0 });
    let mut buffers = PeerBuffers::new(transport, 1 - rank, [0, 1], counts, step.capacity).unwrap();
    expose(&mut buffers);
    let (own, partners) = (Payload::new(1, *rank), Payload::new(1, 1 - rank));
    let contents = Contents {
        op,
        handling,
        layout: Layout::new(step.size, step.window, handling),
        step,
        own,
        partners,
        unsignalled: 0,
    };
    buffers.fill(&contents, M::GENERATIONS).unwrap();
    timer.reset(role.pattern.halves(op));
    let flows = vec![Flow::new(&mut buffers, contents, step.warm_up + step.samples)];
    let interval = Duration::from_micros(10);
    let mut runner = StepRunner {
        transport,
        flows,
        leaders: &mut LeaderTree::default(),
        timer: &mut timer,
        role,
        step,
        interval,
    };
    runner.post_receives().unwrap();
    run(&mut runner)
}

fn fake_reply(test: &Test, step: Step, stall: (u64, u64)) -> PairReply {
    fake_reply_by::<Sends>(test, step, stall)
}

/// Also checks that the timed loop does not allocate.
fn fake_reply_by<M: TransferMethod<FakeLink>>(
    test: &Test,
    step: Step,
    stall: (u64, u64),
) -> PairReply {
    let (clock, mock) = Clock::mock();
    let (pattern, size) = (test.pattern, step.size as u64);
    let mut link = FakeLink {
        clock: mock,
        pattern,
        window: step.window,
        departures: Vec::with_capacity(((step.warm_up + step.samples) * step.window) as usize),
        size,
        receives: [0; 2],
        stall,
    };
    let timer = Timer::new(clock, Arc::default(), false);
    with_runner::<_, M, false, _>(
        &mut link,
        timer,
        &roles::pairs(pattern, &[(0, 1)])[0],
        (Op::Send, step, PLAIN),
        |_| (),
        |runner| {
            let mut times = Default::default();
            let allocations = allocation_counter::measure(|| times = runner.lead().unwrap());
            assert_eq!(allocations.count_total, 0);
            let (elapsed, until_all) = times;
            PairReply {
                timing: Some(Timing { samples: runner.timer.samples(), elapsed, until_all }),
                ..PairReply::default()
            }
        },
    )
}

fn row(test: &Test, step: &Step, replies: &[PairReply]) -> Row {
    let series =
        Series { sample: figures::sample_kind(test.pattern, Op::Send), ..Series::default() };
    Row::of(&series, &[figures::pair(test, Op::Send, step, replies)])
}

fn fake_row(name: &str, size: usize, samples: u64) -> Row {
    let test = Test::find(name).unwrap();
    let step = step(&test, size, samples, PLAIN);
    row(&test, &step, &[fake_reply(&test, step, (0, 0))])
}

#[track_caller]
pub fn assert_rate(row: &Row, bytes: u64, nanos: u64) {
    let (found, exact) = (row.bandwidth_mb_s.unwrap(), bytes as f64 / nanos as f64 * 1000.0);
    // Rows keep seven figures.
    assert!((found / exact - 1.0).abs() < 1e-6, "{found} MB/s, not {exact}");
}

#[test]
fn latency_is_half_a_round_trip_and_keeps_every_sample() {
    let row = fake_row("latency", 500, 1000);
    assert_eq!((row.samples, row.bandwidth_mb_s), (Some(1000), None));
    assert_eq!([row.min_us, row.p50_us, row.mean_us, row.p999_us, row.max_us], [Some(1.5); 5]);
}

#[test]
fn one_slow_exchange_is_the_maximum_and_counts_in_the_mean() {
    let test = Test::find("latency").unwrap();
    let step = step(&test, 500, 100, PLAIN);
    let row = row(&test, &step, &[fake_reply(&test, step, (50, 200_000))]);
    assert_eq!([row.min_us, row.mean_us, row.max_us], [Some(1.5), Some(2.5), Some(101.5)]);
}

#[test]
fn bandwidth_runs_from_the_first_post_to_the_last_acknowledgement() {
    let bytes = 10 * 64 * 1000;
    let row = fake_row("bw", 1000, 10);
    assert_rate(&row, bytes, bytes + 2 * DELAY);
    assert_eq!(
        (row.samples, row.messages_per_s),
        (Some(10), row.bandwidth_mb_s.map(|mb| (mb * 1e4).round() / 10.0))
    );
    assert_rate(&fake_row("bibw", 1000, 10), 2 * bytes, bytes + 2 * DELAY);
}

#[test]
fn osu_and_imb_let_the_pipe_drain_after_each_window() {
    assert_rate(&fake_row("osu_bw", 1000, 10), 64_000, 64_000 + 2 * DELAY);
    assert_rate(&fake_row("Uniband", 1000, 10), 256_000, 256_000 + 2 * DELAY);
    assert_rate(&fake_row("osu_bibw", 1000, 10), 2 * 640_000, 640_000 + 11 * DELAY);
    assert_rate(&fake_row("Biband", 1000, 10), 2 * 2_560_000, 2_560_000 + 11 * DELAY);
}

#[test]
fn imb_divides_the_size_by_half_a_ping_pong_and_by_a_whole_ping_ping() {
    for name in ["PingPong", "PingPing"] {
        let row = fake_row(name, 500, 10);
        assert_eq!(row.mean_us, Some(1.5), "{name}");
        assert_rate(&row, 500, 1500);
    }
}

#[test]
fn each_blocking_exchange_is_one_whole_sample() {
    let test = Test::find("PingPing").unwrap();
    let step = step(&test, 500, 10, PLAIN);
    let row = row(&test, &step, &[fake_reply_by::<Exchanges>(&test, step, (8, 10_000))]);
    assert_eq!([row.min_us, row.mean_us, row.max_us], [Some(1.5), Some(2.5), Some(11.5)]);
    assert_rate(&row, 500, 2500);
}

#[test]
fn several_pairs_count_the_slowest_but_under_osus_name_the_mean() {
    let reply = |micros, all| {
        let (elapsed, until_all) = (Duration::from_micros(micros), Duration::from_micros(all));
        PairReply {
            timing: Some(Timing { samples: [1].into_iter().collect(), elapsed, until_all }),
            ..PairReply::default()
        }
    };
    for (name, nanos) in [("multi-bw", 300_000), ("osu_mbw_mr", 200_000)] {
        let test = Test::find(name).unwrap();
        assert_rate(
            &row(&test, &step(&test, 1000, 1, PLAIN), &[reply(100, 300), reply(300, 0)]),
            128_000,
            nanos,
        );
    }
}

#[test]
fn lost_datagrams_are_no_bandwidth_and_long_runs_do_not_overflow() {
    let test = Test::find("bw").unwrap();
    let elapsed = Duration::from_secs(57 * 3600);
    let timing = Some(Timing { samples: [1].into_iter().collect(), elapsed, until_all: elapsed });
    let replies = [
        PairReply { timing, ..PairReply::default() },
        PairReply { lost: Some(1 << 39), ..PairReply::default() },
    ];
    let row =
        row(&test, &Step { size: 5 << 30, window: 1, ..step(&test, 8, 1 << 40, PLAIN) }, &replies);
    let exact = (1u64 << 39) as f64 * (5u64 << 30) as f64 / elapsed.as_secs_f64() / 1e6;
    assert!((row.bandwidth_mb_s.unwrap() / exact - 1.0).abs() < 1e-6);
    assert_eq!(row.lost, Some(1 << 39));
}

#[test]
fn a_stall_shows_in_every_paced_exchange_that_it_delays() {
    // Exchanges take 10 us and are due as often, so the three after a stall of 21 us are as late.
    let test = Test::find("paced-latency").unwrap();
    let step = Step { warm_up: 1, ..step(&test, 4000, 10, PLAIN) };
    let row = row(&test, &step, &[fake_reply(&test, step, (8, 21_000))]);
    assert_eq!([row.min_us, row.max_us, row.mean_us], [Some(10.0), Some(31.0), Some(18.4)]);
}

fn allocations<T: Messaging<Config: Sync>, const TOUCHES_DATA: bool>(
    config: &T::Config,
    name: &str,
    size: usize,
    handling: Handling,
) -> u64 {
    let test = Test::find(name).unwrap();
    let counts = ThreadMailbox::run(2, Duration::from_secs(60), |mailbox| {
        let (role, partner) =
            (&roles::pairs(test.pattern, &[(0, 1)])[mailbox.rank()], 1 - mailbox.rank());
        let mut transport = T::connect(config, mailbox, &[partner, partner]).unwrap();
        let timer = Timer::new(Clock::new(), Arc::default(), true);
        // Enough to lap the rings.
        let step = step(&test, size, 600 / test.window(size), handling);
        with_runner::<_, Sends, TOUCHES_DATA, _>(
            &mut transport,
            timer,
            role,
            (Op::Send, step, handling),
            |_| (),
            |runner| {
                let count = allocation_counter::measure(|| {
                    if role.1.leads { runner.lead().map(drop) } else { runner.follow() }.unwrap()
                });
                runner.flush().unwrap();
                exchange(mailbox, &[partner], |_| ()).unwrap();
                count.count_total
            },
        )
    });
    counts.iter().sum()
}

#[test]
fn no_timed_loop_allocates() {
    assert_eq!(
        allocation_counter::measure(|| drop(std::hint::black_box(Box::new(0)))).count_total,
        1
    );
    let (shm, tcp) = (shm::Config::default(), tcp::Config::loopback());
    for name in ["latency", "paced-latency", "PingPing", "bw", "bibw", "osu_bw", "osu_bibw"] {
        for size in [8, 1000] {
            assert_eq!(allocations::<shm::Shm, false>(&shm, name, size, PLAIN), 0, "{name} on shm");
            assert_eq!(allocations::<tcp::Tcp, false>(&tcp, name, size, PLAIN), 0, "{name} on tcp");
            for handling in
                [Handling { touch: true, ..PLAIN }, Handling { verify: Verify::All, ..PLAIN }]
            {
                assert_eq!(
                    allocations::<shm::Shm, true>(&shm, name, size, handling),
                    0,
                    "{name} with {handling:?}"
                );
            }
        }
    }
}
