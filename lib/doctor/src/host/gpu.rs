//! GPUs: whether adapters can register their memory, and what may slow the way there.

use std::collections::BTreeSet;

use fabbench_inventory::{Interface, Inventory};

use super::HostChecks;
use crate::{Probe, ProbeResult, ProbeStatus, Requirements};

const WITHOUT_GPUS: &str = "To check host memory alone, pass --memory host";

/// Each GPU with its nearest adapter, and each compute adapter with its nearest GPU.
fn pairs(inventory: &Inventory, requirements: &Requirements) -> BTreeSet<(String, String)> {
    let gpus = Vec::from_iter(inventory.gpus.devices.keys().map(String::as_str));
    let compute = inventory.port_classes(&requirements.devices).into_iter().next();
    let compute = compute.filter(|class| !class.software && requirements.gpu_memory != Some(false));
    let Some(compute) = compute else { return BTreeSet::new() };
    let of_ports = compute.ports.into_iter().filter_map(|port| {
        Some((inventory.gpu_for_device(&port.device, &gpus)?.to_owned(), port.device))
    });
    let of_gpus = gpus.iter().filter(|_| !requirements.devices.names_ports()).filter_map(|&gpu| {
        Some((gpu.to_owned(), inventory.port_for_gpu(gpu, &requirements.devices)?.device))
    });
    of_ports.chain(of_gpus).collect()
}

/// A registration for each pair whose adapter is driven through verbs.
pub(crate) fn probes(inventory: &Inventory, requirements: &Requirements) -> Vec<Probe> {
    let mut pairs = pairs(inventory, requirements);
    pairs.retain(|(_, device)| {
        inventory.interfaces_for(&inventory.devices[device]).first() == Some(&Interface::Verbs)
    });
    pairs.into_iter().map(|(gpu, device)| Probe::GpuMemory { gpu, device }).collect()
}

impl HostChecks<'_> {
    pub(super) fn gpus(&mut self) {
        let pairs = pairs(self.inventory, self.requirements);
        let mut probes = self.host.probes.iter().flatten();
        let tried = probes.any(|result| matches!(result.probe, Probe::GpuMemory { .. }));
        if self.requirements.gpu_memory == Some(true) && !tried {
            self.gpu_not_tried(match pairs.is_empty() {
                true => "the PCI bus has no NVIDIA GPU beside a usable adapter",
                false => "GPU memory was not tried, which takes a live host and a verbs adapter",
            });
        }
        for (gpu, device) in &pairs {
            self.gpu_path(gpu, device);
        }
        let mut unusable = BTreeSet::new();
        for result in self.host.probes.iter().flatten() {
            let Probe::GpuMemory { gpu, device } = &result.probe else { continue };
            match &result.status {
                ProbeStatus::LoadFailed(why) => _ = unusable.insert(why),
                _ => self.registration(&format!("GPU {gpu} with {device}"), result),
            }
        }
        // A job that asked for no GPU sees none, which is no fault of the host's.
        for why in unusable {
            match self.requirements.gpu_memory {
                Some(_) => self.gpu_not_tried(format!("GPU memory was not tried: {why}")),
                None => self.warn(
                    "gpu-memory",
                    format!("GPU memory was not tried: {why}"),
                    WITHOUT_GPUS,
                ),
            }
        }
    }

    /// The verdict is incomplete only if GPU memory was asked for.
    fn gpu_not_tried(&mut self, reason: impl Into<String>) {
        let is_required = self.requirements.gpu_memory == Some(true);
        self.skip(if is_required { "gpus" } else { "gpu-memory" }, reason);
    }

    fn registration(&mut self, pair: &str, result: &ProbeResult) {
        let problem = format!("{pair}: {}", result.describe());
        match &result.status {
            ProbeStatus::Succeeded(answer) => {
                self.pass("gpu-memory", format!("{pair}: {}", answer.detail))
            }
            ProbeStatus::Failed(error) => {
                self.fail(
                    "gpu-memory",
                    &error.message,
                    error.remedy.as_deref().unwrap_or(WITHOUT_GPUS),
                );
            }
            ProbeStatus::Crashed(_) => {
                self.fail("gpu-memory", problem, "Look for Xid messages in `dmesg`")
            }
            ProbeStatus::Stalled => {
                self.gpu_not_tried(problem + "; start nvidia-persistenced, or raise --timeout");
            }
            _ => self.gpu_not_tried(problem),
        }
    }

    fn gpu_path(&mut self, gpu: &str, device: &str) {
        let obstacles = self.inventory.gpu_obstacles(gpu, device);
        if obstacles.is_empty() {
            let distance = self.inventory.gpu_distance(gpu, device);
            self.pass("gpu-path", format!("the distance from GPU {gpu} to {device} is {distance}"));
        }
        for fault in obstacles {
            self.warn(&fault.check, format!("GPU {gpu}: {}", fault.message), &fault.remedy);
        }
    }
}
