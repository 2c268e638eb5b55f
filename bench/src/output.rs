//! Where a live run's rows go: standard output and the run's folder. Notes go to standard error.

use crate::cli::OutputArgs;
use crate::exit::{Failure, FailureKind, tell, unprintable};
use fabbench_accept::{Conclusion, Ports, Spec, Summary};
use fabbench_results::compare::Outcome;
use fabbench_results::text::printable;
use fabbench_results::{Format, Perftest, Printer, Round, Row, RunInfo, RunWriter, Series};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::HashSet;
use std::fmt;
use std::io::{self, Stdout};
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

/// What the reader should know besides the figures.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Remark {
    Note(String),
    Warning(String),
}

impl Remark {
    fn add_to(&self, info: &mut RunInfo) {
        match self {
            Self::Note(note) => info.notes.push(note.clone()),
            Self::Warning(warning) => info.warnings.push(warning.clone()),
        }
    }
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Note(note) => write!(f, "note: {note}"),
            Self::Warning(warning) => write!(f, "warning: {warning}"),
        }
    }
}

pub struct Output {
    args: OutputArgs,
    /// Which of `--repeat`'s runs this is, from 1.
    repeat: u64,
    /// The folder that holds the repeats.
    parent: Option<PathBuf>,
    /// One for all repeats, so that CSV and JSON stay one document.
    printer: Option<Printer<Stdout>>,
    writer: Option<RunWriter>,
    begun: bool,
    /// On this run.
    remarks: Vec<Remark>,
    /// On any run so far: the user hears each once.
    told: HashSet<Remark>,
    /// Of this run, if it is to end with one.
    summary: Option<Summary>,
    /// That of the worst run so far, which ends the table.
    conclusion: Option<Conclusion>,
    /// The file of perftest's `--out_json`.
    perftest_json: Option<(PathBuf, Perftest)>,
    bar: ProgressBar,
    started: Instant,
}

