//! Before anything is measured: doctor's checks, the rails, and a rank for each port.

use super::Args;
use super::earlier::{self, TopologyFiles};
use crate::cli::{JobArgs, PerHost, spec_transport};
use crate::commands::doctor;
use crate::control::{FaultKind, Launcher, OnFault, Phase};
use crate::exit::{Failure, refuse_if};
use crate::job::{Job, Purpose};
use crate::protocol::probe::Examine;
use crate::protocol::{ConnectChecks, Disconnect};
use crate::transport::{Device, Needs, TransportName};
use clap::ValueEnum;
use fabbench_accept::{
    Continuation, Layout, MOST_HOSTS, Plan, Port, Rail, Remarks, SavedRun, Spec, Topology, Wiring,
};
use fabbench_doctor::{Check, Host};
use fabbench_fabric::Description;
use fabbench_inventory::{Interface, Inventory, PortState};
use fabbench_launch::{DefaultRanks, HostFailure, LaunchError, Placement, Where, expand_hosts};
use fabbench_results::text;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

const DEFAULT_DURATION: Duration = Duration::from_millis(200);

/// Which rank tests which port.
#[derive(Default)]
pub struct PortRanks {
    /// By host and rail.
    pub ranks: BTreeMap<(usize, usize), usize>,
    /// On a single host: the rank at the other end of a port's loopback.
    pub loopback: Option<usize>,
    pub gpus: super::gpus::Gpus,
    /// The hosts that were lost before the first measurement, and why.
    pub lost: Vec<(usize, String)>,
}

pub struct Prepared {
    pub plan: Plan,
    pub earlier: Option<Continuation>,
    pub job: Job,
    pub port_ranks: PortRanks,
    pub remarks: Remarks,
}

pub fn run(args: &Args, files: &TopologyFiles) -> Result<Prepared, Failure> {
    let spec = args.spec.as_deref().map(Spec::open).transpose().map_err(Failure::bad_input)?;
    let mut saved = earlier::open(args)?;
    // A retest keeps the terms of its run.
    let defaults = Plan { duration: DEFAULT_DURATION, ..Plan::default() };
    let defaults =
        saved.as_ref().filter(|_| args.retest.is_some()).map_or(defaults, |s| s.plan.clone());
    let spec = spec.unwrap_or(defaults.spec);
    let named = TransportName::from_str(&defaults.transport, true).ok();
    let named =
        named.filter(|_| args.job.transport == TransportName::Auto).unwrap_or(args.job.transport);
    let mut job_args = JobArgs { transport: transport(named, &spec)?, ..args.job.clone() };
    let names_one_port = PerHost::values(&job_args.device)
        .any(|device| TransportName::Rc.requirements(Some(device)).devices.single().is_some());
    refuse_if(
        names_one_port && spec.ports_per_host > Some(1),
        "the spec's ports_per_host cannot be judged on the one --device; leave out either",
    )?;
    let repaired = args.retest.as_ref().and_then(|_| job_args.hosts.hosts.take());
    let repaired = repaired.as_deref().map(expand_hosts).transpose().map_err(Failure::bad_input)?;
    let mut placement = place(&job_args, repaired.is_none())?;
    placement.follow(job_args.timeout);
    let topology = files.read()?;
    if let Some((saved, repaired)) = saved.as_mut().zip(repaired.as_ref()) {
        saved.plan.wiring = wire(topology.clone(), &saved.plan.layout)?;
        if !placement.is_joined() {
            let hosts =
                hosts_for_retest(saved, repaired, &placement).map_err(earlier::refusal(args))?;
            job_args.hosts = Where { hosts: Some(hosts.join(",")), ..job_args.hosts };
            placement = place(&job_args, true)?;
        }
    }

    let (mut job, examined, checks) = start(&job_args, &placement)?;
    let names = match placement.is_joined() {
        true => Vec::from_iter(job.hosts.iter().map(|host| host.name.clone())),
        false => Vec::from_iter(placement.hosts().map(str::to_owned)),
    };
    check_count(names.len())?;
    for (is_given, what) in [(args.soak.is_some(), "--soak"), (job.capabilities().sockets, "tcp")] {
        refuse_if(
            names.len() == 1 && is_given,
            format_args!("{what} needs at least two hosts; name them with --hosts or --hostfile"),
        )?;
    }
    let mut remarks = Remarks { notes: job.notes.clone(), problems: Vec::new() };
    let layout = lay_out(&job_args, &mut job, examined, names, &spec, &mut remarks)?;
    let (on_verbs, verbs) = (job.transport.uses(Interface::Verbs), &job_args.verbs);
    let plan = Plan {
        layout,
        spec,
        checks,
        transport: job.transport.to_string(),
        options: earlier::measuring_options(std::env::args_os()),
        quick: args.quick || defaults.quick,
        duration: args.duration.unwrap_or(defaults.duration),
        soak: args.soak.unwrap_or(defaults.soak),
        try_strict_ordering: on_verbs && !verbs.relaxed_ordering && !verbs.no_relaxed_ordering,
        try_writes: on_verbs,
        try_flow_labels: on_verbs && !verbs.config().rdma_cm && verbs.config().flow_label.is_none(),
        ..Plan::default()
    };
    let earlier = saved.map(|saved| match &repaired {
        Some(repaired) => saved.retest(plan.clone(), repaired),
        None => saved.resume(plan.clone()),
    });
    let earlier = earlier.transpose().map_err(earlier::refusal(args))?;
    let mut plan = earlier.as_ref().map_or(plan, |earlier| earlier.plan.clone());
    if let Some((earlier, folder)) = earlier.as_ref().zip(args.earlier_run()) {
        remarks
            .notes
            .push(format!("this run continues {}, which holds the earlier rows", folder.display()));
        remarks.notes.extend(earlier.notes.iter().cloned());
    }
    let mut port_ranks = PortRanks::new(&plan, &mut job)?;
    port_ranks.gpus = super::gpus::assign(&mut plan, &mut job, &port_ranks, &mut remarks)?;
    plan.oversubscribed |= job.is_oversubscribed();
    plan.wiring = wire(topology, &plan.layout)?;
    Ok(Prepared { plan, earlier, job, port_ranks, remarks })
}

