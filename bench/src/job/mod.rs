//! A job's ranks, surveyed and ready to connect: their hosts, their transport and their CPUs.

mod affinity;
mod memory;
mod preflight;
mod record;

pub use record::Connected;

use crate::cli::{Device, PerHost, Site, TransportName};
use crate::control::{Phase, Seat, Session};
use crate::exit::Failure;
use crate::measure::meter::CpuUse;
use crate::output::Output;
use crate::transport::{Common, Fabric, Needs};
use fabbench_inventory::{Inventory, Readiness};
use fabbench_launch::{Job, Placement};
use fabbench_results::text;
use serde::Serialize;
use std::collections::HashMap;

/// A host by identity, whatever it was called.
pub struct Host {
    pub name: String,
    pub inventory: Inventory,
    pub ranks: Vec<usize>,
    memory_bytes: u64,
    memory_limit: Option<u64>,
}

struct Member {
    host: usize,
    allowed_cpus: Vec<usize>,
    seat: Seat,
    /// Replaces `--device` for this rank.
    device: Option<Device>,
    /// What it said when it last connected.
    connected: Option<Connected>,
    /// In the current test.
    cpu: CpuUse,
}

pub struct Crew {
    pub session: Session,
    pub transport: TransportName,
    pub hosts: Vec<Host>,
    /// Choices that were made, for the header.
    pub notes: Vec<String>,
    members: Vec<Member>,
    site: Site,
    common: Common,
}

impl Crew {
    /// Starts the ranks in `role` and settles the transport.
    pub fn start(
        site: &Site,
        placement: &Placement,
        role: &str,
        one_sided: bool,
    ) -> Result<Self, Failure> {
        let job = Job::start(placement, role, site.timeout)?;
        site.check_joined(placement, &job)?;
        Self::muster(site, job, one_sided, false)
    }

