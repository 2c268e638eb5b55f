//! Splits one figure's nights into stretches of a steady level. All values are costs.

use std::ops::Range;

use crate::stats::{LEAST_VARIANCE, Variance, median};

/// A level must hold for this many nights to count.
pub const NIGHTS_TO_HOLD: usize = 3;
/// A night this many deviations from its neighbours' median is a spike.
const SPIKE_DEVIATIONS: f64 = 3.5;
/// Lenient: each candidate is tested again once the noise is better known.
const CANDIDATE_ERRORS: f64 = 4.0;

pub(crate) struct Segments {
    /// The nights' costs, with spikes replaced.
    values: Vec<f64>,
    /// `sums[n]` is the sum of the first `n` values.
    sums: Vec<f64>,
    /// Where each stretch starts, and then the number of nights.
    edges: Vec<usize>,
}

/// The boundary between two stretches.
pub(crate) struct Boundary {
    pub at: usize,
    pub change: f64,
    /// The change's standard error, in units of one night's noise.
    pub error: f64,
}

impl Segments {
    /// Finds every boundary that might be real, by seeded binary segmentation.
    pub fn candidates(costs: &[f64], noise: f64) -> Self {
        let noise = noise.max(LEAST_VARIANCE.sqrt());
        let values = without_spikes(costs, noise);
        let running = values.iter().scan(0.0, |sum, value| {
            *sum += value;
            Some(*sum)
        });
        let sums = std::iter::once(0.0).chain(running).collect();
        let mut segments = Self { values, sums, edges: vec![0, costs.len()] };

        let mut splits: Vec<_> = seeded_intervals(costs.len())
            .filter(|(start, end)| segments.may_split(*start, *end, CANDIDATE_ERRORS * noise))
            .filter_map(|(start, end)| Some((segments.best_split(start, end)?, start, end)))
            .filter(|(split, ..)| split.strength() > CANDIDATE_ERRORS * noise)
            .collect();
        splits.sort_by(|a, b| b.0.strength().total_cmp(&a.0.strength()));
        for (split, start, end) in splits {
            let next = segments.edges.partition_point(|edge| *edge <= start);
            if segments.edges[next] >= end {
                segments.edges.insert(next, split.at);
            }
        }
        segments
    }

    /// The variance of one night about its level.
    pub fn variance(&self) -> Variance {
        Variance::within(self.edges.windows(2).map(|edges| &self.values[edges[0]..edges[1]]))
    }

    /// Drops the weakest boundary that is not `real`, until all are.
    pub fn keep(&mut self, real: impl Fn(&Boundary) -> bool) {
        loop {
            let doubtful = self.boundaries().enumerate().filter(|(_, boundary)| !real(boundary));
            let weakest = doubtful.min_by(|a, b| a.1.strength().total_cmp(&b.1.strength()));
            let Some((index, _)) = weakest else { return };
            self.edges.remove(index + 1);
            self.recentre(index);
            self.recentre(index + 1);
        }
    }

    /// Each stretch's nights and level.
    pub fn levels(&self) -> impl Iterator<Item = (Range<usize>, f64)> {
        self.edges.windows(2).map(|edges| (edges[0]..edges[1], self.mean(edges[0], edges[1])))
    }

    fn boundaries(&self) -> impl Iterator<Item = Boundary> {
        self.edges.windows(3).map(|edges| self.boundary(edges[0], edges[1], edges[2]))
    }

    /// Moves an inner edge to the best place between its neighbours.
    fn recentre(&mut self, edge: usize) {
        if (1..self.edges.len() - 1).contains(&edge)
            && let Some(split) = self.best_split(self.edges[edge - 1], self.edges[edge + 1])
        {
            self.edges[edge] = split.at;
        }
    }

    /// Whether some split is this strong. Most intervals have none, so this avoids divisions.
    fn may_split(&self, start: usize, end: usize, strength: f64) -> bool {
        let (length, mean) = ((end - start) as f64, self.mean(start, end));
        let (first, least) = (self.sums[start], strength * strength / length);
        self.sums[start..end].iter().zip(0..).any(|(sum, before): (&f64, u32)| {
            let before = f64::from(before);
            (sum - first - before * mean).powi(2) > least * before * (length - before)
        })
    }

    fn best_split(&self, start: usize, end: usize) -> Option<Boundary> {
        (start + NIGHTS_TO_HOLD..=end.checked_sub(NIGHTS_TO_HOLD)?)
            .map(|at| self.boundary(start, at, end))
            .max_by(|a, b| a.strength().total_cmp(&b.strength()))
    }

    fn boundary(&self, start: usize, at: usize, end: usize) -> Boundary {
        let error = (1.0 / (at - start) as f64 + 1.0 / (end - at) as f64).sqrt();
        Boundary { at, change: self.mean(at, end) - self.mean(start, at), error }
    }

    fn mean(&self, start: usize, end: usize) -> f64 {
        (self.sums[end] - self.sums[start]) / (end - start) as f64
    }
}

impl Boundary {
    fn strength(&self) -> f64 {
        self.change.abs() / self.error
    }
}

/// Overlapping intervals of every scale, so that each boundary is alone in one of them.
fn seeded_intervals(nights: usize) -> impl Iterator<Item = (usize, usize)> {
    let lengths = std::iter::successors(Some(nights), |length| Some(length * 2 / 3));
    lengths.take_while(|length| *length >= 2 * NIGHTS_TO_HOLD).flat_map(move |length| {
        let starts = (0..nights - length).step_by(length / 3).chain([nights - length]);
        starts.map(move |start| (start, start + length))
    })
}

/// A running median keeps a step where it is, and removes what does not hold.
fn without_spikes(costs: &[f64], noise: f64) -> Vec<f64> {
    let width = (2 * NIGHTS_TO_HOLD - 1).min(costs.len());
    let steady = |(night, cost): (usize, &f64)| {
        let start = night.saturating_sub(width / 2).min(costs.len() - width);
        let (window, far) = (&costs[start..start + width], SPIKE_DEVIATIONS * noise);
        let count = |is_beyond: fn(f64) -> bool, limit: f64| {
            window.iter().filter(|other| is_beyond(**other - limit)).count()
        };
        let is_spike =
            2 * count(|by| by > 0.0, cost + far).max(count(|by| by < 0.0, cost - far)) > width;
        if is_spike { median(window.iter().copied()) } else { *cost }
    };
    costs.iter().enumerate().map(steady).collect()
}
