//! What the launcher asks of a rank in a point-to-point test, and what it gets back.

use crate::catalog::{Op, Pattern};
use crate::measure::payload::Verify;
use crate::transport::Config;
use fabbench_results::{Condition, Conditions, Samples};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What happens to buffers around each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handling {
    pub verify: Verify,
    pub touch: bool,
    /// Bytes to rotate through, so that messages miss the cache. With 0, one place is reused.
    pub cold_bytes: usize,
    /// Chosen for each test, so a plan does not record it.
    #[serde(default, skip_serializing_if = "Addresses::is_same")]
    pub addresses: Addresses,
}

/// Where the small messages of a window lie, unless each needs a place of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Addresses {
    /// At one address, as in OSU and IMB.
    #[default]
    Same,
    /// End to end, as in OSU's one-sided tests.
    Apart,
    /// Stepping through a page, as in perftest. Adapters are slower when they hit one cache line.
    Stepped,
    /// The same, using each address equally often, so that the results of atomics are known.
    SteppedEvenly,
}

impl Addresses {
    fn is_same(&self) -> bool {
        *self == Self::Same
    }
}

impl Handling {
    /// Whether the timed loop itself writes and reads the messages.
    pub fn touches_data(self) -> bool {
        self.touch || self.verify == Verify::All
    }

    /// What it adds to a series. `by_shm` if the messages are copies within a host.
    pub fn conditions(self, by_shm: bool) -> Conditions {
        let (mut conditions, cold) = (Conditions::default(), self.cold_bytes > 0);
        conditions.insert_if(by_shm && !self.touches_data() && !cold, Condition::CacheResident);
        conditions.insert_if(self.touch, Condition::BuffersTouched);
        conditions.insert_if(cold, Condition::ColdCache);
        conditions
    }
}

/// One rank's role in a test.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub pattern: Pattern,
    /// Whether it starts the exchanges and times them.
    pub leads: bool,
    /// One partner, except for the target of an incast.
    pub partners: Vec<usize>,
    /// Leading ranks form a tree, over which they start and end a round together.
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    /// For the rank that times a loaded test: the ranks that lead the load.
    pub load_leaders: Vec<usize>,
    /// For a rank that carries load: the rank that times the test.
    pub load_for: Option<usize>,
}

impl Role {
    /// For each partner: the buffers that this rank posts from, and those that the partner reaches.
    pub fn buffers(&self, op: Op, handling: Handling) -> (usize, usize) {
        let one_way = self.pattern.is_one_way(op);
        let turns = if handling.touches_data() && !op.fetches() { 2 } else { 1 };
        (usize::from(self.leads || !one_way), if self.leads && one_way { 0 } else { turns })
    }
}

/// The first request of a test: connect, and keep these settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub transport: Config,
    /// Whether a receive must be posted while the previous message is still being handled.
    pub posts_receives_early: bool,
    pub role: Role,
    pub op: Op,
    pub handling: Handling,
    /// Between the intended starts of paced exchanges.
    pub interval: Duration,
}

/// One round at one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub size: usize,
    /// Messages in a window.
    pub window: u64,
    /// Windows in flight.
    pub depth: u64,
    /// Untimed windows; at least 1.
    pub warm_up: u64,
    pub samples: u64,
    /// New in each step, so that an earlier step's data never passes.
    pub seed: u64,
    /// The size of each buffer; the same in all steps of a test.
    pub capacity: usize,
    /// Whether the load of a loaded test runs.
    pub loaded: bool,
}

/// One rank's figures from one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PairReply {
    /// From leading ranks only.
    pub timing: Option<Timing>,
    /// For datagrams: timed messages that were sent to this rank and never came.
    pub lost: Option<u64>,
    /// How a write's arrival was seen.
    pub arrival: Option<Condition>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub samples: Samples,
    /// Until this pair's data had arrived.
    pub elapsed: Duration,
    /// At the root of the tree: until every pair's had.
    pub until_all: Duration,
}
