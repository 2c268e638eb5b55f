//! What an acceptance run measures, and in which rounds.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use fabbench_doctor::Check;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Batch, Layout, Link, Metric, Spec, Wiring};

/// The most hosts in one run. Evidence and time grow with the square.
pub const MOST_HOSTS: usize = 2048;

const QUICK_ROUNDS: usize = 4;
/// Enough partners to tell a host from a pair.
const ALL_RAILS_ROUNDS: usize = 3;
/// A guess at what connecting and calibrating add to each measurement.
const OVERHEAD: Duration = Duration::from_millis(50);
/// Linux adds a flow label up to this to 49152, which gives the UDP source port.
const MAX_FLOW_LABEL: u64 = 0x3fff;
const LONGEST_SOAK_INTERVAL: Duration = Duration::from_secs(10);

/// Everything that is settled before the first measurement.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// The hosts and their ports.
    pub layout: Layout,
    /// What was ordered.
    pub spec: Spec,
    /// The transport's name.
    pub transport: String,
    /// The options that change what is measured, by name.
    pub options: BTreeMap<String, String>,
    /// Whether each host meets only a few partners.
    pub quick: bool,
    /// The time of one bandwidth measurement.
    pub duration: Duration,
    /// How long to keep the load on afterwards.
    pub soak: Duration,
    /// Whether ranks outnumber some machine's cores, so that latency means nothing.
    pub oversubscribed: bool,
    /// Whether a retest can turn PCIe relaxed ordering off.
    pub try_strict_ordering: bool,
    /// Whether the transport has RDMA writes on several queue pairs.
    pub try_writes: bool,
    /// Whether the transport takes flow labels.
    pub try_flow_labels: bool,
    /// Hosts that were tested again after a repair, each with its partners in that test.
    pub retested: BTreeMap<usize, BTreeSet<usize>>,
    /// In such a test, the pairs of the bisection before it.
    pub earlier_bisection: Vec<Link>,
    /// The hosts that this command does not start, since an earlier run tested them.
    #[serde(skip)]
    pub absent: BTreeSet<usize>,
    /// The hosts whose earlier figures this command discards.
    #[serde(skip)]
    pub renewed: BTreeSet<usize>,
    /// Doctor's checks of the hosts that this command starts.
    #[serde(skip)]
    pub checks: Vec<Check>,
    /// The switches and cables, if they are known.
    #[serde(skip)]
    pub wiring: Option<Wiring>,
}

/// Pairs that share no port, and are measured at once.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    pub links: Vec<Link>,
    /// Each metric, and whether it runs from the pairs' second hosts.
    pub metrics: &'static [(Metric, bool)],
}

const EVERY_METRIC: &[(Metric, bool)] = &[
    (Metric::Latency, false),
    (Metric::OneWay, false),
    (Metric::OneWay, true),
    (Metric::TwoWay, false),
    (Metric::Integrity, false),
];

impl Round {
    pub fn steps(&self) -> impl Iterator<Item = (Metric, Vec<Link>)> {
        self.metrics.iter().map(|&(metric, back)| {
            let turned = |&link: &Link| if back { link.reversed() } else { link };
            (metric, self.links.iter().map(turned).collect())
        })
    }
}

impl Plan {
    /// The terms of the spec for a rail.
    pub(crate) fn terms(&self, rail: usize) -> &Spec {
        self.spec.terms(self.layout.rails.get(rail).and_then(|rail| rail.class))
    }

    /// The flow label of a measurement on RoCE. Each link, direction and metric has another, so that
    /// the run covers all equal paths. A retest has the same, so that it takes the same path.
    pub fn flow_label(&self, batch: Batch, link: Link) -> Option<u32> {
        let takes_one = |host| self.layout.port(host, link.rail).is_some_and(|p| p.has_flow_labels);
        let applies = self.try_flow_labels && takes_one(link.from) && takes_one(link.to);
        let metric = if batch.metric.is_latency() { Metric::Latency } else { batch.metric };
        let (Link { from, to, .. }, mut hasher) = (link.for_metric(metric), DefaultHasher::new());
        (from, to, metric, batch.path.filter(|_| applies)?).hash(&mut hasher);
        Some((hasher.finish() % MAX_FLOW_LABEL) as u32 + 1)
    }

