//! All that has been measured. Its size depends on the links, never on the time.

use std::collections::BTreeMap;
use std::time::Duration;

use fabbench_inventory::Counters;
use serde::{Deserialize, Serialize};

/// What is measured on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Test {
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

impl Test {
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
pub enum Setting {
    /// The first pass, with every other host at work.
    Company,
    /// A retest, with at most a quarter of the hosts at work.
    Thinned,
    /// A retest on an idle fabric.
    Alone,
    /// A good link on an idle fabric, to show what the others could reach.
    Control,
    /// An interval of a soak.
    Soak,
}

/// How one measurement ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Gb/s.
    Bandwidth(f64),
    /// The median and the 99th percentile, in microseconds.
    Latency(f64, f64),
    /// The link did not come up, stalled or gave an error.
    Broken(String),
    /// Wrong data arrived on this link, in its direction.
    Corrupt(Link, String),
}

/// One piece of evidence, as the journal keeps it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A measurement.
    Measured {
        /// Of what.
        test: Test,
        /// Where.
        link: Link,
        /// In what company.
        setting: Setting,
        /// Whether relaxed ordering was turned on for it.
        relaxed: bool,
        /// How it ended.
        outcome: Outcome,
    },
    /// The counters of a host's port on a rail, before any traffic.
    Baseline(usize, usize, Counters),
    /// A host is gone, and how.
    Died(usize, String),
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
    /// The figure in company, or zero.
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
pub(crate) struct Grid {
    rail: usize,
    hosts: usize,
    cells: Vec<Cell>,
}

impl Grid {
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
pub(crate) struct Trouble {
    pub count: u64,
    pub message: String,
}

pub(crate) type Troubles = BTreeMap<Link, Trouble>;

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
    pub(crate) grids: BTreeMap<(usize, Test), Grid>,
    pub(crate) controls: Vec<(Link, f64)>,
    pub(crate) errors: Troubles,
    pub(crate) corruptions: Troubles,
    /// Failures during the soak.
    pub(crate) flaps: Troubles,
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

    pub(crate) fn cell(&self, test: Test, link: Link) -> Cell {
        self.grids.get(&(link.rail, test)).map(|grid| grid.get(link)).unwrap_or_default()
    }

    pub(crate) fn is_alive(&self, link: Link) -> bool {
        !self.dead.contains_key(&link.from) && !self.dead.contains_key(&link.to)
    }

    pub(crate) fn add(&mut self, entry: &Entry) {
        match entry {
            &Entry::Measured { test, link, setting, relaxed, ref outcome } => {
                self.add_trouble(link, setting, outcome);
                match (setting, outcome) {
                    (Setting::Control, &Outcome::Bandwidth(gbps)) => {
                        self.controls.push((link, gbps))
                    }
                    (Setting::Soak, &Outcome::Bandwidth(gbps)) if test == Test::TwoWay => {
                        let fresh = Soak { intervals: 0, worst: gbps, sum: 0.0 };
                        let soak = self.soaks.entry(link).or_insert(fresh);
                        soak.intervals += 1;
                        (soak.worst, soak.sum) = (soak.worst.min(gbps), soak.sum + gbps);
                    }
                    (Setting::Control | Setting::Soak, _) => {}
                    _ if test.is_latency() => [Test::Latency, Test::Tail]
                        .into_iter()
                        .for_each(|test| self.update(test, link, setting, relaxed, outcome)),
                    _ => self.update(test, link, setting, relaxed, outcome),
                }
            }
            Entry::Baseline(host, rail, counters) => {
                self.baselines.entry((*host, *rail)).or_insert_with(|| counters.clone());
            }
            Entry::Died(host, why) => {
                self.dead.entry(*host).or_insert_with(|| why.clone());
            }
            Entry::Soaked(time) => self.soaked = self.soaked.saturating_add(*time),
        }
    }

    fn add_trouble(&mut self, link: Link, setting: Setting, outcome: &Outcome) {
        let (troubles, link, message) = match outcome {
            Outcome::Corrupt(link, message) => (&mut self.corruptions, *link, message),
            Outcome::Broken(message) if setting == Setting::Soak => {
                (&mut self.flaps, link, message)
            }
            Outcome::Broken(message) => (&mut self.errors, link.unordered(), message),
            _ => return,
        };
        let first = || Trouble { count: 0, message: message.clone() };
        troubles.entry(link).or_insert_with(first).count += 1;
    }

    fn update(&mut self, test: Test, link: Link, setting: Setting, relaxed: bool, end: &Outcome) {
        let (hosts, rail) = (self.hosts, link.rail);
        let empty = || Grid { rail, hosts, cells: vec![Cell::default(); hosts * hosts] };
        let grid = self.grids.entry((rail, test)).or_insert_with(empty);
        let cell = &mut grid.cells[link.from * hosts + link.to];
        cell.retests = cell.retests.saturating_add(u8::from(setting != Setting::Company));
        cell.alone = cell.alone.saturating_add(u8::from(setting == Setting::Alone));
        let figure = match *end {
            Outcome::Latency(_, tail) if test == Test::Tail => tail as f32,
            Outcome::Latency(figure, _) | Outcome::Bandwidth(figure) => figure as f32,
            _ if cell.state == State::Measured => return,
            Outcome::Broken(_) => return cell.state = State::Broken,
            Outcome::Corrupt(..) => return cell.state = State::Corrupt,
        };
        if setting == Setting::Company {
            cell.first = figure;
        }
        if cell.state != State::Measured || (figure < cell.best) == test.is_latency() {
            (cell.best, cell.relaxed, cell.state) = (figure, relaxed, State::Measured);
        }
    }
}
