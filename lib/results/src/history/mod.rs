//! Many runs in little memory: one side of a comparison, or the nights of a trend.

mod series;
mod setup;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use indexmap::IndexSet;
use regex_lite::Regex;
use statrs::statistics::Statistics;
use walkdir::WalkDir;

use self::series::Figures;
pub use self::series::{Metric, SeriesId};
pub use self::setup::{Difference, differences};
use self::setup::{FactPool, Setup};
use crate::text::{count, some_of};
use crate::{Error, Run};

/// Runs in order of time, reduced to what is compared.
#[derive(Debug, Clone, Default)]
pub struct History {
    /// What the user named.
    pub root: PathBuf,
    /// Every series that any run has. Runs refer to them by position.
    pub series: IndexSet<SeriesId>,
    /// Oldest first.
    pub runs: Vec<Entry>,
    /// What the reader should know about how the runs were read.
    pub notes: Vec<String>,
    facts: FactPool,
}

/// One run of a [`History`].
#[derive(Debug, Clone)]
pub struct Entry {
    /// Its folder or file.
    pub path: PathBuf,
    /// When it ran, from the run itself or its path. Empty if unknown.
    pub date: String,
    /// Its hosts, devices and kernels in a line.
    pub hosts: String,
    /// Why it is incomplete.
    pub failure: Option<String>,
    /// Its reasons to distrust the figures.
    pub warnings: Vec<String>,
    /// Equal for runs on the same boots of the same hosts.
    pub(crate) boot: String,
    /// False for a log or a bare CSV file, which is taken to have a boot of its own.
    pub(crate) boot_known: bool,
    /// Equal for the repeats that one command made.
    pub(crate) batch: String,
    pub(crate) setup: Setup,
    /// Sorted by series.
    figures: Vec<(usize, Figures)>,
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

impl History {
    /// Reads a run, a CSV file, a log, or all of those that are below a folder.
    pub fn open(root: &Path) -> Result<Self, Error> {
        let mut history = Self { root: root.to_owned(), ..Self::default() };
        history.notes = visit(root, |run| history.add(&run))?;
        history.settle();
        Ok(history)
    }

    /// Holds runs that are already in memory.
    pub fn of(runs: impl IntoIterator<Item = Run>) -> Self {
        let mut history = Self::default();
        runs.into_iter().for_each(|run| history.add(&run));
        history.settle();
        history
    }

    /// Leaves out the runs that `other` also holds, unless none would remain.
    pub fn exclude(&mut self, other: &Self) {
        let theirs: HashSet<PathBuf> = other.runs.iter().map(|run| real(&run.path)).collect();
        if !self.runs.iter().all(|run| theirs.contains(&real(&run.path))) {
            self.runs.retain(|run| !theirs.contains(&real(&run.path)));
        }
    }

    /// Whether this is a folder around `other` with no run of its own, as on a history's first night.
    pub(crate) fn only_surrounds(&self, other: &Self) -> bool {
        let inner = real(&other.root);
        let is_inside = |run: &Entry| real(&run.path).starts_with(&inner);
        inner.parent().is_some_and(|around| around.starts_with(real(&self.root)))
            && self.runs.iter().all(is_inside)
    }

    /// A run's path below the root, or its own name.
    pub fn name_of(&self, run: &Path) -> String {
        let below = run.strip_prefix(&self.root).ok().filter(|path| *path != Path::new(""));
        below.unwrap_or(run).display().to_string()
    }

    fn add(&mut self, run: &Run) {
        let ids = |with_variant| run.rows.iter().map(move |row| SeriesId::of(row, with_variant));
        let mut distinct: IndexSet<SeriesId> = ids(false).collect();
        let series: Vec<usize> = if distinct.len() == run.rows.len() {
            distinct.drain(..).map(|id| self.series.insert_full(id).0).collect()
        } else {
            let with_variant = ids(true).collect::<HashSet<_>>().len() > distinct.len();
            ids(with_variant).map(|id| self.series.insert_full(id).0).collect()
        };
        let mut warnings = run.info.warnings.clone();
        let mut seen = HashSet::new();
        if let Some(&twice) = series.iter().find(|series| !seen.insert(**series)) {
            warnings.push(format!(
                "{} holds {} more than once, and the average is used",
                run.path.display(),
                self.series[twice].title()
            ));
        }
        let figures = series.into_iter().zip(run.rows.iter().map(Figures::of)).collect();
        let own = || format!("{} {}", self.runs.len(), run.path.display());
        let boots: BTreeSet<&str> =
            run.info.hosts.iter().map(|host| host.boot_id.as_str()).collect();
        let boot_known = boots.first().is_some_and(|id| !id.is_empty());
        let parent = run.path.parent().unwrap_or(&run.path).display();
        let entry = Entry {
            path: run.path.clone(),
            date: date_of(run),
            hosts: some_of(crate::print::host_lines(&run.info.hosts), 4),
            failure: run.info.outcome().err().map(str::to_owned),
            warnings,
            boot: if boot_known { crate::text::join(boots, " ") } else { own() },
            boot_known,
            batch: match run.info.invocation.as_str() {
                "" => own(),
                invocation => format!("{invocation} {parent}"),
            },
            setup: Setup::of(run, &mut self.facts),
            figures,
        };
        self.runs.push(entry);
    }

