//! Groups the series that got worse by what they have in common: a host, a link or a night.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;
use serde::Serialize;

use super::{FigureChange, SeriesChange, Verdict};
use crate::history::{Difference, Entry, SeriesId, differences_on};
use crate::text::{count, some_of};

/// More slow links than this, with no host in common, are reported together.
const MOST_LINKS_NAMED: usize = 3;

/// Series that got worse together.
#[derive(Debug, Clone, Serialize)]
pub struct Regression {
    /// What got worse, such as `host n3, sending on both of its links`.
    pub subject: String,
    /// The host, if all of its links got worse.
    pub host: Option<String>,
    /// How many series.
    pub series: usize,
    /// The series that changed most.
    pub worst: SeriesId,
    /// Its figure that changed most.
    pub worst_figure: FigureChange,
    /// In a history, the first night of the regression.
    pub since: Option<String>,
    /// How many measured nights it has lasted.
    pub nights: Option<usize>,
    /// Whether a host was rebooted when it began. Absent if its beginning was not looked up.
    pub rebooted: Option<bool>,
    /// What changed in hosts and options when it began.
    pub differences: Vec<Difference>,
    /// The hosts that it is confined to, if it is.
    #[serde(skip)]
    hosts: Vec<String>,
    /// The position of a series that began to regress when most did.
    #[serde(skip)]
    pub(super) typical: usize,
}

/// When a series of a history got worse, as positions of nights.
#[derive(Debug, Clone, Copy)]
pub(super) struct Onset {
    pub series: usize,
    pub before: usize,
    pub since: usize,
    pub nights: usize,
}

impl Regression {
    pub(super) fn explain(&mut self, before: &[&Entry], after: &[&Entry]) {
        // A series that joins many hosts, or none by name, says nothing about which to look at.
        let is_named = |host: &String| after.iter().any(|run| run.boots.contains_key(host));
        if !self.hosts.iter().all(is_named) {
            self.hosts.clear();
        }
        self.rebooted = Some(rebooted(&self.hosts, before, after));
        self.differences = differences_on(&self.hosts, before, after);
    }
}

/// Whether one of `hosts`, or any host if none is given, has another boot id.
pub(crate) fn rebooted(hosts: &[String], before: &[&Entry], after: &[&Entry]) -> bool {
    before.first().zip(after.first()).is_some_and(|(before, after)| {
        let mut boots = after.boots.iter().filter(|(h, _)| hosts.is_empty() || hosts.contains(h));
        boots.any(|(host, boot)| before.boots.get(host).is_some_and(|earlier| earlier != boot))
    })
}

/// The two hosts of a link, in order of name.
type Link<'a> = [&'a str; 2];

