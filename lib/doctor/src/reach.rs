//! Whether hosts reach each other over the fabric: each exchanges data with the next, in a ring.
//! Hosts with a port that found no way then try a few of each other.

use std::collections::BTreeSet;

use fabbench_inventory::Interface;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::networks::Survey;
use crate::{
    Check, Host, Probe, ProbeError, ProbePort, ProbeResult, ProbeStatus, Status, networks,
};

/// A host with virtual functions may have hundreds of ports. The best of them are tried.
const MAX_PORTS: usize = 32;

/// The ring, and then four further partners on either side: all pairs of up to nine hosts.
pub const REACH_ROUNDS: usize = 5;

/// An exchange between two hosts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairProbe {
    /// Their places in the list of hosts.
    pub hosts: [usize; 2],
    /// The port of each.
    pub ports: [ProbePort; 2],
    /// Whether they are neighbours in the ring. Only then is a failure held against them.
    pub are_neighbours: bool,
}

/// The ports that passed their loopback, best first.
fn proven(host: &Host) -> impl Iterator<Item = &ProbePort> {
    host.probes.iter().flatten().filter_map(|result| match (&result.probe, &result.status) {
        (Probe::Loopback(transfer), ProbeStatus::Succeeded(_)) => Some(transfer),
        _ => None,
    })
}

/// The exchanges of a round below [`REACH_ROUNDS`], given the results of those before it. The first
/// is a ring of the hosts that passed their loopback. Healthy hosts behind switches need no other.
pub fn plan_reach(
    hosts: &mut [Host],
    round: usize,
    results: &[(PairProbe, ProbeResult)],
) -> Vec<PairProbe> {
    networks::find(hosts, results);
    let ring = match round {
        0 => Vec::from_iter((0..hosts.len()).filter(|&n| proven(&hosts[n]).next().is_some())),
        _ => Vec::from_iter(Survey::new(hosts).in_doubt(results)),
    };
    let unordered = |[a, b]: [usize; 2]| (a.min(b), a.max(b));
    let mut tried = BTreeSet::from_iter(results.iter().map(|(pair, _)| unordered(pair.hosts)));
    let kind = |n: usize, port: &ProbePort| {
        (port.interface, hosts[n].inventory.port(&port.device, port.port).map(|port| port.kind))
    };
    let is_verbs = |port: &&ProbePort| port.interface == Interface::Verbs;
    let pair = |(&a, &b): (&usize, &usize)| {
        let mut all = proven(&hosts[a]).flat_map(|x| proven(&hosts[b]).map(move |y| [x, y]));
        let mut ports = all.find(|[x, y]| kind(a, x) == kind(b, y))?.map(ProbePort::clone);
        let all = [a, b].map(|n| proven(&hosts[n]).filter(is_verbs).take(MAX_PORTS).collect_vec());
        if is_verbs(&&ports[0]) && all.iter().any(|ports| ports.len() > 1) {
            for (end, all) in ports.iter_mut().zip(all) {
                let mut names = all.iter().map(|port| format!("{}:{}", port.device, port.port));
                end.all_ports = Some(names.join(","));
            }
        }
        Some(PairProbe { hosts: [a, b], ports, are_neighbours: round == 0 })
    };
    let pairs = ring.iter().zip(ring.iter().cycle().skip(round.max(1)));
    pairs.filter(|&(&a, &b)| a != b && tried.insert(unordered([a, b]))).filter_map(pair).collect()
}

/// Turns the results into checks, and sets [`Host::networks`]. A host that reaches one neighbour is not blamed for the
/// other, unless that one also reaches somebody.
pub fn check_reach(hosts: &mut [Host], pairs: &[(PairProbe, ProbeResult)]) -> Vec<Check> {
    let worked = |result: &ProbeResult| matches!(result.status, ProbeStatus::Succeeded(_));
    let linked: BTreeSet<_> = pairs
        .iter()
        .filter(|(_, result)| worked(result))
        .flat_map(|(pair, _)| pair.hosts)
        .collect();
    let mut checks = vec![None; hosts.len()];
    networks::find(hosts, pairs);
    let survey = Survey::new(hosts);
    let is_switchless = survey.is_switchless();
    for (PairProbe { hosts: [a, b], are_neighbours, .. }, result) in pairs {
        let needs_way = *are_neighbours && !(is_switchless && survey.are_apart([*a, *b]));
        let (blamed, peer) =
            if linked.contains(a) && !linked.contains(b) { (b, a) } else { (a, b) };
        if !worked(result) && needs_way {
            checks[*blamed] = Some(failure(&hosts[*blamed].name, &hosts[*peer].name, result));
        } else if let ProbeStatus::Succeeded(answer) = &result.status {
            let port = if answer.reached.is_empty() { "" } else { ", on the best port only" };
            let message = format!("with a neighbouring host{port}: {}", answer.detail);
            for &end in [a, b] {
                checks[end].get_or_insert(Check::new(
                    "reach",
                    &hosts[end].name,
                    Status::Pass,
                    &message,
                ));
            }
        }
    }
    let tried: BTreeSet<_> = pairs.iter().flat_map(|(pair, _)| pair.hosts).collect();
    for (n, host) in hosts.iter().enumerate().filter(|(n, _)| !tried.contains(n)) {
        let reason = match proven(host).next() {
            Some(_) => "no neighbouring host has a working port of the same kind",
            None => "no port has passed a loopback transfer, so no other host was tried",
        };
        checks[n] = host
            .inventory
            .has_hardware()
            .then(|| Check::new("reach", &host.name, Status::Skip, reason));
    }
    checks.into_iter().flatten().chain(networks::check(hosts, &survey, pairs, &linked)).collect()
}

fn failure(host: &str, peer: &str, result: &ProbeResult) -> Check {
    let problem = format!("the exchange with {peer} over the fabric failed: {}", result.describe());
    match &result.status {
        ProbeStatus::NotRun(why) => Check::new("reach", host, Status::Skip, why),
        ProbeStatus::Failed(ProbeError { failed_bytes: Some(2..), .. }) => {
            Check::new("mtu", host, Status::Fail, format!("1 B arrives, but {problem}")).remedy(
                "Something between them drops large frames: raise the MTU of every switch port \
                 on the path, or lower it on the hosts",
            )
        }
        _ => Check::new("reach", host, Status::Fail, problem).remedy(
            "Check that both are cabled to one fabric and share a partition or VLAN; on RoCE, \
             that they can ping each other there and that UDP port 4791 is open",
        ),
    }
}