fn wire(topology: Option<Topology>, layout: &Layout) -> Result<Option<Wiring>, Failure> {
    topology.map(|topology| Wiring::new(topology, layout)).transpose().map_err(Failure::bad_input)
}

/// In a Slurm or PBS job that has the repaired hosts, the partners must be in it too.
fn hosts_for_retest(
    saved: &SavedRun,
    repaired: &[String],
    offered: &Placement,
) -> Result<Vec<String>, String> {
    let is_offered = |name: &str| offered.hosts().any(|host| host.eq_ignore_ascii_case(name));
    let is_allocation = offered.size() > 1 && repaired.iter().all(|name| is_offered(name));
    saved.hosts_for_retest(repaired, |name| !is_allocation || is_offered(name))
}

fn transport(named: TransportName, spec: &Spec) -> Result<TransportName, Failure> {
    refuse_if(
        named.capabilities().datagrams || named.capabilities().shared_memory,
        format_args!(
            "accept needs a reliable transport between hosts, which {named} is not; use rc, psm2, ofi or tcp"
        ),
    )?;
    spec_transport(named, spec)
}

/// Options for single hosts are checked only when a retest has chosen its partners.
fn place(args: &JobArgs, is_final: bool) -> Result<Placement, Failure> {
    let placement = args.hosts.resolve(DefaultRanks::OnePerHost)?;
    if is_final {
        args.check(&placement)?;
    }
    if !placement.is_joined() {
        refuse_if(
            args.hosts.ranks.or(args.hosts.ppn).is_some(),
            "accept starts a rank for each port by itself; leave out --ranks and --ppn",
        )?;
        check_count(placement.size())?;
    }
    Ok(placement)
}

fn check_count(hosts: usize) -> Result<(), Failure> {
    refuse_if(
        hosts > MOST_HOSTS,
        format_args!(
            "accept tests up to {MOST_HOSTS} hosts at a time, not {hosts}; split them into overlapping runs"
        ),
    )
}

