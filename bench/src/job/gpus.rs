//! Which GPU each rank uses, and through which adapter.

use super::{Job, Purpose};
use crate::cli::{Memory, PerHost};
use crate::control::{FaultKind, OnFault, Phase};
use crate::exit::{Failure, refuse_if};
use crate::protocol::ListGpus;
use crate::transport::Device;
use fabbench_fabric::gpu::{Api, GpuId, GpuInfo};
use fabbench_inventory::Distance;
use fabbench_results::MemoryKind;
use std::time::Duration;

/// Without a persistence daemon, the driver takes seconds to wake each GPU.
const DRIVER_START: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct RankGpus {
    /// Those that its driver shows. A batch system may give each rank others.
    visible: Vec<GpuInfo>,
    /// The one that holds its messages.
    used: Option<GpuId>,
}

impl Job {
    /// What `--memory` says for a rank's host.
    pub fn named_memory(&self, rank: usize) -> Option<Memory> {
        PerHost::get(&self.args.memory, self.label(rank)).copied()
    }

    /// Has ranks load their drivers. With [`OnFault::Continue`] it fails only if none can, and
    /// returns why the others cannot.
    pub fn find_gpus(
        &mut self,
        ranks: impl IntoIterator<Item = (usize, Api)>,
        on_fault: OnFault,
    ) -> Result<Vec<(usize, String)>, Failure> {
        let living = ranks.into_iter().filter(|(rank, _)| !self.launcher.lost.contains_key(rank));
        let requests = Vec::from_iter(living.map(|(rank, api)| (rank, ListGpus(api))));
        let phase = Phase { doing: "looking for GPUs".into(), time_limit: DRIVER_START };
        let replies = self.launcher.ask_separately(&phase, requests)?;
        let go_on = on_fault == OnFault::Continue && replies.values().any(Result::is_ok);
        let mut without = Vec::new();
        for (rank, reply) in replies {
            match reply {
                Ok(visible) => self.ranks[rank].gpus.visible = visible,
                Err(fault) if !go_on => return Err(Failure::incomplete(fault)),
                Err(fault) => without.push(match fault.kind {
                    FaultKind::Failed { error, .. } => (rank, error.message),
                    _ => (rank, fault.cause),
                }),
            }
        }
        Ok(without)
    }

    /// Gives each rank that `--memory` puts on a GPU that GPU, and the adapter nearest to it.
    pub(super) fn place_on_gpus(
        &mut self,
        purpose: Purpose,
        on_fault: OnFault,
    ) -> Result<(), Failure> {
        let api_of = |rank| Some((rank, self.named_memory(rank)?.api()?));
        let ranks = Vec::from_iter((0..self.size()).filter_map(api_of));
        if ranks.is_empty() {
            return Ok(());
        }
        self.find_gpus(ranks.iter().copied(), on_fault)?;
        self.check_gpu_transport()?;
        // `accept` pairs GPUs with the ports that it has chosen.
        for (rank, api) in ranks.into_iter().filter(|_| !purpose.tests_fabric) {
            let Some((gpu, device)) = self.pair(rank)? else {
                // Its connections then fail with the driver's error, and measure nothing else.
                self.use_gpu(rank, Some(GpuId { api, ordinal: 0 }));
                continue;
            };
            self.use_gpu(rank, Some(gpu));
            device.into_iter().for_each(|device| self.set_device(rank, device));
        }
        Ok(())
    }

    /// For a transport that `auto` chose. One that the user named has been refused already.
    fn check_gpu_transport(&self) -> Result<(), Failure> {
        if self.capabilities().gpu_memory {
            return Ok(());
        }
        Err(Failure::incomplete(format_args!(
            "{} cannot carry GPU memory: {}. Pass --memory host, or name another --transport",
            self.transport,
            self.notes.join("; ")
        )))
    }

