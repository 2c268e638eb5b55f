//! From evidence to a verdict, for the terminal, a CI server and the vendor.

mod all_reduce;
mod counters;
mod findings;
mod gpus;
mod links;
mod one_host;
mod page;
mod ports;
mod rails;
mod soak;
mod switches;
mod tables;

use std::collections::BTreeSet;

use fabbench_doctor::Status;
use fabbench_report::junit::{self, Case};
use fabbench_report::{Document, Findings, Section, Sheet};
use fabbench_results::compare::Outcome;
use fabbench_results::text::{self, count};
use serde::Serialize;

use self::findings::{Blame, Subject};
pub use self::findings::{Finding, Part};
use crate::suspects::Suspects;
use crate::thresholds::Thresholds;
use crate::{Evidence, Link, Plan};

/// The most links in a list. The journal has them all.
const MOST_LISTED: usize = 100_000;

/// What the command knows that bears on the verdict, besides the plan and the evidence.
#[derive(Clone, Debug, Default)]
pub struct Remarks {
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
    ports: Sheet,
    #[serde(skip)]
    figures: Sheet,
    #[serde(serialize_with = "rows")]
    soak: Sheet,
    #[serde(serialize_with = "rows")]
    bad_intervals: Sheet,
    #[serde(skip)]
    cables: Sheet,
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

/// The state from which a verdict is made.
struct Analysis<'a> {
    plan: &'a Plan,
    evidence: &'a Evidence,
    thresholds: Vec<Thresholds<'a>>,
    suspects: Suspects<'a>,
    blame: Blame,
    /// The links of each fault that is no single host's.
    shared_faults: Vec<Vec<Link>>,
    problems: Vec<String>,
    notes: Vec<String>,
    contention: Vec<String>,
    bisection_gbps: Option<f64>,
    /// How many were planned.
    links: usize,
    untested: BTreeSet<Link>,
}

impl Analysis<'_> {
    /// Says which of the usual judgements were not made.
    fn state_limits(&mut self) {
        let Plan { layout, .. } = self.plan;
        let unrated = (0..layout.rails.len()).filter(|&rail| layout.expected_gbps(rail).is_none());
        let unrated = Vec::from_iter(unrated);
        if !unrated.is_empty() {
            let names = text::join(unrated.iter().map(|&rail| layout.rail_name(rail)), ", ");
            let subject = text::join(["no line rate is known", &names], " for ");
            let terms = || unrated.iter().map(|&rail| self.plan.terms(rail));
            self.notes.push(match terms().all(|terms| terms.min_bandwidth_gbps.is_some()) {
                true => format!("{subject}, so the spec gave the only fixed limit for bandwidth"),
                false if layout.hosts.len() == 1 => format!("{subject}, so bandwidth was not judged"),
                false => format!("{subject}, so links were only compared with each other: a uniformly slow fabric would pass"),
            });
            if terms().any(|terms| terms.min_percent_of_expected > Some(0.0)) {
                self.problems.push(format!(
                    "{subject}, so the spec's min_percent_of_expected cannot be judged; use min_bandwidth_gbps"
                ));
            }
        }
        let mut warnings = self.evidence.checks.iter().filter(|check| check.status == Status::Warn);
        if let Some(first) = warnings.next() {
            let warnings = count(warnings.count() + 1, "warning");
            self.notes.push(format!("doctor has {warnings}, such as {first}"));
        }
        match layout.hosts.len() {
            1 if layout.rails.is_empty() => {
                self.problems.push("the host has no port to test".into())
            }
            1 => {}
            _ => self.state_limits_between_hosts(),
        }
    }

    fn state_limits_between_hosts(&mut self) {
        let Plan { layout, spec, retested, .. } = self.plan;
        if self.plan.oversubscribed {
            self.notes
                .push("ranks outnumber a machine's cores, so only bandwidth was judged".into());
            let mut terms = spec.class.iter().chain([spec]);
            if terms.any(|terms| terms.max_median_us.or(terms.max_p99_us).is_some()) {
                self.problems.push(
                    "the spec's latencies cannot be judged without a core for each rank".into(),
                );
            }
        }
        if layout.hosts.len() == 2 {
            self.notes.push("with two hosts, a bad host cannot be told from a bad pair".into());
        }
        if self.plan.quick && !self.plan.wiring.as_ref().is_some_and(|wiring| wiring.has_routes()) {
            self.notes.push(
                "--quick tests a few partners of each host: it finds bad hosts, but few bad pairs"
                    .into(),
            );
        }
        if self.links == 0 {
            self.problems.push("no two hosts have ports to test between".into());
        }
        let names = |hosts: &mut dyn Iterator<Item = &usize>| {
            text::some_of(hosts.map(|&h| &layout.hosts[h]), 4)
        };
        if let (false, [first, .., last]) = (retested.is_empty(), &self.evidence.starts[..]) {
            self.notes.push(format!(
                "{} had a retest with a few partners, last at {last}; the other hosts' figures are from the run of {first}",
                names(&mut retested.keys()),
            ));
        }
    }

    /// A repair of a host's partners discards its figures too, and may leave it with none.
    fn find_ports_without_figures(&mut self, ports: &Sheet) {
        let untested = ports.rows.iter().filter(|row| row[2] == "untested");
        let untested = text::some_of(untested.map(|row| text::join(&row[..2], " ")), 4);
        if !untested.is_empty() && self.problems.is_empty() {
            self.problems
                .push(format!("there are no figures for {untested}; --resume measures them"));
        }
    }
}

