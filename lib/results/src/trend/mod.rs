//! Finds the nights on which series changed and stayed changed.

mod events;
mod segments;
mod summary;

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::Serialize;
use statrs::statistics::Statistics;

pub use self::events::{Event, Step};
pub use self::segments::NIGHTS_TO_HOLD;
use self::segments::{Boundary, Segments};
use crate::compare::Outcome;
use crate::history::{Entry, History, Metric, SeriesId, mean_cost};
use crate::stats::{FALSE_ALARM_RATE, StudentBounds, Variance, noise_from_steps};

/// The fewest nights in which a change can be found.
pub const LEAST_NIGHTS: usize = 2 * NIGHTS_TO_HOLD;
/// A series that has been absent for this many nights is no longer judged.
const NIGHTS_TO_RETIRE: usize = 30;

/// A history, analysed.
#[derive(Debug, Clone, Serialize)]
pub struct Trend {
    /// The verdict on the latest levels.
    pub outcome: Outcome,
    /// That verdict in a sentence.
    pub headline: String,
    /// Why the history cannot be judged in full. Any of these keeps it from passing.
    pub problems: Vec<String>,
    /// What to keep in mind.
    pub notes: Vec<String>,
    /// The smallest change that matters.
    pub threshold_pct: f64,
    /// Oldest first.
    pub nights: Vec<Night>,
    /// Changes, grouped by night and direction.
    pub events: Vec<Event>,
    /// Each figure that was followed.
    pub tracks: Vec<Track>,
}

/// One run, or the repeats that one command made.
#[derive(Debug, Clone, Serialize)]
pub struct Night {
    /// Its path below the history's folder.
    pub name: String,
    /// When it ran. Empty if unknown.
    pub date: String,
    /// The positions of its runs in the history.
    #[serde(skip)]
    pub runs: Vec<usize>,
}

/// One figure of one series over the nights.
#[derive(Debug, Clone, Serialize)]
pub struct Track {
    /// The series.
    #[serde(flatten)]
    pub id: SeriesId,
    /// The figure.
    pub metric: Metric,
    /// Its value on the last night that has it.
    pub latest: f64,
    /// Whether a recent night has it.
    pub current: bool,
    /// Its steady levels, oldest first.
    pub levels: Vec<Level>,
    /// Whether the latest level is worse than the one before it, or than the first.
    pub regressed: bool,
    /// Whether the last night is far worse than its level, though too briefly to count.
    pub suspect: bool,
    /// Its value on each night that has it.
    #[serde(skip)]
    pub points: Vec<(usize, f64)>,
}

/// A stretch of nights with a steady value.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Level {
    /// The position of its first night.
    pub from_night: usize,
    /// Its geometric mean.
    pub value: f64,
}

/// Analyses a history, or only its `last` nights.
pub fn trend(history: &History, threshold_pct: f64, last: Option<usize>) -> Trend {
    let mut nights = nights(history);
    nights.drain(..nights.len().saturating_sub(last.unwrap_or(usize::MAX)));
    let runs: Vec<Vec<&Entry>> = nights
        .iter()
        .map(|night| night.runs.iter().map(|run| &history.runs[*run]).collect())
        .collect();
    let tracks = tracks(history, &runs, threshold_pct);
    let events = events::group(&tracks, &runs);
    summary::conclude(history, nights, events, tracks, threshold_pct)
}

fn nights(history: &History) -> Vec<Night> {
    let mut nights = IndexMap::<(&str, Option<usize>), Night>::new();
    for (index, run) in history.runs.iter().enumerate() {
        // Repeats sit together in a folder of their own.
        let folder = run.path.parent().filter(|parent| *parent != history.root);
        let night =
            nights.entry((&run.batch, folder.is_none().then_some(index))).or_insert_with(|| {
                Night { name: history.name_of(&run.path), date: run.date.clone(), runs: Vec::new() }
            });
        night.runs.push(index);
        if let Some(folder) = folder.filter(|_| night.runs.len() == 2) {
            night.name = history.name_of(folder);
        }
    }
    nights.into_values().collect()
}

/// A track before its candidate boundaries are tested.
struct Draft<'a> {
    id: &'a SeriesId,
    metric: Metric,
    nights: Vec<usize>,
    costs: Vec<f64>,
    segments: Segments,
}

