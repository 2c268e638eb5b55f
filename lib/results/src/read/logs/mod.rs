//! The output of OSU, IMB, perftest and nccl-tests, recognised by content.
//!
//! All of them print a title, some facts, a column header and rows of numbers. A module per tool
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
mod nccl;
mod osu;
mod perftest;
mod perftest_json;
mod prefix;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use self::columns::{Column, Reading};
use self::prefix::Prefix;
use super::{CUT_OFF, Run, bare_info};
use crate::cell::{Comma, Notation};
use crate::text::some_of;
use crate::{Error, Host, Row, RunInfo};

/// No title, header or row is longer.
const MAX_LINE_BYTES: usize = 1000;
const MEBIBYTE_IN_MB: f64 = 1.048_576;

/// One test's part of a log.
#[derive(Default)]
struct Block {
    /// What all its rows share.
    template: Row,
    /// The tool's "MB" in units of 10^6 bytes.
    megabyte: f64,
    columns: Vec<Column>,
    rows: Vec<Row>,
    /// The last row as it was printed.
    last_line: Option<String>,
    /// Whether a row was left out with a warning.
    has_failed_rows: bool,
    /// Whether the tool has yet to print the end of a row, or the line that it ends a test with.
    unfinished: bool,
    perftest: perftest::BlockState,
}

#[derive(Default)]
struct Log {
    info: RunInfo,
    host: Host,
    notation: Notation,
    blocks: Vec<Block>,
    /// The prefix of the line that is being read, if it tells which process printed the line.
    source: Option<String>,
    /// Each source's last block. Under `pdsh` and the like, lines of several tests are mixed.
    block_of_source: HashMap<String, usize>,
    imb: imb::Banner,
    nccl: nccl::State,
    perftest: perftest::State,
    osu_datatypes_seen: usize,
    unreadable_lines: Vec<String>,
    has_table_without_title: bool,
}

/// Reads the text of the log at `path`.
pub(super) fn parse(path: &Path, text: &str) -> Result<Run, Error> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    let mut log = Log { info: bare_info(), notation: notation(&text), ..Log::default() };
    let read = match perftest_json::is_json(&text) {
        true => perftest_json::read(&mut log, &text),
        false => log.read_lines(&text),
    };
    read.map_err(|why| Error::content(path, why))?;
    if log.blocks.is_empty() {
        return Err(log.why_unrecognised(path, &text));
    }
    Ok(log.finish(path))
}

/// Decimal commas come from a spreadsheet: the tools themselves print points.
fn notation(text: &str) -> Notation {
    let rows = text.lines().filter(|line| line.contains(',') && line.len() <= MAX_LINE_BYTES);
    let commas = rows.filter(|line| !line.contains(['.', ':'])).map(words).any(|line| {
        line.starts_with(|c: char| c.is_ascii_digit())
            && line.contains(' ')
            && line.split(' ').any(|word| Notation::comma_in(word) == Comma::Decimal)
            && line.split(' ').take(2).all(columns::is_number)
    });
    Notation { decimal: if commas { ',' } else { '.' } }
}

/// White space, or what a spreadsheet puts between and around cells.
fn is_separator(c: char) -> bool {
    c.is_whitespace() || matches!(c, ';' | '"' | '\u{feff}')
}

/// A line with one space between its words.
fn words(line: &str) -> String {
    crate::text::join(line.split(is_separator), " ").trim_end_matches([',', ' ']).to_owned()
}

impl Log {
    fn read_lines(&mut self, text: &str) -> Result<(), String> {
        let mut prefix = Prefix::default();
        let lines = (1..).zip(text.split_inclusive('\n'));
        for (number, line) in lines.filter(|(_, line)| line.len() <= MAX_LINE_BYTES) {
            let uncoloured = match line.contains('\x1b') {
                true => pattern!(r"\x1b\[[\d;]*[mK]").replace_all(line, ""),
                false => line.into(),
            };
            let (source, printed) = prefix.split(&uncoloured);
            let has_time =
                source.as_bytes().windows(3).any(|w| matches!(w, [b'0'..=b'9', b':', b'0'..=b'9']));
            self.source = (!source.is_empty() && !has_time).then(|| source.to_owned());
            self.line(&printed, number).map_err(|why| format!("line {number}: {why}"))?;
        }
        Ok(())
    }

