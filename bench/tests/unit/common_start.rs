//! Collectives on a simulated network, whose ranks have clocks that disagree and drift.

use super::all_ranks::operation;
use crate::benchmarks::all_ranks::rank;
use crate::benchmarks::all_ranks::runner::{RankPlan, Runner};
use crate::benchmarks::figures;
use crate::measure::payload::Verify;
use crate::measure::timer::Timer;
use crate::protocol::all_ranks::{Operation, Plan, Step, Work};
use fabbench_fabric::collective::{Collective, Program, Schedule};
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{
    Buffer, Burst, Description, Lent, Mailbox, Messaging, Received, Result, Sent, ThreadMailbox,
    Transport,
};
use fabbench_results::{Row, Series};
use quanta::{Clock, Mock};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Nanoseconds on each link, each way. Sending and polling take a hundredth of that.
const LATENCY: u64 = 100_000;
const CALL: u64 = LATENCY / 100;

/// When each message arrives, by sender and receiver.
type Arrivals = HashMap<(usize, usize), Vec<u64>>;

#[derive(Clone, Default)]
struct Network {
    arrivals: Arc<Mutex<Arrivals>>,
    /// A rank whose links take this many times as long.
    far: Option<(usize, u64)>,
    /// A rank that is held up for this long whenever it waits for an instant.
    held_up: Option<(usize, u64)>,
}

/// Shared memory moves the data, and each rank keeps the true time that it has reached.
struct Simulated {
    shm: Shm,
    network: Network,
    rank: usize,
    peers: Vec<usize>,
    time: u64,
    clock: (Clock, Arc<Mock>),
}

impl Simulated {
    /// Clocks are up to 64 s apart, and run up to 0.1% fast or slow: ten times a bad crystal.
    fn advance_to(&mut self, time: u64) {
        self.time = self.time.max(time);
        let rate = 1.0 + 1e-3 * (self.rank as f64 * 2.4).cos();
        let reading =
            (self.rank as u64 * 37 % 64) * 1_000_000_000 + (self.time as f64 * rate) as u64;
        self.clock.1.increment(reading - self.clock.1.value());
    }

    fn timer(&self) -> Timer {
        Timer::new(self.clock.0.clone(), Arc::default(), true)
    }
}

impl Transport for Simulated {
    type Config = Network;

    fn connect(network: &Network, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let shm = Shm::connect(&shm::Config::default(), mailbox, peers)?;
        let (network, rank, peers) = (network.clone(), mailbox.rank(), peers.to_vec());
        let mut this = Self { shm, network, rank, peers, time: 0, clock: Clock::mock() };
        this.advance_to(0);
        Ok(this)
    }

    fn describe(&self) -> Description {
        self.shm.describe()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.shm.allocate(len)
    }

    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        unreachable!()
    }

    /// Only the wait for an instant calls this.
    fn progress(&mut self) -> Result<()> {
        let held_up = self.network.held_up.filter(|&(rank, _)| rank == self.rank);
        self.advance_to(self.time + held_up.map_or(2 * CALL, |(_, nanos)| nanos));
        Ok(())
    }

    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.shm.poll_sent(sent)
    }
}

// SAFETY: every report is that of `Shm`.
unsafe impl Messaging for Simulated {
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        self.advance_to(self.time + CALL);
        let ends = (self.rank, self.peers[link]);
        let far = self.network.far.filter(|&(rank, _)| rank == ends.0 || rank == ends.1);
        let arrival = self.time + LATENCY * far.map_or(1, |(_, factor)| factor);
        self.network.arrivals.lock().unwrap().entry(ends).or_default().push(arrival);
        self.shm.send(link, buffer, burst)
    }

    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        self.shm.recv(link, buffer, burst)
    }

    fn poll_received(&mut self, received: Received) -> Result<bool> {
        let done = self.shm.poll_received(received)?;
        if done {
            let ends = (self.peers[received.link], self.rank);
            let arrival = self.network.arrivals.lock().unwrap()[&ends][received.count as usize - 1];
            self.advance_to(arrival);
        }
        Ok(done)
    }
}

