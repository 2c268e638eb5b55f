//! The commands that read saved results: `show`, `compare`, `trend`, `baseline` and `report`.

mod baseline;
mod nightly;
mod show;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use fabbench_report::{Findings, Format, html, prometheus};
use fabbench_results::compare::{Outcome, compare};
use fabbench_results::history::{History, parse_threshold};
use fabbench_results::replace_file;
use fabbench_results::trend::{LEAST_NIGHTS, trend};

pub use self::nightly::HistoryArgs;
use crate::exit::{Failure, Status, print, tell, unprintable};

pub const METRICS_START: &str = "# HELP fabbench_";
const PAGE_START: &str = "<!DOCTYPE html>";

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Print a saved run, or a log of OSU, IMB or perftest
    Show(show::Args),
    /// Say whether results got worse, by more than noise explains
    Compare(CompareArgs),
    /// Judge a history's last night, and find the nights on which results changed
    Trend(TrendArgs),
    /// Show a history's baseline, accept a new one, or exclude a night
    Baseline(baseline::Args),
    /// Write one HTML file with the verdict and charts
    Report(ReportArgs),
}

#[derive(Debug, clap::Args)]
pub struct CompareArgs {
    /// The baseline: a run, a results.csv, another tool's log, or a folder of them
    base: PathBuf,
    /// The same for the new results; left out of the baseline if they lie inside it
    new: PathBuf,
    #[command(flatten)]
    threshold: Threshold,
    #[command(flatten)]
    printing: Printing,
}

#[derive(Debug, clap::Args)]
pub struct TrendArgs {
    /// A folder of runs or other tools' logs
    folder: PathBuf,
    /// Look only at this many of the latest nights
    #[arg(long, value_name = "NIGHTS", value_parser = clap::value_parser!(u32).range(LEAST_NIGHTS as i64..))]
    last: Option<u32>,
    #[command(flatten)]
    threshold: Threshold,
    #[command(flatten)]
    printing: Printing,
    /// Also write the latest figures to this file, in Prometheus' text format
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct ReportArgs {
    /// Runs, logs or folders of them; the last is judged against the first
    #[arg(required = true, value_name = "RUN_OR_LOG")]
    inputs: Vec<PathBuf>,
    /// The file to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
    #[command(flatten)]
    threshold: Threshold,
}

#[derive(Debug, clap::Args)]
struct Printing {
    /// How to print the findings
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// Print every series, and not only what fits on a screen
    #[arg(long)]
    all: bool,
}

impl Printing {
    fn conclude(&self, findings: &impl Findings) -> Result<Status, Failure> {
        if !self.all || self.format != Format::Table {
            return conclude(findings, self.format);
        }
        let document = findings.document();
        print(document.verdict_first(usize::MAX, ""))?;
        Ok(status_of(document.outcome))
    }
}

#[derive(Debug, clap::Args)]
struct Threshold {
    /// The smallest change that matters, in percent [default: as the history's own commands, or 5%]
    #[arg(long = "threshold", value_name = "PERCENT", value_parser = parse_threshold)]
    percent: Option<f64>,
}

impl Threshold {
    fn of(&self, history: &History) -> f64 {
        self.percent.unwrap_or_else(|| history.threshold_pct())
    }
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Show(args) => show::run(&args),
        Command::Compare(args) => run_compare(&args),
        Command::Trend(args) => run_trend(&args),
        Command::Baseline(args) => baseline::run(&args),
        Command::Report(args) => run_report(&args),
    }
}

fn run_compare(args: &CompareArgs) -> Result<Status, Failure> {
    let (base, new) = (History::open(&args.base)?, History::open(&args.new)?);
    let comparison = compare(&base, &new, args.threshold.of(&new)).map_err(Failure::bad_input)?;
    args.printing.conclude(&comparison)
}

fn run_trend(args: &TrendArgs) -> Result<Status, Failure> {
    let history = History::open(&args.folder)?;
    let mut trend =
        trend(&history, args.threshold.of(&history), args.last.map(|nights| nights as usize));
    trend.require_least_nights();
    if let Some(path) = &args.prometheus {
        save(path, &prometheus(&trend), METRICS_START)?;
    }
    args.printing.conclude(&trend)
}

fn run_report(args: &ReportArgs) -> Result<Status, Failure> {
    let inputs = args.inputs.iter().map(|path| History::open(path));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let page = html::report(&inputs, args.threshold.of(&inputs[inputs.len() - 1]));
    save(&args.out, &page, PAGE_START)?;
    tell(format_args!("Report saved in {}", args.out.display()));
    Ok(Status::Fine)
}

/// Prints findings, and gives the status that their verdict calls for.
pub fn conclude(findings: &impl Findings, format: Format) -> Result<Status, Failure> {
    print(findings.render(format).map_err(unprintable)?)?;
    let document = findings.document();
    if matches!(format, Format::Csv | Format::Junit) {
        tell(document.summary());
    }
    Ok(status_of(document.outcome))
}

pub fn status_of(outcome: Outcome) -> Status {
    match outcome {
        Outcome::Pass => Status::Fine,
        Outcome::Regression => Status::VerdictFailed,
        Outcome::Undecided => Status::Incomplete,
    }
}

/// Replaces a file in one step, so that a web server or a collector never reads half of it.
///
/// Only a file that starts with `signature` is replaced: a slip must not destroy a result.
pub fn save(path: &Path, text: &str, signature: &str) -> Result<(), Failure> {
    let write = || {
        if path.is_file() && !starts_with(path, signature)? {
            return Err(io::Error::other(
                "it holds something else; remove it or name another file",
            ));
        }
        if path.is_symlink() || (path.exists() && !path.is_file()) {
            return std::fs::write(path, text);
        }
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        replace_file(path, |file| file.write_all(text.as_bytes()))
    };
    write().map_err(|cause| {
        Failure::bad_input(format_args!("cannot write {}: {cause}", path.display()))
    })
}

/// True also for an empty file, as `mktemp` leaves.
fn starts_with(path: &Path, signature: &str) -> io::Result<bool> {
    let mut start = Vec::new();
    std::fs::File::open(path)?.take(signature.len() as u64).read_to_end(&mut start)?;
    Ok(start.is_empty() || start.eq_ignore_ascii_case(signature.as_bytes()))
}
