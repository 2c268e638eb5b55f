//! A trend, laid out.

use fabbench_results::text::{count, figure, join, size};
use fabbench_results::trend::{Event, LEAST_NIGHTS, Night, Track, Trend};

use crate::comparison::{identity, records};
use crate::document::signed;
use crate::junit::{Case, Status};
use crate::{Document, Findings, Section, Sheet};

impl Findings for Trend {
    const SUITE: &str = "trend";

    fn document(&self) -> Document {
        Document {
            outcome: self.outcome,
            headline: self.headline.clone(),
            problems: self.problems.clone(),
            notes: self.notes.clone(),
            sections: self.events.iter().flat_map(|event| sections(self, event)).collect(),
        }
    }

    fn records(&self) -> Sheet {
        let rows = self.events.iter().flat_map(|event| {
            event.steps.iter().map(|step| {
                let (track, night) = (&self.tracks[step.track], &self.nights[event.night]);
                let mut row = identity(&track.id);
                row.extend([track.metric.to_string(), track.metric.unit().into()]);
                row.extend([step.before, step.after, step.change_pct].map(|v| v.to_string()));
                row.extend([event.verdict.to_string(), night.name.clone(), night.date.clone()]);
                row.push(join(causes(event), "; "));
                row
            })
        });
        records("before after change_pct", "verdict night date what_changed", rows.collect())
    }

    fn cases(&self) -> Vec<Case> {
        let by_series =
            self.tracks.chunk_by(|a, b| a.id == b.id).filter(|tracks| tracks[0].current);
        let cases = by_series.map(|tracks| Case {
            class: tracks[0].id.title(),
            name: size(tracks[0].id.size_bytes),
            status: match tracks {
                _ if tracks.iter().any(|track| track.regressed) => Status::Failed,
                [main, ..] if main.points.len() < LEAST_NIGHTS => Status::Skipped,
                _ => Status::Passed,
            },
            message: join(tracks.iter().map(|track| levels(self, track)), "; "),
        });
        cases.chain(Case::problems(&self.problems)).collect()
    }
}

fn sections(trend: &Trend, event: &Event) -> [Section; 2] {
    let night = night_name(&trend.nights[event.night]);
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
        Section::list(format!("What changed at {night}"), causes(event)),
    ]
}

fn causes(event: &Event) -> Vec<String> {
    let mut causes: Vec<String> = event.differences.iter().map(ToString::to_string).collect();
    causes.extend(event.rebooted.then(|| "the hosts were booted again".into()));
    if causes.is_empty() {
        causes.push("nothing that the runs record".into());
    }
    causes
}

/// A night's name, with its day unless the name already holds it.
fn night_name(night: &Night) -> String {
    match night.date.get(..10) {
        Some(day) if !night.name.contains(day) => format!("{} ({day})", night.name),
        _ => night.name.clone(),
    }
}

fn levels(trend: &Trend, track: &Track) -> String {
    let levels = track.levels.iter().map(|level| {
        let night = night_name(&trend.nights[level.from_night]);
        format!("{} {} from {night}", figure(level.value), track.metric.unit())
    });
    format!("{} {}", track.metric, join(levels, ", then "))
}