    /// A rank's GPU, and its port if that is not the one that the user named.
    fn pair(&self, rank: usize) -> Result<Option<(GpuId, Option<Device>)>, Failure> {
        let (inventory, visible) = (&self.host_of(rank).inventory, self.visible_gpus(rank));
        let (named, turn) = (self.named_device(rank), self.launcher.ranks()[rank].local_rank);
        let allowed = self.transport.requirements(named);
        let port_for = |gpu: &GpuInfo| inventory.port_for_gpu(&gpu.pci_address, &allowed.devices);
        let own_port = named.and_then(|_| self.compute_ports(rank).into_iter().cycle().nth(turn));
        let (gpu, port) = match (self.named_gpu(rank)?, own_port) {
            (Some(gpu), _) => (Some(gpu), port_for(gpu)),
            (None, Some(port)) => (self.gpu_near(rank, &port.device), Some(port)),
            (None, None) => {
                let mut by_distance =
                    Vec::from_iter(visible.iter().map(|gpu| (gpu, port_for(gpu))));
                by_distance.sort_by_key(|(gpu, port)| {
                    port.as_ref().map(|port| inventory.gpu_distance(&gpu.pci_address, &port.device))
                });
                let (gpu, port) = by_distance.into_iter().cycle().nth(turn).unzip();
                (gpu, port.flatten())
            }
        };
        // A provider that the user named may use no adapter.
        let is_ours = named.is_none_or(Device::is_list) && self.args.provider.is_none();
        let device = port
            .filter(|_| is_ours)
            .map(|port| Device { name: port.device, port: Some(port.port) });
        Ok(gpu.map(|gpu| (gpu.id, device)))
    }

    /// The GPU whose number `--memory` gives, if the rank's driver works.
    pub fn named_gpu(&self, rank: usize) -> Result<Option<&GpuInfo>, Failure> {
        let visible = self.visible_gpus(rank);
        match self.named_memory(rank) {
            Some(Memory::Gpu { api, ordinal: Some(ordinal) }) if !visible.is_empty() => {
                GpuId { api, ordinal }.find_in(visible).map(Some).map_err(|error| {
                    Failure::bad_input(format_args!("--memory on {}: {error}", self.label(rank)))
                })
            }
            _ => Ok(None),
        }
    }

    /// Of the GPUs that a rank sees, the one that belongs with an adapter.
    pub fn gpu_near(&self, rank: usize, device: &str) -> Option<&GpuInfo> {
        let visible = self.visible_gpus(rank);
        let addresses = Vec::from_iter(visible.iter().map(|gpu| &*gpu.pci_address));
        let nearest = self.host_of(rank).inventory.gpu_for_device(device, &addresses)?;
        visible.iter().find(|gpu| gpu.pci_address == nearest)
    }

    pub fn visible_gpus(&self, rank: usize) -> &[GpuInfo] {
        &self.ranks[rank].gpus.visible
    }

    /// Holds from the rank's next connection on. `None` is host memory.
    pub fn use_gpu(&mut self, rank: usize, gpu: Option<GpuId>) {
        self.ranks[rank].gpus.used = gpu;
    }

    pub fn gpu(&self, rank: usize) -> Option<GpuId> {
        self.ranks[rank].gpus.used
    }

    /// The memory of one side of a test.
    pub fn memory_kind(&self, ranks: &[usize]) -> MemoryKind {
        let on_gpu = ranks.iter().any(|&rank| self.gpu(rank).is_some());
        if on_gpu { MemoryKind::Gpu } else { MemoryKind::Host }
    }

    /// Refuses a side that has both kinds of memory, since its row could name only one.
    pub fn check_memory_kind(&self, ranks: &[usize]) -> Result<(), Failure> {
        let kind = self.memory_kind(ranks);
        refuse_if(
            ranks.iter().any(|&rank| self.memory_kind(&[rank]) != kind),
            format_args!(
                "{} are on one side of this test, and need the same kind of --memory",
                self.labels(ranks)
            ),
        )
    }

    /// A connected rank's GPU and adapter, and what lies between them.
    pub(super) fn gpu_path(&self, rank: usize) -> Option<(&GpuInfo, &str, Distance)> {
        let gpu = self.gpu(rank)?.find_in(self.visible_gpus(rank)).ok()?;
        let adapter = self.description(rank)?.adapter()?;
        Some((gpu, adapter, self.host_of(rank).inventory.gpu_distance(&gpu.pci_address, adapter)))
    }

    /// Adds the distance to what a rank has just said of its links.
    pub(super) fn record_gpu_distance(&mut self, rank: usize) {
        let Some((gpu, adapter, distance)) = self.gpu_path(rank) else { return };
        let note = format!("The distance from {} to {adapter} is {distance}.", gpu.id);
        if let Some(connected) = &mut self.ranks[rank].connected {
            connected.description.settings.insert("gpu_distance".into(), distance.to_string());
            connected.description.notes.push(note);
        }
    }

    pub(super) fn gpu_warning(&self, ranks: &[usize]) -> Option<String> {
        let mut paths = ranks.iter().filter_map(|&rank| Some((rank, self.gpu_path(rank)?)));
        let (rank, (gpu, adapter, distance)) = paths.find(|(_, path)| path.2.crosses_cpu())?;
        Some(format!(
            "on {}, data between GPU {} and {adapter} passes through a CPU ({distance}), which may be \
             slower than the link",
            self.label(rank),
            gpu.id
        ))
    }
}
