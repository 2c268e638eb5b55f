//! Saves a run as its rows finish.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use serde_json::json;

use crate::formulas::RoundFigures;
use crate::print::csv_line;
use crate::{
    Error, HISTOGRAM_FILE, INFO_FILE, INTERVALS_FILE, RESULTS_FILE, Round, Row, RunInfo, Series,
};

const DEFAULT_PARENT: &str = "fabbench-results";
/// Holds each round's figures until the run ends, so that `run.json` is not rewritten per row.
const JOURNAL_FILE: &str = "rounds.jsonl";
/// A host that crashes loses only rows that finished within this long of the last flush.
const SYNC_INTERVAL: Duration = Duration::from_secs(2);

/// A run may have millions of intervals, so they leave out what its other rows tell.
const INTERVAL_COLUMNS: &str = "time_s test transport op src dst memory size_bytes sample samples p50_us \
    mean_us p99_us max_us bandwidth_mb_s messages_per_s lost line_rate_pct counters";

/// Writes one run's folder. Until [`finish`](Self::finish), the run reads as incomplete.
#[derive(Debug)]
pub struct RunWriter {
    folder: PathBuf,
    info: RunInfo,
    started: SystemTime,
    results: Log,
    histograms: Log,
    journal: Log,
    intervals: Option<Log>,
    rows: u64,
    synced: Instant,
}

impl RunWriter {
    /// Refuses an `--out` that is in use. Creates nothing, so it can run before any rank starts.
    pub fn check(out: &Path) -> Result<(), Error> {
        match fs::read_dir(out).map(|mut entries| entries.next().is_none()) {
            Ok(true) => Ok(()),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            Err(cause) if !out.is_file() => Err(Error::writing(out)(cause)),
            _ => Err(Error::Occupied(out.to_owned())),
        }
    }

    /// Makes an empty folder: `out`, or a new one under `./fabbench-results/`.
    pub fn make_folder(out: Option<&Path>) -> Result<PathBuf, Error> {
        let Some(out) = out else { return dated_folder(Path::new(DEFAULT_PARENT)) };
        Self::check(out)?;
        fs::create_dir_all(out).map_err(Error::writing(out))?;
        Ok(out.to_owned())
    }

    /// Starts a run in the folder that [`make_folder`](Self::make_folder) gives.
    pub fn create(out: Option<&Path>, info: RunInfo) -> Result<Self, Error> {
        let folder = Self::make_folder(out)?;
        let mut writer = Self {
            results: Log::create(&folder, RESULTS_FILE)?,
            histograms: Log::create(&folder, HISTOGRAM_FILE)?,
            journal: Log::create(&folder, JOURNAL_FILE)?,
            started: humantime::parse_rfc3339(&info.started).unwrap_or_else(|_| SystemTime::now()),
            folder,
            info,
            intervals: None,
            rows: 0,
            synced: Instant::now(),
        };
        writer.update(|info| info.complete = false)?;
        writer.results.append(|out| csv_line(out, Row::COLUMNS))?;
        writer.histograms.append(|out| histogram_header(out, writer.started))?;
        Ok(writer)
    }

    /// Where the run is saved.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Changes the run's description, for instance to add a warning, and saves it.
    pub fn update(&mut self, change: impl FnOnce(&mut RunInfo)) -> Result<(), Error> {
        change(&mut self.info);
        let path = self.folder.join(INFO_FILE);
        self.replace_info(&path).map_err(Error::writing(&path))
    }

    /// Saves a finished series, and returns its row.
    pub fn append(&mut self, series: &Series, rounds: &[Round]) -> Result<Row, Error> {
        self.rows += 1;
        let mut row = Row::of(series, rounds);
        let test = series.test.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        row.hlog_tag = format!("r{}-{test}-{}", self.rows, series.size_bytes);
        let figures: Vec<_> = rounds.iter().map(|round| RoundFigures::of(series, round)).collect();
        let entry = json!({ "hlog_tag": row.hlog_tag, "rounds": figures });

        // The row goes last: whenever the process dies, each row has its histograms.
        let sampled = if series.rank_means_only { &[] } else { rounds };
        self.histograms.append(|out| histogram_lines(out, &row.hlog_tag, sampled, self.started))?;
        self.journal.append(|out| writeln!(out, "{entry}"))?;
        self.results.append(|out| csv_line(out, row.cells()))?;
        if self.synced.elapsed() >= SYNC_INTERVAL {
            self.sync()?;
        }
        Ok(row)
    }

