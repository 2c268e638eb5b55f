//! Who talks to whom in the patterns that IMB runs on all ranks.

use fabbench_fabric::ExchangeCalls;
use serde::{Deserialize, Serialize};

/// The most messages that a rank sends at once.
pub const MOST_AT_ONCE: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExchangePattern {
    /// To the next rank in a ring.
    Sendrecv,
    /// The same, with what arrives taking the place of what is sent.
    Replace,
    /// To both neighbours in a ring.
    Exchange,
    /// To all neighbours in a grid that wraps around.
    Stencil2d,
    Stencil3d,
    /// One way between random pairs, as many in an iteration as there are ranks.
    Unirandom,
    /// The same, both ways.
    Birandom,
    /// To the next rank in a ring that is shuffled for each iteration.
    Corandom,
}

impl ExchangePattern {
    /// The messages that a rank sends in an iteration, on average.
    pub fn messages(self) -> usize {
        match self {
            Self::Sendrecv | Self::Replace | Self::Unirandom | Self::Corandom => 1,
            Self::Exchange | Self::Birandom => 2,
            Self::Stencil2d => 4,
            Self::Stencil3d => 6,
        }
    }

    /// The messages that a rank sends at once.
    pub fn at_once(self) -> usize {
        if self == Self::Birandom { 1 } else { self.messages() }
    }

    /// Whether it comes from IMB-P2P, which counts the whole job's messages, and not IMB-MPI1.
    pub fn counts_whole_job(self) -> bool {
        !matches!(self, Self::Sendrecv | Self::Exchange)
    }

    /// A sample is an iteration over this: IMB-P2P gives the time for one of a rank's messages.
    pub fn divisor(self) -> u64 {
        if self.counts_whole_job() { self.messages() as u64 } else { 1 }
    }

    /// The calls that IMB makes for it.
    pub fn mpi_calls(self) -> ExchangeCalls {
        match self {
            Self::Sendrecv => ExchangeCalls::Sendrecv,
            Self::Replace => ExchangeCalls::SendrecvReplace,
            Self::Exchange => ExchangeCalls::BlockingReceive,
            Self::Stencil2d | Self::Stencil3d => ExchangeCalls::NonBlocking,
            Self::Unirandom => ExchangeCalls::Blocking,
            Self::Birandom | Self::Corandom => ExchangeCalls::BlockingSend,
        }
    }

    pub fn least_ranks(self) -> usize {
        match self {
            Self::Stencil2d => 4,
            Self::Stencil3d => 8,
            _ => 2,
        }
    }

    /// The sides of its grid, longest first and as equal as they can be. A side of 1 is no grid.
    pub fn grid(self, ranks: usize) -> Vec<usize> {
        let divisors =
            |number: usize, root| (1..=root).rev().filter(move |&side| number.is_multiple_of(side));
        let plane = |number: usize| {
            let short = divisors(number, number.isqrt()).next().unwrap_or(1);
            vec![number / short, short]
        };
        match self {
            Self::Stencil2d => plane(ranks),
            Self::Stencil3d => divisors(ranks, ranks.isqrt())
                .map(|depth| [plane(ranks / depth), vec![depth]].concat())
                .find(|sides| sides[1] >= sides[2])
                .unwrap_or_default(),
            _ => vec![ranks],
        }
    }

    /// Every rank that `rank` may talk to. On a grid they are the ones before and after it along each
    /// side, which may be the same.
    pub fn partners(self, rank: usize, ranks: usize) -> Vec<usize> {
        if matches!(self, Self::Unirandom | Self::Birandom | Self::Corandom) {
            return (0..ranks).filter(|&other| other != rank).collect();
        }
        let mut stride = 1;
        let along = |side: usize| {
            let place = rank / stride % side;
            let pair =
                [side - 1, 1].map(|step| rank - place * stride + (place + step) % side * stride);
            stride *= side;
            pair
        };
        self.grid(ranks).into_iter().flat_map(along).collect()
    }
}

/// Says, in the same way on every rank, what happens in one iteration after another.
pub trait Partners {
    /// Calls `swap` for each of this rank's turns, with a number that both ends give it, the ranks
    /// to send to and the ranks to receive from.
    fn iterate<E>(
        &mut self,
        swap: impl FnMut(u64, &[usize], &[usize]) -> Result<(), E>,
    ) -> Result<(), E>;
}

/// The same partners in every iteration.
pub struct Fixed {
    to: Vec<usize>,
    from: Vec<usize>,
    turn: u64,
}

impl Fixed {
    pub fn new(pattern: ExchangePattern, rank: usize, ranks: usize) -> Self {
        let (mut to, mut from) = (pattern.partners(rank, ranks), pattern.partners(rank, ranks));
        if pattern.at_once() == 1 {
            to.remove(0);
            from.pop();
        }
        Self { to, from, turn: 0 }
    }
}

