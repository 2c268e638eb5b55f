//! A long measurement, cut into intervals of equal length, in memory that does not grow.

use std::collections::VecDeque;
use std::time::Duration;

use crate::formulas::tidy;
use crate::{Round, Row, Samples, Series, Traffic};

/// Takes one series' steps, each a short run of its timed loop, and gives a row for each interval.
#[derive(Debug)]
pub struct Intervals {
    length: Duration,
    /// How many have been taken.
    taken: u32,
    /// Those that follow. One in which nothing was timed is `None`.
    open: VecDeque<Option<Round>>,
    total: Option<Round>,
}

impl Intervals {
    /// The first interval starts at time zero.
    pub fn new(length: Duration) -> Self {
        Self { length, taken: 0, open: VecDeque::new(), total: None }
    }

    /// Adds a step that began at `start` and was meant to last for `planned`.
    ///
    /// Its samples go to the interval that it was planned for. Its traffic is spread over the time
    /// that it really took, so a link that stalls shows in every interval of the stall.
    pub fn add(&mut self, start: Duration, planned: Duration, step: Round) {
        let step = with_warm_up(step, self.length);
        let (length, time) = (self.length.as_secs_f64(), step.elapsed);
        let index = |time: Duration| (time.as_secs_f64() / length) as u32;
        let rest = Round { elapsed: Duration::ZERO, traffic: None, ..step.clone() };
        self.add_to(index(start + planned.min(time) / 2), &rest);
        for index in index(start)..=index(start + time) {
            let (from, to) = (self.length * index, self.length * (index + 1));
            let elapsed = to.min(start + time).saturating_sub(from.max(start));
            let traffic = step.traffic.map(|all| scaled(all, elapsed.div_duration_f64(time)));
            self.add_to(index, &Round { elapsed, traffic, ..Round::new(Samples::default()) });
        }
        absorb(&mut self.total, &step);
    }

    fn add_to(&mut self, index: u32, part: &Round) {
        let place = index.saturating_sub(self.taken) as usize;
        self.open.resize(self.open.len().max(place + 1), None);
        absorb(&mut self.open[place], part);
    }

    /// The row of the next interval. It has no figures if nothing was timed.
    pub fn take(&mut self, series: &Series) -> Row {
        self.taken += 1;
        let mut row = Row::of(series, self.open.pop_front().flatten().as_slice());
        row.time_s = Some((self.length * self.taken).as_secs_f64());
        // A message that is under way at an interval's end counts partly in each.
        let from_bytes = |mb_s: f64| tidy(mb_s * 1e6 / series.size_bytes as f64);
        row.messages_per_s = row.bandwidth_mb_s.and_then(from_bytes).or(row.messages_per_s);
        row
    }

    /// All steps as one round.
    pub fn total(self) -> Option<Round> {
        self.total
    }
}

/// A stall must show even if it came during a step's warm-up. A quick warm-up must not: a link with
/// a token bucket spends there what it saved up between the steps.
fn with_warm_up(mut step: Round, interval: Duration) -> Round {
    let at_timed_rate = step.elapsed.mul_f64(1.0 + step.warm_up_share);
    let whole = step.loop_time.unwrap_or_default().max(at_timed_rate);
    let untimed = whole - step.elapsed;
    let usual = Duration::from_nanos(step.samples.mean_picos().unwrap_or(0.0) as u64 / 1000);
    if step.traffic.is_none() && untimed > interval / 2 + 2 * usual {
        let picos = u64::try_from(untimed.as_nanos() * 1000).unwrap_or(u64::MAX);
        step.samples.merge(&Samples::from_iter([picos]));
    }
    step.traffic = step.traffic.map(|timed| scaled(timed, 1.0 + step.warm_up_share));
    // A port's bytes may be those of several links.
    Round { elapsed: whole, port_bytes: Vec::new(), ..step }
}

fn scaled(traffic: Traffic, factor: f64) -> Traffic {
    let [bytes, messages] =
        [traffic.bytes, traffic.messages].map(|count| (count as f64 * factor).round() as u128);
    Traffic { bytes, messages }
}

fn absorb(into: &mut Option<Round>, part: &Round) {
    let Some(round) = into else { return *into = Some(part.clone()) };
    let weights = [&round.samples, &part.samples].map(|samples| samples.count() as f64);
    round.cpu_share = either(round.cpu_share, part.cpu_share, |old, new| {
        (old * weights[0] + new * weights[1]) / (weights[0] + weights[1]).max(1.0)
    });
    round.samples.merge(&part.samples);
    round.elapsed += part.elapsed;
    round.traffic = either(round.traffic, part.traffic, |old, new| Traffic {
        bytes: old.bytes + new.bytes,
        messages: old.messages + new.messages,
    });
    round.lost = either(round.lost, part.lost, u64::saturating_add);
    round.count(&part.counters);
}

fn either<T: Copy>(one: Option<T>, other: Option<T>, both: impl Fn(T, T) -> T) -> Option<T> {
    one.into_iter().chain(other).reduce(both)
}
