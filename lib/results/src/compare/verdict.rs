//! From a change and its margins to a verdict.

use std::cmp::Ordering;

use serde::Serialize;

use super::Figure;
use super::noise::{Margins, Observed};
use crate::baseline::{Baseline, LARGE_CHANGE, MANY_NIGHTS};
use crate::history::Metric;

/// Where noise is unknown, a figure must be this many times worse or better for a verdict.
pub const ALLOWANCE: f64 = 1.5;
/// The same for p99, which differs far more between runs.
pub const TAIL_ALLOWANCE: f64 = 3.0;
/// A slowdown by this factor must not pass, even if noise keeps it from being a regression.
pub const SERIOUS: f64 = 1.25;
/// A history's nights often show less noise than there is. This adds to the limit for one night
/// where that is small. Set by the simulations in the tests.
const MARGIN_IN_THRESHOLDS: f64 = 2.0 / 3.0;
/// Units a side from which noise can be estimated well enough.
const UNITS_TO_ESTIMATE: u64 = 5;

/// What became of a figure or a series.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// Worse by at least the threshold, and by more than noise explains.
    Regressed,
    /// Better by at least the threshold, and by more than noise explains.
    Improved,
    /// The noise hides whether it changed by the threshold.
    Inconclusive,
    /// Its whole interval lies within the threshold.
    Unchanged,
}

/// One figure of a series, compared. Percentages are changes of the value from the baseline.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct FigureChange {
    /// Which figure.
    pub metric: Metric,
    /// The baseline's geometric mean.
    pub base: f64,
    /// The new side's geometric mean.
    pub new: f64,
    /// The change.
    pub change_pct: f64,
    /// Its 90% interval, where the noise is known.
    pub interval_pct: Option<[f64; 2]>,
    /// The change at which it would be called regressed.
    pub alarm_pct: f64,
    /// The verdict.
    pub verdict: Verdict,
    /// Whether it is inconclusive, but so much worse that the report cannot pass.
    pub suspect: bool,
    /// Whether it is a mean beside a median, or p99.9: only a very large change in it counts.
    pub secondary: bool,
    /// If inconclusive, about how many independent runs a side would settle it.
    pub repeats_needed: Option<u64>,
}

impl FigureChange {
    /// How many times worse it has become. Below one if it is better.
    pub fn slowdown(&self) -> f64 {
        (self.metric.cost(self.new) - self.metric.cost(self.base)).exp()
    }

    /// Orders by slowdown, with medians and bandwidths above tails.
    pub fn severity_cmp(&self, other: &Self) -> Ordering {
        let is_main = |figure: &Self| !figure.secondary && figure.metric != Metric::P99;
        is_main(self).cmp(&is_main(other)).then(self.slowdown().total_cmp(&other.slowdown()))
    }
}

/// What is known about the noise between the sides.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Noise {
    Unknown,
    BetweenRuns,
    BetweenNights,
}

/// What all figures of a report are judged by.
pub(super) struct Judge {
    threshold_pct: f64,
    errors_for_alarm: f64,
    noise: Noise,
    /// Whether both sides hold the very same figures.
    identical: bool,
    /// Whether most of last night's regressions are gone. The few that seem to last are then noise,
    /// unless they raise an alarm by themselves.
    repaired: bool,
}

impl Judge {
    pub fn new(
        figures: &[(&Figure, Margins)],
        errors_for_alarm: f64,
        noise: Noise,
        threshold_pct: f64,
    ) -> Self {
        let identical = figures.iter().all(|(figure, _)| figure.observed.change() == 0.0);
        let judge = Self { threshold_pct, errors_for_alarm, noise, identical, repaired: false };
        let open =
            Vec::from_iter(figures.iter().filter_map(|(f, margins)| judge.lasts(f, margins)));
        Self { repaired: 4 * open.iter().filter(|lasts| **lasts).count() < open.len(), ..judge }
    }

