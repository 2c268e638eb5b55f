//! The launcher's event loop: it sends requests to groups of ranks, and waits for their replies.

use super::watchdog::{PINGS_PER_TIMEOUT, Watchdog};
use super::{Fault, FaultKind, KEEP_ALIVE, Phase};
use crate::exit::{Failure, FailureKind};
use crate::protocol::{Call, Order, RankError, Reply, Report};
use fabbench_fabric::ErrorKind;
use fabbench_launch::{Event, HostFailure, Job, Placement, RankInfo};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// A rank's death often shows first as an error in its peer. This is how long the news may lag.
const FIRST_CAUSE_LAG: Duration = Duration::from_secs(1);
/// How long agents get to say what their stalled ranks have printed.
const QUOTING_TIME: Duration = Duration::from_millis(250);
/// A rank that is connecting notices a cancellation only when its own deadlines have passed.
const TIMEOUTS_TO_CANCEL: u32 = 3;
/// The most ranks that a message names besides the first.
const MOST_NAMED: usize = 4;

/// Each request, beside the ranks that get it. It crosses each host's connection once.
pub type Requests<C> = Vec<(Vec<usize>, C)>;
/// Each rank's reply, in the order of the requests.
pub type Replies<C> = Vec<(usize, <C as Call>::Reply)>;

/// A request of its own for each rank.
pub fn each<C>(requests: impl IntoIterator<Item = (usize, C)>) -> Requests<C> {
    requests.into_iter().map(|(rank, request)| (vec![rank], request)).collect()
}

/// What happens when a host cannot be reached, or a group of ranks has a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFault {
    /// The job ends with that failure.
    Abort,
    /// The others go on. The group's remaining ranks disconnect, and can take new requests.
    Continue,
}

/// The launcher's end of a running job. Dropping it ends the ranks.
pub struct Launcher {
    processes: Job,
    pub timeout: Duration,
    /// The hosts on which no rank started.
    pub unreached: Vec<HostFailure>,
    /// The ranks that have ended or stopped answering.
    pub lost: BTreeMap<usize, Fault>,
    /// Whether the ranks are inside an MPI library, which may end them.
    in_mpi: bool,
    pinged: Instant,
    requests_sent: u64,
}

/// Ranks that work on a request together, and so fail together.
struct Group {
    phase: Phase,
    ranks: Vec<usize>,
    replies: HashMap<usize, Reply>,
    /// Waits for the replies or, after a fault, until each rank has cancelled.
    watchdog: Watchdog,
    fault: Option<(Fault, Instant)>,
    /// The ranks that have reported an error.
    failed: Vec<usize>,
    on_fault: OnFault,
}

impl Launcher {
    /// Starts the ranks. `command` shows in their command lines.
    pub fn start(
        placement: &Placement,
        command: &str,
        timeout: Duration,
        on_fault: OnFault,
    ) -> Result<Self, Failure> {
        let (mut processes, unreached) = match on_fault {
            OnFault::Abort => (Job::start(placement, command, timeout)?, Vec::new()),
            OnFault::Continue => Job::start_tolerant(placement, command, timeout)?,
        };
        processes.broadcast(&Order::Begin(timeout))?;
        let (lost, pinged) = (BTreeMap::new(), Instant::now());
        Ok(Self { processes, timeout, unreached, lost, in_mpi: false, pinged, requests_sent: 0 })
    }

    /// Starts more ranks, until each host has `per_host`.
    pub fn add_ranks(&mut self, per_host: usize) -> Result<(), Failure> {
        let added = Vec::from_iter(self.processes.add_ranks(per_host)?);
        self.send(&added, &Order::Begin(self.timeout))
    }

    pub fn hold_joined(&mut self, hold: bool) -> Result<(), Failure> {
        self.in_mpi = hold;
        self.processes.hold_joined(hold).map_err(Failure::incomplete)
    }

    pub fn ranks(&self) -> &[RankInfo] {
        self.processes.ranks()
    }

    /// Sends an order that has no reply.
    pub fn send(&mut self, ranks: &[usize], order: &Order) -> Result<(), Failure> {
        Ok(self.processes.multicast(ranks, order)?)
    }

    /// Asks one group, whose fault ends the job.
    pub fn ask<C: Call>(
        &mut self,
        phase: Phase,
        requests: Requests<C>,
    ) -> Result<Replies<C>, Failure> {
        Ok(self.ask_groups([(phase, requests)], OnFault::Abort)?.remove(0)?)
    }

    /// Asks ranks that each work alone. One rank's fault leaves the others going.
    pub fn ask_separately<C: Call>(
        &mut self,
        phase: &Phase,
        requests: impl IntoIterator<Item = (usize, C)>,
    ) -> Result<BTreeMap<usize, Result<C::Reply, Fault>>, Failure> {
        let requests = each(requests);
        let ranks = Vec::from_iter(requests.iter().map(|(ranks, _)| ranks[0]));
        let groups = requests.into_iter().map(|request| (phase.clone(), vec![request]));
        let results = self.ask_groups(groups, OnFault::Continue)?.into_iter();
        Ok(ranks.into_iter().zip(results.map(|result| Ok(result?.remove(0).1))).collect())
    }

