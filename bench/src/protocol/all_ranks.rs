//! What the launcher and the ranks say to each other.
//!
//! The requests of one test are: its work, answered by a [`Demand`]; a [`Setup`], answered once
//! connected; any number of [`Step`]s, each answered by a [`Timing`] and its costs; and then no step.
//! No setup ends the test early.

use crate::transport::Fabric;
use fabbench_fabric::shm;
use fabbench_results::{Round, Samples};
use serde::{Deserialize, Serialize};

/// What a test takes on one rank.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Demand {
    pub buffer_bytes: usize,
    pub largest_message: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub fabric: Fabric,
    /// The ranks to reach through shared memory in place of the fabric.
    pub neighbours: Vec<usize>,
    pub shm: shm::Config,
}

/// One run of the timed loop.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step<W> {
    pub work: W,
    /// At least 1.
    pub warm_up: u64,
    pub samples: u64,
    /// New in each step, so that an earlier step's data never passes.
    pub seed: u64,
    pub read_counters: bool,
}

/// One rank's times in one step.
#[derive(Debug, Serialize, Deserialize)]
pub struct Timing {
    /// The sum of its own iterations.
    pub own_nanos: u64,
    /// From the first iteration to the last, with all that lies between them.
    pub wall_nanos: u64,
    /// From rank 0 only.
    pub standings: Option<Standings>,
}

/// How the ranks compared, iteration by iteration.
#[derive(Debug, Serialize, Deserialize)]
pub struct Standings {
    /// The slowest rank's time in each iteration.
    pub slowest: Samples,
    /// For each rank, the iterations in which it took longest.
    pub times_slowest: Vec<u64>,
    /// For each rank, the iterations in which it was quickest.
    pub times_quickest: Vec<u64>,
}

/// All ranks' times in one step.
#[derive(Debug)]
pub struct Figures {
    pub standings: Standings,
    /// For each rank, the sum of its own iterations.
    pub own_nanos: Vec<u64>,
}

impl Figures {
    pub fn of(timings: Vec<Timing>) -> Option<Self> {
        let own_nanos = timings.iter().map(|timing| timing.own_nanos).collect();
        Some(Self { standings: timings.into_iter().next()?.standings?, own_nanos })
    }

    /// A round with the samples and each rank's mean, a sample being an iteration over `divisor`.
    pub fn into_round(self, divisor: u64) -> Round {
        let count = (self.standings.slowest.count() * divisor) as f64;
        let means = self.own_nanos.iter().map(|&nanos| nanos as f64 * 1e3 / count);
        Round { rank_mean_picos: means.collect(), ..Round::new(self.standings.slowest) }
    }
}
