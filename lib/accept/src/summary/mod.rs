//! The lines that end a run of `p2p`: its main figures, what looks wrong, and a spec's verdict.

mod checks;
mod intervals;
mod terms;

use std::collections::BTreeMap;
use std::time::Duration;

use fabbench_inventory::Growth;
use fabbench_results::compare::Outcome;
use fabbench_results::text::{count, figure, join, size};
use fabbench_results::{Memory, Round, Row, SampleKind, Samples};

use crate::{Metric, Port, Spec};

/// Smaller messages are not expected to fill a link.
const LARGE: u64 = 64 << 10;

/// Collects a run's rows. It keeps one figure for each test and link.
#[derive(Debug, Default)]
pub struct Summary {
    /// In the order of the run.
    tests: Vec<Test>,
    /// Only the links on which a counter grew.
    counters: BTreeMap<Ends, Round>,
    time: Duration,
    intervals: BTreeMap<Ends, intervals::Extremes>,
}

/// What a [`Summary`] says.
#[derive(Debug, Clone, PartialEq)]
pub struct Conclusion {
    /// The main figures, a line each.
    pub figures: Vec<String>,
    /// What looks wrong, each with its next step.
    pub warnings: Vec<String>,
    /// The spec's verdict, or else what was checked.
    pub verdict: Vec<String>,
    /// Always a pass without a spec.
    pub outcome: Outcome,
}

/// The ports in use, by the names of their hosts.
pub type Ports = BTreeMap<String, Port>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ends(String, String);

#[derive(Debug)]
struct Test {
    name: String,
    /// What `accept` calls its figure, if it measures the same.
    metric: Option<Metric>,
    is_stream: bool,
    sample: Option<SampleKind>,
    reads: bool,
    /// Whether either end is a GPU's memory.
    on_gpu: bool,
    links: BTreeMap<Ends, Figure>,
}

/// A link's latency at the smallest size, or its peak bandwidth.
#[derive(Debug, Clone, Copy)]
struct Figure {
    /// The median in microseconds, or Gb/s.
    value: f64,
    size: u64,
    largest_size: u64,
    /// Whether it is the best of several sizes.
    is_peak: bool,
    p99_us: Option<f64>,
    line_rate_pct: Option<f64>,
    port_data_pct: Option<f64>,
}

impl Summary {
    /// Takes a finished row, and the rounds behind it.
    pub fn add(&mut self, row: &Row, rounds: &[Round]) {
        let ends = Ends(row.src.clone(), row.dst.clone());
        for round in rounds {
            self.time += round.elapsed;
            if !round.counters.is_empty() {
                let total = self.counters.entry(ends.clone());
                total.or_insert_with(|| Round::new(Samples::default())).count(&round.counters);
            }
        }
        let Some(new) = Figure::of(row) else { return };
        let known = self.tests.iter().position(|test| test.name == row.test);
        let index = known.unwrap_or_else(|| {
            self.tests.push(Test::of(row));
            self.tests.len() - 1
        });
        let best = self.tests[index].links.entry(ends).or_insert(new);
        let (largest_size, is_peak) = (best.largest_size.max(new.size), best.size != new.size);
        if if row.is_stream() { new.value > best.value } else { new.size < best.size } {
            *best = new;
        }
        (best.largest_size, best.is_peak) = (largest_size, is_peak);
    }

    /// `earlier_warnings` is how many the run has already given.
    pub fn conclude(
        &self,
        ports: &Ports,
        spec: Option<&Spec>,
        earlier_warnings: usize,
    ) -> Conclusion {
        let width = self.tests.iter().map(|test| test.name.len()).max().unwrap_or(0);
        let mut figures = Vec::from_iter(self.tests.iter().filter_map(|test| test.line(width)));
        let (agreement, mut warnings) = self.check_port_data(ports);
        figures.extend(agreement);
        let (worst, collapses) = self.check_intervals();
        figures.extend(worst);
        warnings.extend(collapses);
        warnings.extend(self.tests.iter().filter_map(|test| test.check_peak(ports)));
        warnings.extend(self.check_counters());
        let (outcome, verdict) = match spec {
            Some(spec) => self.judge(ports, spec),
            None if !warnings.is_empty() => (Outcome::Pass, Vec::new()),
            None => (Outcome::Pass, vec![self.all_clear(earlier_warnings)]),
        };
        Conclusion { figures, warnings, verdict, outcome }
    }