    /// Asks groups that have no rank in common, all at once. Returns a result for each.
    pub fn ask_groups<C: Call>(
        &mut self,
        requests: impl IntoIterator<Item = (Phase, Requests<C>)>,
        on_fault: OnFault,
    ) -> Result<Vec<Result<Replies<C>, Fault>>, Failure> {
        // Requests that end before their first check send no ping, yet idle ranks need some.
        if self.pinged.elapsed() > KEEP_ALIVE {
            self.ping()?;
        }
        self.requests_sent += 1;
        let mut groups = Vec::new();
        for (phase, requests) in requests {
            let ranks = Vec::from_iter(requests.iter().flat_map(|(ranks, _)| ranks).copied());
            let watchdog = Watchdog::new(ranks.iter().copied(), &phase, self.timeout);
            let (replies, fault, failed) = Default::default();
            let mut group = Group { phase, ranks, replies, watchdog, fault, failed, on_fault };
            match group.ranks.iter().find_map(|rank| self.lost.get(rank)) {
                Some(fault) => self.fail(&mut group, fault.clone())?,
                None => requests.into_iter().try_for_each(|(ranks, request)| {
                    self.send(&ranks, &Order::Request(self.requests_sent, request.into()))
                })?,
            }
            groups.push(group);
        }
        self.run_event_loop(&mut groups)?;
        groups.into_iter().map(Group::into_result::<C>).collect()
    }

    fn run_event_loop(&mut self, groups: &mut [Group]) -> Result<(), Failure> {
        let mut group_of = HashMap::new();
        for (index, group) in groups.iter().enumerate() {
            group_of.extend(group.ranks.iter().map(|&rank| (rank, index)));
        }
        let (mut open, mut check) = (BTreeSet::from_iter(0..groups.len()), self.next_check());
        open.retain(|&index| !groups[index].watchdog.pending.is_empty());
        while let Some(&first) = open.first() {
            let changed = match self.processes.next_event(check) {
                Event::Message(rank, report) => {
                    let Some(&index) = group_of.get(&rank) else { continue };
                    self.handle_report(&mut groups[index], rank, report)?;
                    vec![index]
                }
                Event::Lost { rank, cause, output } => {
                    let index = group_of.get(&rank).copied();
                    let group = &mut groups[index.unwrap_or(first)];
                    let (name, doing) = (self.name(rank), &group.phase.doing);
                    let fault = Fault::ended(&name, doing, &cause, &output, self.in_mpi);
                    let concerned = index.is_some() || group.on_fault == OnFault::Abort;
                    self.lose(rank, fault, concerned.then_some(group))?;
                    Vec::from_iter(index)
                }
                Event::Interrupted => {
                    let message = format!("interrupted while {}", groups[first].phase.doing);
                    return Err(Failure::new(FailureKind::Interrupted, message));
                }
                Event::TimedOut => {
                    let delay = std::mem::replace(&mut check, self.next_check()).elapsed();
                    self.ping()?;
                    for &index in &open {
                        groups[index].watchdog.discount(delay);
                        self.check_deadlines(&mut groups[index])?;
                    }
                    Vec::from_iter(open.iter().copied())
                }
            };
            for index in changed {
                let (group, done) = (&groups[index], groups[index].watchdog.pending.is_empty());
                if let (Some((fault, since)), OnFault::Abort) = (&group.fault, group.on_fault) {
                    check = check.min(*since + FIRST_CAUSE_LAG);
                    if done || since.elapsed() >= FIRST_CAUSE_LAG {
                        return Err(fault.clone().into());
                    }
                }
                let _ = if done { open.remove(&index) } else { open.insert(index) };
            }
        }
        Ok(())
    }

    fn handle_report(
        &mut self,
        group: &mut Group,
        rank: usize,
        report: Report,
    ) -> Result<(), Failure> {
        match report {
            _ if !group.watchdog.pending.contains_key(&rank) => {}
            Report::Pong { progress, awaiting_mail } => {
                group.watchdog.note_pong(rank, progress, awaiting_mail);
            }
            Report::Reply(_) if group.fault.is_some() => {}
            Report::Reply(reply) => {
                group.watchdog.finish(rank);
                group.replies.insert(rank, reply);
            }
            Report::Failed(error) => {
                group.add_witness(&self.name(rank), Some(&error));
                group.failed.push(rank);
                self.fail(group, Fault::failed(rank, &self.name(rank), &group.phase.doing, error))?;
            }
            Report::Cancelled => {
                if group.ranks.len() == 2 && !group.failed.contains(&rank) {
                    group.add_witness(&self.name(rank), None);
                }
                group.watchdog.finish(rank);
            }
        }
        Ok(())
    }

