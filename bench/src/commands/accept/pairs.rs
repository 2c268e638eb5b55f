//! One measurement of several independent pairs at once: connect, find each pair's pace, measure,
//! disconnect.

use crate::benchmarks::pair::{figures, roles};
use crate::catalog;
use crate::cli::Verify;
use crate::control::{Mishap, Phase};
use crate::exit::Failure;
use crate::job::{Connected, Crew};
use crate::measure::layout::Layout;
use crate::protocol::pair::{Addresses, Handling, Op, Outcome, Part, Setup, Step};
use crate::transport::{Fabric, Needs};
use fabbench_accept::{Batch, Metric};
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
    /// Opens the transport with no peer, and describes it.
    Open(Fabric),
    Pair(Box<Setup>),
}

/// A rank's transport. libfabric may fall back to sockets only where `--provider` names them.
pub fn fabric(crew: &Crew, rank: usize, needs: Needs) -> Fabric {
    let mut fabric = crew.fabric(rank, needs);
    if let Fabric::Ofi(config) = &mut fabric {
        config.refuse_sockets = config.provider.is_none();
    }
    fabric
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
    order: Batch,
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
        order: Batch,
        fast: bool,
        crowded: bool,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let stream = if fast { LARGE } else { SMALL };
        let (name, (size, window)) = match order.metric {
            Metric::Latency | Metric::Tail => ("latency", (8, 1)),
            Metric::OneWay => ("bw", stream),
            Metric::TwoWay | Metric::Integrity | Metric::Bisection => ("bibw", stream),
        };
        let test = catalog::Test::find(name).map_err(Failure::incomplete)?;
        let verify = if order.metric == Metric::Integrity { Verify::All } else { Verify::Ends };
        let handling = Handling { verify, touch: false, cold_bytes: 0, addresses: Addresses::Same };
        let depth = if handling.hands_on() { 1 } else { test.depth() };
        let least_samples =
            if order.metric.is_latency() && !crowded { LEAST_EXCHANGES } else { LEAST_SAMPLES };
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
            parts: roles::pairs(self.test.pattern, &[ranks]),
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
            let mut fabric = fabric(crew, *rank, needs);
            if let Fabric::Rc(config) = &mut fabric {
                config.relaxed_ordering |= self.order.relaxed_ordering;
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
        let replied = ask::<Outcome, _>(crew, &phase, unfinished, |_, pair, _| Some(step(pair)))?;
        let rounds = replied.into_iter().map(|(pair, outcomes)| {
            let round = figures::round(&self.test, Op::Send, &step(pair), &outcomes);
            (pair, round)
        });
        self.settle(rounds.collect(), probing);
        Ok(())
    }

    /// Ends the pairs whose rounds count, and gives the others their next counts. The bisection's
    /// rates are added up, so they must all come from one step.
    fn settle(&self, rounds: Vec<(&mut Pair, Round)>, probing: bool) {
        let shortfall = |round: &Round| {
            self.order.time.div_duration_f64(round.elapsed.max(Duration::from_nanos(1)))
        };
        let counts = |round: &Round| !probing && shortfall(round) <= 2.0;
        let held = self.order.metric == Metric::Bisection
            && !rounds.iter().all(|(_, round)| counts(round));
        for (pair, round) in rounds {
            if counts(&round) && !held {
                pair.ending = Some(Ok(round));
            } else {
                // Counts never fall, so the steps come to an end.
                let wanted = (pair.samples as f64 * shortfall(&round)).ceil() as u64;
                pair.samples = wanted.clamp(pair.samples, pair.samples.saturating_mul(GROWTH));
            }
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use fabbench_accept::Stage;
    use fabbench_results::Recorder;

    /// Each pair's next count, or `None` if it has ended, after a step of 100 samples.
    fn settled(test: Metric, milliseconds: [u64; 2]) -> [Option<u64>; 2] {
        let (setting, time) = (Stage::FirstPass, Duration::from_secs(1));
        let order =
            Batch { metric: test, stage: setting, relaxed_ordering: false, all_rails: false, time };
        let mut pairs = [(); 2].map(|()| Pair { parts: Vec::new(), samples: 100, ending: None });
        let rounds = milliseconds.map(|elapsed| Round {
            elapsed: Duration::from_millis(elapsed),
            ..Round::new(Recorder::new().samples())
        });
        let bout = Bout::new(order, true, false, time).unwrap();
        bout.settle(pairs.iter_mut().zip(rounds).collect(), false);
        pairs.map(|pair| pair.ending.is_none().then_some(pair.samples))
    }

    #[test]
    fn no_pair_of_the_bisection_is_measured_after_another_has_stopped() {
        assert_eq!(settled(Metric::TwoWay, [500, 250]), [None, Some(400)]);
        assert_eq!(settled(Metric::Bisection, [500, 250]), [Some(200), Some(400)]);
        assert_eq!(settled(Metric::Bisection, [500, 2000]), [None, None]);
    }
}
