//! Times schedules on a model of RC, to check the sizes at which `auto` changes algorithm.
//!
//! Each rank has a port of 200 Gb/s each way, 1 us from every other, on a fabric that never blocks.

use fabbench_fabric::collective::credited::eager_bytes;
use fabbench_fabric::collective::{Algorithm, Call, Collective, Schedule, Step};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

/// Times are in picoseconds.
const LATENCY: u64 = 1_000_000;
/// Of the CPU, to post a message or to take in one that has arrived.
const PER_MESSAGE: u64 = 100_000;
const WIRE_PER_BYTE: u64 = 40;
const COPY_PER_BYTE: u64 = 50;
const REDUCE_PER_BYTE: u64 = 70;

/// A rank, and the number of one of its steps.
type Post = (usize, usize);
/// Posts, and when each was made.
type Unmatched = VecDeque<(Post, u64)>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Run(usize),
    /// A send's data can leave.
    Transmit(Post),
}

#[derive(Default)]
struct Rank {
    steps: Vec<Step>,
    eager_bytes: usize,
    next: usize,
    time: u64,
    /// When its port is free to send, and to receive.
    port: [u64; 2],
}

#[derive(Default)]
struct Model {
    ranks: Vec<Rank>,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// By sender and receiver: the sends, and the receives, that have no match yet.
    unmatched: HashMap<(usize, usize), [Unmatched; 2]>,
    /// The send that each receive has met.
    sources: HashMap<Post, Post>,
    arrivals: HashMap<Post, u64>,
}

/// The time until the last rank ends.
fn time(call: &Call, algorithm: Algorithm) -> u64 {
    let mut model = Model::default();
    for rank in 0..call.ranks {
        let schedule = Schedule::new(call, algorithm, rank).unwrap();
        // A job also has the links of a barrier.
        let links = schedule.peers().len().max(2 * call.ranks.ilog2() as usize);
        let (steps, eager_bytes) = (schedule.steps().into(), eager_bytes(links));
        model.ranks.push(Rank { steps, eager_bytes, ..Rank::default() });
        model.events.push(Reverse((0, Event::Run(rank))));
    }
    while let Some(Reverse((now, event))) = model.events.pop() {
        match event {
            Event::Run(rank) => while model.step(rank).is_some() {},
            Event::Transmit(send) => model.transmit(send, now),
        }
    }
    assert!(model.ranks.iter().all(|rank| rank.next == rank.steps.len()));
    model.ranks.iter().map(|rank| rank.time).max().unwrap()
}

impl Model {
    /// A send's receiver, its bytes, and whether it is eager.
    fn message(&self, (rank, step): Post) -> (usize, u64, bool) {
        let Step::Send { peer, len, .. } = self.ranks[rank].steps[step] else { unreachable!() };
        (peer, len as u64, len <= self.ranks[rank].eager_bytes.min(self.ranks[peer].eager_bytes))
    }

    fn transmit(&mut self, send: Post, now: u64) {
        let (peer, len, _) = self.message(send);
        let (out, wire) = (now.max(self.ranks[send.0].port[0]), len * WIRE_PER_BYTE);
        let end = out.max(self.ranks[peer].port[1]) + wire;
        (self.ranks[send.0].port[0], self.ranks[peer].port[1]) = (out + wire, end);
        self.arrivals.insert(send, end + LATENCY);
        self.events.extend([send.0, peer].map(|rank| Reverse((now, Event::Run(rank)))));
    }

    /// Returns `None` if the rank must wait, or has ended.
    fn step(&mut self, rank: usize) -> Option<()> {
        let Rank { next, time, .. } = self.ranks[rank];
        self.ranks[rank].time = match *self.ranks[rank].steps.get(next)? {
            Step::Send { peer, .. } => {
                let (_, len, eager) = self.message((rank, next));
                let posted = time + PER_MESSAGE + if eager { len * COPY_PER_BYTE } else { 0 };
                self.events
                    .extend(eager.then_some(Reverse((posted, Event::Transmit((rank, next))))));
                self.post((rank, peer), 0, (rank, next), posted)
            }
            Step::Receive { peer, .. } => {
                self.post((peer, rank), 1, (rank, next), time + PER_MESSAGE)
            }
            Step::AwaitSend { post, .. } if self.message((rank, post)).2 => time,
            Step::AwaitSend { post, .. } => time.max(self.arrivals.get(&(rank, post))? + LATENCY),
            Step::AwaitReceive { post, .. } => {
                let send = *self.sources.get(&(rank, post))?;
                let (_, len, eager) = self.message(send);
                let copy = if eager { len * COPY_PER_BYTE } else { 0 };
                time.max(*self.arrivals.get(&send)?) + PER_MESSAGE + copy
            }
            Step::Copy { len, .. } => time + len as u64 * COPY_PER_BYTE,
            Step::Reduce { len, .. } => time + len as u64 * REDUCE_PER_BYTE,
        };
        self.ranks[rank].next += 1;
        Some(())
    }

    /// A large message leaves once the notice of its receive has come.
    fn post(&mut self, ends: (usize, usize), side: usize, post: Post, time: u64) -> u64 {
        let sides = self.unmatched.entry(ends).or_default();
        sides[side].push_back((post, time));
        if sides.iter().all(|side| !side.is_empty()) {
            let [(send, sent), (receive, ready)] =
                sides.each_mut().map(|it| it.pop_front().unwrap());
            self.sources.insert(receive, send);
            if !self.message(send).2 {
                self.events.push(Reverse((sent.max(ready + LATENCY), Event::Transmit(send))));
            }
        }
        time
    }
}

#[test]
fn the_model_gives_known_answers() {
    let bcast = |size| time(&Call::new(Collective::Bcast, 2, size), Algorithm::Binomial);
    assert_eq!(bcast(1000), LATENCY + 2 * PER_MESSAGE + 1000 * (2 * COPY_PER_BYTE + WIRE_PER_BYTE));
    assert_eq!(bcast(1 << 20), 3 * LATENCY + PER_MESSAGE + (WIRE_PER_BYTE << 20));
}

/// With `--nocapture`, this prints the best algorithm at each size, and `auto`'s time over it.
fn assert_auto_is_near_the_best(rank_counts: &[usize]) {
    let mut ratios = Vec::new();
    for collective in Collective::ALL {
        for &ranks in rank_counts {
            print!("\n{collective:?} on {ranks}:");
            for size in (3..=22).map(|power| 1 << power) {
                let call = Call::new(collective, ranks, size);
                let times = Algorithm::of(collective).map(|it| (time(&call, it), it.name()));
                let (least, best) = times.min().unwrap();
                let ratio = time(&call, Algorithm::auto(&call)) as f64 / least as f64;
                print!(
                    " {}{}",
                    &best[..2],
                    if ratio > 1.05 { format!("({ratio:.1})") } else { String::new() }
                );
                ratios.push((ratio, call));
            }
        }
    }
    let mean = ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64;
    let (worst, call) = ratios.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    println!("\nmean {:.3}, worst {worst:.2} in {call:?}", mean.exp());
    assert!(mean.exp() < 1.02 && worst < 1.5);
}

#[test]
fn auto_is_near_the_best_algorithm() {
    assert_auto_is_near_the_best(&[2, 3, 4, 6, 8, 12, 16]);
}

#[test]
#[ignore = "long: every algorithm at every size on many ranks"]
fn auto_is_near_the_best_algorithm_on_many_ranks() {
    assert_auto_is_near_the_best(&[24, 32, 48, 64, 100, 128]);
}
