//! The messages of a test in which all ranks work together.

use super::pair::Handling;
use crate::catalog::exchange::ExchangePattern;
use crate::measure::payload::Verify;
use crate::transport::Config;
use fabbench_fabric::collective::{Algorithm, Call, Collective};
use fabbench_fabric::{mpi, shm};
use fabbench_results::Samples;
use serde::{Deserialize, Serialize};

/// One collective call, by one algorithm.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operation {
    #[serde(flatten)]
    pub call: Call,
    pub algorithm: Algorithm,
    pub method: Method,
    pub verify: Verify,
}

/// How a collective is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// From an instant that the ranks agree on, until the last of them ends.
    CommonStart,
    /// Each rank times itself after a barrier, as in OSU and IMB.
    AfterBarrier,
    /// The same with a start and a wait, and then again with computation between the two.
    NonBlocking(OverlapFormula),
    /// Many are queued on a GPU with no wait between, and timed there, as in nccl-tests.
    Queued,
}

/// Whose definition of overlap applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverlapFormula {
    Osu,
    Imb,
}

/// One exchange pattern at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exchange {
    pub pattern: ExchangePattern,
    pub ranks: usize,
    pub size: usize,
    pub handling: Handling,
}

/// What the ranks do for one row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Work {
    Collective(Operation),
    Exchange(Exchange),
}

impl Work {
    /// The size that its row shows.
    pub fn size(&self) -> usize {
        match self {
            Self::Collective(Operation { call, method: Method::Queued, .. }) => call.volume(),
            Self::Collective(operation) => operation.call.size,
            Self::Exchange(exchange) => exchange.size,
        }
    }

    /// The most bytes that one rank moves in an iteration, roughly.
    pub fn volume(&self) -> usize {
        match self {
            Self::Collective(operation) => operation.call.volume(),
            Self::Exchange(exchange) => exchange.size * exchange.pattern.messages(),
        }
    }

    /// The same with messages this many times smaller, which need no more resources than before.
    pub fn shrunk(mut self, factor: usize) -> Self {
        match &mut self {
            Self::Collective(Operation { call, .. }) => {
                // NCCL scatters only equal parts.
                let parts =
                    if call.collective == Collective::ReduceScatter { call.ranks } else { 1 };
                call.size =
                    call.size.div_ceil(factor).next_multiple_of(call.unit() * parts).min(call.size);
            }
            Self::Exchange(exchange) => exchange.size = exchange.size.div_ceil(factor),
        }
        self
    }
}

/// All the work of a test, from which each rank works out its peers and buffers.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub ranks: usize,
    pub works: Vec<Work>,
}

/// What a test takes on one rank.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Demand {
    pub buffer_bytes: usize,
    pub largest_message: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub transport: Config,
    /// The ranks to reach through shared memory in place of the fabric.
    pub neighbours: Vec<usize>,
    pub shm: shm::Config,
    pub mpi_calls: mpi::Calls,
}

/// One run of the timed loop.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step {
    pub work: Work,
    /// At least 1.
    pub warm_up: u64,
    pub samples: u64,
    /// New in each step, so that an earlier step's data never passes.
    pub seed: u64,
}

/// One rank's times in one step.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    /// The sum of its own iterations.
    pub own_nanos: u64,
    /// From the first iteration to the last, with all that lies between them.
    pub wall_nanos: u64,
    /// With a common start: the most by which its clock was found wrong.
    pub clock_error_nanos: Option<f64>,
    pub overlapped: Option<Overlapped>,
    /// From rank 0 only.
    pub extremes: Option<Extremes>,
}

/// The sums over a non-blocking collective's iterations with computation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Overlapped {
    pub overall_nanos: u64,
    pub compute_nanos: u64,
}

/// The slowest and the fastest rank, iteration by iteration.
#[derive(Debug, Serialize, Deserialize)]
pub struct Extremes {
    /// Each iteration's time: the slowest rank's, or from the first start to the last end.
    pub slowest: Samples,
    /// For each rank, the iterations in which it ended last.
    pub times_slowest: Vec<u64>,
    /// For each rank, the iterations in which it was fastest.
    pub times_fastest: Vec<u64>,
    /// For each rank, the iterations that started late with it as the last.
    pub times_started_late: Vec<u64>,
}
