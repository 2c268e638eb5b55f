//! Which links are suspect, which of them must be retested, and when a cause is proven.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

use crate::causes::{Cause, LinkGraph, Location};
use crate::matrix::{Cell, State};
use crate::thresholds::{Thresholds, median};
use crate::topology::{Element, most_specific};
use crate::{Evidence, Link, Metric, Plan};

/// A link is slow only if it is so this many times alone.
pub(crate) const ATTEMPTS: u8 = 3;
/// A link that beats the failing ones by this factor is not just one of them with some luck.
const CLEAR_LEAD: f64 = 1.15;

/// Each rail's metrics, the most telling first. What one has explained, later ones leave aside.
pub(crate) fn judging_order(plan: &Plan) -> impl Iterator<Item = (usize, Metric)> + use<> {
    const METRICS: [Metric; 5] =
        [Metric::OneWay, Metric::TwoWay, Metric::Latency, Metric::Tail, Metric::Integrity];
    (0..=plan.layout.all_rails()).flat_map(|rail| METRICS.map(|metric| (rail, metric)))
}

/// The parts that have been blamed so far, in the [`judging_order`].
pub(crate) struct Suspects<'a> {
    plan: &'a Plan,
    rails: HashSet<usize>,
    /// By rail and host.
    ports: Vec<Vec<bool>>,
    pairs: HashSet<Link>,
    /// Cables and switches, by rail.
    elements: Vec<BTreeSet<Element>>,
}

impl<'a> Suspects<'a> {
    /// Starts with what was found by trying links again, which no matrix shows.
    pub fn new(plan: &'a Plan, evidence: &Evidence) -> Self {
        let rails = plan.layout.all_rails() + 1;
        let mut suspects = Self {
            plan,
            rails: HashSet::new(),
            ports: vec![vec![false; plan.layout.hosts.len()]; rails],
            pairs: HashSet::new(),
            elements: vec![BTreeSet::new(); rails],
        };
        evidence.failed_ports.keys().for_each(|&(host, rail)| suspects.add_port(host, rail));
        suspects
    }

    pub fn add_port(&mut self, host: usize, rail: usize) {
        self.ports[rail][host] = true;
        self.ports[self.plan.layout.all_rails()][host] = true;
    }

    pub fn add_pair(&mut self, link: Link) {
        let link = link.unordered();
        self.pairs.extend([link, Link { rail: self.plan.layout.all_rails(), ..link }]);
    }

    pub fn explains(&self, link: Link) -> bool {
        let ports = &self.ports[link.rail];
        ports[link.from]
            || ports[link.to]
            || self.rails.contains(&link.rail)
            || self.pairs.contains(&link.unordered())
            || self.crosses_blamed_element(link)
    }

    fn crosses_blamed_element(&self, link: Link) -> bool {
        let Some(wiring) = &self.plan.wiring else { return false };
        let is_all = link.rail == self.plan.layout.all_rails();
        let mut crosses = false;
        for rail in if is_all { 0..link.rail } else { link.rail..link.rail + 1 } {
            let blamed = &self.elements[rail];
            for link in [link, link.reversed()].into_iter().filter(|_| !blamed.is_empty()) {
                wiring.visit(Link { rail, ..link }, &mut |hop| crosses |= blamed.contains(&hop.0));
            }
        }
        crosses
    }

