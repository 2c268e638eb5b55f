//! Reads runs, bare CSV files and other tools' logs.

mod brief;
mod curves;
mod logs;
mod migration;
mod table;
mod timelines;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub use curves::{Curve, curves};
pub use timelines::{TimePoint, Timeline, timelines};

use crate::{Error, FORMAT_VERSION, INFO_FILE, RESULTS_FILE, Row, RunInfo};

const MAX_FILE_MIB: u64 = 256;
const CUT_OFF: &str = "the file is cut off; its whole rows were read";

/// A run's description and rows.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Run {
    /// The folder or file that it was read from.
    pub path: PathBuf,
    /// Its plan, hosts and outcome, as far as the source tells them.
    pub info: RunInfo,
    /// Its whole rows.
    pub rows: Vec<Row>,
}

impl Run {
    /// Reads a run's folder, a `results.csv`, or the output of OSU, IMB or perftest.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path.is_dir() {
            return Self::open_folder(path, false);
        }
        let names_a_run = path.ends_with(RESULTS_FILE) || path.ends_with(INFO_FILE);
        match path.parent() {
            Some(folder) if names_a_run && folder.join(INFO_FILE).is_file() => {
                Self::open_folder(Path::new(".").join(folder).as_path(), false)
            }
            _ => Self::open_file(path),
        }
    }

    /// As [`open`](Self::open), but quicker, because a folder's inventories are left out.
    pub fn open_brief(path: &Path) -> Result<Self, Error> {
        if path.is_dir() { Self::open_folder(path, true) } else { Self::open(path) }
    }

    /// Whether a folder is one run, rather than a folder of runs.
    pub fn is_folder(path: &Path) -> bool {
        path.join(RESULTS_FILE).is_file() || path.join(INFO_FILE).is_file()
    }

    fn open_folder(path: &Path, brief: bool) -> Result<Self, Error> {
        let (info, results) = (path.join(INFO_FILE), path.join(RESULTS_FILE));
        let info = if info.exists() { read_info(&info, brief)? } else { bare_info() };
        let run = Self::from_csv(&results, &read_text(&results)?, info)?;
        Ok(Self { path: path.to_owned(), ..run })
    }

    fn open_file(path: &Path) -> Result<Self, Error> {
        let text = read_text(path)?;
        if table::find_header(&text).is_some() {
            return Self::from_csv(path, &text, bare_info());
        }
        logs::parse(path, &text)
    }

    fn from_csv(path: &Path, text: &str, mut info: RunInfo) -> Result<Self, Error> {
        let mut run = Self { path: path.to_owned(), ..Self::default() };
        // A run that was killed as it began has not written its header yet.
        if info.complete || !text.is_empty() {
            let table = table::parse(text, !info.complete)
                .map_err(|problem| Error::content(path, problem))?;
            if table.cut_off && info.complete {
                info.conclude(Err(CUT_OFF));
            }
            run.rows = table.rows;
            if !table.has_conditions {
                migration::add_conditions(&mut run.rows, &info);
            }
        }
        Ok(Self { info, ..run })
    }
}

fn bare_info() -> RunInfo {
    RunInfo { format_version: FORMAT_VERSION, complete: true, ..RunInfo::default() }
}

impl RunInfo {
    /// Reads only the description in a run's folder.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        read_info(&folder.join(INFO_FILE), false)
    }
}

fn read_info(path: &Path, brief: bool) -> Result<RunInfo, Error> {
    let text = read_text(path)?;
    let text = if brief { brief::shortened(&text) } else { Ok(text) };
    let info: RunInfo = (text.and_then(|text| serde_json::from_str(&text)))
        .map_err(|cause| Error::content(path, format!("not a run's description: {cause}")))?;
    match info.format_version {
        0 => Err(Error::content(path, "not a run's description: it has no format_version")),
        1..=FORMAT_VERSION => Ok(info),
        newer => Err(Error::content(path, format!("format {newer} needs a newer fabbench"))),
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let limit = MAX_FILE_MIB << 20;
    let file = File::open(path).map_err(Error::reading(path))?;
    let stated = file.metadata().map_err(Error::reading(path))?.len();
    let mut bytes = Vec::new();
    if stated <= limit {
        bytes.reserve(stated as usize + 1);
        file.take(limit + 1).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    }
    if stated.max(bytes.len() as u64) > limit {
        return Err(Error::TooLarge(path.to_owned(), MAX_FILE_MIB));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
