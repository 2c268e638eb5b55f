//! Connects, measures and disconnects independent groups of ranks, all at once.

use super::{Adjustment, Benchmark, Counts, Measured, StepKind};
use crate::control::{Fault, OnFault, Phase, Replies, Requests};
use crate::exit::Failure;
use crate::job::Job;
use crate::protocol::{Call, Disconnect};
use std::time::Duration;

/// Groups are known by their index. Those with a fault are left out of all later requests.
pub struct Driver<'a, B> {
    pub job: &'a mut Job,
    pub benchmarks: Vec<B>,
    pub faults: Vec<Option<Fault>>,
    pub(super) on_fault: OnFault,
}

impl<'a, B: Benchmark> Driver<'a, B> {
    pub fn new(job: &'a mut Job, benchmarks: Vec<B>, on_fault: OnFault) -> Self {
        Self { job, faults: vec![None; benchmarks.len()], benchmarks, on_fault }
    }

    /// The groups that have had no fault.
    pub fn healthy(&self) -> Vec<usize> {
        (0..self.faults.len()).filter(|&group| self.faults[group].is_none()).collect()
    }

    pub fn connect(&mut self, groups: &[usize]) -> Result<(), Failure> {
        let setups = |&group: &usize| {
            Ok((group, (self.job.connecting(), self.benchmarks[group].setups(self.job)?)))
        };
        let setups = groups.iter().map(setups).collect::<Result<_, Failure>>()?;
        for (_, replies) in self.ask(setups)? {
            self.job.note_connected(replies);
        }
        Ok(())
    }

    /// Connects the groups again that need it, and measures the probes of the others.
    pub fn adjust(
        &mut self,
        adjustments: Vec<(usize, Adjustment)>,
    ) -> Result<Vec<(usize, Counts, Measured)>, Failure> {
        let (mut probes, mut reconnecting) = (Vec::new(), Vec::new());
        for (group, adjustment) in adjustments {
            match adjustment {
                Adjustment::Probe(counts) => probes.push((group, counts)),
                Adjustment::Reconnect => reconnecting.push(group),
            }
        }
        self.disconnect(&reconnecting)?;
        reconnecting.retain(|&group| self.faults[group].is_none());
        self.connect(&reconnecting)?;
        self.measure(&probes)
    }

    /// The round trip on the idle links of each healthy group that needs it.
    pub fn round_trips(&mut self) -> Result<Vec<(usize, Duration)>, Failure> {
        let counts = Counts { warm_up: 2, kind: StepKind::RoundTrip, ..Counts::new(0, 8) };
        let groups = self.healthy().into_iter();
        let groups = groups.filter(|&group| self.benchmarks[group].needs_round_trip());
        let steps = self.measure(&Vec::from_iter(groups.map(|group| (group, counts))))?;
        let median = |(group, _, step): (usize, Counts, Measured)| {
            let picos = step.round.samples.percentile_picos(50.0).unwrap_or(0);
            (group, Duration::from_nanos(picos / 1000))
        };
        Ok(steps.into_iter().map(median).collect())
    }

    /// Measures one round on each of the listed groups. Returns those that had no fault.
    pub fn measure(
        &mut self,
        counts: &[(usize, Counts)],
    ) -> Result<Vec<(usize, Counts, Measured)>, Failure> {
        let (mut with_load, mut results): (Vec<_>, Vec<_>) = self
            .step(counts)?
            .into_iter()
            .partition(|(group, ..)| self.benchmarks[*group].has_load());
        let again = with_load
            .iter()
            .map(|&(group, idle, _)| (group, Counts { kind: StepKind::Loaded, ..idle }));
        for (group, counts, mut loaded) in self.step(&Vec::from_iter(again))? {
            let idle = with_load.extract_if(.., |(other, ..)| *other == group).next();
            loaded.round.idle = idle.map(|(.., idle)| idle.round.samples);
            results.push((group, counts, loaded));
        }
        Ok(results)
    }

    fn step(
        &mut self,
        counts: &[(usize, Counts)],
    ) -> Result<Vec<(usize, Counts, Measured)>, Failure> {
        let seed = self.job.next_seed();
        let steps = counts
            .iter()
            .map(|&(group, counts)| (group, self.benchmarks[group].steps(self.job, counts, seed)));
        let mut results = Vec::new();
        for (place, replies) in self.ask(steps.collect())? {
            let (group, counts) = counts[place];
            let (timings, costs): (Vec<_>, Vec<_>) =
                replies.into_iter().map(|(rank, (timing, costs))| (timing, (rank, costs))).unzip();
            let mut measured = self.benchmarks[group].figures(self.job, counts, timings);
            measured.round.started -= measured.wall_time;
            for (rank, costs) in costs {
                costs.add_to(&mut measured.round);
                if !self.benchmarks[group].sleeps() {
                    self.job.note_cpu_use(rank, costs.cpu);
                }
            }
            results.push((group, counts, measured));
        }
        Ok(results)
    }

    pub fn disconnect(&mut self, groups: &[usize]) -> Result<(), Failure> {
        let request = |&group: &usize| {
            (
                group,
                (Phase::new("disconnecting"), vec![(self.benchmarks[group].ranks(), Disconnect)]),
            )
        };
        self.ask(groups.iter().map(request).collect()).map(drop)
    }

    /// Returns the replies of the groups that had no fault, each beside its place in `requests`.
    fn ask<C: Call>(
        &mut self,
        requests: Vec<(usize, (Phase, Requests<C>))>,
    ) -> Result<Vec<(usize, Replies<C>)>, Failure> {
        let (groups, requests): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
        let results = self.job.launcher.ask_groups(requests, self.on_fault)?;
        let mut replied = Vec::new();
        for (place, result) in results.into_iter().enumerate() {
            match result {
                Ok(replies) => replied.push((place, replies)),
                Err(fault) => self.faults[groups[place]] = Some(fault),
            }
        }
        Ok(replied)
    }
}
