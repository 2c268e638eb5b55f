//! The output of OSU, IMB and perftest, recognised by content.
//!
//! All three print a title, some facts, a column header and rows of numbers. A module per tool
//! reads titles and facts into a [`Block`]; headers and rows are read the same way for all.

/// A regular expression that is compiled once.
macro_rules! pattern {
    ($text:expr) => {{
        static PATTERN: std::sync::LazyLock<regex_lite::Regex> =
            std::sync::LazyLock::new(|| regex_lite::Regex::new($text).expect("a valid pattern"));
        &*PATTERN
    }};
}

mod columns;
mod imb;
mod osu;
mod perftest;

use std::path::Path;

use self::columns::{Column, Reading};
use super::{CUT_OFF, Run, bare_info};
use crate::cell::{Comma, Notation};
use crate::text::some_of;
use crate::{Error, Host, Row, RunInfo, SampleKind};

/// No title, header or row is longer.
const MAX_LINE_BYTES: usize = 1000;
const MEBIBYTE_IN_MB: f64 = 1.048_576;

/// One test's part of a log.
struct Block {
    /// What all its rows share.
    template: Row,
    /// The tool's "MB" in units of 10^6 bytes.
    megabyte: f64,
    columns: Vec<Column>,
    /// The last row as it was printed.
    last_line: Option<String>,
}

#[derive(Default)]
struct Log {
    info: RunInfo,
    host: Host,
    rows: Vec<Row>,
    block: Option<Block>,
    imb: imb::Banner,
    datatypes_seen: usize,
    /// Whether the tool has yet to print the line that it ends with.
    awaiting_end: bool,
    unreadable_lines: Vec<String>,
    /// The titles of OSU's non-blocking collectives, whose times include computation.
    non_blocking: Vec<String>,
}

/// Reads the text of the log at `path`.
pub(super) fn parse(path: &Path, text: &str) -> Result<Run, Error> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let notation = notation(&text);
    let mut log = Log { info: bare_info(), ..Log::default() };
    for (index, raw) in text.split_inclusive('\n').enumerate() {
        if raw.len() <= MAX_LINE_BYTES {
            log.line(raw, index + 1, notation)
                .map_err(|why| Error::content(path, format!("line {}: {why}", index + 1)))?;
        }
    }
    log.finish(path)
}

/// Decimal commas come from a spreadsheet: the tools themselves print points.
fn notation(text: &str) -> Notation {
    let rows = text.lines().filter(|line| line.contains(',') && line.len() <= MAX_LINE_BYTES);
    let commas = rows.map(words).any(|line| {
        line.contains(' ')
            && line.chars().all(|c| c.is_ascii_digit() || matches!(c, ' ' | ','))
            && line.split(' ').any(|word| Notation::comma_in(word) == Comma::Decimal)
    });
    Notation { decimal: if commas { ',' } else { '.' } }
}

/// A line's words, without a launcher's rank prefix, colours or a spreadsheet's separators.
fn words(line: &str) -> String {
    let noise = pattern!(r"^\s*(\[[\d,]+\](<std(out|err)>:)?|\d+:\s)|\x1b\[[\d;]*m");
    let line = if line.contains([':', '[']) { noise.replace_all(line, " ") } else { line.into() };
    let words = line.split(|c: char| c.is_whitespace() || matches!(c, ';' | '"' | '\u{feff}'));
    crate::text::join(words, " ").trim_end_matches([',', ' ']).to_owned()
}

impl Log {
    fn line(&mut self, raw: &str, number: usize, notation: Notation) -> Result<(), String> {
        let line = words(raw);
        if line.starts_with(|c: char| c.is_ascii_digit()) {
            return self.row(raw, &line, number, notation);
        }
        if let Some(why) = line.strip_prefix("# Incomplete run: ") {
            self.info.conclude(Err(why));
        }
        osu::read(self, &line);
        imb::read(self, &line);
        perftest::read(self, &line);
        if let Some(block) = &mut self.block
            && let Some(columns) = columns::header(&line, block.megabyte)
        {
            block.template.sample.get_or_insert(columns::implied_sample(&columns));
            block.columns = columns;
        }
        Ok(())
    }

