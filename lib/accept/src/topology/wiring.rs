//! A topology with the tested ports found in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fabbench_inventory::Rate;
use fabbench_results::text;
use itertools::Itertools;

use super::{Adapter, Topology, hex};
use crate::{Layout, Link, Port};

/// A leaf belongs to a rail if at least this many of its ports, and this share, are on that rail.
const RAIL_LEAF: (usize, f64) = (3, 0.75);

/// Switches that have the same leaves below them. Traffic leaves those only by their uplinks.
#[derive(Clone, Debug)]
pub(super) struct Subtree {
    pub top: Vec<usize>,
}

/// What is known of a leaf, which is a switch with a tested port.
#[derive(Clone, Debug, Default)]
pub(super) struct Leaf {
    /// The subtrees that it is in, the smallest first.
    pub subtrees: Vec<usize>,
    /// The number of cables to each switch.
    distances: Vec<Option<u16>>,
}

/// Where each tested port is cabled, and which way its traffic goes.
#[derive(Clone, Debug)]
pub struct Wiring {
    pub(super) topology: Topology,
    /// By rail and host: an index into the topology's adapters.
    pub(super) adapters: Vec<Vec<Option<usize>>>,
    pub(super) subtrees: Vec<Subtree>,
    /// By switch.
    pub(super) leaves: Vec<Leaf>,
    /// By switch and port: a cable, and the index of this end.
    cables: Vec<Vec<Option<(usize, usize)>>>,
    has_routes: bool,
}

impl Wiring {
    /// Finds each port by its node GUID, or else by the names of its host and adapter.
    pub fn new(topology: Topology, layout: &Layout) -> Result<Self, String> {
        let adapters = find_adapters(&topology, layout);
        let tested = adapters.iter().flatten().flatten();
        let leaves = BTreeSet::from_iter(tested.map(|&index| topology.adapters[index].cabled_to.0));
        if leaves.is_empty() {
            let named = text::some_of(topology.adapters.iter().map(|a| &a.description), 2);
            let hosts = text::some_of(&layout.hosts, 2);
            return Err(format!("--topology shows none of the hosts ({hosts}); it shows {named}"));
        }
        let by_port = |switch: &super::Switch| {
            let mut ports = Vec::new();
            for &(cable, end) in &switch.cables {
                let port = usize::from(topology.cables[cable].ends[end].1);
                ports.resize(ports.len().max(port + 1), None);
                ports[port] = Some((cable, end));
            }
            ports
        };
        let mut wiring = Self {
            adapters,
            subtrees: Vec::new(),
            leaves: vec![Leaf::default(); topology.switches.len()],
            cables: topology.switches.iter().map(by_port).collect(),
            has_routes: topology.switches.iter().any(|switch| !switch.routes.is_empty()),
            topology,
        };
        wiring.find_subtrees(&leaves);
        wiring.check_routes(layout).map(|()| wiring)
    }

    fn find_subtrees(&mut self, leaves: &BTreeSet<usize>) {
        let levels = self.topology.distances(leaves.iter().copied());
        let mut below = vec![BTreeSet::new(); levels.len()];
        let mut known = BTreeMap::<BTreeSet<usize>, usize>::new();
        for switch in
            (0..levels.len()).filter(|&s| levels[s].is_some()).sorted_by_key(|&s| levels[s])
        {
            let lower = self.topology.neighbours(switch).filter(|&s| levels[s] < levels[switch]);
            let own = leaves.get(&switch);
            below[switch] = lower.unique().flat_map(|s| &below[s]).chain(own).copied().collect();
            let index = *known.entry(below[switch].clone()).or_insert(self.subtrees.len());
            if index == self.subtrees.len() {
                self.subtrees.push(Subtree { top: vec![switch] });
                below[switch].iter().for_each(|&leaf| self.leaves[leaf].subtrees.push(index));
            } else if levels[self.subtrees[index].top[0]] == levels[switch] {
                self.subtrees[index].top.push(switch);
            }
        }
        for &leaf in leaves {
            self.leaves[leaf].distances = self.topology.distances([leaf]);
        }
    }

