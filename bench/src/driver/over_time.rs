//! One case on each group, step after step, with a row for each interval.

use super::sweep::Sweep;
use super::{Benchmark, Counts, Driver, SLACK};
use crate::control::{Fault, OnFault};
use crate::exit::{Failure, FailureKind};
use crate::job::Job;
use crate::output::{Output, first_of};
use fabbench_results::{Intervals, Row, Series};
use serde::Serialize;
use std::time::{Duration, Instant};

/// A step cannot be stopped, so short ones place a change in time more exactly.
const STEPS_IN_AN_INTERVAL: u32 = 10;
const LONGEST_STEP: Duration = Duration::from_secs(1);
/// A link that has failed is connected again after this many times `--timeout`. The others wait
/// meanwhile, so it must be rare.
const TIMEOUTS_TO_RETRY: u32 = 6;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Schedule {
    pub interval: Duration,
    /// Without a number, the run goes on until it is interrupted.
    pub intervals: Option<u32>,
    /// Whether samples keep a timetable, so that a step's length does not depend on the link.
    #[serde(skip)]
    pub is_paced: bool,
}

impl Schedule {
    pub fn step(&self) -> Duration {
        (self.interval / if self.is_paced { 1 } else { STEPS_IN_AN_INTERVAL }).min(LONGEST_STEP)
    }

    /// The time for a step at `now`. It ends with its interval, if `least` still fits into that.
    fn time_for_step(&self, now: Duration, least: Duration) -> Duration {
        let left =
            self.interval - self.interval.mul_f64(now.div_duration_f64(self.interval).fract());
        self.step().min(if left < least { left + self.interval } else { left })
    }
}

/// Takes each group's row of an interval, and whether its link still works.
pub type Listener<'a> = &'a mut dyn FnMut(&[(Row, bool)]) -> Result<(), Failure>;

struct Link {
    group: usize,
    series: Series,
    intervals: Intervals,
    /// The time of one sample.
    pace: Duration,
    /// When its last step would have ended, had no time passed outside the timed loop.
    busy_until: Option<Duration>,
    failed_at: Option<Instant>,
}

struct Run<'a, B> {
    driver: Driver<'a, B>,
    links: Vec<Link>,
    output: &'a mut Output,
    schedule: Schedule,
    /// The first of each group, even if its link came back.
    faults: Vec<Option<Fault>>,
}

/// Ends with one row for each group's whole run. With [`OnFault::Continue`], returns their faults.
pub fn run<B: Benchmark>(
    job: &mut Job,
    benchmarks: Vec<B>,
    plan: &impl Serialize,
    (schedule, on_fault): (Schedule, OnFault),
    output: &mut Output,
    listener: Listener,
) -> Result<Vec<Option<Fault>>, Failure> {
    let mut sweep = Sweep::start(job, benchmarks, plan, 1, OnFault::Abort, output)?;
    sweep.calibrate(0)?;
    let Sweep { mut driver, groups, output } = sweep;
    driver.on_fault = on_fault;
    let link = |(group, state): (usize, super::sweep::Group)| {
        let case = state.cases.into_iter().next()?;
        let (pace, intervals) = (case.sample_time()?, Intervals::new(schedule.interval));
        Some(Link {
            group,
            series: case.case.series,
            intervals,
            pace,
            busy_until: None,
            failed_at: None,
        })
    };
    let links = groups.into_iter().enumerate().filter_map(link).collect();
    let mut run = Run { faults: driver.faults.clone(), driver, links, output, schedule };
    let ending = run.measure(listener);
    let Run { driver, links, output, faults, .. } = run;
    let total = |link: Link| Some((link.series, link.intervals.total()?));
    let totals = Vec::from_iter(links.into_iter().filter_map(total));
    let ending = match ending {
        Err(end) if end.kind != FailureKind::Interrupted || schedule.intervals.is_some() => {
            Err(end)
        }
        Err(_) if totals.is_empty() => {
            Err(Failure::incomplete("interrupted before anything was measured"))
        }
        _ => Ok(()),
    };
    let rows = totals.into_iter().try_for_each(|(series, total)| output.total(&series, total));
    first_of(ending, rows)?;
    driver.job.warn_of_interference(driver.benchmarks[0].name(), output)?;
    Ok(faults)
}

