//! Each test's formula: from the ranks' outcomes to one round.

use crate::catalog::{Style, Test};
use crate::protocol::pair::{Op, Outcome, Pattern, Step, Timing};
use fabbench_results::{Round, SampleKind, Samples, Traffic};
use std::time::Duration;

pub fn sample_kind(pattern: Pattern, op: Op) -> SampleKind {
    match pattern {
        _ if pattern.is_stream() => SampleKind::Window,
        _ if pattern.halves(op) => SampleKind::HalfRoundTrip,
        _ => SampleKind::RoundTrip,
    }
}

/// The first outcome must be that of the root of the leaders' tree.
pub fn round(test: &Test, op: Op, step: &Step, outcomes: &[Outcome]) -> Round {
    let timings: Vec<&Timing> =
        outcomes.iter().filter_map(|outcome| outcome.timing.as_ref()).collect();
    let mut round = Round::new(Samples::default());
    timings.iter().for_each(|timing| round.samples.merge(&timing.samples));
    outcomes.iter().for_each(|outcome| outcome.costs.add_to(&mut round));
    round.elapsed = if test.pattern.is_stream() && test.style != Style::Osu {
        timings.first().map_or(Duration::ZERO, |root| root.until_all)
    } else {
        timings.iter().map(|timing| timing.elapsed).sum::<Duration>() / timings.len().max(1) as u32
    };
    round.started -= round.elapsed;
    round.lost = outcomes.iter().filter_map(|outcome| outcome.lost).reduce(|sum, lost| sum + lost);

    // IMB gives a bandwidth for its latency tests too: the size over a sample.
    if test.pattern.is_stream() || test.style == Style::Imb {
        let directions =
            if test.pattern == Pattern::TwoWay || test.pattern.halves(op) { 2 } else { 1 };
        let sent =
            u128::from(step.samples) * u128::from(step.window) * directions * timings.len() as u128;
        let messages = sent
            .saturating_sub(round.lost.filter(|_| test.pattern.is_stream()).unwrap_or(0).into());
        round.traffic = Some(Traffic { bytes: messages * step.size as u128, messages });
    }
    round
}
