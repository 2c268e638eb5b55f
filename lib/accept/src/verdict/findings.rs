//! Gathers all the evidence against a part into one finding.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fabbench_results::text;
use itertools::Itertools;
use serde::Serialize;

use crate::causes::{Cause, Location, Side};
use crate::topology::{Element, most_specific};
use crate::{Layout, Link, Plan};

const HOSTS_SHOWN: usize = 8;

/// The kind of thing that a finding blames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// A host as a whole.
    Host,
    /// One port, its cable or its switch port.
    Port,
    /// The way between a port and its GPU, inside a host.
    Gpu,
    /// The route between two hosts that are both fine with others.
    Pair,
    /// The route between two groups of hosts.
    Path,
    /// A cable between two switches.
    Cable,
    /// A switch, or its uplinks.
    Switch,
    /// Something that all links have in common.
    Fabric,
}

/// One part at fault.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Its kind.
    pub part: Part,
    /// The part in words.
    pub subject: String,
    /// The host, the pair or both groups.
    pub hosts: Vec<String>,
    /// The port or rail, if it has a name.
    pub port: String,
    /// `sending`, `receiving` or `a to b` if only one direction is at fault, else empty.
    pub direction: String,
    /// The cables to look at, each by its two ends, where the topology shows them.
    pub cables: Vec<[String; 2]>,
    /// What was found.
    pub evidence: Vec<String>,
    /// Where to look.
    pub next_step: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}. {}.", self.title(), self.evidence.join("; "), self.next_step)
    }
}

impl Finding {
    pub(super) fn title(&self) -> String {
        let only = if self.direction.is_empty() { "" } else { " only" };
        text::join([&self.subject, &self.direction], ", ") + only
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Fabric(usize),
    Host(usize),
    /// A host and a rail.
    Port(usize, usize),
    /// The same, for the way from that port to its GPU.
    Gpu(usize, usize),
    /// A rail, and two groups in order. A pair is two groups of one.
    Between(usize, Vec<usize>, Vec<usize>),
    /// A rare fault that was seen on one link only, and may be in either port or on the route.
    Link(Link),
    /// On a rail, a path that some flow labels take.
    EqualPaths(usize),
    /// Parts of the topology that cannot be told apart, and the rail of any host among them.
    Switches(Vec<Element>, usize),
}

/// The evidence against each part. Between groups, `Sending` is from the first to the second.
#[derive(Default)]
pub(super) struct Blame(BTreeMap<Subject, Vec<(Side, String)>>);

impl Blame {
    pub fn add(&mut self, subject: Subject, words: impl Into<String>) {
        self.add_side(subject, Side::Both, words.into());
    }

    pub fn add_side(&mut self, subject: Subject, side: Side, words: String) {
        self.0.entry(subject).or_default().push((side, words));
    }

    /// A host's port or the host itself, if either is blamed.
    pub fn subject_of_port(&self, host: usize, rail: usize) -> Option<Subject> {
        [Subject::Port(host, rail), Subject::Host(host)]
            .into_iter()
            .find(|s| self.0.contains_key(s))
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.0.keys()
    }

    pub fn add_cause(&mut self, cause: &Cause, directed: bool, words: String) {
        let link = cause.links[0];
        let between = |near: Vec<usize>, far: Vec<usize>| match near < far {
            true => (Subject::Between(link.rail, near, far), Side::Sending),
            false => (Subject::Between(link.rail, far, near), Side::Receiving),
        };
        let (subject, side) = match cause.location.clone() {
            Location::Everywhere => (Subject::Fabric(link.rail), Side::Both),
            Location::Host(host, side) => (Subject::Port(host, link.rail), side),
            Location::Between(near, far) => between(near, far),
            Location::Pair => between(vec![link.from], vec![link.to]),
            Location::EqualPaths => (Subject::EqualPaths(link.rail), Side::Both),
            Location::Switches(hops) => {
                let elements = most_specific(&hops);
                let side = match elements[..] {
                    [Element::Switch(_)] | [_, _, ..] => Side::Both,
                    _ => hops[0].1,
                };
                let has_host =
                    |element: &Element| matches!(element, Element::Host(_) | Element::RoutesOf(_));
                let rail = if elements.iter().any(has_host) { link.rail } else { 0 };
                (Subject::Switches(elements, rail), side)
            }
        };
        self.add_side(subject, if directed { side } else { Side::Both }, words);
    }

