//! Figures night by night, with their change points.

use std::collections::HashSet;

use fabbench_results::history::Metric;
use fabbench_results::trend::{Track, Trend};
use indexmap::{IndexMap, IndexSet};

use super::chart::{Chart, Line, Scale};

/// The figures that moved most in each change, latest first, then one figure of each test.
pub(super) fn charts(trend: &Trend) -> Vec<Chart> {
    const PER_EVENT: usize = 2;
    let moved = trend.events.iter().rev().flat_map(|event| {
        let mut series = HashSet::new();
        event
            .steps
            .iter()
            .filter(move |step| series.insert(&trend.tracks[step.track].id))
            .take(PER_EVENT)
    });
    let mut chosen: IndexSet<usize> = moved.map(|step| step.track).collect();
    let mut of_test = IndexMap::new();
    for (index, track) in trend.tracks.iter().enumerate().filter(|(_, track)| track.current) {
        // Latency is judged at its smallest size, and bandwidth at its largest.
        let place =
            of_test.entry((&track.id.test, &track.id.transport, &track.id.op)).or_insert(index);
        if track.id.is_stream() && track.id.size_bytes > trend.tracks[*place].id.size_bytes {
            *place = index;
        }
    }
    chosen.extend(of_test.into_values());
    chosen.into_iter().map(|track| chart(trend, &trend.tracks[track])).collect()
}

fn chart(trend: &Trend, track: &Track) -> Chart {
    let last = track.points.last().map_or(0, |(night, _)| *night);
    let marks: Vec<f64> = track.levels.iter().skip(1).map(|l| l.from_night as f64 - 0.5).collect();
    let mut edges = vec![track.levels[0].from_night as f64];
    edges.extend(marks.iter().chain([&(last as f64)]));
    let steps = track.levels.iter().zip(edges.windows(2));
    let level = steps.flat_map(|(level, ends)| [(ends[0], level.value), (ends[1], level.value)]);
    let nightly = track.points.iter().map(|(night, value)| (*night as f64, *value));
    let line = |name: &str, points| Line { name: name.into(), points, bands: Vec::new() };
    let unit = if track.metric == Metric::Bandwidth { "MB/s" } else { "microseconds" };
    let state = if track.regressed { "; the latest level is a regression" } else { "" };
    Chart {
        title: track.id.name(),
        caption: format!("{}{state}", track.metric),
        x: (Scale::Dates(days(trend)), "night"),
        y: (Scale::Linear, unit),
        lines: vec![line("each night", nightly.collect()), line("level", level.collect())],
        marks,
    }
}

/// Each night's day, or its number if the day is unknown.
fn days(trend: &Trend) -> Vec<String> {
    let plain = |day: &&str| day.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    let days = trend.nights.iter().map(|night| night.date.get(..10).filter(plain));
    days.enumerate().map(|(index, day)| day.map_or((index + 1).to_string(), Into::into)).collect()
}
