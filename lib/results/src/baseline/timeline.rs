//! A history as nights, from which each figure can be taken night by night.

use std::collections::HashMap;
use std::ops::Range;

use rayon::prelude::*;

use super::identity::{join_fallbacks, join_successors, split_by_device};
use super::levels::Prior;
use crate::history::{Entry, History, Metric, Night, SeriesId, accepted_runs, latest_runs, nights};

/// How many series are taken from all runs at a time.
const BLOCK: usize = 64;
/// About this many series are enough to learn what noise is usual.
const SAMPLED_SERIES: usize = 1000;

#[derive(Debug, Clone)]
pub(crate) struct Timeline {
    pub history: History,
    pub nights: Vec<Night>,
    pub threshold_pct: f64,
    /// What a series was called before its definition changed.
    pub former_ids: HashMap<usize, SeriesId>,
    /// The positions of the runs that are to be judged.
    latest: Vec<usize>,
    /// For each series of those runs, the position of the night.
    latest_night: Vec<Option<usize>>,
    /// For each run, whether a baseline starts with it.
    pub accepted: Vec<bool>,
    /// Each host's boot on each night. Zero if it is unknown.
    boots: HashMap<String, Vec<u64>>,
    priors: HashMap<Metric, HashMap<String, Prior>>,
}

/// One figure on one night.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Point {
    pub night: usize,
    /// The mean of the night's repeats.
    pub cost: f64,
    pub repeats: u32,
    /// The repeats' squared distances from their mean.
    pub squares: f64,
    /// Whether the user has accepted it as the start of a baseline.
    pub accepted: bool,
    /// The position of the night's first run that has it.
    pub run: usize,
}

/// One figure on all nights that have it, which is at least one.
#[derive(Clone, Copy)]
pub(crate) struct Column<'a> {
    pub series: usize,
    pub metric: Metric,
    /// Whether only a very large change in it counts.
    pub secondary: bool,
    pub points: &'a [Point],
}

impl Column<'_> {
    pub fn last_night(&self) -> usize {
        self.points[self.points.len() - 1].night
    }

    pub fn costs(&self) -> Vec<f64> {
        self.points.iter().map(|point| point.cost).collect()
    }
}

impl Timeline {
    /// The runs from position `first_new` on may be judged.
    pub fn new(mut history: History, first_new: usize, threshold_pct: f64) -> Self {
        split_by_device(&mut history);
        let nights = nights(&history);
        let mut former_ids = join_fallbacks(&mut history, &nights);
        former_ids.extend(join_successors(&mut history, &nights));
        let accepted = accepted_runs(&history, &nights);
        let latest = latest_runs(&history, &nights, &accepted, first_new);
        let mut latest_night = vec![None; history.series.len()];
        let mut boots = HashMap::<String, Vec<u64>>::new();
        for (at, night) in nights.iter().enumerate() {
            for position in night.runs() {
                let run = &history.runs[position];
                if latest.contains(&position) {
                    run.series().for_each(|series| latest_night[series] = Some(at));
                }
                for (host, boot) in run.boots.iter() {
                    boots.entry(host.clone()).or_insert_with(|| vec![0; nights.len()])[at] = *boot;
                }
            }
        }
        let priors = HashMap::new();
        let mut timeline = Self {
            history,
            nights,
            threshold_pct,
            former_ids,
            latest,
            latest_night,
            accepted,
            boots,
            priors,
        };
        timeline.priors = timeline.learn_priors();
        timeline
    }

    pub fn latest_runs(&self) -> impl Iterator<Item = &Entry> {
        self.latest.iter().map(|run| &self.history.runs[*run])
    }

    /// Whether a figure's last point is from a run that is to be judged.
    pub fn is_latest(&self, column: &Column) -> bool {
        self.latest_night[column.series] == Some(column.last_night())
    }

    /// A night's runs that have a series. Its other runs may have another plan.
    pub fn runs_with(&self, night: usize, series: usize) -> Vec<&Entry> {
        let runs = self.nights[night].runs().map(|run| &self.history.runs[run]);
        runs.filter(|run| run.has(series)).collect()
    }

    /// For each point, a number that changes when one of the series' hosts is rebooted.
    pub fn boots(&self, column: &Column) -> Vec<u64> {
        let id = &self.history.series[column.series];
        let ends = self.boots.get(&id.src).zip(self.boots.get(&id.dst));
        let boot = |point: &Point| match ends.map(|(a, b)| (a[point.night], b[point.night])) {
            Some((a @ 1.., b @ 1..)) => a.rotate_left(1) ^ b,
            _ => self.history.runs[point.run].boot,
        };
        column.points.iter().map(boot).collect()
    }

