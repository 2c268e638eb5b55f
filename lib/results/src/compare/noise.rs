//! How far apart two sides can be by chance. All values are logarithms, and higher is worse.
//!
//! Noise has a part that all series of a run share, which pooling cannot estimate any better,
//! and a part that is each series' own, which it can. They get separate quantiles.

use statrs::statistics::Statistics;

use super::design::Unit;
use crate::baseline::Baseline;
use crate::history::Entry;
use crate::stats::{FALSE_ALARM_RATE, LEAST_POOLED, StudentBounds, Variance, median, normal_bound};

/// Each tail of a series' own 90% interval.
const INTERVAL_TAIL: f64 = 0.05;

/// One figure of one series, on both sides.
pub(super) struct Observed {
    /// Each side's units by position, with their distance from the side's mean.
    deviations: [Vec<(u32, f32)>; 2],
    pub means: [f64; 2],
    pub counts: [f64; 2],
    /// Between units.
    variance: Variance,
    /// What the difference gains in variance where one side's units have fewer repeats.
    unevenness: f64,
}

impl Observed {
    /// `cost` gives the figure of one run of one side.
    pub fn of(units: &[Vec<Unit>; 2], cost: impl Fn(usize, &Entry) -> Option<f64>) -> Option<Self> {
        let costs = [0, 1].map(|side| {
            let of = |unit: &Unit| Vec::from_iter(unit.iter().filter_map(|run| cost(side, run)));
            Vec::from_iter(
                (0..).zip(units[side].iter().map(of)).filter(|(_, runs)| !runs.is_empty()),
            )
        });
        let over_units = |of: fn(&Vec<f64>) -> f64| {
            costs.each_ref().map(|units| units.iter().map(|(_, runs)| of(runs)).mean())
        };
        let (means, thinness) =
            (over_units(|runs| runs.mean()), over_units(|runs| 1.0 / runs.len() as f64));
        let deviations = [0, 1].map(|side| {
            Vec::from_iter(
                costs[side].iter().map(|(unit, runs)| (*unit, (runs.mean() - means[side]) as f32)),
            )
        });
        let counts = costs.each_ref().map(|units| units.len() as f64);
        let repeats = Variance::within(costs.iter().flatten().map(|(_, runs)| runs.as_slice()));
        let thinner = usize::from(thinness[1] > thinness[0]);
        (counts[0] > 0.0 && counts[1] > 0.0).then(|| Self {
            variance: variance(&deviations, |_, _| 0.0),
            unevenness: repeats.value * (thinness[0] - thinness[1]).abs() / counts[thinner],
            deviations,
            means,
            counts,
        })
    }

    /// The last night of a history, against its good nights.
    pub fn against(baseline: &Baseline) -> Self {
        let deviations = [baseline.deviations.clone(), Vec::new()];
        Self {
            variance: variance(&deviations, |_, _| 0.0),
            deviations,
            means: [baseline.level, baseline.latest],
            counts: [baseline.nights as f64, 1.0],
            unevenness: baseline.unevenness,
        }
    }

    pub fn change(&self) -> f64 {
        self.means[1] - self.means[0]
    }

    /// The standard error of the change, if one unit has this variance.
    fn error(&self, variance: f64) -> f64 {
        (variance * (1.0 / self.counts[0] + 1.0 / self.counts[1])).sqrt()
    }

    /// The skewness of the change, if one unit has this skewness.
    fn skewness(&self, of_unit: f64) -> f64 {
        of_unit * (self.counts[1].powi(-2) - self.counts[0].powi(-2)) / self.error(1.0).powi(3)
    }

    /// A variance of skewed values rests on their few large ones, so it is less sure than their
    /// number says. This takes the kurtosis of a gamma distribution.
    fn discounted(&self, variance: Variance, skewness_of_unit: f64) -> Variance {
        let half_kurtosis = 0.75 * self.skewness(skewness_of_unit).max(0.0).powi(2);
        Variance { freedom: (variance.freedom / (1.0 + half_kurtosis)).ceil(), ..variance }
    }
}

/// The variance between units, once each unit's `offset` is taken out.
fn variance(deviations: &[Vec<(u32, f32)>; 2], offset: impl Fn(usize, usize) -> f64) -> Variance {
    let rest = [0, 1].map(|side| {
        let units = deviations[side].iter();
        Vec::from_iter(units.map(|(unit, by)| f64::from(*by) - offset(side, *unit as usize)))
    });
    Variance::within(rest.iter().map(Vec::as_slice))
}

/// How uncertain one change is.
#[derive(Debug, Clone, Copy)]
pub(super) struct Margins {
    /// The standard deviation of one unit.
    pub noise: f64,
    /// The standard error of the change.
    pub error: f64,
    /// Half the width of the change's own 90% interval. Infinite if the noise is unknown.
    pub interval: f64,
    /// The changes for the better and for the worse that chance stays below in a whole report.
    pub alarm: [f64; 2],
}

/// Spends a report's chance of a false alarm.
pub(super) struct Budget {
    bounds: StudentBounds,
    per_figure: f64,
    per_family: f64,
}

