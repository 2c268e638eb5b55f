//! What the launcher and the ranks of a collective test say to each other.
//!
//! The requests of one test are: its [`Work`], answered by a [`Demand`]; a [`Setup`], answered once
//! connected; any number of [`Step`]s, each answered by an [`Outcome`]; and then no step.

use crate::fabric::Fabric;
use crate::meter::Costs;
use crate::options::Verify;
use fabbench_fabric::collective::{Algorithm, Call};
use fabbench_fabric::shm;
use fabbench_results::Samples;
use serde::{Deserialize, Serialize};

/// One call, done one way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    #[serde(flatten)]
    pub call: Call,
    pub algorithm: Algorithm,
}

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
pub struct Step {
    pub work: Work,
    pub warm_up: u64,
    pub samples: u64,
    pub seed: u64,
    pub verify: Verify,
    pub read_counters: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The sum of this rank's own times.
    pub own_nanos: u64,
    /// The timed loop from start to end, with all that lies between the operations.
    pub wall_nanos: u64,
    /// From rank 0 only.
    pub standings: Option<Standings>,
    pub costs: Costs,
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
