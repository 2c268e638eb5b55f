//! Verdicts for people and for other programs.
//!
//! Anything that implements [`Findings`] can be printed in every [`Format`], and its
//! [`Document`] can head an [`html::Page`]. Users' text stays text in all of them.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod baseline;
mod comparison;
mod document;
pub mod html;
pub mod junit;
mod prometheus;
mod regressions;
mod trend;

pub use baseline::baseline;
pub use comparison::night;
pub use document::{Body, Document, Section, Sheet};
pub use prometheus::{probe_metrics, prometheus};

/// The lines of a terminal that nobody has resized.
pub const SCREEN_LINES: usize = 24;
/// The last line of findings that did not fit on a screen.
pub const FOR_MORE: &str = "There is more: see it with --all.";

/// How findings are printed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people to read
    #[default]
    Table,
    /// One line per figure
    Csv,
    /// Everything, as one object
    Json,
    /// For a merge request or a wiki, with the verdict first
    #[value(alias = "md")]
    Markdown,
    /// For a CI server: one test case per series
    Junit,
}

/// The result of an analysis.
pub trait Findings: serde::Serialize {
    /// The name of its JUnit suite.
    const SUITE: &str;

    /// What people read.
    fn document(&self) -> Document;

    /// What people read in a terminal.
    fn table(&self) -> String {
        self.document().text()
    }

    /// What a spreadsheet reads.
    fn records(&self) -> Sheet;

    /// What a CI server reads.
    fn cases(&self) -> Vec<junit::Case>;

    /// The whole output in one format.
    fn render(&self, format: Format) -> std::io::Result<String> {
        Ok(match format {
            Format::Table => self.table(),
            Format::Markdown => self.document().markdown(),
            Format::Csv => self.records().csv()?,
            Format::Json => serde_json::to_string_pretty(self)? + "\n",
            Format::Junit => junit::render(Self::SUITE, self.cases())?,
        })
    }
}