    /// The same for a job that has started. If `tolerant`, hosts without a usable port have no say
    /// in the transport, as long as two others have one.
    pub fn muster(site: &Site, job: Job, one_sided: bool, tolerant: bool) -> Result<Self, Failure> {
        let (session, surveys) = Session::start(job, site.timeout)?;
        let (mut hosts, mut members, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for (rank, (info, survey)) in session.ranks().iter().zip(surveys).enumerate() {
            let host = *known.entry(&info.identity).or_insert(hosts.len());
            if host == hosts.len() {
                let inventory = survey.inventory.map(|inventory| *inventory).unwrap_or_default();
                hosts.push(Host {
                    name: info.host.clone(),
                    inventory,
                    ranks: Vec::new(),
                    memory_bytes: survey.memory_bytes,
                    memory_limit: survey.memory_limit,
                });
            }
            hosts[host].ranks.push(rank);
            members.push(Member {
                host,
                allowed_cpus: survey.allowed_cpus,
                seat: Seat::default(),
                device: None,
                connected: None,
                cpu: CpuUse::default(),
            });
        }
        let (mut transport, mut notes) = (site.transport, Vec::new());
        if transport == TransportName::Auto {
            let mut readiness: Vec<_> =
                hosts.iter().map(|host| (host.name.as_str(), host.inventory.readiness())).collect();
            let usable = |(_, host): &(&str, Readiness)| matches!(host, Readiness::Usable(_));
            if tolerant && readiness.iter().filter(|host| usable(host)).count() > 1 {
                readiness.retain(usable);
            }
            let implied = one_sided.then_some((TransportName::Rc, "a one-sided operation"));
            let choice =
                crate::transport::select::choose(&readiness, implied.or(site.implied_transport()))?;
            transport = choice.transport;
            notes.push(choice.reason);
        }
        let common = Common::new(site, transport, &hosts)?;
        let mut crew =
            Self { session, transport, hosts, notes, members, site: site.clone(), common };
        crew.check_named_cpus()?;
        crew.check_contexts()?;
        for rank in 0..crew.members.len() {
            let info = &crew.session.ranks()[rank];
            let environment = crew.fabric(rank, Needs::default()).environment(
                info.local_rank,
                info.local_count,
                crew.members.len(),
            );
            crew.session.equip(rank, environment)?;
        }
        Ok(crew)
    }

    pub fn host_of(&self, rank: usize) -> &Host {
        &self.hosts[self.members[rank].host]
    }

    pub fn share_a_host(&self, one: usize, other: usize) -> bool {
        self.members[one].host == self.members[other].host
    }

    /// Whether any rank shares its CPU with another.
    pub fn is_crowded(&self) -> bool {
        self.members.iter().any(|member| member.seat.crowded)
    }

    /// A rank's host as the user named it.
    pub fn label(&self, rank: usize) -> &str {
        &self.session.ranks()[rank].host
    }

    /// The transport's settings for one rank.
    pub fn fabric(&self, rank: usize, needs: Needs) -> Fabric {
        self.common.fabric(&self.site, self.label(rank), self.named_device(rank), needs)
    }

    fn named_device(&self, rank: usize) -> Option<&Device> {
        let own = self.members[rank].device.as_ref();
        own.or_else(|| PerHost::get(&self.site.device, self.label(rank)))
    }

    /// Gives a rank a port of its own, whatever `--device` says.
    pub fn assign(&mut self, rank: usize, device: Device) {
        self.members[rank].device = Some(device);
    }

    /// Keeps a rank's answer to a request to connect.
    pub fn note_connected(&mut self, rank: usize, connected: Connected) {
        self.members[rank].connected = Some(connected);
    }

    /// Pins the listed ranks and gives them their requests, which they answer with [`Connected`].
    pub fn connect(
        &mut self,
        requests: Vec<(usize, impl Serialize)>,
        output: &mut Output,
    ) -> Result<(), Failure> {
        let ranks: Vec<usize> = requests.iter().map(|(rank, _)| *rank).collect();
        self.seat(&ranks)?;
        // Longer than the ranks' own deadlines, since they can say more about the cause.
        let phase = Phase {
            doing: format!("connecting by {}", self.transport),
            patience: self.site.timeout.mul_f64(1.25),
        };
        output.announce(format_args!("{}", phase.doing));
        let replies =
            self.session.ask(&phase, requests).map_err(|failure| self.diagnosed(failure))?;
        for (&rank, connected) in ranks.iter().zip(replies) {
            self.note_connected(rank, connected);
        }
        // Only now is the adapter certain.
        self.seat(&ranks)?;
        self.warnings(&ranks).into_iter().try_for_each(|warning| output.warn(warning))
    }

    /// Ends a test for these ranks, by a request that asks for nothing.
    pub fn dismiss(&mut self, ranks: &[usize]) -> Result<(), Failure> {
        let farewells = ranks.iter().map(|&rank| (rank, None::<()>));
        self.session.ask::<()>(&Phase::new("disconnecting"), farewells).map(drop)
    }

    /// Gives each of the ranks that will work at once a CPU.
    pub fn seat(&mut self, ranks: &[usize]) -> Result<(), Failure> {
        let core_maps: Vec<_> =
            self.hosts.iter().map(|host| |cpu| host.inventory.cpu.core_of(cpu)).collect();
        let claim = |&rank: &usize| affinity::Claim {
            boot_id: &self.session.ranks()[rank].identity.boot_id,
            allowed: &self.members[rank].allowed_cpus,
            near: self
                .adapter(rank)
                .map_or(&[], |device| self.host_of(rank).inventory.cpus_near(&device)),
            named: self.named_cpu(rank),
            core_of: &core_maps[self.members[rank].host],
        };
        let seats = affinity::seats(&ranks.iter().map(claim).collect::<Vec<_>>());
        ranks.iter().zip(seats).try_for_each(|(&rank, seat)| {
            self.members[rank].seat = seat;
            self.session.seat(rank, seat)
        })
    }

    /// The adapter that a rank uses, or before it has connected, is likely to.
    fn adapter(&self, rank: usize) -> Option<String> {
        if let Some(connected) = &self.members[rank].connected {
            return connected.description.device.clone();
        }
        let best = || {
            self.host_of(rank).inventory.usable_ports().into_iter().next().map(|port| port.device)
        };
        let uses_one = !matches!(self.transport, TransportName::Shm | TransportName::Tcp);
        self.named_device(rank).map(|device| device.name.clone()).or_else(best).filter(|_| uses_one)
    }

    fn named_cpu(&self, rank: usize) -> Option<usize> {
        let cpus = &PerHost::get(&self.site.cpu, self.label(rank))?.0;
        Some(cpus[self.session.ranks()[rank].local_rank % cpus.len()])
    }

    fn check_named_cpus(&self) -> Result<(), Failure> {
        for (rank, member) in self.members.iter().enumerate() {
            if let Some(cpu) = self.named_cpu(rank).filter(|cpu| !member.allowed_cpus.contains(cpu))
            {
                let allowed = text::join(member.allowed_cpus.iter().map(usize::to_string), ",");
                let host = self.label(rank);
                return Err(Failure::bad_input(format_args!(
                    "--cpu: rank {rank} on {host} may not use CPU {cpu}, only {allowed}"
                )));
            }
        }
        Ok(())
    }
}
