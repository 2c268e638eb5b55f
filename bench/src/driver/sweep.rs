//! A whole test: every case once in each round, so that drift shows as spread and not as an effect
//! of the size.

use super::calibration::{CaseState, Pace};
use super::{Adjustment, Benchmark, Case, Driver};
use crate::control::{Fault, OnFault};
use crate::exit::{Failure, FailureKind};
use crate::job::Job;
use crate::output::{Output, first_of};
use fabbench_results::{Round, Series, text};
use serde::Serialize;
use std::ops::Range;

/// Runs one test of `plan` on groups that share no rank, at the same time, and writes its rows.
/// With [`OnFault::Continue`], returns each group's fault.
///
/// After a fault, the rounds that were finished still become rows, except those of the case that
/// failed: its link may have been wrong all along.
pub fn run<B: Benchmark>(
    job: &mut Job,
    benchmarks: Vec<B>,
    plan: &impl Serialize,
    rounds: u64,
    on_fault: OnFault,
    output: &mut Output,
) -> Result<Vec<Option<Fault>>, Failure> {
    let Some(name) = benchmarks.first().map(|first| first.name().to_owned()) else {
        return Ok(Vec::new());
    };
    let mut sweep = Sweep::start(job, benchmarks, plan, rounds, on_fault, output)?;
    sweep.measure_all(&name, rounds)?;
    let Sweep { mut driver, output, .. } = sweep;
    let mut limitations = driver.benchmarks.iter().map(|one| one.limitations(driver.job));
    let of_one_group = limitations.find(|all| !all.is_empty()).unwrap_or_default();
    of_one_group.into_iter().try_for_each(|limitation| output.note(limitation))?;
    driver.job.warn_of_interference(&name, output)?;
    output.announce(format_args!("disconnecting"));
    driver.disconnect(&driver.healthy())?;
    Ok(driver.faults)
}

fn connect<B: Benchmark>(driver: &mut Driver<B>, output: &mut Output) -> Result<(), Failure> {
    let mut ranks = Vec::from_iter(driver.benchmarks.iter().flat_map(B::ranks));
    driver.job.pin(&ranks, false)?;
    output.announce(format_args!("{}", driver.job.connecting().doing));
    driver.connect(&driver.healthy()).map_err(|failure| driver.job.diagnosed(failure))?;
    // Only now is each rank's adapter certain.
    driver.job.pin(&ranks, true)?;
    // The same hosts in another order must not give another warning.
    ranks.sort_unstable();
    driver.job.warnings(&ranks).into_iter().try_for_each(|warning| output.warn(warning))
}

fn measure_round_trips<B: Benchmark>(
    driver: &mut Driver<B>,
    cases: &mut [Vec<Case>],
) -> Result<(), Failure> {
    for (group, round_trip) in driver.round_trips()? {
        driver.benchmarks[group].note_round_trip(round_trip, &mut cases[group]);
    }
    Ok(())
}

pub(super) struct Group {
    pub cases: Vec<CaseState>,
    /// From its last calibration step.
    pace: Option<Pace>,
    latest: Option<Round>,
}

impl Group {
    fn new(cases: Vec<Case>, rounds: u64) -> Self {
        let cases = cases.into_iter().enumerate();
        let cases = cases.map(|(index, case)| CaseState::new(index, case, rounds)).collect();
        Self { cases, pace: None, latest: None }
    }
}

pub(super) struct Sweep<'a, B> {
    pub driver: Driver<'a, B>,
    pub groups: Vec<Group>,
    pub output: &'a mut Output,
}

impl<'a, B: Benchmark> Sweep<'a, B> {
    /// Connects the groups, and begins the output.
    pub fn start(
        job: &'a mut Job,
        mut benchmarks: Vec<B>,
        plan: &impl Serialize,
        rounds: u64,
        on_fault: OnFault,
        output: &'a mut Output,
    ) -> Result<Self, Failure> {
        benchmarks.iter_mut().try_for_each(|benchmark| benchmark.prepare(job, output))?;
        let mut cases = Vec::from_iter(benchmarks.iter().map(|_| Vec::new()));
        let mut driver = Driver::new(job, benchmarks, on_fault);
        connect(&mut driver, output)?;
        for group in driver.healthy() {
            cases[group] = driver.benchmarks[group].cases(driver.job, output)?;
        }
        output.begin(|| driver.job.run_info(plan))?;
        measure_round_trips(&mut driver, &mut cases)?;
        let groups = cases.into_iter().map(|cases| Group::new(cases, rounds)).collect();
        Ok(Self { driver, groups, output })
    }

