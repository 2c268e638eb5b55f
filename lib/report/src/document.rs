//! A verdict with its evidence, before it is given a format.

use std::io;

use comfy_table::{CellAlignment, Table, presets};
use fabbench_results::compare::Outcome;
use fabbench_results::text::{inert, join, printable};

/// A verdict, and sections that support it.
#[derive(Debug, Clone)]
pub struct Document {
    /// The verdict.
    pub outcome: Outcome,
    /// The verdict in a sentence.
    pub headline: String,
    /// What kept the verdict from being whole.
    pub problems: Vec<String>,
    /// What to keep in mind.
    pub notes: Vec<String>,
    /// The evidence. Empty sections are left out.
    pub sections: Vec<Section>,
}

/// A titled list or table.
#[derive(Debug, Clone)]
pub struct Section {
    /// Its title.
    pub title: String,
    /// Its content.
    pub body: Body,
}

/// The content of a section.
#[derive(Debug, Clone)]
pub enum Body {
    /// Lines of text.
    List(Vec<String>),
    /// A table.
    Sheet(Sheet),
}

/// A table of text.
#[derive(Debug, Clone, Default)]
pub struct Sheet {
    /// The columns' names.
    pub headings: Vec<&'static str>,
    /// The columns that hold figures: they align right, and may start with a sign.
    pub figures: std::ops::Range<usize>,
    /// The cells.
    pub rows: Vec<Vec<String>>,
}

impl Section {
    /// A section of lines.
    pub fn list(title: impl Into<String>, lines: impl IntoIterator<Item = impl ToString>) -> Self {
        let lines = lines.into_iter().map(|line| line.to_string()).collect();
        Self { title: title.into(), body: Body::List(lines) }
    }

    /// A section that is a table.
    pub fn sheet(title: impl Into<String>, sheet: Sheet) -> Self {
        Self { title: title.into(), body: Body::Sheet(sheet) }
    }

    /// The title and the first lines or rows.
    fn text(&self, most: usize) -> String {
        let shown = self.len().min(most);
        let body = match &self.body {
            Body::List(lines) => bullets("  ", &lines[..shown], printable),
            Body::Sheet(sheet) => sheet.table(shown, presets::NOTHING, printable),
        };
        let part = if shown < self.len() {
            format!(" (the first {shown} of {} lines)", self.len())
        } else {
            String::new()
        };
        format!("{}{part}\n{body}", printable(&self.title))
    }

    pub(crate) fn len(&self) -> usize {
        match &self.body {
            Body::List(lines) => lines.len(),
            Body::Sheet(sheet) => sheet.rows.len(),
        }
    }
}

impl Document {
    /// For a terminal, where the last line is the one that stays in view.
    pub fn text(&self) -> String {
        let sections = self.filled().map(|section| section.text(usize::MAX) + "\n\n");
        sections.collect::<String>() + &self.summary() + "\n"
    }

    /// For a terminal or a mail: the verdict first, and then as much as fits in about `lines`.
    ///
    /// `for_more` tells how to see what was left out, if anything was.
    pub fn verdict_first(&self, lines: usize, for_more: &str) -> String {
        /// No one section may crowd out those that follow it.
        const SECTION_SHARE: usize = 3;
        let first = |all: &[String]| all[..all.len().min(lines / 8)].to_vec();
        let (problems, notes) = (first(&self.problems), first(&self.notes));
        let mut whole = problems.len() + notes.len() == self.problems.len() + self.notes.len();
        let mut left = lines.saturating_sub(problems.len() + notes.len() + 3);
        let mut parts = vec![join(
            [printable(&self.headline), bullets("Problem: ", &problems, printable)],
            "\n",
        )];
        for section in self.filled() {
            let frame = if matches!(section.body, Body::Sheet(_)) { 3 } else { 2 };
            let shown = section.len().min(lines / SECTION_SHARE).min(left.saturating_sub(frame));
            whole &= shown == section.len();
            if shown == 0 {
                break;
            }
            left -= frame + shown;
            parts.push(section.text(shown));
        }
        let for_more = if whole { "" } else { for_more };
        parts.push(join([&bullets("Note: ", &notes, printable), for_more], "\n"));
        join(parts, "\n\n") + "\n"
    }

    /// The notes, the problems and the headline, a line each.
    pub fn summary(&self) -> String {
        let notes = bullets("Note: ", &self.notes, printable);
        let problems = bullets("Problem: ", &self.problems, printable);
        join([notes, problems, printable(&self.headline)], "\n")
    }

    /// As GitHub and GitLab render it.
    pub fn markdown(&self) -> String {
        let sections = self.filled().map(|Section { title, body }| {
            let body = match body {
                Body::List(lines) => bullets("- ", lines, escape),
                Body::Sheet(sheet) => sheet.table(usize::MAX, presets::ASCII_MARKDOWN, escape),
            };
            format!("### {}\n\n{body}", escape(title))
        });
        let top = [
            format!("## {}", escape(&self.headline)),
            bullets("- **Problem:** ", &self.problems, escape),
            bullets("- ", &self.notes, escape),
        ];
        join(top.into_iter().chain(sections), "\n\n") + "\n"
    }

    pub(crate) fn filled(&self) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(|section| section.len() > 0)
    }
}

impl Sheet {
    fn table(&self, most: usize, preset: &str, clean: fn(&str) -> String) -> String {
        let mut table = Table::new();
        table.load_preset(preset).set_header(&self.headings);
        table.add_rows(self.rows.iter().take(most).map(|row| row.iter().map(|cell| clean(cell))));
        for column in table.column_iter_mut().filter(|column| self.figures.contains(&column.index))
        {
            column.set_cell_alignment(CellAlignment::Right);
        }
        table.trim_fmt()
    }

    /// As CSV in which no text can run as a formula.
    pub fn csv(&self) -> io::Result<String> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(&self.headings)?;
        for row in &self.rows {
            let guard = |(column, cell): (usize, &String)| {
                if self.figures.contains(&column) { cell.clone() } else { inert(cell) }
            };
            writer.write_record(row.iter().enumerate().map(guard))?;
        }
        String::from_utf8(writer.into_inner().map_err(|error| error.into_error())?)
            .map_err(io::Error::other)
    }
}

fn bullets(prefix: &str, lines: &[String], clean: fn(&str) -> String) -> String {
    join(lines.iter().map(|line| format!("{prefix}{}", clean(line))), "\n")
}

fn escape(text: &str) -> String {
    let special = |c: &char| r"\`*_[]<>|&#~$".contains(*c);
    printable(text)
        .chars()
        .flat_map(|c| special(&c).then_some('\\').into_iter().chain([c]))
        .collect()
}

/// A change with its sign, or as a factor if it is very large: `+4.2%`, `12x`.
pub(crate) fn signed(percent: f64) -> String {
    if percent < 900.0 {
        format!("{percent:+.1}%")
    } else {
        format!("{:.0}x", 1.0 + percent / 100.0)
    }
}

/// A cell that is empty where the value does not apply.
pub(crate) fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
