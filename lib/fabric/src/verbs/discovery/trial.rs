//! Tries the candidates to a few peers, in rounds that both ends go through together.

use super::candidates::{Candidate, Offered, candidates};
use super::probe::{POLL_INTERVAL, Probe, Prober, send_all};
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
}

/// Each round, with how long it waits once the peer has sent everything. A healthy fabric needs only
/// the first, which ends as soon as its probes arrive.
const ROUNDS: [(Scope, Duration); 3] = [
    (Scope::First, Duration::from_millis(200)),
    (Scope::Fastest, Duration::from_millis(300)),
    (Scope::All, Duration::from_millis(1200)),
];

/// What is known of the ways to one peer. Both ends know the same.
pub(super) struct Trial {
    pub(super) peer: usize,
    pub(super) theirs: Vec<Offered>,
    pub(super) candidates: Vec<Candidate>,
    /// The candidates that carried a probe each way, and those that cannot be tried.
    pub(super) working: BTreeSet<usize>,
    /// Why this end could not send a probe, if it could not.
    pub(super) error: Option<String>,
    greeting: Greeting,
}

/// What each end tells the other before the first round.
#[derive(Serialize, Deserialize)]
struct Greeting {
    /// For each port, where it receives probes and in which partition. iWARP has no datagrams.
    receivers: Vec<Option<(Endpoint, u16)>>,
    /// The number of the first candidate's probe.
    first_number: u32,
    /// Whether any one path will do, as it need not suit other peers too.
    has_one_trial: bool,
}

impl Trial {
    /// The working candidates that are as fast as any, best first.
    pub(super) fn fastest(&self) -> impl Iterator<Item = &Candidate> {
        let working = self.working.iter().map(|&index| &self.candidates[index]);
        working.filter(|candidate| candidate.speed == self.candidates[0].speed)
    }

    /// The candidates to try in a round; none once the goal is reached.
    fn pending(&self, goal: Goal, scope: Scope, has_one_trial: bool) -> Vec<usize> {
        let working = || self.working.iter().map(|&index| &self.candidates[index]);
        let is_wanted = |(index, candidate): &(usize, &Candidate)| match (goal, scope) {
            _ if self.working.contains(index) => false,
            (Goal::AllPorts, Scope::First) => false,
            (Goal::AllPorts, Scope::Fastest) => true,
            (Goal::AllPorts, Scope::All) => {
                !working().any(|c| c.own == candidate.own)
                    || !working().any(|c| c.far == candidate.far)
            }
            (Goal::Fastest, Scope::First) => {
                *index == 0 && has_one_trial && self.greeting.has_one_trial
            }
            (Goal::Fastest, Scope::Fastest) => candidate.speed == self.candidates[0].speed,
            (Goal::Fastest, Scope::All) => true,
        };
        let is_first_round = matches!(scope, Scope::First);
        if goal == Goal::Fastest && !is_first_round && self.fastest().next().is_some() {
            return Vec::new();
        }
        self.candidates.iter().enumerate().filter(is_wanted).map(|(index, _)| index).collect()
    }
}

/// Tries the ways from `mine` to each of `peers`, which must all make the same call.
pub(super) fn run(
    config: &Config,
    mailbox: &mut dyn Mailbox,
    mine: &[Offered],
    peers: &[usize],
    goal: Goal,
) -> Result<Vec<Trial>> {
    let rank = mailbox.rank();
    let offers = exchange(mailbox, peers, |_| mine.to_vec())?;
    let ways = |(theirs, &peer): (&Vec<Offered>, &usize)| {
        let mut ways = candidates(mine, theirs, rank < peer);
        ways.iter_mut().for_each(|way| way.path.set_class_of_service(config));
        ways
    };
    let lists: Vec<_> = offers.iter().zip(peers).map(ways).collect();
    let mut receivers = open_receivers(mine, &lists);
    let addresses = Vec::from_iter(
        receivers.iter().map(|one| one.as_ref().map(|(prober, key)| (prober.endpoint(), *key))),
    );
    let has_one_trial = peers.len() == 1;
    let greetings = exchange(mailbox, peers, |link| Greeting {
        receivers: addresses.clone(),
        first_number: first_number(link),
        has_one_trial,
    })?;
    let mut trials = Vec::new();
    for (((&peer, theirs), candidates), greeting) in
        peers.iter().zip(offers).zip(lists).zip(greetings)
    {
        let cannot_be_tried = |index: &usize| {
            let Candidate { own, far, path, .. } = &candidates[*index];
            let ends = [addresses[*own], greeting.receivers.get(*far).copied().flatten()];
            !ends.iter().all(|end| end.is_some_and(|(_, key)| key == partition(path)))
        };
        let working = (0..candidates.len()).filter(cannot_be_tried).collect();
        trials.push(Trial { peer, theirs, candidates, working, error: None, greeting });
    }

    let mut arrived = BTreeSet::new();
    for (scope, wait) in ROUNDS {
        let pending = trials.iter().map(|trial| trial.pending(goal, scope, has_one_trial));
        let round: Vec<_> = pending.enumerate().filter(|(_, list)| !list.is_empty()).collect();
        if round.is_empty() {
            continue;
        }
        let error = send(mine, &trials, &round, Instant::now() + mailbox.patience() / 8);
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
        for (place, heard_there) in exchange(mailbox, &peers, heard)?.iter().enumerate() {
            let trial = &mut trials[round[place].0];
            trial.working.extend(heard(place).intersection(heard_there));
            trial.error = trial.error.take().or(error.clone());
        }
    }
    Ok(trials)
}

/// A probe's number holds its trial and its candidate.
fn first_number(link: usize) -> u32 {
    (link as u32) << 12
}

fn partition(path: &Path) -> u16 {
    path.pkey.1 & PARTITION
}

type Receivers = Vec<Option<(Prober, u16)>>;

/// A port that cannot be opened is not tried. If it is chosen, connecting says what is wrong with it.
fn open_receivers(mine: &[Offered], lists: &[Vec<Candidate>]) -> Receivers {
    let open = |(index, Offered { port, .. }): (usize, &Offered)| {
        let ways = Vec::from_iter(lists.iter().flatten().filter(|way| way.own == index));
        let path = &ways.first().filter(|_| port.network != Network::Iwarp)?.path;
        Some((Prober::open(&port.device, path, ways.len()).ok()?, partition(path)))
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
            let device = &mine[own].port.device;
            scope.spawn(move || send_all(device, probes, deadline).map(|e| e.cause().to_owned()))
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
        for (prober, _) in receivers.iter_mut().flatten() {
            // A port that fails here receives nothing more, and so is ruled out.
            let _ = prober.receive(|number| _ = arrived.insert(number));
        }
        if is_last || expected.iter().all(|number| arrived.contains(number)) {
            return;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
