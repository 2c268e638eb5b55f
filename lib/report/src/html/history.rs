//! Figures night by night, with their change points.

use std::collections::HashSet;

use fabbench_results::history::Metric;
use fabbench_results::trend::{Track, Trend};
use indexmap::{IndexMap, IndexSet};

use super::chart::{Chart, Line, Scale};

/// The worst figure of each regression, those that moved most in the latest changes, and then one
/// figure of each test.
pub(super) fn charts(trend: &Trend) -> Vec<Chart> {
    const PER_EVENT: usize = 2;
    const MOST_OF_A_KIND: usize = 8;
    let moved = trend.events.iter().rev().flat_map(|event| {
        let mut series = HashSet::new();
        event
            .steps
            .iter()
            .filter(move |step| series.insert(&trend.tracks[step.track].id))
            .take(PER_EVENT)
    });
    let worst = trend.regressions.iter().take(MOST_OF_A_KIND).filter_map(|regression| {
        let metric = regression.worst_figure.metric;
        trend.tracks.iter().position(|track| track.metric == metric && track.id == regression.worst)
    });
    let mut chosen: IndexSet<usize> =
        worst.chain(moved.map(|step| step.track).take(MOST_OF_A_KIND)).collect();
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
    let values = trend.values(track);
    let last = values.last().map_or(0, |(night, _)| *night);
    let marks: Vec<f64> = track.levels.iter().skip(1).map(|l| l.from_night as f64 - 0.5).collect();
    let mut edges = Vec::from_iter(values.first().map(|(night, _)| *night as f64));
    edges.extend(marks.iter().chain([&(last as f64)]));
    let steps = track.levels.iter().zip(edges.windows(2));
    let level = steps.flat_map(|(level, ends)| [(ends[0], level.value), (ends[1], level.value)]);
    let nightly = values.iter().map(|(night, value)| (*night as f64, *value));
    let baseline = track
        .baseline
        .iter()
        .flat_map(|of| [of.from_night, last].map(|night| (night as f64, of.value)));
    let line = |name: &str, points| Line { name: name.into(), points, bands: Vec::new() };
    let unit = if track.metric == Metric::Bandwidth { "MB/s" } else { "microseconds" };
    let state = if track.regressed { "; worse than the baseline" } else { "" };
    Chart {
        title: track.id.name(),
        caption: format!("{}{state}", track.metric),
        x: (Scale::Dates(days(trend)), "night"),
        y: (Scale::Linear, unit),
        lines: vec![
            line("each night", nightly.collect()),
            line("lasting level", level.collect()),
            line("baseline", baseline.collect()),
        ],
        marks,
    }
}

/// Each night's day, or its number if the day is unknown or always the same.
fn days(trend: &Trend) -> Vec<String> {
    let plain = |day: &&str| day.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    let days = Vec::from_iter(trend.nights.iter().map(|night| night.date.get(..10).filter(plain)));
    let several = days.first() != days.last();
    let label = |(index, day): (usize, &Option<&str>)| {
        day.filter(|_| several).map_or((index + 1).to_string(), Into::into)
    };
    days.iter().enumerate().map(label).collect()
}
