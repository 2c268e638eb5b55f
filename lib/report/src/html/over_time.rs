//! The intervals of a run with `--interval`.

use fabbench_results::text::size;
use fabbench_results::{Error, TimePoint, Timeline, timelines};

use super::chart::{COLOURS, Chart, Line, Points, Scale};
use super::runs::Overlay;

/// Also gives the reasons why some could not be read.
pub(super) fn charts(overlays: &[Overlay]) -> (Vec<Chart>, Vec<Error>) {
    let (mut charts, mut problems) = (Vec::new(), Vec::new());
    for run in overlays.iter().flat_map(|overlay| &overlay.runs) {
        let mut links = timelines(&run.path).unwrap_or_else(|error| {
            problems.push(error);
            Vec::new()
        });
        // Not all charts of a large cluster are shown, so the least steady links go first.
        links.sort_by(|one, other| unsteadiness(other).total_cmp(&unsteadiness(one)));
        charts.extend(links.chunks(COLOURS.len()).map(|links| chart(links, &run.date)));
    }
    (charts, problems)
}

fn unsteadiness(link: &Timeline) -> f64 {
    let values = || link.points.iter().filter_map(|point| point.value);
    let range = values().fold(0.0, f64::max) / values().fold(f64::MAX, f64::min);
    if link.points.iter().any(|point| point.has_gap) { f64::INFINITY } else { range }
}

fn points(link: &Timeline, figure: fn(&TimePoint) -> Option<f64>) -> Points {
    link.points.iter().filter_map(|point| Some((point.time_s, figure(point)?))).collect()
}

fn chart(links: &[Timeline], date: &str) -> Chart {
    let Timeline { first, per_point, .. } = &links[0];
    let (y, figure) = match first.is_stream() {
        true => ((Scale::FromZero, "Gb/s"), "payload that arrived"),
        false => ((Scale::Logarithmic, "microseconds"), "median; bands reach the maximum"),
    };
    let line = |link: &Timeline| Line {
        name: link.first.title(),
        points: points(link, |point| point.value),
        bands: Vec::from_iter((!first.is_stream()).then(|| points(link, |point| point.max_us))),
    };
    let gaps = links.iter().flat_map(|link| &link.points).filter(|point| point.has_gap);
    let marks = Vec::from_iter(gaps.map(|point| point.time_s));
    let mut caption = format!("from {date}; {figure}");
    if *per_point > 1 {
        caption += &format!("; each point is the worst of {per_point} intervals");
    }
    if !marks.is_empty() {
        caption += "; rules mark intervals without a figure";
    }
    Chart {
        title: format!("{} at {}", first.test, size(first.size_bytes)),
        caption,
        x: (Scale::FromZero, "seconds"),
        y,
        lines: links.iter().map(line).collect(),
        marks,
    }
}
