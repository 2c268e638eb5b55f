//! Every test's formula: from the ranks' times in one step to a round.

use crate::catalog::{Op, Pattern, Style, Test};
use crate::protocol::all_ranks::{Extremes, Operation, Work};
use crate::protocol::pair::{PairReply, Step, Timing};
use fabbench_fabric::collective::{Algorithm, Collective};
use fabbench_results::{Round, SampleKind, Samples, Traffic};
use std::time::Duration;

/// A late rank stands out in this share of the iterations...
const LATE_SHARE: f64 = 0.8;
/// ...and its mean differs from the median rank's by this factor, which is more than the extra hop
/// that some algorithms give some ranks.
const LATE_FACTOR: f64 = 2.0;
const LEAST_SAMPLES_FOR_LATENESS: u64 = 10;

fn traffic(messages: u128, size: usize) -> Option<Traffic> {
    Some(Traffic { bytes: messages * size as u128, messages })
}

pub fn sample_kind(pattern: Pattern, op: Op) -> SampleKind {
    match pattern {
        _ if pattern.is_stream() => SampleKind::Window,
        _ if pattern.halves(op) => SampleKind::HalfRoundTrip,
        _ => SampleKind::RoundTrip,
    }
}

/// The first reply must be that of the root of the leaders' tree.
pub fn pair(test: &Test, op: Op, step: &Step, replies: &[PairReply]) -> Round {
    let timings: Vec<&Timing> = replies.iter().filter_map(|reply| reply.timing.as_ref()).collect();
    let mut round = Round::new(Samples::default());
    timings.iter().for_each(|timing| round.samples.merge(&timing.samples));
    round.elapsed = if test.pattern.is_stream() && test.style != Style::Osu {
        timings.first().map_or(Duration::ZERO, |root| root.until_all)
    } else {
        timings.iter().map(|timing| timing.elapsed).sum::<Duration>() / timings.len().max(1) as u32
    };
    round.lost = replies.iter().filter_map(|reply| reply.lost).reduce(|sum, lost| sum + lost);

    // IMB gives a bandwidth for its latency tests too: the size over a sample.
    if test.pattern.is_stream() || test.style == Style::Imb {
        let directions = u128::from(test.pattern.directions(op));
        let sent =
            u128::from(step.samples) * u128::from(step.window) * directions * timings.len() as u128;
        let lost = round.lost.filter(|_| test.pattern.is_stream()).unwrap_or(0);
        round.traffic = traffic(sent.saturating_sub(lost.into()), step.size);
    }
    round
}

/// `own_nanos` is the sum of each rank's own iterations.
pub fn all_ranks(work: &Work, extremes: Extremes, own_nanos: &[u64]) -> Round {
    let iterations = extremes.slowest.count();
    let (nanos, traffic, late_rank, divisor) = match work {
        // Algorithm bandwidth is the call's volume over the slowest ranks' times.
        Work::Collective(operation) => {
            let moves_data = operation.call.collective != Collective::Barrier;
            let traffic = traffic(iterations.into(), work.volume()).filter(|_| moves_data);
            let nanos = (extremes.slowest.sum_picos() / 1000) as u64;
            (nanos, traffic, late_rank(operation, &extremes, own_nanos), 1)
        }
        // IMB divides by the longest of the ranks' total times. IMB-MPI1 counts what one rank sends
        // and receives, and IMB-P2P what all ranks send.
        Work::Exchange(exchange) => {
            let (pattern, longest) =
                (exchange.pattern, own_nanos.iter().copied().max().unwrap_or(0));
            let counted = if pattern.counts_whole_job() { exchange.ranks } else { 2 };
            let messages = u128::from(iterations) * (counted * pattern.messages()) as u128;
            (longest, traffic(messages, exchange.size), None, pattern.divisor())
        }
    };
    let mean = |&nanos: &u64| nanos as f64 * 1e3 / (iterations * divisor) as f64;
    Round {
        elapsed: Duration::from_nanos(nanos),
        traffic,
        late_rank: late_rank.map(|rank| rank as u32),
        rank_mean_picos: own_nanos.iter().map(mean).collect(),
        ..Round::new(extremes.slowest)
    }
}

/// The rank that keeps delaying the others.
///
/// One that finishes late takes longest. One that starts late is the fastest, as it alone never
/// waits. With two ranks these look alike, and in a tree they follow from a rank's place.
fn late_rank(operation: &Operation, extremes: &Extremes, own_nanos: &[u64]) -> Option<usize> {
    let (call, samples) = (operation.call, extremes.slowest.count());
    let symmetric = !call.collective.has_root() && operation.algorithm != Algorithm::Binomial;
    let all_talk = call.collective == Collective::Barrier || call.size > 0;
    if !symmetric || !all_talk || call.ranks < 3 || samples < LEAST_SAMPLES_FOR_LATENESS {
        return None;
    }
    let median = *own_nanos.to_vec().select_nth_unstable(own_nanos.len() / 2).1;
    let ratio = |rank: usize| own_nanos[rank] as f64 / median as f64;
    let usual =
        |times: &[u64]| times.iter().position(|&times| times as f64 >= LATE_SHARE * samples as f64);
    let finishes_late = usual(&extremes.times_slowest).filter(|&rank| ratio(rank) >= LATE_FACTOR);
    finishes_late
        .or(usual(&extremes.times_fastest).filter(|&rank| ratio(rank) <= 1.0 / LATE_FACTOR))
}
