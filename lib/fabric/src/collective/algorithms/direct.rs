//! Algorithms in which data goes straight to the rank that needs it.

use super::{Builder, Span, block, broadcast_data, share};

pub(super) fn bcast(b: &mut Builder) {
    let data = broadcast_data(b);
    if b.rank != b.call.root {
        return b.receive(b.call.root, data);
    }
    for distance in 1..b.call.ranks {
        b.send(b.after(distance), data);
    }
}

pub(super) fn gather(b: &mut Builder) {
    if b.rank != b.call.root {
        return b.send(b.call.root, b.input);
    }
    b.copy_meanwhile(b.input, block(&b.call, b.output, b.rank));
    for distance in 1..b.call.ranks {
        let peer = b.after(distance);
        b.receive(peer, block(&b.call, b.output, peer));
    }
}

pub(super) fn scatter(b: &mut Builder) {
    if b.rank != b.call.root {
        return b.receive(b.call.root, b.output);
    }
    b.copy_meanwhile(block(&b.call, b.input, b.rank), b.output);
    for distance in 1..b.call.ranks {
        let peer = b.after(distance);
        b.send(peer, block(&b.call, b.input, peer));
    }
}

pub(super) fn reduce_scatter(b: &mut Builder) {
    let mut partial = share(&b.call, b.input, b.rank);
    for distance in 1..b.call.ranks {
        let to = b.after(distance);
        b.send(to, share(&b.call, b.input, to));
        b.combine(b.before(distance), partial, b.output);
        partial = b.output;
    }
    b.copy(partial, b.output);
}

/// Each rank starts at its own neighbours, so that no rank is everyone's target at once.
pub(super) fn alltoall(b: &mut Builder, after_each_swap: fn(&mut Builder)) {
    let Builder { call, rank, .. } = *b;
    let outgoing = cut_up(b.input, (0..call.ranks).map(|to| call.block_between(rank, to)));
    let incoming = cut_up(b.output, (0..call.ranks).map(|from| call.block_between(from, rank)));
    b.copy_meanwhile(outgoing[rank], incoming[rank]);
    for distance in 1..call.ranks {
        let (to, from) = (b.after(distance), b.before(distance));
        b.send(to, outgoing[to]);
        b.receive(from, incoming[from]);
        after_each_swap(b);
    }
}

fn cut_up(area: Span, lengths: impl Iterator<Item = usize>) -> Vec<Span> {
    let mut end = 0;
    let next = |len| {
        end += len;
        area.part(end - len..end)
    };
    lengths.map(next).collect()
}
