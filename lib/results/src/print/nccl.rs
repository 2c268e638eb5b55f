//! The columns of nccl-tests. Only its out-of-place calls are measured.

use std::io::{self, Write};

use super::{Layout, footer, header};
use crate::text::printable;
use crate::{Row, RunInfo, catalog};

const MB_IN_GB: f64 = 1000.0;

#[derive(Default)]
pub(super) struct Nccl {
    /// The bus bandwidths of the current test in GB/s, and whether all its rows were verified.
    block: Option<(Vec<f64>, bool)>,
}

impl Nccl {
    fn summarise(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        let Some((figures, verified)) = self.block.take() else { return Ok(()) };
        if verified {
            writeln!(out, "# Out of bounds values : 0 OK")?;
        }
        if !figures.is_empty() {
            let mean = figures.iter().sum::<f64>() / figures.len() as f64;
            writeln!(out, "# Avg bus bandwidth    : {mean:.4} ")?;
        }
        writeln!(out, "#")
    }
}

impl Layout for Nccl {
    fn begin(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        header(out, info)
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, new_block: bool) -> io::Result<()> {
        if new_block {
            self.summarise(out)?;
            writeln!(out, "# Collective test starting: {}\n#", printable(&row.test))?;
            writeln!(out, "#{:62}out-of-place{:23}in-place", "", "")?;
            let [names, units] =
                [["time", "algbw", "busbw", "#wrong"], ["(us)", "(GB/s)", "(GB/s)", ""]];
            writeln!(
                out,
                "# {}",
                line(10, ["size", "count", "type", "redop", "root"], [names; 2])
            )?;
            writeln!(out, "# {}", line(10, ["(B)", "(elements)", "", "", ""], [units; 2]))?;
        }
        let in_gb = |figure: Option<f64>| figure.map(|mb_s| mb_s / MB_IN_GB);
        let verified = matches!(&*row.verify, "ends" | "all");
        let block = self.block.get_or_insert((Vec::new(), true));
        block.0.extend(in_gb(row.bus_bandwidth_mb_s));
        block.1 &= verified;
        let time = row.rank_avg_us.or(row.mean_us);
        let [time, algorithm, bus] =
            [time, in_gb(row.bandwidth_mb_s), in_gb(row.bus_bandwidth_mb_s)]
                .map(|figure| figure.map_or("N/A".into(), |figure| format!("{figure:.2}")));
        let figures = [&*time, &algorithm, &bus, if verified { "0" } else { "N/A" }];
        writeln!(
            out,
            "{}",
            printable(&line(12, call(row).each_ref().map(String::as_str), [figures, ["N/A"; 4]]))
        )
    }

    /// A run that ended early has no average, so that no script takes it for a whole one.
    fn end(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        if info.outcome().is_ok() {
            self.summarise(out)?;
        }
        footer(out, info)
    }
}

fn line(
    width: usize,
    [size, count, datatype, operator, root]: [&str; 5],
    sides: [[&str; 4]; 2],
) -> String {
    let sides = sides.map(|[time, algorithm, bus, wrong]| {
        format!("  {time:>7}  {algorithm:>6}  {bus:>6}  {wrong:>6}")
    });
    format!(
        "{size:>width$}  {count:>12}  {datatype:>8}  {operator:>6}  {root:>6}{}",
        sides.concat()
    )
}

/// The size, the count of each rank's elements, their type, the operator and the root.
fn call(row: &Row) -> [String; 5] {
    let name = catalog::collective_of(&row.test).unwrap_or_default();
    let (operator, datatype) = row.op.split_once('-').unwrap_or(("none", "f32"));
    let (datatype, bytes) = match datatype {
        "f64" => ("double", 8),
        "i32" => ("int32", 4),
        "i64" => ("int64", 8),
        _ => ("float", 4),
    };
    let is_divided = !matches!(name, "allreduce" | "reduce" | "bcast");
    // Under other names, a row's size is already one rank's block.
    let is_whole = catalog::is_nccl_name(&row.test) || name == "reduce-scatter";
    let ranks = row.ranks.filter(|_| is_divided).unwrap_or(1).max(1);
    let size = if is_whole { row.size_bytes } else { row.size_bytes.saturating_mul(ranks) };
    let has_root =
        matches!(name, "bcast" | "reduce" | "gather" | "gatherv" | "scatter" | "scatterv");
    let root = if has_root { row.conditions.root().unwrap_or(0).to_string() } else { "-1".into() };
    [size.to_string(), (size / ranks / bytes).to_string(), datatype.into(), operator.into(), root]
}
