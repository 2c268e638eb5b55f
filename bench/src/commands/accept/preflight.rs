//! Before anything is measured: doctor's checks, the rails, and a rank for each port.

use super::{Args, opening};
use crate::cli::{Device, PerHost, Site, TransportName};
use crate::commands::doctor::{self, Visit};
use crate::exit::Failure;
use crate::job::Crew;
use clap::ValueEnum;
use fabbench_accept::{Layout, MOST_HOSTS, Plan, Preflight, Spec};
use fabbench_doctor::{Check, Host, Requirements, diagnose};
use fabbench_launch::{DefaultRanks, HostFailure, Job, LaunchError, Placement, Where};
use fabbench_results::text;
use std::collections::{BTreeMap, HashMap};

/// Who stands for which port.
#[derive(Default)]
pub struct Roster {
    /// By host and rail.
    pub ranks: BTreeMap<(usize, usize), usize>,
    /// The hosts on which no rank started, and why.
    pub absent: Vec<(usize, String)>,
}

pub struct Muster {
    pub plan: Plan,
    pub crew: Crew,
    pub roster: Roster,
    pub circumstances: Preflight,
}

impl Muster {
    pub fn new(args: &Args, spec: Spec) -> Result<Self, Failure> {
        let site = &Site { transport: transport(args.site.transport, &spec)?, ..args.site.clone() };
        if !site.device.is_empty() && spec.ports_per_host > Some(1) {
            return Err(Failure::bad_input(
                "the spec's ports_per_host cannot be judged on the one --device; leave out either",
            ));
        }
        let placement = place(site)?;
        placement.follow(site.timeout);
        // Ranks that joined by themselves cannot be started twice, and sockets need no adapter.
        let visits = !placement.is_joined() && site.transport != TransportName::Tcp;
        let visit = Visit { root: None, live: false, timeout: site.timeout };
        let wishes = |host: &str| wants(site, site.transport, host);
        let (examined, mut checks) =
            if visits { doctor::examine(&placement, &visit, wishes)? } else { Default::default() };
        let (mut crew, unreached) = start(site, &placement, &examined)?;
        if !visits && crew.transport != TransportName::Tcp {
            checks = check_inventories(site, &crew);
        }
        let names = match placement.is_joined() {
            true => Vec::from_iter(crew.hosts.iter().map(|host| host.name.clone())),
            false => Vec::from_iter(placement.hosts().map(str::to_owned)),
        };
        check_count(names.len())?;
        let mut circumstances =
            Preflight { checks, notes: crew.notes.clone(), problems: Vec::new() };
        let layout = lay_out(site, &crew, names, &spec, &mut circumstances);
        let roster = Roster::new(&layout, &mut crew, &unreached)?;
        if chooses_device(crew.transport) {
            let ranks = Vec::from_iter(roster.ranks.values().copied());
            circumstances.notes.extend(opening::open(&mut crew, &ranks)?);
        }
        let plan = Plan {
            layout,
            spec,
            transport: crew.transport.to_string(),
            quick: args.quick,
            duration: args.duration,
            soak: args.soak.unwrap_or_default(),
            oversubscribed: crew.is_crowded(),
            try_relaxed_ordering: crew.transport == TransportName::Rc
                && !site.verbs.relaxed_ordering,
        };
        Ok(Self { plan, crew, roster, circumstances })
    }
}

fn transport(named: TransportName, spec: &Spec) -> Result<TransportName, Failure> {
    let required =
        spec.transport.as_ref().and_then(|name| TransportName::from_str(name, true).ok());
    match (named, required) {
        (TransportName::Ud | TransportName::Shm, _) => Err(Failure::bad_input(format_args!(
            "accept needs a reliable transport between hosts, which {named} is not; use rc, psm2, ofi or tcp"
        ))),
        (TransportName::Auto, Some(required)) => Ok(required),
        (_, Some(required)) if required != named => Err(Failure::bad_input(format_args!(
            "the spec requires {required}, but --transport is {named}"
        ))),
        _ => Ok(named),
    }
}

fn place(site: &Site) -> Result<Placement, Failure> {
    let placement = site.hosts.resolve(DefaultRanks::OnePerHost)?;
    site.check(&placement)?;
    if placement.is_joined() {
        return Ok(placement);
    }
    match placement.size() {
        _ if site.hosts.ranks.or(site.hosts.ppn).is_some() => Err(Failure::bad_input(
            "accept starts a rank for each port by itself; leave out --ranks and --ppn",
        )),
        ..2 => Err(Failure::bad_input(
            "accept needs at least two hosts; name them with --hosts or --hostfile",
        )),
        hosts => check_count(hosts).map(|()| placement),
    }
}

fn check_count(hosts: usize) -> Result<(), Failure> {
    if hosts <= MOST_HOSTS {
        return Ok(());
    }
    Err(Failure::bad_input(format_args!(
        "accept tests up to {MOST_HOSTS} hosts at a time, not {hosts}; split them into overlapping runs"
    )))
}

/// Whether the transport finds its own way, by devices that the inventory does not know.
fn chooses_device(transport: TransportName) -> bool {
    matches!(transport, TransportName::Tcp | TransportName::Ofi)
}