fn on_each_rank<R: Send>(
    network: &Network,
    operation: Operation,
    run: impl Fn(Simulated, RankPlan) -> Result<R> + Sync,
) -> Vec<R> {
    let network = Network { arrivals: Arc::default(), ..network.clone() };
    let (call, work) = (operation.call, Work::Collective(operation));
    ThreadMailbox::run(call.ranks, Duration::from_secs(60), |mailbox| {
        let plan = Plan { ranks: call.ranks, works: vec![work] };
        let plan = RankPlan::new(mailbox.rank(), &plan).unwrap();
        run(Simulated::connect(&network, mailbox, &plan.peers).unwrap(), plan).unwrap()
    })
}

fn small(collective: Collective, ranks: usize) -> Operation {
    let mut operation = operation(collective, ranks, Verify::Ends);
    operation.call.size = 8;
    operation
}

/// The microseconds until the last rank ends, if all start at the true time 0. No clock is read.
fn known_answer(operation: Operation) -> f64 {
    let ends = on_each_rank(&Network::default(), operation, |mut transport, plan| {
        let schedule = Schedule::new(&operation.call, operation.algorithm, plan.rank)?;
        let (mut buffer, timer) = (transport.allocate(1 << 16)?.lend(), transport.timer());
        Program::new(&schedule, &plan.peers)?.run(&mut transport, &mut buffer, &timer)?;
        Ok(transport.time)
    });
    ends.into_iter().max().unwrap() as f64 / 1e3
}

fn measured(network: &Network, operation: Operation, samples: u64) -> Row {
    let work = Work::Collective(operation);
    let timings = on_each_rank(network, operation, |transport, plan| {
        let timer = transport.timer();
        let step = Step { work, warm_up: 1, samples, seed: 1 };
        rank::run(&mut Runner::new(transport, timer, plan)?, &step)
    });
    Row::of(&Series::default(), &[figures::all_ranks(&work, timings, true)])
}

fn assert_known_answers(ranks: usize, collectives: &[Collective]) {
    for &collective in collectives {
        let operation = small(collective, ranks);
        let (row, known) = (measured(&Network::default(), operation, 5), known_answer(operation));
        for figure in [row.min_us, row.p50_us] {
            let error = figure.unwrap() / known - 1.0;
            assert!(error.abs() < 0.05, "{collective} on {ranks} takes {known} us: {row:?}");
        }
    }
}

#[test]
fn collectives_read_their_known_answers_on_skewed_and_drifting_clocks() {
    assert_eq!(known_answer(small(Collective::Barrier, 5)), 3.0 * 101.0);
    [2, 3, 8].into_iter().for_each(|ranks| assert_known_answers(ranks, &Collective::ALL));
    assert_known_answers(64, &[Collective::Gatherv]);
}

#[test]
#[ignore = "long: every collective on every number of ranks"]
fn known_answers_hold_on_3_to_64_ranks() {
    (3..=64).for_each(|ranks| assert_known_answers(ranks, &Collective::ALL));
}

#[test]
fn drift_does_not_build_up_over_a_long_step() {
    let row = measured(&Network::default(), small(Collective::Bcast, 2), 1500);
    let (least, most) = (row.min_us.unwrap(), row.max_us.unwrap());
    assert!(98.0 < least && most < 104.0 && row.late_starts == Some(0), "{row:?}");
    assert!(row.clock_error_us.unwrap() < 0.1, "{row:?}");
}

#[test]
fn a_rank_that_misses_the_start_is_counted_and_named_and_never_shortens_a_time() {
    for collective in [Collective::Bcast, Collective::Reduce] {
        for rank in 0..3 {
            let network = Network { held_up: Some((rank, 20 * LATENCY)), ..Network::default() };
            let row = measured(&network, small(collective, 3), 10);
            assert_eq!((row.late_starts, row.late_rank), (Some(10), Some(rank as u64)), "{row:?}");
            assert!(row.min_us.unwrap() > known_answer(small(collective, 3)), "{row:?}");
        }
    }
}

#[test]
fn a_rank_behind_a_slow_link_is_named_in_a_broadcast_and_its_descendants_are_not() {
    for far in [None, Some(3), Some(4)] {
        let network = Network { far: far.map(|rank| (rank, 12)), ..Network::default() };
        let row = measured(&network, small(Collective::Bcast, 8), 10);
        assert_eq!(row.late_rank, far.map(|rank| rank as u64), "{row:?}");
    }
}