impl Budget {
    pub fn new(figures: usize, families: usize) -> Self {
        // Half goes to the test on a series alone, and half to the pooled one.
        let share = |parts: usize| FALSE_ALARM_RATE / 2.0 / parts.max(1) as f64;
        Self {
            bounds: StudentBounds::default(),
            per_figure: share(figures),
            per_family: share(families * SHARED_CAUTION),
        }
    }

    /// How many standard errors raise an alarm when the noise is well known.
    pub fn errors_for_alarm(&self) -> f64 {
        normal_bound(self.per_figure)
    }

    /// The margins of figures whose noise is alike, in their order.
    pub fn margins(&mut self, family: &[&Observed]) -> Vec<Margins> {
        let totals: Vec<Variance> = family.iter().map(|figure| figure.variance).collect();
        let typical = Variance::typical(&totals);
        let skewness = skewness(family, typical);
        let pooled = self.pooled_alarms(family, skewness);
        let margins = |(figure, pooled): (&&Observed, f64)| {
            let Variance { value, freedom } = figure.variance;
            let widen = |error: f64| error.hypot(figure.unevenness.sqrt());
            let moderated = figure.variance.pooled_with(typical);
            let error = widen(figure.error(moderated.value));
            let worth = figure.discounted(figure.variance, skewness).freedom;
            let alone = self.bounds.get(worth, self.per_figure) * widen(figure.error(value));
            // Series share noise, so pooling is worth less than its degrees of freedom say.
            let interval =
                self.bounds.get(moderated.freedom.min(2.0 * freedom), INTERVAL_TAIL) * error;
            let known = |margin: f64| if freedom > 0.0 { margin } else { f64::INFINITY };
            let (alarm, skew) = (known(alone.min(pooled)), figure.skewness(skewness));
            let stretch = |skew: f64| tail_stretch(self.errors_for_alarm(), skew);
            Margins {
                noise: moderated.value.sqrt(),
                error,
                interval: known(interval),
                alarm: [alarm * stretch(-skew), alarm * stretch(skew)],
            }
        };
        family.iter().zip(pooled).map(margins).collect()
    }

    fn pooled_alarms(&mut self, family: &[&Observed], skewness: f64) -> Vec<f64> {
        if family.len() < LEAST_POOLED {
            return vec![f64::INFINITY; family.len()];
        }
        let offsets = shared_offsets(family);
        let known = offsets
            .each_ref()
            .map(|side| Vec::from_iter(side.iter().copied().filter(|by| by.is_finite())));
        let shared = Variance::within(known.iter().map(Vec::as_slice));
        let shared_bound = self.bounds.get(shared.freedom, self.per_family);
        let own: Vec<Variance> = family
            .iter()
            .map(|f| {
                f.discounted(variance(&f.deviations, |side, unit| offsets[side][unit]), skewness)
            })
            .collect();
        let typical = Variance::typical(&own);
        let alarm = |(figure, own): (&&Observed, Variance)| {
            let own = own.pooled_with(typical);
            let own_error = figure.error(own.value).hypot(figure.unevenness.sqrt());
            (shared_bound * figure.error(shared.value))
                .hypot(self.bounds.get(own.freedom, self.per_figure) * own_error)
        };
        family.iter().zip(own).map(alarm).collect()
    }
}

/// Shared noise that happens to look small lets every series of the family try its luck, so it
/// gets a stricter quantile than one test would. Set by the simulations in the tests.
const SHARED_CAUTION: usize = 4;

/// How far each unit lies from its side's mean, in the median over all series.
fn shared_offsets(family: &[&Observed]) -> [Vec<f64>; 2] {
    [0, 1].map(|side| {
        let mut by_unit = Vec::<Vec<f32>>::new();
        for &(unit, by) in family.iter().flat_map(|figure| &figure.deviations[side]) {
            by_unit.resize(by_unit.len().max(unit as usize + 1), Vec::new());
            by_unit[unit as usize].push(by);
        }
        by_unit.into_iter().map(|all| median(all.into_iter().map(f64::from))).collect()
    })
}

/// The skewness of one unit, over all series.
fn skewness(family: &[&Observed], typical: Variance) -> f64 {
    let (mut cubes, mut weight) = (0.0, 0.0);
    for (figure, side) in family.iter().flat_map(|figure| [(figure, 0), (figure, 1)]) {
        let count = figure.deviations[side].len() as f64;
        if count >= 3.0 {
            let noise = figure.variance.pooled_with(typical).value.sqrt();
            let deviations = figure.deviations[side].iter();
            cubes += deviations.map(|(_, by)| (f64::from(*by) / noise).powi(3)).sum::<f64>();
            weight += (count - 1.0) * (count - 2.0) / count;
        }
    }
    if weight > 0.0 { cubes / weight } else { 0.0 }
}

/// How much further out a skewed quantile lies than the normal one (Wilson and Hilferty).
///
/// One night against a long history has the whole skew of one night's noise.
fn tail_stretch(normal: f64, skewness: f64) -> f64 {
    if skewness < 0.01 {
        return 1.0;
    }
    let sixth = skewness.min(3.0) / 6.0;
    (((1.0 + sixth * (normal - sixth)).powi(3) - 1.0) / (3.0 * sixth * normal)).max(1.0)
}
