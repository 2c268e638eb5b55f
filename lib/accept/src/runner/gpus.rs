//! Tests each port's GPU, and tells a slow path to it from a slow link.

use super::{Backend, Runner};
use crate::gpu::{GpuEnd, GpuOutcome, GpuResult, Limits};
use crate::plan::tournament;
use crate::{Batch, Entry, Link, Metric, Reading, Stage};

/// A GPU whose link is at fault gets another partner, up to so many.
const PARTNERS: usize = 4;
/// How often a slow figure is taken, since noise only ever lowers one.
const ATTEMPTS: usize = 2;

/// From the first end to the second.
type Way = [GpuEnd; 2];

impl<B: Backend> Runner<'_, B> {
    pub(super) fn test_gpus(&mut self) -> Result<(), B::Error> {
        let (mut limits, rounds) = (Limits::new(self.plan), self.gpu_rounds());
        for (&end, result) in &self.evidence.gpus {
            let passed = result.outcome == GpuOutcome::Passed;
            result
                .reading
                .figure(Metric::OneWay)
                .filter(|_| passed)
                .inspect(|&gbps| limits.add(&[end], gbps));
        }
        for batches in rounds {
            // All rails are measured before any is judged, so that each has enough peers.
            let mut firsts = Vec::new();
            for (done, mut ways) in batches.iter().cloned().enumerate() {
                ways.retain(|way| self.can_test(way) && way.iter().any(|&end| self.is_open(end)));
                if !ways.is_empty() {
                    self.backend.progress("GPU rounds", done as u64, batches.len() as u64);
                    let readings = self.measure_with(Stage::FirstPass, &ways, [true; 2])?;
                    firsts.extend(
                        ways.into_iter().zip(readings).filter_map(|(way, one)| Some((way, one?))),
                    );
                }
            }
            for (way, reading) in &firsts {
                let ends = Vec::from_iter(way.iter().copied().filter(|&end| self.has_gpu(end)));
                reading.figure(Metric::OneWay).inspect(|&gbps| limits.add(&ends, gbps));
            }
            for (way, reading) in firsts {
                self.judge_way(&limits, way, reading)?;
            }
        }
        Ok(())
    }

    /// For each partner, batches that share no port. Rails take turns.
    fn gpu_rounds(&self) -> Vec<Vec<Vec<Way>>> {
        let layout = &self.plan.layout;
        let way = |(from, near): (usize, usize), (to, far): (usize, usize)| {
            [
                GpuEnd { host: from, rail: near, sends: true },
                GpuEnd { host: to, rail: far, sends: false },
            ]
        };
        if layout.hosts.len() == 1 {
            let tried =
                self.evidence.within_host.iter().filter(|(metric, ..)| *metric == Metric::OneWay);
            let works = tried.filter(|(.., reading)| !reading.is_broken());
            return vec![works.map(|&(_, (from, to), _)| vec![way((0, from), (0, to))]).collect()];
        }
        let batches = |round: usize, rail: usize| {
            let mut members = layout.members(rail);
            members.retain(|&host| self.evidence.is_running(host));
            let there = tournament(rail, &members, round);
            let back = Vec::from_iter(there.iter().map(|link| link.reversed()));
            let ways = move |links: Vec<Link>| {
                Vec::from_iter(links.iter().map(|link| way((link.from, rail), (link.to, rail))))
            };
            [there, back]
                .map(ways)
                .into_iter()
                .filter(move |_| round + 1 < members.len().next_multiple_of(2))
        };
        let round = |round| (0..layout.rails.len()).flat_map(|rail| batches(round, rail)).collect();
        (0..PARTNERS).map(round).collect()
    }

    fn has_gpu(&self, end: GpuEnd) -> bool {
        let path = self.plan.layout.port(end.host, end.rail).and_then(|port| port.gpu.as_ref());
        path.is_some_and(|path| path.unusable.is_none())
    }

    fn is_open(&self, end: GpuEnd) -> bool {
        let result = self.evidence.gpus.get(&end);
        self.has_gpu(end) && result.is_none_or(|result| result.outcome == GpuOutcome::HiddenByLink)
    }

    /// A link that carried nothing before would only cost another time-out.
    fn can_test(&self, &[from, to]: &Way) -> bool {
        let link = Link { rail: from.rail, from: from.host, to: to.host };
        self.evidence.can_measure(link)
            && self.evidence.cell(Metric::OneWay, link).state != crate::matrix::State::Broken
    }

    fn measure_with(
        &mut self,
        stage: Stage,
        ways: &[Way],
        gpus: [bool; 2],
    ) -> Result<Vec<Option<Reading>>, B::Error> {
        let batch = Batch { gpus, ..self.batch(Metric::OneWay, stage) };
        let measurements = if self.plan.layout.hosts.len() == 1 {
            let rails = Vec::from_iter(ways.iter().map(|[from, to]| (from.rail, to.rail)));
            self.backend.measure_within_host(batch, &rails)?
        } else {
            let link = |[from, to]: &Way| Link { rail: from.rail, from: from.host, to: to.host };
            self.backend.measure(batch, &Vec::from_iter(ways.iter().map(link)))?
        };
        self.record(Vec::new())?;
        Ok(measurements.into_iter().map(|one| Some(one?.reading)).collect())
    }

    /// The best of a few attempts on an idle fabric. `None` if a host was lost.
    fn alone(
        &mut self,
        way: Way,
        gpus: [bool; 2],
        limit: f64,
    ) -> Result<Option<Reading>, B::Error> {
        let mut best = 0.0;
        for _ in 0..ATTEMPTS {
            match self.measure_with(Stage::Retest, &[way], gpus)?.pop().flatten() {
                Some(Reading::Bandwidth(gbps)) if gbps < limit => best = gbps.max(best),
                other => return Ok(other),
            }
        }
        Ok(Some(Reading::Bandwidth(best)))
    }

    fn judge_way(&mut self, limits: &Limits, way: Way, first: Reading) -> Result<(), B::Error> {
        let least = |end: GpuEnd| limits.of(end).map_or(0.0, |(gbps, _)| gbps);
        let reaches =
            |reading: &Reading, gbps| reading.figure(Metric::OneWay).is_some_and(|own| own >= gbps);
        let entry = |end, reading: &Reading, with_host_memory: Option<&Reading>, outcome| {
            let (reading, with_host_memory) = (reading.clone(), with_host_memory.cloned());
            Entry::Gpu(end, GpuResult { reading, limit: limits.of(end), with_host_memory, outcome })
        };
        let open = way.into_iter().filter(|&end| self.is_open(end));
        let (good, doubtful): (Vec<_>, Vec<_>) = open.partition(|&end| reaches(&first, least(end)));
        self.record(
            good.iter().map(|&end| entry(end, &first, None, GpuOutcome::Passed)).collect(),
        )?;
        let Some(highest) = doubtful.iter().map(|&end| least(end)).reduce(f64::max) else {
            return Ok(());
        };

        let Some(host) = self.alone(way, [false; 2], highest)? else { return Ok(()) };
        let mut results = Vec::new();
        for &end in &doubtful {
            let Some(own) = self.alone(way, [end.sends, !end.sends], least(end))? else {
                return Ok(());
            };
            let link = host.figure(Metric::OneWay);
            let outcome = match link {
                _ if reaches(&own, least(end)) => GpuOutcome::Passed,
                Some(link)
                    if link >= least(end) || !reaches(&own, link * limits.tolerance(end)) =>
                {
                    GpuOutcome::Failed
                }
                _ => GpuOutcome::HiddenByLink,
            };
            results.push((end, own, outcome));
        }
        // Both ends work alone, so either the first figure was noise or they fail only together.
        if results.len() == 2 && results.iter().all(|result| result.2 == GpuOutcome::Passed) {
            let lowest = least(way[0]).min(least(way[1]));
            let together = match first {
                Reading::Corrupt(..) => Some(first),
                _ => self.alone(way, [true; 2], lowest)?,
            };
            let Some(together) = together else { return Ok(()) };
            if !reaches(&together, lowest) {
                results =
                    Vec::from(way.map(|end| (end, together.clone(), GpuOutcome::FailedTogether)));
            }
        } else if let Reading::Corrupt(..) = first
            && let [(_, reading, outcome @ GpuOutcome::Passed)] = &mut results[..]
            && way.iter().all(|end| {
                self.evidence.gpus.get(end).is_none_or(|known| known.outcome != GpuOutcome::Failed)
            })
        {
            // Wrong data is never noise.
            (*reading, *outcome) = (first, GpuOutcome::FailedTogether);
        }
        self.record(
            results
                .iter()
                .map(|(end, own, outcome)| entry(*end, own, Some(&host), *outcome))
                .collect(),
        )
    }
}
