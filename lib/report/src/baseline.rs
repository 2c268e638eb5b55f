//! The accepted levels of a history, laid out.

use std::collections::BTreeMap;

use fabbench_results::history::Decision;
use fabbench_results::text::{count, figure, size};
use fabbench_results::trend::Trend;

use crate::document::signed;
use crate::{Document, Section, Sheet};

/// The level that each series of the last runs is judged against.
pub fn baseline(trend: &Trend) -> Document {
    let mains = trend.tracks.chunk_by(|a, b| a.series == b.series).map(|tracks| &tracks[0]);
    let (mut starts, mut rows) = (BTreeMap::<usize, usize>::new(), Vec::new());
    for track in mains.filter(|track| track.current) {
        // A series' first night is its baseline from the next night on.
        let (value, from_night, nights) = match track.baseline {
            Some(accepted) => (accepted.value, accepted.from_night, accepted.nights),
            None => (track.latest, track.levels[0].from_night, 1),
        };
        *starts.entry(from_night).or_default() += 1;
        let noise = track.baseline.and_then(|accepted| accepted.noise_pct);
        rows.push(vec![
            track.id.title(),
            format!("{} {}", track.metric, track.metric.unit()),
            size(track.id.size_bytes),
            figure(value),
            noise.map_or("unknown".into(), |pct| format!("{pct:.1}%")),
            nights.to_string(),
            signed(100.0 * (track.latest / value - 1.0)),
            trend.nights[from_night].title(),
        ]);
    }
    let headline = match starts.iter().max_by_key(|(_, series)| **series) {
        Some((night, series)) if *series == rows.len() => {
            format!(
                "The baseline of all {series} series starts at {}",
                trend.nights[*night].title()
            )
        }
        Some((night, series)) => {
            format!(
                "The baseline of {series} of {} series starts at {}",
                rows.len(),
                trend.nights[*night].title()
            )
        }
        None => format!(
            "The last of {} measured nothing to show a baseline for",
            count(trend.nights.len(), "night")
        ),
    };
    let decisions = trend.history().decisions.iter().map(|(decision, run)| match decision {
        Decision::From => format!("accepted from {} on", run.display()),
        Decision::Exclude => format!("{} does not count", run.display()),
    });
    let headings = vec![
        "series",
        "figure",
        "size",
        "baseline",
        "noise",
        "good nights",
        "last run",
        "starts at",
    ];
    Document {
        outcome: trend.outcome,
        headline,
        problems: Vec::new(),
        notes: vec![format!("the verdict on the last run is now \"{}\"", trend.headline)],
        sections: vec![
            Section::list("Decisions in baseline.txt", decisions),
            Section::sheet("Levels", Sheet { headings, figures: 2..7, rows }),
        ],
    }
}
