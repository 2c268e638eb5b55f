//! Which hosts are measured with which, and in which order: `--pairs`.

use fabbench_accept::{tournament_pairs, tournament_rounds};
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pairing {
    /// From the first host to each other host, one at a time
    #[default]
    First,
    /// Each host with the next in the list, in both directions
    Ring,
    /// Each host with every other, in both directions
    All,
}

/// Pairs of (source, target) that share no host, and so are measured at the same time.
type Batch = Vec<(usize, usize)>;

impl Pairing {
    pub fn is_first(&self) -> bool {
        *self == Self::First
    }

    /// The batches for `hosts`, each given as one of its ranks, or `None` if it is lost. A test
    /// that is `symmetric` has no direction.
    pub fn batches(self, hosts: &[Option<usize>], symmetric: bool) -> Vec<Batch> {
        let living = Vec::from_iter(hosts.iter().flatten().copied());
        // A lost host keeps its place, so that the other pairs are the same as on other nights.
        let of_living = |places: Batch| {
            Vec::from_iter(places.into_iter().filter_map(|(from, to)| hosts[from].zip(hosts[to])))
        };
        let count = hosts.len();
        let mut batches: Vec<Batch> = match self {
            Self::First => return living.iter().skip(1).map(|&to| vec![(living[0], to)]).collect(),
            Self::Ring => ring(count).map(of_living).into(),
            Self::All => (0..tournament_rounds(count))
                .map(|round| of_living(tournament_pairs(count, round).collect()))
                .collect(),
        };
        // In a ring, a host between two lost ones has no partner yet.
        for (place, &host) in living.iter().enumerate().filter(|_| self == Self::Ring) {
            let is_paired = batches.iter().flatten().any(|&(from, to)| host == from || host == to);
            if !is_paired && living.len() > 1 {
                batches.push(vec![(host, living[(place + 1) % living.len()])]);
            }
        }
        batches.retain(|batch| !batch.is_empty());
        let with_reverse = |batch: Batch| {
            let reverse =
                (!symmetric).then(|| batch.iter().map(|&(from, to)| (to, from)).collect());
            [Some(batch), reverse]
        };
        batches.into_iter().flat_map(with_reverse).flatten().collect()
    }
}

/// The link that closes a ring of an odd number of hosts needs a batch of its own.
fn ring(hosts: usize) -> [Batch; 3] {
    let mut batches = [0, 1, hosts].map(|first| {
        Vec::from_iter((first..hosts.saturating_sub(1)).step_by(2).map(|from| (from, from + 1)))
    });
    if hosts > 2 {
        batches[1 + hosts % 2].push((hosts - 1, 0));
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    /// All pairs, after checking that none comes twice and that no batch has a host twice.
    fn pairs(
        pairing: Pairing,
        hosts: &[Option<usize>],
        symmetric: bool,
    ) -> BTreeSet<(usize, usize)> {
        let mut all = BTreeSet::new();
        for batch in pairing.batches(hosts, symmetric) {
            let mut busy = BTreeSet::new();
            for (from, to) in batch {
                assert!(busy.insert(from) && busy.insert(to) && all.insert((from, to)));
            }
        }
        all
    }

    #[test]
    fn each_pair_is_measured_once_in_each_direction_in_few_batches() {
        for count in 2..12 {
            let hosts = Vec::from_iter((0..count).map(Some));
            let neighbours = (0..count).flat_map(|i| [(i, (i + 1) % count), ((i + 1) % count, i)]);
            assert_eq!(pairs(Pairing::Ring, &hosts, false), neighbours.collect());
            assert_eq!(pairs(Pairing::All, &hosts, false).len(), count * (count - 1));
            assert_eq!(pairs(Pairing::All, &hosts, true).len(), count * (count - 1) / 2);
            assert!(Pairing::Ring.batches(&hosts, false).len() <= 6);
            assert!(Pairing::All.batches(&hosts, false).len() <= 2 * count);
        }
    }

    #[test]
    fn every_host_that_is_left_is_measured() {
        let hosts = [None, Some(1), None, Some(3), Some(4)];
        assert_eq!(pairs(Pairing::First, &hosts, false), [(1, 3), (1, 4)].into());
        assert_eq!(pairs(Pairing::Ring, &hosts, true), [(1, 3), (3, 4)].into());
        assert_eq!(pairs(Pairing::All, &hosts, true), [(1, 3), (1, 4), (3, 4)].into());
        assert!(pairs(Pairing::Ring, &[None, Some(0)], false).is_empty());
    }
}