    fn begin(&mut self, template: Row, megabyte: f64) {
        if self.info.tool.is_empty() {
            self.info.tool.clone_from(&template.tool);
        }
        self.block = Some(Block { template, megabyte, columns: Vec::new(), last_line: None });
    }

    /// The current block's template, if this tool printed it.
    fn template(&mut self, tool: &str) -> Option<&mut Row> {
        self.block.as_mut().map(|block| &mut block.template).filter(|row| row.tool == tool)
    }

    fn row(&mut self, raw: &str, line: &str, at: usize, notation: Notation) -> Result<(), String> {
        let Some(block) = self.block.as_mut().filter(|block| !block.columns.is_empty()) else {
            return Ok(());
        };
        if !raw.ends_with('\n') && !ends_like(raw, block.last_line.as_deref()) {
            if line.chars().all(|c| c.is_ascii_digit() || matches!(c, ' ' | '.' | ',')) {
                self.info.conclude(Err(CUT_OFF));
            }
            return Ok(());
        }
        match columns::row(line, &block.columns, &block.template, notation)? {
            Reading::Chatter => {}
            Reading::Damaged => self.unreadable_lines.push(at.to_string()),
            Reading::Failed(why) => {
                let test = &block.template.test;
                self.info.warnings.push(format!("line {at}: {test} {why}; the row is left out"));
            }
            Reading::Row(mut row) => {
                row.method = row.conditions.describe();
                block.last_line = Some(raw.trim_end().to_owned());
                // perftest's server repeats what its client printed.
                if row.tool != perftest::TOOL || self.rows.last() != Some(&*row) {
                    self.rows.push(*row);
                }
            }
        }
        Ok(())
    }

    fn finish(mut self, path: &Path) -> Result<Run, Error> {
        let path = path.to_owned();
        if self.info.tool.is_empty() {
            let unknown = self.non_blocking.is_empty();
            return Err(if unknown { Error::Unrecognised(path) } else { Error::NonBlocking(path) });
        }
        let ends_without_rows = self.block.is_some_and(|block| block.last_line.is_none());
        if !self.unreadable_lines.is_empty() {
            let lines = some_of(&self.unreadable_lines, 5);
            let why = format!("rows that do not fit their header were left out, at line {lines}");
            self.info.conclude(Err(&why));
        } else if self.rows.is_empty() {
            self.info.conclude(Err("the log has no rows with a latency or a bandwidth"));
        } else if self.awaiting_end || (ends_without_rows && self.info.warnings.is_empty()) {
            self.info.conclude(Err(CUT_OFF));
        }
        if self.host != Host::default() {
            self.info.hosts.push(self.host);
        }
        if !self.non_blocking.is_empty() {
            let titles = some_of(&self.non_blocking, 3);
            self.info.warnings.push(format!("non-blocking collectives are not read: {titles}"));
        }
        Ok(Run { path, info: self.info, rows: self.rows })
    }
}

/// Whether a last line that lacks its line end is as long as a whole one.
fn ends_like(line: &str, previous: Option<&str>) -> bool {
    let decimals = |line: &str| {
        line.split_whitespace().last()?.rsplit_once(['.', ',']).map(|(_, digits)| digits.len())
    };
    previous.is_some_and(|previous| match decimals(previous) {
        Some(places) => decimals(line) == Some(places),
        None => line.trim_end().len() == previous.len(),
    })
}

/// The ranks of a test that is only ever run between two.
fn pair_ranks(sample: SampleKind, name: &str) -> Option<u64> {
    (sample != SampleKind::Operation && !name.starts_with("multi")).then_some(2)
}
