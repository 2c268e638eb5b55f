//! `fabbench show`: a saved run, printed as it was when it ran.

use std::io;
use std::path::PathBuf;

use fabbench_results::history::visit;
use fabbench_results::text::printable;
use fabbench_results::{Format, Printer, Run};

use crate::exit::{Failure, Status, tell, unprintable};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A run, a results.csv, another tool's log, or a folder of them
    #[arg(value_name = "RUN_OR_LOG")]
    input: PathBuf,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut runs = Vec::new();
    visit(&args.input, |run| runs.push(run))?.iter().for_each(|note| tell(printable(note)));
    match (args.format, &runs[..]) {
        (Format::Json, [first, _, ..]) => Err(Failure::bad_input(format_args!(
            "{} holds {} runs, and JSON describes one; name it, such as {}",
            args.input.display(),
            runs.len(),
            first.path.display()
        ))),
        (Format::Csv, _) => {
            runs.iter().for_each(tell_caveats);
            print(Format::Csv, &runs)
        }
        (format, _) => runs.chunks(1).try_for_each(|one| print(format, one)),
    }?;
    Ok(Status::Fine)
}

/// Prints the rows of all runs under the first one's header.
fn print(format: Format, runs: &[Run]) -> Result<(), Failure> {
    let Some(Run { info, .. }) = runs.first() else { return Ok(()) };
    let mut printer = Printer::new(format, io::stdout().lock(), info).map_err(unprintable)?;
    let mut rows = runs.iter().flat_map(|run| &run.rows);
    rows.try_for_each(|row| printer.row(row)).map_err(unprintable)?;
    printer.finish(info.outcome()).map_err(unprintable)
}

/// CSV has no place for what the other formats say above and below the rows.
fn tell_caveats(Run { path, info, .. }: &Run) {
    let incomplete = info.outcome().err().map(|why| format!("incomplete run: {why}"));
    for caveat in info.warnings.iter().chain(&incomplete) {
        tell(printable(&format!("warning: {}: {caveat}", path.display())));
    }
}