    pub fn figure(&self, figure: &Figure, margins: Margins) -> FigureChange {
        let &Figure { metric, secondary, ref observed, .. } = figure;
        let [base, new] = observed.means.map(|cost| metric.value(cost));
        let change = observed.change();
        let least = metric.least_changes(self.threshold_pct, secondary);
        let rounding = (figure.id.resolution(metric, base) / base.min(new)).ln_1p();
        let by_reboot = figure.baseline.map_or(0.0, |baseline| baseline.reboot_allowance);
        let [better, worse] = [0, 1].map(|way| {
            let by_chance = self.by_chance(figure, &margins, way) + rounding;
            let is_one_night = figure.baseline.is_some_and(knows_noise) && !secondary;
            let margin = if is_one_night { MARGIN_IN_THRESHOLDS * least[way] } else { 0.0 };
            by_chance.hypot(margin).max(least[way]).max(by_reboot)
        });
        let interval = Some(margins.interval)
            .filter(|width| self.noise != Noise::Unknown && width.is_finite());
        let is_small = |width: f64| change - width > -least[0] && change + width < least[1];
        let lasts = !self.repaired
            && change > rounding
            && self.lasts(figure, &margins) == Some(true)
            && self.adds_up(figure, &margins);
        let suspect =
            metric != Metric::P99 && !secondary && self.is_suspect(figure, interval, rounding);
        let drifted = figure.baseline.filter(|baseline| has_drifted(baseline, least[1] + rounding));
        let lasts = lasts
            || drifted
                .is_some_and(|baseline| baseline.sustained >= by_reboot && change >= least[1]);
        let suspect = suspect || (drifted.is_some() && metric != Metric::P99);
        let verdict = match change {
            _ if self.identical => Verdict::Unchanged,
            _ if change >= worse || lasts => Verdict::Regressed,
            _ if -change >= better => Verdict::Improved,
            _ if interval.is_some_and(is_small) && !suspect => Verdict::Unchanged,
            _ => Verdict::Inconclusive,
        };
        let is_open = verdict == Verdict::Inconclusive;
        let repeats_needed = (is_open && figure.baseline.is_none()).then(|| match interval {
            Some(_) => self.repeats_needed(least[1], observed, margins),
            None => UNITS_TO_ESTIMATE,
        });
        FigureChange {
            metric,
            base,
            new,
            change_pct: metric.percent(change),
            interval_pct: interval.map(|width| {
                let [a, b] = [change - width, change + width].map(|cost| metric.percent(cost));
                [a.min(b), a.max(b)]
            }),
            alarm_pct: metric.percent(worse),
            verdict,
            suspect: is_open && suspect,
            secondary,
            repeats_needed,
        }
    }

    /// The change that noise stays below. A generous allowance stands in where little is known.
    fn by_chance(&self, figure: &Figure, margins: &Margins, way: usize) -> f64 {
        let allowance = match (figure.metric, self.noise) {
            (Metric::P99, _) => TAIL_ALLOWANCE,
            (_, Noise::BetweenNights) if margins.interval.is_finite() => SERIOUS,
            _ => ALLOWANCE,
        };
        let mut generous = allowance.ln() + self.errors_for_alarm * margins.error;
        if figure.baseline.is_some_and(|baseline| baseline.deviations.len() >= MANY_NIGHTS) {
            // So many nights show how skewed the noise is, which the allowance does not know.
            generous = generous.max(std::f64::consts::LN_2);
        }
        if self.noise == Noise::Unknown { generous } else { margins.alarm[way].min(generous) }
    }

    /// If the night before was bad, whether this one is too. That needs less evidence than an alarm.
    fn lasts(&self, figure: &Figure, margins: &Margins) -> Option<bool> {
        let baseline = figure.baseline?;
        let least = figure.metric.least_changes(self.threshold_pct, figure.secondary)[1];
        let before =
            baseline.open_regression.filter(|by| *by >= least.max(baseline.reboot_allowance))?;
        let enough = match knows_noise(baseline) {
            true => (before / 2.0).min(least.max(4.0 * margins.error)).max(2.0 * margins.error),
            false => (before / 2.0).max(SERIOUS.ln()),
        };
        Some(figure.observed.change() >= enough)
    }

