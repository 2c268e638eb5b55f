//! Which GPU each rank uses, and through which adapter.

use super::{Job, Purpose};
use crate::cli::{Memory, PerHost};
use crate::control::{Fault, Launcher, OnFault, Phase};
use crate::exit::{Failure, refuse_if};
use crate::protocol::ListGpus;
use crate::transport::Device;
use fabbench_fabric::gpu::{Api, GpuId, GpuInfo};
use fabbench_fabric::nccl;
use fabbench_inventory::Distance;
use fabbench_results::MemoryKind;
use std::collections::HashSet;
use std::time::Duration;

/// Without a persistence daemon, the driver takes seconds to wake each GPU.
pub const GPU_DRIVER_START: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct RankGpus {
    /// Those that its driver shows. A batch system may give each rank others.
    visible: Vec<GpuInfo>,
    /// The one that holds its messages.
    used: Option<GpuId>,
}

/// A rank's GPUs, or why it has none.
type Listed = Result<Vec<GpuInfo>, String>;

/// Has ranks load their drivers. With [`OnFault::Continue`] it fails only if none can.
pub fn list_gpus(
    launcher: &mut Launcher,
    ranks: impl IntoIterator<Item = (usize, Api)>,
    on_fault: OnFault,
) -> Result<Vec<(usize, Listed)>, Failure> {
    let living = ranks.into_iter().filter(|(rank, _)| !launcher.lost.contains_key(rank));
    let requests = Vec::from_iter(living.map(|(rank, api)| (rank, ListGpus(api))));
    let phase = Phase { doing: "looking for GPUs".into(), time_limit: GPU_DRIVER_START };
    let replies = launcher.ask_separately(&phase, requests)?;
    let go_on = on_fault == OnFault::Continue && replies.values().any(Result::is_ok);
    let listed = |(rank, reply): (usize, Result<_, Fault>)| match reply {
        Ok(visible) => Ok((rank, Ok(visible))),
        Err(fault) if !go_on => Err(Failure::incomplete(fault)),
        Err(fault) => {
            Ok((rank, Err(fault.error().map_or(&fault.cause, |error| &error.message).clone())))
        }
    };
    replies.into_iter().map(listed).collect()
}

impl Job {
    /// What `--memory` says for a rank's host.
    pub fn named_memory(&self, rank: usize) -> Option<Memory> {
        let implied = Memory::Gpu { api: Api::Cuda, ordinal: None };
        let named = PerHost::get(&self.args.memory, self.label(rank)).copied();
        named.or(self.capabilities().gpu_collectives.then_some(implied))
    }

    /// Notes what [`list_gpus`] finds, and returns why some ranks have none.
    pub fn find_gpus(
        &mut self,
        ranks: impl IntoIterator<Item = (usize, Api)>,
        on_fault: OnFault,
    ) -> Result<Vec<(usize, String)>, Failure> {
        let mut without = Vec::new();
        for (rank, gpus) in list_gpus(&mut self.launcher, ranks, on_fault)? {
            match gpus {
                Ok(visible) => self.ranks[rank].gpus.visible = visible,
                Err(why) => without.push((rank, why)),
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
        if self.capabilities().gpu_collectives { self.check_one_gpu_each() } else { Ok(()) }
    }

    fn check_one_gpu_each(&self) -> Result<(), Failure> {
        let mut taken = HashSet::new();
        (0..self.size()).try_for_each(|rank| {
            let Some(gpu) = self.gpu(rank).and_then(|id| id.find_in(self.visible_gpus(rank)).ok()) else {
                return Ok(());
            };
            refuse_if(
                !taken.insert((self.ranks[rank].host, &gpu.pci_address)),
                format_args!("two ranks on {} would share GPU {gpu}, which {} forbids. Start one rank for each GPU", self.label(rank), self.transport),
            )
        })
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
        if self.capabilities().gpu_collectives {
            let gpu = self.named_gpu(rank)?.or(visible.iter().cycle().nth(turn));
            return Ok(gpu.map(|gpu| (gpu.id, None)));
        }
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

    /// Says which of these ranks' hosts have GPUs that the driver hides, and what to check there.
    pub fn hidden_gpus(&self, ranks: impl Iterator<Item = usize>) -> Option<String> {
        let sees_some = |&rank: &usize| {
            let installed = self.host_of(rank).inventory.gpus.devices.len();
            (1..installed).contains(&self.visible_gpus(rank).len())
        };
        let hosts = self.labels(&Vec::from_iter(ranks.filter(sees_some)));
        (!hosts.is_empty()).then(|| {
            format!(
                "the job sees only some GPUs of {hosts}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there"
            )
        })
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

    pub fn nccl_warning(&self, ranks: &[usize]) -> Option<String> {
        let network = |rank: usize| self.description(rank)?.settings.get(nccl::NETWORK);
        let on_sockets =
            ranks.iter().copied().filter(|&rank| network(rank).is_some_and(|it| it == "sockets"));
        let on_sockets = Vec::from_iter(on_sockets);
        (self.hosts.len() > 1 && !on_sockets.is_empty()).then(|| {
            format!(
                "NCCL uses sockets on {}, and no RDMA adapter. Check NCCL_IB_DISABLE, NCCL_IB_HCA and \
                 NCCL_NET, and run `fabbench doctor` there",
                self.labels(&on_sockets)
            )
        })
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
