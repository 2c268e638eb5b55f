//! perftest's titles and facts, and the ways in which it repeats a figure.

use std::collections::HashSet;

use statrs::statistics::Statistics;

use super::{Block, Log, MEBIBYTE_IN_MB};
use crate::formulas::{range_pct, tidy};
use crate::{Condition, Memory, MemoryKind, Row, SampleKind};

pub(super) const TOOL: &str = "perftest";

/// What is known before a title.
#[derive(Default)]
pub(super) struct State {
    /// The memory that was allocated for the next test.
    memory: Memory,
}

/// What is known about one test.
#[derive(Default)]
pub(super) struct BlockState {
    /// Only the end that sends prints its TX depth.
    pub is_client: bool,
    /// After the sum of both directions, `--report-both` prints each of them.
    pub in_details: bool,
}

pub(super) fn read(log: &mut Log, line: &str) {
    if let Some(kind) = allocated_memory(line) {
        // Old versions allocate after the title.
        match log.block_of(TOOL).filter(|block| block.columns.is_empty()) {
            Some(block) => block.template.memory = kind.into(),
            None => log.perftest.memory = kind.into(),
        }
    } else if ["Couldn't", "Failed to", "deallocating"].iter().any(|words| line.contains(words)) {
        log.perftest = State::default();
    } else if !begin(log, line)
        && let Some(block) = log.block_of(TOOL)
    {
        let has_rows = !block.rows.is_empty() || block.has_failed_rows;
        if line.trim_start_matches('\'').starts_with("-----") && has_rows {
            block.unfinished = false;
        } else if line.starts_with("Local results") {
            block.perftest.in_details = true;
        } else if line.starts_with("Test with events") {
            block.template.conditions.insert(Condition::Events);
        } else if line.contains(" : ") {
            let fact = pattern!(r"(\w[\w -]*) : ([^\s\[]+)");
            fact.captures_iter(line).for_each(|found| read_fact(log, &found[1], &found[2]));
        }
    }
}

fn allocated_memory(line: &str) -> Option<MemoryKind> {
    let on_accelerator = pattern!(r"\ballocated (\d+ bytes of )?(GPU|MLU|MUSA) buffer");
    match line.split_once("for type CUDA_MEM_") {
        Some((_, "DEVICE")) => Some(MemoryKind::Gpu),
        Some((_, "MANAGED")) => Some(MemoryKind::Managed),
        Some(_) => Some(MemoryKind::Host),
        None => (line.contains(" buffer") && on_accelerator.is_match(line)
            || line.contains("NEURON_RT_VISIBLE_CORES is "))
        .then_some(MemoryKind::Gpu),
    }
}

/// Starts a block if the line is a title.
pub(super) fn begin(log: &mut Log, line: &str) -> bool {
    let title = pattern!(
        r"^(RDMA[_ ]Write|RDMA[_ ]Read|Send|Atomic)[\w ]* (BW|Latency) (forwarding )?(Multicast )?Test$"
    );
    let Some(found) = line.ends_with(" Test").then(|| title.captures(line)).flatten() else {
        return false;
    };
    let mut row = template(&line.replace('_', " "), &found[2] == "BW");
    row.memory = std::mem::take(&mut log.perftest.memory);
    // Where server and client write to one file, the second title follows before any table.
    if let Some(other) = log.blocks.last().filter(|other| other.columns.is_empty())
        && (other.template.test == row.test && row.memory == Memory::default())
    {
        row.memory = other.template.memory;
    }
    let second_title = log.source.is_none()
        && log.block_of(TOOL).is_some_and(|b| b.columns.is_empty() && b.template.test == row.test);
    if !second_title {
        log.begin(row, MEBIBYTE_IN_MB).unfinished = true;
    } else if let Some(block) = log.block() {
        block.template = Row { window: block.template.window, ..row };
    }
    true
}

