//! A copy of a large history's figures in one file, so that each run is parsed only once.
//!
//! The file is a list of frames, each after its length: a version, the series, and then the runs.
//! What cannot be read from it is read from the runs.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::entry::hash;
use super::{Entry, History};

const FILE: &str = ".fabbench-cache";
/// A smaller history is read in well under a second.
const LEAST_FIGURES: usize = 200_000;

/// Differs between any two builds, which may read runs differently.
fn version() -> u64 {
    let program = std::env::current_exe().and_then(|path| path.metadata()).ok();
    hash((env!("CARGO_PKG_VERSION"), program.map(|file| (file.len(), file.modified().ok()))))
}

/// Gives an empty history the cached series, and returns the cached runs by path.
pub(super) fn load(history: &mut History) -> HashMap<PathBuf, Entry> {
    let mut runs = HashMap::new();
    let Ok(mut file) = File::open(history.root.join(FILE)).map(BufReader::new) else { return runs };
    if read_frame(&mut file) == Some(version()) {
        history.series = read_frame(&mut file).unwrap_or_default();
        while let Some(mut entry) = read_frame::<Entry>(&mut file) {
            entry.path = history.root.join(&entry.path);
            if entry.series().all(|series| series < history.series.len()) {
                runs.insert(entry.path.clone(), entry);
            }
        }
    }
    runs
}

pub(super) fn save(history: &History) -> io::Result<()> {
    if history.runs.iter().map(Entry::figure_count).sum::<usize>() < LEAST_FIGURES {
        return Ok(());
    }
    crate::replace_file(&history.root.join(FILE), |file| {
        let mut out = BufWriter::new(file);
        write_frame(&mut out, &version())?;
        write_frame(&mut out, &history.series)?;
        for run in history.runs.iter().filter(|run| run.stamp.is_some()) {
            let mut run = run.clone();
            run.path = history.name_of(&run.path).into();
            write_frame(&mut out, &run)?;
        }
        out.flush()
    })
}

fn read_frame<T: DeserializeOwned>(file: &mut impl Read) -> Option<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    file.read_exact(&mut length).ok()?;
    file.take(u64::from_le_bytes(length)).read_to_end(&mut bytes).ok()?;
    postcard::from_bytes(&bytes).ok()
}

fn write_frame(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(value).map_err(io::Error::other)?;
    out.write_all(&(bytes.len() as u64).to_le_bytes())?;
    out.write_all(&bytes)
}
