//! Finds and reads the runs below a folder.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;

use super::entry::{Draft, date_in, hash};
use super::{BASELINE_FILE, Decisions, Entry, History, METRICS_FILE, REPORT_FILE, cache};
use crate::text::{count, some_of};
use crate::{Error, INFO_FILE, RESULTS_FILE, Run, RunInfo};

/// Each run that is being read is whole in memory.
const RUNS_AT_ONCE: usize = 4;

/// Reads each run at or below `root`, one at a time. Returns notes on what was left out.
pub fn visit(root: &Path, mut each: impl FnMut(Run)) -> Result<Vec<String>, Error> {
    if is_one_run(root) {
        return Run::open(root).map(each).map(|()| Vec::new());
    }
    let mut rest = Leftovers::default();
    let mut found = false;
    for path in candidates(root)? {
        match Run::open(&path) {
            Ok(run) => {
                found = true;
                each(run);
            }
            Err(error) => drop(rest.add(&path, error)),
        }
    }
    let damaged = Vec::from_iter(rest.damaged.iter().map(|error| format!("left out: {error}")));
    Ok([rest.conclude(root, found)?, damaged].concat())
}

/// The runs in order of name.
pub(super) fn read(root: &Path) -> Result<History, Error> {
    let mut history = History { root: root.to_owned(), ..History::default() };
    if is_one_run(root) {
        let run = Run::open_brief(root).or_else(|error| match was_not_written(root) {
            true => Ok(damaged_run(root, &error)),
            false => Err(error),
        })?;
        history.runs.push(Draft::of(&run, &history.series).finish(&mut history.series));
        return Ok(history);
    }
    history.decisions = Decisions::read(root)?;
    let mut cached = cache::load(&mut history);
    let mut rest = Leftovers::default();
    let mut found = false;
    for paths in candidates(root)?.chunks(RUNS_AT_ONCE) {
        let stamps = Vec::from_iter(paths.iter().map(|path| stamp(path)));
        let is_fresh = |at: usize| cached.get(&paths[at]).is_some_and(|e| e.stamp == stamps[at]);
        let draft = |path| Run::open_brief(path).map(|run| Draft::of(&run, &history.series));
        let drafts: Vec<_> = (0..paths.len())
            .into_par_iter()
            .map(|at| (!is_fresh(at)).then(|| draft(&paths[at])))
            .collect();
        for ((path, stamp), draft) in paths.iter().zip(stamps).zip(drafts) {
            found |= !matches!(draft, Some(Err(_))) || was_not_written(path);
            let entry = match draft {
                None => cached.remove(path),
                Some(Ok(draft)) => {
                    let mut entry = draft.finish(&mut history.series);
                    entry.stamp = stamp;
                    Some(entry)
                }
                Some(Err(error)) => rest.add(path, error).map(|e| damaged(&mut history, path, e)),
            };
            history.runs.extend(entry);
        }
    }
    add_failed_nights(&mut history, &mut rest.other_files);
    history.notes = rest.conclude(root, found)?;
    Ok(history)
}

/// Takes out of `others` what a failed night left behind, and adds it as an incomplete run.
///
/// That is a dated file or folder of a day that has no run, or one that is named like the runs.
fn add_failed_nights(history: &mut History, others: &mut Vec<PathBuf>) {
    let day = |path: &Path| date_in(path.strip_prefix(&history.root).unwrap_or(path));
    let pattern = |path: &Path| path.to_string_lossy().replace(|c: char| c.is_ascii_digit(), "");
    let (mut days, mut patterns) = (HashSet::new(), HashSet::new());
    for run in history.runs.iter().take_while(|_| !others.is_empty()) {
        days.extend([day(&run.path), run.date.chars().take(10).collect()]);
        patterns.insert(pattern(&run.path));
    }
    let failed = others.extract_if(.., |path| {
        !day(path).is_empty() && (!days.contains(&day(path)) || patterns.contains(&pattern(path)))
    });
    for path in failed {
        let mut info = RunInfo::default();
        info.conclude(Err("it holds no results; check why that night's measurement failed"));
        let draft = Draft::of(&Run { path, info, rows: Vec::new() }, &history.series);
        history.runs.push(draft.finish(&mut history.series));
    }
}

fn is_empty_folder(path: &Path) -> bool {
    path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}

fn is_one_run(root: &Path) -> bool {
    !root.is_dir() || Run::is_folder(root)
}

