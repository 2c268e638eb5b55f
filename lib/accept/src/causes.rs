//! Reduces failing links to the fewest parts that explain them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::Link;
use crate::topology::Hop;

/// The share of a host's links, or of those between two groups, that must fail to blame it outright.
const MOST: f64 = 0.8;
/// The share of all links from which no single part stands out.
const NEARLY_ALL: f64 = 0.9;
/// Scattered failures form no groups, and each search takes time.
const GROUP_SEARCHES: usize = 16;

/// Which of a host's links are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Sending,
    Receiving,
    Both,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Everywhere,
    Host(usize, Side),
    /// From the first group to the second.
    Between(Vec<usize>, Vec<usize>),
    Pair,
    /// One of several equal paths, which the links take with some flow labels only.
    EqualPaths,
    /// Parts of the topology that the measured links cannot tell apart.
    Switches(Vec<Hop>),
}

#[derive(Clone, Debug)]
pub(crate) struct Cause {
    pub location: Location,
    /// Never empty.
    pub links: Vec<Link>,
}

/// One metric's links on one rail.
pub(crate) struct LinkGraph<'a> {
    pub rail: usize,
    pub hosts: usize,
    pub directed: bool,
    /// So many failing links with an end in common blame that host, however many others pass.
    pub enough: usize,
    pub was_tested: &'a dyn Fn(Link) -> bool,
    /// Whether a link passed with room to spare.
    pub is_sound: &'a dyn Fn(Link) -> bool,
}

type End = (usize, Side);

