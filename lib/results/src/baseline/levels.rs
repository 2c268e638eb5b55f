//! How far one figure must move before the move counts. All values are costs.

use std::collections::BTreeMap;

use statrs::statistics::Statistics;

use super::segments::{Boundary, Segments};
use super::{ANCHOR_NIGHTS, Column, LARGE_CHANGE, MANY_NIGHTS, Point, Timeline};
use crate::compare::{SERIOUS, TAIL_ALLOWANCE};
use crate::history::Metric;
use crate::stats::{
    FALSE_ALARM_RATE, LEAST_POOLED, LEAST_VARIANCE, Variance, median, robust_noise, student_bound,
};

/// What the figures of one test say about the noise of any one of them.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Prior {
    /// From [`robust_noise`], and how many nights it is worth.
    robust: Variance,
    /// About the levels, without spikes.
    within_levels: Variance,
}

impl Prior {
    pub(super) fn of_one(costs: &[f64]) -> Option<Self> {
        let noise = robust_noise(costs)?;
        let robust = Variance { value: noise * noise, freedom: 1.0 };
        Some(Self { robust, within_levels: Segments::candidates(costs, noise).variance() })
    }

    pub(super) fn of_many(all: &[Self]) -> Option<Self> {
        const WORTH_IN_NIGHTS: f64 = 6.0;
        let value = median(all.iter().map(|one| one.robust.value));
        let within_levels = Vec::from_iter(all.iter().map(|one| one.within_levels));
        (all.len() >= LEAST_POOLED).then(|| Self {
            robust: Variance { value, freedom: WORTH_IN_NIGHTS },
            within_levels: Variance::typical(&within_levels),
        })
    }
}

/// The sizes that matter for one figure.
pub(crate) struct Scale<'a> {
    timeline: &'a Timeline,
    prior: Prior,
    /// The noise of one night, whatever bad nights the history has. Zero if it is unknown.
    pub noise: f64,
    /// The smallest changes that matter, for the better and for the worse.
    pub thresholds: [f64; 2],
    /// The change that the tool's last printed digit makes.
    pub rounding: f64,
    /// For each point, its boot.
    pub boots: Vec<u64>,
    pub reboots: Reboots,
}

/// What is known about how far a reboot alone moves a figure.
#[derive(Clone, Copy)]
pub(crate) enum Reboots {
    /// Boots are so short that their noise is part of the nights' noise.
    Nightly,
    Few,
    /// There have been enough to tell that they stay below this.
    Below(f64),
}

impl<'a> Scale<'a> {
    pub fn of(timeline: &'a Timeline, column: &Column) -> Self {
        let (costs, metric) = (column.costs(), column.metric);
        let prior = timeline.prior(column);
        let own = robust_noise(&costs).map_or(Variance::default(), |noise| Variance {
            value: noise * noise,
            freedom: (costs.len() - 1) as f64,
        });
        let latest = metric.value(costs[costs.len() - 1]);
        let resolution = timeline.history.series[column.series].resolution(metric, latest);
        let boots = timeline.boots(column);
        let accepted = column.points.iter().rposition(|point| point.accepted).unwrap_or(0);
        let noise = own.pooled_with(prior.robust).value.sqrt();
        let software = column.points.iter().map(|point| software(timeline, point));
        Self {
            timeline,
            prior,
            noise: without_erratic(noise, &costs[accepted..], prior.robust.value.sqrt()),
            thresholds: metric.least_changes(timeline.threshold_pct, column.secondary),
            rounding: (resolution / latest).ln_1p().min(1.0),
            reboots: Reboots::of(&boots, software, &costs),
            boots,
        }
    }

    /// How far a reboot between two points may move the figure without being a regression.
    pub fn reboot_allowance(&self, before: &Point, after: &Point) -> f64 {
        match self.reboots {
            _ if software(self.timeline, before) != software(self.timeline, after) => 0.0,
            Reboots::Below(bound) => bound,
            Reboots::Few => LARGE_CHANGE,
            Reboots::Nightly => 0.0,
        }
    }

    /// Splits some of a column's points, given by position, into levels that really differ.
    ///
    /// Also returns how far noise alone may move one night, anywhere in the history.
    pub fn split(&self, column: &Column, chosen: &[usize]) -> (Segments, f64) {
        let costs = Vec::from_iter(chosen.iter().map(|at| column.points[*at].cost));
        let noise = robust_noise(&costs).unwrap_or(0.0).max(LEAST_VARIANCE.sqrt());
        let mut segments = Segments::candidates(&costs, noise);
        if segments.levels().count() == 1 {
            return (segments, f64::INFINITY);
        }
        let variance = segments.variance().pooled_with(self.prior.within_levels);
        let places = self.timeline.history.series.len() * column.points.len();
        let chance = FALSE_ALARM_RATE / LEVELS_CAUTION / places as f64;
        let by_chance = student_bound(variance.freedom, chance) * variance.value.sqrt();
        segments.keep(|&Boundary { at, change, error }| {
            let least = self.least_step(column, [chosen[at - 2], chosen[at + 1]], change);
            change.abs() >= least.max(by_chance * error + self.rounding)
        });
        (segments, by_chance)
    }

