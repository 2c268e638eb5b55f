//! Shared memory and loopback, against MPI, UCX and the floor.

use super::wall_time;
use crate::comparison::Comparison;
use crate::runner::{Runner, output, serve_and_run, shell};
use crate::verdict::Target::{EverySize, Mean};
use crate::verdict::{FABBENCH, FLOOR, Goal};
use anyhow::{Context, Result};

const PINNED: &str = "--bind-to core";
const OVER_TCP: &str = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";

impl<'a> Comparison<'a> {
    /// Adds fabbench with `ours`, and every MPI that has the program of `theirs`.
    fn add_all(
        &mut self,
        runner: &'a Runner,
        measure: &str,
        ours: &str,
        mpirun_options: &str,
        theirs: &str,
    ) -> Result<()> {
        self.add_line(runner, FABBENCH, measure, runner.fabbench(ours));
        for mpi in runner.mpis_with(theirs.split(' ').next().unwrap_or_default())? {
            self.add_line(
                runner,
                &mpi.name,
                measure,
                mpi.run(&format!("{PINNED} {mpirun_options}"), theirs),
            );
        }
        Ok(())
    }

    fn add_floor(
        &mut self,
        runner: &'a Runner,
        measure: &'static str,
        kind: &'static str,
        sizes: Vec<u64>,
    ) {
        self.add(FLOOR, move || {
            Ok(runner
                .floor(kind, &sizes)?
                .into_iter()
                .map(|(size, time)| (measure.to_owned(), size, time))
                .collect())
        });
    }
}

fn powers(first: u32, last: u32) -> Vec<u64> {
    (first..=last).map(|power| 1 << power).collect()
}

pub fn osu(runner: &Runner) -> Result<Comparison<'_>> {
    let mut comparison = Comparison::on_this_host();
    for (test, unit) in [("osu_latency", "us"), ("osu_bw", "MB/s"), ("osu_bibw", "MB/s")] {
        let measure = format!("{test} {unit}");
        comparison.add_all(runner, &measure, &format!("p2p --test {test}"), "", test)?;
        comparison.goals.push(Goal::new(
            format!("shm `{test}`, 1 B to 4 MiB, cache-resident"),
            measure,
            Mean(2.0),
        ));
    }
    Ok(comparison)
}

pub fn touched(runner: &Runner) -> Result<Comparison<'_>> {
    let (mut comparison, measure) = (Comparison::on_this_host(), "touched latency us");
    let ours = "p2p --test latency --touch --duration 20ms";
    comparison.add_all(runner, measure, ours, "", "IMB-P2P PingPong -pause 0 -iter 20000,100")?;
    comparison.add_floor(runner, measure, "touched", powers(12, 22));
    comparison.goals = vec![
        Goal::new(
            "shm latency with `--touch`, 1 B to 4 MiB, against IMB-P2P",
            measure,
            EverySize(1.0),
        ),
        Goal::new("The same from 4 KiB, against the floor", measure, EverySize(1.0 / 1.2))
            .against(FLOOR),
    ];
    Ok(comparison)
}

pub fn small(runner: &Runner) -> Result<Comparison<'_>> {
    let (mut comparison, latency, rate) = (Comparison::on_this_host(), "latency us", "rate M/s");
    comparison.add_line(
        runner,
        FABBENCH,
        latency,
        runner.fabbench("p2p --test latency --sizes 8,1M --duration 50ms"),
    );
    comparison.add_floor(runner, latency, "line", vec![8, 1 << 20]);
    comparison.add_line(runner, FABBENCH, rate, runner.fabbench("p2p --test bw --sizes 8"));
    for mpi in runner.mpis_with("ucx_perftest")? {
        // The columns are the overall mean latency and the overall message rate.
        for (test, count, measure, column, scale) in
            [("tag_lat", 300_000, latency, 3, 1.0), ("tag_bw", 2_000_000, rate, 7, 1e-6)]
        {
            let program = format!("{:?}/ucx_perftest", mpi.folder);
            comparison.add(&format!("ucx_perftest of {}", mpi.name), move || {
                let client = format!("{program} 127.0.0.1 -c 0 -t {test} -s 8 -n {count} -f -v");
                let printed =
                    serve_and_run(&mut shell(&format!("{program} -c 1")), &mut shell(&client))?;
                let cell = printed
                    .lines()
                    .last()
                    .and_then(|row| row.split(',').nth(column)?.trim().parse::<f64>().ok());
                Ok(vec![(
                    measure.to_owned(),
                    8,
                    scale * cell.with_context(|| format!("ucx_perftest printed {printed}"))?,
                )])
            });
        }
    }
    comparison.goals = vec![
        Goal::new("shm 8 B latency, against the floor", latency, EverySize(1.0 / 1.25))
            .at(8..=8)
            .against(FLOOR),
        Goal::new("shm 1 MiB latency, against the floor", latency, EverySize(1.0 / 1.2))
            .at(1 << 20..=1 << 20)
            .against(FLOOR),
        Goal::new("shm 8 B latency, against `ucx_perftest`", latency, EverySize(1.0)),
        Goal::new("shm 8 B message rate, against `ucx_perftest`", rate, EverySize(3.0)),
    ];
    Ok(comparison)
}

pub fn collectives(runner: &Runner) -> Result<Comparison<'_>> {
    let mut comparison = Comparison::on_this_host();
    for test in ["osu_allreduce", "osu_alltoall", "osu_allgather", "osu_bcast"] {
        let measure = format!("{test} us");
        comparison.add_all(
            runner,
            &measure,
            &format!("coll --test {test} --sizes 4:1M"),
            "",
            &format!("{test} -m 4:1048576"),
        )?;
        comparison.goals.push(Goal::new(
            format!("shm `{test}`, 2 ranks, 4 B to 1 MiB, cache-resident"),
            measure,
            Mean(2.0),
        ));
    }
    Ok(comparison)
}

pub fn tcp(runner: &Runner) -> Result<Comparison<'_>> {
    let (mut comparison, measure) = (Comparison::on_this_host(), "latency us");
    let ours = "p2p --transport tcp --test latency --duration 20ms";
    comparison.add_all(runner, measure, ours, OVER_TCP, "osu_latency -m 1:512 -i 3000")?;
    comparison.add_floor(runner, measure, "socket", powers(0, 22));
    comparison.goals = vec![
        Goal::new("tcp latency to 512 B, against Open MPI", measure, EverySize(1.3)),
        Goal::new("tcp latency to 4 MiB, against bare sockets", measure, EverySize(1.0 / 1.1))
            .against(FLOOR),
    ];
    Ok(comparison)
}

pub fn start(runner: &Runner) -> Result<Comparison<'_>> {
    let (mut comparison, measure) = (Comparison::default(), "wall ms");
    let ours = format!(
        "cd \"$(mktemp -d)\" && {:?} p2p --test osu_latency --sizes 8 && rm -r \"$PWD\"",
        runner.fabbench
    );
    let theirs = runner
        .mpis_with("osu_latency")?
        .into_iter()
        .map(|mpi| (mpi.name.as_str(), mpi.run(PINNED, "osu_latency -m 8:8")));
    for (tool, line) in theirs.chain([(FABBENCH, ours)]) {
        comparison.add(tool, move || wall_time(measure, || output(&mut shell(&line))));
    }
    comparison.goals.push(Goal::new(
        "Start to finish for one size, run saved, against `mpirun`",
        measure,
        EverySize(2.0),
    ));
    Ok(comparison)
}