impl LinkGraph<'_> {
    /// Takes out the links of ports that trained down, unless all did. They explain their own
    /// links, even where too few good ports are left to compare with.
    pub fn blame_degraded(
        &self,
        open: &mut BTreeSet<Link>,
        degraded: &BTreeSet<usize>,
    ) -> Vec<Cause> {
        let (mut ends, mut causes) = (self.ends(open), Vec::new());
        ends.retain(|((host, _), _)| degraded.contains(host));
        blame_hosts(ends, 1, open, &mut causes);
        causes
    }

    /// One cause for all failing links, if no part stands out. A few that are dead among slow ones
    /// do stand out, and stay open.
    pub fn blame_everything(
        &self,
        open: &mut BTreeSet<Link>,
        is_broken: impl Fn(Link) -> bool,
    ) -> Option<Cause> {
        if !self.is_everywhere(open) {
            return None;
        }
        let broken = BTreeSet::from_iter(open.iter().copied().filter(|&link| is_broken(link)));
        let is_dead = self.is_everywhere(&broken);
        let rest = if is_dead { BTreeSet::new() } else { broken };
        let links = open.difference(&rest).copied().collect();
        *open = rest;
        Some(Cause { location: Location::Everywhere, links })
    }

    /// Every failing link ends up in exactly one cause.
    pub fn reduce(&self, mut open: BTreeSet<Link>) -> Vec<Cause> {
        let mut causes = Vec::new();
        let bad = without_redundant(self.mostly_failing(&open));
        blame_hosts(bad, 2, &mut open, &mut causes);
        self.blame_groups(&mut open, &mut causes);
        blame_hosts(self.ends(&open), self.enough, &mut open, &mut causes);
        causes.extend(
            open.into_iter().map(|link| Cause { location: Location::Pair, links: vec![link] }),
        );
        causes
    }

    fn link(&self, from: usize, to: usize) -> Link {
        let link = Link { rail: self.rail, from, to };
        if self.directed { link } else { link.unordered() }
    }

    fn is_everywhere(&self, open: &BTreeSet<Link>) -> bool {
        let all = (0..self.hosts).flat_map(|from| (0..self.hosts).map(move |to| (from, to)));
        let links = all.filter(|(from, to)| self.directed || from < to);
        let mut tested = links.filter(|&(from, to)| (self.was_tested)(self.link(from, to)));
        // Links that all share a host are that host's fault.
        let spares = |host| open.iter().any(|link| link.from != host && link.to != host);
        open.first().is_some_and(|link| spares(link.from) && spares(link.to))
            && tested.nth((open.len() as f64 / NEARLY_ALL) as usize).is_none()
    }

    /// The failing links of each end, most first.
    fn ends(&self, open: &BTreeSet<Link>) -> Vec<(End, Vec<Link>)> {
        let (near, far) = self.sides();
        let mut ends = BTreeMap::<End, Vec<Link>>::new();
        for &link in open {
            ends.entry((link.from, near)).or_default().push(link);
            ends.entry((link.to, far)).or_default().push(link);
        }
        let mut ends = Vec::from_iter(ends);
        ends.sort_by_key(|(_, links)| Reverse(links.len()));
        ends
    }

    fn sides(&self) -> (Side, Side) {
        if self.directed { (Side::Sending, Side::Receiving) } else { (Side::Both, Side::Both) }
    }

    /// The ends with most of their links failing. Two that do well with each other are not bad
    /// themselves: they are behind the same bad path.
    fn mostly_failing(&self, open: &BTreeSet<Link>) -> Vec<(End, Vec<Link>)> {
        let mut ends = self.ends(open);
        ends.retain(|&((host, side), ref links)| {
            let link = |other| match side {
                Side::Receiving => self.link(other, host),
                _ => self.link(host, other),
            };
            let tested = || (0..self.hosts).filter(|&other| (self.was_tested)(link(other))).count();
            links.len() > 1 && links.len() as f64 >= MOST * tested() as f64
        });
        let suspects = Vec::from_iter(ends.iter().map(|(end, _)| *end));
        let good = self.is_sound;
        ends.retain(|&((host, side), _)| {
            let mut alike = suspects.iter().filter(|other| other.1 == side);
            !alike.any(|&(other, _)| good(self.link(host, other)) && good(self.link(other, host)))
        });
        ends
    }

    /// Starts from a failing link: whoever else fails toward its target, and wherever else its
    /// source fails to.
    fn blame_groups(&self, open: &mut BTreeSet<Link>, causes: &mut Vec<Cause>) {
        let mut searches = 0;
        for (_, links) in self.ends(open).into_iter().filter(|(_, links)| links.len() > 1) {
            let Some(&seed) = links.iter().find(|link| open.contains(link)) else { continue };
            let fails = |from, to| open.contains(&self.link(from, to));
            let near = Vec::from_iter((0..self.hosts).filter(|&from| fails(from, seed.to)));
            let far = Vec::from_iter((0..self.hosts).filter(|&to| fails(seed.from, to)));
            let across =
                near.iter().flat_map(|&from| far.iter().map(move |&to| self.link(from, to)));
            let tested = BTreeSet::from_iter(across.filter(|&link| (self.was_tested)(link)));
            let links = Vec::from_iter(tested.intersection(open).copied());
            let dense = links.len() as f64 >= MOST * tested.len() as f64;
            if near.len().min(far.len()) > 1 && links.len() > 3 && dense {
                close(open, &links);
                causes.push(Cause { location: Location::Between(near, far), links });
            } else if searches == GROUP_SEARCHES {
                return;
            } else {
                searches += 1;
            }
        }
    }
}

/// Leaves out each end whose failing links all have a suspect at their other end. Where most hosts
/// are bad, all links of a good one fail too.
fn without_redundant(mut ends: Vec<(End, Vec<Link>)>) -> Vec<(End, Vec<Link>)> {
    let mut suspects_of = BTreeMap::<Link, u8>::new();
    for &link in ends.iter().flat_map(|(_, links)| links) {
        *suspects_of.entry(link).or_default() += 1;
    }
    let is_shared = |links: &[Link], suspects_of: &BTreeMap<Link, u8>| {
        links.iter().all(|link| suspects_of[link] > 1)
    };
    // An end with few failing links is the least likely to be at fault, so it is dropped first.
    for (_, links) in ends.iter_mut().rev() {
        if is_shared(links, &suspects_of) {
            links.drain(..).for_each(|link| _ = suspects_of.insert(link, 1));
        }
    }
    ends
}

fn blame_hosts(
    ends: Vec<(End, Vec<Link>)>,
    enough: usize,
    open: &mut BTreeSet<Link>,
    causes: &mut Vec<Cause>,
) {
    for ((host, side), mut links) in ends {
        links.retain(|link| open.contains(link));
        if links.len() >= enough {
            close(open, &links);
            causes.push(Cause { location: Location::Host(host, side), links });
        }
    }
}

fn close(open: &mut BTreeSet<Link>, links: &[Link]) {
    for link in links {
        open.remove(link);
    }
}
