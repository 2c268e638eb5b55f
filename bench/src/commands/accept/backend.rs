//! The job's ranks, as the backend that `fabbench_accept` measures with.

use super::pairs::{self, Capacity, Pair, PairResult};
use super::preflight::{PortRanks, assign};
use super::{Args, in_whole_seconds, unwritable};
use crate::control::{Fault, FaultKind, Phase};
use crate::exit::{Failure, tell};
use crate::job::{Host, Job};
use crate::protocol::ReadCounters;
use fabbench_accept::journal::Journal;
use fabbench_accept::{
    Backend, Batch, Entry, Link, Measurement, Metric, Plan, Reading, Stage, Tuning,
};
use fabbench_fabric::ErrorKind;
use fabbench_inventory::{Counters, Interface};
use fabbench_results::{Condition, Round, Row, RunWriter, Series};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// From this expected rate on, a link needs large windows.
const FAST_GBPS: f64 = 9.0;
/// How often progress goes into a log, where no bar can be drawn.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub struct Ranks<'a> {
    args: &'a Args,
    plan: &'a Plan,
    job: &'a mut Job,
    port_ranks: PortRanks,
    writer: &'a mut RunWriter,
    journal: Journal,
    bar: ProgressBar,
    logged: Instant,
    /// Whether any pair has given a figure.
    works: bool,
}

impl<'a> Ranks<'a> {
    pub fn new(
        args: &'a Args,
        plan: &'a Plan,
        job: &'a mut Job,
        port_ranks: PortRanks,
        writer: &'a mut RunWriter,
        journal: Journal,
    ) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}");
        let bar = ProgressBar::new(0).with_style(style.expect("a valid template"));
        let bar = bar.with_finish(ProgressFinish::AndClear);
        Self {
            args,
            plan,
            job,
            port_ranks,
            writer,
            journal,
            bar,
            logged: Instant::now(),
            works: false,
        }
    }

    pub fn into_journal(self) -> Journal {
        self.journal
    }

    fn rank(&self, host: usize, rail: usize) -> Result<usize, Failure> {
        self.port_ranks.ranks.get(&(host, rail)).copied().ok_or_else(|| {
            let name = &self.plan.layout.hosts[host];
            Failure::incomplete(format_args!(
                "a port of {name} is no longer active, so its links cannot be retested"
            ))
        })
    }

    fn capacity(&self, rails: impl Iterator<Item = usize>) -> Capacity {
        let rails = BTreeSet::from_iter(rails);
        let ports =
            || rails.iter().flat_map(|&rail| self.plan.layout.rails[rail].ports.iter().flatten());
        let mut rates = ports().filter_map(|port| port.expected_gbps.or(port.nominal_gbps()));
        // libfabric may show no rate, and the adapters that need it are the fastest.
        let has_adapter = |host: &Host| host.inventory.usable_ports().iter().any(|p| !p.software);
        let is_fast = rates.any(|gbps| gbps >= FAST_GBPS)
            || self.job.transport.uses(Interface::Ofi) && self.job.hosts.iter().any(has_adapter);
        Capacity { is_fast, bonded_links: ports().map(|port| port.links).max().unwrap_or(1) }
    }

    /// Measures from the first rank of each pair to the second. `links` name the pairs in readings.
    fn measure_pairs(
        &mut self,
        batch: Batch,
        links: &[Link],
        pairs: &[(usize, usize)],
    ) -> Result<Vec<Option<Measurement>>, Failure> {
        for &(from, to) in pairs {
            // The rank at the far end of a loopback shares the port, and so the GPU.
            let far = if Some(to) == self.port_ranks.loopback { from } else { to };
            for (rank, owner, on_gpu) in [(from, from, batch.gpus[0]), (to, far, batch.gpus[1])] {
                self.job
                    .use_gpu(rank, self.port_ranks.gpus.get(&owner).copied().filter(|_| on_gpu));
            }
        }
        let capacity = self.capacity(links.iter().map(|link| link.rail));
        let pair = |(&link, &ranks): (&Link, &(usize, usize))| {
            let is_within_host = link.from == link.to;
            let flow_label = self.plan.flow_label(batch, link).filter(|_| !is_within_host);
            // These pairs only try one path among many, so a dead one must not cost a time-out.
            let brief_discovery =
                is_within_host && batch.metric.is_latency() || batch.path > Some(0);
            Pair { ranks, flow_label, brief_discovery }
        };
        let tuned = Vec::from_iter(links.iter().zip(pairs).map(pair));
        let results = pairs::measure(self.job, batch, capacity, &tuned, &self.args.label)?;
        self.check_options(&results)?;
        let ends = links.iter().zip(pairs).zip(results);
        let measurements = ends.map(|((&link, &ranks), result)| match result {
            Ok((series, round, longest_wait)) => {
                Ok(Some(Measurement { reading: self.reading(batch, series, round)?, longest_wait }))
            }
            Err(fault) => Ok(self.fault_reading(link, ranks, fault).map(Measurement::from)),
        });
        measurements.collect()
    }

    /// If every pair refuses an option, the option is wrong. If only some do, they are at fault.
    fn check_options(&self, results: &[PairResult]) -> Result<(), Failure> {
        let refusal = |result: &PairResult| match &result.as_ref().err()?.kind {
            FaultKind::Failed { rank, error } if error.is_refusal() => {
                Some(format!("{}: {}", self.job.label(*rank), error.message))
            }
            _ => None,
        };
        let in_doubt = !self.works && self.args.job.verbs.any_given();
        match results.iter().map(refusal).collect::<Option<Vec<_>>>().as_deref() {
            Some([first, ..]) if in_doubt => Err(Failure::bad_input(first)),
            _ => Ok(()),
        }
    }

    /// `from` and `to` are the ranks at the ends of `link`. A lost rank says nothing about the link.
    fn fault_reading(
        &self,
        link: Link,
        (from, to): (usize, usize),
        fault: Fault,
    ) -> Option<Reading> {
        let (rank, error) = match fault.kind {
            FaultKind::Lost => return None,
            FaultKind::Stalled => return Some(Reading::Broken(fault.cause)),
            FaultKind::Failed { rank, error } => (rank, error),
        };
        let (own, peer) = (self.job.label(rank), from + to - rank);
        let message = match self.job.label(peer) {
            far if far == own => error.message,
            far => format!("{own}, with {far} as rank {peer}: {}", error.message),
        };
        Some(match error.kind {
            ErrorKind::Corrupt if rank == to => Reading::Corrupt(link, message),
            ErrorKind::Corrupt => Reading::Corrupt(link.reversed(), message),
            _ => Reading::Broken(message),
        })
    }

    /// Saves a round as a row, unless it is one of a soak's many intervals.
    fn reading(&mut self, batch: Batch, series: Series, round: Round) -> Result<Reading, Failure> {
        self.works = true;
        let mut series = Series { line_rate_gbit_s: None, ..series };
        series.conditions.insert(match batch.stage {
            _ if batch.metric == Metric::Bisection => Condition::Bisection,
            Stage::FirstPass | Stage::Soak => Condition::UnderLoad,
            Stage::GroupRetest => Condition::RetestInGroup,
            Stage::Retest | Stage::Recheck => Condition::RetestAlone,
            Stage::Reference => Condition::ReferenceAlone,
        });
        series.conditions.insert_if(batch.all_rails, Condition::AllRails);
        series
            .conditions
            .insert_if(batch.tuning == Tuning::StrictOrdering, Condition::StrictOrdering);
        let row = match batch.stage {
            Stage::Soak => Row::of(&series, &[round]),
            _ => self.writer.append(&series, &[round])?,
        };
        Ok(match row.bandwidth_mb_s {
            Some(megabytes) => Reading::Bandwidth(megabytes * 8.0 / 1000.0),
            None => Reading::Latency(
                row.p50_us.unwrap_or_default(),
                row.p99_us.or(row.max_us).unwrap_or_default(),
            ),
        })
    }
}

