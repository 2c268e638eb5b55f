//! The OSU micro-benchmarks' titles and facts.

use super::{Log, pair_ranks};
use crate::text::join;
use crate::{Condition, Memory, MemoryKind, Row, catalog};

const TOOL: &str = "osu";

pub(super) fn read(log: &mut Log, line: &str) {
    if !line.starts_with('#') {
        return;
    }
    if let Some(title) = pattern!(r"^# OSU(?: MPI |-style | )(.+) Test(?: v(\S+))?").captures(line)
    {
        end_test(log);
        if title[1].to_lowercase().contains("non-blocking") {
            return log.non_blocking.push(title[1].into());
        }
        log.begin(template(&title[1]), 1.0);
        log.datatypes_seen = 0;
        if let Some(version) = title.get(2).filter(|_| log.info.tool == TOOL) {
            log.info.tool_version = version.as_str().into();
        }
    } else if let Some(datatype) = line.strip_prefix("# Datatype: ") {
        // The first is the default; later ones repeat the sizes and must not be mixed with it.
        log.datatypes_seen += 1;
        let is_later = log.datatypes_seen > 1;
        if let Some(row) = log.template(TOOL).filter(|_| is_later) {
            let datatype = datatype.trim_end_matches('.').to_lowercase();
            row.conditions = [Condition::Datatype(datatype)].into_iter().collect();
        }
    } else if let Some(row) = log.template(TOOL) {
        read_fact(row, line);
    }
}

/// A test that crashed leaves its header, and a script goes on to the next.
fn end_test(log: &mut Log) {
    if let Some(block) = log.block.take()
        && block.template.tool == TOOL
        && !block.columns.is_empty()
        && block.last_line.is_none()
    {
        log.info.conclude(Err(&format!("{} gave no figures", block.template.test)));
    }
}

fn read_fact(row: &mut Row, line: &str) {
    if let Some(facts) = pattern!(r"\[ pairs: (\d+) \] \[ window size: (\d+) \]").captures(line) {
        row.ranks = facts[1].parse::<u64>().ok().and_then(|pairs| pairs.checked_mul(2));
        row.window = facts[2].parse().ok();
    } else if let Some(call) = line.strip_prefix("# Window creation: ") {
        row.conditions.insert(Condition::WindowCreation(call.to_lowercase()));
    } else if let Some(call) = line.strip_prefix("# Synchronization: ") {
        row.conditions.insert(Condition::Synchronization(call.to_lowercase()));
    } else if let Some(ends) = pattern!(r" on (\w+) \(\w+\) and .* on (\w+) ").captures(line) {
        row.memory = Memory { src: memory_kind(&ends[1]), dst: memory_kind(&ends[2]) };
    }
}

fn memory_kind(name: &str) -> MemoryKind {
    match name {
        "HOST" => MemoryKind::Host,
        "MANAGED" => MemoryKind::Managed,
        _ => MemoryKind::Gpu,
    }
}

fn template(title: &str) -> Row {
    // On a GPU's buffers, as in "MPI-CUDA Latency", a test samples alike but keeps a name of its own.
    let plain = pattern!(r"^MPI-\S+ ").replace(title, "");
    let known = catalog::TESTS.iter().find(|test| test.osu_title.eq_ignore_ascii_case(&plain));
    let words = title.split(|c: char| !c.is_ascii_alphanumeric());
    let own_name = || format!("osu_{}", join(words, "_").to_lowercase());
    Row {
        test: known.filter(|_| plain == title).map_or_else(own_name, |test| test.osu.into()),
        sample: known.map(|test| test.sample),
        ranks: known.and_then(|test| pair_ranks(test.sample, test.name)),
        tool: TOOL.into(),
        ..Row::default()
    }
}
