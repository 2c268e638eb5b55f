//! Whether a host can use RDMA, and through what.

use serde::{Deserialize, Serialize};

use crate::{Device, Fault, Inventory, Kind, PortFilter, PortState, Stack};

/// A way for fabbench to drive a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interface {
    /// libibverbs: the `rc` and `ud` transports.
    Verbs,
    /// libpsm2: the `psm2` transport.
    Psm2,
    /// libfabric: the `ofi` transport.
    Ofi,
}

impl Interface {
    /// The library behind it.
    pub fn stack(self) -> Stack {
        match self {
            Self::Verbs => Stack::Verbs,
            Self::Psm2 => Stack::Psm2,
            Self::Ofi => Stack::Libfabric,
        }
    }
}

impl Kind {
    /// The interfaces that suit this hardware, best first.
    pub fn interfaces(self) -> &'static [Interface] {
        match self {
            Self::OmniPath => &[Interface::Psm2, Interface::Verbs],
            Self::Efa | Self::Slingshot => &[Interface::Ofi],
            _ => &[Interface::Verbs],
        }
    }
}

/// An active port whose device nodes and libraries are in place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsablePort {
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// Its family.
    pub kind: Kind,
    /// Whether the CPU emulates it.
    pub software: bool,
    /// Its nominal rate, if known.
    pub gbps: Option<f64>,
    /// The interfaces whose nodes and libraries are in place, best first; never empty.
    pub interfaces: Vec<Interface>,
}

/// Whether a host can use RDMA.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Readiness {
    /// Neither an adapter nor a software device.
    NoHardware,
    /// There is hardware, and this is the first thing that stops it.
    Unusable(Fault),
    /// These ports should work: the compute fabric first. Never empty.
    Usable(Vec<UsablePort>),
}

impl Inventory {
    /// Whether there is an adapter or a software device, working or not.
    pub fn has_hardware(&self) -> bool {
        !self.devices.is_empty() || !self.pci.is_empty()
    }

    /// Whether there is an adapter or a device of this kind, working or not.
    pub fn has_kind(&self, kind: Kind) -> bool {
        self.devices.values().any(|device| device.kind == kind)
            || self.pci.values().any(|adapter| adapter.kind == kind)
    }

    /// Says whether RDMA should work here, without trying it.
    pub fn readiness(&self) -> Readiness {
        let ports = self.usable_ports();
        if !ports.is_empty() {
            return Readiness::Usable(ports);
        }
        // The device that is nearest to working is the one that the site means to use.
        let devices = self.devices.iter().filter(|(_, device)| !device.manages_nvswitch);
        let faults = devices.map(|(name, device)| self.first_fault(name, device));
        let nearest = faults.min_by_key(|fault| fault.check == "port-state");
        let fault = nearest.or_else(|| self.driver_faults().into_iter().next());
        fault.map_or(Readiness::NoHardware, Readiness::Unusable)
    }

    /// The ports that should work, in the order of [`Inventory::port_classes`].
    pub fn usable_ports(&self) -> Vec<UsablePort> {
        let classes = self.port_classes(&PortFilter::default());
        classes.into_iter().flat_map(|class| class.ports).collect()
    }

    /// The interfaces that suit a device, best first, whether or not they work.
    pub fn interfaces_for(&self, device: &Device) -> &'static [Interface] {
        let has = |stack| self.software.has(stack) == Some(true);
        match device.kind {
            // libfabric's OPX provider drives Omni-Path without libpsm2.
            Kind::OmniPath if !has(Stack::Psm2) && has(Stack::Libfabric) => {
                &[Interface::Ofi, Interface::Verbs]
            }
            kind => kind.interfaces(),
        }
    }

    /// The usable ports in no order, with those that manage NVSwitches.
    pub(crate) fn active_ports(&self) -> Vec<UsablePort> {
        let mut usable = Vec::new();
        for (name, device) in &self.devices {
            let mut interfaces = self.interfaces_for(device).to_vec();
            interfaces.retain(|&interface| self.interface_fault(name, interface).is_none());
            let active = device.ports.iter().filter(|(_, port)| port.state == PortState::Active);
            let active =
                active.map(|(&n, port)| (n, port.kind, port.rate.as_ref().map(|r| r.gbps)));
            // Slingshot shows no ports in sysfs.
            let implied = (device.kind == Kind::Slingshot).then_some((1, device.kind, None));
            for (port, kind, gbps) in active.chain(implied).filter(|_| !interfaces.is_empty()) {
                let (software, interfaces) = (device.software, interfaces.clone());
                usable.push(UsablePort {
                    device: name.clone(),
                    port,
                    kind,
                    software,
                    gbps,
                    interfaces,
                });
            }
        }
        usable
    }

    /// What stops a device that has no usable port.
    fn first_fault(&self, name: &str, device: &Device) -> Fault {
        let faults: Option<Vec<_>> = device
            .kind
            .interfaces()
            .iter()
            .map(|&interface| self.interface_fault(name, interface))
            .collect();
        let down = || {
            let faults = device.ports.keys().filter_map(|&port| self.port_fault(name, port));
            faults.min_by_key(|fault| fault.check == "port-state")
        };
        faults.and_then(|faults| faults.into_iter().next()).or_else(down).unwrap_or_else(|| {
            Fault::new(
                "port-state",
                format!("{name} has no port whose state can be read"),
                "Read `dmesg` for the driver's errors",
            )
        })
    }
}
