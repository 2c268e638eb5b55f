//! Who meets whom, at what.

mod host;
mod libraries;
mod shaped;
mod verbs;

use crate::contest::{Contest, Figure};
use crate::stage::{Stage, output, shell};
use anyhow::{Context, Result};
use clap::ValueEnum;
use fabbench_results::Row;
use std::fmt;
use std::time::Instant;

#[derive(Clone, Copy, ValueEnum)]
pub enum Name {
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
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

pub fn build(name: Name, stage: &Stage) -> Result<Contest<'_>> {
    match name {
        Name::Rxe => verbs::rxe(stage),
        Name::RxeLoopback => verbs::rxe_loopback(stage),
        Name::Osu => host::osu(stage),
        Name::Touched => host::touched(stage),
        Name::Small => host::small(stage),
        Name::Collectives => host::collectives(stage),
        Name::Tcp => host::tcp(stage),
        Name::Start => host::start(stage),
        Name::Libraries => libraries::contest(stage),
        Name::Shaped => shaped::contest(stage),
    }
}

impl<'a> Contest<'a> {
    /// Enters a line of shell that prints rows.
    fn enter_line(&mut self, stage: &'a Stage, contestant: &str, measure: &str, line: String) {
        let measure = measure.to_owned();
        self.enter(contestant, move || {
            figures(&measure, &stage.rows(&output(&mut shell(&line))?)?)
        });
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
