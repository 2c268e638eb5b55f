//! Before anything is measured: doctor's checks, the rails, and a rank for each port.

use super::Args;
use crate::cli::JobArgs;
use crate::commands::doctor;
use crate::control::{FaultKind, Launcher, OnFault, Phase};
use crate::exit::{Failure, refuse_if};
use crate::job::{Job, Purpose};
use crate::protocol::probe::Examine;
use crate::protocol::{ConnectChecks, Disconnect};
use crate::transport::{Device, Needs, TransportName};
use clap::ValueEnum;
use fabbench_accept::{Layout, MOST_HOSTS, Plan, Preflight, Spec};
use fabbench_doctor::Check;
use fabbench_inventory::Interface;
use fabbench_launch::{DefaultRanks, HostFailure, LaunchError, Placement};
use fabbench_results::text;
use std::collections::{BTreeMap, HashMap};

/// Which rank tests which port.
#[derive(Default)]
pub struct Roster {
    /// By host and rail.
    pub ranks: BTreeMap<(usize, usize), usize>,
    /// The hosts that were lost before the first measurement, and why.
    pub absent: Vec<(usize, String)>,
}

pub fn run(args: &Args, spec: Spec) -> Result<(Plan, Job, Roster, Preflight), Failure> {
    let job_args =
        &JobArgs { transport: transport(args.job.transport, &spec)?, ..args.job.clone() };
    refuse_if(
        !job_args.device.is_empty() && spec.ports_per_host > Some(1),
        "the spec's ports_per_host cannot be judged on the one --device; leave out either",
    )?;
    let placement = place(job_args)?;
    let (mut job, checks) = start(job_args, &placement)?;
    let names = match placement.is_joined() {
        true => Vec::from_iter(job.hosts.iter().map(|host| host.name.clone())),
        false => Vec::from_iter(placement.hosts().map(str::to_owned)),
    };
    check_count(names.len())?;
    let mut preflight = Preflight { checks, notes: job.notes.clone(), problems: Vec::new() };
    let layout = lay_out(job_args, &job, names, &spec, &mut preflight);
    let roster = Roster::new(&layout, &mut job)?;
    if job.capabilities().own_device_names {
        preflight.notes.extend(open_alone(&mut job, &roster)?);
    }
    let plan = Plan {
        layout,
        spec,
        transport: job.transport.to_string(),
        quick: args.quick,
        duration: args.duration,
        soak: args.soak.unwrap_or_default(),
        oversubscribed: job.is_oversubscribed(),
        try_relaxed_ordering: job.transport.uses(Interface::Verbs)
            && !job_args.verbs.relaxed_ordering,
    };
    Ok((plan, job, roster, preflight))
}

fn transport(named: TransportName, spec: &Spec) -> Result<TransportName, Failure> {
    refuse_if(
        named.capabilities().datagrams || named.capabilities().shared_memory,
        format_args!(
            "accept needs a reliable transport between hosts, which {named} is not; use rc, psm2, ofi or tcp"
        ),
    )?;
    let required =
        spec.transport.as_ref().and_then(|name| TransportName::from_str(name, true).ok());
    let required = required.unwrap_or(named);
    refuse_if(
        named != TransportName::Auto && named != required,
        format_args!("the spec requires {required}, but --transport is {named}"),
    )?;
    Ok(required)
}

