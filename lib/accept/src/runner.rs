//! The steps of a run: counters, every round, the retests, the soak, and counters again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabbench_inventory::Counters;

use crate::causes::Cause;
use crate::evidence::State;
use crate::plan::{Round, tournament};
use crate::suspects::{ATTEMPTS, Suspects, is_proven, is_settled, judging_order, sample_links};
use crate::thresholds::Thresholds;
use crate::{Entry, Evidence, Link, Metric, Plan, Reading, Stage};

const REFERENCE_LINKS: usize = 3;
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// Each pass uses up an attempt of some link, so this many are never needed.
const MOST_PASSES: u8 = 64;

/// One measurement of several links at once. No port is in two of them.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// What to measure.
    pub metric: Metric,
    /// Why.
    pub stage: Stage,
    /// Whether to turn relaxed ordering on.
    pub relaxed_ordering: bool,
    /// Whether the links load several rails of each host together.
    pub all_rails: bool,
    /// For about how long.
    pub time: Duration,
}

/// What measures: real ranks, or a simulation.
pub trait Backend {
    /// What ends the whole run.
    type Error;

    /// Each link's reading, in order; `None` only where a host has died.
    fn measure(
        &mut self,
        batch: Batch,
        links: &[Link],
    ) -> Result<Vec<Option<Reading>>, Self::Error>;

    /// The counters of each living port, by host and rail.
    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, Self::Error>;

    /// The hosts that are gone, and how.
    fn lost_hosts(&self) -> Vec<(usize, String)>;

    /// Saves new evidence.
    fn save(&mut self, entries: &[Entry]) -> Result<(), Self::Error>;

    /// Shows that `done` of a stage's `total` steps are over.
    fn progress(&mut self, stage: &str, done: u64, total: u64);
}

/// Measures whatever the evidence still lacks. After an error, it holds all that was finished.
pub fn run<R: Backend>(
    plan: &Plan,
    evidence: &mut Evidence,
    backend: &mut R,
) -> Result<(), R::Error> {
    let mut runner = Runner { plan, evidence, backend, keep_relaxed: false };
    let before = runner.backend.counters()?.into_iter();
    runner
        .record(before.map(|((host, rail), read)| Entry::Baseline(host, rail, read)).collect())?;
    let rounds = plan.rounds();
    for (done, round) in rounds.iter().enumerate() {
        runner.backend.progress("rounds", done as u64, rounds.len() as u64);
        runner.first_pass(round)?;
    }
    runner.retest()?;
    runner.soak()?;
    runner.evidence.final_counters = runner.backend.counters()?;
    runner.record(Vec::new())
}

struct Runner<'a, R> {
    plan: &'a Plan,
    evidence: &'a mut Evidence,
    backend: &'a mut R,
    /// Once relaxed ordering has saved a link, every retest starts with it.
    keep_relaxed: bool,
}

