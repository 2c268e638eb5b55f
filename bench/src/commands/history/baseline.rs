//! `fabbench baseline`: shows what a history's nights are judged against, and changes it.

use std::path::{Path, PathBuf};

use fabbench_results::history::{Decision, Decisions, History, METRICS_FILE, REPORT_FILE};
use fabbench_results::trend::{Trend, trend};

use super::{METRICS_START, PAGE_START, Threshold, save};
use crate::exit::{Failure, Status, print};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder of runs
    history: PathBuf,
    /// Accept what this run measured as the baseline, from that run on
    #[arg(long, value_name = "RUN")]
    from: Vec<PathBuf>,
    /// Leave this run out, as if it had never been made
    #[arg(long, value_name = "RUN")]
    exclude: Vec<PathBuf>,
    #[command(flatten)]
    threshold: Threshold,
    /// Print every series, and not only what fits on a screen
    #[arg(long)]
    all: bool,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut history = History::open(&args.history)?;
    let wanted = [(Decision::From, &args.from), (Decision::Exclude, &args.exclude)];
    let named =
        wanted.iter().flat_map(|(decision, runs)| runs.iter().map(move |run| (*decision, run)));
    let decisions = named.map(|(decision, run)| Ok((decision, find(&history, decision, run)?)));
    let decisions = decisions.collect::<Result<Vec<_>, Failure>>()?;
    if !decisions.is_empty() {
        Decisions::append(&history.root, &decisions)?;
        history.decisions = Decisions::read(&history.root)?;
    }
    let trend = trend(&history, args.threshold.of(&history), None);
    let lines = if args.all { usize::MAX } else { fabbench_report::SCREEN_LINES };
    print(fabbench_report::baseline(&trend).verdict_first(lines, fabbench_report::FOR_MORE))?;
    if !decisions.is_empty() && history.root.join(METRICS_FILE).exists() {
        refresh(&trend)?;
    }
    Ok(Status::Fine)
}

/// Writes the report and the metrics that a history keeps.
pub fn refresh(trend: &Trend) -> Result<(), Failure> {
    let root = &trend.history().root;
    let metrics =
        save(&root.join(METRICS_FILE), &fabbench_report::prometheus(trend), METRICS_START);
    let page =
        save(&root.join(REPORT_FILE), &fabbench_report::html::history_report(trend), PAGE_START);
    metrics.and(page)
}

/// The path below the history of a run, or of a folder of runs, however the user wrote it.
fn find(history: &History, decision: Decision, given: &Path) -> Result<PathBuf, Failure> {
    let real_root = history.root.canonicalize().map_err(Failure::bad_input)?;
    let below = |path: PathBuf| {
        let real = path.canonicalize().ok()?;
        // A run may be a link to somewhere else.
        let linked =
            history.runs.iter().find(|run| run.path.canonicalize().is_ok_and(|run| run == real));
        let name = match linked {
            Some(run) => run.path.strip_prefix(&history.root),
            None => real.strip_prefix(&real_root),
        };
        name.ok().filter(|name| *name != Path::new("")).map(Path::to_owned)
    };
    let name = below(history.root.join(given)).or_else(|| below(given.to_owned()));
    let is_named =
        |path: &Path| name.as_ref().is_some_and(|name| path.starts_with(history.root.join(name)));
    let runs = Vec::from_iter(history.runs.iter().filter(|run| is_named(&run.path)));
    let (given, root) = (given.display(), history.root.display());
    let accepts = decision == Decision::From;
    let problem = match name {
        Some(_) if accepts && runs.iter().any(|run| history.is_excluded(run)) => {
            format!("{given} is excluded; first delete that line from {root}/baseline.txt")
        }
        Some(name) if runs.iter().any(|run| !accepts || run.series().next().is_some()) => {
            return Ok(name);
        }
        Some(_) if !runs.is_empty() => {
            format!("{given} measured nothing, so it cannot be a baseline; name a later run")
        }
        _ => {
            let last =
                history.runs.last().map(|run| history.name_of(&run.path)).unwrap_or_default();
            format!("{given} is not a run in {root}; name one such as {last}")
        }
    };
    Err(Failure::bad_input(problem))
}
