//! Sorts a host's ports into classes, such as compute, storage and management.
//!
//! No file says what a port is for. But the ports of one network have the same board and rate, and
//! the compute fabric is the fastest or, at equal rates, has the most ports.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{Inventory, Kind, PortFilter, PortState, UsablePort};

/// It takes this many ports that agree to show that one more port should agree too.
const MIN_AGREEING: usize = 3;

/// Ports of one host that are alike.
#[derive(Clone, Debug, PartialEq)]
pub struct PortClass {
    /// Their family.
    pub kind: Kind,
    /// Whether the CPU emulates them.
    pub software: bool,
    /// Their type of adapter; see [`Inventory::board`].
    pub board: String,
    /// The nominal rate that each should have.
    pub gbps: Option<f64>,
    /// The usable ones, in order of name. One that trained to a lower rate comes last.
    pub ports: Vec<UsablePort>,
    /// Ports that are not active and would otherwise be in this class, if they are a small minority.
    pub down: Vec<(String, u8)>,
}

impl PortClass {
    /// Whether it has enough ports to judge another port of its type by.
    pub fn is_large(&self) -> bool {
        self.ports.len() >= MIN_AGREEING
    }
}

impl Inventory {
    /// The usable ports that `filter` allows, by class. The compute fabric comes first: hardware
    /// before software, then the highest rate, then the most ports.
    ///
    /// Ports that only manage NVSwitches are left out, unless the filter allows nothing else.
    pub fn port_classes(&self, filter: &PortFilter) -> Vec<PortClass> {
        let mut ports = self.active_ports();
        ports.retain(|port| filter.allows(&port.device, port.port));
        let is_fabric = |port: &UsablePort| !self.devices[&port.device].manages_nvswitch;
        if !filter.names_ports() || ports.iter().any(is_fabric) {
            ports.retain(is_fabric);
        }
        // `mlx5_10` comes after `mlx5_9`.
        ports.sort_by_key(|port| (port.device.len(), port.device.clone(), port.port));
        let of_type = |port: &UsablePort| (port.software, port.kind, self.board(&port.device));
        let types = ports.into_iter().into_group_map_by(of_type).into_values();
        let mut classes = types.flat_map(|ports| self.split_by_rate(ports)).collect_vec();
        classes.sort_by_cached_key(|class| {
            let first = &class.ports[0];
            // A software device makes up its rate.
            let rate = Reverse(megabits(class.gbps.filter(|_| !class.software)));
            let name = (first.device.len(), first.device.clone(), first.port);
            (class.software, rate, Reverse(class.ports.len()), class.kind, name)
        });
        for index in 0..classes.len() {
            let mut down = self.down_like(&classes[index], filter);
            down.retain(|port| !classes.iter().any(|class| class.down.contains(port)));
            classes[index].down = down;
        }
        classes
    }

    /// The most exact name that the host has for a device's type of adapter; empty if it has none.
    pub fn board(&self, device: &str) -> String {
        let Some(device) = self.devices.get(device) else { return String::new() };
        let id = self.pci_of(device).map(|pci| &pci.id);
        device.board_id.as_ref().or(device.model.as_ref()).or(id).cloned().unwrap_or_default()
    }

    /// Whether two ports are known to have different subnet managers.
    pub fn on_different_subnets(&self, a: &UsablePort, b: &UsablePort) -> bool {
        let manager = |port: &UsablePort| self.port(&port.device, port.port)?.sm_lid;
        manager(a).zip(manager(b)).is_some_and(|(a, b)| a != b)
    }

    /// Each rate is a class. But one slower port beside many is degraded, and stays with them.
    fn split_by_rate(&self, ports: Vec<UsablePort>) -> Vec<PortClass> {
        let by_rate = ports.into_iter().into_group_map_by(|port| Reverse(megabits(port.gbps)));
        let mut classes: Vec<PortClass> = Vec::new();
        for (_, ports) in by_rate.into_iter().sorted_by_key(|(rate, _)| *rate) {
            let UsablePort { kind, software, gbps, ref device, .. } = ports[0];
            let shares_subnet = |class: &PortClass| {
                // Where every rail has its own subnet manager, another one proves nothing.
                class.ports.iter().any(|other| self.on_different_subnets(other, &class.ports[0]))
                    || !self.on_different_subnets(&ports[0], &class.ports[0])
            };
            let faster = classes.iter_mut().rfind(|class| class.is_large() && shares_subnet(class));
            match faster.filter(|_| ports.len() == 1) {
                Some(class) => class.ports.extend(ports),
                None => {
                    let (board, down) = (self.board(device), Vec::new());
                    classes.push(PortClass { kind, software, board, gbps, ports, down });
                }
            }
        }
        classes
    }

    /// Many sites cable only the first port of each card, so a port is compared only with those at
    /// the same place on their cards.
    fn down_like(&self, class: &PortClass, filter: &PortFilter) -> Vec<(String, u8)> {
        let place = |device: &str, port: u8| {
            let address = self.devices[device].pci_address.as_ref();
            (address.and_then(|address| address.split_once('.')).map(|(_, n)| n), port)
        };
        let up = class.ports.iter().counts_by(|port| place(&port.device, port.port));
        let down = self.devices.iter().flat_map(|(name, device)| {
            let is_like = device.software == class.software && self.board(name) == class.board;
            let ports = device.ports.iter().filter(move |(number, port)| {
                is_like
                    && port.kind == class.kind
                    && !matches!(port.state, PortState::Active | PortState::Unknown)
                    && filter.allows(name, **number)
            });
            ports.map(move |(&number, _)| (name.clone(), number))
        });
        let by_place = down.into_group_map_by(|(device, port)| place(device, *port));
        let few = by_place.into_iter().filter(|(place, down)| {
            up.get(place).is_some_and(|&up| up >= MIN_AGREEING && up > down.len())
        });
        few.flat_map(|(_, down)| down).sorted().collect()
    }
}

fn megabits(gbps: Option<f64>) -> u64 {
    (gbps.unwrap_or(0.0) * 1000.0) as u64
}
