//! Gathers everything that speaks against a part into one finding.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fabbench_results::text;
use serde::Serialize;

use crate::Layout;
use crate::causes::{Cause, Location, Side};

const HOSTS_SHOWN: usize = 8;

/// The kind of thing that a finding blames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// A host as a whole.
    Host,
    /// One port, its cable or its switch port.
    Port,
    /// The route between two hosts that are both fine with others.
    Pair,
    /// The route between two groups of hosts.
    Path,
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
    /// What speaks against it.
    pub evidence: Vec<String>,
    /// Where to look.
    pub next_step: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let only = if self.direction.is_empty() { "" } else { " only" };
        let subject = text::join([&self.subject, &self.direction], ", ");
        write!(f, "{subject}{only}: {}. {}.", self.evidence.join("; "), self.next_step)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Fabric(usize),
    Host(usize),
    /// A host and a rail.
    Port(usize, usize),
    /// A rail, and two groups in order. A pair is two groups of one.
    Between(usize, Vec<usize>, Vec<usize>),
}

/// What speaks against each part. Between groups, `Sending` is from the first to the second.
#[derive(Default)]
pub(super) struct Blame(BTreeMap<Subject, Vec<(Side, String)>>);

impl Blame {
    pub fn add(&mut self, subject: Subject, words: impl Into<String>) {
        self.0.entry(subject).or_default().push((Side::Both, words.into()));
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
        };
        self.0.entry(subject).or_default().push((if directed { side } else { Side::Both }, words));
    }

    pub fn findings(mut self, layout: &Layout) -> Vec<Finding> {
        (0..layout.hosts.len()).for_each(|host| self.fold_ports(layout, host));
        self.0.into_iter().map(|(subject, evidence)| finding(layout, subject, evidence)).collect()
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

fn finding(layout: &Layout, subject: Subject, evidence: Vec<(Side, String)>) -> Finding {
    let names =
        |hosts: &[usize]| Vec::from_iter(hosts.iter().map(|&host| layout.hosts[host].clone()));
    let mut ways = ["sending".to_owned(), "receiving".to_owned()];
    let (part, words, hosts, port) = match subject {
        Subject::Fabric(rail) => {
            (Part::Fabric, "the fabric".to_owned(), Vec::new(), layout.rail_name(rail))
        }
        Subject::Host(host) => {
            (Part::Host, layout.hosts[host].clone(), names(&[host]), String::new())
        }
        Subject::Port(host, rail) => {
            let port = layout.port(host, rail).map(|port| port.name()).unwrap_or_default();
            (Part::Port, layout.hosts[host].clone(), names(&[host]), port)
        }
        Subject::Between(rail, near, far) => {
            let (near, far) = (names(&near), names(&far));
            let (part, [one, other]) = match (&near[..], &far[..]) {
                ([one], [other]) => (Part::Pair, [one.clone(), other.clone()]),
                _ => (
                    Part::Path,
                    [&near, &far].map(|group| format!("[{}]", text::some_of(group, HOSTS_SHOWN))),
                ),
            };
            ways = [format!("{one} to {other}"), format!("{other} to {one}")];
            (
                part,
                format!("between {one} and {other}"),
                [near, far].concat(),
                layout.rail_name(rail),
            )
        }
    };
    let way = |side: Side| ways.get(side as usize).cloned().unwrap_or_default();
    let sides = BTreeSet::from_iter(evidence.iter().map(|(side, _)| *side));
    let only = sides.first().copied().filter(|_| sides.len() == 1);
    let labelled = |(side, words): (Side, String)| match only {
        Some(_) => words,
        None => text::join([way(side), words], ", "),
    };
    Finding {
        part,
        subject: text::join([&words, &port], if part == Part::Port { " " } else { " on " }),
        hosts,
        port,
        direction: only.map(way).unwrap_or_default(),
        evidence: evidence.into_iter().map(labelled).collect(),
        next_step: match part {
            Part::Host => "Check this host, its adapters and its cables",
            Part::Port => "Check this port's cable, switch port, adapter and PCIe slot",
            Part::Pair => "Check the switches and cables on the route between these two",
            Part::Path => "Check the links between these groups' switches",
            Part::Fabric => {
                "Check what all hosts share: BIOS, IOMMU and switch settings, and the rate ordered"
            }
        },
    }
}
