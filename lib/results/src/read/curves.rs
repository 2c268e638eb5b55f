//! Percentile curves from `latency.hlog`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

use crate::samples::{Histogram, add, growing_histogram, percentile_nanos};
use crate::{Error, HISTOGRAM_FILE};

/// Pairs of a percentile and its time in microseconds, as far as the samples support them.
pub type Curve = Vec<(f64, f64)>;

/// The curves of the rows with these tags, over all their rounds.
pub fn curves(run_folder: &Path, tags: &[&str]) -> Result<BTreeMap<String, Curve>, Error> {
    let path = run_folder.join(HISTOGRAM_FILE);
    let mut lines = BufReader::new(File::open(&path).map_err(Error::reading(&path))?);
    let mut totals = BTreeMap::new();
    let mut line = Vec::new();
    while lines.read_until(b'\n', &mut line).map_err(Error::reading(&path))? > 0 {
        if let Some(Ok(LogEntry::Interval(entry))) = IntervalLogIterator::new(&line).next()
            && let Some(tag) = entry.tag().filter(|tag| tags.contains(&tag.as_str()))
        {
            let round = decode(entry.encoded_histogram())
                .ok_or_else(|| Error::content(&path, "a histogram is damaged"))?;
            add(totals.entry(tag.to_string()).or_insert_with(growing_histogram), &round);
        }
        line.clear();
    }
    Ok(totals.into_iter().map(|(tag, nanos)| (tag, curve(&nanos))).collect())
}

fn decode(text: &str) -> Option<Histogram> {
    Deserializer::new().deserialize(&mut STANDARD.decode(text.trim()).ok()?.as_slice()).ok()
}

fn curve(nanos: &Histogram) -> Curve {
    const STEPS_PER_NINE: f64 = 10.0;
    (1..=70)
        .map(|step| 100.0 - 100.0 / 10f64.powf(f64::from(step) / STEPS_PER_NINE))
        .map_while(|percent| Some((percent, percentile_nanos(nanos, percent)? as f64 / 1e3)))
        .collect()
}
