//! Which tools are compared, and on which tests.

mod host;
mod libraries;
mod link;
mod mpi;
mod shaped;
mod verbs;

use crate::comparison::{Comparison, Figure};
use crate::runner::{Runner, output, shell};
use crate::verdict::MIN_TURNS;
use anyhow::{Context, Result};
use clap::ValueEnum;
use fabbench_results::Row;
use std::fmt;
use std::time::Instant;

#[derive(Clone, Copy, ValueEnum)]
pub enum Name {
    /// perftest's send bandwidth, on modelled links
    LinkSend,
    /// perftest's write bandwidth, on modelled links
    LinkWrite,
    /// perftest's read, two-way and UD bandwidth, on a modelled link
    LinkOther,
    /// perftest's 8-byte latencies, on a modelled link
    LinkLatency,
    /// A small allreduce against the one-way latency, on a modelled link
    LinkAllreduce,
    /// perftest, on soft-RoCE between two guests
    Rxe,
    /// perftest's 8-byte writes, on soft-RoCE within one guest
    RxeLoopback,
    /// OSU's point-to-point tests on shared memory
    Osu,
    /// IMB-P2P and the floor, with buffers touched
    Touched,
    /// ucx_perftest and the floor at 8 bytes, and the floor at 1 MiB
    Small,
    /// OSU's collectives on shared memory
    Collectives,
    /// Open MPI and bare sockets, on loopback
    Tcp,
    /// mpirun, from start to finish
    Start,
    /// A bare libpsm2 loop, and fi_pingpong
    Libraries,
    /// Whether OSU- and IMB-named tests agree with the real ones on a shaped link (needs root)
    Shaped,
    /// Whether they agree with the real ones on the same MPI, with --transport mpi
    Mpi,
}

impl Name {
    /// Bandwidth on a modelled link varies little, and perftest needs half a second for each figure.
    pub fn default_turns(self) -> usize {
        if matches!(self, Self::LinkSend | Self::LinkWrite | Self::LinkOther) {
            MIN_TURNS
        } else {
            9
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

pub fn build(name: Name, runner: &Runner) -> Result<Comparison<'_>> {
    match name {
        Name::LinkSend => Ok(link::bandwidth(runner, &link::SEND)),
        Name::LinkWrite => Ok(link::bandwidth(runner, &link::WRITE)),
        Name::LinkOther => Ok(link::other_bandwidths(runner)),
        Name::LinkLatency => Ok(link::latency(runner)),
        Name::LinkAllreduce => Ok(link::allreduce(runner)),
        Name::Rxe => verbs::rxe(runner),
        Name::RxeLoopback => verbs::rxe_loopback(runner),
        Name::Osu => host::osu(runner),
        Name::Touched => host::touched(runner),
        Name::Small => host::small(runner),
        Name::Collectives => host::collectives(runner),
        Name::Tcp => host::tcp(runner),
        Name::Start => host::start(runner),
        Name::Libraries => libraries::build(runner),
        Name::Mpi => mpi::build(runner),
        Name::Shaped => shaped::build(runner),
    }
}

impl<'a> Comparison<'a> {
    /// Adds a line of shell that prints rows.
    fn add_line(&mut self, runner: &'a Runner, tool: &str, measure: &str, line: String) {
        let measure = measure.to_owned();
        self.add(tool, move || figures(&measure, &runner.rows(&output(&mut shell(&line))?)?));
    }
}

/// Takes from each row the column that the measure's unit calls for. IMB's empty message is left out.
fn figures(measure: &str, rows: &[Row]) -> Result<Vec<Figure>> {
    let figure = |row: &Row| {
        let value = match measure.rsplit(' ').next() {
            Some("MB/s") => row.bandwidth_mb_s,
            Some("M/s") => row.messages_per_s.map(|rate| rate / 1e6),
            // perftest prints too few digits of a low message rate.
            Some("k/s") if row.size_bytes >= 4096 => {
                row.bandwidth_mb_s.map(|rate| rate * 1e3 / row.size_bytes as f64)
            }
            Some("k/s") => row.messages_per_s.map(|rate| rate / 1e3),
            _ if measure.contains("median") => row.p50_us,
            // OSU's figure for a collective is the mean over ranks.
            _ => row.rank_avg_us.or(row.mean_us),
        };
        // perftest prints zeros when it cannot calibrate its clock, which would be an endless lead.
        let value = value.filter(|value| *value > 0.0);
        Ok((
            measure.to_owned(),
            row.size_bytes,
            value.with_context(|| format!("no {measure} in {row:?}"))?,
        ))
    };
    rows.iter().filter(|row| row.size_bytes > 0).map(figure).collect()
}

/// The wall time of `run`, under a measure in milliseconds.
fn wall_time(measure: &str, run: impl FnOnce() -> Result<String>) -> Result<Vec<Figure>> {
    let start = Instant::now();
    run()?;
    Ok(vec![(measure.to_owned(), 0, start.elapsed().as_secs_f64() * 1e3)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_of_zero_is_no_figure() {
        let row =
            |size_bytes, rate| Row { size_bytes, bandwidth_mb_s: Some(rate), ..Row::default() };
        let found = figures("x MB/s", &[row(0, 0.0), row(8, 2.0)]).unwrap();
        assert_eq!(found, [("x MB/s".to_owned(), 8, 2.0)]);
        assert!(figures("x MB/s", &[row(8, 0.0)]).is_err());
    }
}
