//! One host, from the bottom of the stack up. A layer is checked only where those beneath it work,
//! so a report holds the first cause and not its consequences.

mod classes;
mod environment;
pub(crate) mod gpu;
mod libraries;
mod link;
mod live;
mod network;
mod resources;
mod stack;

use fabbench_inventory::{Fault, Inventory, Port, PortClass, UsablePort};

pub use resources::contexts_fault;

use crate::{Check, Host, Requirements, Status};

/// A port that the lower layers found usable.
struct ActivePort<'a> {
    device: &'a str,
    number: u8,
    software: bool,
    port: &'a Port,
}

impl std::fmt::Display for ActivePort<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

fn active_ports<'a>(inventory: &'a Inventory, usable: &'a [UsablePort]) -> Vec<ActivePort<'a>> {
    let active = usable.iter().filter_map(|usable| {
        let (device, number, software) = (&*usable.device, usable.port, usable.software);
        Some(ActivePort { device, number, software, port: inventory.port(device, number)? })
    });
    active.collect()
}

/// The checks of one host so far.
struct HostChecks<'a> {
    host: &'a Host,
    inventory: &'a Inventory,
    requirements: &'a Requirements,
    usable: &'a [UsablePort],
    classes: &'a [PortClass],
    /// The port that new checks concern.
    port: Option<(String, u8)>,
    checks: Vec<Check>,
}

impl HostChecks<'_> {
    fn note(&mut self, status: Status, id: &str, message: impl Into<String>, remedy: &str) {
        let check = Check::new(id, &self.host.name, status, message).remedy(remedy);
        self.checks.push(Check { port: self.port.clone(), ..check });
    }

    fn pass(&mut self, id: &str, message: impl Into<String>) {
        self.note(Status::Pass, id, message, "");
    }

    fn skip(&mut self, id: &str, reason: impl Into<String>) {
        self.note(Status::Skip, id, reason, "");
    }

    fn warn(&mut self, id: &str, message: impl Into<String>, remedy: &str) {
        self.note(Status::Warn, id, message, remedy);
    }

    fn fail(&mut self, id: &str, message: impl Into<String>, remedy: &str) {
        self.note(Status::Fail, id, message, remedy);
    }

    fn fault(&mut self, status: Status, fault: Fault) {
        self.note(status, &fault.check, fault.message, &fault.remedy);
    }

    /// Runs checks that concern one port.
    fn on_port(&mut self, device: &str, number: u8, run: impl FnOnce(&mut Self)) {
        self.port = Some((device.to_owned(), number));
        run(self);
        self.port = None;
    }

    fn has_failed(&self, ids: &[&str]) -> bool {
        self.checks.iter().any(|check| check.status == Status::Fail && ids.contains(&&*check.id))
    }
}

pub(crate) fn check(host: &Host, hosts: usize) -> Vec<Check> {
    let Host { inventory, requirements, .. } = host;
    let classes = &inventory.port_classes(&requirements.devices);
    let usable: Vec<_> = classes.iter().flat_map(|class| class.ports.clone()).collect();
    let mut checks = HostChecks {
        host,
        inventory,
        requirements,
        usable: &usable,
        classes,
        port: None,
        checks: Vec::new(),
    };
    let active = active_ports(inventory, &usable);

    checks.stack();
    for port in &active {
        checks.on_port(port.device, port.number, |checks| {
            checks.link(port);
            checks.addresses(port);
        });
    }
    checks.classes();
    if !usable.is_empty() {
        checks.shared_subnets(&active_ports(inventory, &inventory.usable_ports()));
        checks.resources(hosts);
    }
    checks.libraries();
    checks.environment();
    checks.live();
    checks.gpus();
    checks.checks
}
