//! The default output: a block per test, with the columns that it has.

use std::io::{self, Write};

use super::by_host::ByHost;
use super::{Layout, footer, header};
use crate::text::{figure, join, printable, size};
use crate::{Row, RunInfo};

#[derive(Default)]
pub(super) struct Table {
    /// Which of [`cells`] the current block shows.
    shown: Vec<bool>,
    by_host: Option<ByHost>,
}

impl Layout for Table {
    fn begin(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        self.by_host = info.plan.get("pairs").map(|_| ByHost::default());
        header(out, info)
    }

    fn row(&mut self, out: &mut Vec<u8>, row: &Row, new_block: bool) -> io::Result<()> {
        let cells = match row.time_s {
            Some(time_s) => interval_cells(row, time_s),
            None => {
                self.by_host.iter_mut().for_each(|summary| summary.add(row));
                cells(row)
            }
        };
        if new_block {
            self.shown = cells.iter().map(|cell| cell.text.is_some()).collect();
            writeln!(out, "\n{}", printable(&heading(row)))?;
            writeln!(out, "{}", self.line(&cells, |cell| cell.heading))?;
        }
        let line = self.line(&cells, |cell| cell.text.as_deref().unwrap_or("-"));
        writeln!(out, "{}", printable(&join([line, remarks(row)], "  ")))
    }

    fn end(&mut self, out: &mut Vec<u8>, info: &RunInfo) -> io::Result<()> {
        self.by_host.iter().try_for_each(|summary| summary.write(out))?;
        if !info.summary.is_empty() {
            writeln!(out, "\nSummary")?;
        }
        info.summary.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
        footer(out, info)
    }
}

impl Table {
    fn line(&self, cells: &[Cell], text: impl Fn(&Cell) -> &str) -> String {
        (cells.iter().zip(&self.shown))
            .filter(|(_, shown)| **shown)
            .map(|(cell, _)| format!(" {:>1$}", text(cell), cell.width))
            .collect()
    }
}

struct Cell {
    heading: &'static str,
    width: usize,
    text: Option<String>,
}

fn heading(row: &Row) -> String {
    let details = [
        row.sample
            .filter(|_| !row.is_stream())
            .map(|kind| format!("each time is {}", kind.describe(&row.test))),
        Some(row.method.clone()),
        match row.verify.as_str() {
            "ends" => Some("data verified".into()),
            "all" => Some("every message verified".into()),
            "off" => Some("data not verified".into()),
            _ => None,
        },
    ];
    let links_follow = row.time_s.map(|_| join([&row.test, &row.transport, &row.op], " "));
    join([links_follow.unwrap_or_else(|| row.title()), join(details.iter().flatten(), ", ")], ": ")
}

fn cells(row: &Row) -> Vec<Cell> {
    let cell = |heading, width, text| Cell { heading, width, text };
    let number = |heading, value: Option<f64>| cell(heading, 9, value.map(figure));
    let percent = |heading, value: Option<f64>| cell(heading, 7, value.map(|v| format!("{v:.1}%")));
    let time = |heading, value: Option<f64>| number(heading, value.filter(|_| !row.is_stream()));
    // Our own rows keep a column for a tail that other sizes may have enough samples for.
    let tail = |heading, value| {
        let mut tail = time(heading, value);
        if row.rounds.is_some() && row.p50_us.is_some() && !row.is_stream() {
            tail.text.get_or_insert_with(|| "-".into());
        }
        tail
    };
    let rate = row.messages_per_s.filter(|_| row.is_stream());
    vec![
        cell("size", 7, Some(size(row.size_bytes))),
        cell("window", 6, row.window.map(|window| window.to_string())),
        cell("in flight", 9, row.in_flight.map(|count| count.to_string())),
        cell("samples", 9, row.samples.map(|count| count.to_string())),
        time("min us", row.min_us),
        time("p50 us", row.p50_us),
        time("mean us", row.mean_us),
        tail("p99 us", row.p99_us),
        tail("p99.9 us", row.p999_us),
        time("max us", row.max_us),
        number("idle us", row.idle_p50_us),
        number("slowdown", row.slowdown),
        number("rank avg", row.rank_avg_us),
        number("rank min", row.rank_min_us),
        number("rank max", row.rank_max_us),
        number("MB/s", row.bandwidth_mb_s),
        number("Gb/s", row.bandwidth_gbit_s()),
        number("bus MB/s", row.bus_bandwidth_mb_s),
        cell("messages/s", 11, rate.map(figure)),
        percent("of line", row.line_rate_pct),
        cell("lost", 7, row.lost.map(|lost| lost.to_string())),
        number("overall", row.overall_us),
        number("compute", row.compute_us),
        percent("overlap", row.overlap_pct),
        cell("late", 7, row.late_starts.map(|count| count.to_string())),
        number("clock us", row.clock_error_us),
        percent("CPU", row.cpu_pct),
        percent("spread", row.spread_pct),
    ]
}

/// The columns are fixed, since an interval may have no figure at all.
fn interval_cells(row: &Row, time_s: f64) -> Vec<Cell> {
    let wanted: &[&str] = match row.is_stream() {
        true => &["size", "MB/s", "Gb/s", "messages/s", "of line"],
        false => &["size", "samples", "p50 us", "mean us", "p99 us", "max us"],
    };
    let mut cells = cells(row);
    cells.retain(|cell| {
        wanted.contains(&cell.heading) || cell.heading == "lost" && row.transport == "ud"
    });
    cells.iter_mut().for_each(|cell| _ = cell.text.get_or_insert_with(|| "-".into()));
    cells.insert(0, Cell { heading: "time s", width: 8, text: Some(time_s.to_string()) });
    cells
}

fn remarks(row: &Row) -> String {
    let link = row.time_s.map(|_| format!("{} -> {}", row.src, row.dst)).unwrap_or_default();
    let late = row.late_rank.map(|rank| format!("rank {rank} is late")).unwrap_or_default();
    join([&link, &row.algorithm, &late, &row.counters], "  ")
}
