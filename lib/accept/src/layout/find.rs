//! Sorts the hosts' ports into rails, and sets aside those that are not part of the fabric.

use std::collections::BTreeMap;

use fabbench_doctor::Host;
use fabbench_inventory::{Kind, PortClass, PortState};
use itertools::Itertools;

use super::align::align;
use super::port::combined_gbps;
use super::{Layout, Port, Rail, Unused};
use crate::Spec;

/// Rails run at the same time if they keep this share of their rates on the PCIe links they share.
const LEAST_SHARE_TOGETHER: f64 = 0.98;

/// A device, and a port's number on it.
pub(super) type Name = (String, u8);

/// What the ports of one network have in common on every host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PortType {
    megabits: u64,
    kind: Kind,
    pub board: String,
}

/// The ports of one type.
pub(super) struct Network {
    pub port_type: PortType,
    /// How many a usual host has.
    usual: usize,
    /// By host.
    pub ports: Vec<Vec<Name>>,
}

impl Network {
    /// Whether its ports were tried, and none reached another host.
    fn leads_nowhere(&self, known: &[Option<&Host>]) -> bool {
        let hosts =
            known.iter().zip(&self.ports).filter_map(|(host, names)| Some(((*host)?, names)));
        let tried =
            hosts.flat_map(|(host, names)| names.iter().filter_map(|name| host.networks.get(name)));
        tried.max() == Some(&None)
    }
}

impl Layout {
    /// Finds the rails among the ports that each host's requirements and the spec allow.
    ///
    /// `mtu` overrides the ports' own.
    pub fn find<'a>(
        hosts: Vec<String>,
        known: impl Fn(&str) -> Option<&'a Host>,
        mtu: Option<u32>,
        spec: &Spec,
    ) -> Self {
        let known = Vec::from_iter(hosts.iter().map(|name| known(name)));
        let types =
            known.iter().map(|host| host.map(|host| usable_ports(host, spec)).unwrap_or_default());
        let networks = networks(types.collect());
        let is_named = spec.devices.names_ports()
            || known.iter().flatten().any(|host| host.requirements.devices.names_ports());
        let (fastest, most_ports) =
            networks.first().map_or((0, 0), |first| (first.port_type.megabits, first.usual));

        let mut layout = Self { hosts, ..Self::default() };
        for (index, network) in networks.iter().enumerate() {
            // If the compute fabric leads nowhere, it is tested and fails.
            let has_other_use = index > 0 && network.leads_nowhere(&known);
            let (rails, dead_cables) = align(network, &known);
            let (is_fast, has_most) =
                (network.port_type.megabits >= fastest, network.usual >= most_ports);
            let why = if is_fast { Unused::DeadCable } else { Unused::SlowerNetwork };
            let dead_cables = dead_cables.into_iter().map(|end| (end.host, end.name));
            layout
                .unused
                .extend(dead_cables.map(|(host, (name, n))| (host, format!("{name}:{n}"), why)));
            for names in rails {
                let read = |(host, name): (&Option<&Host>, Option<Name>)| {
                    let (device, number) = name?;
                    Some(Port::read(&host.as_ref()?.inventory, &device, number, mtu))
                };
                let ports = Vec::from_iter(known.iter().zip(names).map(read));
                let Some(first) = ports.iter().flatten().next() else { continue };
                let class = spec.class_of(&first.device, first.number);
                let is_tested = is_fast && !has_other_use;
                let is_compute = is_tested && has_most || is_named && class.is_none();
                let mut rail = Rail { ports, class, is_compute, group: 0 };
                if is_tested || is_compute || class.is_some() {
                    rail.raise_to_capability(spec.terms(class).rate_gbps);
                    layout.rails.push(rail);
                } else {
                    let names = rail
                        .members()
                        .flat_map(|host| Some((host, rail.ports[host].as_ref()?.name())));
                    let why =
                        if has_other_use { Unused::NoOtherHost } else { Unused::SlowerNetwork };
                    layout.unused.extend(names.map(|(host, name)| (host, name, why)));
                }
            }
        }
        for (index, host) in known.iter().enumerate() {
            layout.unused.extend(host.iter().flat_map(|host| inactive_ports(host, index, spec)));
        }
        layout.set_expected_rates(&known);
        layout
    }

    fn set_expected_rates(&mut self, known: &[Option<&Host>]) {
        for rail in &mut self.rails {
            for (port, host) in rail.ports.iter_mut().zip(known) {
                if let Some((port, host)) = port.as_mut().zip(host.as_ref()) {
                    port.expected_gbps = combined_gbps(&host.inventory, [&*port]);
                }
            }
        }
        let together = |layout: &Self, host: usize, rails: &[usize]| {
            let ports = rails.iter().filter_map(|&rail| layout.port(host, rail));
            combined_gbps(&known[host]?.inventory, ports)
        };
        let main = self.main_rails();
        self.all_rails_gbps = (0..known.len()).map(|host| together(self, host, &main)).collect();

        let mut groups = Vec::<Vec<usize>>::new();
        for rail in 0..self.rails.len() {
            let has_room = |group: &Vec<usize>| {
                let rails = [&group[..], &[rail]].concat();
                self.rails[rail].members().all(|host| {
                    let each =
                        rails.iter().filter_map(|&rail| self.port(host, rail)?.expected_gbps);
                    let least = each.sum::<f64>() * LEAST_SHARE_TOGETHER;
                    together(self, host, &rails).is_none_or(|gbps| gbps >= least)
                })
            };
            let group = groups.iter().position(has_room).unwrap_or(groups.len());
            groups.resize(groups.len().max(group + 1), Vec::new());
            groups[group].push(rail);
            self.rails[rail].group = group;
        }
    }
}

