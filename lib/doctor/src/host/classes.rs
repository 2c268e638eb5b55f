//! Compares the like ports of one host, and says which class of ports is the compute fabric.

use fabbench_inventory::{PcieLink, PortClass, PortState, UsablePort};
use itertools::Itertools;

use super::HostChecks;
use super::link::CABLE_REMEDY;
use crate::Status;

impl<'a> HostChecks<'a> {
    pub(super) fn classes(&mut self) {
        if self.usable.len() < 2 {
            return;
        }
        for (index, class) in self.classes.iter().enumerate() {
            let role = if index == 0 { "used first" } else { "also present" };
            let rate = class.gbps.filter(|_| !class.software);
            let rate = rate.map(|gbps| format!(" at {gbps} Gb/s")).unwrap_or_default();
            let shared = self.shared_limit(class).map(|gbps| {
                format!("; PCIe or a shared wire limits them to {gbps:.0} Gb/s together")
            });
            let (names, shared) = (names(class), shared.unwrap_or_default());
            self.pass("ports", format!("{role}: {names}, {}{rate}{shared}", class.kind));
            self.slower_class(class);
        }
    }

    /// What the ports carry together, if that is less than the sum of what each carries alone.
    fn shared_limit(&self, class: &PortClass) -> Option<f64> {
        let gbps = class.gbps?;
        let ports = class.ports.iter().map(|port| (&*port.device, port.port, gbps)).collect_vec();
        let combined = |ports| self.inventory.combined_gbps(ports, PcieLink::gbps);
        let alone: f64 = ports.chunks(1).map(combined).sum();
        Some(combined(&ports)).filter(|together| *together < alone - 1.0)
    }

    /// Several slower ports of one type may be degraded, or may be on another network.
    fn slower_class(&mut self, class: &PortClass) {
        let faster = self.classes.iter().find(|other| {
            (other.kind, &other.board) == (class.kind, &class.board)
                && other.gbps > class.gbps
                && other.is_large()
                && other.ports.len() > class.ports.len()
                && !self.inventory.on_different_subnets(&other.ports[0], &class.ports[0])
        });
        if let Some((slow, fast)) = class.gbps.zip(faster.and_then(|faster| faster.gbps)) {
            let message = format!(
                "{} run at {slow} Gb/s, and most ports of the same type at {fast} Gb/s",
                names(class)
            );
            let remedy = format!("{CABLE_REMEDY}, unless these ports are on a slower network");
            self.warn("port-rate", message, &remedy);
        }
    }

    /// The class of a port that is slower than the rest of it.
    pub(super) fn faster_class(&self, device: &str, number: u8) -> Option<&'a PortClass> {
        self.classes.iter().filter(|class| !class.software).find(|class| {
            let is_slow = |port: &UsablePort| port.gbps.is_some() && port.gbps < class.gbps;
            class.ports.iter().any(|p| (&*p.device, p.port) == (device, number) && is_slow(p))
        })
    }

    /// How bad it is that a port has no link while like ports have, and how many of those there are.
    ///
    /// Several such ports may be spare, unless they have or have had a link. Then no number of them
    /// is spare in the compute fabric.
    pub(super) fn down_in_class(&self, device: &str, number: u8) -> Option<(Status, usize)> {
        let (name, port) = ((device.to_owned(), number), self.inventory.port(device, number)?);
        // An Ethernet interface counts one loss of carrier as it is set up.
        let had_link = self
            .link_losses(device, number)
            .is_some_and(|(name, count)| count > u64::from(name == "carrier_down_count"));
        let is_cabled = had_link || matches!(port.state, PortState::Init | PortState::Armed);
        let compute = self.classes.first().filter(|class| {
            is_cabled && (class.kind, &class.board) == (port.kind, &self.inventory.board(device))
        });
        let class = self.classes.iter().find(|class| class.down.contains(&name)).or(compute)?;
        let status = if class.down.len() == 1 || is_cabled { Status::Fail } else { Status::Warn };
        Some((status, class.ports.len()))
    }
}

fn names(class: &PortClass) -> String {
    class.ports.iter().map(|port| format!("{}:{}", port.device, port.port)).join(" ")
}
