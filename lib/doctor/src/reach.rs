//! Whether hosts reach each other over the fabric: each exchanges data with the next, in a ring.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Check, Host, Probe, ProbeError, ProbePort, ProbeResult, ProbeStatus, Status};

/// An exchange between two hosts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairProbe {
    /// Their places in the list of hosts.
    pub hosts: [usize; 2],
    /// The port of each.
    pub ports: [ProbePort; 2],
}

/// The ports that passed their loopback, best first.
fn proven(host: &Host) -> impl Iterator<Item = &ProbePort> {
    host.probes.iter().flatten().filter_map(|result| match (&result.probe, &result.status) {
        (Probe::Loopback(transfer), ProbeStatus::Succeeded(_)) => Some(transfer),
        _ => None,
    })
}

/// A ring of the hosts that passed their loopback.
pub fn plan_reach(hosts: &[Host]) -> Vec<PairProbe> {
    let ring: Vec<_> = (0..hosts.len()).filter(|&n| proven(&hosts[n]).next().is_some()).collect();
    let legs = if ring.len() > 2 { ring.len() } else { ring.len().saturating_sub(1) };
    let kind = |n: usize, port: &ProbePort| {
        (port.interface, hosts[n].inventory.port(&port.device, port.port).map(|port| port.kind))
    };
    let leg = |(&a, &b): (&usize, &usize)| {
        let mut pairs = proven(&hosts[a]).flat_map(|x| proven(&hosts[b]).map(move |y| [x, y]));
        let ports = pairs.find(|[x, y]| kind(a, x) == kind(b, y))?;
        Some(PairProbe { hosts: [a, b], ports: ports.map(ProbePort::clone) })
    };
    ring.iter().zip(ring.iter().cycle().skip(1)).take(legs).filter_map(leg).collect()
}

/// Turns the legs' results into checks. A host that reaches one neighbour is not blamed for the
/// other, unless that one also reaches somebody.
pub fn check_reach(hosts: &[Host], legs: &[(PairProbe, ProbeResult)]) -> Vec<Check> {
    let worked = |result: &ProbeResult| matches!(result.status, ProbeStatus::Succeeded(_));
    let linked: BTreeSet<_> =
        legs.iter().filter(|(_, result)| worked(result)).flat_map(|(leg, _)| leg.hosts).collect();
    let mut checks = vec![None; hosts.len()];
    for (PairProbe { hosts: [a, b], .. }, result) in legs {
        let (blamed, peer) =
            if linked.contains(a) && !linked.contains(b) { (b, a) } else { (a, b) };
        if !worked(result) {
            checks[*blamed] = Some(failure(&hosts[*blamed].name, &hosts[*peer].name, result));
        } else if let ProbeStatus::Succeeded(answer) = &result.status {
            let message = format!("with a neighbouring host: {}", answer.detail);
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
    let tried: BTreeSet<_> = legs.iter().flat_map(|(leg, _)| leg.hosts).collect();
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
    checks.into_iter().flatten().collect()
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
