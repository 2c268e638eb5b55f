//! Gives each port that is tested its nearest GPU.

use super::preflight::PortRanks;
use crate::cli::Memory;
use crate::control::OnFault;
use crate::exit::Failure;
use crate::job::Job;
use fabbench_accept::{GpuPath, Plan, Remarks};
use fabbench_fabric::gpu::{Api, GpuId};
use std::collections::BTreeMap;

/// The GPU of each rank that has one.
pub type Gpus = BTreeMap<usize, GpuId>;

/// Notes each port's GPU in the plan. By default, hosts whose GPUs have their driver take part.
pub fn assign(
    plan: &mut Plan,
    job: &mut Job,
    port_ranks: &PortRanks,
    remarks: &mut Remarks,
) -> Result<Gpus, Failure> {
    let api_of = |rank: usize| match job.named_memory(rank) {
        Some(memory) => memory.api(),
        None => {
            let mut gpus = job.host_of(rank).inventory.gpus.devices.values();
            gpus.any(|gpu| gpu.driver.as_deref() == Some("nvidia")).then_some(Api::Cuda)
        }
    };
    let ranks = port_ranks.ranks.values().chain(&port_ranks.spare);
    let ranks = BTreeMap::from_iter(ranks.filter_map(|&rank| Some((rank, api_of(rank)?))));
    let is_named =
        ranks.keys().any(|&rank| matches!(job.named_memory(rank), Some(Memory::Gpu { .. })));
    if ranks.is_empty() {
        return Ok(Gpus::new());
    } else if !is_named && !job.capabilities().gpu_memory {
        remarks
            .notes
            .push(format!("the hosts have GPUs, whose memory {} cannot test", job.transport));
        return Ok(Gpus::new());
    }
    let unusable = job.find_gpus(ranks.clone(), OnFault::Continue).map_err(|failure| Failure {
        message: format!("{failure}\nTo accept these hosts without their GPUs, pass --memory host"),
        ..failure
    })?;
    let (unusable, mut gpus) = (BTreeMap::from_iter(unusable), Gpus::new());
    for (&(host, rail), &rank) in
        port_ranks.ranks.iter().filter(|(_, rank)| ranks.contains_key(rank))
    {
        let Some(port) = &mut plan.layout.rails[rail].ports[host] else { continue };
        let inventory = &job.host_of(rank).inventory;
        // Where the transport chose the port, it is the host's best.
        let best = inventory.usable_ports().into_iter().next().map(|port| port.device);
        let device =
            Some(port.device.clone()).filter(|name| !name.is_empty()).or(best).unwrap_or_default();
        let gpu = job.named_gpu(rank)?.or_else(|| job.gpu_near(rank, &device));
        port.gpu = Some(match gpu {
            Some(gpu) => GpuPath::read(inventory, &gpu.pci_address, &device),
            None => GpuPath { unusable: unusable.get(&rank).cloned(), ..GpuPath::default() },
        });
        gpus.extend(gpu.map(|gpu| (rank, gpu.id)));
    }
    let sees_some = |rank: &&usize| {
        (1..job.host_of(**rank).inventory.gpus.devices.len())
            .contains(&job.visible_gpus(**rank).len())
    };
    let partial = Vec::from_iter(ranks.keys().filter(sees_some).copied());
    if !partial.is_empty() {
        remarks.problems.push(format!(
            "the job sees only some GPUs of {}, so the others were not tested. Check `nvidia-smi` \
             and CUDA_VISIBLE_DEVICES there, or pass --memory host",
            job.labels(&partial)
        ));
    }
    Ok(gpus)
}
