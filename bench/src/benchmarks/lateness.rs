//! Names the rank that keeps delaying a collective.

use crate::protocol::all_ranks::{Extremes, Method, Operation};
use fabbench_fabric::collective::{Algorithm, Collective};

/// A late rank stands out in this share of the iterations...
const LATE_SHARE: f64 = 0.8;
/// ...and its mean differs from the median rank's by this factor, which is more than the extra hop
/// that some algorithms give some ranks.
const LATE_FACTOR: f64 = 2.0;
/// In a tree, a healthy rank takes at most twice as long as the next quicker one.
const TREE_FACTOR: u64 = 3;
const LEAST_SAMPLES: u64 = 10;

/// `own_nanos` is the sum of each rank's own times. `links_alike` unless some of the ranks share a
/// host and some do not.
pub fn late_rank(
    operation: &Operation,
    extremes: &Extremes,
    own_nanos: &[u64],
    links_alike: bool,
) -> Option<usize> {
    let (call, samples) = (operation.call, extremes.slowest.count());
    if samples < LEAST_SAMPLES {
        return None;
    }
    let usual =
        |times: &[u64]| times.iter().position(|&times| times as f64 >= LATE_SHARE * samples as f64);
    let starts_late = usual(&extremes.times_started_late);
    let all_talk = call.collective == Collective::Barrier || call.size > 0;
    // With two ranks, either could be the cause.
    if starts_late.is_some() || !all_talk || call.ranks < 3 {
        return starts_late;
    }
    let common_start = operation.method == Method::CommonStart;
    if matches!(call.collective, Collective::Bcast | Collective::Scatter | Collective::Scatterv) {
        return first_far_behind(own_nanos, call.root).filter(|_| common_start && links_alike);
    }
    // Otherwise a rank's time in a tree shows only its place there.
    if call.collective.has_root() || operation.algorithm == Algorithm::Binomial {
        return None;
    }
    let median = *own_nanos.to_vec().select_nth_unstable(own_nanos.len() / 2).1;
    let ratio = |rank: usize| own_nanos[rank] as f64 / median as f64;
    let finishes_late = usual(&extremes.times_slowest).filter(|&rank| ratio(rank) >= LATE_FACTOR);
    // After a barrier, the rank that comes last is the fastest, as it alone never waits.
    let never_waits =
        usual(&extremes.times_fastest).filter(|&rank| ratio(rank) <= 1.0 / LATE_FACTOR);
    finishes_late.or(never_waits.filter(|_| !common_start))
}

/// Data from the root reaches a slow rank long after most others, and its descendants later still.
fn first_far_behind(own_nanos: &[u64], root: usize) -> Option<usize> {
    let mut order = Vec::from_iter((0..own_nanos.len()).filter(|&rank| rank != root));
    order.sort_by_key(|&rank| own_nanos[rank]);
    // No subtree holds more than half of the ranks.
    let mut later_half = order[(order.len() / 2).saturating_sub(1)..].windows(2);
    let gap = later_half.find(|pair| own_nanos[pair[1]] >= TREE_FACTOR * own_nanos[pair[0]].max(1));
    gap.map(|pair| pair[1])
}