fn link_of(id: &SeriesId) -> Option<Link<'_>> {
    let (a, b) = (id.src.as_str(), id.dst.as_str());
    (!a.is_empty() && !b.is_empty() && a != b).then(|| [a.min(b), a.max(b)])
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Group<'a> {
    Host(&'a str),
    Link(Link<'a>),
    /// By the night on which they began.
    Links(Option<usize>),
    Tests(Option<usize>),
}

/// The regressions, the largest first. `onsets` has an item for each series, or is empty.
pub(super) fn group<'a>(series: &'a [SeriesChange], onsets: &[Option<Onset>]) -> Vec<Regression> {
    let regressed = || (0..series.len()).filter(|at| series[*at].verdict == Verdict::Regressed);
    let since = |at: usize| onsets.get(at).copied().flatten().map(|onset| onset.since);
    let links = BTreeSet::from_iter(series.iter().filter_map(|series| link_of(&series.id)));
    let mut slow = BTreeMap::<Link, usize>::new();
    regressed()
        .filter_map(|at| link_of(&series[at].id))
        .for_each(|l| *slow.entry(l).or_default() += 1);
    let hosts = slow_hosts(&links, &slow);
    let slow_host = |link: &Link<'a>| link.iter().copied().find(|end| hosts.contains_key(end));
    let few = slow.keys().filter(|link| slow_host(link).is_none()).count() <= MOST_LINKS_NAMED;

    let mut groups = BTreeMap::<Group, Vec<usize>>::new();
    for at in regressed() {
        let group = match link_of(&series[at].id).map(|link| (slow_host(&link), link)) {
            Some((Some(host), _)) => Group::Host(host),
            Some((None, link)) if few => Group::Link(link),
            Some(_) => Group::Links(since(at)),
            None => Group::Tests(since(at)),
        };
        groups.entry(group).or_default().push(at);
    }
    let mut all = Vec::from_iter(groups.iter().filter_map(|(group, members)| {
        let ids = || members.iter().map(|at| &series[*at].id);
        let (subject, involved) = match group {
            Group::Host(host) => (host_subject(host, hosts[host], ids()), vec![*host]),
            Group::Link([a, b]) => (format!("the link between {a} and {b}"), vec![*a, *b]),
            Group::Links(_) => {
                let slow = BTreeSet::from_iter(ids().filter_map(link_of)).len();
                (format!("{slow} of {}", count(links.len(), "link")), Vec::new())
            }
            Group::Tests(_) => {
                (some_of(ids().map(|id| &id.test).collect::<IndexSet<_>>(), 3), Vec::new())
            }
        };
        let figures = members.iter().filter_map(|at| {
            Some((&series[*at].id, &series[*at].figures[series[*at].worst_figure()?]))
        });
        let (worst, figure) = figures.max_by(|a, b| a.1.severity_cmp(b.1))?;
        let mut by_night = members.clone();
        by_night.sort_by_key(|at| since(*at));
        let typical = by_night.chunk_by(|a, b| since(*a) == since(*b)).max_by_key(|c| c.len())?[0];
        Some(Regression {
            subject,
            host: matches!(group, Group::Host(_)).then(|| involved[0].to_owned()),
            series: members.len(),
            worst: worst.clone(),
            worst_figure: figure.clone(),
            since: series[typical].since.clone(),
            nights: onsets.get(typical).copied().flatten().map(|onset| onset.nights),
            rebooted: None,
            differences: Vec::new(),
            hosts: involved.into_iter().map(str::to_owned).collect(),
            typical,
        })
    }));
    all.sort_by_key(|regression| (regression.host.is_none(), Reverse(regression.series)));
    all
}

/// The hosts all of whose links are slow, each with its number of links.
fn slow_hosts<'a>(
    all: &BTreeSet<Link<'a>>,
    slow: &BTreeMap<Link, usize>,
) -> BTreeMap<&'a str, usize> {
    let mut links_of = BTreeMap::<&str, Vec<&Link>>::new();
    all.iter()
        .for_each(|link| link.iter().for_each(|end| links_of.entry(end).or_default().push(link)));
    let host_count = links_of.len();
    // With one link, either end could be at fault.
    links_of
        .retain(|_, links| links.len() > 1 && links.iter().all(|link| slow.contains_key(*link)));
    if 2 * links_of.len() > host_count {
        return BTreeMap::new();
    }
    // In a ring, a healthy host between two slow ones has only slow links too.
    let mut weakest = Vec::from_iter(links_of.keys().copied());
    weakest.sort_by_cached_key(|host| links_of[host].iter().map(|link| slow[*link]).sum::<usize>());
    for host in weakest {
        if links_of[host].iter().all(|link| link.iter().all(|end| links_of.contains_key(end))) {
            links_of.remove(host);
        }
    }
    links_of.into_iter().map(|(host, links)| (host, links.len())).collect()
}

fn host_subject<'a>(host: &str, links: usize, slow: impl Iterator<Item = &'a SeriesId>) -> String {
    let one_way = slow.filter(|id| id.common_test() == "bw");
    let sends = BTreeSet::from_iter(one_way.map(|id| (id.src == host) != (id.op == "read")));
    let direction = match Vec::from_iter(sends)[..] {
        [true] => "when sending, ",
        [false] => "when receiving, ",
        _ => "",
    };
    let links = if links == 2 { "both".to_owned() } else { format!("all {links}") };
    format!("host {host}, {direction}on {links} of its links")
}
