//! The switches and cables of a fabric, from the files that its own tools write.

mod ibnetdiscover;
mod locate;
mod quick;
mod routes;
mod slurm;
mod wiring;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use fabbench_inventory::Rate;
use itertools::Itertools;

pub(crate) use self::locate::{Element, Hop, most_specific};
pub use self::wiring::Wiring;
use crate::input::read_text;

const MOST_TOPOLOGY_MEBIBYTES: u64 = 64;
const MOST_ROUTES_MEBIBYTES: u64 = 2048;
/// One InfiniBand subnet cannot address more.
const MOST_SWITCHES: usize = 48 << 10;

#[derive(Clone, Debug, Default)]
struct Switch {
    name: String,
    /// Zero where the file has none.
    guid: u64,
    /// Its cables to other switches, each with the index of its own end.
    cables: Vec<(usize, usize)>,
    /// The port that leads to each LID; zero for none.
    routes: Vec<u8>,
}

/// A switch and one of its ports. The port is zero where the file names none.
type SwitchPort = (usize, u8);

/// A cable between two switches.
#[derive(Clone, Debug)]
struct Cable {
    ends: [SwitchPort; 2],
    rate: Option<Rate>,
}

/// A host's port, as the file shows it.
#[derive(Clone, Debug)]
struct Adapter {
    /// As `node01 mlx5_0`, or only the host's name.
    description: String,
    /// The node GUID, the port's number and its LID are zero where the file has none.
    guid: u64,
    port: u8,
    lid: u16,
    cabled_to: SwitchPort,
    rate: Option<Rate>,
}

/// One or more fabrics.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    switches: Vec<Switch>,
    cables: Vec<Cable>,
    adapters: Vec<Adapter>,
}

impl Topology {
    /// Reads outputs of `ibnetdiscover` or Slurm's topology.conf, and then forwarding tables.
    /// An error names the file and the line.
    pub fn open(topologies: &[PathBuf], routes: &[PathBuf]) -> Result<Self, String> {
        let mut topology = Self::default();
        for path in topologies {
            let text =
                read_text(path, MOST_TOPOLOGY_MEBIBYTES).map_err(refusal("topology", path))?;
            let read = if slurm::is_topology(&text) { slurm::read } else { ibnetdiscover::read };
            read(&text, &mut topology).map_err(refusal("topology", path))?;
        }
        for path in routes {
            let text = read_text(path, MOST_ROUTES_MEBIBYTES).map_err(refusal("routes", path))?;
            routes::read(&text, &mut topology).map_err(refusal("routes", path))?;
        }
        // Switches without a name of their own all show their model.
        let names = topology.switches.iter().map(|switch| switch.name.clone()).counts();
        for switch in topology.switches.iter_mut().filter(|s| names[&s.name] > 1 && s.guid != 0) {
            switch.name += &format!(" ({:#018x})", switch.guid);
        }
        Ok(topology)
    }

    fn add_switch(&mut self, name: &str, guid: u64) -> Result<usize, String> {
        if self.switches.len() == MOST_SWITCHES {
            return Err(format!("there are more than {MOST_SWITCHES} switches, the limit"));
        }
        self.switches.push(Switch { name: name.to_owned(), guid, ..Switch::default() });
        Ok(self.switches.len() - 1)
    }

    fn add_cable(&mut self, cable: Cable) {
        for (end, &(switch, _)) in cable.ends.iter().enumerate() {
            self.switches[switch].cables.push((self.cables.len(), end));
        }
        self.cables.push(cable);
    }

    fn switches_by_guid(&self) -> BTreeMap<u64, usize> {
        let numbered = self.switches.iter().enumerate();
        numbered.filter(|(_, s)| s.guid != 0).map(|(index, s)| (s.guid, index)).collect()
    }

    fn neighbours(&self, switch: usize) -> impl Iterator<Item = usize> {
        let cables = self.switches[switch].cables.iter();
        cables.map(|&(cable, end)| self.cables[cable].ends[1 - end].0)
    }

    /// The number of cables from the nearest of some switches to each switch.
    fn distances(&self, starts: impl IntoIterator<Item = usize>) -> Vec<Option<u16>> {
        let mut distances = vec![None; self.switches.len()];
        let (mut reached, mut distance) = (Vec::from_iter(starts), 0);
        while !reached.is_empty() {
            reached.retain(|&switch| {
                let is_new = distances[switch].is_none();
                distances[switch].get_or_insert(distance);
                is_new
            });
            reached = reached.iter().flat_map(|&switch| self.neighbours(switch)).collect();
            distance += 1;
        }
        distances
    }

    /// As `leaf3 port 17`.
    fn port_name(&self, (switch, port): SwitchPort) -> String {
        let name = &self.switches[switch].name;
        if port == 0 { name.clone() } else { format!("{name} port {port}") }
    }
}

fn refusal<E: Display>(option: &str, path: &Path) -> impl Fn(E) -> String {
    move |why| format!("--{option} {}: {why}", path.display())
}

/// Each line without the blanks around it, and its number.
fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.split_inclusive('\n').flat_map(|line| line.trim().split('\r')).map(str::trim))
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
}

/// The word after a keyword.
fn word_after<'a>(text: &'a str, keyword: &str) -> Option<&'a str> {
    text.split_whitespace().skip_while(|word| !word.eq_ignore_ascii_case(keyword)).nth(1)
}
