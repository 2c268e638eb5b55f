//! One measurement of several independent pairs at once: connect, find each pair's pace, measure,
//! disconnect.

use crate::control::{Mishap, Phase};
use crate::crew::{Connected, Crew};
use crate::exit::Failure;
use crate::fabric::{Fabric, Needs};
use crate::options::Verify;
use crate::p2p::catalog;
use crate::p2p::layout::Layout;
use crate::p2p::protocol::{Handling, Op, Outcome, Part, Setup, Step};
use crate::p2p::{cast, figures};
use fabbench_accept::{Order, Test};
use fabbench_results::Round;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// (size, window) that fill an adapter's link.
const LARGE: (usize, u64) = (512 << 10, 4);
/// For slow or unknown links, where a large window would outlast a whole measurement.
const SMALL: (usize, u64) = (64 << 10, 2);
const LEAST_SAMPLES: u64 = 2;
/// Enough for a 99th percentile.
const LEAST_EXCHANGES: u64 = 200;
/// The most by which a step may outnumber the one before.
const GROWTH: u64 = 256;

/// The first request of a rank's turn.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Of this device and port.
    Counters(String, u8),
    Pair(Box<Setup>),
}

/// A pair's round, or what went wrong.
pub type Ending = Result<Round, Mishap>;

pub struct Bout {
    pub test: catalog::Test,
    pub handling: Handling,
    pub size: usize,
    pub window: u64,
    depth: u64,
    least_samples: u64,
    order: Order,
    timeout: Duration,
}

/// One pair on its way through a bout.
struct Pair {
    parts: Vec<(usize, Part)>,
    samples: u64,
    ending: Option<Ending>,
}

impl Bout {
    pub fn new(
        order: Order,
        fast: bool,
        crowded: bool,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let stream = if fast { LARGE } else { SMALL };
        let (name, (size, window)) = match order.test {
            Test::Latency | Test::Tail => ("latency", (8, 1)),
            Test::OneWay => ("bw", stream),
            Test::TwoWay | Test::Integrity | Test::Bisection => ("bibw", stream),
        };
        let test = catalog::Test::find(name).map_err(Failure::incomplete)?;
        let verify = if order.test == Test::Integrity { Verify::All } else { Verify::Ends };
        let handling = Handling { verify, touch: false, cold_bytes: 0 };
        let depth = if handling.hands_on() { 1 } else { test.depth() };
        let least_samples =
            if order.test.is_latency() && !crowded { LEAST_EXCHANGES } else { LEAST_SAMPLES };
        Ok(Self { test, handling, size, window, depth, least_samples, order, timeout })
    }

    /// Measures from the first rank of each pair to the second. `seed` counts the job's steps.
    pub fn run(
        &self,
        crew: &mut Crew,
        ranks: &[(usize, usize)],
        seed: &mut u64,
    ) -> Result<Vec<Ending>, Failure> {
        let pair = |&ranks| Pair {
            parts: cast::pairs(self.test.pattern, &[ranks]),
            samples: self.least_samples,
            ending: None,
        };
        let mut pairs = Vec::from_iter(ranks.iter().map(pair));
        self.connect(crew, &mut pairs)?;
        let mut probing = true;
        while pairs.iter().any(|pair| pair.ending.is_none()) {
            *seed += 1;
            self.step(crew, &mut pairs, *seed, std::mem::take(&mut probing))?;
        }
        let connected = pairs.iter_mut().filter(|pair| matches!(pair.ending, Some(Ok(_))));
        ask::<(), _>(crew, &Phase::new("disconnecting"), connected.collect(), |_, _, _| {
            None::<Step>
        })?;
        Ok(pairs.into_iter().filter_map(|pair| pair.ending).collect())
    }

    fn connect(&self, crew: &mut Crew, pairs: &mut [Pair]) -> Result<(), Failure> {
        // Longer than the ranks' own deadlines, since they can say more about the cause.
        let phase = Phase { doing: "connecting".to_owned(), patience: self.timeout.mul_f64(1.25) };
        let needs =
            Needs { buffer_bytes: 3 * self.capacity(), in_flight: self.window * self.depth };
        let request = |crew: &Crew, _: &Pair, (rank, part): &(usize, Part)| {
            let mut fabric = crew.fabric(*rank, needs);
            if let Fabric::Rc(config) = &mut fabric {
                config.relaxed_ordering |= self.order.relaxed;
            }
            let (part, handling) = (part.clone(), self.handling);
            Request::Pair(Box::new(Setup {
                fabric,
                part,
                op: Op::Send,
                handling,
                interval: Duration::ZERO,
            }))
        };
        for (pair, replies) in
            ask::<Connected, _>(crew, &phase, pairs.iter_mut().collect(), request)?
        {
            pair.parts
                .iter()
                .zip(replies)
                .for_each(|((rank, _), reply)| crew.note_connected(*rank, reply));
        }
        Ok(())
    }

    /// Each pair takes its own count, so that a slow one holds nobody up. A step that lasts at
    /// least half the time asked for is the measurement; shorter ones only set the next count.
    fn step(
        &self,
        crew: &mut Crew,
        pairs: &mut [Pair],
        seed: u64,
        probing: bool,
    ) -> Result<(), Failure> {
        let step = |pair: &Pair| Step {
            size: self.size,
            window: self.window,
            depth: self.depth,
            warm_up: pair.samples.div_ceil(10),
            samples: pair.samples,
            seed,
            capacity: self.capacity(),
            read_counters: false,
            loaded: false,
        };
        let phase = Phase::new(format!("measuring {}", self.test.name));
        let unfinished = pairs.iter_mut().filter(|pair| pair.ending.is_none()).collect();
        for (pair, outcomes) in
            ask::<Outcome, _>(crew, &phase, unfinished, |_, pair, _| Some(step(pair)))?
        {
            let round = figures::round(&self.test, Op::Send, &step(pair), &outcomes);
            let shortfall =
                self.order.time.div_duration_f64(round.elapsed.max(Duration::from_nanos(1)));
            if shortfall <= 2.0 && !probing {
                pair.ending = Some(Ok(round));
            } else {
                let wanted = (pair.samples as f64 * shortfall).ceil() as u64;
                pair.samples =
                    wanted.clamp(self.least_samples, pair.samples.saturating_mul(GROWTH));
            }
        }
        Ok(())
    }

    fn capacity(&self) -> usize {
        Layout::new(self.size, self.window, self.handling).capacity(self.handling)
    }
}

/// Asks both ranks of each pair. Returns the pairs that replied; the others have ended.
fn ask<'a, A: DeserializeOwned, Q: Serialize>(
    crew: &mut Crew,
    phase: &Phase,
    pairs: Vec<&'a mut Pair>,
    request: impl Fn(&Crew, &Pair, &(usize, Part)) -> Q,
) -> Result<Vec<(&'a mut Pair, Vec<A>)>, Failure> {
    let group = |pair: &Pair| {
        Vec::from_iter(pair.parts.iter().map(|part| (part.0, request(crew, pair, part))))
    };
    let groups = Vec::from_iter(pairs.iter().map(|pair| group(pair)));
    let mut replied = Vec::new();
    for (pair, replies) in pairs.into_iter().zip(crew.session.ask_groups(phase, &groups)?) {
        match replies {
            Ok(replies) => replied.push((pair, replies)),
            Err(mishap) => pair.ending = Some(Err(mishap)),
        }
    }
    Ok(replied)
}
