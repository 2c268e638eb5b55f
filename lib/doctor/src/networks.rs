//! Groups ports into the networks that test messages showed, and names the ports that are on none.

use std::collections::{BTreeMap, BTreeSet};

use fabbench_inventory::{Kind, PortClass};
use itertools::Itertools;

use crate::addresses::{SHARED_SUBNET_REMEDY, shared_subnet, subnets};
use crate::{Check, Host, PairProbe, ProbeError, ProbeResult, ProbeStatus, Status};

type PortName = (String, u8);

/// The pairs of hosts that tried all their ports, each with the pairs of ports that answered.
fn surveyed(
    results: &[(PairProbe, ProbeResult)],
) -> impl Iterator<Item = (&PairProbe, &[[PortName; 2]])> {
    results.iter().filter_map(|(pair, result)| match &result.status {
        ProbeStatus::Succeeded(output) if pair.ports[0].all_ports.is_some() => {
            Some((pair, &output.reached[..]))
        }
        ProbeStatus::Failed(ProbeError { reached: Some(reached), .. }) => {
            Some((pair, &reached[..]))
        }
        _ => None,
    })
}

/// Sets [`Host::networks`].
pub(crate) fn find(hosts: &mut [Host], results: &[(PairProbe, ProbeResult)]) {
    let ways = surveyed(results).flat_map(|(pair, reached)| {
        reached.iter().map(|ends| [0, 1].map(|side| (pair.hosts[side], &ends[side])))
    });
    let mut ways = ways.collect_vec();
    join(hosts, results, &ways);
    let is_incomplete = |(pair, reached): (&PairProbe, &[[PortName; 2]])| {
        let [one, other] = pair.hosts.map(|host| hosts[host].networks.values().flatten());
        one.cartesian_product(other).filter(|(one, other)| one == other).count() > reached.len()
    };
    // Linux may answer for an address on the wrong interface, so some ports of different subnets
    // reach each other and others do not. Then only the subnets are networks.
    if surveyed(results).any(is_incomplete) {
        let in_one_subnet = |way: &Way| {
            let [one, other] = way.map(|(host, (device, number))| {
                let inventory = &hosts[host].inventory;
                inventory.port(device, *number).map(|port| subnets(inventory, port))
            });
            one.zip(other).is_some_and(|(one, other)| !one.is_disjoint(&other))
        };
        let unrouted = BTreeSet::from_iter(ways.iter().copied().filter(in_one_subnet).flatten());
        ways.retain(|way| in_one_subnet(way) || !way.iter().all(|end| unrouted.contains(end)));
        join(hosts, results, &ways);
    }
}

/// Two ports that reach each other, each after its host.
type Way<'a> = [(usize, &'a PortName); 2];

