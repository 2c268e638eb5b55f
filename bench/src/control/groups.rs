//! One request to independent groups of ranks, where one group's failure leaves the others alone.

use super::session::{PINGS_PER_TIMEOUT, Watch, rounded};
use super::{KEEP_ALIVE, Order, Phase, Report, Session};
use crate::exit::Failure;
use fabbench_launch::Event;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

/// A rank that is connecting notices a call-off only when its own deadlines have passed.
const TIMEOUTS_TO_UNWIND: u32 = 3;

/// Why a group has no replies. Its living ranks have dropped their links, and await a new test.
#[derive(Clone, Debug)]
pub enum Mishap {
    /// One of its ranks is gone: see [`Session::departed`].
    Departed,
    /// This rank was the first to fail.
    Failed { rank: usize, message: String, refused: bool },
    /// Its ranks run, but nothing completes.
    Stalled(String),
}

struct Group<'a> {
    /// Awaits the replies or, after a mishap, word that each rank has been called off.
    watch: Watch<'a>,
    replies: BTreeMap<usize, Value>,
    mishap: Option<(Mishap, Instant)>,
}

impl Session {
    /// Like [`ask`](Self::ask) for each group at once. Mail passes only within a group.
    pub fn ask_groups<A: DeserializeOwned>(
        &mut self,
        phase: &Phase,
        requests: &[Vec<(usize, impl Serialize)>],
    ) -> Result<Vec<Result<Vec<A>, Mishap>>, Failure> {
        if self.kept_alive.elapsed() > KEEP_ALIVE {
            self.ping()?;
        }
        let (mut groups, mut group_of) = (Vec::new(), HashMap::new());
        for members in requests {
            let ranks = Vec::from_iter(members.iter().map(|(rank, _)| *rank));
            group_of.extend(ranks.iter().map(|&rank| (rank, groups.len())));
            let whole = ranks.iter().all(|rank| !self.departed.contains_key(rank));
            let mut group =
                Group { watch: Watch::new(phase, ranks), replies: BTreeMap::new(), mishap: None };
            for (rank, request) in members.iter().filter(|_| whole) {
                let body = serde_json::to_value(request).map_err(Failure::incomplete)?;
                self.send(*rank, &Order::Request(body))?;
            }
            if !whole {
                self.call_off(&mut group, Mishap::Departed)?;
            }
            groups.push(group);
        }
        self.attend(phase, &mut groups, &group_of)?;
        groups.into_iter().map(|group| self.conclude(group)).collect()
    }

    fn attend(
        &mut self,
        phase: &Phase,
        groups: &mut [Group],
        group_of: &HashMap<usize, usize>,
    ) -> Result<(), Failure> {
        let interval = (self.timeout / PINGS_PER_TIMEOUT).min(KEEP_ALIVE);
        let mut next_ping = Instant::now() + interval;
        while groups.iter().any(|group| !group.watch.pending.is_empty()) {
            match self.job.next_event(next_ping) {
                Event::Message(rank, report) => {
                    if let Some(&group) = group_of.get(&rank) {
                        self.hear(&mut groups[group], rank, report)?;
                    }
                }
                Event::Lost { rank, cause, output } => {
                    let why = self.lost(phase, rank, &cause, &output).message;
                    self.depart(rank, why, group_of.get(&rank).map(|&group| &mut groups[group]))?;
                }
                Event::Interrupted => return Err(Failure::interrupted(&phase.doing)),
                Event::TimedOut => {
                    let delay = next_ping.elapsed();
                    for group in groups.iter_mut().filter(|group| !group.watch.pending.is_empty()) {
                        group.watch.excuse(delay);
                        self.check_group(group)?;
                    }
                    self.ping()?;
                    next_ping = Instant::now() + interval;
                }
            }
        }
        Ok(())
    }

    fn hear(&mut self, group: &mut Group, rank: usize, report: Report) -> Result<(), Failure> {
        match report {
            _ if !group.watch.pending.contains_key(&rank) => {}
            Report::Pong(pulse) => group.watch.note_pulse(rank, pulse),
            Report::CalledOff => group.watch.finish(rank),
            _ if group.mishap.is_some() => {}
            Report::Reply(body) => {
                group.watch.finish(rank);
                group.replies.insert(rank, body);
            }
            Report::Mail { to, letter } if group.watch.asked.contains(&to) => {
                group.watch.note_mail(rank);
                self.send(to, &Order::Mail { from: rank, letter })?;
            }
            Report::Mail { .. } => {}
            Report::Failed { message, refused } => {
                self.call_off(group, Mishap::Failed { rank, message, refused })?;
            }
        }
        Ok(())
    }

    fn check_group(&mut self, group: &mut Group) -> Result<(), Failure> {
        let patience = self.timeout.max(group.watch.phase.patience);
        for rank in Vec::from_iter(group.watch.pending.keys().copied()) {
            let Some(pending) = group.watch.pending.get(&rank) else { continue };
            let unwinding = group.mishap.as_ref().map(|(_, since)| since.elapsed());
            if pending.heard.elapsed() > self.timeout {
                self.depart(rank, self.silent(&group.watch, rank).message, Some(group))?;
            } else if unwinding.is_some_and(|time| time > patience * TIMEOUTS_TO_UNWIND) {
                let why = format!(
                    "rank {rank} is stuck in a library or the kernel since {}",
                    group.watch.phase.doing
                );
                self.depart(rank, why, Some(group))?;
            }
        }
        if group.watch.moved.elapsed() > patience {
            self.call_off(
                group,
                Mishap::Stalled(format!("no progress for {}", rounded(patience))),
            )?;
        }
        Ok(())
    }

    fn depart(
        &mut self,
        rank: usize,
        why: String,
        group: Option<&mut Group>,
    ) -> Result<(), Failure> {
        self.departed.entry(rank).or_insert(why);
        // One that was only silent must not come back to load the fabric.
        self.send(rank, &Order::CallOff)?;
        let Some(group) = group else { return Ok(()) };
        group.watch.finish(rank);
        self.call_off(group, Mishap::Departed)
    }

    /// Also calls off the ranks that have replied, since they still hold links.
    fn call_off(&mut self, group: &mut Group, mishap: Mishap) -> Result<(), Failure> {
        if group.mishap.is_some() {
            return Ok(());
        }
        group.mishap = Some((mishap, Instant::now()));
        group.watch = Watch::new(group.watch.phase, group.watch.asked.clone());
        group.watch.pending.retain(|rank, _| !self.departed.contains_key(rank));
        group.watch.pending.keys().try_for_each(|&rank| self.send(rank, &Order::CallOff))
    }

    /// A rank's death explains whatever its partners reported before the news came.
    fn conclude<A: DeserializeOwned>(
        &self,
        mut group: Group,
    ) -> Result<Result<Vec<A>, Mishap>, Failure> {
        let ranks = &group.watch.asked;
        match group.mishap {
            Some(_) if ranks.iter().any(|rank| self.departed.contains_key(rank)) => {
                Ok(Err(Mishap::Departed))
            }
            Some((mishap, _)) => Ok(Err(mishap)),
            None => {
                let decode =
                    |rank| serde_json::from_value(group.replies.remove(rank).unwrap_or_default());
                ranks
                    .iter()
                    .map(decode)
                    .collect::<Result<_, _>>()
                    .map(Ok)
                    .map_err(Failure::incomplete)
            }
        }
    }
}
