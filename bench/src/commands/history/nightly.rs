//! `--history`: saves a run in a history, judges it, and refreshes the history's report.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fabbench_launch::{DefaultRanks, Where};
use fabbench_results::compare::compare;
use fabbench_results::history::{DEFAULT_THRESHOLD_PCT, History, REPORT_FILE, parse_threshold};
use fabbench_results::text::printable;
use fabbench_results::trend::trend;
use fabbench_results::{Run, RunInfo, RunWriter};

use super::baseline::refresh;
use super::status_of;
use crate::cli::OutputArgs;
use crate::exit::{Failure, FailureKind, Status, print, tell};
use crate::output::first_of;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct HistoryArgs {
    /// Save the run in this folder, judge it against the runs there, and refresh the folder's
    /// report.html and fabbench.prom. The verdict is the exit status
    #[arg(long, value_name = "DIR", conflicts_with_all = ["out", "no_save"])]
    history: Option<PathBuf>,
    /// With --history, the smallest change that matters, in percent
    #[arg(long, value_name = "PERCENT", default_value_t = DEFAULT_THRESHOLD_PCT, value_parser = parse_threshold, requires = "history", hide_short_help = true)]
    threshold: f64,
}

impl HistoryArgs {
    /// Calls `measure`, which saves its runs as the arguments that it gets say.
    pub fn around(
        &self,
        command: &str,
        hosts: &Where,
        output: &OutputArgs,
        measure: impl FnOnce(&OutputArgs) -> Result<(), Failure>,
    ) -> Result<Status, Failure> {
        let Some(root) = &self.history else { return measure(output).map(|()| Status::Fine) };
        if root.is_file() || Run::is_folder(root) {
            return Err(Failure::bad_input(format_args!(
                "--history needs a folder of runs, and {} is a file or a single run",
                root.display()
            )));
        }
        let (folder, info) = (new_folder(root, command), RunInfo::new(().into()));
        let output = OutputArgs { out: Some(folder.clone()), in_history: true, ..output.clone() };
        let measured = measure(&output);
        let bad_input =
            measured.clone().err().filter(|failure| failure.kind == FailureKind::BadInput);
        // Under srun or mpirun, every rank gets here with the same bad arguments.
        if bad_input.is_some()
            && hosts.resolve(DefaultRanks::AtLeastTwo).is_ok_and(|to| to.is_joined())
        {
            return measured.map(|()| Status::Fine);
        }
        let saved = measured
            .as_ref()
            .map_or_else(|failure| save_failure(&folder, info, failure), |_| Ok(()));
        let judged = saved
            .and_then(|()| self.judge(root, &folder, !output.prints_rows() && bad_input.is_none()));
        match (measured, judged) {
            (Err(failure), Err(later)) => first_of(Err(failure), Err(later)).map(|()| Status::Fine),
            (Err(failure), Ok(status)) if status == Status::Fine || bad_input.is_some() => {
                Err(failure)
            }
            (_, judged) => judged,
        }
    }

    /// The report covers every command of the history, and the verdict only this one.
    fn judge(&self, root: &Path, folder: &Path, to_stdout: bool) -> Result<Status, Failure> {
        let history = History::open_and_cache(root)?;
        let trend = trend(&history, history.threshold_pct(), None);
        let refreshed = refresh(&trend);
        let own;
        let comparison = if trend.threshold_pct == self.threshold
            && trend.latest_runs().next().is_some()
            && trend.latest_runs().all(|run| run.path.starts_with(folder))
        {
            &trend.latest
        } else {
            let tonight = History::open(folder)?;
            own = compare(&history, &tonight, self.threshold).map_err(Failure::incomplete)?;
            &own
        };
        let report = root.join(REPORT_FILE);
        let places = match refreshed {
            Ok(()) => format!("Saved in {}. The report is {}", folder.display(), report.display()),
            Err(_) => format!("Saved in {}", folder.display()),
        };
        let text = fabbench_report::night(comparison, &printable(&places));
        if to_stdout {
            print(text)?
        } else {
            tell(text.trim_end())
        }
        match (status_of(comparison.outcome), refreshed) {
            (Status::Fine, Err(failure)) => Err(Failure::incomplete(failure)),
            (status, refreshed) => {
                refreshed.unwrap_or_else(|failure| tell(format_args!("error: {failure}")));
                Ok(status)
            }
        }
    }
}

fn new_folder(root: &Path, command: &str) -> PathBuf {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
    let numbered = (2..u32::MAX).map(|number| format!("{time}-{command}-{number}"));
    let mut folders =
        [format!("{time}-{command}")].into_iter().chain(numbered).map(|name| root.join(name));
    folders.find(|folder| !folder.exists()).unwrap_or_else(|| root.to_owned())
}

/// Saves an incomplete run with no rows, unless a saved run already tells of the failure.
fn save_failure(folder: &Path, info: RunInfo, failure: &Failure) -> Result<(), Failure> {
    let saved = History::open(folder).map(|history| history.runs).unwrap_or_default();
    if Run::is_folder(folder) || saved.iter().any(|run| run.failure.is_some()) {
        return Ok(());
    }
    let (folder, info) = match saved.len() {
        0 => (folder.to_owned(), info),
        repeats => (folder.join(format!("run-{}", repeats + 1)), RunInfo::new(().into())),
    };
    RunWriter::create(Some(&folder), info)?.finish(Err(&failure.message))?;
    Ok(())
}
