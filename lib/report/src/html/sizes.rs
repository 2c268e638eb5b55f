//! Latency and bandwidth against message size.

use std::collections::BTreeMap;

use fabbench_results::SampleKind;
use fabbench_results::history::{Metric, SeriesId, typical};
use fabbench_results::text::join;
use indexmap::{IndexMap, IndexSet};

use super::chart::{COLOURS, Chart, Line, Points, Scale};
use super::runs::Overlay;

/// One overlay's series of one test, by size.
pub(super) struct Sweep<'a> {
    pub overlay: &'a Overlay<'a>,
    pub name: String,
    pub series: BTreeMap<u64, usize>,
}

/// Sweeps that can share a chart, under their test and what a sample times.
pub(super) type Tests<'a> = IndexMap<(&'a str, Option<SampleKind>), Vec<Sweep<'a>>>;

pub(super) fn sweeps<'a>(overlays: &'a [Overlay<'a>]) -> Tests<'a> {
    let mut tests = Tests::new();
    for overlay in overlays {
        let present: IndexSet<usize> = overlay.runs.iter().flat_map(|run| run.series()).collect();
        let mut places = IndexMap::<SeriesId, usize>::new();
        for series in present {
            let id = &overlay.history.series[series];
            let is_drawn =
                |pairs: &IndexSet<_>| id.src.is_empty() || pairs.contains(&(&*id.src, &*id.dst));
            if !overlay.pairs.as_ref().is_none_or(is_drawn) {
                continue;
            }
            let sweeps = tests.entry((id.common_test(), id.sample)).or_default();
            // A sweep goes on through changes of algorithm, unless they share a size.
            let mut key =
                SeriesId { size_bytes: 0, window: None, algorithm: "".into(), ..id.clone() };
            if places.get(&key).is_some_and(|at| sweeps[*at].series.contains_key(&id.size_bytes)) {
                key.algorithm.clone_from(&id.algorithm);
            }
            let name = join([&overlay.name, &key.title(), &key.conditions.describe()], ": ");
            let place = *places.entry(key).or_insert_with(|| {
                sweeps.push(Sweep { overlay, name, series: BTreeMap::new() });
                sweeps.len() - 1
            });
            sweeps[place].series.insert(id.size_bytes, series);
        }
    }
    tests
}

pub(super) fn charts(tests: &Tests) -> Vec<Chart> {
    let groups =
        tests.iter().flat_map(|(test, all)| all.chunks(COLOURS.len()).map(move |s| (test, s)));
    groups.map(|(&(test, sample), sweeps)| chart(test, sample, sweeps)).collect()
}

fn chart(test: &str, sample: Option<SampleKind>, sweeps: &[Sweep]) -> Chart {
    let has = |metric| sweeps.iter().all(|sweep| !points(sweep, metric).is_empty());
    let centre = if has(Metric::Median) { Metric::Median } else { Metric::Mean };
    let (metric, y, caption) = match sample {
        Some(SampleKind::Window) => {
            (Metric::Bandwidth, (Scale::FromZero, "MB/s"), "payload that arrived".to_owned())
        }
        _ => {
            let of = sample.map_or("a sample", |kind| kind.describe(test));
            let bands = if has(Metric::P99) { "; bands reach p99 and p99.9" } else { "" };
            (centre, (Scale::Logarithmic, "microseconds"), format!("{centre} of {of}{bands}"))
        }
    };
    let line = |sweep: &Sweep| Line {
        name: sweep.name.clone(),
        points: points(sweep, metric),
        bands: [Metric::P99, Metric::P999].map(|tail| points(sweep, tail)).into(),
    };
    let (x, lines) = ((Scale::Bytes, "message size, bytes"), sweeps.iter().map(line).collect());
    Chart { title: test.into(), caption, x, y, lines, marks: Vec::new() }
}

fn points(sweep: &Sweep, metric: Metric) -> Points {
    let value = |series: &usize| typical(sweep.overlay.runs.iter().copied(), *series, metric);
    sweep.series.iter().filter_map(|(size, series)| Some((*size as f64, value(series)?))).collect()
}
