//! Algorithms on a binomial tree.

use super::{Builder, Span, block, blocks, broadcast_data, doublings, reduction_space, runs};
use crate::collective::Call;
use std::ops::Range;

/// A rank in the tree. Its subtree is itself and the ranks that follow it around the ring.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) rank: usize,
    /// How far after the root it is.
    place: usize,
    ranks: usize,
}

impl Node {
    pub(super) fn of(call: &Call, rank: usize) -> Self {
        Self { rank, place: (rank + call.ranks - call.root) % call.ranks, ranks: call.ranks }
    }

    fn lowest_bit(self) -> Option<usize> {
        (self.place > 0).then(|| 1 << self.place.trailing_zeros())
    }

    pub(super) fn parent(self) -> Option<usize> {
        self.lowest_bit().map(|distance| (self.rank + self.ranks - distance) % self.ranks)
    }

    /// The nearest, whose subtree is done soonest, comes first.
    pub(super) fn children(self) -> impl DoubleEndedIterator<Item = Self> {
        doublings(self.subtree_size()).map(move |distance| Self {
            rank: (self.rank + distance) % self.ranks,
            place: self.place + distance,
            ..self
        })
    }

    fn subtree_size(self) -> usize {
        self.lowest_bit().unwrap_or(self.ranks).min(self.ranks - self.place)
    }

    pub(super) fn subtree(self) -> impl Iterator<Item = Range<usize>> {
        runs(self.rank, self.subtree_size(), self.ranks)
    }
}

pub(super) fn barrier(b: &mut Builder) {
    let node = Node::of(&b.call, b.rank);
    node.children().for_each(|child| b.await_signal(child.rank));
    if let Some(parent) = node.parent() {
        b.signal(parent);
        b.await_signal(parent);
    }
    node.children().rev().for_each(|child| b.signal(child.rank));
}

pub(super) fn bcast(b: &mut Builder) {
    let (node, data) = (Node::of(&b.call, b.rank), broadcast_data(b));
    if let Some(parent) = node.parent() {
        b.receive(parent, data);
    }
    node.children().rev().for_each(|child| b.send(child.rank, data));
}

pub(super) fn reduce(b: &mut Builder) {
    let node = Node::of(&b.call, b.rank);
    let (mut partial, space) = (b.input, reduction_space(b));
    for child in node.children() {
        b.combine(child.rank, partial, space);
        partial = space;
    }
    match node.parent() {
        Some(parent) => b.send(parent, partial),
        None => b.copy(partial, space),
    }
}

pub(super) fn gather(b: &mut Builder) {
    let node = Node::of(&b.call, b.rank);
    let store = Store::new(b, node, b.output, b.input);
    b.copy_meanwhile(b.input, store.own);
    for child in node.children() {
        store.of(child).for_each(|span| b.receive(child.rank, span));
    }
    if let Some(parent) = node.parent() {
        store.of(node).for_each(|span| b.send(parent, span));
    }
}

pub(super) fn scatter(b: &mut Builder) {
    let node = Node::of(&b.call, b.rank);
    let store = Store::new(b, node, b.input, b.output);
    if let Some(parent) = node.parent() {
        store.of(node).for_each(|span| b.receive(parent, span));
    }
    for child in node.children().rev() {
        store.of(child).for_each(|span| b.send(child.rank, span));
    }
    b.copy(store.own, b.output);
}

/// Where a rank keeps the blocks of its subtree.
#[derive(Clone, Copy)]
struct Store {
    call: Call,
    area: Span,
    /// The rank whose block comes first.
    first: usize,
    own: Span,
}

impl Store {
    /// Only ranks in the middle of the tree need working space.
    fn new(b: &mut Builder, node: Node, at_root: Span, at_leaf: Span) -> Self {
        let (area, first) = match (node.parent(), node.subtree_size()) {
            (None, _) => (at_root, 0),
            (_, 1) => (at_leaf, node.rank),
            (_, count) => (b.scratch(count * b.call.size), node.rank),
        };
        Self { call: b.call, area, first, own: block(&b.call, area, node.rank - first) }
    }

    fn of(self, node: Node) -> impl Iterator<Item = Span> {
        node.subtree().map(move |run| {
            let place = (run.start + self.call.ranks - self.first) % self.call.ranks;
            blocks(&self.call, self.area, place..place + run.len())
        })
    }
}