    fn all_clear(&self, earlier_warnings: usize) -> String {
        let streams = || self.tests.iter().filter(|test| test.is_stream);
        let peaks = || streams().flat_map(|test| test.links.values());
        let first = match () {
            () if streams().any(|test| test.judged_peaks().next().is_some()) => {
                "The link runs at its rate, and nothing looks wrong."
            }
            () if peaks().any(|peak| peak.largest_size >= LARGE) => {
                "No errors were seen. There is no line rate to judge the bandwidth by."
            }
            () => "No errors were seen. To judge the link, measure bw at 64K or more.",
        };
        let earlier = (earlier_warnings > 0)
            .then(|| format!("Mind the {} above.", count(earlier_warnings, "warning")));
        join([first, &earlier.unwrap_or_default()], " ")
    }

    /// The counters that grew, link by link.
    fn growth(&self) -> impl Iterator<Item = (&Ends, Growth)> {
        self.counters.iter().flat_map(|(ends, total)| {
            let counters = total.counters.iter();
            counters.filter_map(move |(name, by)| Some((ends, Growth::of(name, *by)?)))
        })
    }
}

impl Conclusion {
    /// All of it, in order.
    pub fn lines(&self) -> Vec<String> {
        let figures = self.figures.iter().cloned();
        figures.chain(self.warning_lines()).chain(self.verdict.clone()).collect()
    }

    /// Only the warnings.
    pub fn warning_lines(&self) -> impl Iterator<Item = String> {
        self.warnings.iter().map(|warning| format!("Warning: {warning}"))
    }

    /// By its verdict, and then by its warnings.
    pub fn is_worse_than(&self, other: &Self) -> bool {
        let rank = |Self { outcome, warnings, .. }: &Self| {
            (*outcome == Outcome::Regression, *outcome == Outcome::Undecided, warnings.len())
        };
        rank(self) > rank(other)
    }
}

impl Test {
    fn of(row: &Row) -> Self {
        let metric = match (row.common_test(), row.sample) {
            _ if row.ranks != Some(2) => None,
            ("bw" | "multi-bw" | "incast", _) => Some(Metric::OneWay),
            ("bibw" | "multi-bibw", _) => Some(Metric::TwoWay),
            ("latency" | "multi-latency", Some(SampleKind::HalfRoundTrip)) => Some(Metric::Latency),
            _ => None,
        };
        let (name, reads, links) = (row.test.clone(), row.op == "read", BTreeMap::new());
        let on_gpu = row.memory != Memory::default();
        Self { name, metric, is_stream: row.is_stream(), sample: row.sample, reads, on_gpu, links }
    }

    /// Of several links, the worst stands for all.
    fn line(&self, width: usize) -> Option<String> {
        let badness = |figure: &Figure| if self.is_stream { -figure.value } else { figure.value };
        let links = self.links.iter();
        let (ends, worst) = links.max_by(|a, b| badness(a.1).total_cmp(&badness(b.1)))?;
        let (value, size) = (figure(worst.value), bytes(worst.size));
        let words = if self.is_stream {
            let share = worst.line_rate_pct.map(|share| format!(", {share:.1}% of the line rate"));
            let size = if worst.is_peak { format!("its peak ({size})") } else { size };
            format!("{value} Gb/s at {size}{}", share.unwrap_or_default())
        } else {
            let sample = self.sample.map_or("a sample", |kind| kind.describe(&self.name));
            let tail = worst.p99_us.map(|p99| format!("; p99 is {} us", figure(p99)));
            format!("{value} us at {size}, the median of {sample}{}", tail.unwrap_or_default())
        };
        let which = match self.links.len() {
            1 => String::new(),
            links => format!(" ({ends}, the worst of {links} links)"),
        };
        Some(format!("{:width$}  {words}{which}", self.name))
    }
}

impl Figure {
    fn of(row: &Row) -> Option<Self> {
        Some(Self {
            value: row.main_figure()?,
            size: row.size_bytes,
            largest_size: row.size_bytes,
            is_peak: false,
            p99_us: row.p99_us,
            line_rate_pct: row.line_rate_pct,
            port_data_pct: row.port_data_pct,
        })
    }
}

impl Ends {
    fn is_within_a_host(&self) -> bool {
        !self.0.is_empty() && self.0 == self.1
    }

    fn ports<'a>(&self, ports: &'a Ports) -> impl Iterator<Item = (&'a String, &'a Port)> {
        [&self.0, &self.1].into_iter().filter_map(|host| ports.get_key_value(host))
    }
}

impl std::fmt::Display for Ends {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self(src, _) if src.is_empty() => f.write_str("all ranks"),
            Self(src, dst) => write!(f, "{src} -> {dst}"),
        }
    }
}

/// `8 B` or `64K`.
fn bytes(bytes: u64) -> String {
    if bytes >= 1024 && bytes.is_multiple_of(1024) { size(bytes) } else { format!("{bytes} B") }
}

/// Tells of the other links that have the same trouble.
fn and_others(links: usize) -> String {
    if links > 1 { format!(" (and on {})", count(links - 1, "more link")) } else { String::new() }
}
