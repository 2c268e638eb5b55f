//! A trend, laid out.

use fabbench_results::compare::Verdict;
use fabbench_results::text::{count, figure, join, size};
use fabbench_results::trend::{Event, Track, Trend};

use crate::comparison::{identity, records, regressed};
use crate::document::signed;
use crate::junit::{Case, Status};
use crate::regressions::{self, BRIEF_CAUSES};
use crate::{Document, FOR_MORE, Findings, SCREEN_LINES, Section, Sheet};

impl Findings for Trend {
    const SUITE: &str = "trend";

    fn document(&self) -> Document {
        let mut document = overview(self);
        document.sections.extend(self.events.iter().rev().flat_map(|event| sections(self, event)));
        document
    }

    fn table(&self) -> String {
        let mut sections = regressions::sections(&self.regressions, BRIEF_CAUSES);
        sections.push(changes(self));
        document(self, sections).verdict_first(SCREEN_LINES, FOR_MORE)
    }

    fn records(&self) -> Sheet {
        let rows = self.events.iter().flat_map(|event| {
            event.steps.iter().map(|step| {
                let (track, night) = (&self.tracks[step.track], &self.nights[event.night]);
                let mut row = identity(&track.id);
                row.extend([track.metric.to_string(), track.metric.unit().into()]);
                row.extend([step.before, step.after, step.change_pct].map(|v| v.to_string()));
                row.extend([event.verdict.to_string(), night.name.clone(), night.date.clone()]);
                row.push(join(regressions::causes(&event.differences, event.rebooted), "; "));
                row
            })
        });
        records("before after change_pct", "verdict night date what_changed", rows.collect())
    }

    fn cases(&self) -> Vec<Case> {
        let by_series =
            self.tracks.chunk_by(|a, b| a.series == b.series).filter(|tracks| tracks[0].current);
        let cases = by_series.map(|tracks| Case {
            class: tracks[0].id.title(),
            name: size(tracks[0].id.size_bytes),
            status: match tracks {
                _ if tracks.iter().any(|track| track.regressed) => Status::Failed,
                [main, ..] if main.baseline.is_none() => Status::Skipped,
                _ => Status::Passed,
            },
            message: join(
                tracks.iter().filter(|track| !track.secondary).map(|track| levels(self, track)),
                "; ",
            ),
        });
        cases.chain(Case::problems(&self.problems)).collect()
    }
}

fn document(trend: &Trend, sections: Vec<Section>) -> Document {
    Document {
        outcome: trend.outcome,
        headline: trend.headline.clone(),
        problems: trend.problems.clone(),
        notes: trend.notes.clone(),
        sections,
    }
}

/// The verdict and what supports it, without each change's figures.
pub(crate) fn overview(trend: &Trend) -> Document {
    let mut sections = regressions::sections(&trend.regressions, usize::MAX);
    sections.extend([
        changes(trend),
        regressions::by_host(&trend.latest),
        regressed(&trend.latest),
    ]);
    document(trend, sections)
}

/// A line for each event, the latest first.
fn changes(trend: &Trend) -> Section {
    let lines = trend.events.iter().rev().map(|event| {
        let (step, night) = (&event.steps[0], trend.nights[event.night].title());
        let Track { id, metric, .. } = &trend.tracks[step.track];
        let way = if event.verdict == Verdict::Regressed { "got worse" } else { "got better" };
        let most = if event.steps.len() > 1 { ", most of all" } else { ":" };
        let figures = count(event.steps.len(), "figure");
        let change = format!(
            "{night}: {figures} {way}{most} {} ({metric} {})",
            id.name(),
            signed(step.change_pct)
        );
        let cause = event.differences.first().map(|first| format!("Changed then: {first}"));
        join([change, cause.unwrap_or_default()], ". ")
    });
    Section::list("Lasting changes", lines)
}

fn sections(trend: &Trend, event: &Event) -> [Section; 2] {
    let night = trend.nights[event.night].title();
    let rows = event.steps.iter().map(|step| {
        let Track { id, metric, .. } = &trend.tracks[step.track];
        let (before, after) = (figure(step.before), figure(step.after));
        let metric = format!("{metric} {}", metric.unit());
        vec![id.title(), metric, size(id.size_bytes), before, after, signed(step.change_pct)]
    });
    let headings = vec!["series", "figure", "size", "before", "after", "change"];
    let title = format!("{night}: {} {}", count(event.steps.len(), "figure"), event.verdict);
    [
        Section::sheet(title, Sheet { headings, figures: 2..6, rows: rows.collect() }),
        Section::list(
            format!("What changed on the night of {night}"),
            regressions::causes(&event.differences, event.rebooted),
        ),
    ]
}

fn levels(trend: &Trend, track: &Track) -> String {
    let levels = track.levels.iter().map(|level| {
        let night = trend.nights[level.from_night].title();
        format!("{} {} from {night}", figure(level.value), track.metric.unit())
    });
    format!("{} {}", track.metric, join(levels, ", then "))
}
