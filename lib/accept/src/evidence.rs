//! All that has been measured. Its size depends on the links, never on the time.

use std::collections::BTreeMap;
use std::time::Duration;

use fabbench_inventory::Counters;
use serde::{Deserialize, Serialize};

/// What is measured on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
    /// Both directions, between the halves of the host list.
    Bisection,
}

impl Metric {
    /// Whether less is better.
    pub fn is_latency(self) -> bool {
        matches!(self, Self::Latency | Self::Tail)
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
    /// The host that sends, or leads.
    pub from: usize,
    /// The other.
    pub to: usize,
}

impl Link {
    /// The other direction.
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub(crate) fn unordered(self) -> Self {
        self.min(self.reversed())
    }
}

/// Why a link is measured, and what else runs meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The first pass, with every other host at work.
    #[serde(alias = "company")]
    FirstPass,
    /// A retest, with at most a quarter of the hosts at work.
    #[serde(alias = "thinned")]
    GroupRetest,
    /// A retest on an idle fabric.
    #[serde(alias = "alone")]
    Retest,
    /// A good link on an idle fabric, to show what the others could reach.
    #[serde(alias = "control")]
    Reference,
    /// An interval of a soak.
    Soak,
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

/// One piece of evidence, as the journal keeps it. The aliases are the names in format 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A measurement.
    Measured {
        /// Of what.
        #[serde(alias = "test")]
        metric: Metric,
        /// Where.
        link: Link,
        /// At which stage of the run.
        #[serde(alias = "setting")]
        stage: Stage,
        /// Whether relaxed ordering was turned on for it.
        relaxed: bool,
        /// How it ended.
        #[serde(alias = "outcome")]
        reading: Reading,
    },
    /// The counters of a host's port on a rail, before any traffic.
    Baseline(usize, usize, Counters),
    /// A host is gone, and how.
    #[serde(alias = "died")]
    HostLost(usize, String),
    /// So much more of the soak is done.
    Soaked(Duration),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Untested,
    Measured,
    /// It has never given a figure.
    Broken,
    Corrupt,
}

/// One test of one link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cell {
    /// The figure of the first pass, or zero.
    pub first: f32,
    pub best: f32,
    pub state: State,
    pub retests: u8,
    /// How many of the retests were alone.
    pub alone: u8,
    /// Whether the best figure came with relaxed ordering.
    pub relaxed: bool,
}

/// One test of every link of a rail.
#[derive(Debug)]
pub(crate) struct Matrix {
    rail: usize,
    hosts: usize,
    cells: Vec<Cell>,
}

impl Matrix {
    pub fn get(&self, link: Link) -> Cell {
        self.cells[link.from * self.hosts + link.to]
    }

    pub fn tested(&self) -> impl Iterator<Item = (Link, Cell)> {
        self.cells.chunks(self.hosts).enumerate().flat_map(move |(from, row)| {
            let tested = row.iter().enumerate().filter(|(_, cell)| cell.state != State::Untested);
            tested.map(move |(to, cell)| (Link { rail: self.rail, from, to }, *cell))
        })
    }

    pub fn measured(&self) -> impl Iterator<Item = (Link, Cell)> {
        self.tested().filter(|(_, cell)| cell.state == State::Measured)
    }
}

/// How often something went wrong on a link, and the first message.
#[derive(Clone, Debug)]
pub(crate) struct Incident {
    pub count: u64,
    pub message: String,
}

pub(crate) type Incidents = BTreeMap<Link, Incident>;

/// A link's intervals under load.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Soak {
    pub intervals: u64,
    pub worst: f64,
    pub sum: f64,
}

/// What is known of a cluster.
#[derive(Debug, Default)]
pub struct Evidence {
    hosts: usize,
    pub(crate) matrices: BTreeMap<(usize, Metric), Matrix>,
    pub(crate) references: Vec<(Link, f64)>,
    pub(crate) errors: Incidents,
    pub(crate) corruptions: Incidents,
    /// Failures during the soak.
    pub(crate) flaps: Incidents,
    pub(crate) soaks: BTreeMap<Link, Soak>,
    pub(crate) soaked: Duration,
    /// By host and rail.
    pub(crate) baselines: BTreeMap<(usize, usize), Counters>,
    pub(crate) final_counters: BTreeMap<(usize, usize), Counters>,
    pub(crate) dead: BTreeMap<usize, String>,
    /// Hosts that died before the run was resumed.
    pub(crate) earlier_deaths: BTreeMap<usize, String>,
}