/// Gives the ports that `ways` join one number, and the other ports that were tried none.
fn join(hosts: &mut [Host], results: &[(PairProbe, ProbeResult)], ways: &[Way]) {
    let mut neighbours = BTreeMap::<(usize, &PortName), Vec<(usize, &PortName)>>::new();
    for (pair, _) in surveyed(results) {
        for (&host, end) in pair.hosts.iter().zip(&pair.ports) {
            let names = end.all_ports.iter().flat_map(|list| list.split(','));
            let ports = names.filter_map(|name| name.split_once(':'));
            let ports =
                ports.filter_map(|(device, port)| Some((device.into(), port.parse().ok()?)));
            hosts[host].networks.extend(ports.map(|port| (port, None)));
        }
    }
    for &[one, other] in ways {
        neighbours.entry(one).or_default().push(other);
        neighbours.entry(other).or_default().push(one);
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

/// Whether ports, each given as its host and its network, join three or more hosts without a switch:
/// every network is a cable between two of them.
pub fn are_direct_cables(ports: impl IntoIterator<Item = (usize, usize)>) -> bool {
    let cables = ports.into_iter().map(|(host, network)| (network, host)).into_group_map();
    let cables = cables.into_values().map(<[usize; 2]>::try_from);
    let Ok(mut cables) = cables.collect::<Result<Vec<_>, _>>() else { return false };
    let mut joined = BTreeSet::from_iter(cables.pop().into_iter().flatten());
    while let Some(next) =
        cables.iter().position(|ends| ends.iter().any(|end| joined.contains(end)))
    {
        joined.extend(cables.swap_remove(next));
    }
    cables.is_empty() && joined.len() > 2
}

/// The hosts' ports that were tried, class by class, each with its network.
pub(crate) struct Survey(Vec<Vec<Class>>);

/// A family, a board and a rate.
type PortType = (Kind, String, Option<u64>);

struct Class {
    port_type: PortType,
    ports: Vec<(PortName, Option<usize>)>,
    /// Whether a port of its type, on any host, reaches another host.
    is_fabric: bool,
}

impl Survey {
    pub(crate) fn new(hosts: &[Host]) -> Self {
        let of_type = |class: &PortClass| -> PortType {
            (class.kind, class.board.clone(), class.gbps.map(f64::to_bits))
        };
        let classes = |host: &Host| {
            let classes = host.inventory.port_classes(&host.requirements.devices);
            Vec::from_iter(classes.iter().map(|class| {
                let names = class.ports.iter().map(|port| (port.device.clone(), port.port));
                let tried = names.filter_map(|name| host.networks.get_key_value(&name));
                (
                    of_type(class),
                    tried.map(|(name, network)| (name.clone(), *network)).collect_vec(),
                )
            }))
        };
        let hosts = hosts.iter().map(classes).collect_vec();
        let linked =
            hosts.iter().flatten().filter(|(_, ports)| ports.iter().any(|p| p.1.is_some()));
        let linked = BTreeSet::from_iter(linked.map(|(of_type, _)| of_type.clone()));
        let class =
            |(port_type, ports)| Class { is_fabric: linked.contains(&port_type), port_type, ports };
        Self(hosts.into_iter().map(|classes| classes.into_iter().map(class).collect()).collect())
    }

    fn compute_networks(&self, host: usize) -> impl Iterator<Item = usize> {
        self.0[host].iter().take(1).flat_map(|class| &class.ports).filter_map(|port| port.1)
    }

    /// Whether the compute fabric has no switch.
    pub(crate) fn is_switchless(&self) -> bool {
        let ports = |host| self.compute_networks(host).map(move |network| (host, network));
        are_direct_cables((0..self.0.len()).flat_map(ports))
    }

    /// Whether both hosts are on the compute fabric, but on no network together.
    pub(crate) fn are_apart(&self, hosts: [usize; 2]) -> bool {
        let [one, other] = hosts.map(|host| BTreeSet::from_iter(self.compute_networks(host)));
        !one.is_empty() && !other.is_empty() && one.is_disjoint(&other)
    }

    /// The hosts with a port that should reach others, but did not reach every host that it tried.
    /// The fault may be that host's, or there may be none, so further partners are worth a try.
    pub(crate) fn in_doubt(&self, results: &[(PairProbe, ProbeResult)]) -> BTreeSet<usize> {
        let mut hosts = BTreeSet::new();
        for (pair, reached) in surveyed(results) {
            for (side, host) in pair.hosts.into_iter().enumerate() {
                let classes = self.0[host].iter().enumerate();
                let classes = classes.filter(|(rank, class)| *rank == 0 || class.is_fabric);
                let mut ports = classes.flat_map(|(_, class)| &class.ports);
                if ports.any(|(name, _)| reached.iter().all(|ends| ends[side] != *name)) {
                    hosts.insert(host);
                }
            }
        }
        hosts
    }
}

/// A port that reaches no other host is at fault if ports like it do. Only the hosts that are
/// `linked` to another are looked at, since the rest have failed as a whole.
pub(crate) fn check(
    hosts: &[Host],
    survey: &Survey,
    results: &[(PairProbe, ProbeResult)],
    linked: &BTreeSet<usize>,
) -> Vec<Check> {
    let ends =
        surveyed(results).flat_map(|(PairProbe { hosts: [a, b], .. }, _)| [(*a, *b), (*b, *a)]);
    let tried_with = ends.into_group_map();
    let mut checks = Vec::new();
    for &index in linked {
        let (host, Some(peers)) = (&hosts[index], tried_with.get(&index)) else { continue };
        let names = peers.iter().map(|&peer| &hosts[peer].name).join(" or ");
        for (rank, class) in survey.0[index].iter().enumerate() {
            let alone = class.ports.iter().filter(|(_, network)| network.is_none());
            let reaching = class.ports.len() - alone.clone().count();
            let theirs = peers.iter().flat_map(|&peer| &survey.0[peer]);
            let mut theirs = theirs.filter(|other| other.port_type == class.port_type);
            let has_no_partner = reaching > 0 && theirs.all(|other| other.ports.len() <= reaching);
            for (port, _) in alone {
                let message = format!("{} port {} reaches no port of {names}", port.0, port.1);
                let check = if has_no_partner {
                    let message = format!("{message}, where fewer such ports work");
                    Check::new("reach", &host.name, Status::Warn, message)
                        .remedy("Check the ports there, or add a host that has them all")
                } else if class.is_fabric {
                    let status = if rank == 0 { Status::Fail } else { Status::Warn };
                    unreachable_port(host, port, status, &message)
                } else if rank == 0 {
                    let message = format!(
                        "{message}. No port like it does, though they seem to be the compute fabric"
                    );
                    Check::new("reach", &host.name, Status::Warn, message)
                        .remedy("Check their switches, or leave them out with --device")
                } else {
                    let message = format!(
                        "{message}. No port like it does, so it is taken to have another use"
                    );
                    Check::new("reach", &host.name, Status::Pass, message)
                };
                checks.push(Check { port: Some(port.clone()), ..check });
            }
        }
    }
    let is_failure = |check: &Check| check.status == Status::Fail;
    let failing = checks.iter().filter(|check| is_failure(check));
    if hosts.len() > 2 && failing.clone().unique_by(|check| &check.host).count() == hosts.len() {
        let ports = failing.filter_map(|check| check.port.as_ref()).unique();
        let ports = ports.map(|(device, number)| format!("{device} port {number}")).join(", ");
        let is_one_rail = checks.iter().filter(|check| is_failure(check)).count() == hosts.len();
        if is_one_rail && !survey.is_switchless() {
            checks.retain(|check| !is_failure(check));
            let message = format!("every host has one port that reaches no other host: {ports}");
            checks.push(Check::new("reach", Check::ALL_HOSTS, Status::Fail, message).remedy(
                "Check that rail's switches, VLAN, partition and subnets, or leave it out with --device",
            ));
        }
    }
    checks.extend(divided_rails(hosts, survey, results));
    checks.extend(stalls_in_one_subnet(hosts, results));
    let networks: BTreeSet<_> =
        hosts.iter().flat_map(|host| host.networks.values().flatten()).collect();
    if networks.len() > 1 {
        let how =
            if survey.is_switchless() { ", with no switch in the compute fabric" } else { "" };
        let message = format!("the ports form {} separate networks{how}", networks.len());
        checks.push(Check::new("reach", Check::ALL_HOSTS, Status::Pass, message));
    }
    checks
}

/// Behind switches, a compute port that works should reach every host whose ports all work. A host
/// that is not on a network of most hosts is at fault. An even division does not show who is.
fn divided_rails(
    hosts: &[Host],
    survey: &Survey,
    results: &[(PairProbe, ProbeResult)],
) -> Vec<Check> {
    let members = (0..hosts.len()).flat_map(|host| survey.compute_networks(host).unique()).counts();
    let is_of_most = |network: usize| 2 * members[&network] > hosts.len();
    let gap = |[own, far]: [usize; 2]| {
        let ([mine, theirs], peer) =
            ([survey.0[own].first()?, survey.0[far].first()?], &hosts[far]);
        let networks = theirs.ports.iter().map(|port| port.1).collect::<Option<Vec<_>>>()?;
        let linked = mine.ports.iter().filter_map(|(name, network)| Some((name, (*network)?)));
        let (port, network) = linked.clone().find(|(_, network)| !networks.contains(network))?;
        let is_own_fault = networks.iter().any(|&other| {
            is_of_most(other) && !is_of_most(network) && linked.clone().all(|port| port.1 != other)
        });
        if is_own_fault || networks.len() < mine.ports.len() {
            return None;
        }
        let message = format!(
            "none of its ports reaches {} port {} of {}, which reaches other hosts",
            port.0, port.1, hosts[own].name
        );
        let status = if is_of_most(network) { Status::Fail } else { Status::Warn };
        let remedy = "Check which switch each of its cables leads to, and that rail's uplinks";
        Some(Check::new("reach", &peer.name, status, message).remedy(remedy))
    };
    let is_switchless = survey.is_switchless();
    let pairs = surveyed(results).map(|(pair, _)| pair.hosts);
    let pairs = pairs.filter(|&pair| !is_switchless && !survey.are_apart(pair));
    let checks = pairs.flat_map(|[a, b]| [gap([a, b]), gap([b, a])]).flatten();
    let checks = checks.sorted_by_key(|check| std::cmp::Reverse(check.status));
    checks.unique_by(|check| check.host.clone()).collect()
}

/// Another port of the host that shares a subnet with this one, and that subnet.
fn sharing_port<'a>(host: &'a Host, name: &PortName) -> Option<(&'a PortName, String)> {
    let port = |(device, number): &PortName| host.inventory.port(device, *number);
    host.networks
        .keys()
        .filter(|other| *other != name)
        .find_map(|other| Some((other, shared_subnet(&host.inventory, port(name)?, port(other)?)?)))
}

/// With two ports of a host in one subnet, each may reach some of a peer's ports and not others, as
/// ARP happens to answer. One check for each host where that was seen.
fn stalls_in_one_subnet(hosts: &[Host], results: &[(PairProbe, ProbeResult)]) -> Vec<Check> {
    let stall = |pair: &PairProbe, reached: &[[PortName; 2]], side: usize| {
        let (host, peer) = (&hosts[pair.hosts[side]], &hosts[pair.hosts[1 - side]]);
        let mut ends = host.networks.iter().cartesian_product(&peer.networks);
        ends.find_map(|((own, network), (far, far_network))| {
            let answered = reached.iter().any(|ends| ends[side] == *own && ends[1 - side] == *far);
            if answered || network.is_none() || network != far_network {
                return None;
            }
            let ((other, number), subnet) = sharing_port(host, own)?;
            let message = format!(
                "{} port {} does not reach {} port {} of {}: it is in subnet {subnet} with {other} \
                 port {number}, and each can take the other's packets",
                own.0, own.1, far.0, far.1, peer.name
            );
            let check = Check::new("reach", &host.name, Status::Fail, message);
            let far_subnets = subnets(&peer.inventory, peer.inventory.port(&far.0, far.1)?);
            far_subnets.contains(&subnet).then(|| check.remedy(SHARED_SUBNET_REMEDY))
        })
    };
    let checks =
        surveyed(results).flat_map(|(pair, reached)| [0, 1].map(|n| stall(pair, reached, n)));
    checks.flatten().unique_by(|check| check.host.clone()).collect()
}

fn unreachable_port(host: &Host, name: &PortName, status: Status, message: &str) -> Check {
    let (why, remedy) = match sharing_port(host, name) {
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
