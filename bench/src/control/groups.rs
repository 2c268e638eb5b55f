//! One request to independent groups of ranks, where one group's failure leaves the others alone.

use super::launcher::{News, rounded};
use super::watchdog::Watch;
use super::{Order, Phase, Report, Session};
use crate::exit::Failure;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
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
    mishap: Option<(Mishap, Instant)>,
}

impl Session {
    /// Like [`ask`](Self::ask) for each group at once. Mail passes only within a group.
    pub fn ask_groups<A: DeserializeOwned>(
        &mut self,
        phase: &Phase,
        requests: &[Vec<(usize, impl Serialize)>],
    ) -> Result<Vec<Result<Vec<A>, Mishap>>, Failure> {
        self.keep_alive()?;
        let (mut groups, mut group_of) = (Vec::new(), HashMap::new());
        for members in requests {
            let ranks = Vec::from_iter(members.iter().map(|(rank, _)| *rank));
            group_of.extend(ranks.iter().map(|&rank| (rank, groups.len())));
            let whole = ranks.iter().all(|rank| !self.departed.contains_key(rank));
            let mut group = Group { watch: Watch::new(phase, ranks, self.timeout), mishap: None };
            for (rank, request) in members.iter().filter(|_| whole) {
                self.request(*rank, request)?;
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
        let mut check = self.next_check();
        while groups.iter().any(|group| !group.watch.pending.is_empty()) {
            match self.news(phase, &mut check)? {
                News::Report(rank, report) => {
                    if let Some(&group) = group_of.get(&rank) {
                        self.hear(&mut groups[group], rank, report)?;
                    }
                }
                News::Lost(rank, why) => {
                    let group = group_of.get(&rank).map(|&group| &mut groups[group]);
                    self.depart(rank, why.message, group)?;
                }
                News::Check(delay) => {
                    for group in groups.iter_mut().filter(|group| !group.watch.pending.is_empty()) {
                        group.watch.excuse(delay);
                        self.check_group(group)?;
                    }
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
            Report::Failed { message, refused } => {
                self.call_off(group, Mishap::Failed { rank, message, refused })?;
            }
            Report::Mail { to, .. } if !group.watch.asked.contains(&to) => {}
            report => self.note(&mut group.watch, rank, report)?,
        }
        Ok(())
    }

    fn check_group(&mut self, group: &mut Group) -> Result<(), Failure> {
        let (watch, patience) = (&group.watch, group.watch.patience());
        let silent = watch.silent().map(|rank| (rank, self.silent(watch, rank).message));
        let mut gone = Vec::from_iter(silent);
        let unwinding = group.mishap.as_ref().map(|(_, since)| since.elapsed());
        if unwinding.is_some_and(|time| time > patience * TIMEOUTS_TO_UNWIND) {
            let stuck = |rank| {
                let (name, doing) = (self.name(rank), &watch.phase.doing);
                format!("{name} is stuck in a library or the kernel since {doing}")
            };
            gone.extend(watch.pending.keys().map(|&rank| (rank, stuck(rank))));
        }
        gone.into_iter().try_for_each(|(rank, why)| self.depart(rank, why, Some(group)))?;
        if group.watch.is_stalled() {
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
        group.watch = Watch::new(group.watch.phase, group.watch.asked.clone(), self.timeout);
        group.watch.pending.retain(|rank, _| !self.departed.contains_key(rank));
        group.watch.pending.keys().try_for_each(|&rank| self.send(rank, &Order::CallOff))
    }

    /// A rank's death explains whatever its partners reported before the news came.
    fn conclude<A: DeserializeOwned>(
        &self,
        group: Group,
    ) -> Result<Result<Vec<A>, Mishap>, Failure> {
        let ranks = &group.watch.asked;
        match group.mishap {
            Some(_) if ranks.iter().any(|rank| self.departed.contains_key(rank)) => {
                Ok(Err(Mishap::Departed))
            }
            Some((mishap, _)) => Ok(Err(mishap)),
            None => group.watch.into_replies().map(Ok),
        }
    }
}