impl Evidence {
    /// Nothing yet, about so many hosts.
    pub fn new(hosts: usize) -> Self {
        Self { hosts, ..Self::default() }
    }

    pub(crate) fn cell(&self, metric: Metric, link: Link) -> Cell {
        self.matrices.get(&(link.rail, metric)).map(|matrix| matrix.get(link)).unwrap_or_default()
    }

    pub(crate) fn is_alive(&self, link: Link) -> bool {
        !self.dead.contains_key(&link.from) && !self.dead.contains_key(&link.to)
    }

    pub(crate) fn add(&mut self, entry: &Entry) {
        match entry {
            &Entry::Measured { metric, link, stage, relaxed, ref reading } => {
                self.add_incident(link, stage, reading);
                match (stage, reading) {
                    (Stage::Reference, &Reading::Bandwidth(gbps)) => {
                        self.references.push((link, gbps))
                    }
                    (Stage::Soak, &Reading::Bandwidth(gbps)) if metric == Metric::TwoWay => {
                        let fresh = Soak { intervals: 0, worst: gbps, sum: 0.0 };
                        let soak = self.soaks.entry(link).or_insert(fresh);
                        soak.intervals += 1;
                        (soak.worst, soak.sum) = (soak.worst.min(gbps), soak.sum + gbps);
                    }
                    (Stage::Reference | Stage::Soak, _) => {}
                    _ if metric.is_latency() => [Metric::Latency, Metric::Tail]
                        .into_iter()
                        .for_each(|metric| self.update(metric, link, stage, relaxed, reading)),
                    _ => self.update(metric, link, stage, relaxed, reading),
                }
            }
            Entry::Baseline(host, rail, counters) => {
                self.baselines.entry((*host, *rail)).or_insert_with(|| counters.clone());
            }
            Entry::HostLost(host, why) => {
                self.dead.entry(*host).or_insert_with(|| why.clone());
            }
            Entry::Soaked(time) => self.soaked = self.soaked.saturating_add(*time),
        }
    }

    fn add_incident(&mut self, link: Link, stage: Stage, reading: &Reading) {
        let (incidents, link, message) = match reading {
            Reading::Corrupt(link, message) => (&mut self.corruptions, *link, message),
            Reading::Broken(message) if stage == Stage::Soak => (&mut self.flaps, link, message),
            Reading::Broken(message) => (&mut self.errors, link.unordered(), message),
            _ => return,
        };
        let first = || Incident { count: 0, message: message.clone() };
        incidents.entry(link).or_insert_with(first).count += 1;
    }

    fn update(&mut self, metric: Metric, link: Link, stage: Stage, relaxed: bool, end: &Reading) {
        let (hosts, rail) = (self.hosts, link.rail);
        let empty = || Matrix { rail, hosts, cells: vec![Cell::default(); hosts * hosts] };
        let matrix = self.matrices.entry((rail, metric)).or_insert_with(empty);
        let cell = &mut matrix.cells[link.from * hosts + link.to];
        cell.retests = cell.retests.saturating_add(u8::from(stage != Stage::FirstPass));
        cell.alone = cell.alone.saturating_add(u8::from(stage == Stage::Retest));
        let figure = match *end {
            Reading::Latency(_, tail) if metric == Metric::Tail => tail as f32,
            Reading::Latency(figure, _) | Reading::Bandwidth(figure) => figure as f32,
            _ if cell.state == State::Measured => return,
            Reading::Broken(_) => return cell.state = State::Broken,
            Reading::Corrupt(..) => return cell.state = State::Corrupt,
        };
        if stage == Stage::FirstPass {
            cell.first = figure;
        }
        if cell.state != State::Measured || (figure < cell.best) == metric.is_latency() {
            (cell.best, cell.relaxed, cell.state) = (figure, relaxed, State::Measured);
        }
    }
}
