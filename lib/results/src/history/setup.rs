//! What a run was measured with, and how that differs between runs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::Entry;
use super::entry::hash;
use crate::changes::{Facts, facts};
use crate::text::{join, printable, some_of};
use crate::{Change, Host, Row, Run, RunInfo};

/// Of a side with more host records than this, only the latest runs are described.
const MOST_HOST_RECORDS: usize = 400;

/// The hosts' inventories are large and seldom needed, so they are read again when they are.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    /// The program that measured the run. Empty for a bare CSV file.
    pub tool: String,
    /// Equal for equal plans. Absent if the source records none.
    pub plan: Option<u64>,
    /// Equal for runs on the same hosts.
    pub hosts: u64,
    /// Equal for runs on the same kernels and firmware.
    pub software: u64,
    /// The devices that its rows name.
    pub device: String,
    general: Facts,
    /// For a run that has no `run.json` to read again.
    #[serde(skip)]
    info: Option<Arc<RunInfo>>,
}

impl Setup {
    pub(super) fn of(run: &Run) -> Self {
        let (plan, general, hosts) = (plan_facts(&run.info), general_facts(run), &run.info.hosts);
        let kernels = BTreeSet::from_iter(hosts.iter().map(|host| &host.kernel));
        Self {
            tool: run.info.tool.clone(),
            plan: (!plan.is_empty()).then(|| hash(plan)),
            hosts: hash(BTreeSet::from_iter(hosts.iter().map(|host| &host.name))),
            software: hash((kernels, general.get("firmware"))),
            device: column(run, |row| &row.device),
            general,
            info: None,
        }
    }

    pub(super) fn keep(&mut self, info: RunInfo) {
        self.info = Some(Arc::new(info));
    }
}

fn info_of(run: &Entry) -> Arc<RunInfo> {
    let read = || RunInfo::read(&run.path).or_else(|_| Run::open(&run.path).map(|run| run.info));
    run.setup.info.clone().unwrap_or_else(|| Arc::new(read().unwrap_or_default()))
}

fn plan_facts(info: &RunInfo) -> Facts {
    let mut plan = facts(&info.plan);
    // A label often holds the date, and changes nothing that is measured.
    plan.retain(|path, _| path.rsplit('.').next() != Some("label"));
    plan
}

fn column(run: &Run, cell: fn(&Row) -> &str) -> String {
    let mut cells = BTreeSet::new();
    cells.extend(run.rows.iter().map(cell));
    some_of(cells, 4)
}

fn general_facts(run: &Run) -> Facts {
    let column = |cell| column(run, cell);
    let mut facts = Facts::from([
        ("tool".into(), join([&run.info.tool, &run.info.tool_version], " ")),
        ("transport".into(), column(|row| &row.transport)),
        ("label".into(), column(|row| &row.label)),
        ("firmware".into(), column(|row| &row.firmware)),
    ]);
    if run.info.hosts.is_empty() {
        facts.insert("kernel".into(), column(|row| &row.kernel));
        facts.insert("device".into(), column(|row| &row.device));
    }
    facts
}

fn host_facts(host: &Host) -> Facts {
    let mut all = facts(&host.inventory);
    // The boot id groups runs, and the name identifies the host.
    all.retain(|path, _| !path.ends_with("boot_id") && path != "hostname");
    for (index, rank) in host.ranks.iter().enumerate() {
        // A rank's number follows from the order in which the hosts were named.
        let settings = facts(rank).into_iter().filter(|(path, _)| path != "rank");
        all.extend(settings.map(|(path, fact)| (format!("rank{index}.{path}"), fact)));
    }
    all.entry("kernel.release".into()).or_insert_with(|| host.kernel.clone());
    all.insert("device".into(), host.device.clone());
    all.extend(host.link_gbit_s.map(|rate| ("link_gbit_s".into(), rate.to_string())));
    all.extend(host.mtu.map(|mtu| ("mtu".into(), mtu.to_string())));
    all
}

/// A fact that differs between two sets of runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The hosts on which it differs in this way. Empty if it is about the whole run.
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

/// Lists what differs, with the likeliest causes of a slowdown first.
///
/// Hosts are matched by name. If the sides have no host in common, the facts that are compared are
/// those on which all hosts of a side agree.
pub fn differences(before: &[&Entry], after: &[&Entry]) -> Vec<Difference> {
    differences_on(&[], before, after)
}

/// As [`differences`], but of the hosts only these are looked at, if any are given.
pub fn differences_on(hosts: &[String], before: &[&Entry], after: &[&Entry]) -> Vec<Difference> {
    let [old, new] = [before, after].map(|runs| Side::of(runs, hosts));
    // A log or a bare CSV file says nothing of most facts. That is not a change in them.
    let tools = HashSet::<&str>::from_iter(before.iter().chain(after).map(|run| &*run.setup.tool));
    let changed = |old: &Values, new: &Values| changed(old, new, tools.len() == 1);

    let mut found = BTreeMap::<Change, Vec<String>>::new();
    let mut whole_run = changed(&old.general, &new.general);
    whole_run.extend(options(changed(&old.plan, &new.plan)));
    let mut in_common = false;
    for (name, facts) in &new.hosts {
        let Some(earlier) = old.hosts.get(name) else { continue };
        in_common = true;
        for change in changed(earlier, facts) {
            found.entry(change).or_default().extend((!name.is_empty()).then(|| name.clone()));
        }
    }
    if !in_common {
        let [old, new] = [&old, &new].map(Side::agreed);
        whole_run.extend(self::changed(&old, &new, false));
    }
    if !old.names.is_empty() && !new.names.is_empty() && old.names != new.names {
        let only =
            |a: &Side, b: &Side| Some(some_of(&a.names - &b.names, 8)).filter(|n| !n.is_empty());
        let (before, after) = (only(&old, &new), only(&new, &old));
        whole_run.push(Change { path: "hosts".into(), before, after });
    }
    found.extend(whole_run.into_iter().map(|change| (change, Vec::new())));
    let mut all =
        Vec::from_iter(found.into_iter().map(|(change, hosts)| Difference { hosts, change }));
    all.sort_by_key(|difference| rank_as_cause(&difference.change.path));
    all
}