    /// The least change in this direction that counts between two points, whatever the noise.
    pub fn least_step(&self, column: &Column, [before, after]: [usize; 2], change: f64) -> f64 {
        let by_reboot = match self.boots[before] == self.boots[after] {
            true => 0.0,
            false => self.reboot_allowance(&column.points[before], &column.points[after]),
        };
        by_reboot.max(self.thresholds[usize::from(change > 0.0)])
    }

    /// The noise of similar figures, as far as this one's nights allow it. A few nights of skewed
    /// noise often look much steadier than they are.
    pub fn usual_noise(&self) -> f64 {
        self.prior.robust.value.sqrt().min(2.0 * self.noise)
    }

    /// A night that is this far from a level, for the better or the worse, is not noise.
    pub fn outlier_bounds(&self, column: &Column) -> [f64; 2] {
        const DEVIATIONS: f64 = 7.0;
        /// Large noise has a long tail, and cutting it off would make its next night an alarm.
        const DEVIATIONS_WITH_TAIL: f64 = 10.0;
        /// With fewer nights, bad ones can make up most of the estimate of noise.
        const LEAST_NIGHTS: usize = 6;
        let mut by_noise = DEVIATIONS * self.noise;
        let is_noisy = DEVIATIONS * self.prior.robust.value.sqrt() >= SERIOUS.ln();
        if is_noisy && column.points.len() >= MANY_NIGHTS {
            by_noise = by_noise.max(DEVIATIONS_WITH_TAIL * self.usual_noise());
        }
        if column.points.len() < LEAST_NIGHTS {
            by_noise = by_noise.min(LARGE_CHANGE);
        }
        if column.metric == Metric::P99 {
            by_noise = by_noise.max(TAIL_ALLOWANCE.ln());
        }
        let [better, worse] = self.thresholds.map(|least| least.max(by_noise + self.rounding));
        // One lucky boot must not become the baseline for all later ones.
        let by_reboot = match self.reboots {
            Reboots::Few if self.boots[0] != self.boots[self.boots.len() - 1] => LARGE_CHANGE,
            Reboots::Below(bound) => bound,
            _ => 0.0,
        };
        [better.max(by_reboot), worse]
    }
}

/// Levels get only this fraction of a report's chance of a false alarm.
const LEVELS_CAUTION: f64 = 8.0;

fn software(timeline: &Timeline, point: &Point) -> u64 {
    timeline.history.runs[point.run].setup.software
}

/// Replaces an estimate of noise that bad values of many different sizes have raised.
///
/// Real noise also shows in similar figures (`usual`), in the first values, or in the values that
/// are better than those. A link that has become erratic shows in none of them.
fn without_erratic(noise: f64, costs: &[f64], usual: f64) -> f64 {
    const MOST_RATIO: f64 = 3.0;
    /// The better half of steady values has about half of their spread.
    const WHOLE_IN_HALVES: f64 = 2.0;
    if costs.len() <= ANCHOR_NIGHTS || noise <= MOST_RATIO * usual {
        return noise;
    }
    let first = &costs[..ANCHOR_NIGHTS];
    let anchor = median(first.iter().copied());
    let better = Vec::from_iter(costs.iter().copied().filter(|cost| *cost <= anchor));
    let [first, better] = [first, &better].map(|costs| robust_noise(costs).unwrap_or(0.0));
    let of_good = usual.max(first).max(WHOLE_IN_HALVES * better);
    if noise > MOST_RATIO * of_good { of_good } else { noise }
}

impl Reboots {
    fn of(boots: &[u64], software: impl Iterator<Item = u64>, costs: &[f64]) -> Self {
        const LEAST_BOOTS: usize = 6;
        const DEVIATIONS: f64 = 5.0;
        let nights = Vec::from_iter(boots.iter().zip(software).zip(costs));
        let by_boot = nights.chunk_by(|a, b| a.0.0 == b.0.0);
        if 2 * by_boot.clone().count() > costs.len() {
            return Self::Nightly;
        }
        // Only boots of the same software show what a reboot alone does.
        let mut by_software = BTreeMap::<u64, Vec<f64>>::new();
        for boot in by_boot {
            let mean = boot.iter().map(|(_, cost)| **cost).mean();
            by_software.entry(boot[0].0.1).or_default().push(mean);
        }
        let means = by_software.into_values().max_by_key(Vec::len).unwrap_or_default();
        match robust_noise(&means).filter(|_| means.len() >= LEAST_BOOTS) {
            Some(noise) => Self::Below(DEVIATIONS * std::f64::consts::SQRT_2 * noise),
            None => Self::Few,
        }
    }
}
