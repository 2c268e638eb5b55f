//! Continues an earlier run: to finish it, or to test repaired hosts. A figure is kept only if the
//! hardware and the options that gave it are still the same.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use fabbench_results::text;
use itertools::Itertools;

use crate::journal::{Journal, for_each_place};
use crate::{Entry, Evidence, Layout, Plan, Remarks, SavedRun, Verdict};

/// Enough good partners to tell a host from a pair.
const PARTNERS: usize = 3;
const HOSTS_SHOWN: usize = 4;

/// A run that takes over the figures of an earlier one.
#[derive(Debug)]
pub struct Continuation {
    /// The plan for the whole cluster.
    pub plan: Plan,
    /// Which figures were discarded, and why.
    pub notes: Vec<String>,
    saved: SavedRun,
    /// The new number of each earlier rail, and last that of all rails at once.
    rails: Vec<Option<usize>>,
}

impl SavedRun {
    /// Finishes the run with `plan`, which has the same hosts.
    pub fn resume(self, mut plan: Plan) -> Result<Continuation, String> {
        if plan.layout.hosts != self.plan.layout.hosts {
            return Err(
                "that run had other hosts, or another order; give the same hosts as then".into()
            );
        } else if plan.layout.hosts.len() == 1 {
            return Err("the check of one host takes seconds; run it again without --resume".into());
        }
        self.check_options(&plan)?;
        let (old, new) = (&self.plan.layout, &plan.layout);
        let hosts = Vec::from_iter((0..new.hosts.len()).map(|host| (host, host)));
        let mut rails = match_rails(old, new, &hosts);
        let changes = changes(old, new, &hosts, &rails);
        let same_main_rails = (old.main_rails().into_iter().map(|rail| rails[rail]).sorted())
            .eq(new.main_rails().into_iter().map(Some));
        rails.push(same_main_rails.then(|| new.all_rails()));
        let notes = describe(new, &changes);
        plan.renewed = changes.into_keys().collect();
        Ok(Continuation { plan, notes, saved: self, rails })
    }

