//! Finds the ports and the addresses that really lead to a rank's peers.
//!
//! Names and addresses cannot tell a compute fabric from a storage network, or a routed VLAN from
//! one that leads nowhere. So the candidates are ranked, and a datagram each way proves one.
//!
//! A rank first tries only one partner: its nearest lower peer on another host, or else its nearest
//! higher one. That shows which [`networks`] its ports are on. Only peers that then seem to share
//! none, as in a ring without a switch, try each other too. So behind switches the probes grow with
//! the ranks, and not with their pairs.

mod candidates;
mod explain;
mod iwarp;
mod networks;
mod probe;
mod trial;

use super::handle::unsupported;
use super::{Config, Network, Path, Port, ports};
use crate::mailbox::partners;
use crate::memory::MAX_PORTS;
use crate::{Mailbox, Result, allgather};
use candidates::{Candidate, Offered, candidates, classify};
use networks::Position;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use trial::Goal;

/// One of this rank's ports, and its path to each peer that it serves.
pub(super) struct Route {
    pub(super) port: Port,
    pub(super) paths: BTreeMap<usize, Path>,
}

/// The pairs of a local and a remote port that carry a datagram each way, best first.
///
/// `peer` must make the same call. Ports that cannot be tried count as reaching each other.
pub fn reachable_ports(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    peer: usize,
) -> Result<Vec<(Port, Port)>> {
    let mine = offer(config)?;
    let theirs = allgather(mailbox, &[peer], &mine)?.remove(0);
    let trial = trial::run(config, mailbox, &mine, &[(peer, &theirs)], Goal::AllPorts)?.remove(0);
    let mut seen = BTreeSet::new();
    let ways = trial.working.union(&trial.untried).map(|&index| &trial.candidates[index]);
    let pairs = ways.filter(|way| seen.insert((way.own, way.far)));
    Ok(pairs.map(|way| (mine[way.own].port.clone(), theirs[way.far].port.clone())).collect())
}

/// Chooses a path to each peer. Returns the ports that they take, the most used first and never
/// none, and a note on any better-ranked paths that did not answer.
pub(super) fn discover(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
) -> Result<(Vec<Route>, Option<String>)> {
    let rank = mailbox.rank();
    let peers = Vec::from_iter(BTreeSet::from_iter(peers.iter().copied()));
    let mine = offer(config)?;
    let offers = BTreeMap::from_iter(peers.iter().copied().zip(allgather(mailbox, &peers, &mine)?));
    let try_peers = |mailbox: &mut dyn Mailbox, peers: &[usize]| {
        let peers = Vec::from_iter(peers.iter().map(|peer| (*peer, &offers[peer][..])));
        let trials = trial::run(config, mailbox, &mine, &peers, Goal::Fastest)?;
        trials.iter().try_for_each(|trial| explain::check_answered(&mine, trial)).map(|()| trials)
    };

    let in_doubt = peers.iter().copied().filter(|peer| needs_trial(config, &mine, &offers[peer]));
    let partners = partners(mailbox, &Vec::from_iter(in_doubt))?;
    let trials = try_peers(mailbox, &partners)?;
    let note = trials.first().and_then(|trial| explain::passed_over(&mine, trial));
    let own = Position::find(config, mailbox, &mine, &trials)?;
    let positions = BTreeMap::from_iter(peers.iter().zip(allgather(mailbox, &peers, &own)?));

    let mut ways = BTreeMap::new();
    let mut choose = |peer: usize, usable: &mut dyn Iterator<Item = &Candidate>| {
        let best = own.best_way(&positions[&peer], usable, rank < peer);
        best.map(|way| ways.insert(peer, way.clone())).is_some()
    };
    let mut unknown = Vec::new();
    for (&peer, theirs) in offers.iter().filter(|(peer, _)| !partners.contains(peer)) {
        let all = candidates(&mine, theirs, rank < peer)?;
        let fastest = || all.iter().filter(|way| way.speed == all[0].speed);
        let mut joined = fastest().filter(|way| {
            own.shares_network(&positions[&peer], way) || mine[way.own].port == theirs[way.far].port
        });
        if !choose(peer, &mut joined)
            && (needs_trial(config, &mine, theirs) || !choose(peer, &mut fastest()))
        {
            unknown.push(peer);
        }
    }
    for trial in trials.iter().chain(&try_peers(mailbox, &unknown)?) {
        choose(trial.peer, &mut trial.usable());
    }
    Ok((routes(config, &mine, ways)?, note))
}

fn offer(config: &Config) -> Result<Vec<Offered>> {
    let mut ports = Port::candidates(&ports()?, config)?;
    ports.iter_mut().filter(|port| port.network == Network::Iwarp).for_each(iwarp::set_addresses);
    Ok(classify(ports))
}

/// There is nothing to find out within a host, or between two lone ports, unless addresses must be
/// chosen. On RoCE, rdma_cm takes those from the route.
fn needs_trial(config: &Config, mine: &[Offered], theirs: &[Offered]) -> bool {
    let is_same_host = mine.iter().any(|one| theirs.iter().any(|other| one.port == other.port));
    let is_certain = |offer: &[Offered]| match offer {
        [Offered { port, .. }] => match port.network {
            Network::InfiniBand => true,
            Network::Roce => config.rdma_cm,
            Network::Iwarp => port.gids.len() < 2,
        },
        _ => false,
    };
    !(is_same_host || is_certain(mine) && is_certain(theirs))
}

/// Groups the ways to the peers by this rank's port.
fn routes(
    config: &Config,
    mine: &[Offered],
    ways: BTreeMap<usize, Candidate>,
) -> Result<Vec<Route>> {
    let unused = |offered: &Offered| Route { port: offered.port.clone(), paths: BTreeMap::new() };
    let mut routes = Vec::from_iter(mine.iter().map(unused));
    for (peer, Candidate { own, mut path, .. }) in ways {
        path.apply_settings(config);
        routes[own].paths.insert(peer, path);
    }
    routes.sort_by_key(|route| Reverse(route.paths.len()));
    routes.truncate(routes.partition_point(|route| !route.paths.is_empty()).max(1));
    if routes.len() > MAX_PORTS {
        let cause =
            format!("its peers need {} ports, and a rank can use {MAX_PORTS}", routes.len());
        return Err(unsupported(cause).advise("Name fewer with --device"));
    }
    Ok(routes)
}
