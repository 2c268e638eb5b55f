//! The banner and table of nccl-tests. The figures are those of the out-of-place calls.

use std::collections::{BTreeMap, BTreeSet};

use super::Log;
use super::columns::Column;
use crate::{Condition, MemoryKind, Row, SampleKind};

pub(super) const TOOL: &str = "nccl-tests";
const UNNAMED: &str = "a collective";

#[derive(Default)]
pub(super) struct State {
    banner: Banner,
    /// The first cells of a row that a message from NCCL interrupted.
    interrupted: Option<String>,
    /// What the rows suggest for each block whose program is not named.
    likely_programs: BTreeMap<usize, &'static str>,
}

/// What is printed before the next table.
#[derive(Default)]
struct Banner {
    seen: bool,
    program: Option<String>,
    ranks: u64,
    groups: BTreeSet<String>,
}

pub(super) fn read(log: &mut Log, line: &str) {
    let Some(line) = line.strip_prefix("# ") else { return };
    let banner = &mut log.nccl.banner;
    if let Some(path) = line.strip_prefix("Collective test starting: ") {
        let program = path.rsplit('/').next().map(|name| name.trim_end_matches("_mpi").into());
        *banner = Banner { seen: true, program, ..Banner::default() };
    } else if line.starts_with("nThread ") {
        *banner = Banner { seen: true, program: banner.program.take(), ..Banner::default() };
    } else if let Some(found) = pattern!(r"^Rank \d+ (Group \d+ )?Pid ").captures(line) {
        banner.ranks += 1;
        banner.groups.extend(found.get(1).map(|group| group.as_str().to_owned()));
    } else if let Some(version) = pattern!(r"^nccl-tests version (\S+)").captures(line) {
        log.info.tool_version = version[1].into();
    } else if line.to_lowercase().starts_with("size count type ") {
        begin(log);
    } else if line.starts_with("Avg bus bandwidth")
        && let Some(block) = log.block_of(TOOL)
    {
        block.unfinished = false;
    }
}

fn begin(log: &mut Log) {
    let Banner { seen, program, ranks, groups } = std::mem::take(&mut log.nccl.banner);
    let mut row = Row {
        tool: TOOL.into(),
        test: program.unwrap_or_else(|| UNNAMED.into()),
        ranks: (ranks > 0).then_some(ranks),
        sample: Some(SampleKind::Operation),
        memory: MemoryKind::Gpu.into(),
        ..Row::default()
    };
    let groups = groups.len() as u64;
    row.conditions.extend((groups > 1).then(|| Condition::GroupsOf(ranks / groups)));
    // A table that was copied without the banner is not expected to have the summary either.
    log.begin(row, 1.0).unfinished = seen;
}

/// The columns under a header, in lower case and without its `#`.
pub(super) fn columns(header: &str) -> Vec<Column> {
    const MB_IN_GB: f64 = 1000.0;
    let mut columns = Vec::new();
    for name in header.split(' ') {
        let column = match name {
            "size" => Column::Size,
            "time" => Column::Mean,
            "algbw" => Column::Bandwidth(MB_IN_GB),
            "busbw" => Column::BusBandwidth(MB_IN_GB),
            "#wrong" => Column::Validation,
            _ => Column::Other,
        };
        let is_in_place = column != Column::Validation && columns.contains(&column);
        columns.push(if is_in_place { Column::Other } else { column });
        // A time stamp is a date and a time.
        columns.extend((name == "timestamp").then_some(Column::Other));
    }
    columns
}

/// With `NCCL_DEBUG` set, messages can come between the first cells of a row and its figures.
pub(super) fn whole_row(log: &mut Log, line: String) -> Option<String> {
    if log.block_of(TOOL).is_none() {
        return Some(line);
    }
    if line.contains(" NCCL ") {
        let start = pattern!(r"^\d+ \d+ \w+ [a-z]+ (-1|\d+)").find(&line);
        log.nccl.interrupted =
            start.map(|cells| cells.as_str().into()).or(log.nccl.interrupted.take());
        return None;
    }
    Some(match log.nccl.interrupted.take() {
        Some(start) => format!("{start} {line}"),
        None => line,
    })
}

/// Gives the newest row its datatype, operator and root, which older versions print only where
/// they apply.
pub(super) fn after_row(log: &mut Log, line: &str) {
    let index = log.blocks.len() - 1;
    let Some(block) = log.block_of(TOOL) else { return };
    let cells: Vec<&str> = line.split(' ').collect();
    let time = block.columns.iter().position(Column::is_main_figure).unwrap_or(0);
    let (Some([_, count, datatype, rest @ ..]), Some(row)) =
        (cells.get(..time), block.rows.last_mut())
    else {
        return;
    };
    // Sizes that are too small to divide among the ranks are all printed as 0.
    if row.size_bytes == 0 {
        block.rows.pop();
        return;
    }
    let operator =
        rest.iter().find(|cell| cell.starts_with(char::is_alphabetic) && **cell != "none");
    let root = rest.iter().find_map(|cell| cell.parse::<u64>().ok());
    let (datatype, element_bytes) = element(datatype);
    match operator {
        Some(operator) => row.op = format!("{operator}-{datatype}"),
        None => row.conditions.insert_if(datatype != "f32", Condition::Datatype(datatype.into())),
    }
    row.conditions.extend(root.filter(|root| *root != 0).map(Condition::Root));

    let is_divided = count.parse::<u64>().is_ok_and(|count| count < row.size_bytes / element_bytes);
    // These two programs cannot check their in-place results.
    let checks_one_side = cells.iter().filter(|cell| **cell == "N/A").count() == 1;
    let program = match (operator.is_some(), root.is_some(), is_divided) {
        (true, false, false) if checks_one_side => "sendrecv_perf",
        (false, false, _) if checks_one_side => "alltoall_perf",
        (true, false, false) => "all_reduce_perf",
        (true, false, true) => "reduce_scatter_perf",
        (true, true, _) => "reduce_perf",
        (false, false, _) => "all_gather_perf",
        (false, true, false) => "broadcast_perf",
        (false, true, true) => "gather_or_scatter_perf",
    };
    if row.test == UNNAMED {
        log.nccl.likely_programs.insert(index, program);
    }
}

/// fabbench's name for a datatype, and its size.
fn element(datatype: &str) -> (&str, u64) {
    match datatype {
        "float" => ("f32", 4),
        "double" => ("f64", 8),
        "int32" => ("i32", 4),
        "int64" => ("i64", 8),
        "uint32" => (datatype, 4),
        "uint64" => (datatype, 8),
        "half" | "bfloat16" => (datatype, 2),
        _ => (datatype, 1),
    }
}

/// Versions before 2025 do not print the program's name.
pub(super) fn name_tests(log: &mut Log) {
    for (index, program) in std::mem::take(&mut log.nccl.likely_programs) {
        let block = &mut log.blocks[index];
        for row in block.rows.iter_mut().chain([&mut block.template]) {
            row.test = program.into();
        }
        let note = format!("the log does not name its test; its columns suggest {program}");
        if !log.info.notes.contains(&note) {
            log.info.notes.push(note);
        }
    }
}
