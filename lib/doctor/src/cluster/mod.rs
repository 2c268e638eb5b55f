//! Compares the hosts: which differ from the others, and whether they have enough in common.

mod like_ports;

use std::cmp::Ordering;
use std::collections::BTreeSet;

use fabbench_inventory::{Inventory, Kind, Limit, Port, Stack, UsablePort};
use itertools::Itertools;

use self::like_ports::{excuse_common_slow_port, like_ports, ports_down_only_here};
use crate::addresses::{FULL_MEMBER, GidClass, data_pkeys, gid_classes, gid_table, pkey_table};
use crate::report::host_list;
use crate::{Check, Host, Status};

/// The checks that say why a port is not active.
const DOWN: [&str; 3] = ["port-state", "subnet-manager", "port-guid"];
/// The check that compares the hosts' numbers of active ports.
const PORT_COUNT: &str = "ports";

/// A host and one of its ports: the best, unless like ports are compared.
#[derive(Clone)]
struct Member<'a> {
    name: &'a str,
    inventory: &'a Inventory,
    best: Option<UsablePort>,
}

impl Member<'_> {
    fn port(&self) -> Option<&Port> {
        self.best.as_ref().and_then(|best| self.inventory.port(&best.device, best.port))
    }

    fn device(&self) -> Option<&fabbench_inventory::Device> {
        self.inventory.devices.get(&self.best.as_ref()?.device)
    }
}

/// A host's value of something that should be the same everywhere.
struct Value {
    text: String,
    /// Higher is better. A host that is worse than the rest is at fault; equals merely differ.
    score: f64,
}

fn scored(text: impl ToString, score: f64) -> Option<Value> {
    Some(Value { text: text.to_string(), score })
}

fn unscored(text: impl ToString) -> Option<Value> {
    scored(text, 0.0)
}

struct Comparison<'a> {
    members: Vec<Member<'a>>,
    checks: Vec<Check>,
    /// Whether findings concern each member's port, and not its whole host.
    of_ports: bool,
}

/// Adds to the hosts' own `checks` what they do not already say.
pub(crate) fn check(hosts: &[Host], checks: &mut Vec<Check>) {
    if hosts.len() < 2 {
        return;
    }
    let members = hosts.iter().map(|Host { name, inventory, requirements, .. }| Member {
        name,
        inventory,
        best: requirements.ports(inventory).into_iter().next(),
    });
    let mut all = Comparison { members: members.collect(), checks: Vec::new(), of_ports: false };
    all.hardware();
    let like_ports = like_ports(hosts);
    let mut by_port = Vec::new();
    for members in like_ports.iter().chain([&all.members]).cloned() {
        let mut rail = Comparison { members, checks: Vec::new(), of_ports: true };
        rail.links();
        by_port.append(&mut rail.checks);
    }
    excuse_common_slow_port(hosts, &by_port, checks);
    by_port.extend(ports_down_only_here(hosts));
    let key = |check: &Check| (check.host.clone(), check.id.clone(), check.port.clone());
    let findings = checks.iter().filter(|check| check.status == Status::Fail);
    let mut known: BTreeSet<_> = findings.map(key).collect();
    let differ = !all.checks.is_empty() || !by_port.is_empty();
    by_port.retain(|check| known.insert(key(check)));
    // A port that is down explains a lower number of active ports.
    let has_port_down = |host: &str| {
        known.iter().any(|(name, id, port)| name == host && port.is_some() && DOWN.contains(&&**id))
    };
    all.checks.retain(|check| !(check.id == PORT_COUNT && has_port_down(&check.host)));
    all.checks.append(&mut by_port);
    all.software();
    if all.checks.is_empty() && !differ {
        let message = format!("all {} hosts agree in hardware, links and software", hosts.len());
        all.checks.push(Check::new("odd-host", Check::ALL_HOSTS, Status::Pass, message));
    }
    all.common_gid();
    all.duplicate_addresses();
    all.common_partition();
    checks.append(&mut all.checks);
}

