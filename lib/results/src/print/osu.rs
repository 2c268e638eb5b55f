//! The OSU micro-benchmarks' columns. Like OSU, it prints means.

use std::io::{self, Write};

use super::{Layout, fixed, header};
use crate::text::printable;
use crate::{Row, RunInfo, SampleKind, catalog};

const SIZE_WIDTH: usize = 10;
const FIELD_WIDTH: usize = 20;

#[derive(Default)]
pub(super) struct Osu {
    version: String,
}

impl Layout for Osu {
    fn begin(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        self.version = printable(&info.tool_version);
        header(out, info)
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, new_block: bool) -> io::Result<()> {
        let test = catalog::find(&row.test);
        let name = test.map_or("", |test| test.name);
        let figures = figures(row, name);
        let is_barrier = name.ends_with("barrier");
        if new_block {
            let title = test.map(|test| test.osu_title).filter(|title| !title.is_empty());
            let one_sided = catalog::OSU_ONE_SIDED.iter().find(|(_, name, _)| *name == row.test);
            let title =
                printable(title.or(one_sided.map(|(title, ..)| *title)).unwrap_or(&row.test));
            writeln!(out, "\n# OSU-style {title} Test v{}", self.version)?;
            if let ("multi-bw", Some(ranks), Some(window)) = (name, row.ranks, row.window) {
                writeln!(out, "# [ pairs: {} ] [ window size: {window} ]", ranks / 2)?;
            }
            if is_barrier {
                let names = figures.iter().map(|(name, _)| *name);
                writeln!(out, "# {}", crate::text::join(names, "    "))?;
            } else {
                let names = figures.iter().map(|(name, _)| format!("{name:>FIELD_WIDTH$}"));
                writeln!(out, "{:SIZE_WIDTH$}{}", "# Size", names.collect::<String>())?;
            }
        }
        if !is_barrier {
            write!(out, "{:<SIZE_WIDTH$}", row.size_bytes)?;
        }
        let values = figures.iter().map(|(_, value)| fixed(*value, FIELD_WIDTH, 2));
        writeln!(out, "{}", values.collect::<String>())
    }
}

fn figures(row: &Row, test: &str) -> Vec<(&'static str, Option<f64>)> {
    match row.sample {
        _ if test == "multi-bw" => {
            vec![("MB/s", row.bandwidth_mb_s), ("Messages/s", row.messages_per_s)]
        }
        _ if row.overlap_pct.is_some() => vec![
            ("Overall(us)", row.overall_us),
            ("Compute(us)", row.compute_us),
            ("Pure Comm.(us)", row.mean_us),
            ("Overlap(%)", row.overlap_pct),
        ],
        Some(SampleKind::Window) => vec![("Bandwidth (MB/s)", row.bandwidth_mb_s)],
        Some(SampleKind::Operation) if !test.is_empty() => {
            vec![("Avg Latency(us)", row.rank_avg_us.or(row.mean_us))]
        }
        _ => vec![("Latency (us)", row.mean_us)],
    }
}