    /// The first pass: the rails, then all rails at once, then the bisection.
    ///
    /// Rails take turns, so that they do not disturb each other. A quick run with known routes
    /// avoids shared cables instead, and tests rails at the same time.
    pub(crate) fn rounds(&self) -> Vec<Round> {
        let together = self.quick_routes().is_some();
        let group = |&rail: &usize| if together { self.layout.rails[rail].group } else { rail };
        let groups = (0..self.layout.rails.len()).sorted_by_key(group).chunk_by(group);
        let pairings =
            groups.into_iter().flat_map(|(_, rails)| self.pairings(&rails.collect_vec()));
        let mut rounds = pairings.map(|links| Round { links, metrics: EVERY_METRIC }).collect_vec();

        let all = self.layout.all_rails();
        if self.layout.main_rails().len() > 1 {
            let metrics = &[(Metric::OneWay, false), (Metric::OneWay, true)];
            let pairings = self.rounds_of(all, ALL_RAILS_ROUNDS);
            rounds.extend(pairings.into_iter().map(|links| Round { links, metrics }));
        }
        if self.retested.is_empty() {
            rounds.push(Round { links: self.bisection(), metrics: &[(Metric::Bisection, false)] });
        }
        rounds
    }

    /// The links that a soak must load: those of the first pass, with all rails at once.
    pub(crate) fn soak_rounds(&self) -> Vec<Vec<Link>> {
        if self.soak.is_zero() {
            return Vec::new();
        }
        let mut by_rail = vec![Vec::new(); self.layout.rails.len()];
        for round in self.rounds().into_iter().filter(|round| round.metrics == EVERY_METRIC) {
            for (rail, links) in round.links.into_iter().into_group_map_by(|link| link.rail) {
                by_rail[rail].push(links);
            }
        }
        side_by_side(by_rail)
    }

    pub(crate) fn soak_interval(&self) -> Duration {
        let hosts = (self.layout.hosts.len() - self.absent.len()).max(1);
        (self.soak / (2 * hosts as u32)).min(LONGEST_SOAK_INTERVAL).max(self.duration)
    }

    /// One half of the hosts with the other, on all rails. Hosts of one switch stay in one half.
    pub(crate) fn bisection(&self) -> Vec<Link> {
        if !self.retested.is_empty() {
            return self.earlier_bisection.clone();
        }
        let rail = self.layout.all_rails();
        let mut members = self.layout.members(rail);
        if let Some((wiring, &rail)) = self.wiring.as_ref().zip(self.layout.main_rails().first()) {
            members.sort_by_cached_key(|&host| wiring.position(host, rail));
        }
        let (near, far) = members.split_at(members.len().div_ceil(2));
        near.iter().zip(far).map(|(&from, &to)| Link { rail, from, to }.unordered()).collect()
    }

    fn pairings(&self, rails: &[usize]) -> Vec<Vec<Link>> {
        let most = if self.quick { QUICK_ROUNDS } else { usize::MAX };
        let rounds = side_by_side(rails.iter().map(|&rail| self.rounds_of(rail, most)).collect());
        match self.quick_routes() {
            Some(wiring) if self.retested.is_empty() => wiring.quick_rounds(rails, rounds.concat()),
            _ => rounds,
        }
    }

    fn quick_routes(&self) -> Option<&Wiring> {
        self.wiring.as_ref().filter(|wiring| self.quick && wiring.has_routes())
    }

    /// Up to `most` rounds of a rail's tournament, evenly spread over it. After a repair, the
    /// rounds of the repaired hosts with their partners.
    fn rounds_of(&self, rail: usize, most: usize) -> Vec<Vec<Link>> {
        let members = self.layout.members(rail);
        if self.retested.is_empty() {
            let all = tournament_rounds(members.len());
            let count = all.min(most);
            return (0..count)
                .map(|round| tournament(rail, &members, round * all / count))
                .collect();
        }
        let links = self.retested.iter().flat_map(|(&from, partners)| {
            partners.iter().map(move |&to| Link { rail, from, to }.unordered())
        });
        let exists = |link: &Link| members.contains(&link.from) && members.contains(&link.to);
        pack(links.filter(exists).unique().collect(), usize::MAX)
    }