fn template(title: &str, is_bandwidth: bool) -> Row {
    let has = |words| title.contains(words);
    let with_immediate = has(" imm") || has(" Imm");
    let (program, op) = match () {
        () if has("RDMA Write") => ("write", if with_immediate { "write-imm" } else { "write" }),
        () if has("RDMA Read") => ("read", "read"),
        () if has("Send") => ("send", if with_immediate { "send-imm" } else { "send" }),
        () if has("CMP AND SWAP") => ("atomic", "cmp-swap"),
        () => ("atomic", "fetch-add"),
    };
    let (suffix, sample) = match (is_bandwidth, program) {
        (true, _) if has("Bidirectional") => ("bibw", SampleKind::Window),
        (true, _) => ("bw", SampleKind::Window),
        (false, "read" | "atomic") => ("lat", SampleKind::RoundTrip),
        (false, _) => ("lat", SampleKind::HalfRoundTrip),
    };
    let mut row = Row {
        tool: TOOL.into(),
        test: format!("ib_{program}_{suffix}"),
        op: op.into(),
        ranks: Some(2),
        sample: Some(sample),
        ..Row::default()
    };
    row.conditions.insert_if(has("Post List"), Condition::PostList);
    row.conditions.insert_if(has("Multicast"), Condition::Multicast);
    row
}

pub(super) fn read_fact(log: &mut Log, name: &str, value: &str) {
    let Some(Block { template: row, perftest, .. }) = log.block_of(TOOL) else { return };
    match (name, value) {
        ("Device", _) => row.device = value.into(),
        ("Connection type", _) => row.transport = value.to_lowercase(),
        ("TX depth", _) => {
            perftest.is_client = true;
            row.window = value.parse().ok().filter(|_| row.is_stream());
        }
        ("Number of qps", count) if count != "1" => {
            row.conditions.extend(count.parse().map(Condition::QueuePairs));
        }
        ("Dual-port" | "Dual port", "ON") => row.conditions.insert(Condition::DualPort),
        ("Test with events", _) => row.conditions.insert(Condition::Events),
        ("Use ROCm memory" | "Use MUSA memory", "ON") | ("cuda device", _) => {
            row.memory = MemoryKind::Gpu.into();
        }
        ("Mtu", _) => (log.host.device, log.host.mtu) = (row.device.clone(), value.parse().ok()),
        _ => {}
    }
}

/// With `-C`, perftest prints CPU cycles under the headings for microseconds. Only the numbers
/// tell: they are large, and whole or halved.
pub(super) fn is_in_cycles(row: &Row) -> bool {
    let is_count = |time: f64| time >= 100.0 && time % 0.5 == 0.0;
    row.tool == TOOL
        && [row.min_us, row.p50_us, row.max_us].iter().all(|time| time.is_some_and(is_count))
        && row.p99_us.is_none_or(is_count)
}

/// Leaves one row for each measurement.
pub(super) fn finish(blocks: &mut [Block]) {
    let figures = |row: &Row| {
        let figures = [row.mean_us, row.p50_us, row.bandwidth_mb_s, row.messages_per_s];
        (row.test.clone(), row.size_bytes, figures.map(|figure| figure.map(f64::to_bits)))
    };
    let mut blocks: Vec<_> = blocks.iter_mut().filter(|b| b.template.tool == TOOL).collect();
    blocks.iter_mut().for_each(|block| merge_intervals(block));
    let (clients, servers): (Vec<_>, Vec<_>) =
        blocks.into_iter().partition(|block| block.perftest.is_client);
    let of_clients: HashSet<_> =
        clients.iter().flat_map(|block| &block.rows).map(figures).collect();
    for server in servers {
        server.rows.retain(|row| !of_clients.contains(&figures(row)));
        server.unfinished &= !server.rows.is_empty();
    }
}

/// `--run_infinitely` prints a row for each interval until it is killed, and no closing line.
fn merge_intervals(block: &mut Block) {
    let [first, second, more @ ..] = &block.rows[..] else { return };
    // Two equal rows are from the server and the client.
    let are_intervals = block.unfinished
        && (first != second || !more.is_empty())
        && block.rows.iter().all(|row| row.is_stream() && row.size_bytes == first.size_bytes);
    if !are_intervals {
        return;
    }
    let all =
        |figure: fn(&Row) -> Option<f64>| Vec::from_iter(block.rows.iter().filter_map(figure));
    let bandwidths = all(|row| row.bandwidth_mb_s);
    // The intervals are equally long, so the mean of their rates is the rate of the whole.
    block.rows = vec![Row {
        rounds: Some(block.rows.len() as u64),
        samples: block.rows.iter().filter_map(|row| row.samples).reduce(u64::saturating_add),
        spread_pct: range_pct(&bandwidths),
        bandwidth_mb_s: tidy(bandwidths.mean()),
        messages_per_s: tidy(all(|row| row.messages_per_s).mean()),
        ..first.clone()
    }];
    block.unfinished = false;
}
