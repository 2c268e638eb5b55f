//! Column headers, and the rows of numbers below them.

use super::{MEBIBYTE_IN_MB, nccl, perftest};
use crate::cell::{Cell, Comma, Notation};
use crate::formulas::{MB_S_PER_GBIT_S, tidy};
use crate::{Row, SampleKind};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Column {
    Size,
    Samples,
    Group,
    Min,
    Median,
    Mean,
    P99,
    P999,
    Max,
    /// With the factor that gives 10^6 bytes per second.
    Bandwidth(f64),
    /// With the factor that gives 10^6 bytes per second.
    BusBandwidth(f64),
    Overlap,
    Overall,
    Compute,
    /// With the factor that gives messages per second.
    Rate(f64),
    Validation,
    Other,
}

impl Column {
    pub fn is_main_figure(&self) -> bool {
        matches!(self, Self::Mean | Self::Median | Self::Bandwidth(_))
    }
}

/// What a line that starts with a digit turned out to be.
pub(super) enum Reading {
    Row(Box<Row>),
    Failed(&'static str),
    Damaged,
    /// Not a row of the table.
    Other,
}

/// The columns, if the line is a header.
pub(super) fn header(line: &str, megabyte: f64) -> Option<Vec<Column>> {
    let line = line.to_lowercase();
    let line = line.strip_prefix("# ").unwrap_or(&line);
    let starts = ["size ", "avg latency", "overall(us)", "#bytes ", "#repetitions ", "group #"];
    if !starts.iter().any(|start| line.starts_with(start)) {
        return None;
    } else if line.starts_with("size count type ") {
        return Some(nccl::columns(line));
    }
    // Names may hold spaces: a name is a known word, or runs to the end of its unit.
    let name = pattern!(
        r"#\w+|transmit size|size|group|iterations|validation|defects|mb/s|messages/s|mbytes/sec|msg/sec|tps average|[^ ][^(\[]*[(\[][^)\]]*[)\]]"
    );
    let mut columns: Vec<_> =
        name.find_iter(line).map(|name| column(name.as_str(), megabyte)).collect();
    if columns.contains(&Column::Overlap) {
        // A non-blocking collective is judged without computation. OSU's percentiles include it.
        let percentiles = columns.iter_mut().filter(|c| matches!(c, Column::Median | Column::P99));
        percentiles.for_each(|column| *column = Column::Other);
    }
    Some(columns).filter(|columns| columns.iter().any(|column| *column != Column::Size))
}

fn column(name: &str, megabyte: f64) -> Column {
    match name.replace(' ', "").as_str() {
        "size" | "#bytes" => Column::Size,
        "iterations" | "#iterations" | "#repetitions" => Column::Samples,
        "group" => Column::Group,
        "minlatency(us)" | "mincomm.(us)" | "t_min[usec]" => Column::Min,
        "p50taillat(us)" | "t_typical[usec]" => Column::Median,
        "latency(us)" | "avglatency(us)" | "t[usec]" | "t_avg[usec]" => Column::Mean,
        "purecomm.(us)" | "t_pure[usec]" => Column::Mean,
        "overall(us)" | "t_ovrl[usec]" => Column::Overall,
        "compute(us)" | "t_cpu[usec]" => Column::Compute,
        "overlap(%)" | "overlap[%]" => Column::Overlap,
        "p99taillat(us)" | "99%percentile[usec]" => Column::P99,
        "99.9%percentile[usec]" => Column::P999,
        "maxlatency(us)" | "maxcomm.(us)" | "t_max[usec]" => Column::Max,
        "bandwidth(mb/s)" | "bi-bandwidth(mb/s)" | "mb/s" | "mbytes/sec" => {
            Column::Bandwidth(megabyte)
        }
        "bwaverage[mb/sec]" | "bwaverage[mib/sec]" => Column::Bandwidth(MEBIBYTE_IN_MB),
        "bwaverage[gb/sec]" => Column::Bandwidth(MB_S_PER_GBIT_S),
        "messages/s" | "msg/sec" => Column::Rate(1.0),
        "msgrate[mpps]" => Column::Rate(1e6),
        "validation" | "defects" => Column::Validation,
        _ => Column::Other,
    }
}

/// What a sample is in a test that the catalogue lacks.
pub(super) fn implied_sample(columns: &[Column]) -> SampleKind {
    if columns.contains(&Column::Mean) { SampleKind::Operation } else { SampleKind::Window }
}

pub(super) fn row(
    line: &str,
    columns: &[Column],
    template: &Row,
    notation: Notation,
) -> Result<Reading, String> {
    let cells: Vec<&str> = line.split(' ').collect();
    // With -H or -U, perftest lists each sample as "1, 2.05".
    if !is_number(cells[0]) || (cells.len() == 2 && cells[0].ends_with(',')) {
        return Ok(Reading::Other);
    } else if line.contains("time-out") {
        return Ok(Reading::Failed("timed out"));
    } else if line.contains("out-of-mem") || line.contains("int-overflow") {
        return Ok(Reading::Failed("ran out of memory"));
    } else if cells.get(1).is_some_and(|cell| !is_figure(cell)) {
        return Ok(Reading::Other);
    } else if cells.len() != columns.len() {
        return Ok(Reading::Damaged);
    }
    let mut row = template.clone();
    for (cell, column) in cells.into_iter().zip(columns) {
        if *column == Column::Validation {
            if !matches!(cell, "Pass" | "N/A") && f64::from_cell(cell, notation) != Ok(0.0) {
                return Ok(Reading::Failed("failed its data check"));
            }
        } else if notation.decimal == '.' && Notation::comma_in(cell) == Comma::Ambiguous {
            return Err(format!("the comma in {cell} is ambiguous; use the tool's own output"));
        } else if set(&mut row, *column, cell, notation).is_err() {
            return Ok(Reading::Damaged);
        }
    }
    Ok(match row.mean_us.or(row.p50_us).or(row.bandwidth_mb_s) {
        _ if perftest::is_in_cycles(&row) => Reading::Failed("is in CPU cycles (-C), not in time"),
        Some(_) => Reading::Row(Box::new(row)),
        None => Reading::Failed("has no column that fabbench reads"),
    })
}

pub(super) fn is_number(cell: &str) -> bool {
    cell.chars().all(|c| c.is_ascii_digit() || matches!(c, '.' | ','))
}

fn is_figure(cell: &str) -> bool {
    cell.starts_with(|c: char| c.is_ascii_digit()) || matches!(cell, "nan" | "-nan" | "NaN" | "inf")
}

fn set(row: &mut Row, column: Column, cell: &str, notation: Notation) -> Result<(), &'static str> {
    let figure = || f64::from_cell(cell, notation);
    // Only perftest's extremes are samples. OSU's and IMB's are the extremes of ranks' means.
    let of_samples = row.tool == perftest::TOOL;
    match column {
        Column::Size => row.size_bytes = u64::from_cell(cell, notation)?,
        Column::Samples => row.samples = Some(u64::from_cell(cell, notation)?),
        Column::Group => row.src = format!("group {cell}"),
        Column::Min if of_samples => row.min_us = Some(figure()?),
        Column::Max if of_samples => row.max_us = Some(figure()?),
        Column::Min => row.rank_min_us = Some(figure()?),
        Column::Max => row.rank_max_us = Some(figure()?),
        Column::Median => row.p50_us = Some(figure()?),
        Column::Mean => {
            row.mean_us = Some(figure()?);
            row.rank_avg_us = row.mean_us.filter(|_| row.sample == Some(SampleKind::Operation));
        }
        Column::P99 => row.p99_us = Some(figure()?),
        Column::P999 => row.p999_us = Some(figure()?),
        Column::Bandwidth(factor) => row.bandwidth_mb_s = Some(scaled(figure()?, factor)),
        Column::BusBandwidth(factor) => row.bus_bandwidth_mb_s = Some(scaled(figure()?, factor)),
        Column::Overall => row.overall_us = Some(figure()?),
        Column::Compute => row.compute_us = Some(figure()?),
        Column::Overlap => row.overlap_pct = Some(figure()?),
        Column::Rate(factor) => row.messages_per_s = Some(scaled(figure()?, factor)),
        Column::Validation | Column::Other => {}
    }
    Ok(())
}

fn scaled(value: f64, factor: f64) -> f64 {
    match factor {
        1.0 => value,
        1e6 => (value * factor).round(),
        _ => tidy(value * factor).unwrap_or(value),
    }
}
