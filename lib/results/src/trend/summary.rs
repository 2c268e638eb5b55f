//! A trend's outcome and notes, in words.

use std::collections::HashSet;

use indexmap::IndexSet;

use super::{Event, LEAST_NIGHTS, NIGHTS_TO_HOLD, Night, Track, Trend};
use crate::compare::Outcome;
use crate::history::History;
use crate::text::{count, some_of};

pub(super) fn conclude(
    history: &History,
    nights: Vec<Night>,
    events: Vec<Event>,
    tracks: Vec<Track>,
    threshold_pct: f64,
) -> Trend {
    let series = |which: fn(&Track) -> bool| {
        tracks.iter().filter(|track| which(track)).map(|t| &t.id).collect::<HashSet<_>>().len()
    };
    let (all, regressed) = (series(|_| true), series(|track| track.regressed));
    let problems = problems(history, &nights, &tracks);
    let outcome = Outcome::of(regressed, &problems);
    let headline = format!(
        "{outcome}: {regressed} of {all} series are at a worse level, after {} in {}",
        count(events.len(), "change"),
        count(nights.len(), "night"),
    );
    let notes = notes(history, &nights, &tracks);
    Trend { outcome, headline, problems, notes, threshold_pct, nights, events, tracks }
}

fn problems(history: &History, nights: &[Night], tracks: &[Track]) -> Vec<String> {
    let latest = nights.last().into_iter().flat_map(|night| &night.runs);
    let mut problems: Vec<String> = latest.filter_map(|run| history.runs[*run].problem()).collect();
    if tracks.iter().all(|track| track.points.len() < LEAST_NIGHTS) {
        problems.push(format!(
            "a trend needs {LEAST_NIGHTS} nights of a series; until then use compare"
        ));
    }
    problems
}

fn notes(history: &History, nights: &[Night], tracks: &[Track]) -> Vec<String> {
    let mut notes = history.notes.clone();
    let suspects: IndexSet<String> =
        tracks.iter().filter(|track| track.suspect).map(|track| track.id.name()).collect();
    if !suspects.is_empty() {
        notes.push(format!(
            "the last night is much worse in {} series, which counts once it has held for \
             {NIGHTS_TO_HOLD} nights: {}",
            suspects.len(),
            some_of(&suspects, 3)
        ));
    }
    let undated = nights.iter().filter(|night| night.date.is_empty()).count();
    if undated > 0 {
        notes
            .push(format!("{} without a date came first, in order of name", count(undated, "run")));
    }
    let incomplete = history.runs.iter().filter(|run| run.failure.is_some()).count();
    if incomplete > 0 {
        notes.push(format!("whole rows of {} were used", count(incomplete, "incomplete run")));
    }
    notes
}
