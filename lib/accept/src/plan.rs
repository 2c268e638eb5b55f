//! What an acceptance run measures, and in which rounds.

use std::time::Duration;

use crate::{Layout, Link, Metric, Spec};

/// The most hosts in one run. Evidence and time grow with the square.
pub const MOST_HOSTS: usize = 2048;

const QUICK_ROUNDS: usize = 4;
/// Enough partners to tell a host from a pair.
const ALL_RAILS_ROUNDS: usize = 3;
/// A guess at what connecting and probing add to each measurement.
const OVERHEAD: Duration = Duration::from_millis(50);

/// Everything that is settled before the first measurement.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The hosts and their ports.
    pub layout: Layout,
    /// What was ordered.
    pub spec: Spec,
    /// The transport's name.
    pub transport: String,
    /// Whether each host meets only a few partners.
    pub quick: bool,
    /// The time of one bandwidth measurement.
    pub duration: Duration,
    /// How long to keep the load on afterwards.
    pub soak: Duration,
    /// Whether ranks outnumber some machine's cores, so that latency means nothing.
    pub oversubscribed: bool,
    /// Whether a retest can turn relaxed ordering on.
    pub try_relaxed_ordering: bool,
}

/// Disjoint pairs that are measured at once.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    pub links: Vec<Link>,
    /// Each test, and whether it runs from the pairs' second hosts.
    pub tests: &'static [(Metric, bool)],
}

const EVERY_TEST: &[(Metric, bool)] = &[
    (Metric::Latency, false),
    (Metric::OneWay, false),
    (Metric::OneWay, true),
    (Metric::TwoWay, false),
    (Metric::Integrity, false),
];

impl Round {
    pub fn steps(&self) -> impl Iterator<Item = (Metric, Vec<Link>)> {
        self.tests.iter().map(|&(metric, back)| {
            (
                metric,
                self.links.iter().map(|&link| if back { link.reversed() } else { link }).collect(),
            )
        })
    }
}

impl Plan {
    /// The first pass: rail by rail, then all rails at once, then the bisection.
    pub(crate) fn rounds(&self) -> Vec<Round> {
        let mut rounds = Vec::new();
        for rail in 0..self.layout.rails.len() {
            let most = if self.quick { QUICK_ROUNDS } else { usize::MAX };
            rounds
                .extend(self.pairings(rail, most).map(|links| Round { links, tests: EVERY_TEST }));
        }
        let all = self.layout.all_rails();
        if self.layout.main_rails().len() > 1 {
            let tests = &[(Metric::OneWay, false), (Metric::OneWay, true)];
            rounds.extend(self.pairings(all, ALL_RAILS_ROUNDS).map(|links| Round { links, tests }));
        }
        rounds.push(Round { links: self.bisection(), tests: &[(Metric::Bisection, false)] });
        rounds
    }

    /// The first half of the host list with the second, on all rails.
    pub(crate) fn bisection(&self) -> Vec<Link> {
        let rail = self.layout.all_rails();
        let members = self.layout.members(rail);
        let (near, far) = members.split_at(members.len().div_ceil(2));
        near.iter().zip(far).map(|(&from, &to)| Link { rail, from, to }).collect()
    }

    /// Up to `most` rounds of a rail's tournament, evenly spread over it.
    fn pairings(&self, rail: usize, most: usize) -> impl Iterator<Item = Vec<Link>> {
        let members = self.layout.members(rail);
        let all = tournament_rounds(members.len());
        let count = all.min(most);
        (0..count).map(move |round| tournament(rail, &members, round * all / count))
    }

    /// How long one measurement of a test lasts.
    pub(crate) fn time_of(&self, metric: Metric) -> Duration {
        match metric {
            Metric::OneWay | Metric::TwoWay => self.duration,
            Metric::Bisection => self.duration * 4,
            Metric::Latency | Metric::Tail if self.oversubscribed => self.duration / 20,
            Metric::Latency | Metric::Tail | Metric::Integrity => self.duration / 4,
        }
    }

    /// The rounds of the first pass, and about how long the run takes if nothing needs a retest.
    pub fn estimate(&self) -> (usize, Duration) {
        let rounds = self.rounds();
        let tests = rounds.iter().flat_map(|round| round.tests);
        let time: Duration =
            tests.map(|&(metric, _)| self.time_of(metric).mul_f64(1.3) + OVERHEAD).sum();
        (rounds.len(), time + self.soak)
    }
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
