//! One run of a history, reduced to its figures and to what orders and groups it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use indexmap::IndexSet;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use statrs::statistics::Statistics;

use super::setup::Setup;
use super::{Metric, SeriesId, threshold};
use crate::text::some_of;
use crate::{Host, Run};

/// One run of a [`History`](super::History).
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Its folder or file.
    pub path: PathBuf,
    /// When it ran, from the run itself or its path. Empty if unknown.
    pub date: String,
    /// Its hosts, devices and kernels in a line.
    pub hosts: String,
    /// Why it is incomplete.
    pub failure: Option<String>,
    /// The hosts that it went on without.
    pub lost_hosts: Vec<String>,
    /// Its reasons to distrust the figures.
    pub warnings: Vec<String>,
    /// The hosts that had more ranks than cores, so that their latencies mean nothing.
    pub(crate) oversubscribed: Vec<String>,
    /// Each host's boot, by name. Empty for a log or a bare CSV file.
    pub(crate) boots: Arc<BTreeMap<String, u64>>,
    /// Equal for runs on the same boots of the same hosts. A log has a boot of its own.
    pub(crate) boot: u64,
    /// Equal for the repeats that one command made.
    pub(crate) batch: u64,
    /// Equal for runs of the same command line, if that is known.
    pub(crate) command: Option<u64>,
    /// The command line's first word, such as `p2p`.
    pub subcommand: String,
    /// What the command line gave as `--threshold`.
    pub(super) threshold_pct: Option<f64>,
    pub(crate) setup: Setup,
    /// Changes when the run's files do. Absent if the run must not be cached.
    pub(super) stamp: Option<u64>,
    invocation: String,
    /// Sorted by key.
    figures: Arc<Vec<Figure>>,
}

/// One value of a run. A year of a large cluster has tens of millions, so it is kept small.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Figure {
    key: u32,
    value: f32,
}

impl Figure {
    fn key(series: usize, metric: Metric) -> u32 {
        (series * Metric::ALL.len() + metric as usize) as u32
    }

    fn series(self) -> usize {
        self.key as usize / Metric::ALL.len()
    }

    fn metric(self) -> Metric {
        Metric::ALL[self.key as usize % Metric::ALL.len()]
    }

    fn cost(self) -> f64 {
        self.metric().cost(self.value.into())
    }
}

pub(super) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A run whose new series have no position yet. Drafts can be made in parallel.
pub(super) struct Draft {
    /// Its figures are keyed by the rows' positions.
    entry: Entry,
    series: Vec<Result<usize, Box<SeriesId>>>,
}

impl Draft {
    pub fn of(run: &Run, known: &IndexSet<SeriesId>) -> Self {
        let (ids, repeated) = identities(run);
        let mut warnings = run.info.warnings.clone();
        warnings.extend(repeated.map(|title| {
            format!("{} holds {title} more than once, and the average is used", run.path.display())
        }));
        let figures = run.rows.iter().enumerate().flat_map(|(index, row)| {
            Metric::ALL.into_iter().filter_map(move |metric| {
                let value = (metric.of(row)? as f32).min(f32::MAX);
                Some(Figure { key: Figure::key(index, metric), value })
            })
        });
        let hosts = &run.info.hosts;
        let booted = hosts.iter().filter(|host| !host.boot_id.is_empty());
        let entry = Entry {
            path: run.path.clone(),
            date: match run.info.started.as_str() {
                "" => date_in(&run.path),
                started => started.to_owned(),
            },
            hosts: some_of(crate::print::host_lines(hosts), 4),
            failure: run.info.outcome().err().map(str::to_owned),
            lost_hosts: run.info.lost_hosts.iter().map(|host| host.name.clone()).collect(),
            warnings,
            oversubscribed: hosts.iter().filter_map(name_if_oversubscribed).collect(),
            boots: Arc::new(booted.map(|host| (host.name.clone(), hash(&host.boot_id))).collect()),
            boot: 0,
            batch: 0,
            command: command_of(&run.info.command),
            subcommand: run.info.command.get(1).cloned().unwrap_or_default(),
            threshold_pct: threshold::given_in(&run.info.command),
            setup: Setup::of(run),
            stamp: None,
            invocation: run.info.invocation.clone(),
            figures: Arc::new(figures.collect()),
        };
        let find = |id: SeriesId| known.get_index_of(&id).ok_or_else(|| Box::new(id));
        Self { entry, series: ids.into_iter().map(find).collect() }
    }

    /// Adds the new series to those that are known.
    pub fn finish(mut self, known: &mut IndexSet<SeriesId>) -> Entry {
        let place = |found: Result<_, Box<_>>| found.unwrap_or_else(|id| known.insert_full(*id).0);
        self.entry.renumber(&self.series.into_iter().map(place).collect::<Vec<_>>());
        self.entry
    }
}

