//! Gives each port that is tested its nearest GPU.

use super::preflight::PortRanks;
use crate::cli::Memory;
use crate::control::{OnFault, Phase};
use crate::exit::Failure;
use crate::job::{GPU_DRIVER_START, Job};
use crate::protocol::TryGpuMemory;
use fabbench_accept::{GpuPath, Plan, Remarks};
use fabbench_fabric::ErrorKind;
use fabbench_fabric::gpu::{Api, GpuId};
use std::collections::BTreeMap;

/// More than the buffers of any measurement.
const GPU_BYTES: usize = 16 << 20;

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
    let ranks = port_ranks.ranks.values().chain(&port_ranks.loopback);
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
    remarks.problems.extend(
        job.hidden_gpus(ranks.into_keys())
            .map(|hidden| format!("not all GPUs were tested: {hidden}, or pass --memory host")),
    );
    leave_out_busy(plan, job, port_ranks, &mut gpus, remarks)?;
    Ok(gpus)
}

/// A GPU whose memory another program has taken says nothing about its path to the port.
fn leave_out_busy(
    plan: &mut Plan,
    job: &mut Job,
    port_ranks: &PortRanks,
    gpus: &mut Gpus,
    remarks: &mut Remarks,
) -> Result<(), Failure> {
    let phase = Phase { doing: "allocating GPU memory".into(), time_limit: GPU_DRIVER_START };
    let requests = gpus.iter().map(|(&rank, &gpu)| (rank, TryGpuMemory { gpu, bytes: GPU_BYTES }));
    let replies = job.launcher.ask_separately(&phase, requests)?;
    for (&(host, rail), rank) in &port_ranks.ranks {
        let error = replies.get(rank).and_then(|reply| reply.as_ref().err()?.error());
        if let Some(error) = error.filter(|error| error.kind == ErrorKind::Exhausted)
            && let Some(port) = &mut plan.layout.rails[rail].ports[host]
        {
            port.gpu = None;
            gpus.remove(rank);
            let (end, why) = (plan.layout.end(host, rail), &error.message);
            remarks.problems.push(format!("the GPU of {end} was not tested: {why}"));
        }
    }
    Ok(())
}
