//! The file from which a run is continued: a line with the plan, then one for each entry.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use fabbench_inventory::Inventory;
use fabbench_results::RunInfo;
use serde::Deserialize;
use serde_json::json;

use crate::{Entry, Evidence, Layout, Link, MOST_HOSTS, Plan, Port, Rail, Reading, Time};

/// The journal's name in a run's folder.
pub const FILE: &str = "accept.jsonl";

const FORMAT: u32 = 2;
/// The first line describes every port of every host.
const LONGEST_LINE: u64 = 256 << 20;

/// Writes a journal.
#[derive(Debug)]
pub struct Journal(BufWriter<File>);

impl Journal {
    /// Starts a journal in a run's folder.
    pub fn create(folder: &Path, plan: &Plan) -> io::Result<Self> {
        let mut out = BufWriter::new(File::create_new(folder.join(FILE))?);
        writeln!(out, "{}", json!({ "format": FORMAT, "plan": plan })).map(|()| Self(out))
    }

    /// Appends entries, which then outlive this process.
    pub fn save(&mut self, entries: &[Entry]) -> io::Result<()> {
        entries.iter().try_for_each(|entry| self.write(entry))?;
        self.0.flush()
    }

    pub(crate) fn write(&mut self, entry: &Entry) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, entry)?;
        writeln!(self.0)
    }
}

#[derive(Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    plan: Plan,
    /// Format 1 has only these, and the transport.
    #[serde(default)]
    hosts: Vec<String>,
    #[serde(default)]
    rails: Vec<String>,
}

/// An earlier run.
#[derive(Debug)]
pub struct SavedRun {
    /// Its plan. The wiring is not saved.
    pub plan: Plan,
    /// Of a run in format 1: the command line, from which the caller must fill the plan's options.
    pub format_1_command: Option<Vec<String>>,
    folder: PathBuf,
    /// The entries that format 1 lacks at its start.
    opening: Vec<Entry>,
}

impl SavedRun {
    /// Reads the plan of the run in a folder.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut file = BufReader::new(File::open(folder.join(FILE))?);
        let header: Header = serde_json::from_slice(&line(&mut file)?.unwrap_or_default())?;
        let folder = folder.to_owned();
        let saved = match header.format {
            1 => Self::of_format_1(folder, header)?,
            FORMAT => {
                Self { plan: header.plan, format_1_command: None, folder, opening: Vec::new() }
            }
            _ => return Err(io::Error::other("a newer version of fabbench wrote it")),
        };
        match is_consistent(&saved.plan) {
            true => Ok(saved),
            false => Err(io::Error::other(format!("the first line of its {FILE} is damaged"))),
        }
    }

    /// The hardware and the date are in run.json. A host is on a rail if it had an active port of
    /// the rail's name; where it had not, its figures are measured again.
    fn of_format_1(folder: PathBuf, Header { hosts, rails, .. }: Header) -> io::Result<Self> {
        let info: RunInfo = serde_json::from_slice(&std::fs::read(folder.join("run.json"))?)?;
        let inventory = |name: &String| {
            Inventory::deserialize(&info.hosts.iter().find(|host| host.name == *name)?.inventory)
                .ok()
        };
        let inventories = Vec::from_iter(hosts.iter().map(inventory));
        let rail = |name: &String| {
            let port = |inventory: &Option<Inventory>| {
                let inventory = inventory.as_ref()?;
                let Some((device, number)) = name.rsplit_once(':') else {
                    return Some(Port::default());
                };
                let number =
                    number.parse().ok().filter(|&n| inventory.port(device, n).is_some())?;
                Some(Port::read(inventory, device, number, None))
            };
            Rail::new(inventories.iter().map(port).collect())
        };
        let layout = Layout::new(hosts, rails.iter().map(rail).collect());
        let started = humantime::parse_rfc3339(&info.started).map(Time::from).unwrap_or_default();
        let (absent, renewed) = Default::default();
        Ok(Self {
            plan: Plan { layout, transport: info.transport, ..Plan::default() },
            format_1_command: Some(info.command),
            folder,
            opening: vec![Entry::Time(started), Entry::Started { absent, renewed }],
        })
    }

    /// All that it measured.
    pub fn evidence(&self) -> io::Result<Evidence> {
        let mut evidence = Evidence::new(self.plan.layout.hosts.len());
        self.read_entries(|entry| {
            evidence.add(&entry);
            Ok(())
        })?;
        Ok(evidence)
    }

    pub(crate) fn read_entries(
        &self,
        mut take: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut file = BufReader::new(File::open(self.folder.join(FILE))?);
        line(&mut file)?;
        self.opening.iter().cloned().try_for_each(&mut take)?;
        while let Some(line) = line(&mut file)? {
            let mut entry: Entry = serde_json::from_slice(&line)?;
            let (hosts, all) = (self.plan.layout.hosts.len(), self.plan.layout.all_rails());
            if !for_each_place(&mut entry, |host, rail| {
                host < hosts && rail.is_none_or(|r| *r <= all)
            }) {
                return Err(io::Error::other("it names a host or a rail that does not exist"));
            }
            take(entry)?;
        }
        Ok(())
    }
}

/// A last line that was cut short by a kill does not count.
fn line(file: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    file.take(LONGEST_LINE).read_until(b'\n', &mut line)?;
    Ok(line.ends_with(b"\n").then_some(line))
}

fn is_consistent(Plan { layout, retested, earlier_bisection, .. }: &Plan) -> bool {
    let hosts = layout.hosts.len();
    let mut named = (retested.keys().chain(retested.values().flatten()))
        .chain(earlier_bisection.iter().flat_map(|link| [&link.from, &link.to]))
        .chain(layout.unused.iter().map(|(host, ..)| host));
    (1..=MOST_HOSTS).contains(&hosts)
        && named.all(|&host| host < hosts)
        && earlier_bisection.iter().all(|link| link.rail == layout.all_rails())
        && layout.all_rails_gbps.len() == hosts
        && layout.rails.iter().all(|rail| rail.ports.len() == hosts)
}

/// Calls `holds` with each host that an entry names, and with each rail once, which it may change.
/// Returns whether it held for all.
pub(crate) fn for_each_place(
    entry: &mut Entry,
    mut holds: impl FnMut(usize, Option<&mut usize>) -> bool,
) -> bool {
    let mut of_link =
        |link: &mut Link| holds(link.from, Some(&mut link.rail)) && holds(link.to, None);
    match entry {
        Entry::Measured { link, reading: Reading::Corrupt(way, _), .. } => {
            of_link(link) && of_link(way)
        }
        Entry::PortFailed(host, link, ..) => link.touches(*host) && of_link(link),
        Entry::Measured { link, .. }
        | Entry::BadPath { link, .. }
        | Entry::Outage(link, _)
        | Entry::SlowInterval(link, _)
        | Entry::SlowAlone(link, _) => of_link(link),
        Entry::Baseline(host, rail, _) | Entry::FinalCounters(host, rail, _) => {
            holds(*host, Some(rail))
        }
        Entry::WithinHost { rails: (from, to), .. } => holds(0, Some(from)) && holds(0, Some(to)),
        Entry::Gpu(end, _) => holds(end.host, Some(&mut end.rail)),
        Entry::AllReduce(result) => result.hosts.iter().all(|&host| holds(host, None)),
        Entry::HostLost(host, _) => holds(*host, None),
        Entry::Started { absent, renewed } => absent.union(renewed).all(|&host| holds(host, None)),
        Entry::Time(_) | Entry::Checks(_) | Entry::Tuned(_) | Entry::Soaked(_) => true,
    }
}
