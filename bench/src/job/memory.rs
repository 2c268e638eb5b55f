//! Whether the ranks' buffers fit in memory, known before the kernel has to end a rank.

use super::{Host, Job};
use crate::exit::Failure;
use fabbench_inventory::Limit;
use fabbench_results::text;
use std::collections::{BTreeMap, HashMap};

impl Job {
    /// The bytes that a rank may lock, if there is a limit.
    pub fn memlock(&self, rank: usize) -> Option<u64> {
        let limits = &self.hosts[self.ranks[rank].host].inventory.limits;
        match limits.memlock {
            Some(Limit::AtMost(bytes)) if !limits.memlock_exempt => Some(bytes),
            _ => None,
        }
    }

    /// Refuses buffers, given as (rank, bytes), that a job's or a machine's memory cannot hold.
    pub fn check_memory(
        &self,
        needs: impl IntoIterator<Item = (usize, u64)>,
    ) -> Result<(), Failure> {
        match self.memory_shortage(needs) {
            None => Ok(()),
            Some(shortage) => Err(Failure::bad_input(format_args!(
                "{shortage}. Use smaller sizes, a smaller window or fewer ranks"
            ))),
        }
    }

    /// The same in words, if there is a shortage. A quarter is left for everything else.
    pub fn memory_shortage(&self, needs: impl IntoIterator<Item = (usize, u64)>) -> Option<String> {
        // Containers on one kernel each have a limit, but share its memory.
        let kernel = |rank: usize| &self.launcher.ranks()[rank].identity.boot_id;
        let (mut on_hosts, mut on_kernels) = (BTreeMap::new(), HashMap::new());
        for (rank, bytes) in needs.into_iter().filter(|(rank, _)| self.gpu(*rank).is_none()) {
            let on_kernel: &mut u64 = on_kernels.entry(kernel(rank)).or_default();
            for total in [on_hosts.entry(self.ranks[rank].host).or_default(), on_kernel] {
                *total = total.saturating_add(bytes);
            }
        }
        on_hosts.into_iter().find_map(|(host, on_host)| {
            let host: &Host = &self.hosts[host];
            let on_kernel = *on_kernels.get(kernel(host.ranks[0]))?;
            let machine = if on_kernel > on_host { " and the hosts on its kernel" } else { "" };
            let limit = host.memory_limit.unwrap_or(u64::MAX);
            let (total, room, with, whose) = [
                (on_kernel, host.memory_bytes, machine, "installed"),
                (on_host, limit, "", "that its job or container may use"),
            ]
            .into_iter()
            // A host that was lost has stated no memory.
            .find(|(total, room, ..)| *room > 0 && *total > room / 4 * 3)?;
            let [total, room] = [total, room].map(|bytes| text::size(bytes >> 20 << 20));
            let name = &host.name;
            Some(format!(
                "the buffers on {name}{with} would take {total} of the {room} of memory {whose}"
            ))
        })
    }
}