    fn line(&mut self, raw: &str, number: usize) -> Result<(), String> {
        let line = words(raw);
        if line.starts_with(|c: char| c.is_ascii_digit()) {
            return self.numbers(raw, line, number);
        }
        if let Some(why) = line.strip_prefix("# Incomplete run: ") {
            self.info.conclude(Err(why));
        }
        osu::read(self, &line);
        imb::read(self, &line);
        perftest::read(self, &line);
        nccl::read(self, &line);
        let megabyte = self.block().map_or(1.0, |block| block.megabyte);
        match (columns::header(&line, megabyte), self.block()) {
            (Some(columns), Some(block)) => {
                block.template.sample.get_or_insert(columns::implied_sample(&columns));
                block.columns = columns;
            }
            (Some(columns), None) => {
                self.has_table_without_title |= columns.iter().any(Column::is_main_figure);
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn begin(&mut self, template: Row, megabyte: f64) -> &mut Block {
        if self.info.tool.is_empty() {
            self.info.tool.clone_from(&template.tool);
        }
        let index = self.blocks.len();
        self.block_of_source.extend(self.source.clone().map(|source| (source, index)));
        self.blocks.push(Block { template, megabyte, ..Block::default() });
        &mut self.blocks[index]
    }

    /// The block that the current line belongs to.
    fn block(&mut self) -> Option<&mut Block> {
        match self.source.as_ref().and_then(|source| self.block_of_source.get(source)) {
            Some(&index) => self.blocks.get_mut(index),
            None => self.blocks.last_mut(),
        }
    }

    /// The current block, if this tool printed it.
    fn block_of(&mut self, tool: &str) -> Option<&mut Block> {
        self.block().filter(|block| block.template.tool == tool)
    }

    /// Reads a line that starts with a digit.
    fn numbers(&mut self, raw: &str, line: String, number: usize) -> Result<(), String> {
        let Some(line) = nccl::whole_row(self, line) else { return Ok(()) };
        let Some(block) = self.block().filter(|block| block.expects_rows()) else { return Ok(()) };
        if !raw.ends_with('\n') && !ends_like(raw, block.last_line.as_deref()) {
            block.unfinished |= line.split(' ').take(2).all(columns::is_number);
        } else if self.row(&line, number)?
            && let Some(block) = self.block()
        {
            block.last_line = Some(raw.trim_end().to_owned());
        }
        Ok(())
    }

    /// Adds a row to the current block. False if the line gave none.
    fn row(&mut self, line: &str, number: usize) -> Result<bool, String> {
        let notation = self.notation;
        let Some(block) = self.block() else { return Ok(false) };
        match columns::row(line, &block.columns, &block.template, notation)? {
            Reading::Other => {}
            Reading::Damaged => self.unreadable_lines.push(number.to_string()),
            Reading::Failed(why) => {
                block.has_failed_rows = true;
                let test = &block.template.test;
                let warning = format!("line {number}: {test} {why}; the row is left out");
                self.info.warnings.push(warning);
            }
            Reading::Row(row) => {
                block.rows.push(*row);
                nccl::after_row(self, line);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn why_unrecognised(&self, path: &Path, text: &str) -> Error {
        let why = if self.has_table_without_title {
            "the table has no title above it, so the test and its operation are unknown; save the \
             tool's whole output"
        } else if text.len() <= MAX_LINE_BYTES
            && pattern!(r"^(\s*\d+\.\d{6}\b)+\s*$").is_match(text)
        {
            "holds only a figure, as perftest prints with --output, so the test, size and unit are \
             unknown; run perftest without --output"
        } else {
            return Error::Unrecognised(path.to_owned());
        };
        Error::content(path, why)
    }

    fn finish(mut self, path: &Path) -> Run {
        nccl::name_tests(&mut self);
        perftest::finish(&mut self.blocks);
        if let Some(why) = self.why_incomplete() {
            self.info.conclude(Err(&why));
        }
        if self.host != Host::default() {
            self.info.hosts.push(self.host);
        }
        let mut rows: Vec<Row> = self.blocks.into_iter().flat_map(|block| block.rows).collect();
        // In a two-way test, both ends of perftest print the same row.
        rows.dedup_by(|row, before| row.tool == perftest::TOOL && row == before);
        rows.iter_mut().for_each(|row| row.method = row.conditions.describe());
        Run { path: path.to_owned(), info: self.info, rows }
    }

    fn why_incomplete(&self) -> Option<String> {
        let measured = self.blocks.iter().filter(|block| !block.rows.is_empty());
        let measured: HashSet<&str> = measured.map(|block| &*block.template.test).collect();
        // A test that crashed leaves its title, and a script goes on to the next. perftest's server
        // also prints a title, and not always rows.
        let crashed = self.blocks.iter().position(|block| {
            let Row { tool, test, .. } = &block.template;
            let may_be_server = tool == perftest::TOOL && !block.perftest.is_client;
            block.rows.is_empty()
                && !block.has_failed_rows
                && !(may_be_server && measured.contains(&**test))
        });
        let unfinished = self.blocks.iter().any(|block| block.unfinished);
        Some(match crashed {
            _ if !self.unreadable_lines.is_empty() => {
                let lines = some_of(&self.unreadable_lines, 5);
                format!("rows that do not fit their header were left out, at line {lines}")
            }
            _ if measured.is_empty() => "the log has no rows with a latency or a bandwidth".into(),
            Some(index) if index + 1 < self.blocks.len() => {
                format!("{} gave no figures", self.blocks[index].template.test)
            }
            Some(_) => CUT_OFF.into(),
            None if unfinished || self.imb.awaiting_end => CUT_OFF.into(),
            None => return None,
        })
    }
}

impl Block {
    fn expects_rows(&self) -> bool {
        !self.columns.is_empty() && !self.perftest.in_details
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