    /// Routes of another day or fabric would blame the wrong cable.
    fn check_routes(&self, layout: &Layout) -> Result<(), String> {
        for rail in (0..self.adapters.len()).filter(|_| self.has_routes) {
            for (leaf, hosts) in self.hosts_by_leaf(rail) {
                let from = hosts[0];
                let lost = (0..layout.hosts.len()).find(|&to| {
                    let link = Link { rail, from, to };
                    self.switches_between(link).is_some() && !self.follow(link, |_, _| {})
                });
                if let Some(to) = lost {
                    return Err(format!(
                        "--routes has no way from {} to {}; save --topology and --routes at the same time, for each fabric",
                        self.topology.switches[leaf].name,
                        layout.end(to, rail),
                    ));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn has_routes(&self) -> bool {
        self.has_routes
    }

    fn adapter(&self, host: usize, rail: usize) -> Option<&Adapter> {
        Some(&self.topology.adapters[self.adapters.get(rail)?[host]?])
    }

    pub(super) fn leaf(&self, host: usize, rail: usize) -> Option<usize> {
        Some(self.adapter(host, rail)?.cabled_to.0)
    }

    pub(super) fn hosts_by_leaf(&self, rail: usize) -> BTreeMap<usize, Vec<usize>> {
        let hosts = (0..self.adapters[rail].len()).filter_map(|h| Some((self.leaf(h, rail)?, h)));
        hosts.into_group_map().into_iter().collect()
    }

    /// Sorted by this, the hosts of each subtree are together.
    pub(crate) fn position(&self, host: usize, rail: usize) -> Vec<usize> {
        let subtrees = self.leaf(host, rail).map_or(&[][..], |leaf| &self.leaves[leaf].subtrees);
        subtrees.iter().rev().copied().collect()
    }

    /// The number of switches on the shortest way.
    pub(crate) fn switches_between(&self, link: Link) -> Option<u16> {
        let [from, to] = [link.from, link.to].map(|host| self.leaf(host, link.rail));
        Some(self.leaves[from?].distances[to?]? + 1)
    }

    /// Visits each cable between switches on a link's route, with the end at which the traffic
    /// enters it. Returns whether the route arrives.
    pub(crate) fn follow(&self, link: Link, mut visit: impl FnMut(usize, usize)) -> bool {
        let ends = self.leaf(link.from, link.rail).zip(self.adapter(link.to, link.rail));
        let Some((mut switch, target)) = ends else { return false };
        // A longer route than this is a loop: InfiniBand cannot manage a switch that far away.
        for _ in 0..64 {
            let routes = &self.topology.switches[switch].routes;
            let port = routes.get(usize::from(target.lid)).copied().unwrap_or(0);
            let next = self.cables[switch].get(usize::from(port)).filter(|_| port != 0);
            let Some(&Some((cable, end))) = next else {
                return port != 0 && (switch, port) == target.cabled_to;
            };
            visit(cable, end);
            switch = self.topology.cables[cable].ends[1 - end].0;
        }
        false
    }

    /// The switch port that a host's port is cabled to.
    pub(crate) fn switch_port(&self, host: usize, rail: usize) -> Option<String> {
        Some(self.topology.port_name(self.adapter(host, rail)?.cabled_to))
    }

    /// The names of the leaves of some hosts.
    pub(crate) fn leaves_of(&self, hosts: &[usize], rail: usize) -> Vec<String> {
        let leaves = hosts.iter().filter_map(|&host| self.leaf(host, rail)).unique();
        leaves.map(|leaf| self.topology.switches[leaf].name.clone()).collect()
    }

    pub(crate) fn cable_count(&self) -> usize {
        self.topology.cables.len()
    }

    /// The two ends of a cable between switches, and its rate in the file.
    pub(crate) fn cable(&self, cable: usize) -> ([String; 2], Option<&Rate>) {
        let cable = &self.topology.cables[cable];
        (cable.ends.map(|end| self.topology.port_name(end)), cable.rate.as_ref())
    }

    /// Whether a cable is on a shortest way between two leaves.
    pub(crate) fn is_between_leaves(&self, cable: usize) -> bool {
        let [near, far] = self.topology.cables[cable].ends.map(|(switch, _)| switch);
        let leaves = || self.leaves.iter().enumerate().filter(|(_, l)| !l.distances.is_empty());
        leaves().cartesian_product(leaves()).any(|((_, one), (index, other))| {
            let through = one.distances[near].zip(other.distances[far]).map(|(a, b)| a + 1 + b);
            through.is_some() && through == one.distances[index]
        })
    }

    /// The cables that the file shows slower than the others at both of their switches, with their
    /// rate and the usual one. Switches of two generations can so be mixed.
    pub(crate) fn degraded_cables(&self) -> Vec<(usize, String)> {
        let Topology { switches, cables, .. } = &self.topology;
        let usual = |switch: &super::Switch| {
            let rates = switch.cables.iter().filter_map(|&(cable, _)| cables[cable].rate.as_ref());
            usual_rate(rates).filter(|_| switch.cables.len() > 1)
        };
        let usual = Vec::from_iter(switches.iter().map(usual));
        let degraded = cables.iter().enumerate().filter_map(|(index, cable)| {
            let ends = cable.ends.iter().filter_map(|&(switch, _)| usual[switch]);
            let usual = ends.min_by(|a, b| a.gbps.total_cmp(&b.gbps));
            Some((index, shortfall(cable.rate.as_ref()?, usual)?))
        });
        degraded.collect()
    }

    /// The hosts whose cables on a rail the file shows degraded. What a host says of its own port
    /// is newer than the file.
    pub(crate) fn degraded_ports(&self, layout: &Layout, rail: usize) -> Vec<(usize, String)> {
        let rate = |host| self.adapter(host, rail)?.rate.as_ref();
        let usual = usual_rate((0..layout.hosts.len()).filter_map(rate));
        let degraded = (0..layout.hosts.len()).filter_map(|host| {
            let (in_file, port) = (rate(host)?, layout.port(host, rail)?);
            let is_current = port.rate.as_ref().is_none_or(|rate| rate.gbps <= in_file.gbps);
            let is_suspect = port.trained_gbps.is_none() || port.is_degraded();
            Some((host, shortfall(in_file, usual).filter(|_| is_current && is_suspect)?))
        });
        degraded.collect()
    }

    /// Where most leaves serve one rail each: the ports on a leaf of another rail, as the host, its
    /// rail and the leaf's rail.
    pub(crate) fn ports_on_wrong_leaves(&self) -> Vec<(usize, usize, usize)> {
        let rails = self.adapters.iter().enumerate();
        let ports = rails.flat_map(|(rail, hosts)| (0..hosts.len()).map(move |host| (host, rail)));
        let by_leaf =
            ports.filter_map(|port| Some((self.leaf(port.0, port.1)?, port))).into_group_map();
        let (mut wrong, mut rail_leaves) = (Vec::new(), 0);
        for ports in by_leaf.values() {
            let rails = ports.iter().map(|&(_, rail)| rail).dedup_with_count();
            let Some((count, own)) = rails.max() else { continue };
            if count >= RAIL_LEAF.0 && count as f64 >= RAIL_LEAF.1 * ports.len() as f64 {
                rail_leaves += 1;
                let others = ports.iter().filter(|&&(_, rail)| rail != own);
                wrong.extend(others.map(|&(host, rail)| (host, rail, own)));
            }
        }
        wrong.sort_unstable();
        if 2 * rail_leaves > by_leaf.len() { wrong } else { Vec::new() }
    }
}

/// The most common rate; of equally common ones, the highest.
fn usual_rate<'a>(rates: impl Iterator<Item = &'a Rate>) -> Option<&'a Rate> {
    let sorted = rates.sorted_by(|a, b| a.gbps.total_cmp(&b.gbps));
    sorted.dedup_with_count().max_by_key(|(count, _)| *count).map(|(_, rate)| rate)
}

fn shortfall(rate: &Rate, usual: Option<&Rate>) -> Option<String> {
    let shown = format!("the topology file shows the link at {rate}");
    match usual {
        Some(usual) if rate.gbps < usual.gbps => Some(format!("{shown}, and others at {usual}")),
        _ if rate.lanes.is_some_and(|lanes| lanes < rate.full_lanes()) => {
            Some(format!("{shown}, which is less than its full width"))
        }
        _ => None,
    }
}

fn find_adapters(topology: &Topology, layout: &Layout) -> Vec<Vec<Option<usize>>> {
    // A name with or without its domain, in any case. An address stays whole.
    let short = |name: &str| match name.parse::<std::net::IpAddr>() {
        Ok(_) => name.to_owned(),
        Err(_) => name.split('.').next().unwrap_or_default().to_ascii_lowercase(),
    };
    let numbered = || topology.adapters.iter().enumerate();
    let by_guid = numbered().filter(|(_, a)| a.guid != 0).map(|(n, a)| ((a.guid, a.port), n));
    let by_guid: HashMap<_, _> = by_guid.collect();
    let host_of =
        |adapter: &Adapter| short(adapter.description.split(' ').next().unwrap_or_default());
    let by_host = numbered().into_group_map_by(|(_, adapter)| host_of(adapter));
    let find = |host: &String, port: &Port| {
        let guid = port.identity.split(' ').next().and_then(|guid| hex(&guid.replace(':', "")));
        if let Some(&index) = guid.and_then(|guid| by_guid.get(&(guid, port.number))) {
            return Some(index);
        }
        let own = by_host.get(&short(host))?;
        let is_named = |adapter: &Adapter| {
            adapter.port == port.number
                && adapter.description.split(' ').nth(1) == Some(&port.device)
        };
        // Slurm names only the host. Its switch is taken to stand for each rail's.
        let is_only =
            |adapter: &Adapter| adapter.guid == 0 || own.len() == 1 && layout.rails.len() == 1;
        own.iter().find(|(_, adapter)| is_named(adapter) || is_only(adapter)).map(|(n, _)| *n)
    };
    let rail = |rail: &crate::Rail| {
        layout
            .hosts
            .iter()
            .zip(&rail.ports)
            .map(|(host, port)| find(host, port.as_ref()?))
            .collect()
    };
    layout.rails.iter().map(rail).collect()
}
