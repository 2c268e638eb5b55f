//! An active port's rate, the PCIe links behind it, and its error counters.

use fabbench_inventory::{Counters, PciDevice, PcieLink};
use itertools::Itertools;

use super::{ActivePort, HostChecks};

/// The counters that point at a cable or a connector.
const LINK_ERRORS: [&str; 5] = [
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
];
/// The counters of how often a link went down, on Ethernet and on InfiniBand.
const LINK_LOSSES: [&str; 2] = ["carrier_down_count", "link_downed"];
/// A link goes down whenever its switch or its driver restarts. More than this in a day is a fault.
const MAX_DAILY_LOSSES: u64 = 5;
/// A PCIe link within this share of the port's rate was made for it, as 8 GT/s x4 was for QDR.
const PCIE_TOLERANCE: f64 = 0.97;

pub(super) const CABLE_REMEDY: &str =
    "Reseat or replace the cable, and check the switch port's width and speed";

impl HostChecks<'_> {
    pub(super) fn link(&mut self, port: &ActivePort) {
        if !port.software {
            self.rate(port);
            self.bond(port);
            match self.inventory.pci_of(&self.inventory.devices[port.device]) {
                Some(pci) => self.pcie(port, pci),
                None => self.skip("pcie", format!("{} shows no PCI device", port.device)),
            }
        }
        self.counters(port);
        self.flaps(port);
    }

    fn rate(&mut self, port: &ActivePort) {
        let Some(rate) = &port.port.rate else {
            return self.skip("port-rate", format!("the rate of {port} is unknown"));
        };
        let remedy = CABLE_REMEDY;
        let managed = port.port.kind.has_subnet_manager();
        let driver = self.inventory.devices[port.device].driver.as_deref();
        if let Some(lanes) = rate.lanes.filter(|&lanes| managed && lanes < rate.full_lanes()) {
            let message = format!("{port} trained to {lanes} of 4 lanes in width: {rate}");
            self.fail("port-rate", message, remedy);
        } else if let Some(class) = self.faster_class(port.device, port.number) {
            let (others, usual) = (class.ports.len() - 1, class.gbps.unwrap_or_default());
            let message =
                format!("{port} runs at {rate}, but {others} ports like it run at {usual} Gb/s");
            self.fail("port-rate", message, remedy);
        } else if managed && rate.speed.as_deref() == Some("SDR") && driver == Some("mlx5_core") {
            self.warn("port-rate", format!("{port} fell back to the lowest speed: {rate}"), remedy);
        } else {
            self.pass("port-rate", format!("{port}: {rate}"));
        }
    }

    fn bond(&mut self, port: &ActivePort) {
        let Some(bond) = &port.port.bond else { return };
        let fastest = bond.members.iter().filter_map(|member| member.gbps).fold(0.0, f64::max);
        let before = self.checks.len();
        for member in &bond.members {
            let problem = match member.gbps {
                _ if !member.up => "has no link".to_owned(),
                Some(gbps) if gbps < fastest => format!("runs at {gbps} Gb/s, and not {fastest}"),
                _ => continue,
            };
            let (name, bond) = (&member.name, &bond.name);
            self.fail(
                "bond",
                format!("{port} is the bond {bond}, whose member {name} {problem}"),
                &format!("Check its cable and switch port; /proc/net/bonding/{bond} shows details"),
            );
        }
        if self.checks.len() == before {
            let members = bond.members.iter().map(|member| &member.name).join(" and ");
            let total = fastest * port.port.parallel_links() as f64;
            self.pass("bond", format!("{port} bonds {members}, for {total} Gb/s in total"));
        }
    }

    fn pcie(&mut self, port: &ActivePort, pci: &PciDevice) {
        let Some((bridge, link)) = pci.bottleneck() else {
            let why = if pci.behind_hypervisor { " in a virtual machine" } else { "" };
            return self.skip("pcie", format!("{} does not show its PCIe link{why}", port.device));
        };
        let whose = match bridge {
            Some(bridge) => format!("the PCIe bridge {bridge} above {}", port.device),
            None => format!("the PCIe link of {}", port.device),
        };
        let better = pci.capable.filter(|capable| capable.gbps() > link.gbps());
        let capable =
            better.map(|best| format!(", though the card can do {best}")).unwrap_or_default();
        let found = format!("{whose} runs at {link} ({:.0} Gb/s){capable}", link.gbps());
        let slots = 1 + self.inventory.devices[port.device].shares_wire_with.len();
        let rate = port.port.rate.as_ref();
        let needed = rate.map(|rate| rate.data_gbps(port.port.kind) / slots as f64);
        let lost_lanes = |best: PcieLink| slots == 1 && best.lanes > link.lanes;
        let remedy = "Reseat the card or move it to a slot with enough lanes and speed, and check \
                      the slot's BIOS settings; `lspci -vv` shows LnkCap and LnkSta";
        match needed.filter(|&needed| link.gbps() < needed * PCIE_TOLERANCE) {
            Some(needed) => {
                let whose = if slots > 1 { "this slot's share of" } else { "the port's" };
                let message = format!("{found}: a bottleneck for {whose} {needed} Gb/s");
                if better.is_some() || pci.capable.is_none() {
                    self.fail("pcie", message, remedy);
                } else {
                    self.warn("pcie", message, "Expect no more: this is the card's own limit");
                }
            }
            None if better.is_some_and(|best| needed.is_none() || lost_lanes(best)) => {
                self.warn("pcie", found, remedy);
            }
            None => self.pass("pcie", found),
        }
    }

    fn counters_of(&self, device: &str, number: u8) -> Option<&Counters> {
        self.host.counters.get(device)?.get(&number)
    }

    /// The counter of how often a port's link went down, and its value.
    pub(super) fn link_losses(&self, device: &str, number: u8) -> Option<(&'static str, u64)> {
        let counters = &self.counters_of(device, number)?.0;
        LINK_LOSSES.into_iter().find_map(|name| Some((name, *counters.get(name)?)))
    }

    fn flaps(&mut self, port: &ActivePort) {
        let Some((counter, count)) = self.link_losses(port.device, port.number) else { return };
        let each = count / port.port.bond.as_ref().map_or(1, |bond| bond.members.len() as u64);
        let hours = self.inventory.state.uptime_seconds.map(|seconds| seconds / 3600);
        let period = hours.map(|hours| format!(" in the {hours} h since boot")).unwrap_or_default();
        let message = format!("{port} lost its link {count} times{period} ({counter})");
        let remedy = "Reseat or replace the cable and its transceivers; `dmesg` shows the times";
        match hours {
            _ if each <= MAX_DAILY_LOSSES => self.pass("link-flaps", message),
            Some(hours) if each * 24 > MAX_DAILY_LOSSES * hours => {
                self.fail("link-flaps", message, remedy);
            }
            // The `counters` check reports a saturated counter.
            _ if (counter, count) == ("link_downed", 255) => {}
            _ => self.warn("link-flaps", message, remedy),
        }
    }

    fn counters(&mut self, port: &ActivePort) {
        let counters = self.counters_of(port.device, port.number);
        let Some(counters) = counters.filter(|counters| !counters.0.is_empty()) else {
            return self.skip("counters", format!("no error counters were read for {port}"));
        };
        let errors = counters.totals().into_iter().filter_map(|total| {
            let name = &*total.name;
            match total.by {
                Some(count) => LINK_ERRORS.contains(&name).then(|| format!("{name} {count}")),
                None => (LINK_ERRORS.contains(&name) || LINK_LOSSES.contains(&name))
                    .then(|| format!("{name} saturated, so its growth is unknown")),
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