impl<R: Backend> Runner<'_, R> {
    fn record(&mut self, mut entries: Vec<Entry>) -> Result<(), R::Error> {
        let news = self
            .backend
            .lost_hosts()
            .into_iter()
            .filter(|(host, _)| !self.evidence.dead.contains_key(host));
        entries.extend(news.map(|(host, why)| Entry::HostLost(host, why)));
        entries.iter().for_each(|entry| self.evidence.add(entry));
        self.backend.save(&entries)
    }

    fn batch(&self, metric: Metric, stage: Stage) -> Batch {
        Batch {
            metric,
            stage,
            relaxed_ordering: false,
            all_rails: false,
            time: self.plan.time_of(metric),
        }
    }

    /// Measures and records links, and returns those that broke.
    fn measure(
        &mut self,
        batch: Batch,
        mut links: Vec<Link>,
    ) -> Result<Vec<(Link, Reading)>, R::Error> {
        links.retain(|&link| self.evidence.is_alive(link));
        let readings = match links.first() {
            None => return Ok(Vec::new()),
            Some(link) if link.rail == self.plan.layout.all_rails() => {
                let rails = self.plan.layout.main_rails();
                let real_rails = links
                    .iter()
                    .flat_map(|&link| rails.iter().map(move |&rail| Link { rail, ..link }));
                let batch = Batch { all_rails: rails.len() > 1, ..batch };
                self.backend
                    .measure(batch, &Vec::from_iter(real_rails))?
                    .chunks(rails.len())
                    .map(total)
                    .collect()
            }
            Some(_) => self.backend.measure(batch, &links)?,
        };
        let mut ended = Vec::from_iter(
            links.into_iter().zip(readings).filter_map(|(link, end)| Some((link, end?))),
        );
        self.record(ended.iter().map(|(link, reading)| entry(batch, *link, reading)).collect())?;
        ended.retain(|(_, reading)| matches!(reading, Reading::Broken(_)));
        Ok(ended)
    }

    /// A pair that breaks skips the rest of its round, since each try may cost a time-out.
    fn first_pass(&mut self, round: &Round) -> Result<(), R::Error> {
        let mut broken = BTreeMap::new();
        for (metric, mut links) in round.steps() {
            let batch = self.batch(metric, Stage::FirstPass);
            let untested = |&link: &Link| self.evidence.cell(metric, link).state == State::Untested;
            // The bisection's rates are added up, so a resumed run takes them all again or none.
            if metric != Metric::Bisection || !links.iter().any(untested) {
                links.retain(untested);
            }
            let out = links
                .iter()
                .filter_map(|&link| Some(entry(batch, link, broken.get(&link.unordered())?)));
            self.record(out.collect())?;
            links.retain(|link| !broken.contains_key(&link.unordered()));
            broken.extend(
                self.measure(batch, links)?.into_iter().map(|(link, why)| (link.unordered(), why)),
            );
        }
        Ok(())
    }

    fn retest(&mut self) -> Result<(), R::Error> {
        let mut suspects = Suspects::new(self.plan);
        for (rail, metric) in judging_order(self.plan) {
            if metric == Metric::OneWay {
                self.measure_references(rail)?;
            }
            let thresholds = Thresholds::new(self.plan, self.evidence, rail, metric);
            for pass in 0..MOST_PASSES {
                let mut causes = suspects.causes(self.evidence, rail, &thresholds);
                if causes.iter().all(|cause| is_proven(self.evidence, metric, cause)) {
                    suspects.settle(&causes);
                    break;
                }
                causes.retain(|cause| !is_proven(self.evidence, metric, cause));
                self.retest_causes(&thresholds, &causes, pass >= ATTEMPTS)?;
            }
        }
        Ok(())
    }

    /// Where the load slows nearly every link, only a link measured alone shows the healthy rate.
    fn measure_references(&mut self, rail: usize) -> Result<(), R::Error> {
        let Some(matrix) = self.evidence.matrices.get(&(rail, Metric::OneWay)) else {
            return Ok(());
        };
        let has_them = self.evidence.references.iter().any(|(link, _)| link.rail == rail);
        let mut links =
            Vec::from_iter(matrix.measured().filter(|(link, _)| self.evidence.is_alive(*link)));
        if has_them || self.plan.layout.members(rail).len() < 4 || links.len() <= REFERENCE_LINKS {
            return Ok(());
        }
        links.select_nth_unstable_by(REFERENCE_LINKS, |one, other| {
            other.1.first.total_cmp(&one.1.first)
        });
        let batch = self.batch(Metric::OneWay, Stage::Reference);
        links[..REFERENCE_LINKS]
            .iter()
            .try_for_each(|(link, _)| self.measure(batch, vec![*link]).map(drop))
    }

    /// Retests each cause's sample links or, once those have failed to prove it, all of its links.
    fn retest_causes(
        &mut self,
        thresholds: &Thresholds,
        causes: &[Cause],
        thorough: bool,
    ) -> Result<(), R::Error> {
        let (metric, width) = (thresholds.metric, self.plan.layout.hosts.len() / 8);
        let chosen = causes.iter().flat_map(|cause| {
            if thorough { cause.links.clone() } else { sample_links(self.evidence, metric, cause) }
        });
        let cell = |link| self.evidence.cell(metric, link);
        let (fresh, rest): (Vec<_>, Vec<_>) = chosen
            .filter(|&link| !is_settled(cell(link)))
            .partition(|&link| thorough && width > 1 && cell(link).retests == 0);
        let groups = pack(fresh, width).into_iter().map(|links| (Stage::GroupRetest, links));
        let batches =
            Vec::from_iter(groups.chain(rest.into_iter().map(|link| (Stage::Retest, vec![link]))));
        let (total, try_relaxed_ordering) =
            (batches.len() as u64, self.plan.try_relaxed_ordering && !metric.is_latency());
        for (done, (stage, links)) in batches.into_iter().enumerate() {
            self.backend.progress(&format!("retests of {}", metric.name()), done as u64, total);
            let link = links[0];
            let last_attempt = self.evidence.cell(metric, link).alone + 1 == ATTEMPTS;
            let relaxed = try_relaxed_ordering && (last_attempt || self.keep_relaxed);
            self.measure(Batch { relaxed_ordering: relaxed, ..self.batch(metric, stage) }, links)?;
            self.keep_relaxed |=
                relaxed && !thresholds.fails(link, self.evidence.cell(metric, link));
        }
        Ok(())
    }

    /// Goes round the tournament on all rails at once: full load, then a check of every byte.
    fn soak(&mut self) -> Result<(), R::Error> {
        let Plan { layout, soak, duration, .. } = self.plan;
        let members = Vec::from_iter((0..layout.rails.len()).map(|rail| layout.members(rail)));
        let interval =
            (*soak / (2 * layout.hosts.len() as u32)).min(LONGEST_INTERVAL).max(*duration);
        if members.iter().all(|hosts| hosts.len() < 2) {
            return Ok(());
        }
        let mut round = 0;
        while self.evidence.soaked < *soak && self.evidence.dead.len() + 1 < layout.hosts.len() {
            self.backend.progress(
                "seconds of soak",
                self.evidence.soaked.as_secs(),
                soak.as_secs(),
            );
            let started = Instant::now();
            let rails = members.iter().enumerate();
            let mut links =
                Vec::from_iter(rails.flat_map(|(rail, hosts)| tournament(rail, hosts, round)));
            links.retain(|&link| self.evidence.is_alive(link));
            let mut idle = true;
            for (metric, time) in [(Metric::TwoWay, interval), (Metric::Integrity, interval / 4)] {
                let batch = Batch { time, ..self.batch(metric, Stage::Soak) };
                let broken = self.measure(batch, links.clone())?;
                links.retain(|link| broken.iter().all(|(other, _)| other != link));
                idle &= links.is_empty();
            }
            // With no link at work, the journal must not fill at the speed of the errors.
            if idle {
                std::thread::sleep(*duration);
            }
            self.record(vec![Entry::Soaked(started.elapsed())])?;
            round += 1;
        }
        Ok(())
    }
}

