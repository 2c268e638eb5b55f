//! Retests of the links that failed, until each fault is proven and located, or has gone.

use std::collections::BTreeSet;

use super::{Backend, Runner, tuned};
use crate::causes::{Cause, Location};
use crate::matrix::State;
use crate::plan::pack;
use crate::suspects::{ATTEMPTS, is_proven, is_settled, judging_order, sample_links};
use crate::thresholds::Thresholds;
use crate::{Batch, Entry, Link, Metric, Reading, Stage, Tuning};

const REFERENCE_LINKS: usize = 3;
/// Each pass uses up an attempt of some link, so this many are never needed.
const MOST_PASSES: u8 = 64;

impl<B: Backend> Runner<'_, B> {
    pub(super) fn retest(&mut self) -> Result<(), B::Error> {
        for (rail, metric) in judging_order(self.plan) {
            if metric == Metric::OneWay {
                self.measure_references(rail)?;
            }
            self.retest_metric(&Thresholds::new(self.plan, self.evidence, rail, metric))?;
        }
        for link in self.plan.bisection() {
            let broke = self.evidence.cell(Metric::Bisection, link).state == State::Broken;
            if broke && !self.suspects.explains(link) {
                self.find_failed_ports(Metric::OneWay, link)?;
            }
        }
        Ok(())
    }

    fn retest_metric(&mut self, thresholds: &Thresholds) -> Result<(), B::Error> {
        let (metric, mut rechecked) = (thresholds.metric, BTreeSet::new());
        let mut tried_other_paths = BTreeSet::new();
        for pass in 0..MOST_PASSES {
            let (proven, mut open): (Vec<_>, Vec<_>) = (self.suspects)
                .causes(self.evidence, thresholds)
                .into_iter()
                .partition(|cause| is_proven(self.evidence, metric, cause));
            open.retain(|cause| cause.links.iter().any(|&link| self.evidence.can_measure(link)));
            if !open.is_empty() {
                self.retest_causes(thresholds, &open, pass >= ATTEMPTS)?;
                continue;
            }
            let mut changed = false;
            for cause in proven.iter().filter(|cause| tried_other_paths.insert(cause.links[0])) {
                changed |= self.try_other_paths(thresholds, cause)?;
            }
            if changed || self.narrow_down(thresholds, &proven)? {
                continue;
            }
            for cause in &proven {
                let link = cause.links[0];
                if self.may_be_a_failed_port(cause)
                    && !self.suspects.explains(link)
                    && rechecked.insert(link.unordered())
                {
                    changed |= self.find_failed_ports(metric, link)?;
                }
            }
            if !changed {
                self.suspects.settle(&proven);
                break;
            }
        }
        Ok(())
    }

    /// Where the load slows nearly every link, only a link measured alone shows the healthy rate.
    fn measure_references(&mut self, rail: usize) -> Result<(), B::Error> {
        let Some(matrix) = self.evidence.matrices.get(&(rail, Metric::OneWay)) else {
            return Ok(());
        };
        let has_them = self.evidence.references.iter().any(|(link, _)| link.rail == rail);
        let mut links =
            Vec::from_iter(matrix.measured().filter(|(link, _)| self.evidence.can_measure(*link)));
        if has_them || self.plan.layout.members(rail).len() < 4 || links.len() <= REFERENCE_LINKS {
            return Ok(());
        }
        links.select_nth_unstable_by(REFERENCE_LINKS, |a, b| b.1.first.total_cmp(&a.1.first));
        let batch = self.batch(Metric::OneWay, Stage::Reference);
        let best = &links[..REFERENCE_LINKS];
        best.iter().try_for_each(|(link, _)| self.measure(batch, vec![*link]).map(drop))
    }

    /// The way to send in a link's attempt of this number, from zero.
    pub(super) fn attempt(&self, metric: Metric, stage: Stage, number: u8) -> Batch {
        let tuning = match ATTEMPTS.saturating_sub(number) {
            2 if self.plan.try_strict_ordering => Tuning::StrictOrdering,
            1 if self.plan.try_writes => Tuning::Writes,
            _ => self.retest_tuning,
        };
        tuned(self.batch(metric, stage), tuning)
    }

    /// Retests each cause's sample links or, once those have failed to prove it, all of its links.
    fn retest_causes(
        &mut self,
        thresholds: &Thresholds,
        causes: &[Cause],
        thorough: bool,
    ) -> Result<(), B::Error> {
        let (metric, width) = (thresholds.metric, self.plan.layout.hosts.len() / 8);
        let chosen = causes.iter().flat_map(|cause| {
            if thorough { cause.links.clone() } else { sample_links(self.evidence, metric, cause) }
        });
        let cell = |link| self.evidence.cell(metric, link);
        let (fresh, rest): (Vec<_>, Vec<_>) = chosen
            .filter(|&link| !is_settled(cell(link)))
            .partition(|&link| thorough && width > 1 && cell(link).retests == 0);
        let groups = pack(fresh, width).into_iter().map(|links| (Stage::GroupRetest, links));
        let alone = rest.into_iter().map(|link| (Stage::Retest, vec![link]));
        let batches = Vec::from_iter(groups.chain(alone));
        let total = batches.len() as u64;
        for (done, (stage, links)) in batches.into_iter().enumerate() {
            self.backend.progress(&format!("retests of {}", metric.name()), done as u64, total);
            let link = links[0];
            self.measure(
                self.attempt(metric, stage, self.evidence.cell(metric, link).alone),
                links,
            )?;
            let cell = self.evidence.cell(metric, link);
            if cell.tuning != Tuning::Default && !thresholds.fails(link, cell) {
                self.retest_tuning = cell.tuning;
            }
        }
        Ok(())
    }

    /// Measures further links that tell suspect cables apart. Returns whether there were any.
    fn narrow_down(&mut self, thresholds: &Thresholds, causes: &[Cause]) -> Result<bool, B::Error> {
        let (metric, Some(wiring)) = (thresholds.metric, &self.plan.wiring) else {
            return Ok(false);
        };
        let is_new = |link| self.is_missing(metric, link) && !self.suspects.explains(link);
        let links = wiring.deciding_links(causes, metric.is_directed(), &is_new);
        for (done, &link) in links.iter().enumerate() {
            self.backend.progress("tests of suspect cables", done as u64, links.len() as u64);
            self.measure(self.attempt(metric, Stage::Retest, 0), vec![link])?;
        }
        Ok(!links.is_empty())
    }

    /// A port that fails late in the run has few failing links, so it looks like a bad route. In
    /// the rounds on all rails, it looks like a bad host.
    fn may_be_a_failed_port(&self, cause: &Cause) -> bool {
        match cause.location {
            Location::Pair | Location::Between(..) => true,
            Location::Host(..) => cause.links[0].rail == self.plan.layout.all_rails(),
            Location::Everywhere | Location::Switches(_) | Location::EqualPaths => false,
        }
    }

    /// Measures a link alone, with all its attempts. Returns the last reading if none passes.
    pub(super) fn recheck(
        &mut self,
        thresholds: &Thresholds,
        link: Link,
    ) -> Result<Option<Reading>, B::Error> {
        let mut failure = None;
        for number in 0..ATTEMPTS {
            let batch = self.attempt(thresholds.metric, Stage::Recheck, number);
            let reading = self.measure(batch, vec![link])?.pop().map(|(_, end)| end.reading);
            failure = reading.filter(|reading| !thresholds.accepts(link, reading));
            if failure.as_ref().is_none_or(|reading| reading.figure(batch.metric).is_none()) {
                break;
            }
        }
        Ok(failure)
    }

    /// Tries both ends of a failing link with other partners, and records each that now fails with
    /// all of them. Returns whether it found one.
    pub(super) fn find_failed_ports(
        &mut self,
        metric: Metric,
        link: Link,
    ) -> Result<bool, B::Error> {
        let before = self.evidence.failed_ports.len();
        for rail in self.plan.layout.real_rails(link.rail) {
            let thresholds = Thresholds::new(self.plan, self.evidence, rail, metric);
            let link = Link { rail, ..link };
            for host in [link.from, link.to] {
                if let Some((failing, reading)) = self.fails_with_others(&thresholds, link, host)? {
                    self.record(vec![Entry::PortFailed(host, failing, metric, reading)])?;
                    self.suspects.add_port(host, rail);
                }
            }
        }
        Ok(self.evidence.failed_ports.len() > before)
    }

    fn fails_with_others(
        &mut self,
        thresholds: &Thresholds,
        link: Link,
        host: usize,
    ) -> Result<Option<(Link, Reading)>, B::Error> {
        let metric = thresholds.metric;
        let replace = |old: usize, new: usize| {
            let [from, to] = [link.from, link.to].map(|end| if end == old { new } else { end });
            Link { from, to, ..link }.for_metric(metric)
        };
        let other = link.from + link.to - host;
        let mut partners = self.plan.layout.members(link.rail);
        partners.retain(|&partner| {
            let new = replace(other, partner);
            !link.touches(partner)
                && self.evidence.can_measure(new)
                && !self.suspects.explains(new)
                && !thresholds.fails(new, self.evidence.cell(metric, new))
        });
        // The neighbours in the host list probably share its switch, and the farthest does not.
        partners.sort_by_key(|&partner| partner.abs_diff(host));
        if partners.len() > 3 {
            partners.drain(2..partners.len() - 1);
        }
        let mut failure = None;
        for &partner in &partners {
            let new = replace(other, partner);
            let Some(reading) = self.recheck(thresholds, new)? else { return Ok(None) };
            failure = Some((new, reading));
        }
        // The failures count only if one of those partners works with some other host.
        let Some(&partner) = partners.first() else { return Ok(None) };
        for from in partners[1..].iter().copied().chain([other]) {
            let control = Link { from, to: partner, ..link }.for_metric(metric);
            if self.evidence.can_measure(control) && self.recheck(thresholds, control)?.is_none() {
                return Ok(failure);
            }
        }
        Ok(None)
    }
}