    pub fn causes(&self, evidence: &Evidence, thresholds: &Thresholds) -> Vec<Cause> {
        let (layout, rail) = (&self.plan.layout, thresholds.rail);
        let Some(matrix) = evidence.matrices.get(&(rail, thresholds.metric)) else {
            return Vec::new();
        };
        let counts = |link| evidence.is_alive(link) && !self.explains(link);
        let failing =
            matrix.tested().filter(|&(link, cell)| thresholds.fails(link, cell) && counts(link));
        let mut open = BTreeSet::from_iter(failing.map(|(link, _)| link));
        if open.is_empty() {
            return Vec::new();
        }
        let was_tested = |link| {
            matches!(matrix.get(link).state, State::Measured | State::Broken) && counts(link)
        };
        let is_sound = |link| thresholds.is_sound(link, matrix.get(link));
        let sound = || {
            let sound = matrix.measured().filter(|&(link, cell)| thresholds.is_sound(link, cell));
            sound.filter(|&(link, _)| counts(link))
        };
        let (hosts, directed) = (layout.hosts.len(), thresholds.metric.is_directed());
        let graph = LinkGraph {
            rail,
            hosts,
            directed,
            enough: 3,
            was_tested: &was_tested,
            is_sound: &is_sound,
        };

        let mut causes = graph.blame_degraded(&mut open, &self.degraded_ports(thresholds));
        // One link that is clearly good shows that not everything is bad.
        let share = |link, cell: Cell| thresholds.share_of_typical(link, cell.best.into());
        let slow = open.iter().map(|&link| (link, matrix.get(link)));
        let slow = slow
            .map(|(link, cell)| if cell.state == State::Broken { 0.0 } else { share(link, cell) });
        let good_from = median(slow) * CLEAR_LEAD;
        let is_broken = |link| matrix.get(link).state == State::Broken;
        if !sound().any(|(link, cell)| share(link, cell) > good_from) {
            causes.extend(graph.blame_everything(&mut open, is_broken));
        }
        if let Some(wiring) = self.plan.wiring.as_ref().filter(|_| rail != layout.all_rails()) {
            causes.extend(wiring.locate(
                &mut open,
                sound().map(|(link, _)| link),
                directed,
                is_broken,
            ));
        }
        causes.extend(graph.reduce(open));
        let has_good_path =
            |&link: &Link| evidence.bad_paths.contains_key(&(thresholds.metric, link));
        for cause in causes.iter_mut().filter(|cause| cause.links.iter().any(has_good_path)) {
            cause.location = Location::EqualPaths;
        }
        causes
    }

    /// The hosts whose ports trained down, unless all did.
    fn degraded_ports(&self, thresholds: &Thresholds) -> BTreeSet<usize> {
        let rail = self.plan.layout.rails.get(thresholds.rail);
        let Some(rail) = rail.filter(|_| !thresholds.metric.is_latency()) else {
            return BTreeSet::new();
        };
        let is_degraded =
            |&host: &usize| rail.ports[host].as_ref().is_some_and(|p| p.is_degraded());
        let all = rail.members().all(|host| is_degraded(&host));
        rail.members().filter(|host| !all && is_degraded(host)).collect()
    }

    pub fn settle(&mut self, causes: &[Cause]) {
        for cause in causes {
            let rail = cause.links[0].rail;
            match &cause.location {
                Location::Everywhere => self.rails.extend([rail, self.plan.layout.all_rails()]),
                &Location::Host(host, _) => self.add_port(host, rail),
                Location::Switches(hops) => self.elements[rail].extend(most_specific(hops)),
                Location::Pair | Location::Between(..) | Location::EqualPaths => {
                    cause.links.iter().for_each(|&link| self.add_pair(link));
                }
            }
        }
    }
}

/// Whether a failing link has had all its attempts. Each attempt on a dead one costs a time-out.
pub(crate) fn is_settled(cell: Cell) -> bool {
    cell.alone >= if cell.state == State::Broken { 1 } else { ATTEMPTS }
}

/// The few links that stand for a cause, so that one bad host does not cost a retest with each other.
pub(crate) fn sample_links(evidence: &Evidence, metric: Metric, cause: &Cause) -> Vec<Link> {
    let count = if matches!(
        cause.location,
        Location::Host(..) | Location::Switches(_) | Location::EqualPaths
    ) {
        3
    } else {
        8
    };
    let mut links = Vec::from_iter(cause.links.iter().copied().enumerate());
    // Reversed bits spread the choice evenly.
    links.sort_by_cached_key(|&(index, link)| {
        (Reverse(evidence.cell(metric, link).alone), index.reverse_bits())
    });
    links.into_iter().take(count).map(|(_, link)| link).collect()
}

/// A test after a repair may discard a sample link of another cause, and cannot replace it.
pub(crate) fn is_proven(evidence: &Evidence, metric: Metric, cause: &Cause) -> bool {
    let samples = sample_links(evidence, metric, cause).into_iter();
    let (settled, rest): (Vec<_>, Vec<_>) =
        samples.partition(|&link| is_settled(evidence.cell(metric, link)));
    !settled.is_empty() && rest.iter().all(|&link| !evidence.can_measure(link))
}
