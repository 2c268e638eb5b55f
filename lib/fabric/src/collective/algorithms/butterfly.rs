//! Algorithms in which partners' numbers differ in one bit: recursive doubling and halving.
//!
//! They need a power of two of *members*. Each *extra* rank beyond that sends its data to the member
//! before it at the start, and gets its result from there at the end.

use super::{Builder, Span, block, blocks, doublings, reduction_space, share};
use std::ops::Range;

#[derive(Clone, Copy)]
struct Butterfly {
    ranks: usize,
    /// The rank that is member 0.
    origin: usize,
    members: usize,
    /// This rank's number as a member, or that of the member that stands in for it.
    me: usize,
}

impl Butterfly {
    fn new(b: &Builder, origin: usize) -> Self {
        let (ranks, place) = (b.call.ranks, b.before(origin));
        let members = 1 << ranks.ilog2();
        let extra_ranks = ranks - members;
        let me = if place < 2 * extra_ranks { place / 2 } else { place - extra_ranks };
        Self { ranks, origin, members, me }
    }

    /// How far a member is after the origin.
    fn place(self, member: usize) -> usize {
        member + member.min(self.ranks - self.members)
    }

    fn rank(self, member: usize) -> usize {
        (self.origin + self.place(member)) % self.ranks
    }

    fn stand_in(self, b: &Builder) -> Option<usize> {
        Some(self.rank(self.me)).filter(|&member| member != b.rank)
    }

    fn extra_rank(self) -> Option<usize> {
        (self.me < self.ranks - self.members).then(|| (self.rank(self.me) + 1) % self.ranks)
    }

    /// The partner at a distance, the members on this rank's side, and those on the partner's.
    fn sides(self, distance: usize) -> (usize, Range<usize>, Range<usize>) {
        let side = |member: usize| member / distance * distance..(member / distance + 1) * distance;
        (self.rank(self.me ^ distance), side(self.me), side(self.me ^ distance))
    }

    /// Some members' equal shares of a vector.
    fn shares(self, b: &Builder, members: Range<usize>) -> Range<usize> {
        b.call.cut(members.start, self.members)..b.call.cut(members.end, self.members)
    }

    /// Takes in the extra rank's vector, and returns where this member's numbers then are.
    fn fold_in_extra(self, b: &mut Builder, space: Span) -> Span {
        let Some(extra_rank) = self.extra_rank() else { return b.input };
        b.combine(extra_rank, b.input, space);
        space
    }

    /// Recursive halving. It works in `space`, and leaves this member's part in `result`.
    fn halve(
        self,
        b: &mut Builder,
        space: Span,
        result: Span,
        bytes: impl Fn(&Builder, Range<usize>) -> Range<usize>,
    ) {
        let mut partial = self.fold_in_extra(b, space);
        for distance in doublings(self.members).rev() {
            let (partner, ours, theirs) = self.sides(distance);
            let kept = bytes(b, ours);
            b.send(partner, partial.part(bytes(b, theirs)));
            let into = if distance == 1 { result } else { space.part(kept.clone()) };
            b.combine(partner, partial.part(kept), into);
            partial = space;
        }
        if self.members == 1 {
            b.copy(partial, result);
        }
    }

    /// The first half of Rabenseifner's algorithm, which leaves this member's share in place.
    fn halve_in_place(self, b: &mut Builder, space: Span) {
        let result = space.part(self.shares(b, self.me..self.me + 1));
        self.halve(b, space, result, |b, members| self.shares(b, members));
    }

    /// Recursive doubling: spreads each member's part of the output to all, extra ranks included.
    fn double(self, b: &mut Builder, part: impl Fn(&Builder, Range<usize>) -> Span) {
        for distance in doublings(self.members) {
            let (partner, ours, theirs) = self.sides(distance);
            b.send(partner, part(b, ours));
            b.receive(partner, part(b, theirs));
        }
        self.send_to_extra(b, b.output);
    }

    fn send_to_extra(self, b: &mut Builder, result: Span) {
        if let Some(extra_rank) = self.extra_rank() {
            b.send(extra_rank, result);
        }
    }
}

/// Returns the butterfly if this rank is a member. An extra rank's whole part is written here.
fn join(b: &mut Builder, origin: usize) -> Option<Butterfly> {
    let butterfly = Butterfly::new(b, origin);
    let Some(member) = butterfly.stand_in(b) else { return Some(butterfly) };
    b.send(member, b.input);
    b.receive(member, b.output);
    None
}

pub(super) fn allreduce(b: &mut Builder) {
    let Some(butterfly) = join(b, 0) else { return };
    // Each round fills one space while the other is sent, and the last one fills the output.
    let spare = if b.call.ranks > 2 { b.scratch(b.call.size) } else { b.output };
    let spaces = [b.output, spare];
    let rounds = doublings(butterfly.members);
    let mut left = rounds.len();
    let mut partial = butterfly.fold_in_extra(b, spaces[left % 2]);
    for distance in rounds {
        left -= 1;
        let (partner, ..) = butterfly.sides(distance);
        b.send(partner, partial);
        b.combine(partner, partial, spaces[left % 2]);
        partial = spaces[left % 2];
    }
    b.copy(partial, b.output);
    butterfly.send_to_extra(b, b.output);
}

pub(super) fn rabenseifner_allreduce(b: &mut Builder) {
    let Some(butterfly) = join(b, 0) else { return };
    butterfly.halve_in_place(b, b.output);
    butterfly.double(b, |b, members| b.output.part(butterfly.shares(b, members)));
}

pub(super) fn rabenseifner_reduce(b: &mut Builder) {
    let Some(butterfly) = join(b, b.call.root) else { return };
    let space = reduction_space(b);
    butterfly.halve_in_place(b, space);
    for distance in doublings(butterfly.members) {
        let (partner, ours, theirs) = butterfly.sides(distance);
        if ours.start > theirs.start {
            return b.send(partner, space.part(butterfly.shares(b, ours)));
        }
        b.receive(partner, space.part(butterfly.shares(b, theirs)));
    }
}

pub(super) fn reduce_scatter(b: &mut Builder) {
    let Some(butterfly) = join(b, 0) else { return };
    let (call, space) = (b.call, b.scratch(b.call.size));
    let edge = |member| call.cut(butterfly.place(member), call.ranks);
    let bytes = |_: &Builder, members: Range<usize>| edge(members.start)..edge(members.end);
    let Some(extra_rank) = butterfly.extra_rank() else {
        return butterfly.halve(b, space, b.output, bytes);
    };
    butterfly.halve(b, space, space.part(edge(butterfly.me)..edge(butterfly.me + 1)), bytes);
    b.send(extra_rank, share(&call, space, extra_rank));
    b.copy(share(&call, space, b.rank), b.output);
}

pub(super) fn allgather(b: &mut Builder) {
    let Some(butterfly) = join(b, 0) else { return };
    b.copy_meanwhile(b.input, block(&b.call, b.output, b.rank));
    if let Some(extra_rank) = butterfly.extra_rank() {
        b.receive(extra_rank, block(&b.call, b.output, extra_rank));
    }
    butterfly.double(b, |b, members| {
        blocks(&b.call, b.output, butterfly.place(members.start)..butterfly.place(members.end))
    });
}
