//! Algorithms that shift data around the ring by 1, 2, 4... places. They suit any number of ranks.

use super::{Builder, block, blocks, doublings, runs};

pub(super) fn barrier(b: &mut Builder) {
    for distance in doublings(b.call.ranks) {
        b.signal(b.after(distance));
        b.await_signal(b.before(distance));
    }
}

/// Bruck's allgather: a rank that has the next `distance` blocks gets as many again.
pub(super) fn allgather(b: &mut Builder) {
    let Builder { call, rank, output, .. } = *b;
    b.copy_meanwhile(b.input, block(&call, output, rank));
    for distance in doublings(call.ranks) {
        let count = distance.min(call.ranks - distance);
        for run in runs(rank, count, call.ranks) {
            b.send(b.before(distance), blocks(&call, output, run));
        }
        for run in runs(b.after(distance), count, call.ranks) {
            b.receive(b.after(distance), blocks(&call, output, run));
        }
    }
}

/// Bruck's alltoall: a block makes one hop for each set bit in the length of its path.
///
/// Between hops it rests where the block with a path of the same length will end.
pub(super) fn alltoall(b: &mut Builder) {
    let Builder { call, input, output, .. } = *b;
    let start = |b: &Builder, path| block(&call, input, b.after(path));
    let rest = |b: &Builder, path| block(&call, output, b.before(path));
    let most = call.ranks / 2 * call.size;
    let (packed, arrived) = (b.scratch(most), b.scratch(most));

    b.copy_meanwhile(start(b, 0), rest(b, 0));
    for hop in doublings(call.ranks) {
        let paths: Vec<_> = (hop..call.ranks).filter(|path| path & hop != 0).collect();
        if let [only] = paths[..] {
            b.send(b.after(hop), start(b, only));
            b.receive(b.before(hop), rest(b, only));
            continue;
        }
        for (place, &path) in paths.iter().enumerate() {
            let from = if path % hop == 0 { start(b, path) } else { rest(b, path) };
            b.copy(from, block(&call, packed, place));
        }
        b.send(b.after(hop), blocks(&call, packed, 0..paths.len()));
        b.receive(b.before(hop), blocks(&call, arrived, 0..paths.len()));
        for (place, &path) in paths.iter().enumerate() {
            b.copy(block(&call, arrived, place), rest(b, path));
        }
    }
}