fn rank_as_cause(path: &str) -> usize {
    let likely = ["kernel.release", "firmware", "link_gbit_s", "mtu", "command_line", "tool"];
    likely.iter().position(|name| path.ends_with(name)).unwrap_or(likely.len())
}

/// Each fact's values over a side's runs, newest first.
type Values = BTreeMap<String, IndexSet<String>>;

#[derive(Default)]
struct Side {
    general: Values,
    plan: Values,
    names: BTreeSet<String>,
    hosts: BTreeMap<String, Values>,
}

impl Side {
    fn of(runs: &[&Entry], wanted: &[String]) -> Self {
        let add = |values: &mut Values, facts: Facts| {
            for (path, value) in facts.into_iter().filter(|(_, value)| !value.is_empty()) {
                values.entry(path).or_default().insert(value);
            }
        };
        let (mut side, mut records) = (Self::default(), 0);
        for run in runs.iter().rev() {
            let info = info_of(run);
            add(&mut side.general, run.setup.general.clone());
            add(&mut side.plan, plan_facts(&info));
            let names = info.hosts.iter().map(|host| &host.name);
            let lost = info.lost_hosts.iter().map(|host| &host.name);
            side.names.extend(names.chain(lost).filter(|name| !name.is_empty()).cloned());
            for host in info.hosts.iter().filter(|h| wanted.is_empty() || wanted.contains(&h.name))
            {
                add(side.hosts.entry(host.name.clone()).or_default(), host_facts(host));
            }
            records += info.hosts.len().max(1);
            if records + info.hosts.len() > MOST_HOST_RECORDS {
                break;
            }
        }
        side
    }

    /// The facts that are the same on all hosts.
    fn agreed(&self) -> Values {
        let mut agreed = self.hosts.values().next().cloned().unwrap_or_default();
        agreed.retain(|path, value| self.hosts.values().all(|host| host.get(path) == Some(value)));
        agreed
    }
}

/// With `absence_counts`, a fact that only one side has is a change too.
fn changed(old: &Values, new: &Values, absence_counts: bool) -> Vec<Change> {
    if old.is_empty() || new.is_empty() {
        return Vec::new();
    }
    let change = |path: &String| {
        let (before, after) = (old.get(path), new.get(path));
        let counts = absence_counts || (before.is_some() && after.is_some());
        let text = |values: Option<&IndexSet<String>>| values.map(|values| some_of(values, 3));
        (counts && before != after).then(|| Change {
            path: path.clone(),
            before: text(before),
            after: text(after),
        })
    };
    BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter().filter_map(change).collect()
}

/// A plan repeats an option for every test and size. Without the positions, it is listed once.
fn options(mut changes: Vec<Change>) -> Vec<Change> {
    // A switch that is on for any test says more than one that is off for the first.
    changes.sort_by_key(|change| ![&change.before, &change.after].contains(&&Some("true".into())));
    let mut seen = HashSet::new();
    let named = changes.into_iter().map(|change| {
        let words = change.path.split('.').filter(|word| word.parse::<usize>().is_err());
        Change { path: format!("option {}", join(words, ".")), ..change }
    });
    named.filter(|change| seen.insert(change.path.clone())).collect()
}

/// Names the changed defaults of fabbench that only one side had, and that apply on these transports.
pub(crate) fn changed_defaults(differences: &[Difference], transports: &[&str]) -> Option<String> {
    // Another transport has other settings, whatever the defaults.
    if differences.iter().any(|difference| difference.change.path == "transport") {
        return None;
    }
    let any = |applies: fn(&str) -> bool| transports.iter().copied().any(applies);
    // The last word of the fact that records a default, whether it applies, and what it does.
    let defaults = [
        (
            "fills_link",
            any(|name| name != "shm"),
            "keeps enough messages in flight to fill the link, in deeper queues",
        ),
        (
            "stepped_addresses",
            any(|name| matches!(name, "rc" | "ud")),
            "spreads small messages over many addresses",
        ),
        ("relaxed_ordering", true, "uses PCIe relaxed ordering"),
    ];
    let only_on = |side: fn(&Change) -> &Option<String>| {
        let changes = differences.iter().map(|difference| &difference.change);
        let on = changes.filter(|change| side(change).as_deref() == Some("true"));
        let names = Vec::from_iter(on.filter_map(|change| change.path.rsplit('.').next()));
        let in_use = defaults.iter().filter(|(name, applies, _)| *applies && names.contains(name));
        Some(join(in_use.map(|(.., what)| what), "; it ")).filter(|text| !text.is_empty())
    };
    let new = only_on(|change| &change.after).map(|what| ("the new side", what));
    let (side, what) = new.or_else(|| Some(("the baseline", only_on(|change| &change.before)?)))?;
    Some(format!(
        "defaults have changed since fabbench 0.1.0, which may explain a difference. Only {side} {what}"
    ))
}
