//! Percentile curves from `latency.hlog`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::read::ZlibDecoder;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

use crate::samples::{Histogram, add, decode, growing_histogram, percentile_nanos};
use crate::{Error, HISTOGRAM_FILE};

/// Of a line, and of its histogram once inflated. The widest takes less than half of this.
const MAX_LINE_MIB: u64 = 1;
const DEFLATED: [u8; 4] = [0x1c, 0x84, 0x93, 0x14];

/// Pairs of a percentile and its time in microseconds, as far as the samples support them.
pub type Curve = Vec<(f64, f64)>;

/// The curves of the rows with these tags, over all their rounds.
pub fn curves(run_folder: &Path, tags: &[&str]) -> Result<BTreeMap<String, Curve>, Error> {
    let path = run_folder.join(HISTOGRAM_FILE);
    let mut lines = BufReader::new(File::open(&path).map_err(Error::reading(&path))?);
    let mut totals = BTreeMap::new();
    let mut line = Vec::new();
    let limit = MAX_LINE_MIB << 20;
    while (&mut lines).take(limit).read_until(b'\n', &mut line).map_err(Error::reading(&path))? > 0
    {
        if line.len() as u64 == limit {
            return Err(Error::content(&path, format!("a line exceeds {MAX_LINE_MIB} MiB")));
        }
        if let Some(Ok(LogEntry::Interval(entry))) = IntervalLogIterator::new(&line).next()
            && let Some(tag) = entry.tag().filter(|tag| tags.contains(&tag.as_str()))
        {
            let round = unpack(entry.encoded_histogram())
                .ok_or_else(|| Error::content(&path, "a histogram is damaged"))?;
            add(totals.entry(tag.to_string()).or_insert_with(growing_histogram), &round);
        }
        line.clear();
    }
    Ok(totals.into_iter().map(|(tag, nanos)| (tag, curve(&nanos))).collect())
}

fn unpack(text: &str) -> Option<Histogram> {
    let bytes = STANDARD.decode(text.trim()).ok()?;
    let Some(rest) = bytes.strip_prefix(&DEFLATED) else { return decode(&bytes) };
    let mut inflated = Vec::new();
    let after_length = rest.get(4..)?;
    ZlibDecoder::new(after_length).take(MAX_LINE_MIB << 20).read_to_end(&mut inflated).ok()?;
    decode(&inflated)
}

fn curve(nanos: &Histogram) -> Curve {
    const STEPS_PER_NINE: f64 = 10.0;
    (1..=70)
        .map(|step| 100.0 - 100.0 / 10f64.powf(f64::from(step) / STEPS_PER_NINE))
        .map_while(|percent| Some((percent, percentile_nanos(nanos, percent)? as f64 / 1e3)))
        .collect()
}
