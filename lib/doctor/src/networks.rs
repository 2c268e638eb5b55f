//! Groups ports into the networks that test messages showed, and names the ports that are on none.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::addresses::{SHARED_SUBNET_REMEDY, shared_subnet};
use crate::{Check, Host, PairProbe, ProbeResult, ProbeStatus, Status};

type PortName = (String, u8);

/// The pairs of hosts that tried all their ports, each with the pairs of ports that answered.
fn surveyed(
    results: &[(PairProbe, ProbeResult)],
) -> impl Iterator<Item = (&PairProbe, &[[PortName; 2]])> {
    results.iter().filter_map(|(pair, result)| match &result.status {
        ProbeStatus::Succeeded(output) if pair.ports[0].all_ports.is_some() => {
            Some((pair, &output.reached[..]))
        }
        _ => None,
    })
}

/// Sets [`Host::networks`].
pub(crate) fn find(hosts: &mut [Host], results: &[(PairProbe, ProbeResult)]) {
    let mut neighbours = BTreeMap::<(usize, &PortName), Vec<(usize, &PortName)>>::new();
    for (pair, reached) in surveyed(results) {
        for (&host, end) in pair.hosts.iter().zip(&pair.ports) {
            let names = end.all_ports.iter().flat_map(|list| list.split(','));
            let ports = names.filter_map(|name| name.split_once(':'));
            let ports =
                ports.filter_map(|(device, port)| Some((device.into(), port.parse().ok()?)));
            hosts[host].networks.extend(ports.map(|port| (port, None)));
        }
        for [one, other] in reached {
            let (one, other) = ((pair.hosts[0], one), (pair.hosts[1], other));
            neighbours.entry(one).or_default().push(other);
            neighbours.entry(other).or_default().push(one);
        }
    }
    for network in 0.. {
        let Some(&first) = neighbours.keys().next() else { break };
        let mut members = vec![first];
        while let Some(member @ (host, port)) = members.pop() {
            hosts[host].networks.insert(port.clone(), Some(network));
            members.extend(neighbours.remove(&member).unwrap_or_default());
        }
    }
}

/// A port that reaches no other host is at fault if ports like it do.
pub(crate) fn check(hosts: &[Host], results: &[(PairProbe, ProbeResult)]) -> Vec<Check> {
    let ends =
        surveyed(results).flat_map(|(PairProbe { hosts: [a, b], .. }, _)| [(*a, *b), (*b, *a)]);
    let tried_with = ends.into_group_map();
    let mut checks = Vec::new();
    for (index, host) in hosts.iter().enumerate() {
        let Some(peers) = tried_with.get(&index) else { continue };
        let peers = peers.iter().map(|&peer| &hosts[peer].name).join(" or ");
        for (rank, class) in
            host.inventory.port_classes(&host.requirements.devices).iter().enumerate()
        {
            let names = class.ports.iter().map(|port| (port.device.clone(), port.port));
            let tried = names.filter_map(|name| Some((*host.networks.get(&name)?, name)));
            let (alone, linked): (Vec<_>, Vec<_>) =
                tried.partition(|(network, _)| network.is_none());
            for (_, port) in alone {
                let message = format!("{} port {} reaches no port of {peers}", port.0, port.1);
                let check = if linked.is_empty() {
                    let message = format!(
                        "{message}. No port like it does, so it is taken to have another use"
                    );
                    Check::new("reach", &host.name, Status::Pass, message)
                } else {
                    let status = if rank == 0 { Status::Fail } else { Status::Warn };
                    unreachable_port(host, &port, status, &message)
                };
                checks.push(Check { port: Some(port), ..check });
            }
        }
    }
    let networks: BTreeSet<_> =
        hosts.iter().flat_map(|host| host.networks.values().flatten()).collect();
    if networks.len() > 1 {
        let message = format!("the ports form {} separate networks", networks.len());
        checks.push(Check::new("reach", Check::ALL_HOSTS, Status::Pass, message));
    }
    checks
}

fn unreachable_port(host: &Host, name: &PortName, status: Status, message: &str) -> Check {
    let port = |(device, number): &PortName| host.inventory.port(device, *number);
    let shared = host.networks.keys().filter(|other| *other != name).find_map(|other| {
        Some((other, shared_subnet(&host.inventory, port(name)?, port(other)?)?))
    });
    let (why, remedy) = match shared {
        Some(((device, number), subnet)) => (
            format!(
                "it is in subnet {subnet} with {device} port {number}, which takes its packets"
            ),
            SHARED_SUBNET_REMEDY.to_owned(),
        ),
        None => (
            "ports like it do".to_owned(),
            format!(
                "Check which switch its cable leads to, and its VLAN or partition; if the other \
                 hosts report such a port too, the fault may be theirs. If it is on another \
                 network by design, pass `--device ^{}:{}`",
                name.0, name.1
            ),
        ),
    };
    Check::new("reach", &host.name, status, format!("{message}; {why}")).remedy(remedy)
}
