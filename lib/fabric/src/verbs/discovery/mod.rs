//! Finds the port and the addresses that really lead to a rank's peers.
//!
//! Names and addresses cannot tell a compute fabric from a storage network, or a routed VLAN from
//! one that leads nowhere. So the candidates are ranked, and a datagram each way proves one.
//!
//! A rank tries only one partner: its nearest lower peer on another host, or else its nearest higher
//! one. It then takes a port that reaches the ports that its lower partners took. So the probes grow
//! with the ranks and not with their pairs, and connected ranks end up on one network.

mod candidates;
mod probe;
mod trial;

use super::{Config, Network, Path, Port, ports};
use crate::error::listed;
use crate::mailbox::partners;
use crate::{Error, ErrorKind, Mailbox, Result, allgather, receive_mail, send_mail};
use candidates::{Candidate, Offered, candidates, classify};
use std::collections::{BTreeMap, BTreeSet};
use trial::{Goal, Trial};

/// The most paths that a message lists.
const SHOWN: usize = 4;

/// This rank's port, and its path to each peer.
pub(super) struct Routes {
    pub(super) port: Port,
    pub(super) paths: BTreeMap<usize, Path>,
    /// Which better-ranked paths did not answer, if any.
    pub(super) note: Option<String>,
}

/// The pairs of a local and a remote port that carry a datagram each way, best first.
///
/// `peer` must make the same call. Ports without datagrams, as on iWARP, count as reaching each other.
pub fn reachable_ports(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    peer: usize,
) -> Result<Vec<(Port, Port)>> {
    let mine = classify(Port::candidates(&ports()?, config)?);
    let trial = trial::run(config, mailbox, &mine, &[peer], Goal::AllPorts)?.remove(0);
    let mut seen = BTreeSet::new();
    let working = trial.working.iter().map(|&index| &trial.candidates[index]);
    let pairs = working.filter(|way| seen.insert((way.own, way.far)));
    Ok(pairs.map(|way| (mine[way.own].port.clone(), trial.theirs[way.far].port.clone())).collect())
}

/// Chooses this rank's port, then a path to the port that each peer chose.
pub(super) fn discover(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    peers: &[usize],
) -> Result<Routes> {
    let rank = mailbox.rank();
    let peers = Vec::from_iter(BTreeSet::from_iter(peers.iter().copied()));
    let offer = classify(Port::candidates(&ports()?, config)?);
    let offers = allgather(mailbox, &peers, &offer)?;
    let in_doubt =
        peers.iter().zip(&offers).filter(|(_, theirs)| needs_trial(config, &offer, theirs));
    let partners = partners(mailbox, &Vec::from_iter(in_doubt.map(|(&peer, _)| peer)))?;
    let mine = compatible(offer, &offers)?;

    let mut trials = Vec::new();
    let mut note = None;
    let port = if partners.is_empty() {
        let first = offers.first().map(|theirs| candidates(&mine, theirs, rank < peers[0]));
        mine[first.map_or(0, |ways| ways[0].own)].port.clone()
    } else {
        trials = trial::run(config, mailbox, &mine, &partners, Goal::Fastest)?;
        trials.iter().try_for_each(|trial| check_answered(&mine, trial))?;
        note = passed_over(&mine, &trials[0]);
        let own = agree(mailbox, &mine, &mut trials)?;
        with_proven_gids(&mine, own, &trials)
    };

    let chosen = allgather(mailbox, &peers, &port)?;
    let path = |(&peer, theirs): (&usize, &Port)| {
        let trial = trials.iter().find(|trial| trial.peer == peer);
        let proven = trial.and_then(|trial| {
            let joins = |way: &&Candidate| {
                is_same(&mine[way.own].port, &port) && is_same(&trial.theirs[way.far].port, theirs)
            };
            trial.fastest().find(joins).map(|way| way.path.clone())
        });
        let mut path = proven.map_or_else(|| Path::between(&port, theirs, rank < peer), Ok)?;
        path.set_class_of_service(config);
        Ok((peer, path))
    };
    let paths = peers.iter().zip(&chosen).map(path).collect::<Result<_>>()?;
    Ok(Routes { port, paths, note })
}

fn is_same(one: &Port, other: &Port) -> bool {
    (&one.device, one.number) == (&other.device, other.number)
}

/// There is nothing to find out within a host, or between two lone ports, unless RoCE addresses must
/// be chosen. rdma_cm takes those from the route.
fn needs_trial(config: &Config, mine: &[Offered], theirs: &[Offered]) -> bool {
    let is_same_host = mine.iter().any(|one| theirs.iter().any(|other| one.port == other.port));
    let is_certain = |offer: &[Offered]| matches!(offer, [only] if config.rdma_cm || only.port.network != Network::Roce);
    !(is_same_host || is_certain(mine) && is_certain(theirs))
}

/// The ports that could reach a port of every peer, going by their kinds and addresses.
fn compatible(mut mine: Vec<Offered>, offers: &[Vec<Offered>]) -> Result<Vec<Offered>> {
    for theirs in offers {
        let mismatch = Path::between(&mine[0].port, &theirs[0].port, true).err();
        mine.retain(|own| {
            theirs.iter().any(|far| Path::between(&own.port, &far.port, true).is_ok())
        });
        if let Some(error) = mismatch.filter(|_| mine.is_empty()) {
            return Err(error);
        }
    }
    Ok(mine)
}