impl Output {
    /// Makes each of the runs that were asked for with `run`, and marks it complete or not.
    pub fn runs(
        args: &OutputArgs,
        mut run: impl FnMut(&mut Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut output = Self::new(args)?;
        let outcome = (1..=args.repeat).try_for_each(|repeat| {
            (output.repeat, output.begun) = (repeat, false);
            output.remarks.clear();
            output.announce(format_args!("starting the ranks"));
            let outcome = run(&mut output);
            let saved = output.end_run(&outcome);
            first_of(outcome, saved)
        });
        let printed = output.end_printing(&outcome);
        first_of(outcome, printed)
    }

    fn new(args: &OutputArgs) -> Result<Self, Failure> {
        args.out.as_deref().map(RunWriter::check).transpose()?;
        let (args, bar) = (args.clone(), ProgressBar::hidden());
        Ok(Self {
            args,
            repeat: 1,
            parent: None,
            printer: None,
            writer: None,
            begun: false,
            remarks: Vec::new(),
            told: HashSet::new(),
            summary: None,
            conclusion: None,
            perftest_json: None,
            bar,
            started: Instant::now(),
        })
    }

    pub fn in_history(&self) -> bool {
        self.args.in_history
    }

    pub fn label(&self) -> &str {
        &self.args.label
    }

    /// Prints the header and makes the run's folder, unless this run already has. Call it once the
    /// ranks have connected, so that a job which cannot start leaves nothing behind.
    pub fn begin(&mut self, describe: impl FnOnce() -> RunInfo) -> Result<(), Failure> {
        if std::mem::replace(&mut self.begun, true) {
            return Ok(());
        }
        let mut info = describe();
        self.remarks.iter().for_each(|remark| remark.add_to(&mut info));
        if let Some((_, layout)) = &mut self.perftest_json {
            *layout = Perftest::new(&info);
        }
        if !self.args.no_save {
            self.writer = Some(RunWriter::create(self.folder()?.as_deref(), info.clone())?);
        }
        if self.printer.is_none() && self.args.prints_rows() {
            if matches!(self.args.format, Format::Csv | Format::Json) {
                info.notes.iter().cloned().map(Remark::Note).for_each(tell);
            }
            if matches!(self.args.format, Format::Csv | Format::Json | Format::Perftest) {
                info.warnings.iter().cloned().map(Remark::Warning).for_each(tell);
            }
            self.printer =
                Some(Printer::new(self.args.format, io::stdout(), &info).map_err(unprintable)?);
        }
        Ok(())
    }

    fn folder(&mut self) -> Result<Option<PathBuf>, Failure> {
        if self.args.repeat == 1 {
            return Ok(self.args.out.clone());
        }
        let parent = match &self.parent {
            Some(parent) => parent,
            None => self.parent.insert(RunWriter::make_folder(self.args.out.as_deref())?),
        };
        let digits = self.args.repeat.to_string().len();
        Ok(Some(parent.join(format!("run-{:0digits$}", self.repeat))))
    }

    /// States a choice that was made, once.
    pub fn note(&mut self, note: String) -> Result<(), Failure> {
        self.remark(Remark::Note(note))
    }

    /// Gives a reason to distrust the figures, once.
    pub fn warn(&mut self, warning: String) -> Result<(), Failure> {
        self.remark(Remark::Warning(warning))
    }

    /// Goes into the header, or if that has been printed, to standard error.
    fn remark(&mut self, remark: Remark) -> Result<(), Failure> {
        if self.remarks.contains(&remark) {
            return Ok(());
        }
        if self.told.insert(remark.clone())
            && let Some(printer) = &mut self.printer
        {
            printer.update(|info| remark.add_to(info));
            self.bar.suspend(|| tell(&remark));
        }
        let saved = self.writer.as_mut().map(|writer| writer.update(|info| remark.add_to(info)));
        self.remarks.push(remark);
        Ok(saved.unwrap_or(Ok(()))?)
    }

    /// Changes the description of a run that has begun.
    pub fn amend(&mut self, change: impl Fn(&mut RunInfo)) -> Result<(), Failure> {
        self.printer.iter_mut().for_each(|printer| printer.update(&change));
        Ok(self.writer.as_mut().map_or(Ok(()), |writer| writer.update(change))?)
    }

    /// Under `--verbose`, says what is about to happen.
    pub fn announce(&self, phase: fmt::Arguments) {
        if self.args.verbose {
            let seconds = self.started.elapsed().as_secs_f64();
            self.bar.suspend(|| tell(format_args!("[{seconds:8.3} s] {phase}")));
        }
    }

    /// Starts a progress bar, which shows only on a terminal.
    pub fn expect_steps(&mut self, title: &str, steps: u64) {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {elapsed}")
            .expect("a valid template");
        self.bar.finish_and_clear();
        self.bar = ProgressBar::new(steps).with_style(style).with_message(title.to_owned());
    }

    /// Counts a step. Ends the command, with no complaint, if its rows would reach nobody.
    pub fn step(&self) -> Result<(), Failure> {
        self.bar.inc(1);
        if self.args.no_save && reader_has_gone() {
            return Err(Failure::new(FailureKind::OutputClosed, "the output was closed"));
        }
        Ok(())
    }

    /// Saves and prints a row. A full disk does not keep it from being printed.
    pub fn row(&mut self, series: &Series, rounds: &[Round]) -> Result<(), Failure> {
        let (row, saved) = self.save(series, rounds);
        first_of(saved, self.print(&row))?;
        if !clocks_are_too_uncertain(&row) {
            return Ok(());
        }
        self.warn(format!(
            "in {}, the ranks' clocks differed by more than 5% of the shortest time (clock_error_us), \
             so times may be too short by that much. Use idle hosts, and a core for each rank",
            row.test
        ))
    }

    /// The same for all the intervals of a link. Other tools' layouts could not set it apart from those.
    pub fn total(&mut self, series: &Series, total: Round) -> Result<(), Failure> {
        match self.args.format {
            Format::Table | Format::Csv | Format::Json => self.row(series, &[total]),
            _ => self.save(series, &[total]).1,
        }
    }

    /// Saves and prints the row of an interval.
    pub fn interval(&mut self, row: &Row, ended: Instant) -> Result<(), Failure> {
        let ended = SystemTime::now() - ended.elapsed();
        let saved =
            self.writer.as_mut().map_or(Ok(()), |writer| writer.append_interval(row, ended));
        self.summary.iter_mut().for_each(|summary| summary.add_interval(row));
        first_of(saved.map_err(Failure::from), self.print(row))
    }

    fn save(&mut self, series: &Series, rounds: &[Round]) -> (Row, Result<(), Failure>) {
        let saved = self.writer.as_mut().map(|writer| writer.append(series, rounds)).transpose();
        let row = saved.as_ref().ok().cloned().flatten().unwrap_or_else(|| Row::of(series, rounds));
        self.summary.iter_mut().for_each(|summary| summary.add(&row, rounds));
        (row, saved.map(drop).map_err(Failure::from))
    }

    fn print(&mut self, row: &Row) -> Result<(), Failure> {
        if let Some(printer) = &mut self.printer {
            self.bar.suspend(|| printer.row(row)).map_err(unprintable)?;
        }
        let Some((path, layout)) = &self.perftest_json else { return Ok(()) };
        std::fs::write(path, layout.json(row)).map_err(|cause| {
            Failure::incomplete(format_args!("cannot write {}: {cause}", path.display()))
        })
    }

    /// Starts to collect this run's rows for [`conclude`](Self::conclude). Each also replaces
    /// `perftest_json`.
    pub fn summarise(&mut self, perftest_json: Option<PathBuf>) {
        self.summary = Some(Summary::default());
        self.perftest_json = perftest_json.map(|path| (path, Perftest::default()));
    }

    /// Ends a run with its summary. Returns the verdict on the worst run so far.
    pub fn conclude(&mut self, ports: &Ports, spec: Option<&Spec>) -> Result<Outcome, Failure> {
        let warnings = self.remarks.iter().filter(|one| matches!(one, Remark::Warning(_))).count();
        let new = self.summary.take().unwrap_or_default().conclude(ports, spec, warnings);
        self.bar.finish_and_clear();
        let for_stderr = match self.args.format {
            Format::Table => Vec::new(),
            // Scripts read both streams as one, so a healthy run adds nothing to perftest's lines.
            Format::Perftest if spec.is_none() => new.warning_lines().collect(),
            _ => new.lines(),
        };
        for_stderr.iter().for_each(|line| tell(printable(line)));
        self.writer
            .as_mut()
            .map(|writer| writer.update(|info| info.summary = new.lines()))
            .transpose()?;
        let worst = self.conclusion.take().filter(|old| old.is_worse_than(&new)).unwrap_or(new);
        let mut lines = worst.lines();
        if self.repeat > 1 {
            lines.insert(0, format!("Of {} runs, the last with the most to report:", self.repeat));
        }
        self.printer
            .iter_mut()
            .for_each(|printer| printer.update(|info| info.summary.clone_from(&lines)));
        Ok(self.conclusion.insert(worst).outcome)
    }

    fn end_run(&mut self, outcome: &Result<(), Failure>) -> Result<(), Failure> {
        self.bar.finish_and_clear();
        if let Some(writer) = self.writer.take() {
            let folder = writer.finish(why(outcome))?;
            if !self.args.in_history {
                tell(format_args!("Saved in {}", folder.display()));
            }
        }
        Ok(())
    }

    fn end_printing(self, outcome: &Result<(), Failure>) -> Result<(), Failure> {
        let printer = match self.printer {
            Some(printer) => Ok(printer),
            None if self.args.format == Format::Json => {
                Printer::new(Format::Json, io::stdout(), &RunInfo::new(().into()))
            }
            None => return Ok(()),
        };
        printer.and_then(|printer| printer.finish(why(outcome))).map_err(unprintable)
    }
}

/// Below a tenth of a microsecond, the error is mostly that of reading the clocks.
fn clocks_are_too_uncertain(row: &Row) -> bool {
    row.clock_error_us
        .zip(row.min_us)
        .is_some_and(|(error, least)| error > f64::max(0.1, least / 20.0))
}

/// The earlier failure, which also tells of a later one.
pub fn first_of(earlier: Result<(), Failure>, later: Result<(), Failure>) -> Result<(), Failure> {
    match (earlier, later) {
        (Err(earlier), Err(later)) if !earlier.message.contains(&later.message) => {
            Err(Failure { message: format!("{earlier}\nand then: {later}"), ..earlier })
        }
        (earlier, later) => earlier.and(later),
    }
}

/// As `head` has, once it has its lines. Asked for no event, `poll` reports only a broken end.
fn reader_has_gone() -> bool {
    let stdout = io::stdout();
    poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

fn why(outcome: &Result<(), Failure>) -> Result<(), &str> {
    outcome.as_ref().copied().map_err(|failure| failure.message.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use fabbench_results::Run;

    #[test]
    fn a_clock_error_counts_from_a_twentieth_of_the_shortest_time() {
        let row = |error, least| Row {
            clock_error_us: Some(error),
            min_us: Some(least),
            ..Row::default()
        };
        let rows = [row(160.0, 3000.0), row(140.0, 3000.0), row(0.05, 0.2), Row::default()];
        assert_eq!(rows.each_ref().map(clocks_are_too_uncertain), [true, false, false, false]);
    }

    #[test]
    fn a_repeat_keeps_its_own_warnings_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let args =
            OutputArgs { out: Some(folder.path().into()), repeat: 3, ..OutputArgs::default() };
        Output::runs(&args, |output| {
            output.begin(|| RunInfo::new(().into()))?;
            if output.repeat == 2 { Ok(()) } else { output.warn("disturbed".to_owned()) }
        })
        .unwrap();
        let warnings = |name| Run::open(&folder.path().join(name)).unwrap().info.warnings.len();
        assert_eq!(["run-1", "run-2", "run-3"].map(warnings), [1, 0, 1]);
    }
}
