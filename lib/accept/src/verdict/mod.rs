//! From evidence to a verdict, for the terminal, a CI server and the vendor.

mod findings;
mod links;
mod ports;
mod tables;

use std::collections::BTreeSet;
use std::io;

use fabbench_doctor::{Check, Status};
use fabbench_report::junit::{self, Case};
use fabbench_report::{Document, Findings, Section, Sheet, html};
use fabbench_results::compare::Outcome;
use fabbench_results::text::{self, count};
use serde::Serialize;

pub use self::findings::{Finding, Part};
use crate::heat_map::{HeatMap, STYLE};
use crate::thresholds::Thresholds;
use crate::{Evidence, Link, Metric, Plan};

/// The most links in a list. The journal has them all.
const MOST_LISTED: usize = 100_000;

/// What bears on a verdict besides the plan and the evidence.
#[derive(Clone, Debug, Default)]
pub struct Preflight {
    /// Doctor's checks.
    pub checks: Vec<Check>,
    /// What to keep in mind.
    pub notes: Vec<String>,
    /// What keeps the run from passing, such as an interruption.
    pub problems: Vec<String>,
}

/// Whether a cluster is acceptable, and if not, which parts are at fault.
#[derive(Serialize)]
pub struct Verdict<'a> {
    /// `pass`, `fail` or `incomplete`.
    pub verdict: &'static str,
    /// The verdict in a sentence.
    pub headline: String,
    /// The parts at fault.
    pub findings: Vec<Finding>,
    /// What could not be tested or judged.
    pub problems: Vec<String>,
    /// What to keep in mind.
    pub notes: Vec<String>,
    /// Figures that failed only under load, worst first.
    pub contention: Vec<String>,
    /// The total with all hosts sending.
    pub bisection_gbps: Option<f64>,
    #[serde(skip)]
    outcome: Outcome,
    #[serde(skip)]
    checks: Vec<Check>,
    #[serde(skip)]
    ports: Sheet,
    #[serde(skip)]
    figures: Sheet,
    #[serde(serialize_with = "rows")]
    soak: Sheet,
    #[serde(skip)]
    analysis: Analysis<'a>,
}

fn rows<S: serde::Serializer>(sheet: &Sheet, out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(
        sheet
            .rows
            .iter()
            .map(|row| std::collections::BTreeMap::from_iter(sheet.headings.iter().zip(row))),
    )
}

/// A verdict in the making.
struct Analysis<'a> {
    plan: &'a Plan,
    evidence: &'a Evidence,
    thresholds: Vec<(usize, Thresholds)>,
    blame: findings::Blame,
    problems: Vec<String>,
    notes: Vec<String>,
    contention: Vec<String>,
    contended: usize,
    bisection_gbps: Option<f64>,
    /// How many were planned.
    links: usize,
    untested: BTreeSet<Link>,
}

impl Analysis<'_> {
    /// Says which of the usual judgements were not made.
    fn state_limits(&mut self, checks: &[Check]) {
        let Plan { layout, spec, .. } = self.plan;
        let unrated = (0..layout.rails.len()).filter(|&rail| layout.expected_gbps(rail).is_none());
        let unrated = Vec::from_iter(unrated.map(|rail| layout.rail_name(rail)));
        if !unrated.is_empty() {
            let subject =
                text::join(["no line rate is known", &text::join(unrated, ", ")], " for ");
            self.notes.push(match spec.min_bandwidth_gbps {
                Some(_) => format!("{subject}, so bandwidth was judged only by the other links and the spec"),
                None => format!("{subject}, so only the relative test was made: a uniformly slow fabric would pass"),
            });
            if spec.min_percent_of_expected > Some(0.0) {
                self.problems.push(format!(
                    "{subject}, so the spec's min_percent_of_expected cannot be judged; use min_bandwidth_gbps"
                ));
            }
        }
        if self.plan.oversubscribed {
            self.notes
                .push("ranks outnumber a machine's cores, so only bandwidth was judged".to_owned());
            if spec.max_median_us.or(spec.max_p99_us).is_some() {
                self.problems.push(
                    "the spec's latencies cannot be judged without a core for each rank".to_owned(),
                );
            }
        }
        if layout.hosts.len() == 2 {
            self.notes.push("with two hosts, a bad host cannot be told from a bad pair".to_owned());
        }
        if self.plan.quick {
            self.notes.push(
                "--quick tests a few partners of each host: it finds bad hosts, but few bad pairs"
                    .to_owned(),
            );
        }
        if self.links == 0 {
            self.problems.push("no two hosts have ports to test between".to_owned());
        }
        let mut warnings = checks.iter().filter(|check| check.status == Status::Warn);
        if let Some(first) = warnings.next() {
            self.notes.push(format!(
                "doctor has {}, such as {first}",
                count(warnings.count() + 1, "warning")
            ));
        }
    }
}

