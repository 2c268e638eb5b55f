//! Messages between ranks, which agents carry without the launcher's help where they can.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::MAX_RANKS;

/// A message from another rank. Those from one rank arrive in the order of sending.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mail {
    /// The rank that sent it.
    pub from: usize,
    /// A number that the sender chose, such as that of its current test.
    pub tag: u64,
    /// What it says.
    pub text: String,
}

/// A message and the ranks that have yet to get it.
pub type Addressed = (RankList, Mail);

/// Mail from one agent to another. An agent is known by the lowest of its ranks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Packet {
    pub from: usize,
    pub to: usize,
    /// Counts from 1 for each pair of agents, so that a packet sent on two paths is used once.
    pub number: u64,
    /// A frame for each [`Addressed`] message.
    pub frames: ByteBuf,
}

/// Mail for these ranks goes to this agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MailRoute {
    pub agent: usize,
    /// Where the agent listens. Without an address, the launcher forwards the mail.
    pub address: Option<SocketAddr>,
    pub ranks: RankList,
}

/// Ranks in any order, stored as (first, step, count). A block or cyclic placement takes one entry.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankList(Vec<(usize, usize, usize)>);

impl RankList {
    pub fn below(size: usize) -> Self {
        Self(vec![(0, 1, size)])
    }

    pub fn push(&mut self, rank: usize) {
        match self.0.last_mut() {
            Some((first, step, count @ 1)) if rank > *first => (*step, *count) = (rank - *first, 2),
            Some((first, step, count)) if rank == first.wrapping_add(step.wrapping_mul(*count)) => {
                *count += 1;
            }
            _ => self.0.push((rank, 0, 1)),
        }
    }

    /// The ranks, without any that no job can have.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(first, step, count)| {
            let ranks = std::iter::successors(Some(first), move |rank| rank.checked_add(step));
            ranks.take(count.min(MAX_RANKS)).take_while(|&rank| rank < MAX_RANKS)
        })
    }
}

impl FromIterator<usize> for RankList {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut list = Self::default();
        ranks.into_iter().for_each(|rank| list.push(rank));
        list
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn regular_placements_take_one_entry() {
        assert_eq!(RankList::from_iter(64..128).0, [(64, 1, 64)]);
        assert_eq!(RankList::from_iter((7..MAX_RANKS).step_by(1024)).0, [(7, 1024, 64)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_list_keeps_order_and_repeats(ranks in vec(0..6usize, 0..40)) {
            let list = RankList::from_iter(ranks.iter().copied());
            prop_assert_eq!(Vec::from_iter(list.iter()), ranks);
        }
    }
}
