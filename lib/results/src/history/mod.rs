//! Many runs in little memory: one side of a comparison, or the nights of a trend.

mod cache;
mod decisions;
mod entry;
mod folder;
mod nights;
mod series;
mod setup;
mod threshold;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use statrs::statistics::Statistics;

pub use self::decisions::{Decision, Decisions};
use self::entry::Draft;
pub use self::entry::Entry;
pub use self::folder::visit;
pub use self::nights::Night;
pub(crate) use self::nights::{accepted_runs, latest_runs, nights};
pub use self::series::{Metric, SeriesId};
pub(crate) use self::setup::changed_defaults;
pub use self::setup::{Difference, differences, differences_on};
pub use self::threshold::{DEFAULT_THRESHOLD_PCT, parse_threshold};
use crate::{Error, Run};

/// The file of a history that says which runs are accepted, and which are left out.
pub const BASELINE_FILE: &str = "baseline.txt";
/// The HTML report that `--history` keeps in a history.
pub const REPORT_FILE: &str = "report.html";
/// The Prometheus metrics that `--history` keeps in a history.
pub const METRICS_FILE: &str = "fabbench.prom";

/// Runs in order of time, reduced to what is compared.
#[derive(Debug, Clone, Default)]
pub struct History {
    /// What the user named.
    pub root: PathBuf,
    /// The series that the runs refer to by position.
    pub series: IndexSet<SeriesId>,
    /// Oldest first.
    pub runs: Vec<Entry>,
    /// What the user has accepted and excluded.
    pub decisions: Decisions,
    /// What the reader should know about how the runs were read.
    pub notes: Vec<String>,
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

impl History {
    /// Reads a run, a CSV file, a log, or all of those that are below a folder.
    ///
    /// In a folder, a run that cannot be read counts as an incomplete run with no rows.
    pub fn open(root: &Path) -> Result<Self, Error> {
        Ok(folder::read(root)?.settled())
    }

    /// As [`open`](Self::open), and leaves a cache in a large history for the next reader.
    pub fn open_and_cache(root: &Path) -> Result<Self, Error> {
        let mut history = folder::read(root)?;
        if let Err(cause) = cache::save(&history) {
            history.notes.push(format!("the history's cache could not be saved: {cause}"));
        }
        Ok(history.settled())
    }

    /// Holds runs that are already in memory.
    pub fn of(runs: impl IntoIterator<Item = Run>) -> Self {
        let mut history = Self::default();
        for run in runs {
            let mut entry = Draft::of(&run, &history.series).finish(&mut history.series);
            entry.setup.keep(run.info);
            history.runs.push(entry);
        }
        history.settled()
    }

    /// Leaves out the runs that `other` also holds, unless none would remain.
    pub(crate) fn exclude(&mut self, other: &Self) {
        let theirs = other.real_paths();
        if !self.runs.iter().all(|run| theirs.contains(&real(&run.path))) {
            self.runs.retain(|run| !theirs.contains(&real(&run.path)));
        }
    }

    /// Whether `other` was read from inside this history's folder.
    pub(crate) fn surrounds(&self, other: &Self) -> bool {
        let (outer, inner) = (real(&self.root), real(&other.root));
        let is_own_file = inner.is_file() && Run::is_folder(&outer);
        outer.is_dir() && inner != outer && inner.starts_with(outer) && !is_own_file
    }

    /// This history's runs up to `new`, followed by the runs of `new`. Also counts the former.
    ///
    /// The runs that the user excluded are left out, except those of `new`.
    pub(crate) fn followed_by(&self, new: &Self) -> (Self, usize) {
        let (theirs, surrounds) = (new.real_paths(), self.surrounds(new));
        let start = new.runs.first().map_or("", |run| run.date.as_str());
        let is_later = |run: &Entry| !start.is_empty() && run.date.as_str() > start;
        let mut all = Self { runs: Vec::new(), ..self.clone() };
        for run in &self.runs {
            let is_new = theirs.contains(&real(&run.path));
            if !(is_new || surrounds && is_later(run) || self.is_excluded(run)) {
                all.runs.push(run.clone());
            }
        }
        let earlier = all.runs.len();
        let moved: Vec<_> =
            new.series.iter().map(|id| all.series.insert_full(id.clone()).0).collect();
        let outer = real(&self.root);
        for mut run in new.runs.iter().cloned() {
            run.renumber(&moved);
            if let Some(below) = real(&run.path).strip_prefix(&outer).ok().filter(|_| surrounds) {
                run.path = self.root.join(below);
            }
            all.runs.push(run);
        }
        all.notes.extend(new.notes.iter().filter(|note| !self.notes.contains(note)).cloned());
        (all, earlier)
    }

