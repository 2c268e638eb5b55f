//! Latency against percentile, from the runs' histograms.

use std::collections::{BTreeSet, HashMap};

use fabbench_results::history::SeriesId;
use fabbench_results::text::size;
use fabbench_results::{Error, HISTOGRAM_FILE, Run, SampleKind, curves};

use super::chart::{COLOURS, Chart, Line, Scale};
use super::runs::Overlay;
use super::sizes::Tests;

/// The size that latency is usually quoted at.
const SMALL_MESSAGE: u64 = 8;

/// Charts of a small and of the largest size of each latency test, from each overlay's last run.
pub(super) fn charts(tests: &Tests, overlays: &[Overlay]) -> Result<Vec<Chart>, Error> {
    let mut charts = Vec::new();
    let mut wanted = Vec::new();
    for ((test, sample), sweeps) in
        tests.iter().filter(|(key, _)| key.1 != Some(SampleKind::Window))
    {
        let sweeps = &sweeps[..sweeps.len().min(COLOURS.len())];
        let sizes: BTreeSet<u64> = sweeps.iter().flat_map(|s| s.series.keys().copied()).collect();
        let chosen = sizes.range(SMALL_MESSAGE..).next().into_iter().chain(sizes.last());
        for &bytes in chosen.collect::<BTreeSet<_>>() {
            for (line, sweep) in sweeps.iter().enumerate() {
                let id = sweep.series.get(&bytes).map(|at| &sweep.overlay.history.series[*at]);
                wanted.extend(id.map(|id| Wanted {
                    overlay: sweep.overlay,
                    id,
                    chart: charts.len(),
                    line,
                }));
            }
            let of = sample.map_or("a sample", SampleKind::describe);
            charts.push(Chart {
                title: format!("{test}, size {}", size(bytes)),
                caption: format!("{of}, in the last run"),
                x: (Scale::Nines, "percentile"),
                y: (Scale::Logarithmic, "microseconds"),
                lines: sweeps
                    .iter()
                    .map(|s| Line { name: s.name.clone(), ..Line::default() })
                    .collect(),
                marks: Vec::new(),
            });
        }
    }
    for overlay in overlays {
        let its_own: Vec<_> = wanted.iter().filter(|w| std::ptr::eq(w.overlay, overlay)).collect();
        fill(&mut charts, overlay, &its_own)?;
    }
    Ok(charts)
}

/// A line that waits for its histogram.
struct Wanted<'a> {
    overlay: &'a Overlay<'a>,
    id: &'a SeriesId,
    chart: usize,
    line: usize,
}

fn fill(charts: &mut [Chart], overlay: &Overlay, wanted: &[&Wanted]) -> Result<(), Error> {
    let Some(last) = overlay.runs.iter().rfind(|run| run.path.join(HISTOGRAM_FILE).is_file())
    else {
        return Ok(());
    };
    let run = Run::open(&last.path)?;
    let mut tags = HashMap::new();
    for row in &run.rows {
        // A history may tell series apart by device, or pool their hosts.
        for id in [false, true].map(|with_variant| SeriesId::of(row, with_variant)) {
            tags.extend([id.clone().without_pair(), id].map(|id| (id, row.hlog_tag.as_str())));
        }
    }
    let tagged: Vec<_> =
        wanted.iter().filter_map(|line| Some((line, *tags.get(line.id)?))).collect();
    let mut found = curves(&last.path, &tagged.iter().map(|(_, tag)| *tag).collect::<Vec<_>>())?;
    for (wanted, tag) in tagged {
        charts[wanted.chart].lines[wanted.line].points = found.remove(tag).unwrap_or_default();
    }
    Ok(())
}
