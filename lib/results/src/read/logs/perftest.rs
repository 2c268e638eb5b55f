//! perftest's titles and facts.

use super::{Log, MEBIBYTE_IN_MB};
use crate::{Condition, Row, SampleKind};

pub(super) const TOOL: &str = "perftest";

pub(super) fn read(log: &mut Log, line: &str) {
    let title = pattern!(r"^(RDMA_Write|RDMA_Read|Send|Atomic)([\w ]*) (BW|Latency) Test$");
    if line.ends_with(" Test")
        && let Some(found) = title.captures(line)
    {
        log.begin(template(&found[1], &found[2], &found[3] == "BW"), MEBIBYTE_IN_MB);
        log.awaiting_end = true;
    } else if let Some(block) = log.block.as_mut().filter(|block| block.template.tool == TOOL) {
        if line.trim_start_matches('\'').starts_with("-----") && block.last_line.is_some() {
            log.awaiting_end = false;
        }
        read_facts(&mut block.template, line);
        if let Some(found) = pattern!(r"^Mtu : (\d+)").captures(line) {
            log.host.mtu = found[1].parse().ok();
            log.host.device.clone_from(&block.template.device);
        }
    }
}

fn template(verb: &str, qualifiers: &str, is_bandwidth: bool) -> Row {
    let (program, op) = match verb {
        "RDMA_Write" if qualifiers.to_lowercase().contains("imm") => ("write", "write-imm"),
        "RDMA_Write" => ("write", "write"),
        "RDMA_Read" => ("read", "read"),
        "Send" => ("send", "send"),
        _ if qualifiers.contains("CMP_AND_SWAP") => ("atomic", "cmp-swap"),
        _ => ("atomic", "fetch-add"),
    };
    let (suffix, sample) = match (is_bandwidth, program) {
        (true, _) if qualifiers.contains("Bidirectional") => ("bibw", SampleKind::Window),
        (true, _) => ("bw", SampleKind::Window),
        (false, "read" | "atomic") => ("lat", SampleKind::RoundTrip),
        (false, _) => ("lat", SampleKind::HalfRoundTrip),
    };
    let variants = [("Post List", Condition::PostList), ("Multicast", Condition::Multicast)];
    let present = variants.into_iter().filter(|(words, _)| qualifiers.contains(words));
    Row {
        tool: TOOL.into(),
        test: format!("ib_{program}_{suffix}"),
        op: op.into(),
        ranks: Some(2),
        sample: Some(sample),
        conditions: present.map(|(_, condition)| condition).collect(),
        ..Row::default()
    }
}

fn read_facts(row: &mut Row, line: &str) {
    let fact = pattern!(r"(Device|Connection type|TX depth|Number of qps) : (\S+)");
    for found in fact.captures_iter(line) {
        match (&found[1], &found[2]) {
            ("Device", name) => row.device = name.into(),
            ("Connection type", kind) => row.transport = kind.to_lowercase(),
            ("TX depth", depth) if row.is_stream() => row.window = depth.parse().ok(),
            ("Number of qps", pairs) if pairs != "1" => {
                row.conditions.extend(pairs.parse().map(Condition::QueuePairs));
            }
            _ => {}
        }
    }
}