/// Whether a file of this run is empty or absent, as a full disk leaves it.
fn was_not_written(folder: &Path) -> bool {
    let length = |name| folder.join(name).metadata().ok().map(|file| file.len());
    Run::is_folder(folder)
        && (length(RESULTS_FILE).unwrap_or(0) == 0 || length(INFO_FILE) == Some(0))
}

fn damaged_run(path: &Path, error: &Error) -> Run {
    let mut info = RunInfo::read(path).unwrap_or_default();
    let cause = match was_not_written(path) {
        true => "a file of it is empty or missing; check that the disk is not full".to_owned(),
        false => format!("it cannot be read: {error}"),
    };
    let why = info.failure.take().unwrap_or(cause);
    info.conclude(Err(&why));
    Run { path: path.to_owned(), info, rows: Vec::new() }
}

/// Without a time of its own, a damaged run follows the run before it in order of name.
fn damaged(history: &mut History, path: &Path, error: &Error) -> Entry {
    let run = damaged_run(path, error);
    let mut entry = Draft::of(&run, &history.series).finish(&mut history.series);
    let before = history.runs.last().filter(|before| before.date.starts_with(&entry.date));
    if let Some(before) = before {
        entry.date.clone_from(&before.date);
    }
    entry
}

fn stamp(path: &Path) -> Option<u64> {
    let files = [path.join(RESULTS_FILE), path.join(INFO_FILE), path.to_owned()];
    let found = files.iter().filter_map(|file| file.metadata().ok().filter(|data| data.is_file()));
    Some(hash(Vec::from_iter(found.map(|file| (file.len(), file.ctime(), file.ctime_nsec())))))
}

/// The files and runs of a folder that gave no rows.
#[derive(Default)]
struct Leftovers {
    other_files: Vec<PathBuf>,
    damaged: Vec<Error>,
}

impl Leftovers {
    /// Returns the error if it is about a damaged run, and not about some other file.
    fn add(&mut self, path: &Path, error: Error) -> Option<&Error> {
        let is_foreign = matches!(error, Error::Unrecognised(_) | Error::TooLarge(..));
        if (is_foreign && path.is_file()) || is_empty_folder(path) {
            self.other_files.push(path.to_owned());
            return None;
        }
        self.damaged.push(error);
        self.damaged.last()
    }

    fn conclude(self, root: &Path, found: bool) -> Result<Vec<String>, Error> {
        if !found {
            let empty = Error::content(root, "holds no run, results.csv, or log of a known tool");
            return Err(self.damaged.into_iter().next().unwrap_or(empty));
        }
        let names = some_of(self.other_files.iter().map(|path| path.display().to_string()), 3);
        let files = self.other_files.len();
        let note = format!("ignored {} with no results: {names}", count(files, "file"));
        Ok(Vec::from_iter((files > 0).then_some(note)))
    }
}

/// Run folders, loose files and empty dated folders, each once even if a link such as `latest`
/// also leads to it.
fn candidates(root: &Path) -> Result<Vec<PathBuf>, Error> {
    let (mut paths, mut seen) = (Vec::new(), HashSet::new());
    let walk = WalkDir::new(root).follow_links(true).sort_by(|a, b| {
        let by_name = alphanumeric_sort::compare_os_str(a.file_name(), b.file_name());
        a.path_is_symlink().cmp(&b.path_is_symlink()).then(by_name)
    });
    let mut walk = walk.into_iter().filter_entry(|entry| {
        let name = entry.file_name();
        let is_ours = [BASELINE_FILE, REPORT_FILE, METRICS_FILE].iter().any(|own| name == *own);
        entry.depth() == 0 || !(is_ours || name.as_encoded_bytes().starts_with(b"."))
    });
    while let Some(entry) = walk.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) if error.path().is_some_and(Path::is_symlink) => continue,
            Err(error) => return Err(Error::reading(root)(error.into())),
        };
        let path = entry.path();
        let is_new = seen.insert(path.canonicalize().map_err(Error::reading(path))?);
        let is_run = entry.file_type().is_dir() && Run::is_folder(path);
        let is_dated = || !date_in(path.strip_prefix(root).unwrap_or(path)).is_empty();
        if is_new
            && (is_run || entry.file_type().is_file() || (is_dated() && is_empty_folder(path)))
        {
            paths.push(path.to_owned());
        }
        if is_run || (!is_new && entry.file_type().is_dir()) {
            walk.skip_current_dir();
        }
    }
    Ok(paths)
}