impl Backend for Ranks<'_> {
    type Error = Failure;

    fn measure(
        &mut self,
        batch: Batch,
        links: &[Link],
    ) -> Result<Vec<Option<Measurement>>, Failure> {
        let pair =
            |link: &Link| Ok((self.rank(link.from, link.rail)?, self.rank(link.to, link.rail)?));
        let pairs = links.iter().map(pair).collect::<Result<Vec<_>, Failure>>()?;
        self.measure_pairs(batch, links, &pairs)
    }

    fn measure_within_host(
        &mut self,
        batch: Batch,
        rails: &[(usize, usize)],
    ) -> Result<Vec<Option<Measurement>>, Failure> {
        let mut pairs = Vec::new();
        for &(from, to) in rails {
            let loopback =
                self.port_ranks.loopback.zip(self.plan.layout.port(0, to)).filter(|_| from == to);
            if let Some((rank, port)) = loopback {
                assign(self.job, rank, port);
            }
            pairs.push((self.rank(0, from)?, loopback.map_or(self.rank(0, to)?, |(rank, _)| rank)));
        }
        self.job.pin(&Vec::from_iter(pairs.iter().flat_map(|&(from, to)| [from, to])), false)?;
        let links = Vec::from_iter(rails.iter().map(|&(rail, _)| Link { rail, from: 0, to: 0 }));
        self.measure_pairs(batch, &links, &pairs)
    }

    /// Asks ranks without a port too, so that one which has stopped answering is noticed.
    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, Failure> {
        let requests = self.port_ranks.ranks.iter().map(|(&(host, rail), &rank)| {
            let port = self.plan.layout.port(host, rail).cloned().unwrap_or_default();
            (rank, ReadCounters { device: port.device, port: port.number })
        });
        let mut replies =
            self.job.launcher.ask_separately(&Phase::new("reading counters"), requests)?;
        let ports = self.port_ranks.ranks.iter();
        Ok(ports.filter_map(|(&port, rank)| Some((port, replies.remove(rank)?.ok()?))).collect())
    }

    fn lost_hosts(&self) -> Vec<(usize, String)> {
        let lost = self.port_ranks.ranks.iter().filter_map(|(&(host, _), rank)| {
            Some((host, self.job.launcher.lost.get(rank)?.to_string()))
        });
        self.port_ranks.lost.iter().cloned().chain(lost).collect()
    }

    fn save(&mut self, entries: &[Entry]) -> Result<(), Failure> {
        for entry in entries {
            if let Entry::HostLost(host, _) = entry {
                self.bar.suspend(|| {
                    tell(format_args!("Going on without {}", self.plan.layout.hosts[*host]))
                });
            }
        }
        self.journal.save(entries).map_err(unwritable(self.writer.folder()))
    }

    fn revise_estimate(&mut self, remaining: Duration) {
        let time = in_whole_seconds(remaining);
        self.bar.suspend(|| {
            tell(format_args!("At the pace so far, the rest takes about {time} and any retests"))
        });
    }

    fn progress(&mut self, stage: &str, done: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.set_position(done);
        self.bar.set_message(stage.to_owned());
        if self.bar.is_hidden() && self.logged.elapsed() > LOG_INTERVAL {
            tell(format_args!("{done} of {total} {stage} done"));
            self.logged = Instant::now();
        }
    }
}
