//! What is measured, on which link, and what comes back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What is measured on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// Gb/s from the first host to the second.
    OneWay,
    /// Gb/s of both directions at once.
    TwoWay,
    /// The median of half a round trip, in microseconds.
    Latency,
    /// The 99th percentile from the same measurement.
    Tail,
    /// Both directions, with every byte checked.
    Integrity,
    /// Both directions, between the two halves of the cluster.
    Bisection,
}

impl Metric {
    /// Whether less is better.
    pub fn is_latency(self) -> bool {
        matches!(self, Self::Latency | Self::Tail)
    }

    /// The share of its rate that a stream must reach, if one direction must reach `percent`.
    /// Acknowledgements and PCIe's own traffic cost a two-way stream more, so its margin doubles.
    pub(crate) fn least_share(self, percent: f64) -> f64 {
        let ways = if self == Self::OneWay { 1.0 } else { 2.0 };
        (1.0 - ways * (1.0 - percent / 100.0)).max(0.0)
    }

    pub(crate) fn is_directed(self) -> bool {
        self == Self::OneWay
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::OneWay => "one-way bandwidth",
            Self::TwoWay => "two-way bandwidth",
            Self::Latency => "median latency",
            Self::Tail => "p99 latency",
            Self::Integrity => "data check",
            Self::Bisection => "bisection bandwidth",
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        if self.is_latency() { "us" } else { "Gb/s" }
    }

    pub(crate) fn show(self, value: f64) -> String {
        format!("{} {}", fabbench_results::text::figure(value), self.unit())
    }
}

/// Two hosts on a rail. Where direction does not matter, the lower number comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link {
    /// The rail.
    pub rail: usize,
    /// The host that sends, or that starts the exchange.
    pub from: usize,
    /// The other host.
    pub to: usize,
}

impl Link {
    /// The other direction.
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    /// Whether a host is at either end.
    pub fn touches(self, host: usize) -> bool {
        self.from == host || self.to == host
    }

    pub(crate) fn unordered(self) -> Self {
        self.min(self.reversed())
    }

    /// The form under which a metric is stored.
    pub(crate) fn for_metric(self, metric: Metric) -> Self {
        if metric.is_directed() { self } else { self.unordered() }
    }
}

/// Why a link is measured, and what else runs meanwhile. The aliases are the names in format 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The first pass, while all other hosts send too.
    #[serde(alias = "company")]
    FirstPass,
    /// A retest, while at most a quarter of the hosts send.
    #[serde(alias = "thinned")]
    GroupRetest,
    /// A retest on an idle fabric.
    #[serde(alias = "alone")]
    Retest,
    /// A good link on an idle fabric, to show what the others could reach.
    #[serde(alias = "control")]
    Reference,
    /// A link on an idle fabric, to see how it does now. Its earlier figures stay as they are.
    Recheck,
    /// An interval of a soak.
    Soak,
}

/// A change to the way that data is sent, which is tried before a link is failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tuning {
    /// Sends, with the user's options.
    #[default]
    Default,
    /// Sends, with PCIe relaxed ordering turned off.
    StrictOrdering,
    /// RDMA writes on several queue pairs.
    Writes,
}

impl Tuning {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Default => "sends",
            Self::StrictOrdering => "PCIe relaxed ordering turned off",
            Self::Writes => "RDMA writes on several queue pairs",
        }
    }
}

/// One measurement of several links at once. No port is in two of them.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// What to measure.
    pub metric: Metric,
    /// Why.
    pub stage: Stage,
    /// How to send.
    pub tuning: Tuning,
    /// Which of each link's [flow labels](crate::Plan::flow_label) to use, from 0 for its usual one.
    /// With `None`, each queue pair takes a path at random.
    pub path: Option<u8>,
    /// Whether the figures of each pair's rails will be added up.
    pub all_rails: bool,
    /// Whether the first end of each link has its messages on its GPU, if it has one; and the second.
    pub gpus: [bool; 2],
    /// For about how long.
    pub time: Duration,
}

/// How one measurement ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    /// Gb/s.
    Bandwidth(f64),
    /// The median and the 99th percentile, in microseconds.
    Latency(f64, f64),
    /// The link did not come up, stalled or gave an error.
    Broken(String),
    /// Wrong data arrived on this link, in its direction.
    Corrupt(Link, String),
}

impl Reading {
    pub(crate) fn figure(&self, metric: Metric) -> Option<f64> {
        match *self {
            Self::Latency(_, tail) if metric == Metric::Tail => Some(tail),
            Self::Latency(figure, _) | Self::Bandwidth(figure) => Some(figure),
            Self::Broken(_) | Self::Corrupt(..) => None,
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        matches!(self, Self::Broken(_))
    }
}

/// What a backend reports of one link.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// The figure, or what went wrong.
    pub reading: Reading,
    /// The longest time that one window of messages took. A transport that sends lost packets
    /// again reports no error for an outage, so only this shows it.
    pub longest_wait: Duration,
}

impl From<Reading> for Measurement {
    fn from(reading: Reading) -> Self {
        Self { reading, longest_wait: Duration::ZERO }
    }
}
