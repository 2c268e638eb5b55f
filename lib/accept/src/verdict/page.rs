//! The report for the vendor: the verdict, the faulty parts with their evidence, and then the rest.

use std::io;

use fabbench_doctor::{Check, Status};
use fabbench_report::{Document, Findings, Section, Sheet, html};
use fabbench_results::text;
use itertools::Itertools;
use maud::{Markup, PreEscaped, html};
use serde_json::Value;

use super::Verdict;
use super::tables::{PORT_COLUMNS, sort_by_verdict};
use crate::heat_map::HeatMap;
use crate::{Metric, Spec};

impl Verdict<'_> {
    /// The report as one page. `facts` say how the run was made, such as its command line.
    pub fn html(&self, subject: &str, facts: &[(&str, String)]) -> io::Result<String> {
        let top = Document { notes: Vec::new(), sections: Vec::new(), ..self.document() };
        let mut page = html::Page::new(subject, &top);
        page.add("Parts at fault", self.faults());
        page.add("How it was tested", self.facts(facts));
        page.add("Notes", html! { @if !self.notes.is_empty() { ul.notes { @for note in &self.notes { li { (note) } } } } });
        let sections = self.sections();
        let filled = sections.iter().filter(|section| match &section.body {
            fabbench_report::Body::List(lines) => !lines.is_empty(),
            fabbench_report::Body::Sheet(sheet) => !sheet.rows.is_empty(),
        });
        page.add("Results", html! { @for section in filled { (html::section(section)) } });

        let (plan, evidence) = (self.analysis.plan, self.analysis.evidence);
        let drawn = self.analysis.thresholds.iter().filter(|thresholds| match thresholds.metric {
            Metric::Latency => !plan.oversubscribed,
            metric => matches!(metric, Metric::OneWay | Metric::TwoWay),
        });
        let maps = drawn.map(|thresholds| HeatMap { plan, evidence, thresholds }.draw());
        let maps = maps.collect::<io::Result<Vec<_>>>()?;
        page.add("Host by host", html! { @for map in maps { (map) } });
        Ok(page.finish())
    }

    fn faults(&self) -> Markup {
        html! { @for (number, finding) in (1..).zip(&self.findings) {
            article.fault {
                h3 { (number) ". " (finding.title()) }
                ul { @for evidence in &finding.evidence { li { (evidence) } } }
                @if !finding.cables.is_empty() {
                    p { b { "Cables: " } (text::join(finding.cables.iter().map(|ends| ends.join(" to ")), "; ")) }
                }
                p { b { "Next step: " } (finding.next_step) "." }
            }
        } }
    }

    /// Every report has this part, so it carries the style sheet.
    fn facts(&self, given: &[(&str, String)]) -> Markup {
        let (plan, evidence) = (self.analysis.plan, self.analysis.evidence);
        let name = |host: &usize| &plan.layout.hosts[*host];
        let started = text::join(evidence.starts.iter().map(ToString::to_string), ", continued ");
        let soak = Some(plan.soak).filter(|soak| !soak.is_zero()).map(humantime::format_duration);
        let own = [
            ("Started", started),
            ("Ended", evidence.now.to_string()),
            ("Hosts", text::some_of(&plan.layout.hosts, 16)),
            ("Retested after a repair", text::join(plan.retested.keys().map(name), ", ")),
            ("Transport", plan.transport.clone()),
            ("Soak", soak.map_or("none".to_owned(), |soak| soak.to_string())),
            (
                "Spec",
                if plan.spec == Spec::default() {
                    "none".to_owned()
                } else {
                    terms(&serde_json::json!(plan.spec))
                },
            ),
        ];
        html! {
            style { (PreEscaped(include_str!("page.css"))) }
            dl { @for (name, value) in own.iter().chain(given).filter(|(_, value)| !value.is_empty()) {
                dt { (name) } dd { (value) }
            } }
        }
    }

    fn sections(&self) -> Vec<Section> {
        let (plan, evidence) = (self.analysis.plan, self.analysis.evidence);
        let mut rows = self.ports.rows.clone();
        sort_by_verdict(&mut rows);
        // The figures and the identities are too wide for one printed table.
        let ports = |columns: &[usize], figures| {
            let used =
                columns.iter().filter(|&&c| c < 6 || rows.iter().any(|row| !row[c].is_empty()));
            let used = Vec::from_iter(used.copied());
            let rows =
                rows.iter().map(|row| used.iter().map(|&column| row[column].clone()).collect());
            Sheet {
                headings: used.iter().map(|&c| PORT_COLUMNS[c].1).collect(),
                figures,
                rows: rows.collect(),
            }
        };
        let has_adapters = self.ports.rows.iter().any(|row| !row[1].is_empty());
        let adapters =
            if has_adapters { ports(&[0, 1, 2, 6, 7, 8, 9, 10], 0..0) } else { Sheet::default() };
        let skipped = plan.checks.iter().filter(|check| check.status == Status::Skip);
        vec![
            Section::sheet("Figures of all links", self.figures.clone()),
            Section::sheet("Limits that each link had to meet", self.analysis.criteria()),
            Section::sheet("Ports and their cables", ports(&[0, 1, 2, 3, 4, 5, 11, 12], 3..6)),
            Section::sheet("Cables between switches", self.cables.clone()),
            Section::sheet("Adapters", adapters),
            Section::sheet("Bad intervals of the soak", self.bad_intervals.clone()),
            Section::sheet("Links in the soak", self.soak.clone()),
            Section::list("Links that were slow under load, and passed alone", &self.contention),
            Section::list(
                "Doctor's findings, and checks that it skipped",
                by_message(evidence.checks.iter().chain(skipped)),
            ),
        ]
    }
}

/// One line for all the hosts of which a check says the same.
fn by_message<'a>(checks: impl Iterator<Item = &'a Check>) -> Vec<Check> {
    let groups = checks.enumerate().into_group_map_by(|(_, check)| (&check.message, &check.remedy));
    let line = |same: Vec<(usize, &Check)>| {
        let host = text::some_of(same.iter().map(|(_, check)| &check.host), 16);
        Check { host, ..same[0].1.clone() }
    };
    groups.into_values().sorted_by_key(|same| same[0].0).map(line).collect()
}

/// The terms that a spec sets, on one line.
fn terms(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => text::join(items.iter().map(bracketed), ", "),
        Value::Object(keys) => {
            let set = keys
                .iter()
                .map(|(key, value)| (key, bracketed(value)))
                .filter(|(_, v)| !v.is_empty());
            text::join(set.map(|(key, value)| format!("{key} = {value}")), "; ")
        }
        _ => value.to_string(),
    }
}

fn bracketed(value: &Value) -> String {
    match terms(value) {
        text if value.is_object() && !text.is_empty() => format!("({text})"),
        text => text,
    }
}
