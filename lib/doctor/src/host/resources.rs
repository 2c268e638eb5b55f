//! What ranks need besides a port: locked memory, CPUs near the adapter, hardware contexts.

use fabbench_inventory::{CpuList, Fault, Inventory, Kind, Limit};
use itertools::Itertools;

use super::HostChecks;
use crate::Status;

/// An estimate of what a rank registers: its message buffers, and receive slots for each peer.
const BYTES_PER_RANK: u64 = 16 << 20;
const BYTES_PER_PEER: u64 = 256 << 10;

pub(super) const MEMLOCK_REMEDY: &str = "Put `* - memlock unlimited` in \
    /etc/security/limits.d/rdma.conf and log in again. Under Slurm, set LimitMEMLOCK=infinity in \
    slurmd's unit and PropagateResourceLimitsExcept=MEMLOCK; in a container, `--ulimit memlock=-1`";

/// Whether `ranks` PSM processes on this host outnumber its free hardware contexts.
///
/// The status is [`Status::Warn`] where they fit by sharing contexts, which PSM2 does by default.
pub fn contexts_fault(inventory: &Inventory, ranks: u32) -> Option<(Status, Fault)> {
    let (kind, total, free) = count_contexts(inventory)?;
    if u64::from(ranks) <= free {
        return None;
    }
    let (switch, per_context) = match kind {
        Kind::TrueScale => ("PSM_SHAREDCONTEXTS", 4),
        _ => ("PSM2_SHAREDCONTEXTS", 8),
    };
    let is_off = |value: &String| ["0", "no", "off", "false"].contains(&&*value.to_lowercase());
    let sharing_off = inventory.environment.get(switch).is_some_and(is_off);
    let fits = kind != Kind::TrueScale && !sharing_off && u64::from(ranks) <= free * per_context;
    let setting = if sharing_off { format!(", and {switch} turns sharing off") } else { "".into() };
    let message = format!(
        "{ranks} ranks per host need {ranks} hardware contexts, but {free} of {total} are free \
         (nfreectxts, nctxts){setting}"
    );
    let remedy = match free {
        0 => "End the jobs that hold them, or use shared memory within the host".to_owned(),
        _ => format!(
            "Use context sharing ({switch}=1, with MPI_LOCALRANKID and MPI_LOCALNRANKS set), \
             which fits {} ranks; or fewer ranks; or shared memory for a job on one host",
            free * per_context
        ),
    };
    Some((if fits { Status::Warn } else { Status::Fail }, Fault::new("contexts", message, remedy)))
}

/// The kind of adapter, and its total and free contexts, over all that have an active port.
fn count_contexts(inventory: &Inventory) -> Option<(Kind, u64, u64)> {
    let ports = inventory.usable_ports();
    let each = ports.iter().unique_by(|port| &port.device).filter_map(|port| {
        let contexts = inventory.contexts(&port.device)?;
        Some((port.kind, u64::from(contexts.total), u64::from(contexts.free)))
    });
    each.reduce(|sum, next| (sum.0, sum.1 + next.1, sum.2 + next.2))
}

impl HostChecks<'_> {
    pub(super) fn resources(&mut self, hosts: usize) {
        let ranks = self.requirements.ranks_per_host.unwrap_or(1);
        self.memlock(u64::from(ranks) * hosts as u64);
        let hardware = self.usable.iter().filter(|port| !port.software);
        for device in hardware.map(|port| &port.device).unique() {
            self.numa(device);
        }
        if let Some((status, fault)) = contexts_fault(self.inventory, ranks) {
            self.fault(status, fault);
        } else if let Some((_, total, free)) = count_contexts(self.inventory) {
            self.pass("contexts", format!("{free} of {total} free, for {ranks} per host"));
        } else if self.usable.iter().any(|p| matches!(p.kind, Kind::OmniPath | Kind::TrueScale)) {
            self.skip("contexts", "nctxts and nfreectxts cannot be read");
        }
    }

    fn memlock(&mut self, ranks: u64) {
        let limits = &self.inventory.limits;
        let needed = BYTES_PER_RANK + BYTES_PER_PEER * ranks.saturating_sub(1);
        match limits.memlock {
            _ if limits.memlock_exempt => self.pass(
                "memlock",
                "no limit binds this user (CAP_IPC_LOCK); an ordinary user's may differ",
            ),
            None => self.skip("memlock", "proc/self/limits cannot be read"),
            Some(Limit::Unlimited) => self.pass("memlock", "unlimited"),
            Some(Limit::AtMost(allowed)) => {
                let message =
                    format!("memlock allows {allowed} bytes, and a rank needs about {needed}");
                if allowed >= needed {
                    self.pass("memlock", message);
                } else if limits.memlock_hard >= Some(Limit::AtMost(needed)) {
                    let remedy = "The hard limit is high enough: run `ulimit -l hard` in the job";
                    self.fail("memlock", message, remedy);
                } else {
                    self.fail("memlock", message, MEMLOCK_REMEDY);
                }
            }
        }
    }

    fn numa(&mut self, device: &str) {
        let inventory = self.inventory;
        let Some(pci) = inventory.pci_of(&inventory.devices[device]) else { return };
        let near: CpuList = inventory.cpus_near(device).iter().copied().collect();
        let allowed = &inventory.state.allowed_cpus;
        let nodes = inventory.cpu.numa_nodes.len();
        match pci.numa_node {
            None if pci.behind_hypervisor => {
                self.skip(
                    "numa",
                    format!("the hypervisor does not say which CPUs are near {device}"),
                );
            }
            None if nodes > 1 => self.warn(
                "numa",
                format!("{device} has no NUMA node (numa_node is -1) on a host with {nodes}"),
                "Update the BIOS, or measure with --cpu on each node to find the near one",
            ),
            None => self.pass("numa", format!("{device}: the host shows no choice of NUMA nodes")),
            Some(_) if near.is_empty() => {
                self.skip("numa", format!("the CPUs near {device} cannot be read"));
            }
            Some(node) if allowed.is_empty() || allowed.iter().any(|cpu| near.contains(cpu)) => {
                self.pass("numa", format!("{device} is on NUMA node {node}, near CPUs {near}"));
            }
            Some(node) => self.warn(
                "numa",
                format!(
                    "{device} is on NUMA node {node} (CPUs {near}), but this process may use only \
                     CPUs {allowed}; that can halve bandwidth"
                ),
                &format!("Allow a CPU near it: `taskset -c {near}`, or Slurm's --cpu-bind"),
            ),
        }
    }
}