impl Rail {
    /// A port's capability is not readable, so each is held to the best rate of its model, or to
    /// the rate that was ordered. Its own MTU stays.
    fn raise_to_capability(&mut self, ordered: Option<f64>) {
        let mut best = BTreeMap::<String, f64>::new();
        for port in self.ports.iter().flatten().filter(|port| !port.model.is_empty()) {
            let rate = best.entry(port.model.clone()).or_default();
            *rate = rate.max(port.nominal_gbps().unwrap_or(0.0));
        }
        for port in self.ports.iter_mut().flatten() {
            let Some(wire) = &mut port.wire_gbps else { continue };
            let capable = ordered.or(best.get(&port.model).copied()).unwrap_or(0.0);
            *wire = wire.max(capable * port.payload_share);
        }
    }
}

fn allows(host: &Host, spec: &Spec, device: &str, port: u8) -> bool {
    host.requirements.devices.allows(device, port)
        && (spec.devices.allows(device, port) || spec.class_of(device, port).is_some())
}

/// A host's usable ports by type, the fastest first. Software devices count only without hardware.
fn usable_ports(host: &Host, spec: &Spec) -> Vec<(PortType, Vec<Name>)> {
    let mut classes = host.inventory.port_classes(&host.requirements.devices);
    for class in &mut classes {
        class.ports.retain(|port| {
            allows(host, spec, &port.device, port.port)
                && host.requirements.interface.is_none_or(|way| port.interfaces.contains(&way))
        });
    }
    classes.retain(|class| !class.ports.is_empty());
    let has_hardware = classes.iter().any(|class| !class.software);
    classes.retain(|class| class.software != has_hardware);
    let typed = |PortClass { kind, software, board, gbps, ports, .. }| {
        let megabits = gbps.filter(|_| !software).map_or(0, |gbps| (gbps * 1000.0) as u64);
        let names = ports.into_iter().map(|port| (port.device, port.port));
        (PortType { megabits, kind, board }, names.collect())
    };
    classes.into_iter().map(typed).collect()
}

fn inactive_ports(host: &Host, index: usize, spec: &Spec) -> Vec<(usize, String, Unused)> {
    let mut inactive = Vec::new();
    for (name, device) in &host.inventory.devices {
        for (&number, port) in &device.ports {
            if port.state != PortState::Active && allows(host, spec, name, number) {
                inactive.push((index, format!("{name}:{number}"), Unused::Inactive));
            }
        }
    }
    inactive
}

/// The most usual host gives the networks, the fastest first. On another host, a port of another
/// type fills a gap if there is one: it has trained to a lower rate, or its adapter was replaced.
fn networks(hosts: Vec<Vec<(PortType, Vec<Name>)>>) -> Vec<Network> {
    let shape = |types: &Vec<(PortType, Vec<Name>)>| {
        Vec::from_iter(types.iter().map(|(port_type, names)| (names.len(), port_type.clone())))
    };
    let shapes = hosts.iter().filter(|types| !types.is_empty()).map(shape).sorted();
    let usual = shapes.dedup_with_count().max().map(|(_, shape)| shape).unwrap_or_default();
    let empty = vec![Vec::new(); hosts.len()];
    let network = |(usual, port_type)| Network { port_type, usual, ports: empty.clone() };
    let mut networks = Vec::from_iter(usual.into_iter().map(network));
    for (host, types) in hosts.into_iter().enumerate() {
        let mut others = Vec::new();
        for (port_type, mut names) in types {
            if let Some(network) = networks.iter_mut().find(|known| known.port_type == port_type) {
                network.ports[host].extend(names.drain(..network.usual.min(names.len())));
            }
            others.extend(names.into_iter().map(|name| (port_type.clone(), name)));
        }
        for (port_type, name) in others {
            let gap = networks.iter().positions(|network| {
                network.port_type.kind == port_type.kind
                    && network.ports[host].len() < network.usual
            });
            let gap = gap.min_by_key(|&index| networks[index].port_type.board != port_type.board);
            let alike = networks.iter().position(|network| network.port_type == port_type);
            let index = gap.or(alike).unwrap_or_else(|| {
                networks.push(network((0, port_type)));
                networks.len() - 1
            });
            networks[index].ports[host].push(name);
        }
    }
    networks
}
