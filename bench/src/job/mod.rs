//! A job's ranks, surveyed and ready to connect: their hosts, their transport and their CPUs.

mod affinity;
mod gpus;
mod memory;
mod mpi;
mod preflight;
mod rails;
mod record;
mod supervisor;

pub use gpus::{GPU_DRIVER_START, list_gpus};
pub use supervisor::Supervisor;

use crate::cli::{JobArgs, PerHost};
use crate::control::{Launcher, OnFault, Phase};
use crate::exit::{Failure, refuse_if};
use crate::measure::meter::CpuUse;
use crate::protocol::{Affinity, Assignment, Connected, Order, Survey, TakeSurvey};
use crate::transport::{Capabilities, Config, Device, Needs, Options, TransportName, select};
use fabbench_inventory::{Inventory, Readiness};
use fabbench_launch::Placement;
use fabbench_results::text;
use std::collections::{HashMap, HashSet};

/// A host by identity, whatever it was called.
pub struct Host {
    pub name: String,
    pub inventory: Inventory,
    pub ranks: Vec<usize>,
    memory_bytes: u64,
    memory_limit: Option<u64>,
}

/// What the launcher knows about one rank.
#[derive(Default)]
struct RankState {
    host: usize,
    allowed_cpus: Vec<usize>,
    affinity: Affinity,
    /// Replaces `--device` for this rank.
    device: Option<Device>,
    /// Which of its host's best ports it prefers, if the host's ranks spread over them.
    rail: Option<usize>,
    gpus: gpus::RankGpus,
    /// What it said when it last connected.
    connected: Option<Connected>,
    /// In the current test.
    cpu: CpuUse,
}

/// What a command asks of the transport.
#[derive(Clone, Copy, Default)]
pub struct Purpose {
    pub one_sided: bool,
    /// For `accept`: libfabric never falls back to sockets.
    pub tests_fabric: bool,
    pub collectives: bool,
}

pub struct Job {
    pub launcher: Launcher,
    pub transport: TransportName,
    pub hosts: Vec<Host>,
    /// Choices that were made, for the header.
    pub notes: Vec<String>,
    ranks: Vec<RankState>,
    args: JobArgs,
    /// The settings that all ranks share.
    config: Config,
    steps: u64,
}

impl Job {
    /// Starts the ranks and chooses the transport. Any host's fault is a failure.
    pub fn start(
        args: &JobArgs,
        placement: &Placement,
        command: &str,
        purpose: Purpose,
    ) -> Result<Self, Failure> {
        let launcher = Launcher::start(placement, command, args.timeout, OnFault::Abort)?;
        args.check_joined(placement, launcher.ranks())?;
        Self::new(args, launcher, purpose, OnFault::Abort)
    }

    /// The same for ranks that have started. A rank that is lost meanwhile keeps its number. With
    /// [`OnFault::Continue`], hosts without a usable port do not affect the choice of transport, as
    /// long as two others have one.
    pub fn new(
        args: &JobArgs,
        mut launcher: Launcher,
        purpose: Purpose,
        on_fault: OnFault,
    ) -> Result<Self, Failure> {
        let (hosts, ranks) = survey(&mut launcher, on_fault)?;
        let (mut transport, mut notes) = (args.transport, Vec::new());
        let refuse_sockets = purpose.tests_fabric || transport == TransportName::Auto;
        let options = Options {
            refuse_sockets,
            needs_adapter: purpose.tests_fabric || args.names_gpu(),
            ..args.transport_options()
        };
        if transport == TransportName::Auto {
            let living = hosts.iter().filter(|host| !launcher.lost.contains_key(&host.ranks[0]));
            let mut readiness =
                Vec::from_iter(living.map(|host| (&*host.name, host.inventory.readiness())));
            let usable = |(_, host): &(&str, Readiness)| matches!(host, Readiness::Usable(_));
            if on_fault == OnFault::Continue
                && readiness.iter().filter(|host| usable(host)).count() > 1
            {
                readiness.retain(usable);
            }
            let choice = select::choose(&readiness, purpose.one_sided, &options)?;
            transport = choice.transport;
            notes.push(choice.reason);
        }
        // A missing driver is the first thing to tell, so the transport's own lack comes later.
        let gpu_memory = options.gpu_memory && transport.capabilities().gpu_memory;
        Options { gpu_memory, ..options.clone() }.check(transport)?;
        refuse_if(
            purpose.tests_fabric && transport.capabilities().needs_mpi,
            "accept tests the fabric itself, and not an MPI. Name another --transport",
        )?;
        refuse_if(
            !purpose.collectives && transport.capabilities().gpu_collectives,
            format_args!(
                "{transport} has only collectives. Use `fabbench coll`, or --memory cuda with another --transport"
            ),
        )?;
        if let [Host { name: one, .. }, Host { name: other, .. }, ..] = &hosts[..] {
            refuse_if(
                transport.capabilities().shared_memory,
                format_args!(
                    "{transport} needs all ranks on one host, and {one} and {other} are two"
                ),
            )?;
        }
        let (config, args) =
            (Config::for_job(transport, &options, hosts.len() == 1)?, args.clone());
        let mut job = Self { launcher, transport, hosts, notes, ranks, args, config, steps: 0 };
        job.check_named_cpus()?;
        job.check_contexts()?;
        job.set_environments()?;
        if job.capabilities().needs_mpi {
            job.start_mpi()?;
        }
        job.spread_over_rails();
        job.place_on_gpus(purpose, on_fault)?;
        Ok(job)
    }

