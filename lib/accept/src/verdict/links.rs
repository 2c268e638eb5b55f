//! What the measurements say: slow, broken, corrupt, contended and untested links.

use std::collections::BTreeSet;

use fabbench_results::text::{self, count};

use super::Analysis;
use super::findings::Subject;
use crate::causes::{Cause, LinkGraph};
use crate::evidence::{Incidents, State};
use crate::suspects::{Suspects, is_proven, judging_order, sample_links};
use crate::thresholds::{Thresholds, median};
use crate::{Link, Metric};

impl Analysis<'_> {
    pub(super) fn link_name(&self, link: Link, directed: bool) -> String {
        let (layout, word) = (&self.plan.layout, if directed { "to" } else { "and" });
        format!("{} {word} {}", layout.end(link.from, link.rail), layout.end(link.to, link.rail))
    }

    pub(super) fn judge_links(&mut self) {
        let mut suspects = Suspects::new(self.plan);
        for (rail, metric) in
            judging_order(self.plan).filter(|key| self.evidence.matrices.contains_key(key))
        {
            let thresholds = Thresholds::new(self.plan, self.evidence, rail, metric);
            let causes = suspects.causes(self.evidence, rail, &thresholds);
            let (proven, open): (Vec<_>, Vec<_>) =
                causes.into_iter().partition(|cause| is_proven(self.evidence, metric, cause));
            for cause in &proven {
                self.blame.add_cause(
                    cause,
                    metric.is_directed(),
                    self.describe(&thresholds, cause),
                );
            }
            if !open.is_empty() {
                let links = count(open.iter().map(|cause| cause.links.len()).sum(), "link");
                self.problems
                    .push(format!("{links} failed in {} but had no retest", metric.name()));
            }
            suspects.settle(&proven);
            self.thresholds.push((rail, thresholds));
        }
        self.note_recoveries(&suspects);
        self.blame_incidents(&self.evidence.corruptions, true, "corrupted data", |_| true);
        let is_unexplained = |link| self.evidence.is_alive(link) && !suspects.explains(link);
        self.blame_incidents(
            &self.evidence.flaps,
            false,
            "failures during the soak",
            is_unexplained,
        );
        self.judge_bisection(is_unexplained);
        self.find_untested();
    }

    fn describe(&self, thresholds: &Thresholds, cause: &Cause) -> String {
        let mut sample_links = sample_links(self.evidence, thresholds.metric, cause);
        let cell = |link| self.evidence.cell(thresholds.metric, link);
        sample_links.sort_by(|&one, &other| cell(one).best.total_cmp(&cell(other).best));
        let (link, links) =
            (sample_links[sample_links.len() / 2], count(cause.links.len(), "link"));
        if cell(link).state == State::Broken {
            let why =
                self.evidence.errors.get(&link.unordered()).map_or("", |error| &error.message);
            return format!("no data gets through on {links} ({why})");
        }
        let figure = cell(link).best.into();
        let missed = thresholds.missed(link, figure).join(", ");
        format!(
            "{} is {} even alone: {missed} ({links})",
            thresholds.metric.name(),
            thresholds.metric.show(figure)
        )
    }

    /// Links that failed under load and passed later. Those of a part at fault were only lucky.
    fn note_recoveries(&mut self, suspects: &Suspects) {
        let (mut contended, mut relaxed) = (Vec::new(), BTreeSet::new());
        for (rail, thresholds) in &self.thresholds {
            for (link, cell) in self.evidence.matrices[&(*rail, thresholds.metric)].measured() {
                let recovered = cell.first > 0.0
                    && !thresholds.passes(link, cell.first)
                    && !thresholds.fails(link, cell);
                if !recovered || suspects.explains(link) {
                    continue;
                } else if cell.relaxed {
                    relaxed.insert(link.unordered());
                } else {
                    let ratio = cell.first / cell.best;
                    contended.push((ratio.min(ratio.recip()), thresholds.metric, link, cell));
                }
            }
        }
        contended.sort_by(|one, other| one.0.total_cmp(&other.0));
        self.contended = contended.len();
        self.contention = Vec::from_iter(contended.iter().take(super::MOST_LISTED).map(
            |(_, metric, link, cell)| {
                let (link, [first, best]) = (
                    self.link_name(*link, metric.is_directed()),
                    [cell.first, cell.best].map(|figure| metric.show(figure.into())),
                );
                format!("{link}: {} {first} under load, {best} on a retest", metric.name())
            },
        ));
        if let Some(worst) = self.contention.first() {
            let figures = count(self.contended, "figure");
            self.notes.push(format!(
                "contention or noise: {figures} passed on a retest, after failing under load; the worst is {worst}"
            ));
        }
        if !relaxed.is_empty() {
            let pairs = count(relaxed.len(), "pair");
            self.notes.push(format!("{pairs} passed only on a retest with relaxed ordering, which jobs here may need too"));
        }
        let mut passing = self.evidence.errors.iter().filter(|&(&link, _)| {
            let worked = self.evidence.cell(Metric::OneWay, link).state == State::Measured;
            worked && self.evidence.is_alive(link) && !suspects.explains(link)
        });
        if let Some((&link, error)) = passing.next() {
            let (pairs, link) = (count(passing.count() + 1, "pair"), self.link_name(link, false));
            self.notes.push(format!(
                "{pairs} had an error that did not recur, such as {link}: {}",
                error.message
            ));
        }
    }

    /// These faults are rare even on a bad port, so links without one clear nobody.
    fn blame_incidents(
        &mut self,
        incidents: &Incidents,
        directed: bool,
        what: &str,
        counts: impl Fn(Link) -> bool,
    ) {
        let hosts = self.plan.layout.hosts.len();
        for rail in 0..=self.plan.layout.all_rails() {
            let was_tested = |link: Link| {
                incidents.contains_key(&link)
                    || self.evidence.cell(Metric::OneWay, link).state != State::Untested
            };
            let links = incidents.keys().copied().filter(|&link| link.rail == rail && counts(link));
            let scene = LinkGraph {
                rail,
                hosts,
                directed,
                enough: 2,
                was_tested: &was_tested,
                is_sound: &|_| false,
            };
            for cause in scene.reduce(links.collect()) {
                let times: u64 = cause.links.iter().map(|link| incidents[link].count).sum();
                let (times, links) =
                    (count(times as usize, "time"), count(cause.links.len(), "link"));
                let words =
                    format!("{what} {times} on {links} ({})", incidents[&cause.links[0]].message);
                self.blame.add_cause(&cause, directed, words);
            }
        }
    }

    /// A total that lacks a pair is only a lower bound, and cannot fail the fabric.
    fn judge_bisection(&mut self, is_unexplained: impl Fn(Link) -> bool) {
        let (all, pairs) = (self.plan.layout.all_rails(), self.plan.bisection());
        let mut figures = Vec::new();
        for &link in &pairs {
            let cell = self.evidence.cell(Metric::Bisection, link);
            match (cell.state, self.evidence.errors.get(&link)) {
                // Not `best`, which may be from before a resume, when fewer pairs were sending.
                (State::Measured, _) => figures.push(f64::from(cell.first)),
                (State::Broken, Some(error)) if is_unexplained(link) => {
                    self.problems.push(format!(
                        "{} broke off in the bisection ({}); run again",
                        self.link_name(link, false),
                        error.message
                    ))
                }
                _ => {}
            }
        }
        let is_whole = !figures.is_empty() && figures.len() == pairs.len();
        let total: f64 = figures.iter().sum();
        self.bisection_gbps = (!figures.is_empty()).then_some(total);
        if !figures.is_empty() {
            let (hosts, pair) = (2 * figures.len(), Metric::Bisection.show(median(figures)));
            let total = Metric::Bisection.show(total);
            self.notes.push(format!("bisection bandwidth is {total} with {hosts} hosts sending at once, {pair} for the median pair"));
        }
        match self.plan.spec.min_bisection_gbps.filter(|&least| total < least) {
            Some(least) if is_whole => {
                let [total, least] = [total, least].map(|gbps| Metric::Bisection.show(gbps));
                self.blame.add(
                    Subject::Fabric(all),
                    format!("bisection bandwidth is {total}, and the spec asks for {least}"),
                );
            }
            Some(_) => self
                .problems
                .push("the spec's bisection bandwidth was not measured with all hosts".to_owned()),
            None => {}
        }
    }

    fn find_untested(&mut self) {
        let mut untested = BTreeSet::new();
        for round in self.plan.rounds() {
            for (metric, links) in round.steps() {
                let lacking = links
                    .into_iter()
                    .filter(|&link| self.evidence.cell(metric, link).state == State::Untested);
                untested.extend(lacking.map(Link::unordered));
            }
            self.links +=
                round.links.iter().filter(|link| link.rail < self.plan.layout.all_rails()).count();
        }
        if !untested.is_empty() {
            let some =
                text::join(untested.iter().take(2).map(|&link| self.link_name(link, false)), "; ");
            let links = count(untested.len(), "link");
            self.problems.push(format!(
                "{links} not fully tested, such as {some}. --resume tests what is missing"
            ));
        }
        self.untested = untested;
        if self.evidence.soaked < self.plan.soak {
            let (done, asked) =
                (self.evidence.soaked.as_secs(), humantime::format_duration(self.plan.soak));
            self.problems.push(format!("the soak ended after {done}s of {asked}"));
        }
    }
}
