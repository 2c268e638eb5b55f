//! A comparison, laid out.

use fabbench_results::compare::{Basis, Comparison, FigureChange, SeriesChange, Verdict};
use fabbench_results::history::SeriesId;
use fabbench_results::text::{figure, join, size};

use crate::document::{optional, signed};
use crate::junit::{Case, Status};
use crate::{Document, FOR_MORE, Findings, SCREEN_LINES, Section, Sheet, regressions};

impl Findings for Comparison {
    const SUITE: &str = "compare";

    fn document(&self) -> Document {
        let mut sections = regressions::sections(&self.regressions, usize::MAX);
        sections.push(regressions::by_host(self));
        sections.extend(tables(self));
        document(self, sections)
    }

    fn table(&self) -> String {
        let sections = match self.basis {
            Basis::Nights => summary_of_night(self),
            _ => {
                let hosts =
                    Vec::from_iter(self.regressions.iter().filter(|r| r.host.is_some()).cloned());
                [regressions::sections(&hosts, regressions::BRIEF_CAUSES), tables(self).into()]
                    .concat()
            }
        };
        document(self, sections).verdict_first(SCREEN_LINES, FOR_MORE)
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
            let message = join(shown(series).map(sentence).chain([series.caveat.clone()]), "; ");
            Case { class: series.id.title(), name: size(series.id.size_bytes), status, message }
        });
        cases.chain(Case::problems(&self.problems)).collect()
    }
}

/// The verdict on a night that has just been measured, with a last line of the caller's.
pub fn night(comparison: &Comparison, last_line: &str) -> String {
    let document = document(comparison, summary_of_night(comparison));
    format!("{}{last_line}\n", document.verdict_first(SCREEN_LINES - 1, "The report has more."))
}

fn document(comparison: &Comparison, sections: Vec<Section>) -> Document {
    Document {
        outcome: comparison.outcome,
        headline: comparison.headline.clone(),
        problems: comparison.problems.clone(),
        notes: comparison.notes.clone(),
        sections,
    }
}

fn summary_of_night(comparison: &Comparison) -> Vec<Section> {
    match &comparison.regressions[..] {
        [] => vec![Section::list("Changed since the night before", &comparison.differences)],
        all => regressions::sections(all, regressions::BRIEF_CAUSES),
    }
}

fn tables(comparison: &Comparison) -> [Section; 4] {
    let with = |verdicts: &[Verdict]| {
        sheet(comparison.series.iter().filter(|series| verdicts.contains(&series.verdict)))
    };
    [
        regressed(comparison),
        Section::list("What differs", &comparison.differences),
        Section::sheet("Improved", with(&[Verdict::Improved])),
        Section::sheet("Other series", with(&[Verdict::Inconclusive, Verdict::Unchanged])),
    ]
}

/// The series that regressed, the worst first.
pub(crate) fn regressed(comparison: &Comparison) -> Section {
    let worst =
        |series: &'_ SeriesChange| series.worst_figure().map(|at| series.figures[at].clone());
    let mut all = Vec::from_iter(
        comparison.series.iter().filter_map(|series| Some((worst(series)?, series))),
    );
    all.sort_by(|a, b| b.0.severity_cmp(&a.0));
    Section::sheet("Regressed", sheet(all.into_iter().map(|(_, series)| series)))
}

/// Secondary figures are shown only if they changed.
fn shown(series: &SeriesChange) -> impl Iterator<Item = &FigureChange> {
    let changed = |of: &FigureChange| matches!(of.verdict, Verdict::Regressed | Verdict::Improved);
    series.figures.iter().filter(move |of| !of.secondary || changed(of))
}

fn sheet<'a>(series: impl Iterator<Item = &'a SeriesChange>) -> Sheet {
    let rows = series.flat_map(|series| {
        shown(series).map(|of| {
            let interval = of.interval_pct.map(|ends| ends.map(signed).join(" to "));
            vec![
                series.id.title(),
                format!("{} {}", of.metric, of.metric.unit()),
                size(series.id.size_bytes),
                figure(of.base),
                figure(of.new),
                signed(of.change_pct),
                interval.unwrap_or("unknown".into()),
                if (-99.0..2000.0).contains(&of.alarm_pct) {
                    signed(of.alarm_pct)
                } else {
                    "too noisy".into()
                },
                of.verdict.to_string(),
            ]
        })
    });
    let headings =
        ["series", "figure", "size", "base", "new", "change", "90% interval", "limit", "verdict"];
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