    /// What similar figures say about this one's noise.
    pub fn prior(&self, column: &Column) -> Prior {
        let test = &self.history.series[column.series].test;
        let of_metric = self.priors.get(&column.metric);
        of_metric.and_then(|tests| tests.get(test).or(tests.get(""))).copied().unwrap_or_default()
    }

    /// Visits each figure that is judged, in parallel. The results are in order of series.
    pub fn map<T: Send>(&self, each: impl Fn(&Column) -> Option<T> + Sync) -> Vec<T> {
        let count = self.history.series.len();
        let blocks = (0..count).step_by(BLOCK).map(|first| first..count.min(first + BLOCK));
        self.map_in(blocks.collect(), each)
    }

    fn map_in<T: Send>(
        &self,
        blocks: Vec<Range<usize>>,
        each: impl Fn(&Column) -> Option<T> + Sync,
    ) -> Vec<T> {
        let visit = |block: Range<usize>| {
            let mut results = Vec::new();
            for (series, all) in block.clone().zip(self.points(block)) {
                let last = all.iter().filter_map(|points| points.last()).map(|p| p.night).max();
                // A median that only the last night has, or only earlier ones, cannot be compared.
                let has_past = all.iter().any(|points| points.len() > 1);
                let usable = |metric: Metric| {
                    let points = &all[metric as usize];
                    let spans = points.len() > usize::from(has_past)
                        && points.last().map(|point| point.night) == last;
                    if metric == Metric::Median { spans } else { !points.is_empty() }
                };
                for (metric, secondary) in Metric::judged(usable) {
                    let points = &all[metric as usize];
                    results.extend(each(&Column { series, metric, secondary, points }));
                }
            }
            results
        };
        blocks.into_par_iter().flat_map_iter(visit).collect()
    }

    /// For each of these series, each metric's points.
    pub fn points(&self, block: Range<usize>) -> Vec<[Vec<Point>; Metric::ALL.len()]> {
        let mut all = vec![<[Vec<Point>; Metric::ALL.len()]>::default(); block.len()];
        for (night, run) in
            self.nights.iter().enumerate().flat_map(|(at, n)| n.runs().map(move |r| (at, r)))
        {
            let (entry, accepted) = (&self.history.runs[run], self.accepted[run]);
            for (series, metric, cost) in entry.costs(block.clone()) {
                if !entry.trusts(&self.history.series[series]) {
                    continue;
                }
                let points = &mut all[series - block.start][metric as usize];
                match points.last_mut().filter(|point| point.night == night) {
                    Some(point) => point.add(cost, accepted),
                    None => {
                        points.push(Point { night, cost, repeats: 1, squares: 0.0, accepted, run })
                    }
                }
            }
        }
        all
    }

    /// By metric and test. The empty name stands for all tests.
    fn learn_priors(&self) -> HashMap<Metric, HashMap<String, Prior>> {
        let count = self.history.series.len();
        // A prime step does not keep meeting the same test or size.
        let step = [1, 7, 31, 127].into_iter().find(|step| count / step <= SAMPLED_SERIES);
        let sample = (0..count).step_by(step.unwrap_or(509)).map(|series| series..series + 1);
        let found = self.map_in(sample.collect(), |column| {
            Some((column.series, column.metric, Prior::of_one(&column.costs())?))
        });
        let mut groups = HashMap::<(Metric, &str), Vec<Prior>>::new();
        for (series, metric, one) in found {
            for test in [self.history.series[series].test.as_str(), ""] {
                groups.entry((metric, test)).or_default().push(one);
            }
        }
        let mut priors = HashMap::<Metric, HashMap<_, _>>::new();
        for ((metric, test), members) in groups {
            let prior = Prior::of_many(&members).map(|prior| (test.to_owned(), prior));
            priors.entry(metric).or_default().extend(prior);
        }
        priors
    }
}

impl Point {
    fn add(&mut self, cost: f64, accepted: bool) {
        let distance = cost - self.cost;
        self.repeats += 1;
        self.cost += distance / f64::from(self.repeats);
        self.squares += distance * (cost - self.cost);
        self.accepted |= accepted;
    }
}
