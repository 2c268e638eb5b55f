//! How far apart two sides can be by chance. All values are costs: see [`Metric::cost`].
//!
//! Noise has a part that all series of a run share, which pooling cannot estimate any better,
//! and a part that is each series' own, which it can. They get separate quantiles.

use statrs::statistics::Statistics;

use super::design::Unit;
use crate::history::Metric;
use crate::stats::{FALSE_ALARM_RATE, LEAST_POOLED, StudentBounds, Variance, median, normal_bound};

/// Each tail of a series' own 90% interval.
const INTERVAL_TAIL: f64 = 0.05;

/// One figure of one series, on both sides.
pub(super) struct Observed {
    /// Each unit's mean, or `None` where it lacks the series.
    by_unit: [Vec<Option<f64>>; 2],
    pub means: [f64; 2],
    pub counts: [f64; 2],
    /// Between units.
    variance: Variance,
    /// What the difference gains in variance where one side's units have fewer repeats.
    unevenness: f64,
}

impl Observed {
    pub fn of(units: &[Vec<Unit>; 2], series: [usize; 2], metric: Metric) -> Option<Self> {
        let costs = [0, 1].map(|side| {
            let of =
                |unit: &Unit| unit.iter().filter_map(|r| r.cost(series[side], metric)).collect();
            units[side].iter().map(of).collect::<Vec<Vec<f64>>>()
        });
        let by_unit = costs.each_ref().map(|units| {
            units.iter().map(|runs| (!runs.is_empty()).then(|| runs.mean())).collect::<Vec<_>>()
        });
        let present = by_unit.each_ref().map(|means| present(means.iter().copied()));
        let counts = present.each_ref().map(|means| means.len() as f64);
        let repeats = Variance::within(costs.iter().flatten().map(Vec::as_slice));
        let thinness = costs.each_ref().map(|units| {
            units.iter().filter(|runs| !runs.is_empty()).map(|runs| 1.0 / runs.len() as f64).mean()
        });
        let thinner = usize::from(thinness[1] > thinness[0]);
        (counts[0] > 0.0 && counts[1] > 0.0).then(|| Self {
            means: present.each_ref().map(|means| means.mean()),
            variance: Variance::within(present.iter().map(Vec::as_slice)),
            unevenness: repeats.value * (thinness[0] - thinness[1]).abs() / counts[thinner],
            by_unit,
            counts,
        })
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

    /// The variance between units once each unit's shared offset is taken out.
    fn own_variance(&self, shared: &[Vec<f64>; 2]) -> Variance {
        let rest = [0, 1].map(|side| {
            let units = self.by_unit[side].iter().zip(&shared[side]);
            present(units.map(|(cost, offset)| Some((*cost)? - offset)))
        });
        Variance::within(rest.iter().map(Vec::as_slice))
    }
}

fn present(values: impl Iterator<Item = Option<f64>>) -> Vec<f64> {
    values.flatten().filter(|value| value.is_finite()).collect()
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
        let pooled = self.pooled_alarms(family);
        let margins = |(figure, pooled): (&&Observed, f64)| {
            let Variance { value, freedom } = figure.variance;
            let widen = |error: f64| error.hypot(figure.unevenness.sqrt());
            let moderated = figure.variance.pooled_with(typical);
            let error = widen(figure.error(moderated.value));
            let alone = self.bounds.get(freedom, self.per_figure) * widen(figure.error(value));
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

    fn pooled_alarms(&mut self, family: &[&Observed]) -> Vec<f64> {
        if family.len() < LEAST_POOLED {
            return vec![f64::INFINITY; family.len()];
        }
        let offsets = shared_offsets(family);
        let known = offsets.each_ref().map(|side| present(side.iter().copied().map(Some)));
        let shared = Variance::within(known.iter().map(Vec::as_slice));
        let shared_bound = self.bounds.get(shared.freedom, self.per_family);
        let own: Vec<Variance> =
            family.iter().map(|figure| figure.own_variance(&offsets)).collect();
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
        let offset = |unit: usize| {
            median(family.iter().filter_map(|f| Some(f.by_unit[side][unit]? - f.means[side])))
        };
        (0..family[0].by_unit[side].len()).map(offset).collect()
    })
}

/// The skewness of one unit, over all series.
fn skewness(family: &[&Observed], typical: Variance) -> f64 {
    let (mut cubes, mut weight) = (0.0, 0.0);
    for (figure, side) in family.iter().flat_map(|figure| [(figure, 0), (figure, 1)]) {
        let count = figure.counts[side];
        if count >= 3.0 {
            let noise = figure.variance.pooled_with(typical).value.sqrt();
            let costs = figure.by_unit[side].iter().flatten();
            cubes += costs.map(|cost| ((cost - figure.means[side]) / noise).powi(3)).sum::<f64>();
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