fn tracks(history: &History, nights: &[Vec<&Entry>], threshold_pct: f64) -> Vec<Track> {
    let drafts = drafts(history, nights);
    let mut variances = HashMap::<Metric, Vec<Variance>>::new();
    for draft in &drafts {
        variances.entry(draft.metric).or_default().push(draft.segments.variance());
    }
    let typical: HashMap<_, _> =
        variances.iter().map(|(m, all)| (*m, Variance::typical(all))).collect();
    let places: usize = drafts.iter().map(|draft| draft.costs.len()).sum();
    let chance = FALSE_ALARM_RATE / 2.0 / places.max(1) as f64;
    let mut bounds = StudentBounds::default();
    let finish = |draft: Draft| {
        let variance = draft.segments.variance().pooled_with(typical[&draft.metric]);
        let by_chance = bounds.get(variance.freedom, chance) * variance.value.sqrt();
        draft.finish(nights, by_chance, threshold_pct)
    };
    drafts.into_iter().map(finish).collect()
}

fn drafts<'a>(history: &'a History, nights: &[Vec<&Entry>]) -> Vec<Draft<'a>> {
    let mut nights_of = vec![Vec::new(); history.series.len()];
    for (night, runs) in nights.iter().enumerate() {
        runs.iter().flat_map(|run| run.series()).for_each(|series| nights_of[series].push(night));
    }
    let mut drafts = Vec::new();
    for (series, (id, mut present)) in history.series.iter().zip(nights_of).enumerate() {
        present.dedup();
        let points = |metric| {
            let cost = move |night: usize| mean_cost(nights[night].iter().copied(), series, metric);
            present.iter().filter_map(move |&night| Some((night, cost(night)?)))
        };
        for metric in Metric::judged(|metric| points(metric).next().is_some()) {
            let (nights, costs): (Vec<_>, Vec<_>) = points(metric).unzip();
            drafts.push(Draft {
                id,
                metric,
                nights,
                segments: Segments::candidates(&costs),
                costs,
            });
        }
    }
    drafts
}

impl Draft<'_> {
    /// `by_chance` is how far noise alone may move one night.
    fn finish(mut self, all: &[Vec<&Entry>], by_chance: f64, threshold_pct: f64) -> Track {
        let metric = self.metric;
        let latest_cost = self.costs[self.costs.len() - 1];
        let latest = metric.value(latest_cost);
        let rounding = (self.id.resolution(metric, latest) / latest).ln_1p().min(1.0);
        let thresholds = metric.thresholds(threshold_pct);
        let boots: Vec<&str> =
            self.nights.iter().map(|night| all[*night][0].boot.as_str()).collect();
        let by_reboot = reboot_bound(&boots, &self.costs);
        self.segments.keep(|Boundary { at, change, error }| {
            let rebooted = boots[*at - 2..*at + 2].windows(2).any(|pair| pair[0] != pair[1]);
            let least = (by_chance * error + rounding).max(if rebooted { by_reboot } else { 0.0 });
            change.abs() >= least.max(thresholds[usize::from(*change > 0.0)])
        });

        let levels: Vec<(usize, f64)> = self.segments.levels().collect();
        let level = levels[levels.len() - 1].1;
        let earlier = [levels[0].1, levels[levels.len().saturating_sub(2)].1];
        let last_night = self.nights[self.nights.len() - 1];
        let current = all.len() - last_night <= NIGHTS_TO_RETIRE;
        let lasting = thresholds[1].max(by_chance * (2.0 / NIGHTS_TO_HOLD as f64).sqrt());
        Track {
            id: self.id.clone(),
            metric,
            latest,
            current,
            regressed: current && (level > earlier[1] || level - earlier[0] >= lasting),
            suspect: current && latest_cost - level >= thresholds[1].max(by_chance + rounding),
            levels: (levels.iter())
                .map(|&(at, cost)| Level { from_night: self.nights[at], value: metric.value(cost) })
                .collect(),
            points: self
                .nights
                .iter()
                .zip(&self.costs)
                .map(|(n, c)| (*n, metric.raw(*c)))
                .collect(),
        }
    }
}

/// How far a reboot alone may move the level, where boots last several nights and are many.
fn reboot_bound(boots: &[&str], costs: &[f64]) -> f64 {
    const LEAST_BOOTS: usize = 6;
    const DEVIATIONS: f64 = 5.0;
    let nights: Vec<_> = boots.iter().zip(costs).collect();
    let by_boot = nights.chunk_by(|a, b| a.0 == b.0);
    let means: Vec<f64> = by_boot.map(|boot| boot.iter().map(|(_, cost)| *cost).mean()).collect();
    let applies = means.len() >= LEAST_BOOTS && 2 * means.len() <= costs.len();
    if applies { DEVIATIONS * std::f64::consts::SQRT_2 * noise_from_steps(&means) } else { 0.0 }
}
