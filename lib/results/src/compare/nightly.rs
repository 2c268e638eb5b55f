//! Judges the latest runs of a history against its accepted baseline.

use std::collections::HashSet;

use super::matching::caveat;
use super::noise::Observed;
use super::regressions::{self, Onset};
use super::verdict::Noise;
use super::{Basis, Comparison, Figure, SeriesChange, judge, summary};
use crate::baseline::{Baseline, Column, Timeline};
use crate::history::{Difference, Entry, Metric, SeriesId, differences_on};

/// Looking up what changed means reading runs again, so it is done for the first few regressions.
const MOST_EXPLAINED: usize = 8;

/// One figure of a latest run, with its baseline if it has one.
pub(crate) struct Assessed {
    pub series: usize,
    pub metric: Metric,
    /// The position of its night.
    pub night: usize,
    pub secondary: bool,
    pub baseline: Option<Baseline>,
}

impl Assessed {
    /// `None` unless a latest run has the figure.
    pub fn of(timeline: &Timeline, column: &Column) -> Option<Self> {
        let night = timeline.is_latest(column).then(|| column.last_night())?;
        let Column { series, metric, secondary, .. } = *column;
        Some(Self { series, metric, night, secondary, baseline: Baseline::of(timeline, column) })
    }
}

pub(crate) fn compare(timeline: &Timeline, assessed: &[Assessed]) -> Comparison {
    let history = &timeline.history;
    let with_baseline: Vec<(&Assessed, &Baseline)> =
        assessed.iter().filter_map(|one| Some((one, one.baseline.as_ref()?))).collect();
    let figures = Vec::from_iter(with_baseline.iter().map(|(one, baseline)| Figure {
        pair: one.series,
        id: &history.series[one.series],
        metric: one.metric,
        secondary: one.secondary,
        observed: Observed::against(baseline),
        baseline: Some(baseline),
    }));
    let mut judged = judge(&figures, Noise::BetweenNights, timeline.threshold_pct).into_iter();

    let (mut series, mut onsets) = (Vec::new(), Vec::new());
    for of_series in with_baseline.chunk_by(|a, b| a.0.series == b.0.series) {
        let at = of_series[0].0.series;
        let (id, figures) = (&history.series[at], judged.by_ref().take(of_series.len()).collect());
        let former = timeline.former_ids.get(&at);
        let caveat = former.map(|former| caveat(former, id)).unwrap_or_default();
        let mut change = SeriesChange::new(id.clone(), caveat, figures);
        let onset = change.worst_figure().map(|figure| {
            let baseline = of_series[figure].1;
            Onset {
                series: at,
                before: baseline.night_before,
                since: baseline.since,
                nights: baseline.nights_since,
            }
        });
        change.since = onset.map(|onset| timeline.nights[onset.since].title());
        series.push(change);
        onsets.push(onset);
    }

    let mut comparison = Comparison::new(Basis::Nights, timeline.threshold_pct, series);
    comparison.missing = missing(timeline);
    comparison.regressions = regressions::group(&comparison.series, &onsets);
    for regression in comparison.regressions.iter_mut().take(MOST_EXPLAINED) {
        let Some(Onset { series, before, since, .. }) = onsets[regression.typical] else {
            continue;
        };
        let [before, after] = [before, since].map(|night| timeline.runs_with(night, series));
        regression.explain(&before, &after);
    }
    comparison.differences = match comparison.regressions.first() {
        Some(regression) => regression.differences.clone(),
        None => since_the_night_before(timeline, &with_baseline),
    };
    summary::conclude_nights(&mut comparison, timeline, assessed);
    comparison
}

fn since_the_night_before(timeline: &Timeline, all: &[(&Assessed, &Baseline)]) -> Vec<Difference> {
    let Some((newest, baseline)) = all.iter().max_by_key(|(one, _)| one.night) else {
        return Vec::new();
    };
    let [before, after] =
        [baseline.previous_night, newest.night].map(|at| timeline.runs_with(at, newest.series));
    differences_on(&[], &before, &after)
}

/// The series that the same plan gave on the same hosts since the last accepted run, and not now.
fn missing(timeline: &Timeline) -> Vec<SeriesId> {
    let history = &timeline.history;
    let latest: Vec<&Entry> = timeline.latest_runs().collect();
    let mut seen = vec![false; history.series.len()];
    latest.iter().flat_map(|run| run.series()).for_each(|series| seen[series] = true);
    let tests: HashSet<_> = (history.series.iter().zip(&seen))
        .filter_map(|(id, seen)| seen.then_some((&id.tool, &id.test, id.ranks)))
        .collect();
    let mut missing = Vec::new();
    for night in timeline.nights.iter().rev() {
        for run in night.runs().map(|run| &history.runs[run]).filter(|run| run.failure.is_none()) {
            let same_job = |now: &&Entry| now.failure.is_none() && now.has_job_of(run);
            for series in run.series().take_while(|_| latest.iter().any(same_job)) {
                let id = &history.series[series];
                // Without a plan to go by, a test that is there should have all its sizes.
                if !std::mem::replace(&mut seen[series], true)
                    && (run.setup.plan.is_some() || tests.contains(&(&id.tool, &id.test, id.ranks)))
                {
                    missing.push(id.clone());
                }
            }
        }
        if night.runs().any(|run| timeline.accepted[run]) {
            break;
        }
    }
    missing
}
