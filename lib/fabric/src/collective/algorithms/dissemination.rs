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

/// Bruck's alltoall: a block makes one hop for each set bit in the length of its journey.
///
/// Between hops it rests where the block with a journey of the same length will end.
pub(super) fn alltoall(b: &mut Builder) {
    let Builder { call, input, output, .. } = *b;
    let start = |b: &Builder, journey| block(&call, input, b.after(journey));
    let rest = |b: &Builder, journey| block(&call, output, b.before(journey));
    let most = call.ranks / 2 * call.size;
    let (packed, arrived) = (b.scratch(most), b.scratch(most));

    b.copy_meanwhile(start(b, 0), rest(b, 0));
    for hop in doublings(call.ranks) {
        let journeys: Vec<_> = (hop..call.ranks).filter(|journey| journey & hop != 0).collect();
        if let [only] = journeys[..] {
            b.send(b.after(hop), start(b, only));
            b.receive(b.before(hop), rest(b, only));
            continue;
        }
        for (place, &journey) in journeys.iter().enumerate() {
            let from = if journey % hop == 0 { start(b, journey) } else { rest(b, journey) };
            b.copy(from, block(&call, packed, place));
        }
        b.send(b.after(hop), blocks(&call, packed, 0..journeys.len()));
        b.receive(b.before(hop), blocks(&call, arrived, 0..journeys.len()));
        for (place, &journey) in journeys.iter().enumerate() {
            b.copy(block(&call, arrived, place), rest(b, journey));
        }
    }
}
