//! The launcher's side: has every host examined at once, then has them try to reach each other.

use super::rank::{Order, Report};
use crate::exit::Failure;
use fabbench_doctor::{
    Check, Host, PairProbe, ProbeResult, Requirements, Status, check_reach, diagnose, plan_reach,
};
use fabbench_launch::{Event, HostFailure, Job, Placement};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How much longer than its probes' deadline a host may stay silent.
const SLACK: Duration = Duration::from_secs(2);

/// How hosts are to be examined.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Visit {
    /// By default, each host's own `FABBENCH_ROOT` or `/`.
    pub root: Option<PathBuf>,
    /// Runs the probes under another root too.
    pub live: bool,
    pub timeout: Duration,
}

/// Examines each host of a placement, and returns those that answered with all checks. One that
/// cannot be reached is a failed check.
pub fn examine(
    placement: &Placement,
    visit: &Visit,
    wants: impl Fn(&str) -> Requirements,
) -> Result<(Vec<Host>, Vec<Check>), Failure> {
    let (job, unreached) = Job::start_tolerant(placement, "doctor", visit.timeout)?;
    let lost = unreached.into_iter().map(unreachable).collect();
    let mut round = Round { job, patience: visit.timeout + SLACK, lost };
    let (ranks, hosts): (Vec<_>, Vec<_>) = round.examine(visit, wants)?.into_iter().unzip();
    let mut checks = diagnose(&hosts);
    if hosts.len() > 1 && hosts.iter().all(|host| host.probes.is_some()) {
        checks.extend(check_reach(&hosts, &round.reach(&ranks, plan_reach(&hosts))?));
    }
    checks.append(&mut round.lost);
    Ok((hosts, checks))
}

fn unreachable(HostFailure { host, phase, cause, remedy }: HostFailure) -> Check {
    Check::new("launch", &host, Status::Fail, format!("unreachable while {phase}: {cause}"))
        .remedy(remedy)
}

struct Round {
    job: Job,
    patience: Duration,
    lost: Vec<Check>,
}

impl Round {
    fn examine(
        &mut self,
        visit: &Visit,
        wants: impl Fn(&str) -> Requirements,
    ) -> Result<BTreeMap<usize, Host>, Failure> {
        let names: Vec<_> = self.job.ranks().iter().map(|rank| rank.host.clone()).collect();
        // Under srun or mpirun a host may have several ranks.
        let mut seen = HashSet::new();
        let mut awaited: BTreeSet<_> =
            (0..names.len()).filter(|&rank| seen.insert(&names[rank])).collect();
        for &rank in &awaited {
            let (mut wants, started) = (wants(&names[rank]), self.job.ranks()[rank].local_count);
            wants.ranks_per_host = wants.ranks_per_host.max(Some(started as u32));
            self.send(rank, &Order::Examine(visit.clone(), wants))?;
        }
        let mut hosts = BTreeMap::new();
        while let Some((rank, report)) = self.next(&mut awaited, "being examined")? {
            if let Report::Examined(host) = report {
                hosts.insert(rank, Host { name: names[rank].clone(), ..*host });
                awaited.remove(&rank);
            }
        }
        Ok(hosts)
    }

    /// Runs all legs at once, carrying the letters between each one's ends. `ranks` is by host.
    fn reach(
        &mut self,
        ranks: &[usize],
        legs: Vec<PairProbe>,
    ) -> Result<Vec<(PairProbe, ProbeResult)>, Failure> {
        let mut ends = BTreeMap::<usize, Vec<_>>::new();
        for (number, leg) in legs.iter().enumerate() {
            for (side, port) in leg.ports.iter().enumerate() {
                ends.entry(ranks[leg.hosts[side]])
                    .or_default()
                    .push((2 * number + side, port.clone()));
            }
        }
        let mut awaited = ends.keys().copied().collect();
        let key = super::probe::job_key()?;
        for (rank, ends) in ends {
            self.send(rank, &Order::Reach { ends, key, timeout: self.patience - SLACK })?;
        }
        let mut results = BTreeMap::new();
        while let Some((rank, report)) = self.next(&mut awaited, "reaching its neighbours")? {
            match report {
                Report::Letter(end, line) if end / 2 < legs.len() => {
                    self.send(
                        ranks[legs[end / 2].hosts[1 - end % 2]],
                        &Order::Letter(end ^ 1, line),
                    )?;
                }
                Report::Reached(ends) => {
                    results.extend(ends);
                    awaited.remove(&rank);
                }
                _ => {}
            }
        }
        let whole = |(number, leg)| {
            let ends = [results.remove(&(2 * number))?, results.remove(&(2 * number + 1))?];
            Some((leg, super::child::first_cause(ends)))
        };
        Ok(legs.into_iter().enumerate().filter_map(whole).collect())
    }

    fn send(&mut self, rank: usize, order: &Order) -> Result<(), Failure> {
        self.job.send(rank, order).map_err(Failure::incomplete)
    }

    /// The next report, until no rank is awaited. Ranks that die or fall silent become findings.
    fn next(
        &mut self,
        awaited: &mut BTreeSet<usize>,
        doing: &str,
    ) -> Result<Option<(usize, Report)>, Failure> {
        // A host runs two batches of probes, one after the other.
        let deadline = Instant::now() + 2 * self.patience;
        while !awaited.is_empty() {
            match self.job.next_event(deadline) {
                Event::Message(rank, report) => return Ok(Some((rank, report))),
                Event::Lost { rank, cause, output } if awaited.remove(&rank) => {
                    self.lose(rank, format!("its process {cause} while {doing}. {output}"));
                }
                Event::Lost { .. } => {}
                Event::Interrupted => return Err(Failure::interrupted("examining the hosts")),
                Event::TimedOut => {
                    for rank in std::mem::take(awaited) {
                        self.lose(rank, format!("it stopped answering while {doing}"));
                    }
                }
            }
        }
        Ok(None)
    }

    fn lose(&mut self, rank: usize, how: String) {
        let check = Check::new("launch", &self.job.ranks()[rank].host, Status::Fail, how.trim());
        self.lost.push(
            check.remedy("Read `dmesg` on that host; if it is only overloaded, raise --timeout"),
        );
    }
}