impl Comparison<'_> {
    /// Names each host whose value is not the commonest; of equally common ones, the best counts.
    fn compare(
        &mut self,
        (id, what): (&str, &str),
        if_worse: Status,
        remedy: &str,
        value: impl Fn(&Member) -> Option<Value>,
    ) {
        let values = self.members.iter().filter_map(|m| Some((m, value(m)?))).collect_vec();
        let counts = values.iter().counts_by(|(_, value)| &value.text);
        let Some((_, usual)) = values.iter().rev().max_by(|(_, a), (_, b)| {
            counts[&a.text].cmp(&counts[&b.text]).then(a.score.total_cmp(&b.score))
        }) else {
            return;
        };
        let (same, odd): (Vec<_>, Vec<_>) = values.iter().partition(|(_, v)| v.text == usual.text);
        let others = host_list(&same.iter().map(|(member, _)| member.name).collect_vec());
        for (member, value) in odd {
            let port = member.best.as_ref().filter(|_| self.of_ports);
            let of = port.map(|p| format!(" of {} port {}", p.device, p.port)).unwrap_or_default();
            let message =
                format!("{what}{of} is {} here, but {} on {others}", value.text, usual.text);
            let (status, remedy) = match value.score.total_cmp(&usual.score) {
                Ordering::Greater => {
                    (Status::Warn, "This host is better than the others: check the others")
                }
                Ordering::Less => (if_worse, remedy),
                Ordering::Equal => (Status::Warn, remedy),
            };
            let port = port.map(|port| (port.device.clone(), port.port));
            self.checks.push(Check {
                port,
                ..Check::new(id, member.name, status, message).remedy(remedy)
            });
        }
    }

    fn hardware(&mut self) {
        use Status::{Fail, Warn};
        let fit = "Fit or reseat the adapter, or leave this host out";
        self.compare(("odd-host", "RDMA hardware"), Fail, fit, |m| {
            if m.inventory.has_hardware() { scored("present", 1.0) } else { unscored("absent") }
        });
        let choose = "Name ports of one kind with --device";
        self.compare(("odd-host", "the fabric"), Warn, choose, |m| unscored(m.best.as_ref()?.kind));
        let cable = "Check this host's cables and switch ports";
        self.compare((PORT_COUNT, "the number of active ports"), Warn, cable, |m| {
            let ports = m.inventory.usable_ports().len();
            scored(ports, ports as f64).filter(|_| ports > 0)
        });
    }

    fn links(&mut self) {
        use Status::{Fail, Warn};
        let cable = "Check this port's cable and switch port";
        self.compare(("port-rate", "the rate"), Fail, cable, |m| {
            let rate = m.port()?.rate.as_ref()?;
            scored(rate, rate.gbps).filter(|_| m.device().is_some_and(|device| !device.software))
        });
        let slot = "Reseat the card, or move it to the slot that the other hosts use";
        self.compare(("pcie", "the slowest PCIe link"), Warn, slot, |m| {
            let (_, link) = m.inventory.pci_of(m.device()?)?.bottleneck()?;
            scored(link, link.gbps())
        });
        let mtu = "Set one MTU on all hosts and switch ports; fabbench uses the smaller, but \
                   other programs may hang";
        self.compare(("mtu", "the RDMA MTU"), Warn, mtu, |m| {
            let port = m.port().filter(|port| port.kind == Kind::Roce)?;
            let mtu = m.inventory.netdevs.get(port.netdev.as_ref()?)?.roce_mtu()?;
            scored(mtu, mtu.into())
        });
        let flash = "Flash the firmware that the other hosts have";
        self.compare(("firmware", "the firmware"), Warn, flash, |m| {
            unscored(m.device().filter(|device| !device.software)?.firmware.as_ref()?)
        });
    }

    fn software(&mut self) {
        use Status::{Fail, Warn};
        let align = "Make this host match the others";
        for stack in Stack::ALL {
            let install = format!("Run {}", stack.install_hint());
            self.compare(("odd-host", &stack.to_string()), Fail, &install, |m| {
                if m.inventory.software.has(stack)? {
                    scored("installed", 1.0)
                } else {
                    unscored("missing")
                }
            });
            self.compare(("odd-host", &format!("the version of {stack}")), Warn, align, |m| {
                unscored(m.inventory.software.libraries.get(&stack)?.version())
            });
        }
        self.compare(("odd-host", "UCX's InfiniBand module"), Fail, "Install ucx-ib", |m| {
            let software = &m.inventory.software;
            software.libraries.get(&Stack::Ucx)?;
            if software.ucx_modules.contains("ib") {
                scored("installed", 1.0)
            } else {
                unscored("missing")
            }
        });
        self.compare(("odd-host", "the kernel"), Warn, align, |m| {
            unscored(m.inventory.kernel.release.as_ref()?)
        });
        self.compare(("odd-host", "the driver's version"), Warn, align, |m| {
            unscored(m.device()?.driver_version.as_ref()?)
        });
        self.compare(("odd-host", "the CPU governor"), Warn, align, |m| {
            unscored(m.inventory.cpu.governor.as_ref()?)
        });
        // Finite limits are often a share of the host's memory, and each is judged on its own host.
        self.compare(("odd-host", "memlock"), Warn, align, |m| {
            match m.inventory.limits.memlock? {
                Limit::Unlimited => scored("unlimited", 1.0),
                Limit::AtMost(_) => unscored("limited"),
            }
        });
        let names: BTreeSet<_> =
            self.members.iter().flat_map(|m| m.inventory.environment.keys()).collect();
        for name in names {
            self.compare(("odd-host", name), Warn, align, |m| {
                unscored(m.inventory.environment.get(name).map_or("unset", String::as_str))
            });
        }
    }

    /// Finds what most hosts have of something that all must share, and blames those without it.
    fn require_common<T: Ord + Copy>(
        &mut self,
        (id, remedy): (&str, &str),
        offers: impl Fn(&Port) -> BTreeSet<T>,
        describe: impl Fn(T) -> String,
        table: impl Fn(&Port) -> String,
    ) -> Option<T> {
        let ports = self.members.iter().filter_map(|m| Some((m.name, m.port()?)));
        let offered = ports.map(|(name, port)| (name, port, offers(port)));
        let offered = offered.filter(|(_, _, set)| !set.is_empty()).collect_vec();
        let all = offered.iter().flat_map(|(_, _, set)| set).sorted().dedup_with_count();
        let (count, &best) = all.max().filter(|_| offered.len() > 1)?;
        let holders =
            offered.iter().filter(|(_, _, set)| set.contains(&best)).map(|(name, ..)| *name);
        let holders = host_list(&holders.collect_vec());
        for (name, port, _) in offered.iter().filter(|(_, _, set)| !set.contains(&best)) {
            let message =
                format!("lacks {}, as on {holders}; it has {}", describe(best), table(port));
            self.checks.push(Check::new(id, name, Status::Fail, message).remedy(remedy));
        }
        (count == offered.len()).then_some(best)
    }

    fn common_gid(&mut self) {
        let remedy = "Give the RoCE interfaces of all hosts addresses of one family, under one \
                      RoCE version";
        let offers = |port: &Port| match port.kind {
            Kind::Roce => gid_classes(port),
            _ => BTreeSet::new(),
        };
        let describe = |class| format!("a GID of the kind \"{class}\"");
        let Some(class) = self.require_common(("gid", remedy), offers, describe, gid_table) else {
            return;
        };
        let check = |status, message| Check::new("gid", Check::ALL_HOSTS, status, message);
        self.checks.push(match class.routable {
            true => check(Status::Pass, format!("the best kind of GID that all have is {class}")),
            false => {
                check(Status::Warn, format!("the hosts' GIDs match only as {class}")).remedy(remedy)
            }
        });
        let pin = "Let each program choose by address: one fixed GID index is wrong on some hosts";
        self.compare(("gid", "the index of the matching GID"), Status::Warn, pin, |m| {
            unscored(m.port()?.gids.iter().find(|(_, gid)| GidClass::of(gid) == class)?.0)
        });
    }

    /// A container bridge or a cloned image gives several hosts one address.
    fn duplicate_addresses(&mut self) {
        let distinct =
            self.members.iter().unique_by(|m| (&m.inventory.state.boot_id, &m.inventory.hostname));
        let addresses =
            distinct.filter_map(|m| Some((m.name, m.port()?))).flat_map(|(name, port)| {
                let gids = port.gids.values().filter(|gid| GidClass::of(gid).routable);
                gids.filter(|_| port.kind == Kind::Roce).map(move |gid| (gid.ip(), name)).unique()
            });
        for (address, hosts) in addresses.into_group_map().into_iter().sorted() {
            if let [_, second, ..] = hosts[..] {
                let message =
                    format!("the GID {address} is on several hosts: {}", host_list(&hosts));
                let remedy =
                    "Give each its own address; if it is a container bridge's, use another GID";
                self.checks.push(Check::new("gid", second, Status::Warn, message).remedy(remedy));
            }
        }
    }

    fn common_partition(&mut self) {
        let offers = |port: &Port| {
            let keys = data_pkeys(port).map(|(_, key)| key).filter(|key| key & FULL_MEMBER != 0);
            keys.filter(|_| port.kind.has_subnet_manager()).collect()
        };
        let remedy = "Have the subnet manager make all hosts full members of one partition";
        let describe = |key| format!("partition key {key:#06x}");
        if let Some(key) = self.require_common(("pkey", remedy), offers, describe, pkey_table) {
            let message = format!("all hosts are full members of {}", describe(key));
            self.checks.push(Check::new("pkey", Check::ALL_HOSTS, Status::Pass, message));
        }
    }
}
