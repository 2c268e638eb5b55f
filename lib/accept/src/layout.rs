//! Which ports the hosts have, which of them form a rail, and what each should carry.

use std::collections::BTreeMap;

use fabbench_doctor::Requirements;
use fabbench_inventory::{Inventory, Kind, Rate};
use fabbench_results::text;
use serde::Serialize;

use crate::line_rate::{pcie_gbps, wire_gbps};

/// One active port. Text that is unknown is empty.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Port {
    /// The adapter; empty where the transport chooses.
    pub device: String,
    /// The port's number on it.
    pub number: u8,
    /// The adapter's type and board.
    pub model: String,
    /// Its node GUID and serial number.
    pub identity: String,
    /// Its firmware's version.
    pub firmware: String,
    /// The rate that the port trained to. A software device has none.
    pub rate: Option<Rate>,
    /// The slowest PCIe link on its way to the processor.
    pub pcie: String,
    /// Ports with the same card share its PCIe link.
    pub card: String,
    /// The payload that the wire should carry one way, in Gb/s.
    pub wire_gbps: Option<f64>,
    /// The share of the nominal rate that is payload.
    pub payload_share: f64,
    /// The payload that the card's PCIe link should carry one way.
    pub pcie_gbps: Option<f64>,
}

/// The ports that are tested against each other: at most one of each host.
#[derive(Clone, Debug, Serialize)]
pub struct Rail {
    /// By host.
    pub ports: Vec<Option<Port>>,
}

/// Hosts and rails. One past the last rail's number stands for all rails at once.
#[derive(Clone, Debug, Serialize)]
pub struct Layout {
    /// The hosts' names, whether or not they answer.
    pub hosts: Vec<String>,
    /// The rails.
    pub rails: Vec<Rail>,
}

impl Port {
    /// As `mlx5_0:1`, or empty.
    pub fn name(&self) -> String {
        if self.device.is_empty() {
            String::new()
        } else {
            format!("{}:{}", self.device, self.number)
        }
    }

    fn read(inventory: &Inventory, name: &str, number: u8, mtu: Option<u32>) -> Self {
        let device = &inventory.devices[name];
        let port = &device.ports[&number];
        let pci = inventory.pci_of(device);
        let trained = pci.and_then(|pci| pci.bottleneck()).map(|(_, link)| link);
        let interface = port.netdev.as_ref().and_then(|name| inventory.netdevs.get(name));
        let mtu = mtu.unwrap_or(match port.kind {
            Kind::Roce => interface.and_then(|netdev| netdev.roce_mtu()).unwrap_or(1024),
            Kind::OmniPath => 8192,
            _ => 4096,
        });
        let rate = port.rate.clone().filter(|_| !device.software);
        let at_full_width = |rate: &Rate| {
            let lanes = rate.lanes.filter(|&lanes| lanes > 0 && port.kind.has_subnet_manager());
            let lost = lanes.map_or(1.0, |lanes| f64::from(rate.full_lanes()) / f64::from(lanes));
            wire_gbps(port.kind, rate, mtu).map(|gbps| gbps * lost.max(1.0))
        };
        let share = |rate: &Rate| Some(wire_gbps(port.kind, rate, mtu)? / rate.gbps);
        let slot = device.pci_address.as_deref().and_then(|address| address.split('.').next());
        Self {
            device: name.to_owned(),
            number,
            model: text::join([&device.model, &device.board_id].into_iter().flatten(), " "),
            identity: text::join([&device.node_guid, &device.serial].into_iter().flatten(), " "),
            firmware: device.firmware.clone().unwrap_or_default(),
            wire_gbps: rate.as_ref().and_then(at_full_width),
            payload_share: rate.as_ref().and_then(share).unwrap_or_default(),
            rate,
            pcie: trained.map(|link| link.to_string()).unwrap_or_default(),
            card: slot.unwrap_or(name).to_owned(),
            pcie_gbps: pci.and_then(|pci| pci.capable).or(trained).map(pcie_gbps),
        }
    }
}

impl Rail {
    /// The hosts that are on it.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.ports.iter().enumerate().filter_map(|(host, port)| port.as_ref().map(|_| host))
    }

    /// A port's capability is not readable, so each is held to the best rate of its model, or to
    /// the rate that was ordered. Its own MTU stays.
    fn raise_to_capability(&mut self, ordered: Option<f64>) {
        let mut best = BTreeMap::<String, f64>::new();
        for port in self.ports.iter().flatten().filter(|port| !port.model.is_empty()) {
            let rate = best.entry(port.model.clone()).or_default();
            *rate = rate.max(port.rate.as_ref().map_or(0.0, |rate| rate.gbps));
        }
        for port in self.ports.iter_mut().flatten() {
            let Some(wire) = &mut port.wire_gbps else { continue };
            let capable = ordered.or(best.get(&port.model).copied()).unwrap_or(0.0);
            *wire = wire.max(capable * port.payload_share);
        }
    }
}