    fn set_environments(&mut self) -> Result<(), Failure> {
        (0..self.size()).try_for_each(|rank| {
            let (config, info) =
                (self.config(rank, Needs::default()), &self.launcher.ranks()[rank]);
            match config.environment(info.local_rank, info.local_count, self.size()) {
                variables if variables.is_empty() => Ok(()),
                variables => self.launcher.send(&[rank], &Order::SetEnvironment(variables)),
            }
        })
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.transport.capabilities()
    }

    pub fn host_of(&self, rank: usize) -> &Host {
        &self.hosts[self.ranks[rank].host]
    }

    pub fn share_a_host(&self, one: usize, other: usize) -> bool {
        self.ranks[one].host == self.ranks[other].host
    }

    /// Whether any rank shares its CPU with another.
    pub fn is_oversubscribed(&self) -> bool {
        self.ranks.iter().any(|rank| rank.affinity.oversubscribed)
    }

    /// A rank's host as the user named it.
    pub fn label(&self, rank: usize) -> &str {
        &self.launcher.ranks()[rank].host
    }

    /// The transport's settings for one rank.
    pub fn config(&self, rank: usize, needs: Needs) -> Config {
        let gid_index = PerHost::get(&self.args.verbs.gid_index, self.label(rank)).copied();
        let mut config =
            self.config.for_rank(self.label(rank), self.named_device(rank), gid_index, needs);
        config.verbs_mut().into_iter().for_each(|verbs| verbs.rail = self.ranks[rank].rail);
        config.on_gpu(self.gpu(rank), self.size())
    }

    fn named_device(&self, rank: usize) -> Option<&Device> {
        let own = self.ranks[rank].device.as_ref();
        own.or_else(|| PerHost::get(&self.args.device, self.label(rank)))
    }

    /// Gives a rank a port of its own, whatever `--device` says.
    pub fn set_device(&mut self, rank: usize, device: Device) {
        (self.ranks[rank].device, self.ranks[rank].rail) = (Some(device), None);
    }

    /// A number that no earlier step has had.
    pub fn next_seed(&mut self) -> u64 {
        self.steps += 1;
        self.steps
    }

    /// It may take longer than the ranks' own deadlines, since they can say more about the cause.
    pub fn connecting(&self) -> Phase {
        let doing = format!("connecting by {}", self.transport);
        // NCCL searches the topology of all hosts, and shows no progress meanwhile.
        let timeouts = if self.capabilities().gpu_collectives { 12.0 } else { 1.25 };
        Phase { doing, time_limit: self.args.timeout.mul_f64(timeouts) }
    }

    pub fn note_connected(&mut self, replies: Vec<(usize, Connected)>) {
        for (rank, reply) in replies {
            self.ranks[rank].connected = Some(reply);
            self.record_gpu_distance(rank);
        }
    }

