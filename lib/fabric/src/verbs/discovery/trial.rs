//! Tries the candidates to a few peers, in rounds that both ends go through together.

use super::candidates::{Candidate, Offered, candidates};
use super::iwarp;
use super::probe::{POLL_INTERVAL, Probe, Prober, send_all};
use crate::verbs::path::are_near;
use crate::verbs::port::PARTITION;
use crate::verbs::{Config, Endpoint, Network, Path};
use crate::{Mailbox, Result, barrier, exchange};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// What the trial is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// A path at the highest speed that the two hosts have in common.
    Fastest,
    /// Every pair of ports that reach each other.
    AllPorts,
}

/// Which candidates a round tries.
#[derive(Clone, Copy)]
enum Scope {
    First,
    Fastest,
    All,
    /// All once more, if none has answered. With no alternative, a slow network is worth the wait.
    Again,
}

/// Each round, with how long it waits once the peer has sent everything. A healthy fabric needs only
/// the first, which ends as soon as its probes arrive.
const ROUNDS: [(Scope, Duration); 3] = [
    (Scope::First, Duration::from_millis(200)),
    (Scope::Fastest, Duration::from_millis(300)),
    (Scope::All, Duration::from_millis(1200)),
];

/// What is known of the ways to one peer. Both ends know the same.
pub(super) struct Trial<'a> {
    pub(super) peer: usize,
    pub(super) theirs: &'a [Offered],
    pub(super) candidates: Vec<Candidate>,
    /// The candidates that carried a probe each way.
    pub(super) working: BTreeSet<usize>,
    /// Those of which probes can tell nothing.
    pub(super) untried: BTreeSet<usize>,
    /// Why this end could not send a probe, if it could not.
    pub(super) error: Option<String>,
    greeting: Greeting,
    /// Whether both ends have time for another round.
    has_time: bool,
}

/// What each end tells the other before the first round.
#[derive(Serialize, Deserialize)]
struct Greeting {
    /// For each port, where it receives probes and in which partition.
    receivers: Vec<Option<(Endpoint, u16)>>,
    /// The number of the first candidate's probe.
    first_number: u32,
    /// Whether any one path will do: it need not suit other peers, and no rail was asked for.
    takes_any: bool,
}

impl Trial<'_> {
    /// The working candidates that are as fast as any, best first.
    pub(super) fn proven(&self) -> impl Iterator<Item = &Candidate> {
        self.fastest_of(&self.working)
    }

    /// Those or, if there are none, the ones that could not be tried.
    pub(super) fn usable(&self) -> impl Iterator<Item = &Candidate> {
        self.fastest_of(if self.proven().next().is_some() { &self.working } else { &self.untried })
    }

    fn fastest_of(&self, indexes: &BTreeSet<usize>) -> impl Iterator<Item = &Candidate> {
        let ways = indexes.iter().map(|&index| &self.candidates[index]);
        ways.filter(|candidate| candidate.speed == self.candidates[0].speed)
    }

    fn is_silent(&self) -> bool {
        self.working.is_empty() && self.untried.is_empty()
    }

    /// The candidates to try in a round; none once the goal is reached.
    fn pending(&self, goal: Goal, scope: Scope, takes_any: bool) -> Vec<usize> {
        let working = || self.working.iter().map(|&index| &self.candidates[index]);
        let is_wanted = |(index, candidate): &(usize, &Candidate)| match (goal, scope) {
            _ if self.working.contains(index) || self.untried.contains(index) => false,
            (Goal::AllPorts, Scope::First | Scope::Again) => false,
            (Goal::AllPorts, Scope::Fastest) => true,
            (Goal::AllPorts, Scope::All) => {
                // Addresses of one subnet should reach each other, so they get a second chance too.
                candidate.path.gids.is_some_and(|(own, far)| are_near(&own, &far))
                    || !working().any(|c| c.own == candidate.own)
                    || !working().any(|c| c.far == candidate.far)
            }
            (Goal::Fastest, Scope::First) => *index == 0 && takes_any && self.greeting.takes_any,
            (Goal::Fastest, Scope::Fastest) => candidate.speed == self.candidates[0].speed,
            (Goal::Fastest, Scope::All) => true,
            (Goal::Fastest, Scope::Again) => self.has_time && self.is_silent(),
        };
        if goal == Goal::Fastest && self.proven().next().is_some() {
            return Vec::new();
        }
        self.candidates.iter().enumerate().filter(is_wanted).map(|(index, _)| index).collect()
    }
}

