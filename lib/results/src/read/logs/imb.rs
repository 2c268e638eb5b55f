//! The Intel MPI Benchmarks' banner and block titles.

use super::{Log, MEBIBYTE_IN_MB};
use crate::{Condition, MemoryKind, Row, catalog};

const TOOL: &str = "imb";
const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// What the banner says about the blocks below it.
#[derive(Default)]
pub(super) struct Banner {
    /// A year and an update, or an early release such as 3.2.
    version: Option<(u32, u32)>,
    touches_buffers: bool,
    memory: MemoryKind,
    /// Whether IMB has yet to print the line that it ends with.
    pub awaiting_end: bool,
}

pub(super) fn read(log: &mut Log, line: &str) {
    let Some(line) = line.strip_prefix("# ") else { return };
    let banner = pattern!(r"^Intel ?\(R\) MPI Benchmarks?(?: Suite)? V?((\d+)(?:\.(\d+))?[^,]*)");
    if let Some(found) = banner.captures(line) {
        let update = found.get(3).and_then(|update| update.as_str().parse().ok()).unwrap_or(0);
        let version = found[2].parse().ok().map(|year| (year, update));
        if log.imb.awaiting_end {
            log.info.conclude(Err(super::CUT_OFF));
        }
        let touches_buffers = line.contains("IMB-P2P");
        let memory = if line.contains("(GPU)") { MemoryKind::Gpu } else { MemoryKind::Host };
        log.imb = Banner { version, touches_buffers, memory, awaiting_end: true };
        log.info.tool_version = found[1].into();
    } else if let Some(found) = pattern!(r"-mem_alloc_type (\w+)").captures(line) {
        log.imb.memory = match &found[1] {
            "device" => MemoryKind::Gpu,
            "shared" => MemoryKind::Managed,
            _ => MemoryKind::Host,
        };
    } else if let Some(name) = line.strip_prefix("Benchmarking ") {
        begin(log, name);
    } else if line.starts_with("All processes entering MPI_Finalize") {
        log.imb.awaiting_end = false;
    } else if let Some(release) = line.strip_prefix("Release : ") {
        log.host.kernel = release.into();
    } else if let Some(started) = line.strip_prefix("Date : ").and_then(date) {
        log.info.started = started;
    } else if let Some(block) = log.block_of(TOOL) {
        read_fact(&mut block.template, line);
    }
}

fn begin(log: &mut Log, name: &str) {
    let version = log.imb.version;
    let streams = matches!(name, "Uniband" | "Biband");
    let row = Row {
        tool: TOOL.into(),
        test: name.into(),
        sample: catalog::find(name).map(|test| test.sample),
        window: version.filter(|_| streams).map(|v| if v < (2021, 2) { 64 } else { 256 }),
        conditions: log
            .imb
            .touches_buffers
            .then_some(Condition::BuffersTouched)
            .into_iter()
            .collect(),
        memory: log.imb.memory.into(),
        kernel: log.host.kernel.clone(),
        ..Row::default()
    };
    let binary_megabytes = version.is_some_and(|(year, _)| year < 2018);
    log.begin(row, if binary_megabytes { MEBIBYTE_IN_MB } else { 1.0 });
}

fn read_fact(row: &mut Row, line: &str) {
    let number = |digits: &str| digits.parse::<u64>().ok();
    if let Some(found) = pattern!(r"#processes = (\d+)").captures(line) {
        row.ranks = number(&found[1]);
    } else if let Some(found) = pattern!(r"^\( (\d+) groups of (\d+) processes").captures(line) {
        row.ranks = number(&found[1]).zip(number(&found[2])).and_then(|(a, b)| a.checked_mul(b));
        row.conditions.extend(number(&found[2]).map(Condition::GroupsOf));
    } else if let Some(mode) = line.strip_prefix("MODE: ") {
        row.conditions.insert(Condition::from_token(mode));
    }
}

/// From C's `asctime` form. The log names no time zone, so neither does the result.
fn date(text: &str) -> Option<String> {
    let [_, month, day, time, year] = text.split(' ').collect::<Vec<_>>()[..] else { return None };
    let month = MONTHS.iter().position(|name| *name == month)? + 1;
    Some(format!("{year}-{month:02}-{day:0>2}T{time}"))
}