    /// Gives a CPU to each of the ranks that will work at once. With `read_counters`, one connected
    /// rank for each port also reads that port's counters around each step.
    pub fn pin(&mut self, ranks: &[usize], read_counters: bool) -> Result<(), Failure> {
        let core_maps: Vec<_> =
            self.hosts.iter().map(|host| |cpu| host.inventory.cpu.core_of(cpu)).collect();
        let constraints = |&rank: &usize| affinity::Constraints {
            boot_id: &self.launcher.ranks()[rank].identity.boot_id,
            allowed: &self.ranks[rank].allowed_cpus,
            near: (self.adapter(rank))
                .map_or(&[], |device| self.host_of(rank).inventory.cpus_near(&device)),
            named: self.named_cpu(rank),
            core_of: &core_maps[self.ranks[rank].host],
        };
        let affinities = affinity::choose(&Vec::from_iter(ranks.iter().map(constraints)));
        let mut ports = HashSet::new();
        ranks.iter().zip(affinities).try_for_each(|(&rank, mut affinity)| {
            if self.capabilities().gpu_collectives {
                affinity.cpu = self.named_cpu(rank);
            }
            self.ranks[rank].affinity = affinity;
            let link = self.description(rank).filter(|_| read_counters);
            let port = link.map(|link| (self.ranks[rank].host, link.device.clone(), link.port));
            let reads_counters = port.is_some_and(|port| ports.insert(port));
            self.launcher.send(&[rank], &Order::Assign(Assignment { affinity, reads_counters }))
        })
    }

    /// The adapter that a rank uses or, if that is not known, is likely to use.
    fn adapter(&self, rank: usize) -> Option<String> {
        let inventory = &self.host_of(rank).inventory;
        let used = self.description(rank).and_then(|link| link.adapter());
        if let Some(adapter) = used.filter(|adapter| inventory.devices.contains_key(*adapter)) {
            return Some(adapter.to_owned());
        }
        self.capabilities().interface?;
        match self.named_device(rank) {
            Some(device) if !device.is_list() => Some(device.name.clone()),
            _ => {
                let ports = self.compute_ports(rank).into_iter();
                ports.cycle().nth(self.ranks[rank].rail.unwrap_or(0)).map(|port| port.device)
            }
        }
    }

    fn named_cpu(&self, rank: usize) -> Option<usize> {
        let cpus = &PerHost::get(&self.args.cpu, self.label(rank))?.0;
        Some(cpus[self.launcher.ranks()[rank].local_rank % cpus.len()])
    }

    fn check_named_cpus(&self) -> Result<(), Failure> {
        for rank in (0..self.size()).filter(|rank| !self.launcher.lost.contains_key(rank)) {
            let (allowed, host) = (&self.ranks[rank].allowed_cpus, self.label(rank));
            if let Some(cpu) = self.named_cpu(rank).filter(|cpu| !allowed.contains(cpu)) {
                let allowed = text::join(allowed.iter().map(usize::to_string), ",");
                return Err(Failure::bad_input(format_args!(
                    "--cpu: rank {rank} on {host} may not use CPU {cpu}, only {allowed}"
                )));
            }
        }
        Ok(())
    }
}

fn survey(
    launcher: &mut Launcher,
    on_fault: OnFault,
) -> Result<(Vec<Host>, Vec<RankState>), Failure> {
    let request = |rank| (Phase::new("starting"), vec![(vec![rank], TakeSurvey)]);
    let replies = launcher.ask_groups((0..launcher.ranks().len()).map(request), on_fault)?;
    let (mut hosts, mut ranks, mut known) = (Vec::new(), Vec::new(), HashMap::new());
    for (rank, (info, reply)) in launcher.ranks().iter().zip(replies).enumerate() {
        let Survey { inventory, allowed_cpus, memory_bytes, memory_limit } =
            reply.map(|mut reply| reply.remove(0).1).unwrap_or_default();
        let host = *known.entry(&info.identity).or_insert(hosts.len());
        if host == hosts.len() {
            let (name, inventory) = (info.host.clone(), *inventory.unwrap_or_default());
            hosts.push(Host { name, inventory, ranks: Vec::new(), memory_bytes, memory_limit });
        }
        hosts[host].ranks.push(rank);
        ranks.push(RankState { host, allowed_cpus, ..RankState::default() });
    }
    Ok((hosts, ranks))
}
