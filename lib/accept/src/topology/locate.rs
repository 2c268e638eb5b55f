//! Finds the cables and switches that failing links cross, and that good links do not.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::mem::discriminant;

use fabbench_results::text;
use itertools::Itertools;

use super::Wiring;
use crate::causes::{Cause, Location, Side};
use crate::{Layout, Link};

/// A part that some good links cross is blamed only if this many fail for each of them.
const FAILING_PER_GOOD_LINK: usize = 4;
/// So many failing links confirm a part, where so many cross it.
const CONFIRMING_LINKS: usize = 4;
const SWITCHES_SHOWN: usize = 4;

/// A part of the fabric that a link can cross, the most specific first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Element {
    Cable(usize),
    /// All cables that lead out of a subtree.
    Uplinks(usize),
    Switch(usize),
    /// Where the routes are not known: whichever cables between switches a host's traffic takes.
    RoutesOf(usize),
    /// A host's own port and cable.
    Host(usize),
}

/// A part, and the direction in which a link crosses it. `Sending` is from a cable's first end,
/// out of a subtree, or from a host.
pub(crate) type Hop = (Element, Side);

/// Of parts that the same links cross, those that are worth naming.
pub(crate) fn most_specific(hops: &[Hop]) -> Vec<Element> {
    let elements = hops.iter().map(|&(element, _)| element).sorted().dedup().collect_vec();
    let is_named = |element: &&Element| {
        discriminant(*element) == discriminant(&elements[0]) || matches!(element, Element::Host(_))
    };
    elements.iter().filter(is_named).copied().collect()
}

impl Wiring {
    /// Visits each part on the way from a link's first host to its second.
    pub(crate) fn visit(&self, link: Link, visit: &mut impl FnMut(Hop)) {
        let ends = [(link.from, Side::Sending), (link.to, Side::Receiving)];
        ends.into_iter().for_each(|(host, side)| visit((Element::Host(host), side)));
        let [Some(from), Some(to)] = ends.map(|(host, _)| self.leaf(host, link.rail)) else {
            return;
        };
        for (leaf, other, (host, side)) in [(from, to, ends[0]), (to, from, ends[1])] {
            visit((Element::Switch(leaf), side));
            let subtrees = self.leaves[leaf].subtrees.iter();
            let left = subtrees.filter(|subtree| !self.leaves[other].subtrees.contains(subtree));
            left.for_each(|&subtree| visit((Element::Uplinks(subtree), side)));
            if from != to && !self.has_routes() {
                visit((Element::RoutesOf(host), side));
            }
        }
        self.follow(link, |cable, end| {
            visit((Element::Cable(cable), [Side::Sending, Side::Receiving][end]));
            let (next, _) = self.topology.cables[cable].ends[1 - end];
            if next != to {
                visit((Element::Switch(next), Side::Both));
            }
        });
    }

    /// A link's parts. A metric without a direction depends on the way back too.
    fn hops(&self, link: Link, directed: bool, hops: &mut Vec<Hop>) {
        hops.clear();
        self.visit(link, &mut |hop| hops.push(hop));
        if !directed {
            self.visit(link.reversed(), &mut |hop| hops.push(hop));
            hops.iter_mut().for_each(|hop| hop.1 = Side::Both);
            hops.sort_unstable();
            hops.dedup();
        }
    }

    /// A place in a table of all hops.
    fn index(&self, (element, side): Hop) -> usize {
        let (kind, number) = match element {
            Element::Cable(number) => (0, number),
            Element::Uplinks(number) => (1, number),
            Element::Switch(number) => (2, number),
            Element::RoutesOf(number) => (3, number),
            Element::Host(number) => (4, number),
        };
        (number * 5 + kind) * 3 + side as usize
    }

