//! The Intel MPI Benchmarks' columns. Like IMB, it prints means.

use std::io::{self, Write};

use super::{Layout, fixed, header};
use crate::text::printable;
use crate::{Condition, Row, RunInfo, SampleKind, catalog};

const FIELD_WIDTH: usize = 13;

pub(super) struct Imb;

/// A heading, a value and its decimals.
type Field = (&'static str, Option<f64>, usize);

impl Layout for Imb {
    fn begin(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        writeln!(out, "# IMB-style output")?;
        header(out, info)
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, new_block: bool) -> io::Result<()> {
        let test = catalog::find(&row.test);
        let fields = fields(row, test.map_or("", |test| test.name));
        if new_block {
            let name = test.map(|test| test.imb).filter(|name| !name.is_empty());
            let rule = format!("#{}", "-".repeat(FIELD_WIDTH * fields.len() - 1));
            writeln!(out, "\n{rule}\n# Benchmarking {} ", printable(name.unwrap_or(&row.test)))?;
            writeln!(out, "# #processes = {} \n{rule}", row.ranks.unwrap_or(2))?;
            if row.conditions.contains(&Condition::NonAggregate) {
                writeln!(out, "#    MODE: NON-AGGREGATE ")?;
            }
            let names = fields.iter().map(|(name, ..)| format!("{name:>FIELD_WIDTH$}"));
            writeln!(out, "{}", names.collect::<String>())?;
        }
        let values = fields.iter().map(|&(_, value, places)| fixed(value, FIELD_WIDTH, places));
        writeln!(out, "{}", values.collect::<String>())
    }
}

fn fields(row: &Row, test: &str) -> Vec<Field> {
    let time = ("t[usec]", row.mean_us, 2);
    let bandwidth = ("Mbytes/sec", row.bandwidth_mb_s, 2);
    let rate = ("Msg/sec", row.messages_per_s, 0);
    let over_ranks = vec![
        ("t_min[usec]", row.rank_min_us.or(row.mean_us), 2),
        ("t_max[usec]", row.rank_max_us.or(row.mean_us), 2),
        ("t_avg[usec]", row.rank_avg_us.or(row.mean_us), 2),
    ];
    let mut fields = vec![("#repetitions", Some(row.samples.unwrap_or(0) as f64), 0)];
    fields.extend(match (test, row.sample) {
        _ if row.overlap_pct.is_some() => vec![
            ("t_ovrl[usec]", row.overall_us, 2),
            ("t_pure[usec]", row.mean_us, 2),
            ("t_CPU[usec]", row.compute_us, 2),
            ("overlap[%]", row.overlap_pct, 2),
        ],
        (_, Some(SampleKind::Window)) => vec![bandwidth, rate],
        ("sendrecv" | "exchange", _) => [over_ranks, vec![bandwidth]].concat(),
        ("unirandom" | "birandom" | "corandom", _)
        | ("stencil2d" | "stencil3d" | "sendrecv-replace", _) => {
            vec![("t[usec]", row.rank_avg_us.or(row.mean_us), 2), bandwidth, rate]
        }
        (_, Some(SampleKind::Operation)) if row.src.is_empty() => over_ranks,
        _ => {
            let size_over_time = row.mean_us.map(|micros| row.size_bytes as f64 / micros);
            vec![time, ("Mbytes/sec", row.bandwidth_mb_s.or(size_over_time), 2)]
        }
    });
    if !test.ends_with("barrier") {
        fields.insert(0, ("#bytes", Some(row.size_bytes as f64), 0));
    }
    fields
}