impl<'a> Verdict<'a> {
    /// Judges a run, finished or not. What was not tested never passes.
    pub fn new(
        plan: &'a Plan,
        evidence: &'a Evidence,
        Remarks { notes, problems }: Remarks,
    ) -> Self {
        let mut analysis = Analysis {
            plan,
            evidence,
            thresholds: Vec::new(),
            suspects: Suspects::new(plan, evidence),
            blame: Blame::default(),
            shared_faults: Vec::new(),
            problems,
            notes,
            contention: Vec::new(),
            bisection_gbps: None,
            links: 0,
            untested: BTreeSet::new(),
        };
        let hosts = &plan.layout.hosts;
        if hosts.len() == 1 {
            analysis.judge_one_host();
        } else {
            analysis.judge_links();
        }
        analysis.judge_hosts();
        analysis.judge_gpus();
        analysis.judge_all_reduce();
        let corrupted = evidence.corruptions.keys().copied().collect();
        analysis.blame_incidents(&evidence.corruptions, corrupted, true, "it corrupted data");
        analysis.judge_soak();
        analysis.state_limits();
        let (findings, ports) = (analysis.blame.findings(plan), analysis.ports());
        analysis.find_ports_without_figures(&ports);
        if !findings.is_empty() && evidence.starts.len() > 1 {
            analysis
                .notes
                .push("any fault of an earlier run is kept; after a repair, use --retest".into());
        }

        let tested = match &hosts[..] {
            [host] => format!("{host}, {}", count(plan.layout.rails.len(), "port")),
            _ => format!("{}, {}", count(hosts.len(), "host"), count(analysis.links, "link")),
        };
        let scope = format!("{tested} by {}", plan.transport);
        let (outcome, verdict, headline) = if !findings.is_empty() {
            let (number, parts) =
                (count(findings.len(), "part"), findings.iter().map(|f| &f.subject));
            let parts = text::some_of(parts, 4);
            (Outcome::Regression, "fail", format!("FAIL: {number} at fault: {parts} ({scope})"))
        } else if analysis.problems.is_empty() {
            (Outcome::Pass, "pass", format!("PASS: {scope}"))
        } else {
            let headline =
                format!("INCOMPLETE: no fault is proven, but not all was tested ({scope})");
            (Outcome::Undecided, "incomplete", headline)
        };
        Self {
            cables: analysis.cables(),
            figures: analysis.figures(),
            soak: analysis.soak_links(),
            bad_intervals: analysis.bad_intervals(),
            problems: std::mem::take(&mut analysis.problems),
            notes: std::mem::take(&mut analysis.notes),
            contention: std::mem::take(&mut analysis.contention),
            bisection_gbps: analysis.bisection_gbps,
            verdict,
            headline,
            findings,
            outcome,
            ports,
            analysis,
        }
    }

    /// Whether all that was planned was tested, apart from the links of lost hosts and of these.
    pub(crate) fn is_finished_except(&self, hosts: &BTreeSet<usize>) -> bool {
        self.analysis.untested.iter().all(|&link| {
            !self.analysis.evidence.is_alive(link) || hosts.iter().any(|&host| link.touches(host))
        })
    }

    pub(crate) fn blames_host(&self, host: usize) -> bool {
        self.analysis.blame.subjects().any(|subject| {
            matches!(*subject, Subject::Host(blamed) | Subject::Port(blamed, _) | Subject::Gpu(blamed, _) if blamed == host)
        })
    }

    /// For each fault on a route of this host, the hosts at the other end.
    pub(crate) fn shared_faults(&self, host: usize) -> impl Iterator<Item = BTreeSet<usize>> {
        let others = move |links: &Vec<Link>| {
            let own = links.iter().filter(|link| link.touches(host));
            BTreeSet::from_iter(own.map(|link| link.from + link.to - host))
        };
        self.analysis.shared_faults.iter().map(others).filter(|others| !others.is_empty())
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
