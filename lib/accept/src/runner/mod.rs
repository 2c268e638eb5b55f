//! The steps of a run: counters, the first pass, the retests, the soak, and counters again.

mod gpus;
mod one_host;
mod paths;
mod retest;
mod soak;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use fabbench_doctor::Check;
use fabbench_inventory::Counters;

use crate::matrix::State;
use crate::plan::Round;
use crate::suspects::Suspects;
use crate::thresholds::Thresholds;
use crate::{Batch, Entry, Evidence, Link, Measurement, Metric, Plan, Reading, Stage, Tuning};

/// The most links that are tried to see whether sends can fill them.
const TUNING_LINKS: usize = 3;
/// The flow labels with which each is tried.
const TUNING_PATHS: u8 = 6;
/// An estimate is announced again when it is wrong by this factor, and by more than this time.
const ESTIMATE_ERROR: (f64, Duration) = (1.3, Duration::from_secs(5));

/// What measures: real ranks, or a simulation.
pub trait Backend {
    /// What ends the whole run.
    type Error;

    /// Each link's measurement, in order; `None` only where a host was lost.
    fn measure(
        &mut self,
        batch: Batch,
        links: &[Link],
    ) -> Result<Vec<Option<Measurement>>, Self::Error>;

    /// The same in a run on one host, from the port of one rail to that of another, or to itself.
    fn measure_within_host(
        &mut self,
        batch: Batch,
        rails: &[(usize, usize)],
    ) -> Result<Vec<Option<Measurement>>, Self::Error>;

    /// The counters of each port that still answers, by host and rail.
    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, Self::Error>;

    /// The hosts that are gone, and how.
    fn lost_hosts(&self) -> Vec<(usize, String)>;

    /// Saves new evidence.
    fn save(&mut self, entries: &[Entry]) -> Result<(), Self::Error>;

    /// Shows that `done` of a stage's `total` steps are over.
    fn progress(&mut self, stage: &str, done: u64, total: u64);

    /// Says how long the rest will take, where the rounds so far have shown the estimate wrong.
    fn revise_estimate(&mut self, remaining: Duration);

    /// The time. It does not jump when the system's clock is set.
    fn now(&self) -> SystemTime {
        static START: LazyLock<(SystemTime, Instant)> =
            LazyLock::new(|| (SystemTime::now(), Instant::now()));
        START.0 + START.1.elapsed()
    }
}

/// Measures whatever the evidence still lacks. After an error, it holds all that was finished.
pub fn run<B: Backend>(
    plan: &Plan,
    evidence: &mut Evidence,
    backend: &mut B,
) -> Result<(), B::Error> {
    let (suspects, retest_tuning) = (Suspects::new(plan, evidence), evidence.tuning);
    let mut runner = Runner { plan, evidence, backend, suspects, retest_tuning };
    runner.start()?;
    runner.read_counters(Entry::Baseline)?;
    if plan.layout.hosts.len() == 1 {
        runner.check_one_host()?;
        runner.test_gpus()?;
    } else {
        runner.first_pass()?;
        runner.retest()?;
        runner.test_gpus()?;
        runner.soak()?;
    }
    runner.read_counters(Entry::FinalCounters)
}

struct Runner<'a, B> {
    plan: &'a Plan,
    evidence: &'a mut Evidence,
    backend: &'a mut B,
    suspects: Suspects<'a>,
    /// Once a tuning has made a link pass, every retest starts with it.
    retest_tuning: Tuning,
}