    /// Whether the latest bad nights, taken together, are about as unlikely as one alarm.
    fn adds_up(&self, figure: &Figure, margins: &Margins) -> bool {
        const SHARE_OF_ALARM: f64 = 0.9;
        let Some(baseline) = figure.baseline.filter(|of| knows_noise(of)) else { return true };
        let (before, nights) =
            (baseline.open_regression.unwrap_or(0.0), baseline.nights_since.max(2) as f64);
        let sum = before * (nights - 1.0) + figure.observed.change();
        sum / nights.sqrt() >= SHARE_OF_ALARM * self.by_chance(figure, margins, 1)
    }

    fn is_suspect(&self, figure: &Figure, interval: Option<f64>, rounding: f64) -> bool {
        const DEVIATIONS: f64 = 4.5;
        const DEVIATIONS_AFTER_BAD_NIGHT: f64 = 3.0;
        let change = figure.observed.change() - rounding;
        let least = figure.metric.least_changes(self.threshold_pct, false)[1];
        match figure.baseline {
            Some(baseline) => {
                let noise = if knows_noise(baseline) { baseline.robust_noise } else { 0.0 };
                let deviations =
                    baseline.open_regression.map_or(DEVIATIONS, |_| DEVIATIONS_AFTER_BAD_NIGHT);
                change + baseline.drift >= LARGE_CHANGE.max(least).max(deviations * noise)
                    || is_far_from_first_night(baseline, least + rounding)
            }
            None => change >= SERIOUS.ln() && interval.is_some_and(|width| change - width >= least),
        }
    }

    /// Enough to confirm the change seen, or to show that it is below the threshold.
    fn repeats_needed(&self, threshold: f64, observed: &Observed, margins: Margins) -> u64 {
        const ERRORS_IN_INTERVAL: f64 = 1.7;
        let size = observed.change().abs();
        let to_confirm = size.max(threshold) / self.errors_for_alarm;
        let error = to_confirm.max((threshold - size) / ERRORS_IN_INTERVAL);
        let needed = (2.0 * (margins.noise / error).powi(2)).ceil() as u64;
        needed.max(observed.counts[0].min(observed.counts[1]) as u64 + 1).max(UNITS_TO_ESTIMATE)
    }
}

pub(super) fn knows_noise(baseline: &Baseline) -> bool {
    baseline.deviations.len() as u64 >= UNITS_TO_ESTIMATE
}

/// A slow drift raises the level a little, and the noise a lot, before it is found as a step.
fn has_drifted(baseline: &Baseline, threshold: f64) -> bool {
    const LEAST_DRIFT: f64 = 0.1;
    const DEVIATIONS: f64 = 4.0;
    const USUAL_DEVIATIONS: f64 = 4.5;
    let by_noise =
        (DEVIATIONS * baseline.robust_noise).max(USUAL_DEVIATIONS * baseline.usual_noise);
    let least = LEAST_DRIFT.max(threshold).max(by_noise);
    knows_noise(baseline) && baseline.sustained >= least
}

/// A drift that starts at once leaves only the first night to compare with.
fn is_far_from_first_night(baseline: &Baseline, threshold: f64) -> bool {
    /// A slowdown of 25%, less what two nights at 2% noise often differ by.
    const LEAST_CHANGE: f64 = 0.19;
    const DEVIATIONS: f64 = 4.5;
    let noise = baseline.robust_noise.max(std::f64::consts::SQRT_2 * baseline.usual_noise);
    baseline.latest - baseline.first >= LEAST_CHANGE.max(threshold).max(DEVIATIONS * noise)
}
