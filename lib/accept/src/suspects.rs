//! Which links are suspect, which of them must be retested, and when a cause is proven.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::causes::{Cause, LinkGraph, Location};
use crate::evidence::{Cell, State};
use crate::thresholds::Thresholds;
use crate::{Evidence, Link, Metric, Plan};

/// A link is slow only if it is so this many times alone.
pub(crate) const ATTEMPTS: u8 = 3;

/// Each rail's tests, the most telling first. What one has explained, later ones leave aside.
pub(crate) fn judging_order(plan: &Plan) -> impl Iterator<Item = (usize, Metric)> + use<> {
    const TESTS: [Metric; 5] =
        [Metric::OneWay, Metric::TwoWay, Metric::Latency, Metric::Tail, Metric::Integrity];
    (0..=plan.layout.all_rails()).flat_map(|rail| TESTS.map(|metric| (rail, metric)))
}

/// Goes through the [`judging_order`], and remembers what has been blamed.
pub(crate) struct Suspects {
    hosts: usize,
    all_rails: usize,
    rails: HashSet<usize>,
    /// By rail and host.
    ports: Vec<Vec<bool>>,
    pairs: HashSet<Link>,
}

impl Suspects {
    pub fn new(plan: &Plan) -> Self {
        let (hosts, all_rails) = (plan.layout.hosts.len(), plan.layout.all_rails());
        let ports = vec![vec![false; hosts]; all_rails + 1];
        Self { hosts, all_rails, rails: HashSet::new(), ports, pairs: HashSet::new() }
    }

    pub fn explains(&self, link: Link) -> bool {
        let ports = &self.ports[link.rail];
        ports[link.from]
            || ports[link.to]
            || self.rails.contains(&link.rail)
            || self.pairs.contains(&link.unordered())
    }

    pub fn causes(&self, evidence: &Evidence, rail: usize, thresholds: &Thresholds) -> Vec<Cause> {
        let Some(matrix) = evidence.matrices.get(&(rail, thresholds.metric)) else {
            return Vec::new();
        };
        let counts = |link| evidence.is_alive(link) && !self.explains(link);
        let was_tested = |link| {
            matches!(matrix.get(link).state, State::Measured | State::Broken) && counts(link)
        };
        let is_sound = |link| thresholds.is_sound(link, matrix.get(link));
        let failing =
            matrix.tested().filter(|&(link, cell)| thresholds.fails(link, cell) && counts(link));
        let (hosts, directed) = (self.hosts, thresholds.metric.is_directed());
        LinkGraph { rail, hosts, directed, enough: 3, was_tested: &was_tested, is_sound: &is_sound }
            .reduce(failing.map(|(link, _)| link).collect())
    }

    pub fn settle(&mut self, causes: &[Cause]) {
        for cause in causes {
            for rail in [cause.links[0].rail, self.all_rails] {
                match cause.location {
                    Location::Everywhere => self.rails.extend([rail]),
                    Location::Host(host, _) => self.ports[rail][host] = true,
                    _ => self
                        .pairs
                        .extend(cause.links.iter().map(|&link| Link { rail, ..link.unordered() })),
                }
            }
        }
    }
}

/// Whether a failing link has had all its chances. Each try of a dead one costs a time-out.
pub(crate) fn is_settled(cell: Cell) -> bool {
    cell.alone >= if cell.state == State::Broken { 1 } else { ATTEMPTS }
}

/// The few links that stand for a cause, so that one bad host does not cost a retest with each other.
pub(crate) fn sample_links(evidence: &Evidence, metric: Metric, cause: &Cause) -> Vec<Link> {
    let count = if matches!(cause.location, Location::Host(..)) { 3 } else { 8 };
    let mut links = Vec::from_iter(cause.links.iter().copied().enumerate());
    // Reversed bits spread the choice evenly.
    links.sort_by_cached_key(|&(index, link)| {
        (Reverse(evidence.cell(metric, link).alone), index.reverse_bits())
    });
    links.into_iter().take(count).map(|(_, link)| link).collect()
}

pub(crate) fn is_proven(evidence: &Evidence, metric: Metric, cause: &Cause) -> bool {
    sample_links(evidence, metric, cause)
        .into_iter()
        .all(|link| is_settled(evidence.cell(metric, link)))
}