/// Each row's series, and the title of one that is there twice.
fn identities(run: &Run) -> (Vec<SeriesId>, Option<String>) {
    let ids = |with_variant| Vec::from_iter(run.rows.iter().map(|r| SeriesId::of(r, with_variant)));
    let repeats = |ids: &[SeriesId]| {
        let mut seen = HashSet::with_capacity(ids.len());
        Vec::from_iter((0..ids.len()).filter(|row| !seen.insert(&ids[*row])))
    };
    let plain = ids(false);
    let mut chosen = (repeats(&plain), plain);
    if !chosen.0.is_empty() {
        let with_variant = ids(true);
        let fewer = repeats(&with_variant);
        if fewer.len() < chosen.0.len() {
            chosen = (fewer, with_variant);
        }
    }
    let repeated = chosen.0.first().map(|row| chosen.1[*row].title());
    (chosen.1, repeated)
}

fn name_if_oversubscribed(host: &Host) -> Option<String> {
    host.ranks.iter().any(|rank| rank["shares_cpu"] == true).then(|| host.name.clone())
}

/// Ignores the options that often hold the date.
fn command_of(words: &[String]) -> Option<u64> {
    let mut words = words.get(1..)?.iter();
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some(("--out" | "--label", _)) => {}
            None if word == "--out" || word == "--label" => drop(words.next()),
            _ => kept.push(word),
        }
    }
    Some(hash(kept))
}

pub(super) fn date_in(path: &Path) -> String {
    static DATE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:^|\D)(20\d\d)[-_/]?(0[1-9]|1[0-2])[-_/]?([0-2]\d|3[01])(?:\D|\d{4}|$)")
            .expect("a valid pattern")
    });
    let path = path.to_string_lossy();
    let last = DATE.captures_iter(&path).last();
    last.map(|date| format!("{}-{}-{}", &date[1], &date[2], &date[3])).unwrap_or_default()
}

impl Entry {
    /// The positions of the series that this run has, in rising order.
    pub fn series(&self) -> impl Iterator<Item = usize> {
        self.figures.chunk_by(|a, b| a.series() == b.series()).map(|of_one| of_one[0].series())
    }

    pub(crate) fn has(&self, series: usize) -> bool {
        self.costs(series..series + 1).next().is_some()
    }

    /// Says so if the run is incomplete.
    pub fn problem(&self) -> Option<String> {
        self.failure.as_ref().map(|why| format!("{} is incomplete: {why}", self.path.display()))
    }

    /// When it ran, in seconds since 1970.
    pub fn time(&self) -> Option<f64> {
        let midnight = if self.date.contains('T') { "" } else { "T00:00:00Z" };
        let time = humantime::parse_rfc3339_weak(&format!("{}{midnight}", self.date)).ok()?;
        Some(time.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs_f64())
    }

    /// Whether both runs had the same plan, hosts and choice of device.
    pub(crate) fn has_job_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.setup, &other.setup);
        (ours.plan, ours.hosts) == (theirs.plan, theirs.hosts)
            && (ours.device == theirs.device || self.has_command_of(other))
    }

    /// Whether both runs are known to have had the same command line.
    pub(crate) fn has_command_of(&self, other: &Self) -> bool {
        self.command.is_some() && self.command == other.command
    }

    pub(crate) fn figure_count(&self) -> usize {
        self.figures.len()
    }

    /// The series, metric and cost of each figure of these series.
    pub(crate) fn costs(&self, series: Range<usize>) -> impl Iterator<Item = (usize, Metric, f64)> {
        let first = self.figures.partition_point(|figure| figure.series() < series.start);
        (self.figures[first..].iter())
            .take_while(move |figure| figure.series() < series.end)
            .map(|figure| (figure.series(), figure.metric(), figure.cost()))
    }

    /// A log that holds a test twice gives the average.
    pub(crate) fn cost(&self, series: usize, metric: Metric) -> Option<f64> {
        let key = Figure::key(series, metric);
        let first = self.figures.partition_point(|figure| figure.key < key);
        let rows = self.figures[first..].iter().take_while(|figure| figure.key == key);
        Some(rows.map(|figure| figure.cost()).mean()).filter(|cost| cost.is_finite())
    }

    /// False for a latency that the run itself called meaningless.
    pub(crate) fn trusts(&self, id: &SeriesId) -> bool {
        let has_own_cores =
            |host: &String| self.boots.contains_key(host) && !self.oversubscribed.contains(host);
        self.oversubscribed.is_empty()
            || id.is_stream()
            || (has_own_cores(&id.src) && has_own_cores(&id.dst))
    }

    /// Gives series `n` the position `moved[n]`.
    pub(crate) fn renumber(&mut self, moved: &[usize]) {
        if self.series().any(|series| moved[series] != series) {
            for figure in Arc::make_mut(&mut self.figures) {
                figure.key = Figure::key(moved[figure.series()], figure.metric());
            }
        }
        if let Some(figures) = Arc::get_mut(&mut self.figures) {
            figures.sort_by_key(|figure| figure.key);
            figures.shrink_to_fit();
        }
    }

    /// Sets what depends on where the run is, and on its position in a history.
    pub(super) fn place(&mut self, position: usize) {
        let own = hash((position, &self.path));
        let boots: BTreeSet<&u64> = self.boots.values().collect();
        self.boot = if boots.is_empty() { own } else { hash(boots) };
        self.batch = match self.invocation.as_str() {
            "" => own,
            invocation => hash((invocation, self.path.parent())),
        };
    }
}