fn wants(site: &Site, transport: TransportName, host: &str) -> Requirements {
    // An option such as --provider settles the transport before any host is seen.
    let implied = site.implied_transport().filter(|_| transport == TransportName::Auto);
    let transport = implied.map_or(transport, |(implied, _)| implied);
    let device = PerHost::get(&site.device, host).filter(|_| !chooses_device(transport));
    Requirements {
        gid_index: PerHost::get(&site.verbs.gid_index, host).copied(),
        pkey: site.verbs.config(None).pkey,
        ..doctor::wants(transport, device)
    }
}

/// Starts as many ranks on each host as any host has ports.
fn start(
    site: &Site,
    placement: &Placement,
    examined: &[Host],
) -> Result<(Crew, Vec<HostFailure>), Failure> {
    let ports = examined.iter().map(|host| host.requirements.ports(&host.inventory).len()).max();
    let placement = match ports {
        Some(2..) => {
            Where { ppn: ports, ..site.hosts.clone() }.resolve(DefaultRanks::OnePerHost)?
        }
        _ => placement.clone(),
    };
    let (job, unreached) = Job::start_tolerant(&placement, "accept", site.timeout)?;
    site.check_joined(&placement, &job)?;
    if job.ranks().iter().all(|rank| rank.identity == job.ranks()[0].identity) {
        return Err(match unreached.is_empty() {
            true => Failure::bad_input("all ranks are on one host, and accept needs at least two"),
            false => LaunchError::Hosts(unreached).into(),
        });
    }
    let crew = Crew::muster(site, job, false, true)?;
    if site.transport == TransportName::Auto && crew.transport == TransportName::Tcp {
        return Err(Failure::incomplete(
            "no host has RDMA hardware, so there is no fabric to accept. `fabbench doctor` on these hosts \
             shows the details. To test sockets instead, pass --transport tcp",
        ));
    }
    Ok((crew, unreached))
}

fn check_inventories(site: &Site, crew: &Crew) -> Vec<Check> {
    diagnose(&Vec::from_iter(crew.hosts.iter().map(|host| Host {
        requirements: wants(site, crew.transport, &host.name),
        ..Host::new(&host.name, host.inventory.clone())
    })))
}

fn lay_out(
    site: &Site,
    crew: &Crew,
    names: Vec<String>,
    spec: &Spec,
    said: &mut Preflight,
) -> Layout {
    let several = crew.hosts.iter().find(|host| host.inventory.usable_ports().len() > 1);
    match (crew.transport, several) {
        (TransportName::Ofi, Some(host)) if site.device.is_empty() => said.problems.push(format!(
            "{} has several ports, of which libfabric uses one; test each with --device",
            host.name
        )),
        (TransportName::Tcp, _) => {
            said.notes.push("this tests sockets, and no RDMA adapter".to_owned())
        }
        _ => {}
    }
    if crew.transport == TransportName::Ofi {
        said.notes.push("with ofi, no error counters are read".to_owned());
    }
    if chooses_device(crew.transport) {
        return Layout::plain(names);
    }
    let inventories: HashMap<&str, _> =
        crew.hosts.iter().map(|host| (&*host.name, &host.inventory)).collect();
    let known = |name: &str| Some((*inventories.get(name)?, wants(site, crew.transport, name)));
    let mtu = site.verbs.config(None).mtu.map(|mtu| mtu as u32);
    let layout = Layout::find(names, known, mtu, spec.rate_gbps);
    let emulated = layout.hosts.iter().enumerate().filter(|(host, name)| {
        layout
            .ports_of(*host)
            .any(|(_, port)| inventories[name.as_str()].devices[&port.device].software)
    });
    let emulated = text::some_of(emulated.map(|(_, name)| name), 4);
    if !emulated.is_empty() {
        said.notes.push(format!("software devices on {emulated}: these figures are emulated and say nothing about an adapter"));
    }
    layout
}

impl Roster {
    /// Gives each port a rank, and pins it near that port.
    fn new(layout: &Layout, crew: &mut Crew, unreached: &[HostFailure]) -> Result<Self, Failure> {
        let mut roster = Self::default();
        for (host, name) in layout.hosts.iter().enumerate() {
            if let Some(HostFailure { phase, cause, remedy, .. }) =
                unreached.iter().find(|lost| lost.host == *name)
            {
                roster.absent.push((host, format!("unreachable while {phase}: {cause}. {remedy}")));
                continue;
            }
            let Some(ranks) =
                crew.hosts.iter().find(|host| host.name == *name).map(|host| host.ranks.clone())
            else {
                return Err(Failure::bad_input(format_args!(
                    "{name} is a second name of another host in the list; name each host once"
                )));
            };
            for (index, (rail, port)) in layout.ports_of(host).enumerate() {
                let &rank = ranks.get(index).ok_or_else(|| {
                    Failure::bad_input(format_args!(
                        "{name} has more ports than ranks; start a rank for each port, or name one with --device"
                    ))
                })?;
                if !port.device.is_empty() {
                    crew.assign(
                        rank,
                        Device { name: port.device.clone(), port: Some(port.number) },
                    );
                }
                roster.ranks.insert((host, rail), rank);
            }
        }
        crew.seat(&Vec::from_iter(roster.ranks.values().copied()))?;
        Ok(roster)
    }
}
