//! What a run was measured with, and how that differs between runs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Serialize;

use super::Entry;
use crate::changes::{Facts, facts};
use crate::text::{printable, some_of};
use crate::{Change, Host, Row, Run};

/// Most runs of a history repeat the same facts, so each set is held once.
pub(super) type FactPool = HashSet<Arc<Facts>>;

#[derive(Debug, Clone)]
pub(crate) struct Setup {
    /// Empty if the source does not record one.
    pub plan: Arc<Facts>,
    general: Arc<Facts>,
    hosts: Vec<(String, Arc<Facts>)>,
}

impl Setup {
    pub(super) fn of(run: &Run, pool: &mut FactPool) -> Self {
        let mut share = |mut facts: Facts| {
            facts.retain(|_, value| !value.is_empty());
            let known = pool.get(&facts).cloned().unwrap_or_else(|| Arc::new(facts));
            pool.insert(known.clone());
            known
        };
        let hosts = run.info.hosts.iter().map(|host| (host.name.clone(), share(host_facts(host))));
        let hosts = hosts.collect();
        let mut plan = facts(&run.info.plan);
        // A label often holds the date, and changes nothing that is measured.
        plan.retain(|path, _| path.rsplit('.').next() != Some("label"));
        Self { hosts, plan: share(plan), general: share(general_facts(run)) }
    }
}

fn general_facts(run: &Run) -> Facts {
    let column =
        |cell: fn(&Row) -> &str| some_of(run.rows.iter().map(cell).collect::<BTreeSet<_>>(), 4);
    let mut facts = Facts::from([
        ("tool".into(), crate::text::join([&run.info.tool, &run.info.tool_version], " ")),
        ("transport".into(), column(|row| &row.transport)),
        ("label".into(), column(|row| &row.label)),
        ("firmware".into(), column(|row| &row.firmware)),
        ("hosts".into(), some_of(run.info.hosts.iter().map(|host| &host.name), 8)),
    ]);
    if run.info.hosts.is_empty() {
        facts.insert("kernel".into(), column(|row| &row.kernel));
        facts.insert("device".into(), column(|row| &row.device));
    }
    facts
}

fn host_facts(host: &Host) -> Facts {
    let mut all = facts(&host.inventory);
    // The boot id groups runs; as a difference it would only be noise.
    all.retain(|path, _| !path.ends_with("boot_id"));
    for (index, rank) in host.ranks.iter().enumerate() {
        all.extend(
            facts(rank).into_iter().map(|(path, fact)| (format!("rank{index}.{path}"), fact)),
        );
    }
    if !all.values().any(|value| *value == host.kernel) {
        all.insert("kernel".into(), host.kernel.clone());
    }
    all.insert("device".into(), host.device.clone());
    all.extend(host.link_gbit_s.map(|rate| ("link_gbit_s".into(), rate.to_string())));
    all.extend(host.mtu.map(|mtu| ("mtu".into(), mtu.to_string())));
    all
}

/// A fact that differs between two sets of runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The hosts on which it differs in this way. Empty for the run's own options.
    pub hosts: Vec<String>,
    /// The fact and its values.
    #[serde(flatten)]
    pub change: Change,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match some_of(&self.hosts, 4) {
            hosts if hosts.is_empty() => write!(f, "{}", self.change),
            hosts => write!(f, "{} (on {})", self.change, printable(&hosts)),
        }
    }
}

/// Lists what differs. Hosts are matched by name, or by position where their names differ.
pub fn differences(before: &[&Entry], after: &[&Entry]) -> Vec<Difference> {
    let [old_names, new_names] = [before, after].map(|runs| {
        let hosts = runs.iter().flat_map(|run| &run.setup.hosts);
        hosts.map(|(name, _)| name.as_str()).collect::<HashSet<_>>()
    });
    let by_name = old_names == new_names;
    let [before, after] = [before, after].map(|runs| values(runs, by_name));
    // A bare CSV or a log says nothing of most facts; that is not a change in them.
    let scopes =
        |side: &Values| side.keys().map(|(scope, _)| scope.clone()).collect::<HashSet<_>>();
    let shared: HashSet<Scope> = &scopes(&before) & &scopes(&after);

    let mut hosts_by_change = BTreeMap::<Change, Vec<String>>::new();
    let mut options = HashSet::new();
    for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let (scope, path) = key;
        if before.get(key) != after.get(key) && shared.contains(scope) {
            let text = |side: &Values| side.get(key).map(|values| some_of(values.iter().rev(), 3));
            let path = if *scope == Scope::Plan { option_name(path) } else { (*path).into() };
            if *scope == Scope::Plan && !options.insert(path.clone()) {
                continue;
            }
            let change = Change { path, before: text(&before), after: text(&after) };
            let hosts = hosts_by_change.entry(change).or_default();
            if let Scope::Host(name) = scope {
                hosts.extend((!name.is_empty()).then(|| name.clone()));
            }
        }
    }
    hosts_by_change.into_iter().map(|(change, hosts)| Difference { hosts, change }).collect()
}

/// A plan repeats an option for every test and size; without the positions, it is listed once.
fn option_name(path: &str) -> String {
    let words = path.split('.').filter(|word| word.parse::<usize>().is_err());
    format!("option {}", crate::text::join(words, "."))
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Scope {
    General,
    Plan,
    Host(String),
}

/// Each fact's values over a side's runs, oldest first.
type Values<'a> = BTreeMap<(Scope, &'a str), IndexSet<&'a str>>;

fn values<'a>(runs: &[&'a Entry], by_name: bool) -> Values<'a> {
    let mut values = Values::new();
    let mut seen = HashSet::new();
    for Setup { plan, general, hosts } in runs.iter().map(|run| &run.setup) {
        let hosts = hosts.iter().enumerate().map(|(index, (name, facts))| {
            (Scope::Host(if by_name { name.clone() } else { format!("host {}", index + 1) }), facts)
        });
        for (scope, facts) in
            [(Scope::General, general), (Scope::Plan, plan)].into_iter().chain(hosts)
        {
            if seen.insert((scope.clone(), Arc::as_ptr(facts))) {
                for (path, value) in facts.iter() {
                    values.entry((scope.clone(), path)).or_default().insert(value);
                }
            }
        }
    }
    values
}
