//! Latency against percentile, from the runs' histograms.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use fabbench_results::history::{Entry, SeriesId};
use fabbench_results::text::size;
use fabbench_results::{Error, HISTOGRAM_FILE, Run, SampleKind, curves};

use super::chart::{COLOURS, Chart, Line, Scale};
use super::sizes::Tests;

/// The size that latency is usually quoted at.
const SMALL_MESSAGE: u64 = 8;

/// Charts of a small and of the largest size of each latency test, from each overlay's last run of it.
///
/// Also says which histograms could not be read.
pub(super) fn charts(tests: &Tests) -> (Vec<Chart>, Vec<Error>) {
    let mut charts = Vec::new();
    let mut wanted = BTreeMap::<&Path, Vec<Wanted>>::new();
    for ((test, sample), sweeps) in
        tests.iter().filter(|(key, _)| key.1 != Some(SampleKind::Window))
    {
        let sweeps = &sweeps[..sweeps.len().min(COLOURS.len())];
        let sizes: BTreeSet<u64> = sweeps.iter().flat_map(|s| s.series.keys().copied()).collect();
        let chosen = sizes.range(SMALL_MESSAGE..).next().into_iter().chain(sizes.last());
        for &bytes in chosen.collect::<BTreeSet<_>>() {
            for (line, sweep) in sweeps.iter().enumerate() {
                let Some(&series) = sweep.series.get(&bytes) else { continue };
                let has_it = |run: &&&Entry| {
                    run.series().any(|known| known == series)
                        && run.path.join(HISTOGRAM_FILE).is_file()
                };
                if let Some(run) = sweep.overlay.runs.iter().rfind(has_it) {
                    let id = &sweep.overlay.history.series[series];
                    wanted.entry(&run.path).or_default().push(Wanted {
                        id,
                        chart: charts.len(),
                        line,
                    });
                }
            }
            let of = sample.map_or("a sample", |kind| kind.describe(test));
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
    let problems =
        wanted.iter().filter_map(|(run, lines)| fill(&mut charts, run, lines).err()).collect();
    (charts, problems)
}

/// A line that waits for its histogram.
struct Wanted<'a> {
    id: &'a SeriesId,
    chart: usize,
    line: usize,
}

fn fill(charts: &mut [Chart], folder: &Path, wanted: &[Wanted]) -> Result<(), Error> {
    let run = Run::open_brief(folder)?;
    let mut tags = HashMap::new();
    for row in &run.rows {
        // A history may tell series apart by device, or pool their hosts.
        for id in [false, true].map(|with_variant| SeriesId::of(row, with_variant)) {
            tags.extend([id.clone().without_pair(), id].map(|id| (id, row.hlog_tag.as_str())));
        }
    }
    let tagged: Vec<_> =
        wanted.iter().filter_map(|line| Some((line, *tags.get(line.id)?))).collect();
    let mut found = curves(folder, &tagged.iter().map(|(_, tag)| *tag).collect::<Vec<_>>())?;
    for (wanted, tag) in tagged {
        charts[wanted.chart].lines[wanted.line].points = found.remove(tag).unwrap_or_default();
    }
    Ok(())
}
