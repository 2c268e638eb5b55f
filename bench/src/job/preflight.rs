//! Doctor's checks, as they apply to a job that is starting.

use super::{Host, Job};
use crate::exit::{Failure, FailureKind};
use fabbench_doctor::{Requirements, Status, contexts_fault, startup_faults};

const MOST_FINDINGS: usize = 4;

impl Job {
    /// Refuses more PSM2 ranks than a host has hardware contexts for, which the library would
    /// report only as "network down".
    pub(super) fn check_contexts(&mut self) -> Result<(), Failure> {
        let hosts = self.hosts.iter().filter(|_| self.config.takes_hfi_context());
        let faults = hosts.filter_map(|host| {
            Some((&host.name, contexts_fault(&host.inventory, host.ranks.len() as u32)?))
        });
        match faults.max_by_key(|(_, (status, _))| *status) {
            Some((host, (Status::Fail, fault))) => {
                return Err(Failure::incomplete(format_args!("{host}: {fault}")));
            }
            Some((host, (_, fault))) => {
                self.notes.push(format!("ranks share contexts on {host}: {}", fault.message))
            }
            None => {}
        }
        Ok(())
    }

    /// Adds to a failure to connect what the hosts' inventories say about it.
    pub fn diagnosed(&self, mut failure: Failure) -> Failure {
        if failure.kind == FailureKind::Interrupted || self.capabilities().interface.is_none() {
            return failure;
        }
        let describe = |host: &Host| fabbench_doctor::Host {
            requirements: Requirements {
                ranks_per_host: Some(host.ranks.len() as u32),
                ..self.args.requirements(self.transport, &host.name)
            },
            ..fabbench_doctor::Host::new(&host.name, host.inventory.clone())
        };
        let findings = startup_faults(&Vec::from_iter(self.hosts.iter().map(describe)));
        for finding in findings.iter().take(MOST_FINDINGS) {
            failure.message += &format!("\ndoctor finds on {finding}");
        }
        failure
    }
}
