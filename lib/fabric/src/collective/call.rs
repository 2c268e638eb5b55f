//! What the ranks do together, and how long each rank's data is.

use super::Reduction;
use crate::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The most ranks in a collective. Up to here, checked sums of 32-bit floats are exact.
pub const MAX_RANKS: usize = 1 << 16;

/// The most bytes in the blocks of all ranks together, which keeps every offset from overflowing.
const MAX_BYTES: u128 = 1 << 48;

/// A collective operation, as MPI defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    /// No rank leaves before all have come.
    Barrier,
    /// The root's bytes go to every other rank.
    Bcast,
    /// All ranks' vectors are combined at the root.
    Reduce,
    /// All ranks' vectors are combined at every rank.
    Allreduce,
    /// All ranks' vectors are combined, and each rank gets one part.
    ReduceScatter,
    /// A block from each rank goes to the root.
    Gather,
    /// A gather of blocks that may differ in length.
    Gatherv,
    /// A block for each rank comes from the root.
    Scatter,
    /// A scatter of blocks that may differ in length.
    Scatterv,
    /// A block from each rank goes to every rank.
    Allgather,
    /// An allgather of blocks that may differ in length.
    Allgatherv,
    /// Each rank has a block of its own for every rank.
    Alltoall,
    /// An alltoall of blocks that may differ in length.
    Alltoallv,
}

use Collective::*;

impl Collective {
    /// Every collective.
    pub const ALL: [Self; 13] = [
        Barrier,
        Bcast,
        Reduce,
        Allreduce,
        ReduceScatter,
        Gather,
        Gatherv,
        Scatter,
        Scatterv,
        Allgather,
        Allgatherv,
        Alltoall,
        Alltoallv,
    ];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Barrier => "barrier",
            Bcast => "bcast",
            Reduce => "reduce",
            Allreduce => "allreduce",
            ReduceScatter => "reduce-scatter",
            Gather => "gather",
            Gatherv => "gatherv",
            Scatter => "scatter",
            Scatterv => "scatterv",
            Allgather => "allgather",
            Allgatherv => "allgatherv",
            Alltoall => "alltoall",
            Alltoallv => "alltoallv",
        }
    }

    /// Whether it combines numbers.
    pub fn reduces(self) -> bool {
        matches!(self, Reduce | Allreduce | ReduceScatter)
    }

    /// Whether one rank has a part of its own.
    pub fn has_root(self) -> bool {
        matches!(self, Bcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }

    /// Whether its blocks may differ in length.
    pub fn is_vector(self) -> bool {
        matches!(self, Gatherv | Scatterv | Allgatherv | Alltoallv)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The lengths of a vector collective's blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Spread {
    /// All have the call's size, as in OSU and IMB.
    #[default]
    Even,
    /// They have one and a half, a half and one times the call's size, in turn.
    Uneven,
}

/// One collective operation. Every rank describes it alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The operation.
    pub collective: Collective,
    /// How many ranks take part.
    pub ranks: usize,
    /// Bytes in the whole vector of a broadcast or reduction, else in one block. A barrier has none.
    pub size: usize,
    /// The root, where there is one.
    pub root: usize,
    /// How numbers are combined, where they are.
    pub reduction: Reduction,
    /// The lengths of blocks, in vector collectives.
    pub spread: Spread,
}

impl Call {
    /// A call with rank 0 as the root, sums of 32-bit floats and equal blocks.
    pub fn new(collective: Collective, ranks: usize, size: usize) -> Self {
        let (reduction, spread) = Default::default();
        Self { collective, ranks, size, root: 0, reduction, spread }
    }

    /// Fails if the call makes no sense.
    pub fn validate(&self) -> Result<()> {
        let Self { ranks, root, size, .. } = *self;
        let cause = if !(1..=MAX_RANKS).contains(&ranks) {
            format!("a collective takes 1 to {MAX_RANKS} ranks, not {ranks}")
        } else if root >= ranks {
            format!("the root must be a rank from 0 to {}, not {root}", ranks - 1)
        } else if !size.is_multiple_of(self.unit()) {
            format!("{size} bytes are not a whole number of {}", self.reduction.datatype.name())
        } else if size as u128 * ranks as u128 > MAX_BYTES {
            format!("{size} bytes for each of {ranks} ranks are more than any host can hold")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, cause))
    }

    /// The bytes that are never split: a number in reductions, else one.
    pub fn unit(&self) -> usize {
        if self.collective.reduces() { self.reduction.datatype.bytes() } else { 1 }
    }

    /// The bytes that algorithm bandwidth counts: the vector, or one block for each rank.
    pub fn volume(&self) -> usize {
        match self.collective {
            Barrier => 0,
            Bcast | Reduce | Allreduce | ReduceScatter => self.size,
            _ => self.block_start(self.ranks),
        }
    }

    /// The lengths of a rank's input and output.
    pub(super) fn lengths(&self, rank: usize) -> (usize, usize) {
        let (all, own) = (self.volume(), self.block(rank));
        let at_root = if rank == self.root { all } else { 0 };
        match self.collective {
            Barrier | Allreduce | Alltoall | Alltoallv => (all, all),
            Bcast => (at_root, all - at_root),
            Reduce => (all, at_root),
            ReduceScatter => (all, self.cut(rank + 1, self.ranks) - self.cut(rank, self.ranks)),
            Gather | Gatherv => (own, at_root),
            Scatter | Scatterv => (at_root, own),
            Allgather | Allgatherv => (own, all),
        }
    }

    /// The length of a rank's block.
    pub(crate) fn block(&self, rank: usize) -> usize {
        self.block_start(rank + 1) - self.block_start(rank)
    }

    /// The length of the block that one rank has for another in an alltoall.
    pub(crate) fn block_between(&self, from: usize, to: usize) -> usize {
        self.block((to + self.ranks - from) % self.ranks)
    }

    /// Where a rank's block starts when all lie end to end.
    pub(super) fn block_start(&self, rank: usize) -> usize {
        let uneven = self.collective.is_vector() && self.spread == Spread::Uneven;
        rank * self.size + if uneven && rank % 3 == 1 { self.size.div_ceil(2) } else { 0 }
    }

    /// Where a part starts when the vector is cut into `parts`, the first of which take the odd units.
    pub(crate) fn cut(&self, part: usize, parts: usize) -> usize {
        let units = self.size / self.unit();
        (part * (units / parts) + part.min(units % parts)) * self.unit()
    }
}