/// Takes the best port that reaches every partner: lower ones at the port that they took.
fn agree(mailbox: &mut dyn Mailbox, mine: &[Offered], trials: &mut [Trial]) -> Result<usize> {
    let rank = mailbox.rank();
    for trial in trials.iter_mut().filter(|trial| trial.peer < rank) {
        let taken: usize = receive_mail(mailbox, trial.peer)?;
        trial.working.retain(|&index| trial.candidates[index].far == taken);
    }
    let reaches_all = |own: &usize| trials.iter().all(|t| t.fastest().any(|way| way.own == *own));
    let Some(own) = trials[0].fastest().map(|way| way.own).find(reaches_all) else {
        let through = |trial: &Trial| {
            let ports = BTreeSet::from_iter(trial.fastest().map(|way| way.own));
            let ports = listed(ports.into_iter().map(|own| &mine[own].port));
            format!("rank {} is reached through {ports}", trial.peer)
        };
        let reached = Vec::from_iter(trials.iter().take(SHOWN).map(through)).join("; ");
        let cause = format!("no single port reaches every peer of this rank: {reached}");
        return Err(Error::new(ErrorKind::Connect, cause).advise(
            "A rank uses one port for all its peers, so hosts that are cabled without a switch \
             can only be measured in pairs, with `fabbench p2p`",
        ));
    };
    for trial in trials.iter().filter(|trial| trial.peer > rank) {
        send_mail(mailbox, trial.peer, &own)?;
    }
    Ok(own)
}

/// The port without the RoCE addresses that led nowhere, so that no other peer is given them.
fn with_proven_gids(mine: &[Offered], own: usize, trials: &[Trial]) -> Port {
    let mut port = mine[own].port.clone();
    if port.network == Network::Roce {
        let ways = trials.iter().flat_map(Trial::fastest).filter(|way| way.own == own);
        let proven = BTreeSet::from_iter(ways.filter_map(|way| Some(way.path.gids?.0.index)));
        port.gids.retain(|gid| proven.contains(&gid.index));
    }
    port
}

/// A port may replace one of its own speed, but never a faster one.
fn check_answered(mine: &[Offered], trial: &Trial) -> Result<()> {
    if trial.fastest().next().is_some() {
        return Ok(());
    }
    let Some(best) = trial.candidates.first() else {
        // The peer left out the ports that suit this rank, as they do not suit its other peers.
        return Path::between(&mine[0].port, &trial.theirs[0].port, true).map(drop);
    };
    let fastest = trial.candidates.iter().filter(|way| way.speed == best.speed);
    let why = trial.error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
    let (peer, tried) = (trial.peer, describe(mine, trial, fastest));
    let cause = format!("cannot reach rank {peer}: a test message did not arrive on {tried}{why}");
    Err(match trial.working.first().map(|&index| &trial.candidates[index]) {
        Some(slower) => {
            let answers = describe(mine, trial, [slower]);
            let (own, far) = (&mine[slower.own].port, &trial.theirs[slower.far].port);
            let device = match is_same(own, far) {
                true => format!("--device {own}"),
                false => format!("--device THIS_HOST={own},PEER_HOST={far}"),
            };
            Error::new(ErrorKind::Connect, format_args!("{cause}; only the slower {answers} works"))
                .advise(format_args!(
                    "Check the faster ports' cables and routes, or pass `{device}` to measure the \
                     slower port"
                ))
        }
        None => Error::new(ErrorKind::Connect, cause).advise(match best.path.gids {
            Some(_) if mine[best.own].port.network == Network::Roce => {
                "Check the cables, VLANs and routes, and that UDP port 4791 is open. Two \
                 interfaces of a host in one subnet need arp_ignore=1 and routes by source address"
            }
            _ => "Check that both hosts are cabled to one fabric",
        }),
    })
}

fn passed_over(mine: &[Offered], trial: &Trial) -> Option<String> {
    let first = *trial.working.first().filter(|&&index| index > 0)?;
    let silent = describe(mine, trial, &trial.candidates[..first]);
    Some(format!("A test message did not arrive on {silent}, so another path is used."))
}

/// As `mlx5_0:1 (10.0.0.1) to mlx5_1:1 (10.0.1.1) at 400 Gb/s`.
fn describe<'a>(
    mine: &[Offered],
    trial: &Trial,
    ways: impl IntoIterator<Item = &'a Candidate>,
) -> String {
    let one = |way: &Candidate| {
        let (own, far) = (&mine[way.own].port, &trial.theirs[way.far].port);
        let rate = way.speed.1.map(|bits| format!(" at {} Gb/s", bits / 1_000_000_000));
        let rate = rate.unwrap_or_default();
        match way.path.gids.filter(|_| own.network == Network::Roce) {
            Some((from, to)) => format!("{own} ({}) to {far} ({}){rate}", from.ip(), to.ip()),
            None => format!("{own} to {far}{rate}"),
        }
    };
    let mut ways = ways.into_iter();
    let shown = listed(ways.by_ref().take(SHOWN).map(one));
    match ways.count() {
        0 => shown,
        more => format!("{shown} and {more} more paths"),
    }
}