    /// The runs that count, of all nights or of only the `last` few.
    pub(crate) fn without_excluded(&self, last: Option<usize>) -> Self {
        let mut kept = self.clone();
        kept.runs.retain(|run| !self.is_excluded(run));
        if let Some(last) = last {
            let recent = nights(&kept).into_iter().rev().take(last);
            kept.runs.drain(..recent.filter_map(|night| night.runs().min()).min().unwrap_or(0));
        }
        kept
    }

    /// How many separately started commands made the runs. Each log counts as one.
    pub fn commands(&self) -> usize {
        HashSet::<u64>::from_iter(self.runs.iter().map(|run| run.batch)).len()
    }

    /// A run's path below the root, or its own name.
    pub fn name_of(&self, run: &Path) -> String {
        let below = run.strip_prefix(&self.root).ok().filter(|path| *path != Path::new(""));
        below.unwrap_or(run).display().to_string()
    }

    /// Whether the user has said that this run does not count.
    pub fn is_excluded(&self, run: &Entry) -> bool {
        self.decisions.covers(Decision::Exclude, &self.root, &run.path)
    }

    /// Whether the user has accepted this run's figures as a new baseline.
    pub fn is_accepted(&self, run: &Entry) -> bool {
        self.decisions.covers(Decision::From, &self.root, &run.path)
    }

    fn real_paths(&self) -> HashSet<PathBuf> {
        self.runs.iter().map(|run| real(&run.path)).collect()
    }

    fn settled(mut self) -> Self {
        let by_name = |a: &Entry, b: &Entry| alphanumeric_sort::compare_path(&a.path, &b.path);
        self.runs.sort_by(|a, b| a.date.cmp(&b.date).then_with(|| by_name(a, b)));
        for (index, run) in self.runs.iter_mut().enumerate() {
            run.place(index);
        }
        if self.hosts_wander() {
            self.forget_pairs();
            self.notes.push(
                "the runs used many different pairs of hosts, so all pairs count as one".into(),
            );
        }
        let unknown = self.decisions.iter().filter(|(_, name)| !self.root.join(name).exists());
        let notes = unknown.map(|(_, name)| {
            format!("{BASELINE_FILE} names {}, which is not in the history", name.display())
        });
        self.notes.extend(notes);
        self
    }

    /// Whether each run has one pair of hosts and few runs share it, as under a batch scheduler.
    fn hosts_wander(&self) -> bool {
        let mut all = HashSet::new();
        for run in &self.runs {
            let ids = run.series().map(|series| &self.series[series]);
            let mut pairs = ids.map(|id| (&id.src, &id.dst)).filter(|(src, _)| !src.is_empty());
            let first = pairs.next();
            if pairs.any(|pair| Some(pair) != first) {
                return false;
            }
            all.extend(first);
        }
        all.len() > 2 && 2 * all.len() > self.commands()
    }

    fn forget_pairs(&mut self) {
        let moved: Vec<usize> = (std::mem::take(&mut self.series).into_iter())
            .map(|id| self.series.insert_full(id.without_pair()).0)
            .collect();
        self.runs.iter_mut().for_each(|run| run.renumber(&moved));
    }
}

/// A figure's geometric mean over some runs.
pub fn typical<'a>(
    runs: impl IntoIterator<Item = &'a Entry>,
    series: usize,
    metric: Metric,
) -> Option<f64> {
    let costs = runs.into_iter().filter_map(|run| run.cost(series, metric));
    Some(costs.mean()).filter(|cost| cost.is_finite()).map(|cost| metric.value(cost))
}
