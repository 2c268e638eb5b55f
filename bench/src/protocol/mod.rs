//! Every message between the launcher and a rank.
//!
//! The launcher sends a [`Request`], and the rank answers with the [`Reply`] of the same name or
//! with an error. Mail between ranks does not pass the launcher, and is not part of this protocol.

pub mod all_ranks;
pub mod pair;
pub mod probe;

use crate::measure::meter::Costs;
use crate::measure::timer::ClockFacts;
use crate::transport::Config;
use fabbench_fabric::gpu::{Api, GpuId, GpuInfo};
use fabbench_fabric::psm2::Environment;
use fabbench_fabric::{Description, ErrorKind, conformance};
use fabbench_inventory::{Counters, Inventory};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// The body of a request, which fixes the type of its reply.
pub trait Call: Into<Request> {
    type Reply;

    /// `None` if `reply` answers another kind of request.
    fn open(reply: Reply) -> Option<Self::Reply>;
}

macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident($body:ty) -> $reply:ty;)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum Request {
            $($(#[$doc])* $name(Box<$body>),)*
        }

        #[derive(Serialize, Deserialize)]
        pub enum Reply {
            $($name(Box<$reply>),)*
        }

        $(
            impl From<$body> for Request {
                fn from(body: $body) -> Self {
                    Self::$name(body.into())
                }
            }

            impl Call for $body {
                type Reply = $reply;

                fn open(reply: Reply) -> Option<$reply> {
                    if let Reply::$name(reply) = reply { Some(*reply) } else { None }
                }
            }
        )*
    };
}

requests! {
    Survey(TakeSurvey) -> Survey;
    StartMpi(StartMpi) -> ();
    FinishMpi(FinishMpi) -> ();
    ListGpus(ListGpus) -> Vec<GpuInfo>;
    TryGpuMemory(TryGpuMemory) -> ();
    ReadCounters(ReadCounters) -> Counters;
    Examine(probe::Examine) -> fabbench_doctor::Host;
    Reach(probe::Reach) -> Vec<(usize, probe::EndResult)>;
    ConnectPair(pair::Setup) -> Connected;
    StepPair(pair::Step) -> (pair::PairReply, Costs);
    /// Comes before `ConnectAllRanks`.
    PlanAllRanks(all_ranks::Plan) -> all_ranks::Demand;
    ConnectAllRanks(all_ranks::Setup) -> Connected;
    StepAllRanks(all_ranks::Step) -> (all_ranks::Timing, Costs);
    ConnectChecks(ConnectChecks) -> Connected;
    ListChecks(ListChecks) -> Vec<String>;
    RunCheck(RunCheck) -> conformance::Outcome;
    Disconnect(Disconnect) -> ();
}

/// From the launcher to a rank.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Comes first, with `--timeout`.
    Begin(Duration),
    /// Sets the variables that the transport's library reads. Comes before `Assign`.
    SetEnvironment(Environment),
    /// Holds from the next request on.
    Assign(Assignment),
    /// Mail passes only between ranks whose requests have the same number. Numbers grow.
    Request(u64, Request),
    /// A rank that owes a reply answers with [`Report::Pong`].
    Ping,
    /// Ends the current request and closes the connection. Answered with [`Report::Cancelled`].
    Cancel,
}

/// From a rank to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Reply(Reply),
    /// The request has failed, and the rank closes its connection.
    Failed(RankError),
    /// `progress` changes whenever the rank completes something.
    Pong {
        progress: u64,
        awaiting_mail: bool,
    },
    Cancelled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankError {
    pub kind: ErrorKind,
    pub message: String,
}

impl RankError {
    /// Whether the request itself asked for something that the device lacks.
    pub fn is_refusal(&self) -> bool {
        matches!(self.kind, ErrorKind::Unsupported | ErrorKind::InvalidInput)
    }
}

/// Where a rank runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Affinity {
    pub cpu: Option<usize>,
    /// Whether it shares CPUs with other ranks, so that it must yield while it waits.
    pub oversubscribed: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Assignment {
    pub affinity: Affinity,
    /// One rank for each port reads that port's counters around each step.
    pub reads_counters: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TakeSurvey;

/// What a rank finds when it starts.
#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    /// From the first rank of each host only.
    pub inventory: Option<Box<Inventory>>,
    /// The CPUs that this rank may use, before any pinning. Empty if the kernel does not say.
    pub allowed_cpus: Vec<usize>,
    pub memory_bytes: u64,
    /// What a batch job or a container allows.
    pub memory_limit: Option<u64>,
}

/// Loads a GPU driver.
#[derive(Serialize, Deserialize)]
pub struct ListGpus(pub Api);

/// Allocates memory on a GPU, and frees it.
#[derive(Serialize, Deserialize)]
pub struct TryGpuMemory {
    pub gpu: GpuId,
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub struct StartMpi {
    pub library: Option<PathBuf>,
    pub ranks: usize,
}

#[derive(Serialize, Deserialize)]
pub struct FinishMpi;

#[derive(Serialize, Deserialize)]
pub struct ReadCounters {
    pub device: String,
    pub port: u8,
}

/// Opens a transport for the conformance checks. Without a peer, it only proves that it opens.
#[derive(Serialize, Deserialize)]
pub struct ConnectChecks {
    pub transport: Config,
    pub with_peer: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Connected {
    pub description: Description,
    pub clock: ClockFacts,
}

#[derive(Serialize, Deserialize)]
pub struct ListChecks;

/// Runs the check that has this place in the list.
#[derive(Serialize, Deserialize)]
pub struct RunCheck(pub usize);

#[derive(Serialize, Deserialize)]
pub struct Disconnect;
