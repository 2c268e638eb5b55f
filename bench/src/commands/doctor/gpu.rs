//! The probe that registers a GPU's memory with an adapter.

use super::probe::refusal;
use fabbench_doctor::{ProbeOutput, ProbeStatus};
use fabbench_fabric::gpu::{Api, Gpu};
use fabbench_fabric::verbs::{Device, MemoryOptions, ProtectionDomain};
use fabbench_fabric::{GpuBuffer, Result};

/// A quarter of the smallest BAR1 that GPUs have.
const MEBIBYTES: usize = 64;

pub fn register(pci_address: &str, device: &str) -> ProbeStatus {
    let id = match Api::Cuda.list() {
        Ok(all) => all.iter().find(|gpu| gpu.pci_address == pci_address).map(|gpu| gpu.id),
        Err(error) => return ProbeStatus::LoadFailed(error.to_string()),
    };
    let Some(id) = id else {
        return ProbeStatus::LoadFailed("the driver shows this job only some of the GPUs".into());
    };
    // A GPU that is full, or that another job has to itself, says nothing about RDMA.
    let allocated = Gpu::open(id).and_then(|gpu| Ok((GpuBuffer::new(&gpu, MEBIBYTES << 20)?, gpu)));
    match allocated.map(|(buffer, gpu)| try_registering(buffer, &gpu, device)) {
        Ok(Ok(detail)) => ProbeStatus::Succeeded(ProbeOutput { detail, ..ProbeOutput::default() }),
        Ok(Err(error)) => ProbeStatus::Failed(refusal(&error)),
        Err(error) => ProbeStatus::NotRun(error.to_string()),
    }
}

fn try_registering(buffer: GpuBuffer, gpu: &Gpu, device: &str) -> Result<String> {
    let domain = ProtectionDomain::for_gpu(&Device::open(device)?, gpu, None)?;
    domain.expose_gpu(buffer, MemoryOptions::default())?;
    let way = domain.gpu().map(|(_, way)| way.to_string()).unwrap_or_default();
    Ok(format!("{MEBIBYTES} MiB of {} were registered by {way}", gpu.info().id))
}
