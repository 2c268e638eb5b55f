//! From a change and its margins to a verdict.

use serde::Serialize;

use super::noise::{Margins, Observed};
use crate::history::{Metric, SeriesId};

/// Where noise is unknown, a figure must be this many times worse or better for a verdict.
pub const ALLOWANCE: f64 = 1.5;
/// The same for p99, which differs far more between runs.
pub const TAIL_ALLOWANCE: f64 = 3.0;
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
    /// If inconclusive, about how many independent runs a side would settle it.
    pub repeats_needed: Option<u64>,
}

/// What all figures of a report are judged by.
pub(super) struct Judge {
    pub threshold_pct: f64,
    pub errors_for_alarm: f64,
    /// False if only the allowance stands for the noise between the sides.
    pub noise_known: bool,
    /// Whether both sides hold the very same figures.
    pub identical: bool,
}

impl Judge {
    pub fn figure(
        &self,
        id: &SeriesId,
        metric: Metric,
        observed: &Observed,
        margins: Margins,
    ) -> FigureChange {
        let [base, new] = observed.means.map(|cost| metric.value(cost));
        let change = observed.change();
        let rounding = (id.resolution(metric, base) / base.min(new)).ln_1p();
        let allowance = if metric == Metric::P99 { TAIL_ALLOWANCE } else { ALLOWANCE };
        let generous = allowance.ln() + self.errors_for_alarm * margins.error;
        let [better, worse] = [0, 1].map(|way| {
            let chance = if self.noise_known { margins.alarm[way].min(generous) } else { generous };
            (chance + rounding).max(metric.thresholds(self.threshold_pct)[way])
        });
        let interval = Some(margins.interval).filter(|width| self.noise_known && width.is_finite());
        let interval_pct = interval.map(|width| {
            let [a, b] = [change - width, change + width].map(|cost| metric.percent(cost));
            [a.min(b), a.max(b)]
        });
        let within = |ends: [f64; 2]| ends.iter().all(|end| end.abs() < self.threshold_pct);
        let verdict = match change {
            _ if self.identical => Verdict::Unchanged,
            _ if change >= worse => Verdict::Regressed,
            _ if -change >= better => Verdict::Improved,
            _ if interval_pct.is_some_and(within) => Verdict::Unchanged,
            _ => Verdict::Inconclusive,
        };
        let repeats_needed = (verdict == Verdict::Inconclusive).then(|| match interval {
            Some(_) => self.repeats_needed(metric, observed, margins),
            None => UNITS_TO_ESTIMATE,
        });
        let (change_pct, alarm_pct) = (metric.percent(change), metric.percent(worse));
        FigureChange {
            metric,
            base,
            new,
            change_pct,
            interval_pct,
            alarm_pct,
            verdict,
            repeats_needed,
        }
    }

    /// Enough to confirm the change seen, or to show that it is below the threshold.
    fn repeats_needed(&self, metric: Metric, observed: &Observed, margins: Margins) -> u64 {
        const ERRORS_IN_INTERVAL: f64 = 1.7;
        let threshold = metric.thresholds(self.threshold_pct)[1];
        let size = observed.change().abs();
        let to_confirm = size.max(threshold) / self.errors_for_alarm;
        let error = to_confirm.max((threshold - size) / ERRORS_IN_INTERVAL);
        let needed = (2.0 * (margins.noise / error).powi(2)).ceil() as u64;
        needed.max(observed.counts[0].min(observed.counts[1]) as u64 + 1).max(UNITS_TO_ESTIMATE)
    }
}
