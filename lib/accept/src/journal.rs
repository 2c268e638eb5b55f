//! The file from which a run is resumed: a line that describes the plan, then one for each entry.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use serde_json::{Value, json};

use crate::{Entry, Evidence, Link, Plan, Reading};

/// The journal's name in a run's folder.
pub const FILE: &str = "accept.jsonl";

const LONGEST_LINE: u64 = 1 << 20;

/// Writes a journal.
#[derive(Debug)]
pub struct Journal(BufWriter<File>);

/// What must agree for two runs' figures to be judged together.
fn header(plan: &Plan) -> Value {
    json!({
        "format": 1,
        "hosts": plan.layout.hosts,
        "rails": Vec::from_iter((0..plan.layout.rails.len()).map(|rail| plan.layout.rail_name(rail))),
        "transport": plan.transport,
    })
}

impl Journal {
    /// Starts a journal in a run's folder.
    pub fn create(folder: &Path, plan: &Plan) -> io::Result<Self> {
        let mut out = BufWriter::new(File::create_new(folder.join(FILE))?);
        writeln!(out, "{}", header(plan)).map(|()| Self(out))
    }

    /// Appends entries, which then outlive this process.
    pub fn save(&mut self, entries: &[Entry]) -> io::Result<()> {
        for entry in entries {
            serde_json::to_writer(&mut self.0, entry)?;
            writeln!(self.0)?;
        }
        self.0.flush()
    }
}

/// An earlier run's journal, known to be of the same plan.
#[derive(Debug)]
pub struct SavedJournal(BufReader<File>);

impl SavedJournal {
    /// Opens the journal in a run's folder.
    pub fn open(folder: &Path, plan: &Plan) -> io::Result<Self> {
        let mut earlier = Self(BufReader::new(File::open(folder.join(FILE))?));
        let theirs: Value = serde_json::from_slice(&earlier.line()?.unwrap_or_default())?;
        let ours = header(plan);
        match ours.as_object().into_iter().flatten().find(|(key, value)| theirs[key] != **value) {
            Some((key, _)) => Err(io::Error::other(format!(
                "that run differs from this one in its {key}; give the same arguments as then"
            ))),
            None => Ok(earlier),
        }
    }

    /// Copies it into a new journal, and returns its evidence. Hosts that died get a new chance.
    pub fn replay(mut self, plan: &Plan, journal: &mut Journal) -> io::Result<Evidence> {
        let mut evidence = Evidence::new(plan.layout.hosts.len());
        while let Some(line) = self.line()? {
            let entry = serde_json::from_slice(&line)?;
            if !fits(&entry, plan) {
                return Err(io::Error::other("it names a host or a rail that does not exist"));
            }
            evidence.add(&entry);
            journal.0.write_all(&line)?;
        }
        evidence.earlier_deaths = std::mem::take(&mut evidence.dead);
        journal.0.flush().map(|()| evidence)
    }

    /// A last line that was cut short by a kill does not count.
    fn line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        self.0.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        Ok(line.ends_with(b"\n").then_some(line))
    }
}

fn fits(entry: &Entry, plan: &Plan) -> bool {
    let (hosts, all) = (plan.layout.hosts.len(), plan.layout.all_rails());
    let exists = |link: &Link| link.from.max(link.to) < hosts && link.rail <= all;
    match entry {
        Entry::Measured { link, reading: Reading::Corrupt(way, _), .. } => {
            exists(link) && exists(way)
        }
        Entry::Measured { link, .. } => exists(link),
        Entry::Baseline(host, rail, _) => *host < hosts && *rail < all,
        Entry::HostLost(host, _) => *host < hosts,
        Entry::Soaked(_) => true,
    }
}
