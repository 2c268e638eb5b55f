//! Prints rows as they finish, for live runs and saved ones alike.

mod by_host;
mod csv;
mod imb;
mod json;
mod nccl;
mod osu;
mod perftest;
mod table;

use std::io::{self, ErrorKind, Write};

pub(crate) use self::csv::line as csv_line;
pub use self::perftest::{Perftest, PerftestFigure, PerftestStyle};
use crate::text::{join, printable, some_of};
use crate::{Host, Row, RunInfo};

/// How rows are laid out.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Aligned columns under a description of the run
    #[default]
    Table,
    /// The same as results.csv
    Csv,
    /// One object with the rows and the run's description
    Json,
    /// The columns of the OSU micro-benchmarks
    Osu,
    /// The columns of the Intel MPI Benchmarks
    Imb,
    /// The columns of nccl-tests
    Nccl,
    /// The columns of perftest
    Perftest,
}

/// One format's text. Written to memory, so that each row reaches the output in one piece.
trait Layout: Send {
    fn begin(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()>;
    fn row(&mut self, out: &mut Vec<u8>, row: &Row, new_block: bool) -> io::Result<()>;
    fn end(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        footer(out, info)
    }
}

/// Prints a header, then rows as they come. A reader that has gone away is not an error.
///
/// Dropped without [`finish`](Self::finish), it closes its output as an incomplete run.
pub struct Printer<W: Write> {
    out: W,
    layout: Box<dyn Layout>,
    info: RunInfo,
    block: Option<Block>,
    ended: bool,
}

/// Rows share a heading while these stay the same.
type Block = (String, String, Option<u64>);

impl<W: Write> Printer<W> {
    /// Prints the header.
    pub fn new(format: Format, out: W, info: &RunInfo) -> io::Result<Self> {
        let layout: Box<dyn Layout> = match format {
            Format::Table => Box::new(table::Table::default()),
            Format::Csv => Box::new(csv::Csv),
            Format::Json => Box::new(json::Json::default()),
            Format::Osu => Box::new(osu::Osu::default()),
            Format::Nccl => Box::new(nccl::Nccl::default()),
            Format::Imb => Box::new(imb::Imb),
            Format::Perftest => Box::new(Perftest::default()),
        };
        let mut printer = Self { out, layout, info: info.clone(), block: None, ended: false };
        printer.emit(|layout, text, info| layout.begin(text, info))?;
        Ok(printer)
    }

    /// Prints one row, under a new heading if it starts another test.
    pub fn row(&mut self, row: &Row) -> io::Result<()> {
        // Sites' parsers expect one block per test, though algorithm and window change with size.
        // All links' intervals share one, since they take turns.
        let title = if row.time_s.is_some() { row.test.clone() } else { row.title() };
        let block = Some((title, row.method.clone(), row.ranks));
        let new_block = block != self.block;
        self.block = block;
        self.emit(|layout, text, _| layout.row(text, row, new_block))
    }

    /// Changes the run's description, for instance to add a warning. JSON prints it at the end.
    pub fn update(&mut self, change: impl FnOnce(&mut RunInfo)) {
        change(&mut self.info);
    }

    /// Ends the output, saying why if the run is incomplete.
    pub fn finish(mut self, outcome: Result<(), &str>) -> io::Result<()> {
        self.end(outcome)
    }

    fn end(&mut self, outcome: Result<(), &str>) -> io::Result<()> {
        if std::mem::replace(&mut self.ended, true) {
            return Ok(());
        }
        self.info.conclude(outcome);
        self.emit(|layout, text, info| layout.end(text, info))
    }

    fn emit(
        &mut self,
        fill: impl FnOnce(&mut dyn Layout, &mut Vec<u8>, &RunInfo) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut text = Vec::new();
        fill(&mut *self.layout, &mut text, &self.info)?;
        write_out(&mut self.out, &text)
    }
}

impl<W: Write> Drop for Printer<W> {
    fn drop(&mut self) {
        // Nobody is left to tell of a failed write.
        let _ = self.end(Err("it ended early"));
    }
}

/// Writes and flushes. A reader that has gone away, as `head` does, is not an error.
pub fn write_out(out: &mut impl Write, text: &[u8]) -> io::Result<()> {
    match out.write_all(text).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Describes the run in comment lines.
fn header(out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
    let mut lines = vec![join([&info.tool, &info.tool_version, &info.started], " ")];
    if !info.transport.is_empty() {
        lines.push(format!("Transport: {}", info.transport));
    }
    lines.extend(host_lines(&info.hosts));
    lines.extend(info.notes.iter().map(|note| format!("Note: {note}")));
    lines.extend(info.warnings.iter().map(|warning| format!("Warning: {warning}")));
    lines.retain(|line| !line.is_empty());
    lines.iter().try_for_each(|line| writeln!(out, "# {}", printable(line)))
}

/// Says so if the run is incomplete.
fn footer(out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
    match info.outcome() {
        Ok(()) => Ok(()),
        Err(why) => writeln!(out, "\n# Incomplete run: {}", printable(why)),
    }
}

/// One line for each set of hosts that are alike.
pub(crate) fn host_lines(hosts: &[Host]) -> Vec<String> {
    const NAMES_SHOWN: usize = 8;
    let mut alike: Vec<(String, Vec<&str>)> = Vec::new();
    for host in hosts {
        let facts = describe(host);
        match alike.iter_mut().find(|(known, _)| *known == facts) {
            Some((_, names)) => names.push(&host.name),
            None => alike.push((facts, vec![&host.name])),
        }
    }
    let line = |(facts, names): &(String, Vec<&str>)| {
        let word = if names.len() == 1 { "Host" } else { "Hosts" };
        let who = join([word, &some_of(names, NAMES_SHOWN)], " ");
        join([&who, facts], ": ")
    };
    alike.iter().map(line).collect()
}

fn describe(host: &Host) -> String {
    let facts = [
        (!host.device.is_empty()).then(|| format!("device {}", host.device)),
        // A software device has none: what it reports is made up, and limits nothing.
        host.link_gbit_s.map(|rate| format!("link {rate} Gb/s")),
        host.mtu.map(|mtu| format!("MTU {mtu}")),
        (!host.kernel.is_empty()).then(|| format!("kernel {}", host.kernel)),
    ];
    join(facts.iter().flatten(), ", ")
}

/// A figure as OSU and IMB print it, right-aligned and never touching its neighbour.
fn fixed(value: Option<f64>, width: usize, decimals: usize) -> String {
    format!(" {:>1$.decimals$}", value.unwrap_or(f64::NAN), width - 1)
}