/// Tries the ways from `mine` to the ports of each of `peers`, which must all make the same call.
pub(super) fn run<'a>(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    mine: &[Offered],
    peers: &[(usize, &'a [Offered])],
    goal: Goal,
) -> Result<Vec<Trial<'a>>> {
    if peers.is_empty() {
        return Ok(Vec::new());
    }
    // Half, so that the error comes before anybody's time-out.
    let (rank, give_up) = (mailbox.rank(), Instant::now() + mailbox.patience() / 2);
    let ways = |&(peer, theirs): &(usize, &[Offered])| {
        let mut ways = candidates(mine, theirs, rank < peer)?;
        ways.iter_mut().for_each(|way| way.path.apply_settings(config));
        Ok(ways)
    };
    let lists = peers.iter().map(ways).collect::<Result<Vec<_>>>()?;
    let mut receivers = open_receivers(mine, &lists);
    let addresses = Vec::from_iter(
        receivers.iter().map(|one| one.as_ref().map(|(receiver, key)| (receiver.endpoint(), *key))),
    );
    let takes_any = peers.len() == 1 && config.rail.is_none();
    let ranks = Vec::from_iter(peers.iter().map(|(peer, _)| *peer));
    let greetings = exchange(mailbox, &ranks, |link| Greeting {
        receivers: addresses.clone(),
        first_number: first_number(link),
        takes_any,
    })?;
    let mut trials = Vec::new();
    for ((&(peer, theirs), candidates), greeting) in peers.iter().zip(lists).zip(greetings) {
        let cannot_be_tried = |index: &usize| {
            let Candidate { own, far, path, .. } = &candidates[*index];
            let ends = [addresses[*own], greeting.receivers.get(*far).copied().flatten()];
            !ends.iter().all(|end| end.is_some_and(|(_, key)| key == partition(path)))
        };
        let untried = (0..candidates.len()).filter(cannot_be_tried).collect();
        let (working, error, has_time) = (BTreeSet::new(), None, true);
        trials.push(Trial {
            peer,
            theirs,
            candidates,
            working,
            untried,
            error,
            greeting,
            has_time,
        });
    }

    let mut arrived = BTreeSet::new();
    let mut try_round = |trials: &mut [Trial], (scope, wait): (Scope, Duration)| -> Result<bool> {
        let pending = trials.iter().map(|trial| trial.pending(goal, scope, takes_any));
        let round: Vec<_> = pending.enumerate().filter(|(_, list)| !list.is_empty()).collect();
        if round.is_empty() {
            return Ok(false);
        }
        let error = send(mine, trials, &round, Instant::now() + mailbox.patience() / 8);
        let peers = Vec::from_iter(round.iter().map(|(link, _)| trials[*link].peer));
        barrier(mailbox, &peers)?;
        let number = |link: usize, index: usize| first_number(link) + index as u32;
        let expected = round.iter().flat_map(|(link, list)| list.iter().map(|&i| number(*link, i)));
        receive(&mut receivers, &Vec::from_iter(expected), &mut arrived, Instant::now() + wait);
        let heard = |place: usize| {
            let (link, list) = &round[place];
            BTreeSet::from_iter(
                list.iter().copied().filter(|&i| arrived.contains(&number(*link, i))),
            )
        };
        let has_time = Instant::now() + wait < give_up;
        let reports = exchange(mailbox, &peers, |place| (heard(place), has_time))?;
        for (place, (heard_there, has_time_there)) in reports.iter().enumerate() {
            let trial = &mut trials[round[place].0];
            trial.working.extend(heard(place).intersection(heard_there));
            trial.error = trial.error.take().or(error.clone());
            trial.has_time = has_time && *has_time_there;
        }
        Ok(true)
    };
    let rounds = if config.brief_discovery { &ROUNDS[1..2] } else { &ROUNDS };
    for &round in rounds {
        try_round(&mut trials, round)?;
    }
    // A host's firewall may stop UDP, and yet not iWARP.
    for trial in trials.iter_mut().filter(|trial| trial.working.is_empty()) {
        let is_iwarp = |way: &Candidate| mine[way.own].port.network == Network::Iwarp;
        let ways = (0..).zip(&trial.candidates);
        trial.untried.extend(ways.filter(|(_, way)| is_iwarp(way)).map(|(index, _)| index));
    }
    while !config.brief_discovery && try_round(&mut trials, (Scope::Again, ROUNDS[2].1))? {}
    Ok(trials)
}

