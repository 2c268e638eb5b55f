//! From rounds to a row: the one place where figures are computed.

use serde::Serialize;

use crate::{Overlap, Round, Row, SampleKind, Samples, Series, catalog};

const PICOS_PER_MICRO: f64 = 1e6;
const BYTES_PER_MB: f64 = 1e6;
pub(crate) const MB_S_PER_GBIT_S: f64 = 125.0;

impl Row {
    /// Computes a series' figures over all its rounds.
    pub fn of(series: &Series, rounds: &[Round]) -> Self {
        let mut row = Self::named(series);
        row.rounds = Some(rounds.len() as u64);
        row.set_rank_figures(rounds);
        if series.rank_means_only {
            row.samples = Some(rounds.iter().map(|round| round.samples.count()).sum());
            row.mean_us = row.rank_avg_us;
        } else {
            row.lost = rounds.iter().filter_map(|round| round.lost).reduce(u64::saturating_add);
            row.set_times(rounds);
        }
        row.set_rates(series, rounds);
        row.set_overlap(rounds);
        row.spread_pct = spread_pct(series, rounds);
        row.late_starts = rounds.iter().filter_map(|round| round.late_starts).reduce(|a, b| a + b);
        let clock_errors = rounds.iter().filter_map(|round| round.clock_error_picos);
        row.clock_error_us = clock_errors.reduce(f64::max).map(|picos| (picos / 1e3).ceil() / 1e3);
        row.cpu_pct =
            weighted_mean(rounds, |round| round.cpu_share).and_then(|share| tidy(share * 100.0));
        row.counters = counter_growth(rounds);
        row
    }

    fn named(series: &Series) -> Self {
        let series = series.clone();
        Self {
            test: series.test,
            transport: series.transport,
            op: series.op,
            algorithm: series.algorithm,
            ranks: Some(series.ranks.into()),
            src: series.src,
            dst: series.dst,
            size_bytes: series.size_bytes,
            kernel: series.kernel,
            device: series.device,
            firmware: series.firmware,
            label: series.label,
            sample: Some(series.sample),
            window: series.window,
            method: series.conditions.describe(),
            conditions: series.conditions,
            memory: series.memory,
            in_flight: series.in_flight,
            verify: series.verify,
            tool: "fabbench".into(),
            ..Self::default()
        }
    }

    fn set_times(&mut self, rounds: &[Round]) {
        let all = merged(rounds.iter().map(|round| &round.samples));
        self.samples = Some(all.count());
        self.min_us = micros(all.min_picos());
        self.p50_us = micros(all.percentile_picos(50.0));
        self.mean_us = all.mean_picos().and_then(|picos| tidy(picos / PICOS_PER_MICRO));
        self.p99_us = micros(all.percentile_picos(99.0));
        self.p999_us = micros(all.percentile_picos(99.9));
        self.max_us = micros(all.max_picos());
        self.stdev_us = all.deviation_picos().and_then(|picos| tidy(picos / PICOS_PER_MICRO));
        let idle = merged(rounds.iter().filter_map(|round| round.idle.as_ref()));
        self.idle_p50_us = micros(idle.percentile_picos(50.0));
        self.slowdown =
            self.p50_us.zip(self.idle_p50_us).and_then(|(busy, idle)| tidy(busy / idle));
    }

    fn set_rates(&mut self, series: &Series, rounds: &[Round]) {
        let Some((mb_s, messages)) = rates(rounds) else { return };
        self.bandwidth_mb_s = tidy(mb_s);
        self.messages_per_s = tidy(messages);
        let each = rounds.chunks(1).filter_map(|round| Some(rates(round)?.0));
        self.peak_mb_s = each.reduce(f64::max).and_then(tidy);
        // Only a stream between hosts has a line rate, and with more ranks a port carries other pairs.
        let is_link = series.line_rate_gbit_s.is_some() && series.ranks == 2;
        self.port_data_pct = port_data_pct(rounds).filter(|_| is_link && self.lost.is_none());
        self.line_rate_pct =
            series.line_rate_gbit_s.and_then(|line| tidy(100.0 * mb_s / MB_S_PER_GBIT_S / line));
        self.bus_bandwidth_mb_s =
            bus_factor(&series.test, series.ranks).and_then(|factor| tidy(mb_s * factor));
    }

    fn set_overlap(&mut self, rounds: &[Round]) {
        let mean = |figure: fn(Overlap) -> f64| {
            weighted_mean(rounds, |round| round.overlap.map(figure)).and_then(tidy)
        };
        self.overall_us = mean(|overlap| overlap.overall_picos / PICOS_PER_MICRO);
        self.compute_us = mean(|overlap| overlap.compute_picos / PICOS_PER_MICRO);
        self.overlap_pct = mean(|overlap| overlap.hidden_share * 100.0);
    }

    fn set_rank_figures(&mut self, rounds: &[Round]) {
        let ranks = rounds.iter().map(|round| round.rank_mean_picos.len()).max().unwrap_or(0);
        let means: Vec<f64> = (0..ranks)
            .filter_map(|rank| weighted_mean(rounds, |r| r.rank_mean_picos.get(rank).copied()))
            .map(|picos| picos / PICOS_PER_MICRO)
            .collect();
        self.rank_avg_us = tidy(means.iter().sum::<f64>() / means.len() as f64);
        // IMB-NBC reports one rank's time, which shows nothing of the others'.
        if means.len() > 1 || self.ranks <= Some(1) {
            self.rank_min_us = means.iter().copied().reduce(f64::min).and_then(tidy);
            self.rank_max_us = means.iter().copied().reduce(f64::max).and_then(tidy);
        }
        let late = || rounds.iter().filter_map(|round| round.late_rank);
        self.late_rank = late()
            .find(|rank| 2 * late().filter(|other| other == rank).count() > rounds.len())
            .map(u64::from);
    }
}