fn place(args: &JobArgs) -> Result<Placement, Failure> {
    let placement = args.hosts.resolve(DefaultRanks::OnePerHost)?;
    args.check(&placement)?;
    if !placement.is_joined() {
        refuse_if(
            args.hosts.ranks.or(args.hosts.ppn).is_some(),
            "accept starts a rank for each port by itself; leave out --ranks and --ppn",
        )?;
        refuse_if(
            placement.size() < 2,
            "accept needs at least two hosts; name them with --hosts or --hostfile",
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
fn start(args: &JobArgs, placement: &Placement) -> Result<(Job, Vec<Check>), Failure> {
    let mut launcher = Launcher::start(placement, "accept", args.timeout, OnFault::Continue)?;
    let ranks = launcher.ranks();
    args.check_joined(placement, ranks)?;
    if ranks.iter().all(|rank| rank.identity == ranks[0].identity) {
        return Err(match launcher.unreached.is_empty() {
            true => Failure::bad_input("all ranks are on one host, and accept needs at least two"),
            false => LaunchError::Hosts(launcher.unreached).into(),
        });
    }
    let request = |host: &str| Examine {
        root: None,
        live: false,
        requirements: args.requirements(args.transport, host),
    };
    let (hosts, checks) = match args.transport.capabilities().sockets {
        true => Default::default(),
        false => doctor::examine(&mut launcher, request)?,
    };
    let ports = hosts.iter().map(|host| host.requirements.ports(&host.inventory).len()).max();
    launcher.add_ranks(ports.unwrap_or(1))?;
    let purpose = Purpose { tests_fabric: true, ..Purpose::default() };
    let job = Job::new(args, launcher, purpose, OnFault::Continue)?;
    if args.transport == TransportName::Auto && job.capabilities().sockets {
        return Err(Failure::incomplete(
            "no host has RDMA hardware, so there is no fabric to accept. `fabbench doctor` on these hosts \
             shows the details. To test sockets instead, pass --transport tcp",
        ));
    }
    Ok((job, checks))
}

fn lay_out(
    args: &JobArgs,
    job: &Job,
    names: Vec<String>,
    spec: &Spec,
    Preflight { notes, problems, .. }: &mut Preflight,
) -> Layout {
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
        return Layout::plain(names);
    }
    let living = job.hosts.iter().filter(|host| !job.launcher.lost.contains_key(&host.ranks[0]));
    let inventories: HashMap<&str, _> = living.map(|host| (&*host.name, &host.inventory)).collect();
    let known =
        |name: &str| Some((*inventories.get(name)?, args.requirements(job.transport, name)));
    let mtu = args.verbs.config().mtu.map(|mtu| mtu as u32);
    let layout = Layout::find(names, known, mtu, spec.rate_gbps);
    let emulated = layout.hosts.iter().enumerate().filter(|(host, name)| {
        let mut ports = layout.ports_of(*host);
        ports.any(|(_, port)| inventories[name.as_str()].devices[&port.device].software)
    });
    let emulated = text::some_of(emulated.map(|(_, name)| name), 4);
    if !emulated.is_empty() {
        notes.push(format!(
            "software devices on {emulated}: these figures are emulated and say nothing about an adapter"
        ));
    }
    layout
}

/// Where the transport chooses the device, each rank first opens it alone. A mistyped `--device` or
/// `--provider` then ends the run, and is not taken for a fabric that carries nothing.
///
/// Returns what the transport says about itself. Hosts that fail where others do not are left to
/// the measurements, which name them.
fn open_alone(job: &mut Job, roster: &Roster) -> Result<Vec<String>, Failure> {
    let ranks = || roster.ranks.values().copied();
    let open =
        |rank| ConnectChecks { transport: job.config(rank, Needs::default()), with_peer: false };
    let requests = Vec::from_iter(ranks().map(|rank| (rank, open(rank))));
    let phase = Phase::new(format!("opening {}", job.transport));
    let replies = job.launcher.ask_separately(&phase, requests)?;
    job.launcher.ask_separately(&phase, ranks().map(|rank| (rank, Disconnect)))?;
    if let Some(opened) = replies.values().flatten().next() {
        let notes = opened.description.notes.iter();
        return Ok(notes.map(|note| note.trim_end_matches('.').to_owned()).collect());
    }
    for fault in replies.into_values().filter_map(Result::err) {
        if let FaultKind::Failed { rank, error } = fault.kind {
            let (transport, host, message) = (job.transport, job.label(rank), error.message);
            return Err(Failure::incomplete(format!(
                "no host can open {transport}. {host}: {message}"
            )));
        }
    }
    Ok(Vec::new())
}

impl Roster {
    /// Gives each port a rank, and pins it near that port.
    fn new(layout: &Layout, job: &mut Job) -> Result<Self, Failure> {
        let mut roster = Self::default();
        for (host, name) in layout.hosts.iter().enumerate() {
            let unreached = job.launcher.unreached.iter().find(|lost| lost.host == *name);
            if let Some(HostFailure { phase, cause, remedy, .. }) = unreached {
                roster.absent.push((host, format!("unreachable while {phase}: {cause}. {remedy}")));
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
                roster.absent.push((host, fault.to_string()));
                continue;
            }
            for (index, (rail, port)) in layout.ports_of(host).enumerate() {
                let &rank = ranks.get(index).ok_or_else(|| {
                    Failure::bad_input(format_args!(
                        "{name} has more ports than ranks; start a rank for each port, or name one with --device"
                    ))
                })?;
                if !port.device.is_empty() {
                    job.set_device(
                        rank,
                        Device { name: port.device.clone(), port: Some(port.number) },
                    );
                }
                roster.ranks.insert((host, rail), rank);
            }
        }
        job.pin(&Vec::from_iter(roster.ranks.values().copied()), false)?;
        Ok(roster)
    }
}