impl<B: Backend> Runner<'_, B> {
    fn start(&mut self) -> Result<(), B::Error> {
        let Plan { absent, renewed, checks, layout, .. } = self.plan;
        let is_absent = |name: &String| absent.iter().any(|&host| layout.hosts[host] == *name);
        // A check of all hosts together cannot be repeated on a few of them.
        let still_hold = self.evidence.checks.iter().filter(|check| {
            is_absent(&check.host) || !absent.is_empty() && !layout.hosts.contains(&check.host)
        });
        let found = checks.iter().filter(|check| check.is_finding());
        let mut checks = Vec::from_iter(found.cloned());
        let kept = Vec::from_iter(still_hold.filter(|check| !checks.contains(check)).cloned());
        checks.extend(kept);
        let with_port = |check: Check| (check.port.clone(), check);
        let started = Entry::Started { absent: absent.clone(), renewed: renewed.clone() };
        self.record(vec![started, Entry::Checks(checks.into_iter().map(with_port).collect())])
    }

    fn record(&mut self, mut entries: Vec<Entry>) -> Result<(), B::Error> {
        let now = self.backend.now().into();
        if now != self.evidence.now {
            entries.insert(0, Entry::Time(now));
        }
        entries.iter().for_each(|entry| self.evidence.add(entry));
        for (host, why) in self.backend.lost_hosts() {
            if !self.evidence.lost.contains_key(&host) {
                let lost = Entry::HostLost(host, why);
                self.evidence.add(&lost);
                entries.push(lost);
            }
        }
        self.backend.save(&entries)
    }

    fn read_counters(
        &mut self,
        entry: fn(usize, usize, Counters) -> Entry,
    ) -> Result<(), B::Error> {
        let ports = self.backend.counters()?.into_iter();
        self.record(ports.map(|((host, rail), counters)| entry(host, rail, counters)).collect())
    }

    fn since(&self, start: SystemTime) -> Duration {
        self.backend.now().duration_since(start).unwrap_or_default()
    }

    fn batch(&self, metric: Metric, stage: Stage) -> Batch {
        let batch = Batch {
            metric,
            stage,
            tuning: Tuning::Default,
            // Where one queue pair cannot fill a link, one path may not either.
            path: (self.evidence.tuning == Tuning::Default).then_some(0),
            all_rails: false,
            gpus: [false; 2],
            time: self.plan.time_of(metric),
        };
        tuned(batch, self.evidence.tuning)
    }

    /// Measures and records links. Those of lost or absent hosts are left out.
    fn measure(
        &mut self,
        batch: Batch,
        mut links: Vec<Link>,
    ) -> Result<Vec<(Link, Measurement)>, B::Error> {
        links.retain(|&link| self.evidence.can_measure(link));
        let measurements = match links.first() {
            None => return Ok(Vec::new()),
            Some(link) if link.rail == self.plan.layout.all_rails() => {
                let rails = self.plan.layout.main_rails();
                let on_each = |&link: &Link| rails.iter().map(move |&rail| Link { rail, ..link });
                let batch = Batch { all_rails: rails.len() > 1, ..batch };
                let each = Vec::from_iter(links.iter().flat_map(on_each));
                self.backend.measure(batch, &each)?.chunks(rails.len()).map(total).collect()
            }
            Some(_) => self.backend.measure(batch, &links)?,
        };
        let ended = links.into_iter().zip(measurements);
        let ended = Vec::from_iter(ended.filter_map(|(link, end)| Some((link, end?))));
        self.record(ended.iter().map(|(link, end)| entry(batch, *link, &end.reading)).collect())?;
        Ok(ended)
    }

    fn first_pass(&mut self) -> Result<(), B::Error> {
        let rounds = self.plan.rounds();
        if let Some(first) = rounds.first().filter(|_| self.evidence.matrices.is_empty()) {
            self.choose_tuning(&first.links)?;
        }
        let rounds = Vec::from_iter(rounds.iter().filter(|round| self.lacks(round)));
        let mut remaining: Duration =
            rounds.iter().map(|round| self.plan.time_of_round(round)).sum();
        let (start, mut planned, mut announced_pace) = (self.backend.now(), Duration::ZERO, 1.0);
        for (done, round) in rounds.iter().enumerate() {
            self.backend.progress("rounds", done as u64, rounds.len() as u64);
            self.measure_round(round)?;
            let time = self.plan.time_of_round(round);
            (planned, remaining) = (planned + time, remaining - time);
            let pace = self.since(start).div_duration_f64(planned);
            let (slow, fast) = (pace.max(announced_pace), pace.min(announced_pace));
            if slow > fast * ESTIMATE_ERROR.0 && remaining.mul_f64(slow - fast) > ESTIMATE_ERROR.1 {
                self.backend.revise_estimate(remaining.mul_f64(pace) + self.plan.soak);
                announced_pace = pace;
            }
        }
        Ok(())
    }

    /// Sends on one queue pair may not fill a fast link. If only writes do, the whole run uses
    /// them, so that not every link needs a retest.
    fn choose_tuning(&mut self, links: &[Link]) -> Result<(), B::Error> {
        for &link in links.iter().take(TUNING_LINKS).filter(|_| self.plan.try_writes) {
            let thresholds = Thresholds::new(self.plan, self.evidence, link.rail, Metric::OneWay);
            let sends = self.batch(Metric::OneWay, Stage::Recheck);
            // Sends may be slow only on one of several equal paths.
            let paths = if self.plan.flow_label(sends, link).is_some() { TUNING_PATHS } else { 1 };
            let sends =
                (0..paths).map(|path| Batch { path: Some(path), ..sends }).collect::<Vec<_>>();
            let writes = Batch { path: None, tuning: Tuning::Writes, ..sends[0] };
            for batch @ Batch { tuning, .. } in sends.into_iter().chain([writes]) {
                if thresholds.expected(link).is_none() {
                    return Ok(());
                }
                match self.measure(batch, vec![link])?.pop() {
                    Some((_, end)) if thresholds.accepts(link, &end.reading) => {
                        self.retest_tuning = tuning;
                        return self.record(vec![Entry::Tuned(tuning)]);
                    }
                    Some((_, end)) if !end.reading.is_broken() => {}
                    _ => break,
                }
            }
        }
        Ok(())
    }

    fn is_missing(&self, metric: Metric, link: Link) -> bool {
        self.evidence.cell(metric, link).state == State::Untested && self.evidence.can_measure(link)
    }

    fn lacks(&self, round: &Round) -> bool {
        round.steps().any(|(metric, links)| links.iter().any(|&link| self.is_missing(metric, link)))
    }

    /// A pair that breaks skips the rest of its round, since each try may cost a time-out.
    fn measure_round(&mut self, round: &Round) -> Result<(), B::Error> {
        let mut broken = BTreeMap::new();
        for (metric, mut links) in round.steps() {
            let batch = self.batch(metric, Stage::FirstPass);
            // The bisection's rates are added up, so a resumed run takes them all again.
            links.retain(|&link| metric == Metric::Bisection || self.is_missing(metric, link));
            let skipped = |&link: &Link| Some(entry(batch, link, broken.get(&link.unordered())?));
            self.record(links.iter().filter_map(skipped).collect())?;
            links.retain(|link| !broken.contains_key(&link.unordered()));
            for (link, Measurement { reading, .. }) in self.measure(batch, links)? {
                broken.extend(reading.is_broken().then(|| (link.unordered(), reading)));
            }
        }
        Ok(())
    }
}

/// Latency and the data check are always measured with sends.
fn tuned(batch: Batch, tuning: Tuning) -> Batch {
    let applies = !batch.metric.is_latency() && batch.metric != Metric::Integrity;
    Batch { tuning: if applies { tuning } else { Tuning::Default }, ..batch }
}

fn entry(Batch { metric, stage, tuning, .. }: Batch, link: Link, reading: &Reading) -> Entry {
    Entry::Measured { metric, link, stage, tuning, reading: reading.clone() }
}

/// The sum over a pair's rails, or the first thing that went wrong.
fn total(rails: &[Option<Measurement>]) -> Option<Measurement> {
    let mut sum = 0.0;
    for rail in rails {
        match rail {
            Some(Measurement { reading: Reading::Bandwidth(gbps), .. }) => sum += gbps,
            other => return other.clone(),
        }
    }
    Some(Reading::Bandwidth(sum).into())
}