    fn check_deadlines(&mut self, group: &mut Group) -> Result<(), Failure> {
        let (watchdog, doing) = (&group.watchdog, &group.phase.doing.clone());
        let silent = |(rank, time)| (rank, Fault::silent(&self.name(rank), doing, time));
        let mut lost = Vec::from_iter(watchdog.silent_for(self.timeout).map(silent));
        let time_to_cancel = watchdog.time_limit.max(self.timeout * TIMEOUTS_TO_CANCEL);
        if group.fault.as_ref().is_some_and(|(_, since)| since.elapsed() > time_to_cancel) {
            let stuck = |&rank| (rank, Fault::stuck(&self.name(rank), doing));
            lost.extend(watchdog.pending.keys().map(stuck));
        }
        lost.into_iter().try_for_each(|(rank, fault)| self.lose(rank, fault, Some(group)))?;
        let Watchdog { time_limit, .. } = group.watchdog;
        if !group.watchdog.is_stalled() {
            return Ok(());
        }
        let stuck = group.watchdog.stuck_for(time_limit / 2).take(MOST_NAMED);
        let names = Vec::from_iter(stuck.map(|rank| self.name(rank)));
        self.fail(group, Fault::stalled(&names, doing, time_limit))
    }

    fn lose(
        &mut self,
        rank: usize,
        fault: Fault,
        group: Option<&mut Group>,
    ) -> Result<(), Failure> {
        let fault = self.lost.entry(rank).or_insert(fault).clone();
        // A rank that was only silent must not come back and load the fabric.
        self.send(&[rank], &Order::Cancel)?;
        let Some(group) = group else { return Ok(()) };
        group.watchdog.finish(rank);
        self.fail(group, fault)
    }

    /// Cancels a group's request, also on the ranks that have replied, since they hold links.
    fn fail(&mut self, group: &mut Group, mut fault: Fault) -> Result<(), Failure> {
        let aborts = group.on_fault == OnFault::Abort;
        match (&fault.kind, &mut group.fault) {
            (FaultKind::Lost, _) if aborts => return Err(fault.into()),
            // A rank's death explains whatever its partners reported before the news came.
            (FaultKind::Lost, Some((earlier, _))) => *earlier = fault,
            (_, Some(_)) => {}
            (_, None) => {
                if aborts {
                    self.abort_unless_news_may_follow(group, &mut fault)?;
                }
                let mut living = group.ranks.clone();
                living.retain(|rank| !self.lost.contains_key(rank));
                self.send(&living, &Order::Cancel)?;
                group.watchdog = Watchdog::new(living.into_iter(), &group.phase, self.timeout);
                group.fault = Some((fault, Instant::now()));
            }
        }
        Ok(())
    }

    /// Only an error in a transfer or a connection can have its first cause in another rank.
    fn abort_unless_news_may_follow(
        &mut self,
        group: &Group,
        fault: &mut Fault,
    ) -> Result<(), Failure> {
        // A rank that has missed several pings explains its peers' troubles.
        let mut quiet = group.watchdog.silent_for(self.timeout / 2);
        if let Some((rank, time)) = quiet.find(|(rank, _)| !group.failed.contains(rank)) {
            return Err(Fault::silent(&self.name(rank), &group.phase.doing, time).into());
        }
        match fault.error() {
            Some(error) if !error.is_refusal() => return Ok(()),
            Some(_) => {}
            None => {
                let deadline = Instant::now() + QUOTING_TIME;
                let mut outputs = (group.watchdog.pending.keys())
                    .map(|&rank| (rank, self.processes.last_output(rank, deadline)));
                if let Some((rank, output)) = outputs.find(|(_, text)| !text.trim().is_empty()) {
                    fault.quote(&self.name(rank), output.trim());
                }
            }
        }
        Err(fault.clone().into())
    }

    fn ping(&mut self) -> Result<(), Failure> {
        self.pinged = Instant::now();
        Ok(self.processes.broadcast(&Order::Ping)?)
    }

    fn next_check(&self) -> Instant {
        Instant::now() + (self.timeout / PINGS_PER_TIMEOUT).min(KEEP_ALIVE)
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.ranks()[rank].host)
    }
}

impl Group {
    /// One end's error in a transfer is often explained by what the other end saw.
    fn add_witness(&mut self, name: &str, error: Option<&RankError>) {
        if let Some((fault, _)) = &mut self.fault
            && fault.error().is_some_and(|first| first.kind == ErrorKind::Transfer)
            && self.failed.len() < MOST_NAMED
        {
            fault.add_witness(name, error);
        }
    }

    fn into_result<C: Call>(mut self) -> Result<Result<Replies<C>, Fault>, Failure> {
        if let Some((fault, _)) = self.fault {
            return Ok(Err(fault));
        }
        let open = |rank| Some((rank, C::open(self.replies.remove(&rank)?)?));
        let replies: Option<_> = self.ranks.into_iter().map(open).collect();
        replies.map(Ok).ok_or_else(|| Failure::incomplete("a rank answered another request"))
    }
}
