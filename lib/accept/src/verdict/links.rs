//! What the measurements say: slow, broken, corrupt, contended and untested links.

use std::collections::BTreeSet;

use fabbench_results::text::{self, count};

use super::Judge;
use super::blame::Subject;
use crate::bar::{Bar, median};
use crate::causes::{Cause, Scene};
use crate::evidence::{State, Troubles};
use crate::inquiry::{Inquiry, agenda, is_proven, witnesses};
use crate::{Link, Test};

impl Judge<'_> {
    pub(super) fn link_name(&self, link: Link, directed: bool) -> String {
        let (layout, word) = (&self.plan.layout, if directed { "to" } else { "and" });
        format!("{} {word} {}", layout.end(link.from, link.rail), layout.end(link.to, link.rail))
    }

    pub(super) fn judge_links(&mut self) {
        let mut inquiry = Inquiry::new(self.plan);
        for (rail, test) in agenda(self.plan).filter(|key| self.evidence.grids.contains_key(key)) {
            let bar = Bar::new(self.plan, self.evidence, rail, test);
            let causes = inquiry.causes(self.evidence, rail, &bar);
            let (proven, open): (Vec<_>, Vec<_>) =
                causes.into_iter().partition(|cause| is_proven(self.evidence, test, cause));
            for cause in &proven {
                self.blame.add_cause(cause, test.is_directed(), self.charge(&bar, cause));
            }
            if !open.is_empty() {
                let links = count(open.iter().map(|cause| cause.links.len()).sum(), "link");
                self.problems.push(format!("{links} failed in {} but had no retest", test.name()));
            }
            inquiry.settle(&proven);
            self.bars.push((rail, bar));
        }
        self.note_recoveries(&inquiry);
        self.blame_troubles(&self.evidence.corruptions, true, "corrupted data", |_| true);
        let is_news = |link| self.evidence.is_alive(link) && !inquiry.explains(link);
        self.blame_troubles(&self.evidence.flaps, false, "failures during the soak", is_news);
        self.judge_bisection(is_news);
        self.find_untested();
    }

    fn charge(&self, bar: &Bar, cause: &Cause) -> String {
        let mut witnesses = witnesses(self.evidence, bar.test, cause);
        let cell = |link| self.evidence.cell(bar.test, link);
        witnesses.sort_by(|&one, &other| cell(one).best.total_cmp(&cell(other).best));
        let (link, links) = (witnesses[witnesses.len() / 2], count(cause.links.len(), "link"));
        if cell(link).state == State::Broken {
            let why =
                self.evidence.errors.get(&link.unordered()).map_or("", |error| &error.message);
            return format!("no data gets through on {links} ({why})");
        }
        let figure = cell(link).best.into();
        let missed = bar.missed(link, figure).join(", ");
        format!("{} is {} even alone: {missed} ({links})", bar.test.name(), bar.test.show(figure))
    }

    /// Links that failed in company and passed later. Those of a part at fault were only lucky.
    fn note_recoveries(&mut self, inquiry: &Inquiry) {
        let (mut contended, mut relaxed) = (Vec::new(), BTreeSet::new());
        for (rail, bar) in &self.bars {
            for (link, cell) in self.evidence.grids[&(*rail, bar.test)].measured() {
                let recovered =
                    cell.first > 0.0 && !bar.passes(link, cell.first) && !bar.fails(link, cell);
                if !recovered || inquiry.explains(link) {
                    continue;
                } else if cell.relaxed {
                    relaxed.insert(link.unordered());
                } else {
                    let ratio = cell.first / cell.best;
                    contended.push((ratio.min(ratio.recip()), bar.test, link, cell));
                }
            }
        }
        contended.sort_by(|one, other| one.0.total_cmp(&other.0));
        self.contended = contended.len();
        self.contention = Vec::from_iter(contended.iter().take(super::MOST_LISTED).map(
            |(_, test, link, cell)| {
                let (link, [first, best]) = (
                    self.link_name(*link, test.is_directed()),
                    [cell.first, cell.best].map(|figure| test.show(figure.into())),
                );
                format!("{link}: {} {first} in company, {best} on a retest", test.name())
            },
        ));
        if let Some(worst) = self.contention.first() {
            let figures = count(self.contended, "figure");
            self.notes.push(format!(
                "contention or noise: {figures} failed only in company; the worst is {worst}"
            ));
        }
        if !relaxed.is_empty() {
            let pairs = count(relaxed.len(), "pair");
            self.notes.push(format!("{pairs} passed only on a retest with relaxed ordering, which jobs here may need too"));
        }
        let mut passing = self.evidence.errors.iter().filter(|&(&link, _)| {
            let worked = self.evidence.cell(Test::OneWay, link).state == State::Measured;
            worked && self.evidence.is_alive(link) && !inquiry.explains(link)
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
    fn blame_troubles(
        &mut self,
        troubles: &Troubles,
        directed: bool,
        what: &str,
        counts: impl Fn(Link) -> bool,
    ) {
        let hosts = self.plan.layout.hosts.len();
        for rail in 0..=self.plan.layout.all_rails() {
            let was_tested = |link: Link| {
                troubles.contains_key(&link)
                    || self.evidence.cell(Test::OneWay, link).state != State::Untested
            };
            let links = troubles.keys().copied().filter(|&link| link.rail == rail && counts(link));
            let scene = Scene {
                rail,
                hosts,
                directed,
                enough: 2,
                was_tested: &was_tested,
                is_sound: &|_| false,
            };
            for cause in scene.reduce(links.collect()) {
                let times: u64 = cause.links.iter().map(|link| troubles[link].count).sum();
                let (times, links) =
                    (count(times as usize, "time"), count(cause.links.len(), "link"));
                let words =
                    format!("{what} {times} on {links} ({})", troubles[&cause.links[0]].message);
                self.blame.add_cause(&cause, directed, words);
            }
        }
    }

    /// A total that lacks a pair is only a lower bound, and cannot fail the fabric.
    fn judge_bisection(&mut self, is_news: impl Fn(Link) -> bool) {
        let (all, pairs) = (self.plan.layout.all_rails(), self.plan.bisection());
        let mut figures = Vec::new();
        for &link in &pairs {
            let cell = self.evidence.cell(Test::Bisection, link);
            match (cell.state, self.evidence.errors.get(&link)) {
                // Not `best`, which may be from the lesser company before a resumption.
                (State::Measured, _) => figures.push(f64::from(cell.first)),
                (State::Broken, Some(error)) if is_news(link) => self.problems.push(format!(
                    "{} broke off in the bisection ({}); run again",
                    self.link_name(link, false),
                    error.message
                )),
                _ => {}
            }
        }
        let is_whole = !figures.is_empty() && figures.len() == pairs.len();
        let total: f64 = figures.iter().sum();
        self.bisection_gbps = (!figures.is_empty()).then_some(total);
        if !figures.is_empty() {
            let (hosts, pair) = (2 * figures.len(), Test::Bisection.show(median(figures)));
            let total = Test::Bisection.show(total);
            self.notes.push(format!("bisection bandwidth is {total} with {hosts} hosts sending at once, {pair} for the median pair"));
        }
        match self.plan.spec.min_bisection_gbps.filter(|&least| total < least) {
            Some(least) if is_whole => {
                let [total, least] = [total, least].map(|gbps| Test::Bisection.show(gbps));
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
            for (test, links) in round.steps() {
                let lacking = links
                    .into_iter()
                    .filter(|&link| self.evidence.cell(test, link).state == State::Untested);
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