impl Layout {
    /// One rail on which the transport chooses the way, and no rate is known.
    pub fn plain(hosts: Vec<String>) -> Self {
        Self { rails: vec![Rail { ports: vec![Some(Port::default()); hosts.len()] }], hosts }
    }

    /// Finds the rails among the ports that each host's wishes allow.
    ///
    /// A host's nth port of a kind, active or not, is on the same rail as every other host's.
    /// `mtu` overrides the ports' own, and `ordered_gbps` is the port rate of the spec.
    pub fn find<'a>(
        hosts: Vec<String>,
        known: impl Fn(&str) -> Option<(&'a Inventory, Requirements)>,
        mtu: Option<u32>,
        ordered_gbps: Option<f64>,
    ) -> Self {
        let mut rails = BTreeMap::<(Kind, usize), Rail>::new();
        for (host, name) in hosts.iter().enumerate() {
            let Some((inventory, wants)) = known(name) else { continue };
            let mut usable = wants.ports(inventory);
            usable.retain(|port| wants.interface.is_none_or(|way| port.interfaces.contains(&way)));
            let has_hardware = usable.iter().any(|port| !port.software);
            for port in usable.iter().filter(|port| port.software != has_hardware) {
                let devices = inventory.devices.iter().filter(|(name, device)| {
                    device.software == port.software && wants.devices.allows_device(name)
                });
                let before = devices
                    .flat_map(|(name, device)| device.ports.iter().map(move |port| (name, port)))
                    .filter(|(name, (n, other))| {
                        other.kind == port.kind && wants.devices.allows(name, **n)
                    })
                    .filter(|(name, (number, _))| {
                        (name.len(), *name, **number) < (port.device.len(), &port.device, port.port)
                    });
                let rail = rails.entry((port.kind, before.count()));
                rail.or_insert_with(|| Rail { ports: vec![None; hosts.len()] }).ports[host] =
                    Some(Port::read(inventory, &port.device, port.port, mtu));
            }
        }
        rails.values_mut().for_each(|rail| rail.raise_to_capability(ordered_gbps));
        Self { hosts, rails: rails.into_values().collect() }
    }

    /// The number that stands for all rails at once.
    pub fn all_rails(&self) -> usize {
        self.rails.len()
    }

    /// A host's port on a rail.
    pub fn port(&self, host: usize, rail: usize) -> Option<&Port> {
        self.rails.get(rail)?.ports[host].as_ref()
    }

    /// A host's ports, with their rails.
    pub fn ports_of(&self, host: usize) -> impl Iterator<Item = (usize, &Port)> {
        (0..self.rails.len()).filter_map(move |rail| Some((rail, self.port(host, rail)?)))
    }

    /// The rails that most hosts are on, and so all should be.
    pub(crate) fn main_rails(&self) -> Vec<usize> {
        let hosts = (0..self.hosts.len()).filter(|&host| self.ports_of(host).next().is_some());
        let least = hosts.count() / 2 + 1;
        (0..self.rails.len()).filter(|&rail| self.rails[rail].members().count() >= least).collect()
    }

    /// The real rails behind a rail's number.
    pub(crate) fn real_rails(&self, rail: usize) -> Vec<usize> {
        if rail == self.all_rails() { self.main_rails() } else { vec![rail] }
    }

    pub(crate) fn members(&self, rail: usize) -> Vec<usize> {
        let real_rails = self.real_rails(rail);
        let on_all = |&host: &usize| real_rails.iter().all(|&rail| self.port(host, rail).is_some());
        (0..self.hosts.len()).filter(|_| !real_rails.is_empty()).filter(on_all).collect()
    }

    /// What each host should carry one way, in Gb/s, if that is known for all on the rail.
    pub fn expected_gbps(&self, rail: usize) -> Option<Vec<f64>> {
        let (real_rails, mut expected) = (self.real_rails(rail), vec![0.0; self.hosts.len()]);
        for host in self.members(rail) {
            let mut cards = BTreeMap::<&str, f64>::new();
            for port in real_rails.iter().filter_map(|&rail| self.port(host, rail)) {
                let card = cards.entry(&port.card).or_default();
                *card = (*card + port.wire_gbps?).min(port.pcie_gbps.unwrap_or(f64::INFINITY));
            }
            expected[host] = cards.values().sum();
        }
        Some(expected)
    }

    /// As `node01 mlx5_0:1`.
    pub(crate) fn end(&self, host: usize, rail: usize) -> String {
        let port = self.port(host, rail).map(Port::name).unwrap_or_default();
        text::join([&self.hosts[host], &port], " ")
    }

    /// A rail by the name of its first port.
    pub(crate) fn rail_name(&self, rail: usize) -> String {
        match self.rails.get(rail) {
            Some(rail) => rail.ports.iter().flatten().next().map(Port::name).unwrap_or_default(),
            None => "all rails".to_owned(),
        }
    }
}
