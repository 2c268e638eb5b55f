//! What the measurements say: slow, broken, corrupt, contended and untested links.

use std::collections::{BTreeMap, BTreeSet};

use fabbench_results::text::{self, count};

use super::findings::Subject;
use super::{Analysis, MOST_LISTED};
use crate::causes::{Cause, LinkGraph, Location};
use crate::evidence::{FailedPort, Incident, Incidents, Time};
use crate::matrix::State;
use crate::suspects::{is_proven, is_settled, judging_order, sample_links};
use crate::thresholds::{Thresholds, median};
use crate::{Link, Metric, Reading, Tuning};

/// RoCE v2's source port for the flow label 0.
const FIRST_UDP_PORT: u32 = 0xc000;

impl Analysis<'_> {
    pub(super) fn link_name(&self, link: Link, directed: bool) -> String {
        let (layout, word) = (&self.plan.layout, if directed { "to" } else { "and" });
        format!("{} {word} {}", layout.end(link.from, link.rail), layout.end(link.to, link.rail))
    }

    /// The time of some evidence. It says so if this command did not measure it.
    pub(super) fn when(&self, time: Time) -> String {
        match self.evidence.starts.last() {
            Some(&start) if time < start => format!("at {time}, in an earlier run"),
            _ => format!("at {time}"),
        }
    }

    pub(super) fn is_unexplained(&self, link: Link) -> bool {
        self.evidence.is_alive(link) && !self.suspects.explains(link)
    }

    pub(super) fn judge_links(&mut self) {
        let (plan, evidence) = (self.plan, self.evidence);
        for (rail, metric) in judging_order(plan).filter(|key| evidence.matrices.contains_key(key))
        {
            let thresholds = Thresholds::new(plan, evidence, rail, metric);
            let causes = self.suspects.causes(evidence, &thresholds);
            let (proven, open): (Vec<_>, Vec<_>) =
                causes.into_iter().partition(|cause| is_proven(evidence, metric, cause));
            let (paths, parts): (Vec<_>, Vec<_>) =
                proven.iter().partition(|cause| cause.location == Location::EqualPaths);
            let links = Vec::from_iter(paths.iter().flat_map(|cause| cause.links.iter().copied()));
            let paths =
                (!links.is_empty()).then_some(Cause { location: Location::EqualPaths, links });
            for cause in parts.into_iter().chain(&paths) {
                self.add_cause(cause, metric.is_directed(), self.describe(&thresholds, cause));
            }
            if !open.is_empty() {
                let (links, metric) =
                    (open.iter().map(|cause| cause.links.len()).sum(), metric.name());
                let links = count(links, "link");
                self.problems.push(format!("{links} failed in {metric} but had no retest"));
            }
            self.suspects.settle(&proven);
            self.thresholds.push(thresholds);
        }
        for (&(host, rail), failed) in &evidence.failed_ports {
            self.blame.add(Subject::Port(host, rail), self.describe_failed_port(failed));
        }
        self.note_recoveries();
        self.note_passing_errors();
        self.judge_bisection();
        self.find_untested();
    }

    fn add_cause(&mut self, cause: &Cause, directed: bool, words: String) {
        if !matches!(cause.location, Location::Host(..) | Location::Everywhere) {
            self.shared_faults.push(cause.links.clone());
        }
        self.blame.add_cause(cause, directed, words);
    }

    fn describe(&self, thresholds: &Thresholds, cause: &Cause) -> String {
        let metric = thresholds.metric;
        let cell = |link| self.evidence.cell(metric, link);
        let mut samples = sample_links(self.evidence, metric, cause);
        samples.retain(|&link| is_settled(cell(link)));
        samples.sort_by(|&one, &other| cell(one).best.total_cmp(&cell(other).best));
        let labels = |&link: &Link| Some((link, self.evidence.bad_paths.get(&(metric, link))?));
        let bad_path = cause.links.iter().find_map(labels);
        let link = bad_path.map_or_else(|| samples[samples.len() / 2], |(link, _)| link);
        let links = count(cause.links.len(), "link");
        let (name, when) = (self.link_name(link, metric.is_directed()), self.when(cell(link).time));
        let such_as = if cause.links.len() > 1 { format!("{links}, such as {name}") } else { name };
        let words = match self.evidence.errors.get(&link.unordered()) {
            Some(error) if cell(link).state == State::Broken => {
                format!("no data got through ({such_as}, {when}): {}", error.message)
            }
            _ => format!("{} ({such_as}, {when})", slow(thresholds, link, cell(link).best.into())),
        };
        match bad_path {
            Some((_, (bad, good))) => {
                let port = FIRST_UDP_PORT + bad;
                format!(
                    "with flow label {bad} (UDP source port {port}), {words}; that link passed with {good}"
                )
            }
            None if cause.location == Location::Everywhere => {
                words + ". No link passed, so good hosts cannot be told from bad ones"
            }
            _ => words,
        }
    }

    fn describe_failed_port(
        &self,
        FailedPort { link, metric, reading, time }: &FailedPort,
    ) -> String {
        let thresholds = Thresholds::new(self.plan, self.evidence, link.rail, *metric);
        let what = match reading {
            Reading::Broken(why) => format!("no data got through: {why}"),
            _ => slow(&thresholds, *link, reading.figure(*metric).unwrap_or_default()),
        };
        format!(
            "it failed during the run, with every partner that was tried {}; {what}",
            self.when(*time)
        )
    }

    /// Links that failed under load and passed later. Those of a part at fault were only lucky.
    fn note_recoveries(&mut self) {
        let (mut contended, mut tuned) = (Vec::new(), BTreeMap::<&str, BTreeSet<Link>>::new());
        for thresholds in &self.thresholds {
            for (link, cell) in
                self.evidence.matrices[&(thresholds.rail, thresholds.metric)].measured()
            {
                let recovered = cell.first > 0.0
                    && !thresholds.passes(link, cell.first)
                    && !thresholds.fails(link, cell);
                if !recovered || self.suspects.explains(link) {
                    continue;
                } else if [Tuning::Default, self.evidence.tuning].contains(&cell.tuning) {
                    let ratio = cell.first / cell.best;
                    contended.push((ratio.min(ratio.recip()), thresholds.metric, link, cell));
                } else {
                    tuned.entry(cell.tuning.name()).or_default().insert(link.unordered());
                }
            }
        }
        contended.sort_by(|one, other| one.0.total_cmp(&other.0));
        let listed = contended.iter().take(MOST_LISTED).map(|(_, metric, link, cell)| {
            let link = self.link_name(*link, metric.is_directed());
            let [first, best] = [cell.first, cell.best].map(|figure| metric.show(figure.into()));
            format!("{link}: {} {first} under load, {best} on a retest", metric.name())
        });
        self.contention = listed.collect();
        if let Some(worst) = self.contention.first() {
            let figures = count(contended.len(), "figure");
            self.notes.push(format!(
                "contention or noise: {figures} passed on a retest, after failing under load; the worst is {worst}"
            ));
        }
        for (tuning, pairs) in tuned {
            let pairs = count(pairs.len(), "pair");
            self.notes
                .push(format!("{pairs} passed only with {tuning}, which jobs here may need too"));
        }
        if self.evidence.tuning != Tuning::Default {
            let tuning = self.evidence.tuning.name();
            self.notes.push(format!(
                "sends did not fill a link, so bandwidth was measured with {tuning}"
            ));
        }
    }

    fn note_passing_errors(&mut self) {
        let mut passing = self.evidence.errors.iter().filter(|&(&link, _)| {
            self.evidence.cell(Metric::OneWay, link).state == State::Measured
                && self.is_unexplained(link)
        });
        if let Some((&link, error)) = passing.next() {
            let (pairs, link) = (count(passing.count() + 1, "pair"), self.link_name(link, false));
            let (when, message) = (self.when(error.time), &error.message);
            self.notes.push(format!(
                "{pairs} had an error that did not recur, such as {link} {when}: {message}"
            ));
        }
    }

    /// These faults are rare even on a bad port, so links without one clear nobody. One link alone
    /// does not show which end is at fault, unless something else has.
    pub(super) fn blame_incidents(
        &mut self,
        incidents: &Incidents,
        links: Vec<Link>,
        directed: bool,
        what: &str,
    ) {
        let (hosts, evidence) = (self.plan.layout.hosts.len(), self.evidence);
        for rail in 0..=self.plan.layout.all_rails() {
            let was_tested = |link: Link| {
                incidents.contains_key(&link)
                    || evidence.cell(Metric::OneWay, link).state != State::Untested
            };
            let graph = LinkGraph {
                rail,
                hosts,
                directed,
                enough: 2,
                was_tested: &was_tested,
                is_sound: &|_| false,
            };
            let mut open = links.iter().copied().filter(|link| link.rail == rail).collect();
            let everywhere = graph.blame_everything(&mut open, |_| false);
            for cause in everywhere.into_iter().chain(graph.reduce(open)) {
                let times: u64 = cause.links.iter().map(|link| incidents[link].count).sum();
                let times = count(times as usize, "time");
                let first = cause.links.iter().min_by_key(|link| incidents[link].time);
                let link = first.copied().unwrap_or(cause.links[0]);
                let Incident { message, time, .. } = &incidents[&link];
                let words = format!(
                    "{what} {times} on {}, first on {} {}: {message}",
                    count(cause.links.len(), "link"),
                    self.link_name(link, directed),
                    self.when(*time),
                );
                if cause.location != Location::Pair {
                    self.add_cause(&cause, directed, words);
                } else if let Some(port) = [link.from, link.to]
                    .into_iter()
                    .find_map(|end| self.blame.subject_of_port(end, rail))
                {
                    self.blame.add(port, words);
                } else {
                    self.shared_faults.push(vec![link]);
                    self.blame.add(Subject::Link(link.unordered()), words);
                }
            }
        }
    }

    /// A total that lacks a pair is only a lower bound, and cannot fail the fabric.
    fn judge_bisection(&mut self) {
        let (all, pairs) = (self.plan.layout.all_rails(), self.plan.bisection());
        let (mut figures, mut time) = (Vec::new(), Time::default());
        for &link in &pairs {
            let cell = self.evidence.cell(Metric::Bisection, link);
            time = time.max(cell.time);
            match (cell.state, self.evidence.errors.get(&link)) {
                // Not `best`, which may be from before a resume, when fewer pairs were sending.
                (State::Measured, _) => figures.push(f64::from(cell.first)),
                (State::Broken, Some(error)) if self.is_unexplained(link) => {
                    self.problems.push(format!(
                        "{} failed during the bisection ({}); run again",
                        self.link_name(link, false),
                        error.message
                    ))
                }
                _ => {}
            }
        }
        let is_whole = !figures.is_empty() && figures.len() == pairs.len();
        let total: f64 = figures.iter().sum();
        let measured = format!(
            "bisection bandwidth was {} {}",
            Metric::Bisection.show(total),
            self.when(time)
        );
        self.bisection_gbps = (!figures.is_empty()).then_some(total);
        if !figures.is_empty() {
            let (hosts, pair) = (2 * figures.len(), Metric::Bisection.show(median(figures)));
            self.notes.push(format!(
                "{measured}, summed over {hosts} hosts, and {pair} for the median pair"
            ));
        }
        let least = self.plan.spec.min_bisection_gbps.filter(|_| self.plan.layout.hosts.len() > 1);
        match least.filter(|&least| total < least).map(|least| Metric::Bisection.show(least)) {
            Some(least) if is_whole => {
                self.blame.add(Subject::Fabric(all), format!("{measured}, and the spec asks for {least}"));
            }
            Some(_) => self.problems.push(
                "the spec's bisection bandwidth was not measured with all hosts; --resume measures it".into(),
            ),
            None => {}
        }
    }

    fn find_untested(&mut self) {
        for round in self.plan.rounds() {
            for (metric, links) in round.steps() {
                let is_untested =
                    |&link: &Link| self.evidence.cell(metric, link).state == State::Untested;
                self.untested.extend(links.into_iter().filter(is_untested).map(Link::unordered));
            }
            self.links +=
                round.links.iter().filter(|link| link.rail < self.plan.layout.all_rails()).count();
        }
        if !self.plan.retested.is_empty() {
            let rails = 0..self.plan.layout.rails.len();
            let matrices =
                rails.filter_map(|rail| self.evidence.matrices.get(&(rail, Metric::TwoWay)));
            self.links = matrices.map(|matrix| matrix.tested().count()).sum();
        }
        // A link of all rails at once is made of links that may be in the list already.
        let on_rails = |&link: &Link| {
            self.plan
                .layout
                .real_rails(link.rail)
                .into_iter()
                .map(move |rail| Link { rail, ..link })
        };
        let untested = BTreeSet::from_iter(self.untested.iter().flat_map(on_rails));
        if !untested.is_empty() {
            let some = untested.iter().take(2).map(|&link| self.link_name(link, false));
            let (links, some) = (count(untested.len(), "link"), text::join(some, "; "));
            self.problems.push(format!(
                "{links} not fully tested, such as {some}. --resume tests what is missing"
            ));
        }
    }
}

pub(super) fn slow(thresholds: &Thresholds, link: Link, figure: f64) -> String {
    let (metric, missed) = (thresholds.metric, thresholds.missed(link, figure).join(", "));
    format!("{} was {} on an idle fabric, which is {missed}", metric.name(), metric.show(figure))
}