impl<'a> Verdict<'a> {
    /// Judges a run, finished or not. What was not tested never passes.
    pub fn new(plan: &'a Plan, evidence: &'a Evidence, preflight: Preflight) -> Self {
        let Preflight { checks, notes, problems } = preflight;
        let (thresholds, blame, contention, untested) = Default::default();
        let mut analysis = Analysis {
            plan,
            evidence,
            thresholds,
            blame,
            problems,
            notes,
            contention,
            untested,
            contended: 0,
            bisection_gbps: None,
            links: 0,
        };
        analysis.judge_links();
        analysis.judge_hosts(&checks);
        analysis.state_limits(&checks);
        let soak = analysis.soak();
        let findings = std::mem::take(&mut analysis.blame).findings(&plan.layout);
        let scope = format!(
            "{}, {} by {}",
            count(plan.layout.hosts.len(), "host"),
            count(analysis.links, "link"),
            plan.transport
        );
        let (outcome, verdict, headline) = if !findings.is_empty() {
            let parts = text::some_of(findings.iter().map(|finding| &finding.subject), 4);
            (
                Outcome::Regression,
                "fail",
                format!("FAIL: {} at fault: {parts} ({scope})", count(findings.len(), "part")),
            )
        } else if analysis.problems.is_empty() {
            (Outcome::Pass, "pass", format!("PASS: {scope}"))
        } else {
            (
                Outcome::Undecided,
                "incomplete",
                format!("INCOMPLETE: no fault is proven, but not all was tested ({scope})"),
            )
        };
        Self {
            ports: analysis.ports(&findings),
            figures: analysis.figures(),
            problems: std::mem::take(&mut analysis.problems),
            notes: std::mem::take(&mut analysis.notes),
            contention: std::mem::take(&mut analysis.contention),
            bisection_gbps: analysis.bisection_gbps,
            verdict,
            headline,
            findings,
            outcome,
            checks,
            soak,
            analysis,
        }
    }

    /// The report as one page, under a line that names the run.
    pub fn html(&self, subject: &str) -> io::Result<String> {
        let Analysis { plan, evidence, .. } = self.analysis;
        let mut document = self.document();
        let remarks = self.checks.iter().filter(|check| check.status != Status::Pass);
        document.sections.extend([
            Section::sheet("Criteria", self.analysis.criteria()),
            Section::sheet("Adapters", self.ports.clone()),
            Section::list("Contention", &self.contention),
            Section::sheet("Soak", self.soak.clone()),
            Section::list("Doctor's findings, and checks that it skipped", remarks),
        ]);
        let mut page = html::Page::new(subject, &document);
        let drawn =
            self.analysis.thresholds.iter().filter(|(_, thresholds)| match thresholds.metric {
                Metric::Latency => !plan.oversubscribed,
                metric => matches!(metric, Metric::OneWay | Metric::TwoWay),
            });
        let maps = drawn
            .map(|(rail, thresholds)| HeatMap { plan, evidence, rail: *rail, thresholds }.draw());
        let maps = maps.collect::<io::Result<Vec<_>>>()?;
        page.add("Host by host", maud::html! { (STYLE) @for map in maps { (map) } });
        Ok(page.finish())
    }
}

impl Findings for Verdict<'_> {
    const SUITE: &'static str = "accept";

    fn document(&self) -> Document {
        Document {
            outcome: self.outcome,
            headline: self.headline.clone(),
            problems: self.problems.clone(),
            notes: self.notes.clone(),
            sections: vec![
                Section::sheet("Figures", self.figures.clone()),
                Section::list("At fault", &self.findings),
            ],
        }
    }

    fn records(&self) -> Sheet {
        self.ports.clone()
    }

    /// A failed case for each finding, and a case for each port that none blames.
    fn cases(&self) -> Vec<Case> {
        let failed = self.findings.iter().map(|finding| Case {
            class: "at fault".to_owned(),
            name: finding.subject.clone(),
            status: junit::Status::Failed,
            message: finding.to_string(),
        });
        let others = self.ports.rows.iter().filter(|row| row[2] != "fail").map(|row| Case {
            class: "ports".to_owned(),
            name: text::join(&row[..2], " "),
            status: if row[2] == "pass" { junit::Status::Passed } else { junit::Status::Error },
            message: format!("{}: sends {} Gb/s, receives {} Gb/s", row[2], row[3], row[4]),
        });
        failed.chain(others).chain(Case::problems(&self.problems)).collect()
    }
}
