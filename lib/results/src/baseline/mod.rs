//! Finds each figure's accepted level in a history, and its noise on good nights.
//!
//! A baseline starts with the first night, or with the last night that the user accepted. It moves
//! by itself only to a better level that has held. All values are costs: see [`Metric::cost`].
//!
//! [`Metric::cost`]: crate::history::Metric::cost

mod identity;
mod levels;
mod segments;
mod timeline;

use statrs::statistics::Statistics;

pub(crate) use self::levels::Scale;
pub use self::segments::NIGHTS_TO_HOLD;
pub(crate) use self::timeline::{Column, Point, Timeline};
use crate::stats::{Variance, median};

/// ln 1.15. At 2% noise, a healthy night stays below it and a slowdown of 25% stays above it.
pub(crate) const LARGE_CHANGE: f64 = 0.139_761_942_375_158_6;
/// Enough nights to show the tail of the noise.
pub(crate) const MANY_NIGHTS: usize = 20;
/// Noise is estimated from at most this many of the latest good nights.
const MOST_NOISE_NIGHTS: usize = 90;
/// While a baseline has fewer good nights than this, earlier baselines add theirs.
const WANTED_NOISE_NIGHTS: usize = 30;
/// Outliers are measured from the median of a baseline's first few nights, which cannot drift.
const ANCHOR_NIGHTS: usize = 5;

/// What a figure's last night is judged against.
#[derive(Debug, Clone)]
pub(crate) struct Baseline {
    /// The mean of the good nights.
    pub level: f64,
    /// How many they are, and the position of the first.
    pub nights: usize,
    pub from_night: usize,
    /// Good nights by position, with their distance from the level of their time.
    pub deviations: Vec<(u32, f32)>,
    /// The noise of one night, from an estimate that bad nights cannot raise.
    pub robust_noise: f64,
    /// The same for similar figures.
    pub usual_noise: f64,
    /// How far the level lies above the first good nights, if noise does not explain it.
    pub drift: f64,
    /// How far each of the last three nights lies above the first good nights, at least.
    pub sustained: f64,
    /// The cost of the first good night, which no drift has reached.
    pub first: f64,
    /// The last night's cost.
    pub latest: f64,
    /// What the change gains in variance if the last night has fewer repeats than the others.
    pub unevenness: f64,
    /// How far the last night may differ because its boot is not one of the good nights' boots.
    pub reboot_allowance: f64,
    /// If the night before the last was bad, by how much.
    pub open_regression: Option<f64>,
    /// The night before the last.
    pub previous_night: usize,
    /// The first of the latest nights that are about as bad as the last, and the one before them.
    pub since: usize,
    pub night_before: usize,
    pub nights_since: usize,
}

impl Baseline {
    /// `None` if the figure has no earlier night and has not been accepted.
    pub fn of(timeline: &Timeline, column: &Column) -> Option<Self> {
        let points = column.points;
        let last = points.len() - 1;
        if last == 0 && !points[0].accepted {
            return None;
        }
        let scale = Scale::of(timeline, column);
        let bounds = scale.outlier_bounds(column);
        let end = if points[last].accepted { last + 1 } else { last };
        let mut baselines = without_outliers(&points[..end], bounds);
        let mut good = baselines.pop()?;
        let mut worse_level = None;
        if !column.secondary && end == last {
            let is_near = (points[last].cost - anchor(points, &good)).abs() < bounds[1];
            good.extend(is_near.then_some(last));
            (good, worse_level) = without_worse_levels(&scale, column, &good);
            good.pop_if(|at| *at == last);
        }

        let level = mean(points, &good);
        let start = mean(points, &good[..good.len().min(NIGHTS_TO_HOLD)]);
        let is_bad = |at: usize| at > good[good.len() - 1] && points[at].cost > level;
        let open_regression = last.checked_sub(1).filter(|at| is_bad(*at)).map(|at| {
            let of_night = points[at].cost - level;
            worse_level.filter(|_| of_night < bounds[1]).map_or(of_night, |worse| worse - level)
        });
        let change = points[last].cost - level;
        let is_as_bad = |at: &usize| {
            let distance = points[*at].cost - level;
            let is_close = *at > good[good.len() - 1] && change - distance < 4.0 * scale.noise;
            distance >= change / 2.0 || is_close
        };
        let nights_since = 1 + (good[0] + 1..last).rev().take_while(is_as_bad).count();
        let since = last + 1 - nights_since;
        let in_known_boot = good.iter().any(|at| scale.boots[*at] == scale.boots[last]);
        let by_reboot = scale.reboot_allowance(&points[good[good.len() - 1]], &points[last]);
        Some(Self {
            level,
            nights: good.len(),
            from_night: points[good[0]].night,
            robust_noise: scale.noise,
            usual_noise: scale.usual_noise(),
            drift: (level - start - scale.noise / 2.0).max(0.0),
            sustained: match points[good[0] + 1..].last_chunk::<NIGHTS_TO_HOLD>() {
                Some(recent) => recent.iter().map(|at| at.cost - start).fold(f64::MAX, f64::min),
                None => 0.0,
            },
            first: points[good[0]].cost,
            latest: points[last].cost,
            unevenness: unevenness(points, &good),
            reboot_allowance: if in_known_boot { 0.0 } else { by_reboot },
            open_regression,
            previous_night: points[last.saturating_sub(1)].night,
            since: points[since].night,
            night_before: points[since.saturating_sub(1)].night,
            nights_since,
            deviations: deviations(points, &baselines, &good),
        })
    }
}

