//! Algorithms that pass parts between neighbours. They take many rounds and move the fewest bytes.

use super::tree::Node;
use super::{Builder, Span, block, broadcast_data, share, shares};

pub(super) fn allgather(b: &mut Builder) {
    let Builder { call, output, .. } = *b;
    b.copy_meanwhile(b.input, block(&call, output, b.rank));
    circulate(b, |owner| block(&call, output, owner), |_, _| true);
}

/// Scatters the shares down a binomial tree, then circulates them.
pub(super) fn bcast(b: &mut Builder) {
    let (call, data) = (b.call, broadcast_data(b));
    let node = Node::of(&call, b.rank);
    if let Some(parent) = node.parent() {
        node.subtree().for_each(|run| b.receive(parent, shares(&call, data, run)));
    }
    for child in node.children().rev() {
        child.subtree().for_each(|run| b.send(child.rank, shares(&call, data, run)));
    }
    let lacks = |rank, owner| !Node::of(&call, rank).subtree().any(|run| run.contains(&owner));
    circulate(b, |owner| share(&call, data, owner), lacks);
}

pub(super) fn allreduce(b: &mut Builder) {
    let Builder { call, output, .. } = *b;
    accumulate(b, |_, owner| share(&call, output, owner));
    circulate(b, |owner| share(&call, output, owner), |_, _| true);
}

pub(super) fn reduce_scatter(b: &mut Builder) {
    let Builder { call, rank, input, output, .. } = *b;
    // One is filled while the other is sent.
    let spaces = [(); 2].map(|()| b.scratch(share(&call, input, 0).len()));
    accumulate(b, |round, owner| match owner == rank {
        true => output,
        false => spaces[round % 2].part(0..share(&call, input, owner).len()),
    });
}

/// Passes each rank's part on, to those that lack it.
fn circulate(b: &mut Builder, part: impl Fn(usize) -> Span, lacks: impl Fn(usize, usize) -> bool) {
    for round in 1..b.call.ranks {
        let (outgoing, incoming) = (b.before(round - 1), b.before(round));
        if lacks(b.after(1), outgoing) {
            b.send(b.after(1), part(outgoing));
        }
        if lacks(b.rank, incoming) {
            b.receive(b.before(1), part(incoming));
        }
    }
}

/// Each share goes once around the ring, takes in every rank's numbers and ends at its owner.
fn accumulate(b: &mut Builder, space: impl Fn(usize, usize) -> Span) {
    let mut partial = share(&b.call, b.input, b.before(1));
    for round in 1..b.call.ranks {
        b.send(b.after(1), partial);
        let owner = b.before(round + 1);
        partial = space(round, owner);
        b.combine(b.before(1), share(&b.call, b.input, owner), partial);
    }
    b.copy(partial, space(0, b.rank));
}