impl Partners for Fixed {
    #[inline]
    fn iterate<E>(
        &mut self,
        mut swap: impl FnMut(u64, &[usize], &[usize]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.turn += 1;
        swap(self.turn, &self.to, &self.from)
    }
}

/// Every rank draws the same pairs, and acts on those that it is in.
pub struct Pairs {
    random: fastrand::Rng,
    rank: usize,
    ranks: usize,
    /// 1 if the second of a pair sends too.
    replies: usize,
    turn: u64,
}

impl Pairs {
    pub fn new(pattern: ExchangePattern, rank: usize, ranks: usize, seed: u64) -> Self {
        let replies = usize::from(pattern == ExchangePattern::Birandom);
        Self { random: fastrand::Rng::with_seed(seed), rank, ranks, replies, turn: 0 }
    }
}

impl Partners for Pairs {
    #[inline]
    fn iterate<E>(
        &mut self,
        mut swap: impl FnMut(u64, &[usize], &[usize]) -> Result<(), E>,
    ) -> Result<(), E> {
        for _ in 0..self.ranks {
            let first = self.random.usize(..self.ranks);
            let other = self.random.usize(..self.ranks - 1);
            let second = other + usize::from(other >= first);
            self.turn += 1;
            if self.rank == first {
                swap(self.turn, &[second], &[second][..self.replies])?;
            } else if self.rank == second {
                swap(self.turn, &[first][..self.replies], &[first])?;
            }
        }
        Ok(())
    }
}

/// Every rank shuffles the same ring.
pub struct Shuffled {
    random: fastrand::Rng,
    rank: usize,
    ring: Vec<usize>,
    turn: u64,
}

impl Shuffled {
    pub fn new(rank: usize, ranks: usize, seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), rank, ring: (0..ranks).collect(), turn: 0 }
    }
}

impl Partners for Shuffled {
    #[inline]
    fn iterate<E>(
        &mut self,
        mut swap: impl FnMut(u64, &[usize], &[usize]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.random.shuffle(&mut self.ring);
        let place = self.ring.iter().take_while(|&&rank| rank != self.rank).count();
        let [to, from] =
            [1, self.ring.len() - 1].map(|step| self.ring[(place + step) % self.ring.len()]);
        self.turn += 1;
        swap(self.turn, &[to], &[from])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::convert::Infallible;

    #[test]
    fn grids_are_as_square_as_they_can_be_and_wrap_around() {
        assert_eq!(
            [4, 7, 12, 18].map(|ranks| ExchangePattern::Stencil2d.grid(ranks)),
            [[2, 2], [7, 1], [4, 3], [6, 3]]
        );
        let cubes = [8, 10, 12, 27, 128].map(|ranks| ExchangePattern::Stencil3d.grid(ranks));
        assert_eq!(cubes, [[2, 2, 2], [5, 2, 1], [3, 2, 2], [3, 3, 3], [8, 4, 4]]);
        assert_eq!(ExchangePattern::Stencil2d.partners(7, 12), [6, 4, 3, 11]);
        assert_eq!(ExchangePattern::Stencil3d.partners(0, 27), [2, 1, 6, 3, 18, 9]);
    }

    /// All that is sent in ten iterations as (turn, sender, receiver), once it is known to be received.
    fn traffic<C: Partners>(
        ranks: usize,
        partners: impl Fn(usize) -> C,
    ) -> Vec<(u64, usize, usize)> {
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for rank in 0..ranks {
            let mut partners = partners(rank);
            for _ in 0..10 {
                let Ok(()) = partners.iterate(|turn, to, from| {
                    sent.extend(to.iter().map(|&to| (turn, rank, to)));
                    received.extend(from.iter().map(|&from| (turn, from, rank)));
                    Ok::<_, Infallible>(())
                });
            }
        }
        sent.sort_unstable();
        received.sort_unstable();
        assert_eq!(sent, received);
        sent
    }

    #[test]
    fn every_message_that_a_formula_counts_is_sent_to_a_partner_and_received() {
        use ExchangePattern::*;
        for pattern in
            [Sendrecv, Replace, Exchange, Stencil2d, Stencil3d, Unirandom, Birandom, Corandom]
        {
            for ranks in (2..=24).filter(|&ranks| !pattern.grid(ranks).contains(&1)) {
                let sent = match pattern {
                    Unirandom | Birandom => {
                        traffic(ranks, |rank| Pairs::new(pattern, rank, ranks, 1))
                    }
                    Corandom => traffic(ranks, |rank| Shuffled::new(rank, ranks, 1)),
                    _ => traffic(ranks, |rank| Fixed::new(pattern, rank, ranks)),
                };
                assert_eq!(sent.len(), 10 * ranks * pattern.messages(), "{pattern:?} on {ranks}");
                assert!(sent.iter().all(
                    |&(_, from, to)| from != to && pattern.partners(from, ranks).contains(&to)
                ));
            }
        }
    }
}
