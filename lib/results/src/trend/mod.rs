//! A whole history: the verdict on its latest runs, and the nights on which figures changed.

mod events;

use serde::Serialize;

pub use self::events::{Event, Step};
pub use crate::baseline::NIGHTS_TO_HOLD;
use crate::baseline::{Column, Scale, Timeline};
use crate::compare::nightly::{self, Assessed};
use crate::compare::{Comparison, Outcome, Regression, Verdict};
pub use crate::history::Night;
use crate::history::{Entry, History, Metric, SeriesId};
use crate::stats::Variance;
use crate::text::count;

/// The fewest nights in which a lasting change can be found.
pub const LEAST_NIGHTS: usize = 2 * NIGHTS_TO_HOLD;

/// A history, analysed.
#[derive(Debug, Clone, Serialize)]
pub struct Trend {
    /// The verdict on the last run of each command.
    pub outcome: Outcome,
    /// That verdict in a sentence.
    pub headline: String,
    /// Why the history cannot be judged in full. Any of these keeps it from passing.
    pub problems: Vec<String>,
    /// What to keep in mind.
    pub notes: Vec<String>,
    /// The smallest change that matters.
    pub threshold_pct: f64,
    /// What is worse than the baseline now.
    pub regressions: Vec<Regression>,
    /// Oldest first.
    pub nights: Vec<Night>,
    /// Lasting changes, grouped by night and direction.
    pub events: Vec<Event>,
    /// Each figure that was followed.
    pub tracks: Vec<Track>,
    /// The last run of each command, against the baseline.
    #[serde(skip)]
    pub latest: Comparison,
    #[serde(skip)]
    timeline: Timeline,
}

/// One figure of one series over the nights.
#[derive(Debug, Clone, Serialize)]
pub struct Track {
    /// The series.
    #[serde(flatten)]
    pub id: SeriesId,
    /// The series' position in [`Trend::history`].
    #[serde(skip)]
    pub series: usize,
    /// The figure.
    pub metric: Metric,
    /// Whether only a very large change in it counts.
    pub secondary: bool,
    /// Its value on the last night that has it.
    pub latest: f64,
    /// Whether the last run of a command has it.
    pub current: bool,
    /// What that run is judged against.
    pub baseline: Option<Accepted>,
    /// Its steady levels, oldest first.
    pub levels: Vec<Level>,
    /// Whether it is worse than its baseline.
    pub regressed: bool,
    /// Whether it may be much worse, though noise hides it.
    pub suspect: bool,
}

/// A figure's accepted level.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Accepted {
    /// The geometric mean of its good nights.
    pub value: f64,
    /// The position of the first of them.
    pub from_night: usize,
    /// How many they are.
    pub nights: usize,
    /// The standard deviation of one good night, in percent, if there are several.
    pub noise_pct: Option<f64>,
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
    let timeline = Timeline::new(history.without_excluded(last), 0, threshold_pct);
    let both = timeline.map(|column| {
        let assessed = Assessed::of(&timeline, column);
        Some((track(&timeline, column, assessed.as_ref()), assessed))
    });
    let (mut tracks, assessed): (Vec<Track>, Vec<_>) = both.into_iter().unzip();
    let latest = nightly::compare(&timeline, &Vec::from_iter(assessed.into_iter().flatten()));
    let judged = tracks.iter_mut().filter(|track| track.baseline.is_some());
    for (track, figure) in judged.zip(latest.series.iter().flat_map(|series| &series.figures)) {
        (track.regressed, track.suspect) = (figure.verdict == Verdict::Regressed, figure.suspect);
    }
    let mut notes = latest.notes.clone();
    let undated = timeline.nights.iter().filter(|night| night.date.is_empty()).count();
    if undated > 0 {
        notes.push(format!("{} with no date came first, in order of name", count(undated, "run")));
    }
    Trend {
        outcome: latest.outcome,
        headline: latest.headline.clone(),
        problems: latest.problems.clone(),
        notes,
        threshold_pct,
        regressions: latest.regressions.clone(),
        nights: timeline.nights.clone(),
        events: events::group(&tracks, &timeline),
        tracks,
        latest,
        timeline,
    }
}

impl Trend {
    /// The runs that were analysed. The positions in nights and tracks refer to it.
    pub fn history(&self) -> &History {
        &self.timeline.history
    }

    /// The last run of each command, with its repeats.
    pub fn latest_runs(&self) -> impl Iterator<Item = &Entry> {
        self.timeline.latest_runs()
    }

    /// A track's value on each night that has it.
    pub fn values(&self, track: &Track) -> Vec<(usize, f64)> {
        let points = self.timeline.points(track.series..track.series + 1).remove(0);
        let values = points[track.metric as usize].iter();
        values.map(|point| (point.night, track.metric.raw(point.cost))).collect()
    }

    /// Keeps a history from passing if it is too short to show lasting changes.
    pub fn require_least_nights(&mut self) {
        if self.nights.len() < LEAST_NIGHTS {
            self.problems
                .push(format!("a trend needs {LEAST_NIGHTS} nights; until then, use compare"));
            if self.outcome == Outcome::Pass {
                self.outcome = Outcome::Undecided;
                self.headline =
                    format!("Undecided: there are only {}", count(self.nights.len(), "night"));
            }
        }
    }
}

fn track(timeline: &Timeline, column: &Column, assessed: Option<&Assessed>) -> Track {
    let &Column { series, metric, secondary, points } = column;
    let mut levels = Vec::new();
    if !secondary {
        let (segments, _) =
            Scale::of(timeline, column).split(column, &Vec::from_iter(0..points.len()));
        levels.extend(segments.levels().map(|(nights, cost)| Level {
            from_night: points[nights.start].night,
            value: metric.value(cost),
        }));
    }
    let baseline = assessed.and_then(|assessed| assessed.baseline.as_ref()).map(|baseline| {
        let deviations = Vec::from_iter(baseline.deviations.iter().map(|(_, by)| f64::from(*by)));
        let noise = Variance::within([&deviations[..]]);
        Accepted {
            value: metric.value(baseline.level),
            from_night: baseline.from_night,
            nights: baseline.nights,
            noise_pct: (noise.freedom > 0.0).then(|| Metric::Mean.percent(noise.value.sqrt())),
        }
    });
    Track {
        id: timeline.history.series[series].clone(),
        series,
        metric,
        secondary,
        latest: metric.value(points[points.len() - 1].cost),
        current: assessed.is_some(),
        baseline,
        levels,
        regressed: false,
        suspect: false,
    }
}
