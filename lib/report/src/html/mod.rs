//! One self-contained HTML file: no script, and nothing fetched.

mod chart;
mod curves;
mod history;
mod over_time;
mod runs;
mod sizes;

use fabbench_results::compare::Outcome;
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use self::runs::{history_report, report};
use crate::{Body, Document, Section, Sheet};

/// A browser copes with this many rows in a table; the other formats hold them all.
const MOST_ROWS: usize = 2000;
/// A longer section starts folded, so that the charts stay near the verdict.
const MOST_ROWS_UNFOLDED: usize = 12;
const MOST_CHARTS: usize = 24;

/// A page that opens with a verdict.
pub struct Page {
    headline: String,
    parts: Vec<Markup>,
}

impl Page {
    /// Starts with the document's verdict and sections, under a line that names the subject.
    pub fn new(subject: &str, document: &Document) -> Self {
        let class = match document.outcome {
            Outcome::Pass => "pass",
            Outcome::Regression => "regression",
            Outcome::Undecided => "undecided",
        };
        let top = html! {
            header class=(class) {
                p.quiet { (subject) }
                h1 { (document.headline) }
                ul {
                    @for problem in &document.problems { li { b { (problem) } } }
                    @for note in &document.notes { li { (note) } }
                }
            }
            @for part in document.filled() { (section(part)) }
        };
        Self { headline: document.headline.clone(), parts: vec![top] }
    }

    /// Adds a titled part, unless it is empty.
    pub fn add(&mut self, title: &str, content: Markup) {
        if !content.0.is_empty() {
            self.parts.push(html! { section { h2 { (title) } (content) } });
        }
    }

    /// The whole file.
    pub fn finish(self) -> String {
        let policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(policy);
                    title { "fabbench: " (self.headline) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body { @for part in self.parts { (part) } }
            }
        };
        page.into_string()
    }
}

/// A list or table that can be folded away.
pub fn section(section: &Section) -> Markup {
    html! {
        details open[section.len() <= MOST_ROWS_UNFOLDED] {
            summary { (section.title) " " small { "(" (section.len()) ")" } }
            @match &section.body {
                Body::List(lines) => ul { @for line in lines.iter().take(MOST_ROWS) { li { (line) } } },
                Body::Sheet(sheet) => (table(sheet)),
            }
            (left_out(section.len(), MOST_ROWS))
        }
    }
}

fn table(sheet: &Sheet) -> Markup {
    let class = |column: usize, cell: &str| match sheet.headings.get(column) {
        _ if sheet.figures.contains(&column) => Some("figure".to_owned()),
        Some(&"verdict") => Some(cell.to_owned()),
        _ => None,
    };
    html! {
        div.scroll { table {
            thead { tr {
                @for (column, name) in sheet.headings.iter().enumerate() {
                    th class=[class(column, "")] { (name) }
                }
            } }
            tbody { @for row in sheet.rows.iter().take(MOST_ROWS) {
                tr { @for (column, cell) in row.iter().enumerate() {
                    td class=[class(column, cell)] { (cell) }
                } }
            } }
        } }
    }
}

/// Draws the first of the charts, side by side.
fn grid(charts: impl IntoIterator<Item = chart::Chart>) -> Markup {
    let charts: Vec<_> = charts.into_iter().filter(|chart| !chart.is_empty()).collect();
    html! {
        @if !charts.is_empty() {
            div.charts { @for chart in charts.iter().take(MOST_CHARTS) { (chart.draw()) } }
            (left_out(charts.len(), MOST_CHARTS))
        }
    }
}

fn left_out(all: usize, shown: usize) -> Markup {
    html! { @if all > shown { p.quiet { "The first " (shown) " of " (all) " are shown." } } }
}
