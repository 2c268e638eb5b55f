//! Doctor's checks, as they bear on a job that is starting.

use super::{Crew, Host};
use crate::cli::TransportName;
use crate::commands::doctor;
use crate::exit::Failure;
use crate::transport::{Fabric, Needs};
use fabbench_doctor::{Requirements, Status, contexts_fault, startup_faults};
use fabbench_fabric::psm2::Devices;

const MOST_FINDINGS: usize = 4;

impl Crew {
    /// Refuses more PSM2 ranks than a host has hardware contexts for, which the library would
    /// report only as "network down".
    pub(super) fn check_contexts(&mut self) -> Result<(), Failure> {
        let fabric = self.fabric(0, Needs::default());
        if !matches!(fabric, Fabric::Psm2(config) if config.devices != Devices::SharedMemory) {
            return Ok(());
        }
        let faults = self.hosts.iter().filter_map(|host| {
            contexts_fault(&host.inventory, host.ranks.len() as u32)
                .map(|found| (&host.name, found))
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
    pub(super) fn diagnosed(&self, mut failure: Failure) -> Failure {
        if failure.is_interruption()
            || matches!(self.transport, TransportName::Shm | TransportName::Tcp)
        {
            return failure;
        }
        let patient = |host: &Host| fabbench_doctor::Host {
            requirements: Requirements {
                ranks_per_host: Some(host.ranks.len() as u32),
                // libfabric's devices may be network interfaces, which the checks do not know.
                ..doctor::wants(
                    self.transport,
                    self.named_device(host.ranks[0])
                        .filter(|_| self.transport != TransportName::Ofi),
                )
            },
            ..fabbench_doctor::Host::new(&host.name, host.inventory.clone())
        };
        for finding in startup_faults(&Vec::from_iter(self.hosts.iter().map(patient)))
            .iter()
            .take(MOST_FINDINGS)
        {
            failure.message += &format!("\ndoctor finds on {finding}");
        }
        failure
    }
}