    pub fn findings(&mut self, plan: &Plan) -> Vec<Finding> {
        (0..plan.layout.hosts.len()).for_each(|host| self.fold_ports(&plan.layout, host));
        self.0.iter().map(|(subject, evidence)| finding(plan, subject, evidence)).collect()
    }

    /// A host is the one part at fault if it already is blamed itself, or if all its ports are.
    fn fold_ports(&mut self, layout: &Layout, host: usize) {
        let rails = 0..=layout.all_rails();
        let blamed =
            Vec::from_iter(rails.filter(|&rail| self.0.contains_key(&Subject::Port(host, rail))));
        let ports = Vec::from_iter(layout.ports_of(host));
        let stands_out = match ports[..] {
            [(_, only)] => !only.device.is_empty(),
            _ => ports.iter().any(|(rail, _)| !blamed.contains(rail)),
        };
        let whole = !stands_out || self.0.contains_key(&Subject::Host(host));
        for rail in blamed.into_iter().filter(|&rail| whole || rail == layout.all_rails()) {
            let name =
                layout.port(host, rail).map_or_else(|| layout.rail_name(rail), |port| port.name());
            let evidence = self.0.remove(&Subject::Port(host, rail)).into_iter().flatten();
            let named = evidence.map(|(side, words)| (side, text::join([&name, &words], ": ")));
            self.0.entry(Subject::Host(host)).or_default().extend(named);
        }
    }
}

fn finding(plan: &Plan, subject: &Subject, evidence: &[(Side, String)]) -> Finding {
    let (mut finding, ways) = match *subject {
        Subject::Fabric(rail) => {
            let next_step =
                "Check what the hosts share: BIOS, IOMMU and switch settings, and the rate ordered";
            (Finding::new(Part::Fabric, "the fabric", &[], plan, next_step).on(plan, rail), None)
        }
        Subject::Host(host) => {
            let (name, next_step) =
                (&plan.layout.hosts[host], "Check this host, its adapters and its cables");
            let finding = Finding::new(Part::Host, name, &[host], plan, next_step);
            let ports = plan.layout.ports_of(host).map(|(rail, _)| (host, rail));
            (Finding { cables: host_cables(plan, ports), ..finding }, None)
        }
        Subject::Port(host, rail) => {
            let next_step = "Check this port's cable, switch port, adapter and PCIe slot";
            let finding =
                Finding::new(Part::Port, &plan.layout.end(host, rail), &[host], plan, next_step);
            let port = plan.layout.port(host, rail).map(|port| port.name()).unwrap_or_default();
            (Finding { port, cables: host_cables(plan, [(host, rail)]), ..finding }, None)
        }
        Subject::Gpu(host, rail) => (super::gpus::finding(plan, host, rail), None),
        Subject::Between(rail, ref near, ref far) => between(plan, rail, near, far),
        Subject::Link(Link { rail, from, to }) => {
            let (finding, ways) = between(plan, rail, &[from], &[to]);
            let next_step = "Check both ports and their cables, and then the route between them";
            let cables = [host_cables(plan, [(from, rail), (to, rail)]), finding.cables].concat();
            (Finding { next_step, cables, ..finding }, ways)
        }
        Subject::EqualPaths(rail) => {
            let next_step = "Check the cables between the switches. `fabbench p2p --flow-label N` on that link takes the same path";
            let finding =
                Finding::new(Part::Path, "one of several equal paths", &[], plan, next_step);
            (finding.on(plan, rail), None)
        }
        Subject::Switches(ref elements, rail) => switches(plan, elements, rail),
    };
    let ways = ways.unwrap_or(["sending", "receiving"].map(str::to_owned));
    let way = |side: Side| ways.get(side as usize).cloned().unwrap_or_default();
    let sides = BTreeSet::from_iter(evidence.iter().map(|(side, _)| *side));
    let only = sides.first().copied().filter(|_| sides.len() == 1);
    let labelled = |(side, words): &(Side, String)| match only {
        Some(_) => words.clone(),
        None => text::join([&way(*side), words], ", "),
    };
    finding.direction = only.map(way).unwrap_or_default();
    finding.evidence.splice(..0, evidence.iter().map(labelled));
    if let (Part::Port | Part::Host, [[_, switch]]) = (finding.part, &finding.cables[..]) {
        finding.evidence.push(format!("it is cabled to {switch}"));
    }
    finding
}

/// A finding without its evidence, and the names of its two directions.
type Outline = (Finding, Option<[String; 2]>);

impl Finding {
    pub(super) fn new(
        part: Part,
        subject: &str,
        hosts: &[usize],
        plan: &Plan,
        next_step: &'static str,
    ) -> Self {
        Self {
            part,
            subject: subject.to_owned(),
            hosts: hosts.iter().map(|&host| plan.layout.hosts[host].clone()).collect(),
            port: String::new(),
            direction: String::new(),
            cables: Vec::new(),
            evidence: Vec::new(),
            next_step,
        }
    }