    /// Saves the row of an interval that ended at this time.
    pub fn append_interval(&mut self, row: &Row, ended: SystemTime) -> Result<(), Error> {
        let names = || INTERVAL_COLUMNS.split_whitespace();
        let mut log = match self.intervals.take() {
            Some(log) => log,
            None => Log::create(&self.folder, INTERVALS_FILE)?,
        };
        let (cells, is_new) = (row.cells(), log.length == 0);
        let cell = |name| Some(&*cells[Row::COLUMNS.iter().position(|column| *column == name)?]);
        let utc = humantime::format_rfc3339_millis(ended).to_string();
        log.append(|out| {
            if is_new {
                csv_line(out, ["utc"].into_iter().chain(names()))?;
            }
            csv_line(out, [&*utc].into_iter().chain(names().filter_map(cell)))
        })?;
        // Nothing is measured while the disk is waited for, so the kernel chooses when to write.
        self.intervals = Some(log);
        Ok(())
    }

    /// Marks the run complete, or records why it is not. Returns its folder.
    pub fn finish(mut self, outcome: Result<(), &str>) -> Result<PathBuf, Error> {
        self.sync()?;
        self.update(|info| info.conclude(outcome))?;
        fs::remove_file(&self.journal.path).map_err(Error::writing(&self.journal.path))?;
        Ok(self.folder)
    }

    fn sync(&mut self) -> Result<(), Error> {
        for log in
            [&self.histograms, &self.journal, &self.results].into_iter().chain(&self.intervals)
        {
            log.file.sync_data().map_err(Error::writing(&log.path))?;
        }
        self.synced = Instant::now();
        Ok(())
    }

    fn replace_info(&self, path: &Path) -> io::Result<()> {
        let permissions = self.results.file.metadata()?.permissions();
        let file = tempfile::Builder::new().permissions(permissions).tempfile_in(&self.folder)?;
        let mut out = BufWriter::new(file);
        // The journal is spliced in line by line, so memory does not grow with the run.
        let info = serde_json::to_string_pretty(&self.info)?;
        write!(out, "{},\n  \"series\": [", info.strip_suffix("\n}").unwrap_or(&info))?;
        for (index, entry) in BufReader::new(File::open(&self.journal.path)?).lines().enumerate() {
            write!(out, "{}\n    {}", if index == 0 { "" } else { "," }, entry?)?;
        }
        writeln!(out, "\n  ]\n}}")?;
        let file = out.into_inner()?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    }
}

/// A file that only grows, by whole entries.
#[derive(Debug)]
struct Log {
    path: PathBuf,
    file: File,
    length: u64,
}

impl Log {
    fn create(folder: &Path, name: &str) -> Result<Self, Error> {
        let path = folder.join(name);
        match File::options().append(true).create_new(true).open(&path) {
            Ok(file) => Ok(Self { path, file, length: 0 }),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                Err(Error::Occupied(folder.to_owned()))
            }
            Err(cause) => Err(Error::writing(&path)(cause)),
        }
    }

    fn append(&mut self, fill: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> Result<(), Error> {
        let mut entry = Vec::new();
        if let Err(cause) = fill(&mut entry).and_then(|()| self.file.write_all(&entry)) {
            // A full disk leaves part of the entry; the write's error is the one to report.
            let _ = self.file.set_len(self.length);
            return Err(Error::writing(&self.path)(cause));
        }
        self.length += entry.len() as u64;
        Ok(())
    }
}

fn dated_folder(parent: &Path) -> Result<PathBuf, Error> {
    fs::create_dir_all(parent).map_err(Error::writing(parent))?;
    let date = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
    let mut folder = parent.join(&date);
    for attempt in 2u64.. {
        match fs::create_dir(&folder) {
            Ok(()) => break,
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                folder = parent.join(format!("{date}-{attempt}"));
            }
            Err(cause) => return Err(Error::writing(&folder)(cause)),
        }
    }
    Ok(folder)
}

fn histogram_header(out: &mut Vec<u8>, started: SystemTime) -> io::Result<()> {
    IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .add_comment("Unit: nanoseconds. One histogram per round, tagged as in results.csv.")
        .with_start_time(started)
        .with_base_time(started)
        .begin_log_with(out, &mut V2DeflateSerializer::new())
        .map(drop)
}

fn histogram_lines(
    out: &mut Vec<u8>,
    tag: &str,
    rounds: &[Round],
    run_started: SystemTime,
) -> io::Result<()> {
    let mut serializer = V2DeflateSerializer::new();
    let mut log = IntervalLogWriterBuilder::new().begin_log_with(out, &mut serializer)?;
    for round in rounds {
        // A rank's clock may be behind the launcher's.
        let offset = round.started.duration_since(run_started).unwrap_or_default();
        log.write_histogram(&round.samples.histogram(), offset, round.elapsed, Tag::new(tag))
            .map_err(io::Error::other)?;
    }
    Ok(())
}
