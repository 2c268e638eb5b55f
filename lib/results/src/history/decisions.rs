//! `baseline.txt`: the runs that the user has accepted as a baseline, and those left out.

use std::io::Write;
use std::path::{Component, Path, PathBuf};

use super::BASELINE_FILE;
use crate::Error;

const HEADER: &str = "\
# Read by fabbench. Delete a line to undo it.
#   from RUN      what RUN measured is the baseline from that run on
#   exclude RUN   RUN does not count
";

/// What the user has said about a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Decision {
    /// Each series that the run measured has a new baseline, which starts with that run.
    From,
    /// The run does not count.
    Exclude,
}

/// The lines of a history's [`BASELINE_FILE`]. Each names a run, or a folder of runs.
#[derive(Debug, Clone, Default)]
pub struct Decisions(Vec<(Decision, PathBuf)>);

impl Decisions {
    /// Reads the file in a history's folder. A history need not have one.
    pub fn read(history: &Path) -> Result<Self, Error> {
        let path = history.join(BASELINE_FILE);
        let text = text_of(&path)?.replace("\r\n", "\n");
        let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim));
        let decisions = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let parsed = decisions.map(|(number, line)| {
            parse(line).ok_or_else(|| {
                let problem = format!(
                    "line {number} is \"{line:.60}\"; write \"from RUN\" or \"exclude RUN\", where \
                     RUN is a path inside the history"
                );
                Error::content(&path, problem)
            })
        });
        parsed.collect::<Result<_, _>>().map(Self)
    }

    /// Adds lines to a history's file, and keeps what is there. Runs are paths below the history.
    pub fn append(history: &Path, added: &[(Decision, PathBuf)]) -> Result<(), Error> {
        let (path, known) = (history.join(BASELINE_FILE), Self::read(history)?);
        let mut text = match text_of(&path)?.trim_end() {
            "" => HEADER.to_owned(),
            lines => format!("{lines}\n"),
        };
        for entry @ (decision, run) in added.iter().filter(|entry| !known.0.contains(entry)) {
            let line = format!("{decision} {}", run.display());
            if line.contains(char::is_control) || parse(line.trim()).as_ref() != Some(entry) {
                return Err(Error::content(run, "this name cannot be saved; rename the run"));
            }
            text += &(line + "\n");
        }
        crate::replace_file(&path, |file| file.write_all(text.as_bytes()))
            .map_err(Error::writing(&path))
    }

    /// The lines, in the file's order.
    pub fn iter(&self) -> impl Iterator<Item = (Decision, &Path)> {
        self.0.iter().map(|(decision, run)| (*decision, run.as_path()))
    }

    pub(super) fn covers(&self, wanted: Decision, history: &Path, run: &Path) -> bool {
        self.iter().any(|(decision, name)| decision == wanted && holds(history, name, run))
    }
}

/// Whether a line's `name` is this run, or a folder that holds it.
pub(super) fn holds(history: &Path, name: &Path, run: &Path) -> bool {
    run.strip_prefix(history).is_ok_and(|below| below.starts_with(name))
}

fn text_of(path: &Path) -> Result<String, Error> {
    if path.exists() { crate::read::read_text(path) } else { Ok(String::new()) }
}

fn parse(line: &str) -> Option<(Decision, PathBuf)> {
    let (word, name) = line.split_once(char::is_whitespace)?;
    let parts = Path::new(name.trim()).components().filter(|part| *part != Component::CurDir);
    let run: PathBuf = parts.collect();
    let is_inside = run.components().all(|part| matches!(part, Component::Normal(_)));
    (is_inside && run != Path::new("")).then_some((word.parse().ok()?, run))
}

impl Extend<(Decision, PathBuf)> for Decisions {
    fn extend<I: IntoIterator<Item = (Decision, PathBuf)>>(&mut self, decisions: I) {
        self.0.extend(decisions);
    }
}