/// Starts the job, examines its hosts, and gives each as many ranks as any host has ports.
fn start(args: &JobArgs, placement: &Placement) -> Result<(Job, Vec<Host>, Vec<Check>), Failure> {
    let mut launcher = Launcher::start(placement, "accept", args.timeout, OnFault::Continue)?;
    let ranks = launcher.ranks();
    args.check_joined(placement, ranks)?;
    let is_one_host = ranks.iter().all(|rank| rank.identity == ranks[0].identity);
    if is_one_host && !launcher.unreached.is_empty() {
        return Err(LaunchError::Hosts(launcher.unreached).into());
    }
    let request = |host: &str| Examine {
        root: None,
        live: true,
        requirements: args.requirements(args.transport, host),
    };
    let (hosts, checks) = match args.transport.capabilities().sockets {
        true => Default::default(),
        false => doctor::examine(&mut launcher, request)?,
    };
    let ports = hosts.iter().map(|host| host.requirements.ports(&host.inventory).len()).max();
    launcher.add_ranks(ports.unwrap_or(0).max(1) + usize::from(is_one_host))?;
    let purpose = Purpose { tests_fabric: true, ..Purpose::default() };
    let job = Job::new(args, launcher, purpose, OnFault::Continue)?;
    if args.transport == TransportName::Auto && job.capabilities().sockets {
        return Err(Failure::incomplete(
            "no host has RDMA hardware, so there is no fabric to accept. `fabbench doctor` on these hosts \
             shows the details. To test sockets instead, pass --transport tcp",
        ));
    }
    Ok((job, hosts, checks))
}

fn lay_out(
    args: &JobArgs,
    job: &mut Job,
    mut examined: Vec<Host>,
    names: Vec<String>,
    spec: &Spec,
    Remarks { notes, problems }: &mut Remarks,
) -> Result<Layout, Failure> {
    if job.capabilities().sockets {
        notes.push("this tests sockets, and no RDMA adapter".to_owned());
    }
    if job.transport.uses(Interface::Ofi) {
        let several = job.hosts.iter().find(|host| host.inventory.usable_ports().len() > 1);
        problems.extend(several.filter(|_| args.device.is_empty()).map(|host| {
            let name = &host.name;
            format!(
                "{name} has several ports, of which libfabric uses one; test each with --device"
            )
        }));
        notes.push("with ofi, no error counters are read".to_owned());
    }
    if job.capabilities().own_device_names {
        let opened = open_alone(job)?;
        let said = opened.values().take(1).flat_map(|link| &link.notes);
        notes.extend(said.map(|note| note.trim_end_matches('.').to_owned()));
        let port = |name: &String| {
            let host = job.hosts.iter().find(|host| host.name == *name);
            let link = host.and_then(|host| Some((opened.get(&host.ranks[0])?, &host.inventory)));
            // A core sets the rate of sockets, and the link does not.
            let link = link.filter(|_| !job.capabilities().sockets);
            Some(
                link.map_or(Port::with_rate(None), |(link, inventory)| {
                    chosen_port(link, inventory)
                }),
            )
        };
        let rail = Rail::new(names.iter().map(port).collect());
        return Ok(Layout::new(names, vec![rail]));
    }
    let living = job.hosts.iter().filter(|host| !job.launcher.lost.contains_key(&host.ranks[0]));
    let living = HashSet::<_>::from_iter(living.map(|host| &host.name));
    examined.retain(|host| living.contains(&host.name));
    for host in &mut examined {
        host.requirements = args.requirements(job.transport, &host.name);
    }
    let known = HashMap::<_, _>::from_iter(examined.iter().map(|host| (&*host.name, host)));
    let mtu = args.verbs.config().mtu.map(|mtu| mtu as u32);
    let layout = Layout::find(names, |name| known.get(name).copied(), mtu, spec);
    let emulated = layout.hosts.iter().enumerate().filter(|(host, name)| {
        let mut ports = layout.ports_of(*host);
        ports.any(|(_, port)| known[name.as_str()].inventory.devices[&port.device].software)
    });
    let emulated = text::some_of(emulated.map(|(_, name)| name), 4);
    if !emulated.is_empty() {
        notes.push(format!(
            "software devices on {emulated}: these figures are emulated and say nothing about an adapter"
        ));
    }
    Ok(layout)
}