    /// How long one measurement lasts.
    pub(crate) fn time_of(&self, metric: Metric) -> Duration {
        match metric {
            Metric::OneWay | Metric::TwoWay => self.duration,
            Metric::Bisection => self.duration * 4,
            Metric::Latency | Metric::Tail if self.oversubscribed => self.duration / 20,
            Metric::Latency | Metric::Tail | Metric::Integrity => self.duration / 4,
        }
    }

    pub(crate) fn time_of_round(&self, round: &Round) -> Duration {
        round.metrics.iter().map(|&(metric, _)| with_overhead(self.time_of(metric))).sum()
    }

    /// The rounds of the first pass, and about how long the run takes if nothing needs a retest.
    pub fn estimate(&self) -> (usize, Duration) {
        let is_due = |links: &[Link]| {
            links.iter().any(|link| !self.absent.iter().any(|&host| link.touches(host)))
        };
        let rounds = self.rounds().into_iter().filter(|round| is_due(&round.links)).collect_vec();
        let first_pass: Duration = rounds.iter().map(|round| self.time_of_round(round)).sum();
        let interval =
            with_overhead(self.soak_interval()) + with_overhead(self.soak_interval() / 4);
        let intervals = self.soak_rounds().iter().filter(|links| is_due(links)).count();
        (rounds.len(), first_pass + self.soak.max(interval * intervals as u32))
    }
}

fn with_overhead(time: Duration) -> Duration {
    time.mul_f64(1.3) + OVERHEAD
}

/// Joins the first rounds of several rails into one, then the second rounds, and so on.
fn side_by_side(rails: Vec<Vec<Vec<Link>>>) -> Vec<Vec<Link>> {
    let mut joined = vec![Vec::new(); rails.iter().map(Vec::len).max().unwrap_or(0)];
    for rounds in rails {
        joined.iter_mut().zip(rounds).for_each(|(all, links)| all.extend(links));
    }
    joined
}

/// The rounds in which every host meets every other. Of an odd number, one rests in each round.
pub fn tournament_rounds(hosts: usize) -> usize {
    if hosts < 2 { 0 } else { hosts.next_multiple_of(2) - 1 }
}

/// One round of the circle method: seats whose numbers add up to the round's meet, and the one
/// that would meet itself meets the last host.
pub fn tournament_pairs(hosts: usize, round: usize) -> impl Iterator<Item = (usize, usize)> {
    let seats = tournament_rounds(hosts);
    (0..seats).filter_map(move |seat| {
        let opposite = (round % seats + seats - seat) % seats;
        let partner = if opposite == seat { seats } else { opposite };
        (seat < partner && partner < hosts).then_some((seat, partner))
    })
}

pub(crate) fn tournament(rail: usize, members: &[usize], round: usize) -> Vec<Link> {
    let link = |(from, to): (usize, usize)| Link { rail, from: members[from], to: members[to] };
    tournament_pairs(members.len(), round).map(link).collect()
}

/// Deals links into batches of up to `width` that share no host.
pub(crate) fn pack(mut links: Vec<Link>, width: usize) -> Vec<Vec<Link>> {
    // Links that span the same distance seldom share a host, so few batches are open at a time.
    links.sort_by_key(|link| (link.to.wrapping_sub(link.from), link.from));
    let (mut full, mut open) = (Vec::new(), Vec::<(BTreeSet<usize>, Vec<Link>)>::new());
    for link in links {
        let free = open
            .iter()
            .position(|(busy, _)| !busy.contains(&link.from) && !busy.contains(&link.to));
        let index = free.unwrap_or(open.len());
        open.resize_with(open.len().max(index + 1), Default::default);
        open[index].0.extend([link.from, link.to]);
        open[index].1.push(link);
        if open[index].1.len() >= width {
            full.push(open.swap_remove(index).1);
        }
    }
    full.extend(open.into_iter().map(|(_, links)| links));
    full
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn every_pair_meets_once_and_no_host_twice_in_a_round() {
        for hosts in 0..40usize {
            let (members, mut met) = (Vec::from_iter(0..hosts), HashSet::new());
            assert!(tournament_rounds(hosts) <= hosts);
            for round in 0..tournament_rounds(hosts) {
                let mut busy = HashSet::new();
                for link in tournament(0, &members, round) {
                    assert!(busy.insert(link.from) && busy.insert(link.to));
                    assert!(link.from < link.to && met.insert(link));
                }
            }
            assert_eq!(met.len(), hosts * hosts.saturating_sub(1) / 2);
        }
    }
}
