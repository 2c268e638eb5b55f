//! Groups the series that moved together, and finds what changed on the hosts that night.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::Track;
use crate::compare::Verdict;
use crate::history::{Difference, Entry, differences};

/// Figures that moved the same way on the same night, give or take one.
#[derive(Debug, Clone, Serialize)]
pub struct Event {
    /// The position of the first night at the new level.
    pub night: usize,
    /// Regressed or improved.
    pub verdict: Verdict,
    /// The figures that moved, the largest change first.
    pub steps: Vec<Step>,
    /// Whether the hosts were booted again since the night before.
    pub rebooted: bool,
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

pub(super) fn group(tracks: &[Track], nights: &[Vec<&Entry>]) -> Vec<Event> {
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
        let (rebooted, differences) = what_changed(&tracks[together[0].track], night, nights);
        events.push(Event { night, verdict, steps: together, rebooted, differences });
    }
    events.sort_by_key(|event| (event.night, event.verdict));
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
fn what_changed(track: &Track, night: usize, nights: &[Vec<&Entry>]) -> (bool, Vec<Difference>) {
    let last = track.points.len() - 1;
    let at = track.points.partition_point(|(known, _)| *known < night).clamp(1, last);
    let runs = |point: usize| &nights[track.points[point.min(last)].0];
    let mut found = differences(runs(at - 1), runs(at));
    // Noise can misplace a step by one night.
    if found.is_empty() {
        found = differences(runs(at.saturating_sub(2)), runs(at + 1));
    }
    let (before, after) = (runs(at - 1)[0], runs(at)[0]);
    (before.boot_known && after.boot_known && before.boot != after.boot, found)
}