/// The port that a transport chose. Its rate is the lower of what the provider and the host say.
fn chosen_port(link: &Description, inventory: &Inventory) -> Port {
    let device = link.adapter().and_then(|adapter| inventory.devices.get(adapter));
    let ports = device.iter().flat_map(|device| device.ports.values());
    let rates = ports.filter(|port| port.state == PortState::Active);
    let own =
        rates.filter_map(|port| Some(port.rate.as_ref()?.data_gbps(port.kind))).reduce(f64::min);
    let gbps = link.line_rate.map(|bits| bits as f64 / 1e9).into_iter().chain(own).reduce(f64::min);
    let mut port = Port::with_rate(gbps.filter(|_| device.is_none_or(|device| !device.software)));
    let firmware = link.firmware.clone().or_else(|| device?.firmware.clone());
    port.firmware = firmware.unwrap_or_default();
    port.identity = device.and_then(|device| device.node_guid.clone()).unwrap_or_default();
    port
}

/// Where the transport chooses the device, each rank first opens it alone. A mistyped `--device` or
/// `--provider` then ends the run, and is not taken for a fabric that carries nothing.
///
/// Returns what the transport says about itself, by rank. Hosts that fail where others do not are left to
/// the measurements, which name them.
fn open_alone(job: &mut Job) -> Result<BTreeMap<usize, Description>, Failure> {
    let firsts = job.hosts.iter().map(|host| host.ranks[0]);
    let living = Vec::from_iter(firsts.filter(|rank| !job.launcher.lost.contains_key(rank)));
    let ranks = || living.iter().copied();
    let open =
        |rank| ConnectChecks { transport: job.config(rank, Needs::default()), with_peer: false };
    let requests = Vec::from_iter(ranks().map(|rank| (rank, open(rank))));
    let phase = Phase::new(format!("opening {}", job.transport));
    let replies = job.launcher.ask_separately(&phase, requests)?;
    job.launcher.ask_separately(&phase, ranks().map(|rank| (rank, Disconnect)))?;
    if replies.values().any(Result::is_ok) {
        let opened =
            replies.into_iter().filter_map(|(rank, reply)| Some((rank, reply.ok()?.description)));
        return Ok(opened.collect());
    }
    for fault in replies.into_values().filter_map(Result::err) {
        if let FaultKind::Failed { rank, error } = fault.kind {
            let (transport, host, message) = (job.transport, job.label(rank), error.message);
            return Err(Failure::incomplete(format!(
                "no host can open {transport}. {host}: {message}"
            )));
        }
    }
    Ok(BTreeMap::new())
}

pub fn assign(job: &mut Job, rank: usize, port: &Port) {
    if !port.device.is_empty() {
        job.set_device(rank, Device { name: port.device.clone(), port: Some(port.number) });
    }
}

impl PortRanks {
    /// Gives each port a rank, and pins it near that port.
    fn new(plan: &Plan, job: &mut Job) -> Result<Self, Failure> {
        let (layout, mut port_ranks) = (&plan.layout, Self::default());
        for (host, name) in
            layout.hosts.iter().enumerate().filter(|(host, _)| !plan.absent.contains(host))
        {
            let unreached = job.launcher.unreached.iter().find(|lost| lost.host == *name);
            if let Some(HostFailure { phase, cause, remedy, .. }) = unreached {
                port_ranks
                    .lost
                    .push((host, format!("unreachable while {phase}: {cause}. {remedy}")));
                continue;
            }
            let ranks =
                job.hosts.iter().find(|host| host.name == *name).map(|host| host.ranks.clone());
            let ranks = ranks.ok_or_else(|| {
                Failure::bad_input(format_args!(
                    "{name} is a second name of another host in the list; name each host once"
                ))
            })?;
            if let Some(fault) = job.launcher.lost.get(&ranks[0]) {
                port_ranks.lost.push((host, fault.to_string()));
                continue;
            }
            port_ranks.loopback = ranks.last().copied().filter(|_| layout.hosts.len() == 1);
            for (index, (rail, port)) in layout.ports_of(host).enumerate() {
                let &rank = ranks.get(index).ok_or_else(|| {
                    Failure::bad_input(format_args!(
                        "{name} has more ports than ranks; start a rank for each port, or name one with --device"
                    ))
                })?;
                assign(job, rank, port);
                port_ranks.ranks.insert((host, rail), rank);
            }
        }
        job.pin(&Vec::from_iter(port_ranks.ranks.values().copied()), false)?;
        Ok(port_ranks)
    }
}