/// A probe's number holds its trial and its candidate.
fn first_number(link: usize) -> u32 {
    (link as u32) << 12
}

fn partition(path: &Path) -> u16 {
    path.pkey.1 & PARTITION
}

enum Receiver {
    Verbs(Box<Prober>),
    Iwarp(iwarp::Sockets),
}

impl Receiver {
    fn endpoint(&self) -> Endpoint {
        match self {
            Self::Verbs(prober) => prober.endpoint(),
            Self::Iwarp(sockets) => sockets.endpoint,
        }
    }
}

type Receivers = Vec<Option<(Receiver, u16)>>;

/// A port that cannot be opened is not tried. If it is chosen, connecting says what is wrong with it.
fn open_receivers(mine: &[Offered], lists: &[Vec<Candidate>]) -> Receivers {
    let open = |(index, Offered { port, .. }): (usize, &Offered)| {
        let ways = Vec::from_iter(lists.iter().flatten().filter(|way| way.own == index));
        let path = &ways.first()?.path;
        let receiver = match port.network {
            Network::Iwarp => Receiver::Iwarp(iwarp::Sockets::open(port)?),
            _ => Receiver::Verbs(Prober::open(&port.device, path, ways.len()).ok()?.into()),
        };
        Some((receiver, partition(path)))
    };
    mine.iter().enumerate().map(open).collect()
}

/// Each source address has a thread, so that one that leads nowhere does not hold up the others.
fn send(
    mine: &[Offered],
    trials: &[Trial],
    round: &[(usize, Vec<usize>)],
    deadline: Instant,
) -> Option<String> {
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for (link, list) in round {
        let Trial { candidates, greeting, .. } = &trials[*link];
        for &index in list {
            let Candidate { own, far, path, .. } = &candidates[index];
            let Some((to, _)) = greeting.receivers[*far] else { continue };
            let probe = Probe { path, to, number: greeting.first_number + index as u32 };
            by_source.entry((*own, path.gids.map(|(gid, _)| gid.index))).or_default().push(probe);
        }
    }
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(by_source.iter().map(|(&(own, _), probes)| {
            let port = &mine[own].port;
            scope.spawn(move || {
                let error = match port.network {
                    Network::Iwarp => iwarp::send_all(probes),
                    _ => send_all(&port.device, probes, deadline),
                };
                error.map(|error| error.cause().to_owned())
            })
        }));
        let join = |thread: std::thread::ScopedJoinHandle<Option<String>>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).fold(None, Option::or)
    })
}

fn receive(
    receivers: &mut Receivers,
    expected: &[u32],
    arrived: &mut BTreeSet<u32>,
    deadline: Instant,
) {
    loop {
        // The last poll comes after the deadline, in case this process was not running.
        let is_last = Instant::now() > deadline;
        for (receiver, _) in receivers.iter_mut().flatten() {
            let note = |number| _ = arrived.insert(number);
            match receiver {
                // A port that fails here receives nothing more, and so is ruled out.
                Receiver::Verbs(prober) => _ = prober.receive(note),
                Receiver::Iwarp(sockets) => sockets.receive(note),
            }
        }
        if is_last || expected.iter().all(|number| arrived.contains(number)) {
            return;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