    fn on(self, plan: &Plan, rail: usize) -> Self {
        let port = plan.layout.rail_name(rail);
        Self { subject: text::join([&self.subject, &port], " on "), port, ..self }
    }
}

fn host_cables(plan: &Plan, ports: impl IntoIterator<Item = (usize, usize)>) -> Vec<[String; 2]> {
    let cable = |(host, rail)| {
        Some([plan.layout.end(host, rail), plan.wiring.as_ref()?.switch_port(host, rail)?])
    };
    ports.into_iter().filter_map(cable).collect()
}

fn both_ways([one, other]: &[String; 2]) -> Option<[String; 2]> {
    Some([format!("{one} to {other}"), format!("{other} to {one}")])
}

fn between(plan: &Plan, rail: usize, near: &[usize], far: &[usize]) -> Outline {
    let is_pair = near.len() + far.len() == 2;
    let names = [near, far].map(|group| {
        let names = text::some_of(group.iter().map(|&host| &plan.layout.hosts[host]), HOSTS_SHOWN);
        if is_pair { names } else { format!("[{names}]") }
    });
    let (part, next_step) = match is_pair {
        true => (Part::Pair, "Check the switches and cables on the route between these two"),
        false => (Part::Path, "Check the links between these groups' switches"),
    };
    let subject = format!("between {} and {}", names[0], names[1]);
    let mut finding =
        Finding::new(part, &subject, &[near, far].concat(), plan, next_step).on(plan, rail);
    if let Some(wiring) = &plan.wiring {
        let leaves =
            [near, far].map(|group| text::some_of(wiring.leaves_of(group, rail), HOSTS_SHOWN));
        if let [one, other] = &leaves
            && !leaves.contains(&String::new())
        {
            finding.evidence.push(format!("the first is on {one}, and the second on {other}"));
        }
        let link = Link { rail, from: near[0], to: far[0] };
        for link in [link, link.reversed()].into_iter().filter(|_| is_pair) {
            wiring.follow(link, |cable, _| finding.cables.push(wiring.cable(cable).0));
        }
        finding.cables = finding.cables.into_iter().unique().collect();
    }
    (finding, both_ways(&names))
}

fn switches(plan: &Plan, elements: &[Element], rail: usize) -> Outline {
    let wiring = plan.wiring.iter();
    let names =
        wiring.flat_map(|wiring| elements.iter().map(|&e| wiring.name(e, &plan.layout, rail)));
    let (part, next_step) = match elements[0] {
        Element::Cable(_) => {
            (Part::Cable, "Reseat or replace the cable, and check the port at each end")
        }
        Element::Switch(_) => (Part::Switch, "Check this switch and its settings"),
        _ if plan.wiring.as_ref().is_some_and(|wiring| wiring.has_routes()) => {
            (Part::Switch, "Check these cables and the switch")
        }
        _ => (
            Part::Switch,
            "Check the cables to the next switch. On InfiniBand, --routes names the cable",
        ),
    };
    let mut finding = Finding::new(part, &text::join(names, " or "), &[], plan, next_step);
    for &element in elements {
        match element {
            Element::Cable(cable) => {
                finding.cables.extend(plan.wiring.iter().map(|w| w.cable(cable).0))
            }
            Element::Host(host) => {
                finding.hosts.push(plan.layout.hosts[host].clone());
                finding.cables.extend(host_cables(plan, [(host, rail)]));
            }
            _ => {}
        }
    }
    if elements.len() > 1 {
        finding
            .evidence
            .push("the same routes cross these parts, so they cannot be told apart".into());
    }
    let ways = match elements[0] {
        Element::Cable(_) => finding.cables.first().and_then(both_ways),
        _ => Some(["upwards", "downwards"].map(str::to_owned)),
    };
    (finding, ways)
}