    fn settle(&mut self) {
        let by_name = |a: &Entry, b: &Entry| alphanumeric_sort::compare_path(&a.path, &b.path);
        self.runs.sort_by(|a, b| a.date.cmp(&b.date).then_with(|| by_name(a, b)));
        if self.hosts_wander() {
            self.forget_pairs();
            self.notes.push("the runs used many different hosts, so pairs are pooled".into());
        }
        self.runs.iter_mut().for_each(|run| run.figures.sort_by_key(|(series, _)| *series));
    }

    /// Whether each run has one pair of hosts and few runs share it, as under a batch scheduler.
    fn hosts_wander(&self) -> bool {
        let mut all = HashSet::new();
        for run in &self.runs {
            let ids = run.figures.iter().map(|(series, _)| &self.series[*series]);
            let mut pairs = ids.map(|id| (&id.src, &id.dst)).filter(|(src, _)| !src.is_empty());
            let first = pairs.next();
            if pairs.any(|pair| Some(pair) != first) {
                return false;
            }
            all.extend(first);
        }
        let batches: HashSet<&str> = self.runs.iter().map(|run| run.batch.as_str()).collect();
        all.len() > 2 && 2 * all.len() > batches.len()
    }

    fn forget_pairs(&mut self) {
        let moved: Vec<usize> = (std::mem::take(&mut self.series).into_iter())
            .map(|id| self.series.insert_full(id.without_pair()).0)
            .collect();
        let figures = self.runs.iter_mut().flat_map(|run| &mut run.figures);
        figures.for_each(|(series, _)| *series = moved[*series]);
    }
}

impl Entry {
    /// The positions of the series that this run has.
    pub fn series(&self) -> impl Iterator<Item = usize> {
        self.figures.iter().map(|(series, _)| *series)
    }

    /// Says so if the run is incomplete.
    pub fn problem(&self) -> Option<String> {
        self.failure.as_ref().map(|why| format!("{} is incomplete: {why}", self.path.display()))
    }

    /// A log that holds a test twice gives the average.
    pub(crate) fn cost(&self, series: usize, metric: Metric) -> Option<f64> {
        let first = self.figures.partition_point(|(known, _)| *known < series);
        let rows = self.figures[first..].iter().take_while(|(known, _)| *known == series);
        let costs = rows.filter_map(|(_, figures)| figures.get(metric)).map(|v| metric.cost(v));
        Some(costs.mean()).filter(|cost| cost.is_finite())
    }
}

/// A figure's geometric mean over some runs.
pub fn typical<'a>(
    runs: impl IntoIterator<Item = &'a Entry>,
    series: usize,
    metric: Metric,
) -> Option<f64> {
    mean_cost(runs, series, metric).map(|cost| metric.value(cost))
}

pub(crate) fn mean_cost<'a>(
    runs: impl IntoIterator<Item = &'a Entry>,
    series: usize,
    metric: Metric,
) -> Option<f64> {
    let costs = runs.into_iter().filter_map(|run| run.cost(series, metric));
    Some(costs.mean()).filter(|cost| cost.is_finite())
}

/// Reads each run at or below `root`, one at a time. Returns notes on what was passed over.
pub fn visit(root: &Path, mut each: impl FnMut(Run)) -> Result<Vec<String>, Error> {
    if !root.is_dir() {
        each(Run::open(root)?);
        return Ok(Vec::new());
    }
    let (mut skipped, mut found) = (Vec::new(), false);
    for path in candidates(root)? {
        match Run::open(&path) {
            Ok(run) => {
                found = true;
                each(run);
            }
            Err(Error::Unrecognised(_) | Error::TooLarge(..)) if path.is_file() => {
                skipped.push(path.display().to_string());
            }
            Err(error) => return Err(error),
        }
    }
    if !found {
        return Err(Error::content(root, "holds no run, results.csv, or OSU, IMB or perftest log"));
    }
    let note =
        format!("passed over {}: {}", count(skipped.len(), "other file"), some_of(&skipped, 3));
    Ok(if skipped.is_empty() { Vec::new() } else { vec![note] })
}

/// Run folders and loose files, each once even if a link such as `latest` also leads to it.
fn candidates(root: &Path) -> Result<Vec<PathBuf>, Error> {
    let (mut paths, mut seen) = (Vec::new(), HashSet::new());
    let walk = WalkDir::new(root).follow_links(true).sort_by(|a, b| {
        let by_name = alphanumeric_sort::compare_os_str(a.file_name(), b.file_name());
        a.path_is_symlink().cmp(&b.path_is_symlink()).then(by_name)
    });
    let mut walk = walk.into_iter().filter_entry(|entry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    });
    while let Some(entry) = walk.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) if error.path().is_some_and(Path::is_symlink) => continue,
            Err(error) => return Err(Error::reading(root)(error.into())),
        };
        let path = entry.path();
        let is_new = seen.insert(path.canonicalize().map_err(Error::reading(path))?);
        let is_run = entry.file_type().is_dir() && Run::is_folder(path);
        if is_new && (is_run || entry.file_type().is_file()) {
            paths.push(path.to_owned());
        }
        if is_run || (!is_new && entry.file_type().is_dir()) {
            walk.skip_current_dir();
        }
    }
    Ok(paths)
}

fn date_of(run: &Run) -> String {
    static DATE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:^|\D)(20\d\d)[-_/]?(0[1-9]|1[0-2])[-_/]?([0-2]\d|3[01])(?:\D|\d{4}|$)")
            .expect("a valid pattern")
    });
    if !run.info.started.is_empty() {
        return run.info.started.clone();
    }
    let path = run.path.to_string_lossy();
    let last = DATE.captures_iter(&path).last();
    last.map(|date| format!("{}-{}-{}", &date[1], &date[2], &date[3])).unwrap_or_default()
}
