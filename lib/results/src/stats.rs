//! Statistics that `compare` and `trend` share. Values are logarithms of figures.

use std::collections::HashMap;

use statrs::distribution::{ContinuousCDF, Normal, StudentsT};
use statrs::function::gamma::digamma;
use statrs::statistics::Statistics;

/// The chance of a false alarm that a whole report is designed for.
pub(crate) const FALSE_ALARM_RATE: f64 = 0.005;
/// No figure is taken to be steadier than a histogram's resolution.
pub(crate) const LEAST_VARIANCE: f64 = 1e-6;
/// Fewer series than this tell nothing about each other's noise.
pub(crate) const LEAST_POOLED: usize = 8;

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(&mut Vec::from_iter(values), 0.5)
}

/// Interpolates between the two nearest values. Not a number if there are none.
fn quantile(values: &mut [f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let place = share * last as f64;
    let (_, low, above) = values.select_nth_unstable_by(place as usize, f64::total_cmp);
    let high = above.iter().copied().reduce(f64::min).unwrap_or(*low);
    *low + (high - *low) * place.fract()
}

/// The standard deviation of one value of a sequence, whatever steps and spikes the sequence has.
///
/// The median step between neighbours is right for a steady sequence. Where a link flips between
/// two levels, most steps are large. Then the nearby pairs that are on one level are used: at
/// least a quarter of all nearby pairs are. Where it drifts, all steps are large, but alike.
pub(crate) fn robust_noise(values: &[f64]) -> Option<f64> {
    const MEDIAN_STEP_IN_DEVIATIONS: f64 = 0.9539;
    const ONE_LEVEL_IN_QUARTILES: f64 = 8.0;
    const MARGIN: f64 = 1.25;
    const DRIFT_MARGIN: f64 = 1.5;
    const VALUES_TO_SEE_DRIFT: usize = 6;
    const ENOUGH_VALUES: usize = 120;
    let values = &values[values.len().saturating_sub(ENOUGH_VALUES)..];
    let steps = |lag: usize| values.iter().zip(values.iter().skip(lag)).map(|(a, b)| (a - b).abs());
    let mut nearby = Vec::from_iter((1..=4).flat_map(steps));
    let limit = ONE_LEVEL_IN_QUARTILES * quantile(&mut nearby, 0.25);
    nearby.retain(|step| *step <= limit);
    let step = median(steps(1)).min(MARGIN * quantile(&mut nearby, 0.5));
    let bends = values.windows(3).map(|three| (three[0] - 2.0 * three[1] + three[2]).abs());
    let without_drift = match values.len() >= VALUES_TO_SEE_DRIFT {
        // A difference of two steps has three times the variance of a step.
        true => DRIFT_MARGIN * median(bends) / 3f64.sqrt(),
        false => f64::INFINITY,
    };
    (values.len() > 1).then_some(step.min(without_drift) / MEDIAN_STEP_IN_DEVIATIONS)
}

/// The normal deviate that is exceeded with this chance.
pub(crate) fn normal_bound(chance: f64) -> f64 {
    -Normal::standard().inverse_cdf(chance)
}

/// The value of Student's t that is exceeded with this chance.
pub(crate) fn student_bound(freedom: f64, chance: f64) -> f64 {
    StudentsT::new(0.0, 1.0, freedom).map_or(f64::INFINITY, |t| -t.inverse_cdf(chance))
}

/// Student's t quantiles, remembered because thousands of series ask for the same few.
#[derive(Default)]
pub(crate) struct StudentBounds(HashMap<(u64, u64), f64>);

impl StudentBounds {
    /// The value that is exceeded with this chance.
    pub fn get(&mut self, freedom: f64, chance: f64) -> f64 {
        let key = (freedom.to_bits(), chance.to_bits());
        *self.0.entry(key).or_insert_with(|| student_bound(freedom, chance))
    }
}

/// A variance and the degrees of freedom behind it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Variance {
    pub value: f64,
    pub freedom: f64,
}

impl Variance {
    /// The variance about each group's own mean.
    pub fn within<'a>(groups: impl IntoIterator<Item = &'a [f64]>) -> Self {
        let (mut squares, mut freedom) = (0.0, 0.0);
        for group in groups.into_iter().filter(|group| group.len() > 1) {
            squares += group.variance() * (group.len() - 1) as f64;
            freedom += (group.len() - 1) as f64;
        }
        Self::of(squares, freedom)
    }

    /// From a sum of squared distances.
    pub fn of(squares: f64, freedom: f64) -> Self {
        Self {
            value: if freedom > 0.0 { (squares / freedom).max(LEAST_VARIANCE) } else { 0.0 },
            freedom,
        }
    }

    /// What the variances of similar series say about any one of them.
    ///
    /// This is the prior of an empirical Bayes moderated t-test, fitted by moments: the more
    /// alike the series are, the more degrees of freedom it is worth.
    pub fn typical(all: &[Self]) -> Self {
        const MOST_FREEDOM: u32 = 30;
        let known: Vec<&Self> = all.iter().filter(|variance| variance.freedom > 0.0).collect();
        if known.len() < LEAST_POOLED {
            return Self::default();
        }
        let logs: Vec<f64> = known.iter().map(|v| v.value.ln() - log_bias(v.freedom)).collect();
        let by_chance = known.iter().map(|variance| log_scatter(variance.freedom)).mean();
        let unexplained = (&logs).variance() - by_chance;
        let most = MOST_FREEDOM.min(known.len() as u32);
        let fits = |freedom: &f64| log_scatter(*freedom) >= unexplained;
        match (1..=most).rev().map(f64::from).find(fits) {
            Some(freedom) => Self { value: (logs.mean() + log_bias(freedom)).exp(), freedom },
            None => Self::default(),
        }
    }

    /// Both estimates, weighted by their degrees of freedom.
    pub fn pooled_with(self, other: Self) -> Self {
        let freedom = self.freedom + other.freedom;
        let squares = self.value * self.freedom + other.value * other.freedom;
        Self { value: squares / freedom.max(1.0), freedom }
    }
}

/// The mean error in the logarithm of a sample variance.
fn log_bias(freedom: f64) -> f64 {
    digamma(freedom / 2.0) - (freedom / 2.0).ln()
}

/// The variance of the logarithm of a sample variance: the derivative of digamma.
fn log_scatter(freedom: f64) -> f64 {
    const STEP: f64 = 1e-4;
    (digamma(freedom / 2.0 + STEP) - digamma(freedom / 2.0 - STEP)) / (2.0 * STEP)
}
