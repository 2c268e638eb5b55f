//! What was measured, before any formula is applied.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Conditions, Memory, Samples};

/// What one sample times.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum SampleKind {
    /// Half of one ping-pong exchange.
    #[default]
    HalfRoundTrip,
    /// A whole exchange, read or atomic operation.
    RoundTrip,
    /// One window of a stream. Bandwidth is then the series' figure.
    Window,
    /// One collective or ring step, until its last rank ends.
    Operation,
}

impl SampleKind {
    /// The definition in words, for the test of this name.
    pub fn describe(self, test: &str) -> &'static str {
        let is_ping_ping = || crate::catalog::find(test).is_some_and(|it| it.name == "pingping");
        match self {
            Self::HalfRoundTrip => "half a round trip",
            // Its two messages cross, so a reader must not halve its time.
            Self::RoundTrip if is_ping_ping() => "one message each way at once",
            Self::RoundTrip => "a whole round trip",
            Self::Window => "one window",
            Self::Operation => "one whole operation",
        }
    }
}

/// One test at one size between the same ranks. Text that does not apply is empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Series {
    /// The test's name, such as `latency`, `allreduce` or `osu_bw`.
    pub test: String,
    /// The transport's name.
    pub transport: String,
    /// The operation, such as `send` or `write`.
    pub op: String,
    /// A collective's algorithm.
    pub algorithm: String,
    /// How many ranks took part.
    pub ranks: u32,
    /// The sending host of a pair.
    pub src: String,
    /// The receiving host of a pair.
    pub dst: String,
    /// The message size.
    pub size_bytes: u64,
    /// The kernel release, or releases.
    pub kernel: String,
    /// The device, or devices.
    pub device: String,
    /// The device's firmware.
    pub firmware: String,
    /// The user's label.
    pub label: String,
    /// Messages in a window.
    pub window: Option<u64>,
    /// Messages kept in flight. It may follow the link, so it does not identify the series.
    pub in_flight: Option<u64>,
    /// What one sample times.
    pub sample: SampleKind,
    /// Anything else that defines the figure, such as how a write's arrival was seen.
    pub conditions: Conditions,
    /// Where the buffers are.
    pub memory: Memory,
    /// How payloads were checked.
    pub verify: String,
    /// The most that the links can carry for this test (both ways, if it sends both ways).
    pub line_rate_gbit_s: Option<f64>,
    /// Whether the ranks' means are the only true times, so that the samples are merely counted.
    pub rank_means_only: bool,
}

/// A non-blocking collective's mean times with computation between its start and the wait for it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Overlap {
    /// From the start to the end of the wait.
    pub overall_picos: f64,
    /// The computation.
    pub compute_picos: f64,
    /// How much of the collective the computation hid, from 0 to 1.
    pub hidden_share: f64,
}

/// What arrived during a round.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Payload bytes, counted as the test defines its bandwidth.
    #[serde(with = "crate::wide")]
    pub bytes: u128,
    /// Messages.
    #[serde(with = "crate::wide")]
    pub messages: u128,
}

/// One uninterrupted stretch of measuring a series.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// The durations.
    pub samples: Samples,
    /// When the round began.
    pub started: SystemTime,
    /// The timed part: what `traffic` is divided by.
    pub elapsed: Duration,
    /// Present only if the test measures bandwidth.
    pub traffic: Option<Traffic>,
    /// The traffic of the warm-up, as a share of `traffic`.
    pub warm_up_share: f64,
    /// The warm-up and the timed part together.
    pub loop_time: Option<Duration>,
    /// What each port that counts its data sent and received meanwhile.
    pub port_bytes: Vec<u64>,
    /// Messages that never arrived, on a transport that may lose them.
    pub lost: Option<u64>,
    /// CPU time over wall time; 1.0 is one busy core.
    pub cpu_share: Option<f64>,
    /// Growth of error, retry and congestion counters, by name; `None` if it is unknown.
    pub counters: BTreeMap<String, Option<u64>>,
    /// For a probe under load: the same probe with the load off.
    pub idle: Option<Samples>,
    /// For collectives and rings: each rank's own mean time.
    pub rank_mean_picos: Vec<f64>,
    /// A rank that was consistently late in this round.
    pub late_rank: Option<u32>,
    /// With a common start: the iterations in which a rank missed it.
    pub late_starts: Option<u64>,
    /// With a common start: the most by which a rank's clock was found wrong.
    pub clock_error_picos: Option<f64>,
    /// For a non-blocking collective.
    pub overlap: Option<Overlap>,
}

impl Round {
    /// Adds to the growth of its counters.
    pub fn count(&mut self, counters: &BTreeMap<String, Option<u64>>) {
        for (name, growth) in counters {
            let total = self.counters.entry(name.clone()).or_insert(Some(0));
            *total = total.zip(*growth).map(|(total, growth)| total.saturating_add(growth));
        }
    }

    /// A round that starts now, with nothing but its samples.
    pub fn new(samples: Samples) -> Self {
        Self {
            samples,
            started: SystemTime::now(),
            elapsed: Duration::ZERO,
            traffic: None,
            warm_up_share: 0.0,
            loop_time: None,
            port_bytes: Vec::new(),
            lost: None,
            cpu_share: None,
            counters: BTreeMap::new(),
            idle: None,
            rank_mean_picos: Vec::new(),
            late_rank: None,
            late_starts: None,
            clock_error_picos: None,
            overlap: None,
        }
    }
}
