//! Every test's formula: from the ranks' times in one step to a round.

use super::lateness::late_rank;
use crate::catalog::{Op, Pattern, Style, Test};
use crate::protocol::all_ranks::{self, Method, OverlapFormula, Work};
use crate::protocol::pair::{PairReply, Step, Timing};
use fabbench_fabric::collective::Collective;
use fabbench_results::{Overlap, Round, SampleKind, Samples, Traffic};
use std::time::Duration;

fn traffic(messages: u128, size: usize) -> Option<Traffic> {
    Some(Traffic { bytes: messages * size as u128, messages })
}

pub fn sample_kind(pattern: Pattern, op: Op) -> SampleKind {
    match pattern {
        _ if pattern.is_stream() => SampleKind::Window,
        _ if pattern.is_one_at_a_time() => SampleKind::Operation,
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
        round.warm_up_share = step.warm_up as f64 / step.samples as f64;
    }
    round
}

/// `timings` are in the order of the ranks. `links_alike` unless only some of them share a host.
pub fn all_ranks(work: &Work, mut timings: Vec<all_ranks::Timing>, links_alike: bool) -> Round {
    let extremes = timings[0].extremes.take().expect("rank 0 is the root of the reduction");
    let own_nanos = Vec::from_iter(timings.iter().map(|timing| timing.own_nanos));
    let iterations = extremes.slowest.count();
    let divisor = if let Work::Exchange(exchange) = work { exchange.pattern.divisor() } else { 1 };
    let mean = |nanos: u64| nanos as f64 * 1e3 / (iterations * divisor) as f64;
    let mut round = Round::new(extremes.slowest.clone());
    round.rank_mean_picos = own_nanos.iter().copied().map(mean).collect();
    match work {
        Work::Collective(operation) => {
            let late = late_rank(operation, &extremes, &own_nanos, links_alike);
            round.late_rank = late.map(|rank| rank as u32);
            match operation.method {
                // Algorithm bandwidth is the call's volume over the iterations' times.
                Method::CommonStart => {
                    let moves_data = operation.call.collective != Collective::Barrier;
                    round.traffic =
                        traffic(iterations.into(), work.volume()).filter(|_| moves_data);
                    round.elapsed = Duration::from_nanos((round.samples.sum_picos() / 1000) as u64);
                    round.late_starts = Some(extremes.times_started_late.iter().sum());
                    let errors = timings.iter().filter_map(|timing| timing.clock_error_nanos);
                    round.clock_error_picos = errors.reduce(f64::max).map(|nanos| nanos * 1e3);
                }
                // nccl-tests divides by the mean of the ranks' times. On a stream, all ranks end together.
                Method::Queued => {
                    round.traffic = traffic(iterations.into(), work.volume());
                    round.elapsed = Duration::from_nanos(
                        own_nanos.iter().sum::<u64>() / own_nanos.len() as u64,
                    );
                    round.late_rank = None;
                }
                Method::AfterBarrier => {}
                Method::NonBlocking(formula) => add_overlap(&mut round, formula, &timings, mean),
            }
        }
        // IMB divides by the longest of the ranks' total times. IMB-MPI1 counts what one rank sends
        // and receives, and IMB-P2P what all ranks send.
        Work::Exchange(exchange) => {
            let counted = if exchange.pattern.counts_whole_job() { exchange.ranks } else { 2 };
            let messages = u128::from(iterations) * (counted * exchange.pattern.messages()) as u128;
            round.traffic = traffic(messages, exchange.size);
            round.elapsed = Duration::from_nanos(own_nanos.iter().copied().max().unwrap_or(0));
        }
    }
    round
}

/// OSU averages each time over the ranks. IMB takes all three from the rank that took longest overall.
fn add_overlap(
    round: &mut Round,
    formula: OverlapFormula,
    timings: &[all_ranks::Timing],
    mean: impl Fn(u64) -> f64,
) {
    let times = timings.iter().filter_map(|timing| {
        let with = timing.overlapped?;
        Some([timing.own_nanos, with.compute_nanos, with.overall_nanos].map(&mean))
    });
    let [pure, compute, overall] = match formula {
        OverlapFormula::Osu => {
            let sum = |index: usize| times.clone().map(|times| times[index]).sum::<f64>();
            [0, 1, 2].map(|index| sum(index) / timings.len() as f64)
        }
        OverlapFormula::Imb => times.max_by(|a, b| a[2].total_cmp(&b[2])).unwrap_or_default(),
    };
    if formula == OverlapFormula::Imb {
        round.rank_mean_picos = vec![pure];
    }
    let whole = if formula == OverlapFormula::Imb { pure.max(compute) } else { pure };
    let hidden_share = ((pure + compute - overall) / whole).clamp(0.0, 1.0);
    round.overlap = Some(Overlap { overall_picos: overall, compute_picos: compute, hidden_share });
}