fn entry(
    Batch { metric, stage, relaxed_ordering: relaxed, .. }: Batch,
    link: Link,
    reading: &Reading,
) -> Entry {
    Entry::Measured { metric, link, stage, relaxed, reading: reading.clone() }
}

/// The sum over a pair's rails, or the first thing that went wrong.
fn total(real_rails: &[Option<Reading>]) -> Option<Reading> {
    let mut sum = 0.0;
    for rail in real_rails {
        match rail {
            Some(Reading::Bandwidth(gbps)) => sum += gbps,
            other => return other.clone(),
        }
    }
    Some(Reading::Bandwidth(sum))
}

/// Deals links into batches of up to `width` that share no host.
fn pack(mut links: Vec<Link>, width: usize) -> Vec<Vec<Link>> {
    // Links that span the same distance seldom share a host, so few batches are open at a time.
    links.sort_by_key(|link| (link.to.wrapping_sub(link.from), link.from));
    let (mut full, mut open) = (Vec::new(), Vec::<(BTreeSet<usize>, Vec<Link>)>::new());
    for link in links {
        let free = open
            .iter()
            .position(|(busy, _)| !busy.contains(&link.from) && !busy.contains(&link.to));
        let index = free.unwrap_or(open.len());
        open.resize_with(open.len().max(index + 1), Default::default);
        open[index].0.extend([link.from, link.to]);
        open[index].1.push(link);
        if open[index].1.len() >= width {
            full.push(open.swap_remove(index).1);
        }
    }
    full.extend(open.into_iter().map(|(_, links)| links));
    full
}