fn mean(points: &[Point], chosen: &[usize]) -> f64 {
    chosen.iter().map(|at| points[*at].cost).sum::<f64>() / chosen.len() as f64
}

fn anchor(points: &[Point], good: &[usize]) -> f64 {
    median(good.iter().take(ANCHOR_NIGHTS).map(|at| points[*at].cost))
}

/// The positions of each baseline's points, oldest first, without the nights far from its level.
fn without_outliers(points: &[Point], [far_better, far_worse]: [f64; 2]) -> Vec<Vec<usize>> {
    let mut baselines: Vec<Vec<usize>> = Vec::new();
    let (mut level, mut better) = (0.0, Vec::new());
    for (at, point) in points.iter().enumerate() {
        match baselines.last_mut().filter(|_| !point.accepted) {
            Some(_) if point.cost - level >= far_worse => continue,
            Some(good) if level - point.cost >= far_better => {
                better.push(at);
                if better.len() < NIGHTS_TO_HOLD.min(good.len() + 1) {
                    continue;
                }
                // The least of the improvements is the one that has held.
                let held = better.iter().map(|at| points[*at].cost).fold(f64::MIN, f64::max);
                better.retain(|at| held - points[*at].cost < far_better);
                baselines.push(better.clone());
            }
            Some(good) => good.push(at),
            None => baselines.push(vec![at]),
        }
        better.clear();
        if let Some(good) = baselines.last().filter(|good| good.len() <= ANCHOR_NIGHTS) {
            level = anchor(points, good);
        }
    }
    baselines
}

/// Leaves out small steps for the worse, and slow drift. Also returns the last level if it is one.
fn without_worse_levels(
    scale: &Scale,
    column: &Column,
    chosen: &[usize],
) -> (Vec<usize>, Option<f64>) {
    let (segments, by_chance) = scale.split(column, chosen);
    let (mut good, mut worse_level) = (Vec::new(), None);
    let mut accepted = f64::NAN;
    for (range, level) in segments.levels() {
        let nights = &chosen[range];
        let change = level - accepted;
        let differs = good.last().is_some_and(|before| {
            let error = (1.0 / good.len() as f64 + 1.0 / nights.len() as f64).sqrt();
            let least = scale.least_step(column, [*before, nights[1]], change);
            change.abs() >= least.max(by_chance * error + scale.rounding)
        });
        worse_level = (differs && change > 0.0).then_some(level);
        if good.is_empty() || (differs && change < 0.0) {
            (good, accepted) = (nights.to_vec(), level);
        } else if !differs && change < scale.thresholds[1].max(scale.noise * SAME_LEVEL) {
            good.extend(nights);
        }
    }
    (good, worse_level)
}

/// A level that is higher by more than this many deviations stays out of the baseline, even while
/// it is too short to be called a regression.
const SAME_LEVEL: f64 = 3.0;

/// The latest good nights' distances from their own baseline, scaled as if they had one mean.
fn deviations(points: &[Point], earlier: &[Vec<usize>], good: &[usize]) -> Vec<(u32, f32)> {
    let (mut found, mut means) = (Vec::new(), 0);
    let newest_first = [good].into_iter().chain(earlier.iter().rev().map(Vec::as_slice));
    for nights in newest_first.filter(|nights| nights.len() > 1) {
        let nights = &nights[nights.len().saturating_sub(MOST_NOISE_NIGHTS)..];
        let level = mean(points, nights);
        found.extend(nights.iter().map(|at| (points[*at].night, points[*at].cost - level)));
        means += 1;
        if found.len() >= WANTED_NOISE_NIGHTS {
            break;
        }
    }
    let scale = ((found.len() as f64 - 1.0) / (found.len() - means) as f64).sqrt();
    found.iter().map(|(night, distance)| (*night as u32, (distance * scale) as f32)).collect()
}

fn unevenness(points: &[Point], good: &[usize]) -> f64 {
    let squares = good.iter().map(|at| points[*at].squares).sum();
    let freedom = good.iter().map(|at| f64::from(points[*at].repeats - 1)).sum();
    let thinness = |point: &Point| 1.0 / f64::from(point.repeats);
    let usual = good.iter().map(|at| thinness(&points[*at])).mean();
    Variance::of(squares, freedom).value * (thinness(&points[points.len() - 1]) - usual).max(0.0)
}