    fn measure_all(&mut self, name: &str, rounds: u64) -> Result<(), Failure> {
        let cases = self.groups.iter().map(|group| group.cases.len()).max().unwrap_or(0);
        self.output.expect_steps(name, rounds * cases as u64);
        for left in (1..=rounds).rev() {
            for case in 0..cases {
                let groups = self.groups_with(case);
                let calibrated = if left == rounds { self.calibrate(case) } else { Ok(()) };
                let result = calibrated.and_then(|()| self.measure(case, left));
                let aborted =
                    result.as_ref().is_err_and(|end| end.kind != FailureKind::Interrupted);
                for group in groups {
                    if aborted || self.driver.faults[group].is_some() {
                        self.groups[group].cases[case].rounds.clear();
                    }
                }
                if result.is_err() {
                    return first_of(result, self.write_rows(0..cases));
                }
                self.output.step()?;
                // The rows of several groups wait, so that each group's are printed together.
                if left == 1 && self.groups.len() == 1 {
                    self.write_rows(case..case + 1)?;
                } else if left == 1 && case + 1 == cases {
                    self.write_rows(0..cases)?;
                }
            }
        }
        Ok(())
    }

    /// Finds the time of a sample, with steps that are not kept.
    pub fn calibrate(&mut self, case: usize) -> Result<(), Failure> {
        self.announce("warming up", case);
        loop {
            let adjustments =
                Vec::from_iter(self.groups_with(case).into_iter().filter_map(|index| {
                    let (group, benchmark) =
                        (&self.groups[index], &mut self.driver.benchmarks[index]);
                    let probe = group.cases[case].next_probe(group.pace).map(Adjustment::Probe);
                    let adjusted =
                        || benchmark.adjust(self.driver.job, case, group.latest.as_ref()?);
                    Some((index, probe.or_else(adjusted)?))
                }));
            if adjustments.is_empty() {
                return Ok(());
            }
            for (index, counts, measured) in self.driver.adjust(adjustments)? {
                let group = &mut self.groups[index];
                group.pace = Some(group.cases[case].note_probe(counts, measured.wall_time));
                group.latest = Some(measured.round);
            }
        }
    }

    fn measure(&mut self, case: usize, rounds_left: u64) -> Result<(), Failure> {
        let next =
            |group: usize| Some((group, self.groups[group].cases[case].next_round(rounds_left)?));
        let counts = Vec::from_iter(self.groups_with(case).into_iter().filter_map(next));
        self.announce("timing", case);
        for (group, counts, measured) in self.driver.measure(&counts)? {
            self.groups[group].cases[case].note_round(counts, measured);
        }
        Ok(())
    }

    fn write_rows(&mut self, cases: Range<usize>) -> Result<(), Failure> {
        self.announce("collecting", cases.start);
        let groups = self.groups.iter_mut();
        let mut states =
            groups.flat_map(|group| group.cases.iter_mut().take(cases.end).skip(cases.start));
        states.try_for_each(|state| match std::mem::take(&mut state.rounds) {
            rounds if rounds.is_empty() => Ok(()),
            rounds => self.output.row(&state.case.series, &rounds),
        })
    }

    /// The groups that have this case and no fault.
    fn groups_with(&self, case: usize) -> Vec<usize> {
        let mut groups = self.driver.healthy();
        groups.retain(|&group| case < self.groups[group].cases.len());
        groups
    }

    fn announce(&self, doing: &str, case: usize) {
        if let Some(state) = self.groups.iter().find_map(|group| group.cases.get(case)) {
            let Series { test, size_bytes, .. } = &state.case.series;
            self.output
                .announce(format_args!("{doing} {test} at size {}", text::size(*size_bytes)));
        }
    }
}
