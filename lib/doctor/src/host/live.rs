//! What happened when data was sent through each port and back.

use fabbench_inventory::Interface;

use super::HostChecks;
use super::resources::MEMLOCK_REMEDY;
use crate::{Probe, ProbeError, ProbeResult, ProbeStatus};

/// A transfer that fails after one of these has failed says nothing new.
const EARLIER_CAUSES: [&str; 9] = [
    "hardware",
    "device-node",
    "device-name",
    "gid",
    "pkey",
    "memlock",
    "contexts",
    "discovery",
    "environment",
];

impl HostChecks<'_> {
    pub(super) fn live(&mut self) {
        let has_hardware = self.inventory.has_hardware();
        let Some(results) = &self.host.probes else {
            if has_hardware {
                self.skip("loopback", "live probes were not run, so no transfer proves the above");
            }
            return;
        };
        if self.usable.is_empty() && has_hardware {
            self.skip("loopback", "no port is usable, so nothing was sent");
        }
        for result in results {
            if let Probe::Loopback(transfer) = &result.probe {
                self.on_port(&transfer.device, transfer.port, |checks| {
                    checks.loopback(&transfer.to_string(), transfer.interface, result);
                });
            }
        }
    }

    fn loopback(&mut self, port: &str, interface: Interface, result: &ProbeResult) {
        let problem = format!("{port}: {}", result.describe());
        match &result.status {
            ProbeStatus::Succeeded(answer) => {
                self.pass("loopback", format!("{port}: {}", answer.detail))
            }
            ProbeStatus::NotRun(_) => self.skip("loopback", problem),
            _ if self.has_failed(&EARLIER_CAUSES) => {
                self.skip("loopback", format!("{problem}, as follows from the failure above"));
            }
            status => {
                let kernel = self.inventory.kernel.release.as_deref().unwrap_or("unknown");
                let remedy = match status {
                    ProbeStatus::Failed(error) => remedy(interface, error),
                    _ => DRIVER_REMEDY,
                };
                let on = if problem.contains(kernel) {
                    "".into()
                } else {
                    format!(" (kernel {kernel})")
                };
                self.fail("loopback", problem + &on, remedy);
            }
        }
    }
}

const DRIVER_REMEDY: &str = "Read `dmesg`. If this worked before an update, boot the earlier \
    kernel; `fabbench doctor --against RUN` lists what changed since a good run";

fn remedy(interface: Interface, error: &ProbeError) -> &'static str {
    let says = |words| error.message.contains(words);
    match interface {
        Interface::Psm2 => {
            "Error 23 covers an inactive port, a bad partition key and a busy adapter, and sysfs \
             shows none of these: check HFI_UNIT, HFI_SYSFS_PATH and PSM2_PKEY, and read `dmesg`"
        }
        _ if says("ibv_reg_mr") || says("memlock") => MEMLOCK_REMEDY,
        _ if error.failed_bytes.is_some_and(|bytes| bytes > 1) => {
            "Small messages pass and larger ones do not: check the port's MTU, and read `dmesg`"
        }
        _ => DRIVER_REMEDY,
    }
}
