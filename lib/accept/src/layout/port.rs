//! One port, and what it should carry.

use fabbench_inventory::{Inventory, Kind, Rate};
use fabbench_results::text;
use serde::{Deserialize, Serialize};

use crate::GpuPath;
use crate::line_rate::{LEAST_PERCENT, UNKNOWN_FRAMING, pcie_gbps, wire_gbps};

/// One active port. Text that is unknown is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
    /// The rate that the port trained to; of a bond, one member's. A software device has none.
    pub rate: Option<Rate>,
    /// The members of a bond that carry traffic, else 1. Each needs a queue pair of its own.
    pub links: usize,
    /// Whether switches choose its path by the flow label, and one label can fill it. A bond needs
    /// one for each member.
    pub has_flow_labels: bool,
    /// The slowest PCIe link on its way to the processor.
    pub pcie: String,
    /// The payload that it should carry one way, in Gb/s.
    pub expected_gbps: Option<f64>,
    /// The payload that its wire and PCIe link allow as they trained.
    pub trained_gbps: Option<f64>,
    /// The GPU that it is tested with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuPath>,
    /// The payload of its wire at full width and rate.
    pub(super) wire_gbps: Option<f64>,
    /// The share of the nominal rate that is payload.
    pub(super) payload_share: f64,
    /// The MTU, if the port counts its data as InfiniBand's standard says. Omni-Path does not.
    #[serde(skip)]
    pub(crate) counted_mtu: Option<u32>,
}

impl Port {
    /// A port of which the transport tells only the nominal rate, if that.
    pub fn with_rate(gbps: Option<f64>) -> Self {
        let rate = gbps.map(|gbps| Rate { gbps, lanes: None, speed: None });
        let expected_gbps = gbps.map(|gbps| gbps * UNKNOWN_FRAMING);
        Self { rate, links: 1, expected_gbps, trained_gbps: expected_gbps, ..Self::default() }
    }

    /// A port that a run has used, if the host's inventory has it.
    pub fn in_use(inventory: &Inventory, name: &str, number: u8, mtu: Option<u32>) -> Option<Self> {
        let kind = inventory.port(name, number)?.kind;
        let port = Self::read(inventory, name, number, mtu);
        let counted_mtu = mtu.filter(|_| matches!(kind, Kind::InfiniBand | Kind::Roce));
        Some(Self { expected_gbps: combined_gbps(inventory, [&port]), counted_mtu, ..port })
    }

    /// What its PCIe link carries, if that is well under its wire's rate.
    pub(crate) fn pcie_limit_gbps(&self) -> Option<f64> {
        let wire = self.nominal_gbps()? * self.payload_share;
        self.trained_gbps.filter(|&gbps| gbps < wire * LEAST_PERCENT / 100.0)
    }

    /// As `mlx5_0:1`, or empty.
    pub fn name(&self) -> String {
        if self.device.is_empty() {
            String::new()
        } else {
            format!("{}:{}", self.device, self.number)
        }
    }

    /// The nominal rate of all its links together.
    pub fn nominal_gbps(&self) -> Option<f64> {
        self.rate.as_ref().map(|rate| rate.gbps * self.links as f64)
    }

    pub(crate) fn rate_text(&self) -> String {
        let rate = self.rate.as_ref().map(Rate::to_string).unwrap_or_default();
        if self.links > 1 { format!("{} x {rate}", self.links) } else { rate }
    }

    /// Whether it trained to a rate at which it cannot pass.
    pub(crate) fn is_degraded(&self) -> bool {
        let rates = self.trained_gbps.zip(self.expected_gbps);
        rates.is_some_and(|(trained, expected)| trained < expected * LEAST_PERCENT / 100.0)
    }

    /// How it differs from an earlier reading, if so that the earlier figures do not hold.
    pub(crate) fn change_since(&self, old: &Self) -> Option<String> {
        let facts = |port: &Self| {
            let (firmware, identity) = (port.firmware.clone(), port.identity.clone());
            [port.name(), identity, firmware, port.rate_text(), port.pcie.clone()]
        };
        let names = ["port", "adapter", "firmware", "rate", "PCIe link"];
        let (name, (old, new)) = (names.into_iter().zip(facts(old).into_iter().zip(facts(self))))
            .find(|(_, (old, new))| !old.is_empty() && old != new)?;
        Some(format!("its {name} was {old}, and is now {new}"))
    }

    /// `mtu` overrides the port's own.
    pub(crate) fn read(inventory: &Inventory, name: &str, number: u8, mtu: Option<u32>) -> Self {
        let device = &inventory.devices[name];
        let port = &device.ports[&number];
        let pcie = inventory.pci_of(device).and_then(|pci| pci.bottleneck()).map(|(_, link)| link);
        let interface = port.netdev.as_ref().and_then(|name| inventory.netdevs.get(name));
        let mtu = mtu.unwrap_or(match port.kind {
            Kind::Roce => interface.and_then(|netdev| netdev.roce_mtu()).unwrap_or(1024),
            Kind::OmniPath => 8192,
            _ => 4096,
        });
        let (rate, links) = (port.rate.clone().filter(|_| !device.software), port.parallel_links());
        let one_link = rate.as_ref().and_then(|rate| wire_gbps(port.kind, rate, mtu));
        let wire = one_link.map(|gbps| gbps * links as f64);
        let lost_lanes = |rate: &Rate| {
            let lanes = rate.lanes.filter(|&lanes| lanes > 0 && port.kind.has_subnet_manager())?;
            Some(f64::from(rate.full_lanes()) / f64::from(lanes))
        };
        let to_full_width = rate.as_ref().and_then(lost_lanes).unwrap_or(1.0).max(1.0);
        Self {
            device: name.to_owned(),
            number,
            model: text::join([&device.model, &device.board_id].into_iter().flatten(), " "),
            identity: text::join([&device.node_guid, &device.serial].into_iter().flatten(), " "),
            firmware: device.firmware.clone().unwrap_or_default(),
            links,
            has_flow_labels: port.kind == Kind::Roce && links == 1,
            pcie: pcie.map(|link| link.to_string()).unwrap_or_default(),
            expected_gbps: None,
            gpu: None,
            trained_gbps: wire.map(|gbps| gbps.min(pcie.map_or(gbps, pcie_gbps))),
            wire_gbps: wire.map(|gbps| gbps * to_full_width),
            payload_share: one_link.zip(rate.as_ref()).map_or(0.0, |(gbps, rate)| gbps / rate.gbps),
            rate,
            counted_mtu: None,
        }
    }
}

/// What some ports of a host should carry together, one way.
pub(super) fn combined_gbps<'a>(
    inventory: &Inventory,
    ports: impl IntoIterator<Item = &'a Port>,
) -> Option<f64> {
    let wires = ports.into_iter().map(|port| Some((&*port.device, port.number, port.wire_gbps?)));
    Some(inventory.combined_gbps(&wires.collect::<Option<Vec<_>>>()?, pcie_gbps))
}