    /// The hosts to start for a test of repaired ones: those, and partners that are `available`.
    pub fn hosts_for_retest(
        &self,
        repaired: &[String],
        available: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>, String> {
        let partners = self.partners(repaired, available)?;
        let hosts = BTreeSet::from_iter(partners.keys().chain(partners.values().flatten()));
        Ok(hosts.into_iter().map(|&host| self.plan.layout.hosts[host].clone()).collect())
    }

    /// Tests repaired hosts. `started` is a plan for only them and their partners.
    pub fn retest(self, started: Plan, repaired: &[String]) -> Result<Continuation, String> {
        self.check_options(&started)?;
        let (old, new) = (&self.plan.layout, &started.layout);
        let hosts = new.hosts.iter().enumerate().map(|(new, name)| Ok((self.host(name)?, new)));
        let hosts = hosts.collect::<Result<Vec<_>, String>>()?;
        let is_started = |host: usize| hosts.iter().any(|&(old, _)| old == host);
        let mut partners = self.partners(repaired, |name| self.host(name).is_ok_and(is_started))?;
        let rails = match_rails(old, new, &hosts);
        let is_new = |&rail: &usize| !rails.contains(&Some(rail)) && new.members(rail).len() > 1;
        if let Some(rail) = (0..new.rails.len()).find(is_new) {
            let name = new.rail_name(rail);
            return Err(format!("that run did not test {name}; use --resume with all hosts"));
        }
        // A partner that has changed as well is tested as a repaired host is.
        let mut changes = changes(old, new, &hosts, &rails);
        changes.retain(|host, change| !partners.contains_key(host) && change.is_some());
        for &host in changes.keys() {
            partners.insert(host, hosts.iter().map(|h| h.0).filter(|&h| h != host).collect());
        }

        let mut layout = old.clone();
        for &(host, index) in hosts.iter().filter(|(host, _)| partners.contains_key(host)) {
            for (rail, now) in layout.rails.iter_mut().zip(&rails) {
                rail.ports[host] = now.and_then(|now| new.port(index, now)).cloned();
            }
            layout.all_rails_gbps[host] = new.all_rails_gbps[index];
            layout.unused.retain(|unused| unused.0 != host);
            let unused = new.unused.iter().filter(|unused| unused.0 == index).cloned();
            layout.unused.extend(unused.map(|(_, port, why)| (host, port, why)));
        }
        let renewed = BTreeSet::from_iter(partners.keys().copied());
        let mut retested = self.plan.retested.clone();
        retested.values_mut().for_each(|partners| partners.retain(|host| !renewed.contains(host)));
        retested.extend(partners);
        let (notes, rails) = (describe(old, &changes), (0..=old.all_rails()).map(Some).collect());
        let plan = Plan {
            absent: (0..old.hosts.len()).filter(|&host| !is_started(host)).collect(),
            oversubscribed: started.oversubscribed || self.plan.oversubscribed,
            earlier_bisection: self.plan.bisection(),
            layout,
            renewed,
            retested,
            ..started
        };
        Ok(Continuation { plan, notes, saved: self, rails })
    }

    fn host(&self, name: &str) -> Result<usize, String> {
        let hosts = &self.plan.layout.hosts;
        hosts.iter().position(|host| host.eq_ignore_ascii_case(name)).ok_or_else(|| {
            format!(
                "{name} was not in that run, which tested {}",
                text::some_of(hosts, HOSTS_SHOWN)
            )
        })
    }

    fn check_options(&self, plan: &Plan) -> Result<(), String> {
        let (old, new) = (&self.plan, plan);
        let differs = |name: &&String| old.options.get(*name) != new.options.get(*name);
        let given = |plan: &Plan, name: &String| match plan.options.get(name) {
            Some(value) => text::join([&format!("--{name}"), value], " "),
            None => format!("no --{name}"),
        };
        let (old, new) = match old.options.keys().chain(new.options.keys()).find(differs) {
            _ if old.transport != new.transport => {
                (format!("the transport {}", old.transport), new.transport.clone())
            }
            Some(name) => (given(old, name), given(new, name)),
            None => return Ok(()),
        };
        Err(format!(
            "that run had {old}, and this one has {new}; give the same options, or start a new run"
        ))
    }

    /// Each repaired host's partners: good hosts from all over the list, and the other end of each
    /// fault that it shares with one, so that such a fault is measured again too.
    fn partners(
        &self,
        repaired: &[String],
        available: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<usize, BTreeSet<usize>>, String> {
        if self.format_1_command.is_some() {
            return Err(
                "version 0.1.0 saved it; use --resume on it first, and retest the new run".into()
            );
        }
        let names = &self.plan.layout.hosts;
        let repaired: BTreeSet<_> = repaired.iter().map(|name| self.host(name)).try_collect()?;
        let evidence = self.evidence().map_err(|error| error.to_string())?;
        let verdict = Verdict::new(&self.plan, &evidence, Remarks::default());
        if !verdict.is_finished_except(&repaired) {
            return Err("that run is not finished; use --resume first".into());
        }
        // A host that is left out would make the cables to it look dead.
        if self.plan.layout.is_switchless() {
            let others = |&host: &usize| (host, (0..names.len()).filter(|&h| h != host).collect());
            return match names.iter().find(|name| !available(name)) {
                Some(name) => {
                    Err(format!("without a switch it needs all hosts; add {name} to this job"))
                }
                None => Ok(repaired.iter().map(others).collect()),
            };
        }
        let is_good = |host: &usize| !repaired.contains(host) && !verdict.blames_host(*host);
        let good = (0..names.len()).filter(is_good).filter(|&h| available(&names[h])).collect_vec();
        if good.is_empty() {
            let good = (0..names.len()).filter(is_good).map(|host| &names[host]);
            return Err(match text::some_of(good, HOSTS_SHOWN) {
                none if none.is_empty() => {
                    "it has no good host to test with; start a new run".into()
                }
                good => format!("no good host of that run is in this job; add some of {good}"),
            });
        }
        let count = repaired.len().max(PARTNERS).min(good.len());
        let chosen = |index: usize| good[index % count * good.len() / count];
        let mut partners = BTreeMap::new();
        for (index, &host) in repaired.iter().enumerate() {
            let mut own = BTreeSet::from_iter((index..index + PARTNERS).map(chosen));
            // With few hosts, the discarded links may be the only ones that tell a faulty host from a pair.
            let faulty = (0..names.len()).filter(|&h| !repaired.contains(&h) && !is_good(&h));
            let is_there = |h: &usize| available(&names[*h]) && !evidence.lost.contains_key(h);
            own.extend(
                faulty.filter(|_| names.len() <= repaired.len() + PARTNERS).filter(is_there),
            );
            for others in verdict.shared_faults(host) {
                let usable = others.iter().filter(|&&other| available(&names[other]));
                let &other = usable
                    .max_by_key(|other| (own.contains(other), is_good(other)))
                    .ok_or_else(|| {
                        let others = text::some_of(others.iter().map(|&h| &names[h]), HOSTS_SHOWN);
                        format!(
                            "{} failed with {others}; add one of those to this job",
                            names[host]
                        )
                    })?;
                own.insert(other);
            }
            partners.insert(host, own);
        }
        Ok(partners)
    }
}

impl Continuation {
    /// Copies the entries that still hold into a new journal, and returns their evidence.
    pub fn replay(&self, journal: &mut Journal) -> io::Result<Evidence> {
        let mut evidence = Evidence::new(self.plan.layout.hosts.len());
        self.saved.read_entries(|mut entry| {
            let is_history = matches!(entry, Entry::Started { .. } | Entry::HostLost(..));
            let holds = is_history
                || for_each_place(&mut entry, |host, rail| {
                    let renumbered = |rail: &mut usize| self.rails[*rail].map(|new| *rail = new);
                    !self.plan.renewed.contains(&host)
                        && rail.is_none_or(|r| renumbered(r).is_some())
                });
            if holds {
                evidence.add(&entry);
                journal.write(&entry)?;
            }
            Ok(())
        })?;
        journal.save(&[]).map(|()| evidence)
    }
}

/// For each old rail, the new one with which it has the most ports in common. `hosts` pairs each
/// old number of a host with its new one.
fn match_rails(old: &Layout, new: &Layout, hosts: &[(usize, usize)]) -> Vec<Option<usize>> {
    let mut rails = Vec::new();
    for before in 0..old.rails.len() {
        let common = |now: usize| {
            let names = hosts.iter().map(|&(a, b)| old.port(a, before).zip(new.port(b, now)));
            names.flatten().filter(|(old, new)| old.name() == new.name()).count()
        };
        let free =
            (0..new.rails.len()).filter(|&now| !rails.contains(&Some(now)) && common(now) > 0);
        rails.push(free.max_by_key(|&now| common(now)));
    }
    rails
}

/// The hosts whose ports differ, by their old numbers, and how. A host that showed no port at one
/// of the two times has no words.
fn changes(
    old: &Layout,
    new: &Layout,
    hosts: &[(usize, usize)],
    rails: &[Option<usize>],
) -> BTreeMap<usize, Option<String>> {
    let change = |&(before, now): &(usize, usize)| {
        let mut ports = rails.iter().enumerate().filter_map(|(rail, &new_rail)| {
            Some((old.port(before, rail), new.port(now, new_rail?)))
        });
        let words = ports.find_map(|ports| match ports {
            (Some(old), Some(new)) => new.change_since(old),
            (Some(old), None) => Some(format!("{} is no longer active", old.name())),
            (None, Some(new)) => Some(format!("{} has become active", new.name())),
            (None, None) => None,
        })?;
        let was_seen = old.ports_of(before).next().and(new.ports_of(now).next()).is_some();
        Some((before, was_seen.then_some(words)))
    };
    hosts.iter().filter_map(change).collect()
}

fn describe(layout: &Layout, changes: &BTreeMap<usize, Option<String>>) -> Vec<String> {
    let changed =
        changes.iter().filter_map(|(&host, words)| Some((&layout.hosts[host], words.as_ref()?)));
    let changed = changed.collect_vec();
    Vec::from_iter(changed.first().map(|(name, words)| {
        let hosts = text::some_of(changed.iter().map(|(name, _)| name), HOSTS_SHOWN);
        format!("the earlier figures of {hosts} were discarded, because the hardware has changed ({name}: {words})")
    }))
}
