//! Compares each port with the like ports of the other hosts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fabbench_inventory::{Kind, PortClass, UsablePort};
use itertools::Itertools;

use super::Member;
use crate::{Check, Host, Status};

/// The ports that should match from host to host: each host's fastest of a type, its second
/// fastest, and so on. Device names play no part, as they differ between equal hosts.
pub(super) fn like_ports(hosts: &[Host]) -> Vec<Vec<Member<'_>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for host @ Host { name, inventory, .. } in hosts {
        for (adapter, ports) in ports_by_type(host) {
            let count = ports.len();
            for (nth, port) in ports.into_iter().enumerate() {
                let member = Member { name, inventory, best: Some(port) };
                groups.entry((adapter.clone(), count, nth)).or_default().push(member);
            }
        }
    }
    groups.into_values().collect()
}

fn ports_by_type(host: &Host) -> HashMap<(Kind, String), Vec<UsablePort>> {
    let ports = host.requirements.ports(&host.inventory).into_iter().filter(|port| !port.software);
    ports.into_group_map_by(|port| (port.kind, host.inventory.board(&port.device)))
}

/// A slower port that every host has is more likely on another network than degraded.
pub(super) fn excuse_common_slow_port(hosts: &[Host], differences: &[Check], checks: &mut [Check]) {
    let is_slow = |check: &Check| check.id == "port-rate" && check.status == Status::Fail;
    let slow_in_class = |host: &Host| {
        let classes = host.inventory.port_classes(&host.requirements.devices);
        let is_slower =
            |class: &PortClass| class.ports.last().filter(|p| p.gbps < class.gbps).cloned();
        let port = classes.iter().find_map(is_slower)?;
        let rate = host.inventory.port(&port.device, port.port)?.rate.as_ref()?;
        let is_whole = rate.lanes.is_none_or(|lanes| lanes >= rate.full_lanes());
        (is_whole || port.kind == Kind::Roce)
            .then(|| (host.name.clone(), Some((port.device, port.port))))
    };
    let slow: Option<BTreeSet<_>> = hosts.iter().map(slow_in_class).collect();
    let Some(slow) = slow.filter(|_| !differences.iter().any(is_slow)) else { return };
    for check in checks.iter_mut().filter(|check| is_slow(check)) {
        if slow.contains(&(check.host.clone(), check.port.clone())) {
            check.status = Status::Warn;
            check.message += "; every host has such a port, so it may be on a slower network";
        }
    }
}

/// A port that is down is not spare if most hosts have more such ports active.
pub(super) fn ports_down_only_here(hosts: &[Host]) -> Vec<Check> {
    let active = hosts.iter().map(ports_by_type).collect_vec();
    let counts = active.iter().flatten().map(|(adapter, ports)| (adapter, ports.len())).counts();
    let mut checks = Vec::new();
    for (Host { name, inventory, requirements, .. }, active) in hosts.iter().zip(&active) {
        let ports = inventory.devices.iter().flat_map(|(device, all)| {
            all.ports.iter().map(move |(&number, port)| (device, number, port.kind))
        });
        let down = ports.filter_map(|(device, number, kind)| {
            let fault = inventory.port_fault(device, number)?;
            let is_allowed = requirements.devices.allows(device, number);
            is_allowed.then(|| ((kind, inventory.board(device)), (device, number, fault)))
        });
        for (adapter, down) in down.into_group_map().into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
            let here = active.get(&adapter).map_or(0, Vec::len);
            let all_up = here + down.len();
            let others = counts.get(&(&adapter, all_up)).copied().unwrap_or(0);
            for (device, number, fault) in down.into_iter().filter(|_| 2 * others > hosts.len()) {
                let message = format!(
                    "{}, while {others} other hosts have all such ports active",
                    fault.message
                );
                let check = Check::new(&fault.check, name, Status::Fail, message);
                checks.push(Check {
                    port: Some((device.clone(), number)),
                    ..check.remedy(fault.remedy)
                });
            }
        }
    }
    checks
}
