//! Which ports the hosts have, which of them form a rail, and what each should carry.

mod align;
mod find;
mod port;

use fabbench_doctor::are_direct_cables;
use fabbench_results::text;
use serde::{Deserialize, Serialize};

pub use self::port::Port;
use crate::Link;

/// The ports that are tested against each other: at most one of each host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rail {
    /// By host.
    pub ports: Vec<Option<Port>>,
    /// The class of the spec whose terms it must meet, if not the spec's own.
    pub(crate) class: Option<usize>,
    /// Whether it is part of the compute fabric, and not of a network beside it, such as for storage.
    pub(crate) is_compute: bool,
    /// Rails of one group can run at full rate at the same time.
    pub(crate) group: usize,
}

impl Rail {
    /// A rail of the compute fabric.
    pub fn new(ports: Vec<Option<Port>>) -> Self {
        Self { ports, class: None, is_compute: true, group: 0 }
    }

    /// The hosts that are on it.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.ports.iter().enumerate().filter_map(|(host, port)| port.as_ref().map(|_| host))
    }
}

/// Why a port is on no rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unused {
    Inactive,
    SlowerNetwork,
    /// No port of its type reaches another host.
    NoOtherHost,
    /// Among hosts that are cabled to each other, it reaches none.
    DeadCable,
}

/// Hosts and rails. One past the last rail's number stands for all rails at once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    /// The hosts' names, whether or not they answer.
    pub hosts: Vec<String>,
    /// The rails.
    pub rails: Vec<Rail>,
    /// By host: the payload that it should carry one way on all main rails at once, in Gb/s.
    pub(crate) all_rails_gbps: Vec<Option<f64>>,
    /// A host, a port's name, and why that port is not tested.
    pub(crate) unused: Vec<(usize, String, Unused)>,
}

impl Layout {
    /// Rails that are known by other means than the hosts' inventories.
    pub fn new(hosts: Vec<String>, rails: Vec<Rail>) -> Self {
        let sum = |host: usize| {
            rails.iter().filter_map(|rail| rail.ports[host].as_ref()).map(|p| p.expected_gbps).sum()
        };
        let all_rails_gbps = (0..hosts.len()).map(sum).collect();
        Self { hosts, rails, all_rails_gbps, unused: Vec::new() }
    }

    /// One rail on which the transport chooses the port, with the nominal rate that it reports for
    /// each host, if any.
    pub fn plain(hosts: Vec<String>, gbps: impl Fn(usize) -> Option<f64>) -> Self {
        let ports = (0..hosts.len()).map(|host| Some(Port::with_rate(gbps(host))));
        let rail = Rail::new(ports.collect());
        Self::new(hosts, vec![rail])
    }

    /// The number that stands for all rails at once.
    pub fn all_rails(&self) -> usize {
        self.rails.len()
    }

    /// A host's port on a rail.
    pub fn port(&self, host: usize, rail: usize) -> Option<&Port> {
        self.rails.get(rail)?.ports[host].as_ref()
    }

    /// A host's ports, with their rails.
    pub fn ports_of(&self, host: usize) -> impl Iterator<Item = (usize, &Port)> {
        (0..self.rails.len()).filter_map(move |rail| Some((rail, self.port(host, rail)?)))
    }

    /// The rails of the compute fabric that most hosts are on.
    pub(crate) fn main_rails(&self) -> Vec<usize> {
        let hosts = (0..self.hosts.len()).filter(|&host| self.ports_of(host).next().is_some());
        let least = hosts.count() / 2 + 1;
        let is_main = |rail: &Rail| rail.is_compute && rail.members().count() >= least;
        (0..self.rails.len()).filter(|&rail| is_main(&self.rails[rail])).collect()
    }

    /// Whether the hosts are cabled to each other, so that each rail has only two.
    pub(crate) fn is_switchless(&self) -> bool {
        let rails = self.rails.iter().enumerate().filter(|(_, rail)| rail.is_compute);
        are_direct_cables(
            rails.flat_map(|(index, rail)| rail.members().map(move |host| (host, index))),
        )
    }

    /// The real rails behind a rail's number.
    pub(crate) fn real_rails(&self, rail: usize) -> Vec<usize> {
        if rail == self.all_rails() { self.main_rails() } else { vec![rail] }
    }

    pub(crate) fn members(&self, rail: usize) -> Vec<usize> {
        let rails = self.real_rails(rail);
        let on_all = |&host: &usize| rails.iter().all(|&rail| self.port(host, rail).is_some());
        (0..self.hosts.len()).filter(|_| !rails.is_empty()).filter(on_all).collect()
    }

    /// What each host should carry one way, in Gb/s, if that is known for any. A host that shows
    /// no rate is held to the lowest of the others.
    pub fn expected_gbps(&self, rail: usize) -> Option<Vec<f64>> {
        let own = |host: usize| match self.rails.get(rail) {
            Some(rail) => rail.ports[host].as_ref()?.expected_gbps,
            None => self.all_rails_gbps[host],
        };
        let lowest = self.members(rail).into_iter().filter_map(own).reduce(f64::min)?;
        Some((0..self.hosts.len()).map(|host| own(host).unwrap_or(lowest)).collect())
    }

    /// The share of its rate that a link keeps while its hosts load all their rails.
    pub(crate) fn share_with_all_rails(&self, link: Link) -> f64 {
        let share = |host| {
            let each: Option<f64> = self.ports_of(host).map(|(_, port)| port.expected_gbps).sum();
            Some(self.all_rails_gbps[host].filter(|&gbps| gbps > 0.0)? / each?)
        };
        [link.from, link.to].into_iter().filter_map(share).fold(1.0, f64::min)
    }

    /// As `node01 mlx5_0:1`.
    pub fn end(&self, host: usize, rail: usize) -> String {
        let port = self.port(host, rail).map(Port::name).unwrap_or_default();
        text::join([&self.hosts[host], &port], " ")
    }

    /// A rail by the name of its first port.
    pub(crate) fn rail_name(&self, rail: usize) -> String {
        match self.rails.get(rail) {
            Some(rail) => rail.ports.iter().flatten().next().map(Port::name).unwrap_or_default(),
            None => "all rails".to_owned(),
        }
    }
}
