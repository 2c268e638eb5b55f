//! A comparison, laid out.

use fabbench_results::compare::{Comparison, FigureChange, SeriesChange, Verdict};
use fabbench_results::history::SeriesId;
use fabbench_results::text::{figure, join, size};

use crate::document::{optional, signed};
use crate::junit::{Case, Status};
use crate::{Document, Findings, Section, Sheet};

impl Findings for Comparison {
    const SUITE: &str = "compare";

    fn document(&self) -> Document {
        let with = |verdicts: &[Verdict]| {
            sheet(self.series.iter().filter(|series| verdicts.contains(&series.verdict)))
        };
        Document {
            outcome: self.outcome,
            headline: self.headline.clone(),
            problems: self.problems.clone(),
            notes: self.notes.clone(),
            sections: vec![
                Section::sheet("Regressed", with(&[Verdict::Regressed])),
                Section::sheet("Improved", with(&[Verdict::Improved])),
                Section::sheet("Other series", with(&[Verdict::Inconclusive, Verdict::Unchanged])),
                Section::list("What differs", &self.differences),
            ],
        }
    }

    fn records(&self) -> Sheet {
        let figures = "base new change_pct low_pct high_pct alarm_pct repeats_needed";
        let rows = self.series.iter().flat_map(|series| {
            series.figures.iter().map(|of| {
                let [low, high] = [0, 1].map(|end| optional(of.interval_pct.map(|ends| ends[end])));
                let mut row = identity(&series.id);
                row.extend([of.metric.to_string(), of.metric.unit().into()]);
                row.extend([of.base, of.new, of.change_pct].map(|value| value.to_string()));
                row.extend([low, high, of.alarm_pct.to_string(), optional(of.repeats_needed)]);
                row.extend([of.verdict.to_string(), series.caveat.clone()]);
                row
            })
        });
        records(figures, "verdict caveat", rows.collect())
    }

    fn cases(&self) -> Vec<Case> {
        let cases = self.series.iter().map(|series| {
            let status = match series.verdict {
                Verdict::Regressed => Status::Failed,
                Verdict::Inconclusive => Status::Skipped,
                Verdict::Improved | Verdict::Unchanged => Status::Passed,
            };
            let message =
                join(series.figures.iter().map(sentence).chain([series.caveat.clone()]), "; ");
            Case { class: series.id.title(), name: size(series.id.size_bytes), status, message }
        });
        cases.chain(Case::problems(&self.problems)).collect()
    }
}

fn sheet<'a>(series: impl Iterator<Item = &'a SeriesChange>) -> Sheet {
    let rows = series.flat_map(|series| {
        series.figures.iter().map(|of| {
            let interval = of.interval_pct.map(|ends| ends.map(signed).join(" to "));
            vec![
                series.id.title(),
                format!("{} {}", of.metric, of.metric.unit()),
                size(series.id.size_bytes),
                figure(of.base),
                figure(of.new),
                signed(of.change_pct),
                interval.unwrap_or("unknown".into()),
                signed(of.alarm_pct),
                of.verdict.to_string(),
            ]
        })
    });
    let headings = [
        "series",
        "figure",
        "size",
        "base",
        "new",
        "change",
        "90% interval",
        "alarm at",
        "verdict",
    ];
    Sheet { headings: headings.into(), figures: 2..8, rows: rows.collect() }
}

fn sentence(of: &FigureChange) -> String {
    let (base, new, change) = (figure(of.base), figure(of.new), signed(of.change_pct));
    format!("{} {}: {base} to {new} {} ({change})", of.metric, of.verdict, of.metric.unit())
}

/// The first cells of a CSV record.
pub(crate) fn identity(id: &SeriesId) -> Vec<String> {
    let (ranks, size) = (optional(id.ranks), id.size_bytes.to_string());
    [&id.test, &id.transport, &id.op, &id.algorithm, &ranks, &id.src, &id.dst, &size]
        .map(String::clone)
        .into()
}

/// A sheet whose records hold an [`identity`], a metric and its unit, figures, and then text.
pub(crate) fn records(figures: &'static str, text: &'static str, rows: Vec<Vec<String>>) -> Sheet {
    let lead = "test transport op algorithm ranks src dst size_bytes metric unit";
    let [lead, figures, text] =
        [lead, figures, text].map(|names| names.split(' ').collect::<Vec<_>>());
    Sheet {
        figures: lead.len()..lead.len() + figures.len(),
        headings: [lead, figures, text].concat(),
        rows,
    }
}
