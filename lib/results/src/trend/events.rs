//! Groups the series that moved together, and finds what changed on the hosts that night.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Track;
use crate::baseline::Timeline;
use crate::compare::{Verdict, rebooted};
use crate::history::{Difference, differences_on};

/// Looking up what changed means reading runs again. The latest events get this many hosts' worth.
const MOST_HOST_RECORDS: usize = 2000;
/// Of an event on more hosts than this, all hosts are looked at.
const MOST_HOSTS_NAMED: usize = 16;

/// Figures that moved the same way on the same night, give or take one.
#[derive(Debug, Clone, Serialize)]
pub struct Event {
    /// The position of the first night at the new level.
    pub night: usize,
    /// Regressed or improved.
    pub verdict: Verdict,
    /// The figures that moved, the largest change first.
    pub steps: Vec<Step>,
    /// Whether a host was rebooted since the night before. Absent if that night was not looked up.
    pub rebooted: Option<bool>,
    /// What changed in hosts and options.
    pub differences: Vec<Difference>,
}

/// One figure's move from one level to the next.
#[derive(Debug, Clone, Serialize)]
pub struct Step {
    /// The position of its track.
    pub track: usize,
    /// The level before.
    pub before: f64,
    /// The level after.
    pub after: f64,
    /// The change of the value.
    pub change_pct: f64,
}

pub(super) fn group(tracks: &[Track], timeline: &Timeline) -> Vec<Event> {
    let mut steps = steps_by_night(tracks);
    let mut fullest: Vec<_> = steps.iter().map(|(key, all)| (Reverse(all.len()), *key)).collect();
    fullest.sort();
    let mut events = Vec::new();
    for (_, (night, verdict)) in fullest {
        let Some(mut together) = steps.remove(&(night, verdict)) else { continue };
        for neighbour in [night - 1, night + 1] {
            together.extend(steps.remove(&(neighbour, verdict)).unwrap_or_default());
        }
        together.sort_by(|a, b| b.change_pct.abs().total_cmp(&a.change_pct.abs()));
        events.push(Event {
            night,
            verdict,
            steps: together,
            rebooted: None,
            differences: Vec::new(),
        });
    }
    events.sort_by_key(|event| (event.night, event.verdict));
    let hosts = timeline.history.runs.iter().map(|run| run.boots.len()).max().unwrap_or(0);
    for event in events.iter_mut().rev().take((MOST_HOST_RECORDS / hosts.max(1)).max(1)) {
        explain(event, tracks, timeline);
    }
    events
}

fn steps_by_night(tracks: &[Track]) -> BTreeMap<(usize, Verdict), Vec<Step>> {
    let mut steps = BTreeMap::<_, Vec<Step>>::new();
    for (track, Track { levels, metric, .. }) in tracks.iter().enumerate() {
        for pair in levels.windows(2) {
            let (before, after) = (pair[0].value, pair[1].value);
            let change = metric.cost(after) - metric.cost(before);
            let verdict = if change > 0.0 { Verdict::Regressed } else { Verdict::Improved };
            let step = Step { track, before, after, change_pct: metric.percent(change) };
            steps.entry((pair[1].from_night, verdict)).or_default().push(step);
        }
    }
    steps
}

/// Compares the runs of this very series around the night: others may have another plan.
fn explain(event: &mut Event, tracks: &[Track], timeline: &Timeline) {
    let Track { series, metric, .. } = tracks[event.steps[0].track];
    let points = &timeline.points(series..series + 1)[0][metric as usize];
    let last = points.len() - 1;
    let at = points.partition_point(|point| point.night < event.night).clamp(1, last);
    let runs = |point: usize| timeline.runs_with(points[point.min(last)].night, series);
    let ids = event.steps.iter().map(|step| &tracks[step.track].id);
    let mut hosts = Vec::from_iter(
        BTreeSet::from_iter(ids.flat_map(|id| [&id.src, &id.dst])).into_iter().cloned(),
    );
    if hosts.len() > MOST_HOSTS_NAMED
        || hosts.iter().any(|host| !runs(at)[0].boots.contains_key(host))
    {
        hosts.clear();
    }
    event.rebooted = Some(rebooted(&hosts, &runs(at - 1), &runs(at)));
    event.differences = differences_on(&hosts, &runs(at - 1), &runs(at));
    // Noise can misplace a step by one night.
    if event.differences.is_empty() {
        event.differences = differences_on(&hosts, &runs(at.saturating_sub(2)), &runs(at + 1));
    }
}