impl<B: Benchmark> Run<'_, B> {
    fn measure(&mut self, listener: Listener) -> Result<(), Failure> {
        let start = Instant::now();
        for index in 1..=self.schedule.intervals.unwrap_or(u32::MAX) {
            let end = self.schedule.interval * index;
            while start.elapsed() < end {
                let stepped = self.reconnect().and_then(|()| self.step(start.elapsed()));
                let has_failed = match &stepped {
                    Ok(()) => self.links.iter().all(|link| link.failed_at.is_some()),
                    Err(end) => end.kind != FailureKind::Interrupted,
                };
                if has_failed {
                    let down = self.links.iter().map(|link| (Row::of(&link.series, &[]), false));
                    return first_of(stepped, listener(&Vec::from_iter(down)));
                }
                stepped?;
            }
            let row =
                |link: &mut Link| (link.intervals.take(&link.series), link.failed_at.is_none());
            let rows = Vec::from_iter(self.links.iter_mut().map(row));
            rows.iter().try_for_each(|(row, _)| self.output.interval(row, start + end))?;
            listener(&rows)?;
            self.output.step()?;
        }
        Ok(())
    }

    fn step(&mut self, now: Duration) -> Result<(), Failure> {
        let working = || self.links.iter().filter(|link| link.failed_at.is_none());
        let slowest = working().map(|link| link.pace).max().unwrap_or_default();
        let time = self.schedule.time_for_step(now, 2 * slowest);
        let counts = |link: &Link| {
            let all = (time.div_duration_f64(link.pace) as u64).max(2);
            // A stream's warm-up lasts as long as the link was idle, to use up what a shaper saved.
            let idle = link.busy_until.map_or(time, |end| now.saturating_sub(end));
            let longest = link.series.window.map_or(Duration::ZERO, |_| self.schedule.interval / 2);
            let warm_up = (idle.min(longest).div_duration_f64(link.pace).ceil() as u64).max(1);
            let (samples, time_limit) = (all - warm_up.min(all / 2), link.pace * SLACK);
            (link.group, Counts { warm_up, time_limit, ..Counts::new(0, samples) })
        };
        let counts = Vec::from_iter(working().map(counts));
        for (group, counts, measured) in self.driver.measure(&counts)? {
            let link = &mut self.links[group];
            let pace = measured.wall_time.div_f64(counts.samples as f64);
            // One quick step must not make the next one long.
            link.pace = pace.max(link.pace / 2).max(Duration::from_nanos(1));
            link.series.conditions.extend(measured.condition);
            link.series.in_flight = link.series.in_flight.max(measured.in_flight);
            link.busy_until = measured.round.loop_time.map(|time| now + time);
            link.intervals.add(now, time, measured.round);
        }
        self.note_faults()
    }

    fn note_faults(&mut self) -> Result<(), Failure> {
        for link in self.links.iter_mut().filter(|link| link.failed_at.is_none()) {
            let Some(fault) = &self.driver.faults[link.group] else { continue };
            link.failed_at = Some(Instant::now());
            if self.faults[link.group].is_none() {
                self.faults[link.group] = Some(fault.clone());
                self.output
                    .warn(format!("{} has failed: {fault}", Row::of(&link.series, &[]).title()))?;
            }
        }
        Ok(())
    }

    /// Tries the failed links again, if it is time.
    fn reconnect(&mut self) -> Result<(), Failure> {
        let pause = self.driver.job.launcher.timeout * TIMEOUTS_TO_RETRY;
        if self.links.iter().any(|link| link.failed_at.is_some_and(|at| at.elapsed() > pause)) {
            let failed =
                self.links.iter_mut().filter_map(|link| link.failed_at.take().map(|_| link.group));
            let groups = Vec::from_iter(failed);
            groups.iter().for_each(|&group| self.driver.faults[group] = None);
            self.driver.connect(&groups)?;
            self.note_faults()?;
        }
        Ok(())
    }
}
