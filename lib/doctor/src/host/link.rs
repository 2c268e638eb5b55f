//! An active port's rate, the PCIe links behind it, and its error counters.

use fabbench_inventory::PciDevice;
use itertools::Itertools;

use super::{ActivePort, HostChecks};

/// The counters that point at a cable or a connector, and how many events are unremarkable.
/// A link goes down whenever its switch or its driver restarts.
const LINK_ERRORS: [(&str, u64); 6] = [
    ("symbol_error", 0),
    ("port_rcv_errors", 0),
    ("link_error_recovery", 0),
    ("local_link_integrity_errors", 0),
    ("excessive_buffer_overrun_errors", 0),
    ("link_downed", 4),
];

impl HostChecks<'_> {
    pub(super) fn link(&mut self, port: &ActivePort) {
        if !port.software {
            self.rate(port);
            match self.inventory.pci_of(&self.inventory.devices[port.device]) {
                Some(pci) => self.pcie(port, pci),
                None => self.skip("pcie", format!("{} shows no PCI device", port.device)),
            }
        }
        self.counters(port);
    }

    fn rate(&mut self, port: &ActivePort) {
        let Some(rate) = &port.port.rate else {
            return self.skip("port-rate", format!("the rate of {port} is unknown"));
        };
        let remedy = "Reseat or replace the cable, and check the switch port's width and speed";
        let managed = port.port.kind.has_subnet_manager();
        let driver = self.inventory.devices[port.device].driver.as_deref();
        if let Some(lanes) = rate.lanes.filter(|&lanes| managed && lanes < rate.full_lanes()) {
            let message = format!("{port} trained to {lanes} of 4 lanes in width: {rate}");
            self.fail("port-rate", message, remedy);
        } else if managed && rate.speed.as_deref() == Some("SDR") && driver == Some("mlx5_core") {
            self.warn("port-rate", format!("{port} fell back to the lowest speed: {rate}"), remedy);
        } else {
            self.pass("port-rate", format!("{port}: {rate}"));
        }
    }

    fn pcie(&mut self, port: &ActivePort, pci: &PciDevice) {
        let Some((bridge, link)) = pci.bottleneck() else {
            return self.skip("pcie", format!("{} does not show its PCIe link", port.device));
        };
        let whose = match bridge {
            Some(bridge) => format!("the PCIe bridge {bridge} above {}", port.device),
            None => format!("the PCIe link of {}", port.device),
        };
        let better = pci.capable.filter(|capable| capable.gbps() > link.gbps());
        let capable =
            better.map(|best| format!(", though the card can do {best}")).unwrap_or_default();
        let found = format!("{whose} runs at {link} ({:.0} Gb/s){capable}", link.gbps());
        let needed = port.port.rate.as_ref().map(|rate| rate.data_gbps(port.port.kind));
        let remedy = "Reseat the card or move it to a slot with enough lanes and speed, and check \
                      the slot's BIOS settings; `lspci -vv` shows LnkCap and LnkSta";
        match needed.filter(|&needed| link.gbps() < needed) {
            Some(needed) => {
                let message = format!("{found}: a bottleneck for the port's {needed} Gb/s");
                if better.is_some() || pci.capable.is_none() {
                    self.fail("pcie", message, remedy);
                } else {
                    self.warn("pcie", message, "Expect no more: this is the card's own limit");
                }
            }
            None if better.is_some_and(|best| needed.is_none() || best.lanes > link.lanes) => {
                self.warn("pcie", found, remedy);
            }
            None => self.pass("pcie", found),
        }
    }

    fn counters(&mut self, port: &ActivePort) {
        let counters =
            self.host.counters.get(port.device).and_then(|ports| ports.get(&port.number));
        let Some(counters) = counters.filter(|counters| !counters.0.is_empty()) else {
            return self.skip("counters", format!("no error counters were read for {port}"));
        };
        let errors = counters.totals().into_iter().filter_map(|total| {
            let (name, usual) = LINK_ERRORS.iter().find(|(name, _)| *name == total.name)?;
            match total.by {
                Some(count) => (count > *usual).then(|| format!("{name} {count}")),
                None => Some(format!("{name} saturated, so its growth is unknown")),
            }
        });
        match errors.collect_vec().join(", ") {
            none if none.is_empty() => self.pass("counters", format!("{port}: no link errors")),
            errors => self.warn(
                "counters",
                format!("{port} has counted link errors since its last reset: {errors}"),
                "Reset them (`perfquery -R`, as root) and run traffic; if they grow, reseat or \
                 replace the cable",
            ),
        }
    }
}