    /// Takes out of `failing` the links that a cable or a switch explains better than a host does.
    pub(crate) fn locate(
        &self,
        failing: &mut BTreeSet<Link>,
        good: impl Iterator<Item = Link>,
        directed: bool,
        is_broken: impl Fn(Link) -> bool,
    ) -> Vec<Cause> {
        let (mut hops, mut crossing) = (Vec::new(), BTreeMap::<Hop, Vec<Link>>::new());
        let hops_of_failing = |link: Link, hops: &mut Vec<Hop>| {
            self.hops(link, directed, hops);
            // Without a way back for acknowledgements, nothing gets through either.
            if directed && is_broken(link) {
                self.visit(link.reversed(), &mut |hop| hops.push(hop));
                hops.sort_unstable();
                hops.dedup();
            }
        };
        for &link in &*failing {
            hops_of_failing(link, &mut hops);
            hops.iter().for_each(|&hop| crossing.entry(hop).or_default().push(link));
        }
        let Some(last) = crossing.keys().map(|&hop| self.index(hop)).max() else {
            return Vec::new();
        };
        let mut good_links = vec![0; last + 1];
        for link in good {
            self.hops(link, directed, &mut hops);
            let indices = hops.iter().map(|&hop| self.index(hop));
            indices.filter(|&index| index <= last).for_each(|index| good_links[index] += 1);
        }
        let good_links = |hop: Hop| good_links[self.index(hop)];

        // The part that explains the most goes first. A count falls as other parts take its links.
        let rank = |hop: Hop, links: usize| (good_links(hop) == 0, links, Reverse(hop));
        let mut queue = BinaryHeap::from_iter(crossing.iter().map(|(&hop, l)| rank(hop, l.len())));
        let (mut open, mut causes, mut switches) = (failing.clone(), Vec::new(), Vec::new());
        while let Some((_, counted, Reverse(hop))) = queue.pop() {
            let links =
                crossing[&hop].iter().filter(|link| open.contains(link)).copied().collect_vec();
            if links.is_empty() || links.len() < FAILING_PER_GOOD_LINK * good_links(hop) {
                continue;
            } else if links.len() < counted {
                queue.push(rank(hop, links.len()));
                continue;
            }
            links.iter().for_each(|link| _ = open.remove(link));
            if matches!(hop.0, Element::Host(_)) {
                continue;
            }
            links.iter().for_each(|link| _ = failing.remove(link));
            hops_of_failing(links[0], &mut hops);
            let is_rival = |other: &&Hop| {
                good_links(**other) <= good_links(hop)
                    && links.iter().all(|link| crossing[other].binary_search(link).is_ok())
            };
            let mut rivals = hops.iter().filter(is_rival).copied().sorted().collect_vec();
            // A switch that is blamed for one direction explains the other better than its uplinks.
            if let Some(&switch) = rivals.iter().find(|hop| switches.contains(&hop.0)) {
                rivals = vec![switch];
            }
            switches.extend(matches!(rivals[0].0, Element::Switch(_)).then_some(rivals[0].0));
            causes.push(Cause { location: Location::Switches(rivals), links });
        }
        causes
    }

    /// New links whose figures would tell each cause's suspect parts apart, or confirm its only one.
    pub(crate) fn deciding_links(
        &self,
        causes: &[Cause],
        directed: bool,
        is_new: &dyn Fn(Link) -> bool,
    ) -> Vec<Link> {
        let suspects = causes.iter().flat_map(|cause| match &cause.location {
            Location::Switches(hops) => hops.clone(),
            &Location::Host(host, side) => vec![(Element::Host(host), side)],
            _ => Vec::new(),
        });
        let (suspects, mut hops, mut chosen) =
            (BTreeSet::from_iter(suspects), Vec::new(), BTreeSet::new());
        for cause in causes {
            let Location::Switches(rivals) = &cause.location else { continue };
            let rail = cause.links[0].rail;
            let members = || self.adapters[rail].iter().positions(Option::is_some);
            // Links with an end in common with a failing link share a part of its route.
            let near = cause.links.iter().take(2).flat_map(|&link| {
                members()
                    .flat_map(move |host| [Link { from: host, ..link }, Link { to: host, ..link }])
            });
            let near = near.map(|link| if directed { link } else { link.unordered() });
            let mut by_rivals = BTreeMap::<Vec<Hop>, Vec<Link>>::new();
            for link in near.filter(|&link| link.from != link.to && is_new(link)) {
                self.hops(link, directed, &mut hops);
                hops.retain(|hop| suspects.contains(hop));
                hops.sort_unstable();
                if !hops.is_empty() && hops.iter().all(|hop| rivals.contains(hop)) {
                    by_rivals.entry(hops.clone()).or_default().push(link);
                }
            }
            let crossing_all = by_rivals.remove(rivals).unwrap_or_default();
            if by_rivals.is_empty() {
                let lacking = CONFIRMING_LINKS.saturating_sub(cause.links.len());
                let step = crossing_all.len() / CONFIRMING_LINKS + 1;
                chosen.extend(crossing_all.into_iter().step_by(step).take(lacking));
            }
            chosen.extend(by_rivals.into_values().map(|links| links[0]));
        }
        chosen.into_iter().collect()
    }

    /// A part in words.
    pub(crate) fn name(&self, element: Element, layout: &Layout, rail: usize) -> String {
        let switch = |switch: &usize| &self.topology.switches[*switch].name;
        match element {
            Element::Cable(cable) => {
                let ([one, other], _) = self.cable(cable);
                format!("the cable between {one} and {other}")
            }
            Element::Uplinks(subtree) => {
                let top = self.subtrees[subtree].top.iter().map(switch).sorted();
                format!("the uplinks of {}", text::some_of(top, SWITCHES_SHOWN))
            }
            Element::Switch(number) => format!("the switch {}", switch(&number)),
            Element::RoutesOf(host) => {
                let leaf = self.leaves_of(&[host], rail).concat();
                format!("an uplink of {leaf} on the routes of {}", layout.end(host, rail))
            }
            Element::Host(host) => format!("the port {}", layout.end(host, rail)),
        }
    }
}
