//! One rank's part in a collective, as data.

use super::builder::Builder;
use super::{Algorithm, Call};
use crate::{Error, ErrorKind, Result};
use std::collections::BTreeSet;
use std::ops::Range;

/// One thing for a rank to do. Places are offsets in its one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Posts a message.
    Send {
        /// The rank that gets it.
        peer: usize,
        /// Where it lies.
        from: usize,
        /// Its bytes.
        len: usize,
    },
    /// Posts a receive.
    Receive {
        /// The rank that sends.
        peer: usize,
        /// Where the message goes.
        into: usize,
        /// Its bytes.
        len: usize,
    },
    /// Waits for a send, and so for all earlier ones to the same peer.
    AwaitSend {
        /// The rank that gets it.
        peer: usize,
        /// The number of the step that posted it.
        post: usize,
    },
    /// Waits for a receive, and so for all earlier ones from the same peer.
    AwaitReceive {
        /// The rank that sends.
        peer: usize,
        /// The number of the step that posted it.
        post: usize,
    },
    /// Copies bytes.
    Copy {
        /// Where they lie.
        from: usize,
        /// Where they go.
        into: usize,
        /// How many there are.
        len: usize,
    },
    /// Combines one vector into another.
    Reduce {
        /// The vector that stays as it is.
        from: usize,
        /// The vector that takes the result.
        into: usize,
        /// The bytes in each.
        len: usize,
    },
}

impl Step {
    pub(super) fn peer_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Send { peer, .. }
            | Self::Receive { peer, .. }
            | Self::AwaitSend { peer, .. }
            | Self::AwaitReceive { peer, .. } => Some(peer),
            Self::Copy { .. } | Self::Reduce { .. } => None,
        }
    }
}

/// The steps of one rank, and the layout of its buffer: input, output, then working space.
///
/// A schedule never writes its input, and never assumes that a send can complete before its receive
/// is posted. No step touches bytes that a pending receive may write, none writes bytes that a
/// pending send may read, and nothing is pending at the end.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub(super) call: Call,
    pub(super) rank: usize,
    pub(super) steps: Vec<Step>,
    pub(super) input: Range<usize>,
    pub(super) output: Range<usize>,
    pub(super) footprint: usize,
}

impl Schedule {
    /// What `rank` does in `call`. It depends on nothing but the arguments.
    pub fn new(call: &Call, algorithm: Algorithm, rank: usize) -> Result<Self> {
        call.validate()?;
        let invalid = |cause| Error::new(ErrorKind::InvalidInput, cause);
        if rank >= call.ranks {
            return Err(invalid(format!("there is no rank {rank} among {}", call.ranks)));
        }
        let write = algorithm
            .writer(call.collective)
            .ok_or_else(|| invalid(format!("{} has no {algorithm} algorithm", call.collective)))?;
        let mut builder = Builder::new(*call, rank);
        write(&mut builder);
        Ok(builder.finish())
    }

    /// What all ranks do together.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// The rank whose part this is.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The steps, in order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Where the rank's input lies. In a broadcast only the root has one.
    pub fn input(&self) -> Range<usize> {
        self.input.clone()
    }

    /// Where the rank's result lies afterwards.
    pub fn output(&self) -> Range<usize> {
        self.output.clone()
    }

    /// The bytes of buffer that it needs.
    pub fn footprint(&self) -> usize {
        self.footprint
    }

    /// The ranks that it talks to. Each of them lists this rank in turn.
    pub fn peers(&self) -> BTreeSet<usize> {
        self.steps.iter().filter_map(|&(mut step)| step.peer_mut().copied()).collect()
    }
}
