//! Adapter, driver, firmware, device nodes, the libraries that open them, and port state.

use fabbench_inventory::{Device, Fault, Interface, Kind, Port, PortState, Stack};
use itertools::Itertools;

use super::HostChecks;
use crate::addresses::or_none;
use crate::{Probe, Status};

impl HostChecks<'_> {
    pub(super) fn stack(&mut self) {
        let inventory = self.inventory;
        if !inventory.has_hardware() {
            return self.no_hardware();
        }
        if !self.has_required_hardware() {
            return;
        }
        for fault in inventory.driver_faults() {
            self.fault(self.fault_status(), fault);
        }
        for (name, device) in &inventory.devices {
            if self.requirements.devices.allows_device(name) {
                if device.manages_nvswitch && !self.usable.iter().any(|port| port.device == *name) {
                    self.pass("hardware", format!("{name} only manages this host's NVSwitches"));
                    continue;
                }
                self.identity(name, device);
                if self.interfaces(name, device) {
                    self.ports(name, device);
                }
            }
        }
        self.mixed_firmware();
    }

    /// A fault beside a port that works is only a warning.
    fn fault_status(&self) -> Status {
        if self.usable.iter().all(|port| port.software) { Status::Fail } else { Status::Warn }
    }

    fn no_hardware(&mut self) {
        let inventory = self.inventory;
        let pci_visible = inventory.state.pci_visible;
        if !pci_visible && inventory.kernel.release.is_none() && !inventory.software.visible {
            return self
                .skip("hardware", "neither sys/ nor proc/ can be read, so nothing is known");
        }
        let needed = self.requirements.devices.names_ports()
            || matches!(self.requirements.interface, Some(Interface::Verbs | Interface::Psm2));
        let evidence = if pci_visible { "no PCI device" } else { "no device; PCI is not visible" };
        self.note(
            if needed { Status::Fail } else { Status::Warn },
            "hardware",
            format!("there is no RDMA hardware ({evidence})"),
            "Shared memory (`fabbench p2p`) and TCP (`--transport tcp`) can still be measured",
        );
    }

    fn has_required_hardware(&mut self) -> bool {
        let (devices, requirements) = (&self.inventory.devices, self.requirements);
        let describe = |(name, device): (&String, &Device)| {
            format!("{name} ({}, port {})", device.kind, device.ports.keys().join(" and "))
        };
        let present = or_none(devices.iter().map(describe).join(", "));
        // A device that shows no ports, as on Slingshot, is named as if it had one.
        let ports = devices.iter().flat_map(|(name, device)| {
            let numbers = device.ports.keys().copied().pad_using(1, |_| 1);
            numbers.map(move |number| (name.as_str(), number))
        });
        let (ports, filter) = (ports.collect_vec(), &requirements.devices);
        let mut kinds =
            devices.values().map(|d| d.kind).chain(self.inventory.pci.values().map(|p| p.kind));
        let lacking = match filter.unmatched(&ports) {
            Some(name) if !ports.is_empty() => format!("device {name}"),
            _ if !ports.is_empty() && !ports.iter().any(|(name, n)| filter.allows(name, *n)) => {
                format!("port that {filter} allows")
            }
            _ if requirements.interface == Some(Interface::Psm2)
                && !kinds.contains(&Kind::OmniPath) =>
            {
                "Omni-Path PCI device, which PSM2 needs".to_owned()
            }
            _ if requirements.interface == Some(Interface::Verbs)
                && !kinds.any(|kind| kind.interfaces().contains(&Interface::Verbs)) =>
            {
                "adapter that fabbench drives through libibverbs".to_owned()
            }
            _ => return true,
        };
        let message = format!("this host has no {lacking}; it has {present}");
        self.fail("hardware", message, "Name one of those, or leave the choice to fabbench");
        false
    }

    fn identity(&mut self, name: &str, device: &Device) {
        let emulated = if device.software { ", emulated in software" } else { "" };
        let model = device.model.as_ref().map(|model| format!(" {model}")).unwrap_or_default();
        self.pass("hardware", format!("{name}: {}{model}{emulated}", device.kind));
        if let Some(driver) = &device.driver {
            let version =
                device.driver_version.iter().map(|version| format!(" {version}")).join("");
            self.pass("driver", format!("{name}: {driver}{version}"));
        }
        if let Some(firmware) = device.firmware.as_ref().filter(|_| !device.software) {
            self.pass("firmware", format!("{name}: {firmware}"));
        }
    }

    fn mixed_firmware(&mut self) {
        let boards = self.inventory.devices.iter().filter_map(|(name, device)| {
            Some((device.board_id.as_ref()?, (name, device.firmware.as_ref()?)))
        });
        for (board, cards) in boards.into_group_map().into_iter().sorted() {
            if !cards.iter().map(|(_, firmware)| firmware).all_equal() {
                let list =
                    cards.iter().map(|(name, firmware)| format!("{name} {firmware}")).join(", ");
                let message = format!("adapters of one type ({board}) differ in firmware: {list}");
                self.warn("firmware", message, "Flash the same firmware on all of them");
            }
        }
    }

    /// Says whether the device can be opened in the way that is wanted, or else in any way.
    fn interfaces(&mut self, name: &str, device: &Device) -> bool {
        let suited = self.inventory.interfaces_for(device);
        let wanted = self.requirements.interface.filter(|i| device.kind.interfaces().contains(i));
        let interfaces = wanted.as_ref().map_or(suited, std::slice::from_ref);
        let faults: Vec<_> = interfaces
            .iter()
            .filter_map(|&interface| self.inventory.interface_fault(name, interface))
            .collect();
        let opens = faults.len() < interfaces.len();
        if faults.is_empty() {
            self.pass(
                "device-node",
                format!("{name}: can open {}", device.nodes.keys().join(", ")),
            );
        }
        // Omni-Path works without PSM2, but at a fraction of its message rate.
        let is_main = |fault: &Fault| {
            device.kind == Kind::OmniPath
                && self.inventory.interface_fault(name, Interface::Psm2).as_ref() == Some(fault)
        };
        if let Some(fault) = faults.into_iter().next() {
            let status = match (is_main(&fault), opens) {
                (true, _) => Status::Fail,
                (false, true) => Status::Warn,
                (false, false) => self.fault_status(),
            };
            self.fault(status, fault);
        }
        if opens {
            self.family_checks(name, device);
        }
        opens
    }

    fn family_checks(&mut self, name: &str, device: &Device) {
        let inventory = self.inventory;
        match device.kind {
            Kind::Iwarp => self.pass(
                "rdma-cm",
                format!("{name} is iWARP: it connects through rdma_cm, at its interface's address"),
            ),
            Kind::OmniPath if inventory.interfaces_for(device)[0] == Interface::Ofi => {
                let offered = self.answer(&Probe::Discover(Stack::Libfabric));
                if offered.is_some_and(|offered| !offered.names.iter().any(|name| name == "opx")) {
                    self.fail(
                        "library",
                        format!(
                            "{name} needs libpsm2 or libfabric's opx provider, and has neither"
                        ),
                        &format!("Update libfabric, or run {}", Stack::Psm2.install_hint()),
                    );
                }
            }
            Kind::OmniPath => {
                if let Some(fault) = inventory.renamed_fault(name) {
                    self.fault(Status::Fail, fault);
                }
            }
            Kind::TrueScale => {
                let node = device.native_node.as_ref().and_then(|node| device.nodes.get(node));
                if node != Some(&fabbench_inventory::Access::Granted) {
                    self.fail(
                        "device-node",
                        format!("{name}: /dev/ipath, which PSM opens, is missing or not permitted"),
                        "Reload ib_qib, then `chmod 666 /dev/ipath*`; in a container, pass them in",
                    );
                } else if inventory.software.has(Stack::Psm) == Some(false) {
                    let message = format!("{name} is TrueScale, on which MPI is slow without PSM");
                    self.warn("library", message, &format!("Run {}", Stack::Psm.install_hint()));
                }
            }
            _ => {}
        }
    }

    fn ports(&mut self, name: &str, device: &Device) {
        if device.ports.is_empty() && device.kind != Kind::Slingshot {
            self.skip("port-state", format!("{name} shows no ports"));
        }
        let filter = &self.requirements.devices;
        for (&number, port) in device.ports.iter().filter(|(n, _)| filter.allows(name, **n)) {
            self.on_port(name, number, |checks| checks.port_state(name, number, port));
        }
    }

    fn port_state(&mut self, name: &str, number: u8, port: &Port) {
        let label = format!("{name} port {number}");
        let is_named = self.requirements.devices.names_ports();
        match (self.inventory.port_fault(name, number), self.down_in_class(name, number)) {
            (Some(fault), Some((status, others))) => self.note(
                status,
                &fault.check,
                format!("{}, while {others} ports like it are active", fault.message),
                &format!("{}. If it is unused, pass `--device ^{name}:{number}`", fault.remedy),
            ),
            // Of a device that is named, one port is enough.
            (Some(fault), _) if is_named && !self.usable.iter().any(|port| port.device == name) => {
                self.fault(Status::Fail, fault);
            }
            (Some(fault), _) if fault.check == "port-state" && self.has_a_linked_port() => {
                self.pass("port-state", format!("{}; taken to be unused", fault.message));
            }
            (Some(fault), _) => self.fault(self.fault_status(), fault),
            (None, _) if port.state == PortState::Unknown => {
                self.skip("port-state", format!("the state of {label} cannot be read"));
            }
            (None, _) => {
                self.pass("port-state", format!("{label} is active"));
                if let Some(lid) = port.sm_lid.filter(|_| port.kind.has_subnet_manager()) {
                    self.pass("subnet-manager", format!("{label} is managed from LID {lid}"));
                }
            }
        }
    }

    /// If one port has a link, another that has none is taken to be spare.
    fn has_a_linked_port(&self) -> bool {
        let hardware = self
            .inventory
            .devices
            .iter()
            .filter(|(_, device)| !device.software && !device.manages_nvswitch);
        let mut ports = hardware.flat_map(|(name, d)| d.ports.iter().map(move |port| (name, port)));
        let linked = [PortState::Init, PortState::Armed, PortState::Active];
        ports.any(|(name, (&n, port))| {
            self.requirements.devices.allows(name, n) && linked.contains(&port.state)
        }) || self.usable.iter().any(|port| !port.software)
    }
}
