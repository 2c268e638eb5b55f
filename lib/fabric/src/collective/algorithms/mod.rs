//! The algorithms: which collectives have which, and which suits a call.

mod butterfly;
mod direct;
mod dissemination;
mod ring;
mod tree;

use super::builder::{Builder, Span};
use super::{Call, Collective};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

/// A way to carry out a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    /// Signals at doubling distances around the ring.
    Dissemination,
    /// A binomial tree from the root.
    Binomial,
    /// Swaps with partners at doubling distances.
    RecursiveDoubling,
    /// Swaps of ever smaller halves with partners at halving distances.
    RecursiveHalving,
    /// Recursive halving, and then the parts are gathered.
    Rabenseifner,
    /// Parts pass from neighbour to neighbour.
    Ring,
    /// Batches of blocks move by doubling distances around the ring.
    Bruck,
    /// One direct swap at a time.
    Pairwise,
    /// Direct messages, many at a time.
    Linear,
    /// Whatever an outside library does. Its schedule has an input and an output, but no steps.
    Library,
}

use Algorithm::*;

const KIB: usize = 1024;

impl Algorithm {
    /// Every algorithm of our own.
    pub const ALL: [Self; 9] = [
        Dissemination,
        Binomial,
        RecursiveDoubling,
        RecursiveHalving,
        Rabenseifner,
        Ring,
        Bruck,
        Pairwise,
        Linear,
    ];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Dissemination => "dissemination",
            Binomial => "binomial",
            RecursiveDoubling => "recursive-doubling",
            RecursiveHalving => "recursive-halving",
            Rabenseifner => "rabenseifner",
            Ring => "ring",
            Bruck => "bruck",
            Pairwise => "pairwise",
            Linear => "linear",
            Library => "library",
        }
    }

    /// The algorithms that a collective has.
    pub fn of(collective: Collective) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |algorithm| algorithm.writer(collective).is_some())
    }

    /// The algorithm that suits a call: few rounds for small sizes, few bytes for large ones.
    ///
    /// The limits are tuned on the model of RC in `tests/collective/thresholds.rs`.
    pub fn auto(call: &Call) -> Self {
        use Collective::*;
        let Call { ranks, size, .. } = *call;
        let share = size / ranks.max(1);
        // Other counts make some ranks move the whole vector twice more in a butterfly.
        let butterfly_fits = ranks.is_power_of_two();
        match call.collective {
            Barrier => Dissemination,
            Bcast if ranks >= 3 && size >= 256 * KIB && share >= 20 * KIB => Ring,
            // A root posts a dozen small messages in the time of one more hop.
            Bcast if (4..=48).contains(&ranks) && size * ranks <= 64 * KIB => Linear,
            Reduce if ranks >= 4 && size > 16 * KIB => Rabenseifner,
            Bcast | Reduce => Binomial,
            // Two ranks move the same bytes either way, and this takes one round.
            Allreduce if ranks <= 2 || size <= 4 * KIB => RecursiveDoubling,
            Allreduce if ranks == 3 || !butterfly_fits && share >= 16 * KIB => Ring,
            Allreduce if size <= 8 * KIB => RecursiveDoubling,
            Allreduce => Rabenseifner,
            ReduceScatter if ranks == 3 => Pairwise,
            ReduceScatter if !butterfly_fits && share >= 8 * KIB => Ring,
            ReduceScatter => RecursiveHalving,
            Gather | Scatter if ranks > 48 && size <= KIB => Binomial,
            Gather | Scatter | Gatherv | Scatterv => Linear,
            // From here on, a ring and one swap at a time cost little more, and load switches less.
            Allgather | Allgatherv if size >= 512 * KIB => Ring,
            Alltoall | Alltoallv if size >= 512 * KIB => Pairwise,
            Allgather | Allgatherv if butterfly_fits => RecursiveDoubling,
            Allgather | Allgatherv => Bruck,
            Alltoall if ranks >= 16 && size <= 256 => Bruck,
            Alltoall | Alltoallv => Linear,
        }
    }

    /// Vector forms have only algorithms that MPI could use, where a rank knows no lengths but those
    /// of its own arguments.
    pub(super) fn writer(self, collective: Collective) -> Option<fn(&mut Builder)> {
        use Collective::*;
        Some(match (collective, self) {
            (_, Library) => |_| (),
            (Barrier, Dissemination) => dissemination::barrier,
            (Barrier, Binomial) => tree::barrier,
            (Bcast, Binomial) => tree::bcast,
            (Bcast, Ring) => ring::bcast,
            (Bcast, Linear) => direct::bcast,
            (Reduce, Binomial) => tree::reduce,
            (Reduce, Rabenseifner) => butterfly::rabenseifner_reduce,
            (Allreduce, RecursiveDoubling) => butterfly::allreduce,
            (Allreduce, Rabenseifner) => butterfly::rabenseifner_allreduce,
            (Allreduce, Ring) => ring::allreduce,
            (ReduceScatter, RecursiveHalving) => butterfly::reduce_scatter,
            (ReduceScatter, Ring) => ring::reduce_scatter,
            (ReduceScatter, Pairwise) => direct::reduce_scatter,
            (Gather, Binomial) => tree::gather,
            (Gather | Gatherv, Linear) => direct::gather,
            (Scatter, Binomial) => tree::scatter,
            (Scatter | Scatterv, Linear) => direct::scatter,
            (Allgather | Allgatherv, RecursiveDoubling) => butterfly::allgather,
            (Allgather | Allgatherv, Bruck) => dissemination::allgather,
            (Allgather | Allgatherv, Ring) => ring::allgather,
            (Alltoall, Bruck) => dissemination::alltoall,
            (Alltoall | Alltoallv, Pairwise) => |b| direct::alltoall(b, Builder::wait_for_all),
            (Alltoall | Alltoallv, Linear) => |b| direct::alltoall(b, |_| ()),
            _ => return None,
        })
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// 1, 2, 4 and so on, below `limit`.
pub(super) fn doublings(
    limit: usize,
) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
    (0..limit.next_power_of_two().ilog2()).map(|power| 1 << power)
}

/// The blocks of some ranks, in an area that holds those of all.
fn blocks(call: &Call, all: Span, ranks: Range<usize>) -> Span {
    all.part(call.block_start(ranks.start)..call.block_start(ranks.end))
}

fn block(call: &Call, all: Span, rank: usize) -> Span {
    blocks(call, all, rank..rank + 1)
}

/// Some ranks' shares of a vector.
fn shares(call: &Call, vector: Span, ranks: Range<usize>) -> Span {
    vector.part(call.cut(ranks.start, call.ranks)..call.cut(ranks.end, call.ranks))
}

fn share(call: &Call, vector: Span, rank: usize) -> Span {
    shares(call, vector, rank..rank + 1)
}

/// `count` ranks from `first` around the ring, as runs that do not wrap. A message for each run
/// saves rotating the blocks afterwards.
fn runs(first: usize, count: usize, ranks: usize) -> impl Iterator<Item = Range<usize>> {
    let end = first + count;
    [first..end.min(ranks), 0..end.saturating_sub(ranks)].into_iter().filter(|run| !run.is_empty())
}

/// The bytes of a broadcast, wherever this rank keeps them.
fn broadcast_data(b: &Builder) -> Span {
    if b.rank == b.call.root { b.input } else { b.output }
}

/// Where a rank keeps its partial result in a reduction to the root.
fn reduction_space(b: &mut Builder) -> Span {
    if b.rank == b.call.root { b.output } else { b.scratch(b.call.size) }
}
