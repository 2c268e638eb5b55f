//! The kernel, the processors, the limits and the environment.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::folder::{Folder, field};

/// The running kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: Option<String>,
    /// The boot parameters.
    pub command_line: Option<String>,
    /// The clock source, such as `tsc`.
    pub clock_source: Option<String>,
}

impl Kernel {
    pub(crate) fn read(root: &Folder) -> Self {
        let from_banner = || Some(root.text("proc/version")?.split(' ').nth(2)?.to_owned());
        Self {
            release: root.text("proc/sys/kernel/osrelease").or_else(from_banner),
            command_line: root.text("proc/cmdline"),
            clock_source: root
                .text("sys/devices/system/clocksource/clocksource0/current_clocksource"),
        }
    }
}

pub(crate) fn distribution(root: &Folder) -> Option<String> {
    Some(field(&root.text("etc/os-release")?, "PRETTY_NAME", '=')?.trim_matches('"').to_owned())
}

/// CPU numbers in rising order, written as the kernel does: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct CpuList(Vec<usize>);

impl CpuList {
    /// The most CPUs that Linux can be built for.
    const MOST: usize = 8192;

    /// Reads the kernel's notation, leaving out what is not a CPU number or a range of them.
    pub fn parse(text: &str) -> Self {
        let ranges = text.split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let last = last.trim().parse().ok().filter(|&last| last < Self::MOST)?;
            Some(first.trim().parse().ok()?..=last)
        });
        ranges.flatten().take(Self::MOST).collect()
    }

    pub(crate) fn read(folder: &Folder, file: &str) -> Self {
        Self::parse(&folder.text(file).unwrap_or_default())
    }
}

impl FromIterator<usize> for CpuList {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(BTreeSet::from_iter(cpus).into_iter().collect())
    }
}

impl Deref for CpuList {
    type Target = [usize];
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let runs = self.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

impl From<String> for CpuList {
    fn from(text: String) -> Self {
        Self::parse(&text)
    }
}

impl From<CpuList> for String {
    fn from(cpus: CpuList) -> Self {
        cpus.to_string()
    }
}

/// Processors and their layout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    /// The model's name, or on Arm its implementer and part numbers.
    pub model: Option<String>,
    /// The frequency governor of the first CPU.
    pub governor: Option<String>,
    /// The CPUs that are online.
    pub online: CpuList,
    /// Each NUMA node's CPUs.
    pub numa_nodes: BTreeMap<u32, CpuList>,
    /// The hardware threads of each core that has more than one.
    pub siblings: Vec<CpuList>,
}

impl Cpu {
    pub(crate) fn read(root: &Folder) -> Self {
        let cpus = root.at("sys/devices/system/cpu");
        let online = CpuList::read(&cpus, "online");
        let nodes = root.at("sys/devices/system/node");
        Self {
            model: cpu_model(root),
            governor: cpus.text("cpu0/cpufreq/scaling_governor"),
            numa_nodes: nodes
                .numbered("node")
                .map(|(number, node)| (number, CpuList::read(&node, "cpulist")))
                .collect(),
            siblings: siblings(&cpus, &online),
            online,
        }
    }

    /// The lowest CPU of the core that `cpu` is on: equal for two threads of one core.
    pub fn core_of(&self, cpu: usize) -> usize {
        self.siblings.iter().find(|core| core.contains(&cpu)).map_or(cpu, |core| core[0])
    }
}

fn cpu_model(root: &Folder) -> Option<String> {
    // Only the first entry: the kernel samples the frequency of each CPU that it prints.
    let info = root.head("proc/cpuinfo", 1024)?;
    let get = |key| field(&info, key, ':');
    get("model name").map(str::to_owned).or_else(|| {
        Some(format!("implementer {} part {}", get("CPU implementer")?, get("CPU part")?))
    })
}

fn siblings(cpus: &Folder, online: &CpuList) -> Vec<CpuList> {
    if cpus.text("smt/active").as_deref() == Some("0") {
        return Vec::new();
    }
    let mut seen = BTreeSet::new();
    let cores = online.iter().filter_map(|cpu| {
        seen.insert(*cpu).then_some(())?;
        let core = CpuList::read(cpus, &format!("cpu{cpu}/topology/thread_siblings_list"));
        seen.extend(core.iter());
        (core.len() > 1).then_some(core)
    });
    cores.collect()
}

/// A resource limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    /// At most this many.
    AtMost(u64),
    /// No limit.
    Unlimited,
}

/// A process's limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Bytes that it may lock, and so register with an adapter.
    pub memlock: Option<Limit>,
    /// What it may raise `memlock` to by itself.
    pub memlock_hard: Option<Limit>,
    /// Whether it holds `CAP_IPC_LOCK`, which lifts `memlock`.
    pub memlock_exempt: bool,
    /// Files that it may have open.
    pub open_files: Option<Limit>,
}

impl Limits {
    pub(crate) fn read(root: &Folder, status: &str) -> Self {
        const CAP_IPC_LOCK: u64 = 1 << 14;
        let table = root.text("proc/self/limits").unwrap_or_default();
        let limit = |name, column| {
            let row = table.lines().find_map(|line| line.strip_prefix(name))?;
            match row.split_whitespace().nth(column)? {
                "unlimited" => Some(Limit::Unlimited),
                number => number.parse().ok().map(Limit::AtMost),
            }
        };
        let capabilities =
            field(status, "CapEff", ':').and_then(|mask| u64::from_str_radix(mask, 16).ok());
        // The capability counts only in the first user namespace, which maps every user id.
        let whole_host =
            root.text("proc/self/uid_map").is_none_or(|map| map.ends_with("4294967295"));
        Self {
            memlock: limit("Max locked memory", 0),
            memlock_hard: limit("Max locked memory", 1),
            memlock_exempt: whole_host && capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0),
            open_files: limit("Max open files", 0),
        }
    }
}

const FABRIC_PREFIXES: &str = "FI_ UCX_ PSM_ PSM2_ PSM3_ HFI_ IPATH_ IBV_ RDMAV_ MLX4_ MLX5_ DAT_ \
    I_MPI_FABRICS I_MPI_OFI_ I_MPI_DAPL OMPI_MCA_btl OMPI_MCA_mtl OMPI_MCA_pml";
/// Job keys are secret, and differ in every job.
const SECRET_PARTS: [&str; 5] = ["UUID", "_KEY", "TOKEN", "SECRET", "PASSWORD"];

pub(crate) fn fabric_variables(all: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let wanted = |name: &str| {
        FABRIC_PREFIXES.split(' ').any(|prefix| name.starts_with(prefix))
            && !SECRET_PARTS.iter().any(|part| name.contains(part))
    };
    all.iter().filter(|(name, _)| wanted(name)).map(|(k, v)| (k.clone(), v.clone())).collect()
}
