//! Writes a schedule, and puts in the waits.
//!
//! An algorithm states its posts, copies and reductions in order, as if each were done at once. The
//! builder waits for a post only when a later step needs its bytes. So transfers overlap as far as
//! they can, and no algorithm can race with a device: the executor's safety rests on this file.

use super::{Call, Schedule, Step};
use std::ops::Range;

/// The most posts pending at once, which keeps a rank from flooding its peers and its queues.
const WINDOW: usize = 32;
/// Areas start two cache lines apart, so that writing one does not take another from its readers.
const ALIGNMENT: usize = 128;

/// Bytes within the buffer's footprint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Span {
    at: usize,
    len: usize,
}

impl Span {
    pub(super) fn len(self) -> usize {
        self.len
    }

    pub(super) fn part(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len, "a part lies within the whole");
        Self { at: self.at + bytes.start, len: bytes.len() }
    }

    fn range(self) -> Range<usize> {
        self.at..self.at + self.len
    }

    fn overlaps(self, other: Self) -> bool {
        self.at.max(other.at) < (self.at + self.len).min(other.at + other.len)
    }
}

/// What a step does to its bytes. A send reads them and a receive writes them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Read,
    Write,
}

#[derive(Clone, Copy)]
struct Pending {
    post: usize,
    peer: usize,
    span: Span,
    usage: Use,
}

pub(super) struct Builder {
    pub(super) call: Call,
    pub(super) rank: usize,
    pub(super) input: Span,
    pub(super) output: Span,
    footprint: usize,
    steps: Vec<Step>,
    pending: Vec<Pending>,
    deferred_copy: Option<(Span, Span)>,
    spare: Span,
}

impl Builder {
    pub(super) fn new(call: Call, rank: usize) -> Self {
        let mut this = Self {
            call,
            rank,
            input: Span::default(),
            output: Span::default(),
            footprint: 0,
            steps: Vec::new(),
            pending: Vec::new(),
            deferred_copy: None,
            spare: Span::default(),
        };
        let (input, output) = call.lengths(rank);
        this.input = this.scratch(input);
        this.output = this.scratch(output);
        this
    }

    /// New working space.
    pub(super) fn scratch(&mut self, len: usize) -> Span {
        let at = self.footprint.next_multiple_of(ALIGNMENT);
        self.footprint = at + len;
        Span { at, len }
    }

    /// The rank `distance` places after this one, around the ring.
    pub(super) fn after(&self, distance: usize) -> usize {
        (self.rank + distance) % self.call.ranks
    }

    /// The rank `distance` places before this one, around the ring.
    pub(super) fn before(&self, distance: usize) -> usize {
        self.after(self.call.ranks - distance % self.call.ranks)
    }

    /// Sends `from`, unless it is empty.
    pub(super) fn send(&mut self, peer: usize, from: Span) {
        match self.deferred_copy {
            _ if from.len == 0 => {}
            Some((original, copy)) if copy == from => self.post(peer, original, Use::Read),
            _ => self.post(peer, from, Use::Read),
        }
    }

    /// Receives `into`, unless it is empty.
    pub(super) fn receive(&mut self, peer: usize, into: Span) {
        if into.len > 0 {
            self.post(peer, into, Use::Write);
        }
    }

    /// Sends an empty message.
    pub(super) fn signal(&mut self, peer: usize) {
        self.post(peer, Span::default(), Use::Read);
    }

    /// Goes no further until an empty message has come.
    pub(super) fn await_signal(&mut self, peer: usize) {
        self.post(peer, Span::default(), Use::Write);
        self.await_all(|pending| pending.usage == Use::Write);
    }

    pub(super) fn copy(&mut self, from: Span, into: Span) {
        if self.ready_for_local_step(from, into) {
            self.steps.push(Step::Copy { from: from.at, into: into.at, len: into.len });
        }
    }

    /// Copies while the next messages travel. Until then, a send of the copy sends the original.
    pub(super) fn copy_meanwhile(&mut self, from: Span, into: Span) {
        self.make_deferred_copy();
        self.deferred_copy = Some((from, into));
    }

    /// Receives a vector, and leaves it in `into` combined with `own`, which may be `into` itself.
    pub(super) fn combine(&mut self, peer: usize, own: Span, into: Span) {
        let from = if own == into {
            if self.spare.len < into.len {
                // One more number, as the parts of a vector differ by that much.
                self.spare = self.scratch(into.len + self.call.unit());
            }
            let spare = self.spare.part(0..into.len);
            self.receive(peer, spare);
            spare
        } else {
            self.receive(peer, into);
            own
        };
        if self.ready_for_local_step(from, into) {
            self.steps.push(Step::Reduce { from: from.at, into: into.at, len: into.len });
        }
    }

    /// Goes no further until every post is complete.
    pub(super) fn wait_for_all(&mut self) {
        self.make_deferred_copy();
        self.await_all(|pending| pending.usage == Use::Write);
        self.await_all(|_| true);
    }

    pub(super) fn finish(mut self) -> Schedule {
        self.wait_for_all();
        let Self { call, rank, steps, input, output, footprint, .. } = self;
        Schedule { call, rank, steps, input: input.range(), output: output.range(), footprint }
    }

    fn post(&mut self, peer: usize, span: Span, usage: Use) {
        self.claim(span, usage);
        if self.pending.len() == WINDOW {
            let oldest = self.pending[0].post;
            self.await_all(|pending| pending.post == oldest);
        }
        self.pending.push(Pending { post: self.steps.len(), peer, span, usage });
        self.steps.push(match usage {
            Use::Read => Step::Send { peer, from: span.at, len: span.len },
            Use::Write => Step::Receive { peer, into: span.at, len: span.len },
        });
    }

    /// Returns false if the step would do nothing.
    fn ready_for_local_step(&mut self, from: Span, into: Span) -> bool {
        if from == into {
            return false;
        }
        assert!(from.len == into.len && !from.overlaps(into), "operands are alike and apart");
        self.claim(from, Use::Read);
        self.claim(into, Use::Write);
        into.len > 0
    }

    /// Waits until nothing stands in the way of this use of `span`.
    fn claim(&mut self, span: Span, usage: Use) {
        let clashes = |other: Span, other_usage| {
            (usage == Use::Write || other_usage == Use::Write) && span.overlaps(other)
        };
        if let Some((from, into)) = self.deferred_copy
            && (clashes(from, Use::Read) || clashes(into, Use::Write))
        {
            self.make_deferred_copy();
        }
        self.await_all(|pending| clashes(pending.span, pending.usage));
    }

    fn await_all(&mut self, wanted: impl Fn(&Pending) -> bool) {
        if self.pending.iter().any(&wanted) {
            self.make_deferred_copy();
        }
        // Latest first, since one wait covers the earlier posts of its kind on its link.
        while let Some(&Pending { post, peer, usage, .. }) =
            self.pending.iter().rfind(|p| wanted(p))
        {
            self.pending.retain(|p| p.post > post || p.peer != peer || p.usage != usage);
            self.steps.push(match usage {
                Use::Read => Step::AwaitSend { peer, post },
                Use::Write => Step::AwaitReceive { peer, post },
            });
        }
    }

    fn make_deferred_copy(&mut self) {
        if let Some((from, into)) = self.deferred_copy.take() {
            self.copy(from, into);
        }
    }
}