/// What `run.json` keeps of one round.
#[derive(Serialize)]
pub(crate) struct RoundFigures {
    samples: u64,
    p50_us: Option<f64>,
    bandwidth_mb_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank_avg_us: Option<f64>,
}

impl RoundFigures {
    pub(crate) fn of(series: &Series, round: &Round) -> Self {
        let (means, only_means) = (&round.rank_mean_picos, series.rank_means_only);
        let average = means.iter().sum::<f64>() / means.len() as f64 / PICOS_PER_MICRO;
        Self {
            samples: round.samples.count(),
            p50_us: micros(round.samples.percentile_picos(50.0)).filter(|_| !only_means),
            rank_avg_us: tidy(average).filter(|_| only_means),
            bandwidth_mb_s: rates(std::slice::from_ref(round)).and_then(|(mb_s, _)| tidy(mb_s)),
        }
    }
}

/// Rounds to seven significant figures, so that files show no floating-point dust.
pub(crate) fn tidy(value: f64) -> Option<f64> {
    format!("{value:.6e}").parse().ok().filter(|value: &f64| value.is_finite())
}

fn merged<'a>(parts: impl Iterator<Item = &'a Samples>) -> Samples {
    let mut all = Samples::default();
    parts.for_each(|part| all.merge(part));
    all
}

fn micros(picos: Option<u64>) -> Option<f64> {
    tidy(picos? as f64 / PICOS_PER_MICRO)
}

/// MB and messages per second: all that arrived over all the time taken, not a mean of rates.
fn rates(rounds: &[Round]) -> Option<(f64, f64)> {
    let (mut bytes, mut messages, mut seconds) = (0.0, 0.0, 0.0);
    for round in rounds {
        let traffic = round.traffic?;
        bytes += traffic.bytes as f64;
        messages += traffic.messages as f64;
        seconds += round.elapsed.as_secs_f64();
    }
    (seconds > 0.0).then(|| (bytes / seconds / BYTES_PER_MB, messages / seconds))
}

/// Of the two ports, one that counted too little, or else the one that counted more.
fn port_data_pct(rounds: &[Round]) -> Option<f64> {
    let payload = |round: &Round| Some(round.traffic?.bytes as f64 * (1.0 + round.warm_up_share));
    let payload: f64 = rounds.iter().map(payload).sum::<Option<_>>()?;
    let counted = |port: usize| -> Option<f64> {
        rounds.iter().map(|round| Some(*round.port_bytes.get(port)? as f64)).sum()
    };
    let shares = || (0..2).filter_map(counted).map(|bytes| 100.0 * bytes / payload);
    let least = shares().reduce(f64::min).filter(|&percent| percent < 100.0);
    tidy(least.or(shares().reduce(f64::max))?)
}

fn spread_pct(series: &Series, rounds: &[Round]) -> Option<f64> {
    let main = |of: RoundFigures| match series.sample {
        SampleKind::Window => of.bandwidth_mb_s,
        _ => of.p50_us.or(of.rank_avg_us),
    };
    range_pct(&Vec::from_iter(rounds.iter().filter_map(|of| main(RoundFigures::of(series, of)))))
}

/// The range of several figures, over their mean.
pub(crate) fn range_pct(figures: &[f64]) -> Option<f64> {
    if figures.len() < 2 {
        return None;
    }
    let range =
        figures.iter().copied().reduce(f64::max)? - figures.iter().copied().reduce(f64::min)?;
    tidy(100.0 * range * figures.len() as f64 / figures.iter().sum::<f64>())
}

/// The mean of a figure over the rounds that have it, weighted by their sample counts.
fn weighted_mean(rounds: &[Round], figure: impl Fn(&Round) -> Option<f64>) -> Option<f64> {
    let (sum, weight) = (rounds.iter())
        .filter_map(|round| Some((figure(round)?, round.samples.count() as f64)))
        .fold((0.0, 0.0), |(sum, total), (value, weight)| (sum + value * weight, total + weight));
    (weight > 0.0).then(|| sum / weight)
}

fn counter_growth(rounds: &[Round]) -> String {
    let mut all = Round::new(Samples::default());
    rounds.iter().for_each(|round| all.count(&round.counters));
    let words = all.counters.iter().map(|(name, growth)| match growth {
        Some(0) => String::new(),
        Some(growth) => format!("{name}={growth}"),
        None => format!("{name}=unknown"),
    });
    crate::text::join(words, " ")
}

/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
fn bus_factor(test: &str, ranks: u32) -> Option<f64> {
    let remote_share = (f64::from(ranks) - 1.0) / f64::from(ranks);
    match catalog::collective_of(test)? {
        "allreduce" => Some(2.0 * remote_share),
        "bcast" | "reduce" => Some(1.0),
        "allgather" | "allgatherv" | "reduce-scatter" | "alltoall" | "alltoallv" | "gather"
        | "gatherv" | "scatter" | "scatterv" => Some(remote_share),
        _ => None,
    }
}
