//! Reads runs back.

mod table;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Error, FORMAT_VERSION, INFO_FILE, RESULTS_FILE, Row, RunInfo};

/// The largest file that is read.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// A run's description and rows.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Run {
    /// The folder or file that it was read from.
    pub path: PathBuf,
    /// Its plan, hosts and outcome.
    pub info: RunInfo,
    /// Its whole rows.
    pub rows: Vec<Row>,
}

impl Run {
    /// Reads a run's folder.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let info = read_info(&path.join(INFO_FILE))?;
        let file = path.join(RESULTS_FILE);
        let rows = table::parse(&read_text(&file)?, !info.complete)
            .map_err(|problem| Error::content(&file, problem))?;
        let mut info = info;
        info.complete &= !rows.cut_off;
        Ok(Self { path: path.to_owned(), info, rows: rows.rows })
    }
}

fn read_info(path: &Path) -> Result<RunInfo, Error> {
    let info: RunInfo = serde_json::from_str(&read_text(path)?)
        .map_err(|cause| Error::content(path, format!("not a run's description: {cause}")))?;
    match info.format_version {
        0 => Err(Error::content(path, "not a run's description: it has no format_version")),
        1..=FORMAT_VERSION => Ok(info),
        newer => Err(Error::content(path, format!("format {newer} needs a newer fabbench"))),
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let file = File::open(path).map_err(Error::reading(path))?;
    let stated = file.metadata().map_err(Error::reading(path))?.len();
    let mut bytes = Vec::new();
    if stated <= MAX_FILE_BYTES {
        bytes.reserve(stated as usize + 1);
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    }
    if stated.max(bytes.len() as u64) > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(Error::content(path, format!("larger than the limit of {limit} MiB")));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
