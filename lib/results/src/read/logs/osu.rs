//! The OSU micro-benchmarks' titles and facts.

use super::Log;
use crate::text::join;
use crate::{Condition, Memory, MemoryKind, Row, SampleKind, catalog};

const TOOL: &str = "osu";

pub(super) fn read(log: &mut Log, line: &str) {
    let Some(line) = line.strip_prefix("# ") else { return };
    if let Some(title) = pattern!(r"^OSU(?:-style)? (.+) Test(?: v(\S+))?").captures(line) {
        log.begin(template(&title[1]), 1.0);
        log.osu_datatypes_seen = 0;
        if let Some(version) = title.get(2).filter(|_| log.info.tool == TOOL) {
            log.info.tool_version = version.as_str().into();
        }
    } else if let Some(datatype) = line.strip_prefix("Datatype: ") {
        // The first is the default; later ones repeat the sizes and must not be mixed with it.
        log.osu_datatypes_seen += 1;
        let is_later = log.osu_datatypes_seen > 1;
        if let Some(block) = log.block_of(TOOL).filter(|_| is_later) {
            let conditions = &mut block.template.conditions;
            conditions.retain(|condition| !matches!(condition, Condition::Datatype(_)));
            conditions.insert(Condition::Datatype(datatype.trim_end_matches('.').to_lowercase()));
        }
    } else if let Some(block) = log.block_of(TOOL) {
        read_fact(&mut block.template, line);
    }
}

fn read_fact(row: &mut Row, line: &str) {
    let buffers = pattern!(r"(?:Buffer|Memory) on (\w+) .*(?:Buffer|Memory) on (\w+)");
    if let Some(facts) = pattern!(r"\[ pairs: (\d+) \] \[ window size: (\d+) \]").captures(line) {
        row.ranks = facts[1].parse::<u64>().ok().and_then(|pairs| pairs.checked_mul(2));
        row.window = facts[2].parse().ok();
    } else if let Some(call) = line.strip_prefix("Window creation: ") {
        row.conditions.insert(Condition::WindowCreation(call.to_lowercase()));
    } else if let Some(call) = line.strip_prefix("Synchronization: ") {
        row.conditions.insert(Condition::Synchronization(call.to_lowercase()));
    } else if let Some(ends) = buffers.captures(line) {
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
    // As in "MPI-CUDA Latency". A later line may say that the buffers are on the host after all.
    let accelerator = pattern!(r"-(CUDA|ROCM|OPENACC|SYCL|MANAGED)\b");
    let kind = accelerator.captures(title).map(|found| memory_kind(&found[1]));
    let title = accelerator.replace(title, "").to_lowercase();
    let title = title.trim_start_matches("mpi ").trim_start_matches("one sided ");
    let row = Row { tool: TOOL.into(), memory: kind.unwrap_or_default().into(), ..Row::default() };

    if let Some((_, program, op)) =
        catalog::OSU_ONE_SIDED.iter().find(|(words, ..)| words.eq_ignore_ascii_case(title))
    {
        return Row { test: (*program).into(), op: (*op).into(), ranks: Some(2), ..row };
    }
    match catalog::TESTS.iter().find(|test| test.osu_title.eq_ignore_ascii_case(title)) {
        Some(test) => {
            let is_pair = test.sample != SampleKind::Operation && !test.name.starts_with("multi");
            let ranks = is_pair.then_some(2);
            Row { test: test.osu.into(), sample: Some(test.sample), ranks, ..row }
        }
        None => {
            let words = title.split(|c: char| !c.is_ascii_alphanumeric());
            Row { test: format!("osu_{}", join(words, "_")), ..row }
        }
    }
}
