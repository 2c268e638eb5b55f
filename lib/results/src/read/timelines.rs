//! Figures over time from `intervals.csv`, which may hold weeks of them.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use indexmap::IndexMap;

use super::table;
use crate::{Error, INTERVALS_FILE, Row};

const MOST_POINTS: usize = 600;
/// The file is read in parts of this size.
const PART_BYTES: u64 = 1 << 20;

/// One link's intervals.
#[derive(Debug, Clone)]
pub struct Timeline {
    /// The first interval, which names the series.
    pub first: Row,
    /// At most 600. Where there are more intervals, each point is the worst of several.
    pub points: Vec<TimePoint>,
    /// How many intervals a point stands for.
    pub per_point: usize,
    intervals: usize,
}

/// The figures at one time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimePoint {
    /// The end of the interval, in seconds.
    pub time_s: f64,
    /// Gb/s for a stream, else the median in microseconds.
    pub value: Option<f64>,
    /// The longest sample.
    pub max_us: Option<f64>,
    /// Whether an interval had no figure.
    pub has_gap: bool,
}

/// Empty unless the run had `--interval`.
pub fn timelines(run_folder: &Path) -> Result<Vec<Timeline>, Error> {
    let path = run_folder.join(INTERVALS_FILE);
    let mut file = match File::open(&path) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        opened => BufReader::new(opened.map_err(Error::reading(&path))?),
    };
    let mut read = |bytes: u64| {
        let mut part = Vec::new();
        (&mut file).take(bytes).read_to_end(&mut part)?;
        (&mut file).take(PART_BYTES).read_until(b'\n', &mut part)?;
        Ok(String::from_utf8_lossy(&part).into_owned())
    };
    let (header, mut links) = (read(0).map_err(Error::reading(&path))?, IndexMap::new());
    loop {
        let part = read(PART_BYTES).map_err(Error::reading(&path))?;
        if part.is_empty() {
            return Ok(links.into_values().collect());
        }
        let table = table::parse(&(header.clone() + &part), true);
        for row in table.map_err(|problem| Error::content(&path, problem))?.rows {
            let new =
                || Timeline { first: row.clone(), points: Vec::new(), per_point: 1, intervals: 0 };
            links.entry(row.title()).or_insert_with(new).add(&row);
        }
    }
}

impl Timeline {
    fn add(&mut self, row: &Row) {
        let (Some(time_s), is_stream) = (row.time_s, self.first.is_stream()) else { return };
        let value = row.main_figure();
        let point = TimePoint { time_s, value, max_us: row.max_us, has_gap: value.is_none() };
        let worse = |one: TimePoint, other: TimePoint| {
            let is_worse = match one.value.zip(other.value) {
                Some((one, other)) => (other < one) == is_stream,
                None => one.value.is_none(),
            };
            let max_us = one.max_us.into_iter().chain(other.max_us).reduce(f64::max);
            TimePoint {
                max_us,
                has_gap: one.has_gap || other.has_gap,
                ..if is_worse { other } else { one }
            }
        };
        if self.intervals == MOST_POINTS * self.per_point {
            self.points = self.points.chunks(2).map(|two| worse(two[0], two[1])).collect();
            self.per_point *= 2;
        }
        match self.points.last_mut().filter(|_| !self.intervals.is_multiple_of(self.per_point)) {
            Some(last) => *last = worse(*last, point),
            None => self.points.push(point),
        }
        self.intervals += 1;
    }
}
