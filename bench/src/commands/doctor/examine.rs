//! The launcher's side: has every host examined at once, then has them try to reach each other.

use super::child::first_cause;
use super::probe::job_key;
use crate::control::{Fault, Launcher, Phase};
use crate::exit::Failure;
use crate::protocol::probe::{End, Examine, Reach};
use fabbench_doctor::{
    Check, Host, PairProbe, ProbeResult, REACH_ROUNDS, Status, check_reach, diagnose, plan_reach,
};
use fabbench_launch::HostFailure;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

/// How much longer than its probes' deadline a host may take.
const SLACK: Duration = Duration::from_secs(2);

/// Examines each host of a job, and returns those that answered, with all checks. A host that
/// cannot be reached is a failed check. `request` gets each host's name.
pub fn examine(
    launcher: &mut Launcher,
    request: impl Fn(&str) -> Examine,
) -> Result<(Vec<Host>, Vec<Check>), Failure> {
    // Under srun or mpirun a host may have several ranks.
    let mut seen = HashSet::new();
    let first_ranks =
        launcher.ranks().iter().enumerate().filter(|(_, info)| seen.insert(&info.host));
    let requests = Vec::from_iter(first_ranks.map(|(rank, info)| {
        let mut request = request(&info.host);
        let ranks = &mut request.requirements.ranks_per_host;
        *ranks = Some(info.local_count as u32).max(*ranks);
        (rank, request)
    }));
    let mut failed = Vec::from_iter(launcher.unreached.iter().map(unreachable));
    let (mut ranks, mut hosts) = (Vec::new(), Vec::new());
    for (rank, reply) in launcher.ask_separately(&phase(launcher, "being examined"), requests)? {
        match reply {
            Ok(host) => {
                hosts.push(Host { name: launcher.ranks()[rank].host.clone(), ..host });
                ranks.push(rank);
            }
            Err(fault) => failed.push(lost(launcher, rank, fault)),
        }
    }
    let mut checks = diagnose(&hosts);
    if hosts.len() > 1 && hosts.iter().all(|host| host.probes.is_some()) {
        checks.extend(reach(launcher, &ranks, &mut hosts, &mut failed)?);
    }
    checks.append(&mut failed);
    Ok((hosts, checks))
}

/// Runs the transfers between hosts, round by round. `ranks` has one for each host.
fn reach(
    launcher: &mut Launcher,
    ranks: &[usize],
    hosts: &mut [Host],
    failed: &mut Vec<Check>,
) -> Result<Vec<Check>, Failure> {
    let mut results = Vec::new();
    for round in 0..REACH_ROUNDS {
        let mut pairs = plan_reach(hosts, round, &results);
        pairs.retain(|pair| pair.hosts.iter().all(|&n| !launcher.lost.contains_key(&ranks[n])));
        results.extend(transfer(launcher, ranks, pairs, failed)?);
    }
    Ok(check_reach(hosts, &results))
}

/// Runs the transfers of one round at once.
fn transfer(
    launcher: &mut Launcher,
    ranks: &[usize],
    pairs: Vec<PairProbe>,
    failed: &mut Vec<Check>,
) -> Result<Vec<(PairProbe, ProbeResult)>, Failure> {
    let (key, mut requests) = (job_key()?, BTreeMap::new());
    for (index, pair) in pairs.iter().enumerate() {
        for (side, port) in pair.ports.iter().enumerate() {
            let (rank, peer) = (ranks[pair.hosts[side]], ranks[pair.hosts[1 - side]]);
            let request = requests.entry(rank).or_insert(Reach { ends: Vec::new(), key });
            request.ends.push(End { number: 2 * index + side, port: port.clone(), peer });
        }
    }
    let (phase, mut results) = (phase(launcher, "reaching its neighbours"), BTreeMap::new());
    for (rank, reply) in launcher.ask_separately(&phase, requests)? {
        match reply {
            Ok(ends) => results.extend(ends),
            Err(fault) => failed.push(lost(launcher, rank, fault)),
        }
    }
    let whole = |(index, pair)| {
        Some((
            pair,
            first_cause([results.remove(&(2 * index))?, results.remove(&(2 * index + 1))?]),
        ))
    };
    Ok(pairs.into_iter().enumerate().filter_map(whole).collect())
}

/// A host runs two batches of probes, one after the other.
fn phase(launcher: &Launcher, doing: &str) -> Phase {
    Phase { doing: doing.to_owned(), time_limit: 2 * (launcher.timeout + SLACK) }
}

fn unreachable(HostFailure { host, phase, cause, remedy }: &HostFailure) -> Check {
    Check::new("launch", host, Status::Fail, format!("unreachable while {phase}: {cause}"))
        .remedy(remedy)
}

fn lost(launcher: &Launcher, rank: usize, fault: Fault) -> Check {
    Check::new("launch", &launcher.ranks()[rank].host, Status::Fail, fault.cause)
        .remedy(fault.advice)
}
