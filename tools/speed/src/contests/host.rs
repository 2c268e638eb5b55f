//! Shared memory and loopback, against MPI, UCX and the floor.

use super::wall_time;
use crate::contest::Contest;
use crate::stage::{Stage, output, serve_and_run, shell};
use crate::verdict::Target::{EverySize, Mean};
use crate::verdict::{Claim, FABBENCH, FLOOR};
use anyhow::{Context, Result};

const PINNED: &str = "--bind-to core";
const OVER_TCP: &str = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";

impl<'a> Contest<'a> {
    /// Enters fabbench with `ours`, and every MPI that has the program of `theirs`.
    fn enter_all(
        &mut self,
        stage: &'a Stage,
        measure: &str,
        ours: &str,
        mpirun_options: &str,
        theirs: &str,
    ) -> Result<()> {
        self.enter_line(stage, FABBENCH, measure, stage.fabbench(ours));
        for mpi in stage.mpis_with(theirs.split(' ').next().unwrap_or_default())? {
            self.enter_line(
                stage,
                &mpi.name,
                measure,
                mpi.run(&format!("{PINNED} {mpirun_options}"), theirs),
            );
        }
        Ok(())
    }

    fn enter_floor(
        &mut self,
        stage: &'a Stage,
        measure: &'static str,
        kind: &'static str,
        sizes: Vec<u64>,
    ) {
        self.enter(FLOOR, move || {
            Ok(stage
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

pub fn osu(stage: &Stage) -> Result<Contest<'_>> {
    let mut contest = Contest::on_this_host();
    for (test, unit) in [("osu_latency", "us"), ("osu_bw", "MB/s"), ("osu_bibw", "MB/s")] {
        let measure = format!("{test} {unit}");
        contest.enter_all(stage, &measure, &format!("p2p --test {test}"), "", test)?;
        contest.claims.push(Claim::new(
            format!("shm `{test}`, 1 B to 4 MiB, cache-resident"),
            measure,
            Mean(2.0),
        ));
    }
    Ok(contest)
}

pub fn touched(stage: &Stage) -> Result<Contest<'_>> {
    let (mut contest, measure) = (Contest::on_this_host(), "touched latency us");
    let ours = "p2p --test latency --touch --duration 20ms";
    contest.enter_all(stage, measure, ours, "", "IMB-P2P PingPong -pause 0 -iter 20000,100")?;
    contest.enter_floor(stage, measure, "touched", powers(12, 22));
    contest.claims = vec![
        Claim::new(
            "shm latency with `--touch`, 1 B to 4 MiB, against IMB-P2P",
            measure,
            EverySize(1.0),
        ),
        Claim::new("The same from 4 KiB, against the floor", measure, EverySize(1.0 / 1.2))
            .against_floor(),
    ];
    Ok(contest)
}

pub fn small(stage: &Stage) -> Result<Contest<'_>> {
    let (mut contest, latency, rate) = (Contest::on_this_host(), "latency us", "rate M/s");
    contest.enter_line(
        stage,
        FABBENCH,
        latency,
        stage.fabbench("p2p --test latency --sizes 8,1M --duration 50ms"),
    );
    contest.enter_floor(stage, latency, "line", vec![8, 1 << 20]);
    contest.enter_line(stage, FABBENCH, rate, stage.fabbench("p2p --test bw --sizes 8"));
    for mpi in stage.mpis_with("ucx_perftest")? {
        // The columns are the overall mean latency and the overall message rate.
        for (test, count, measure, column, scale) in
            [("tag_lat", 300_000, latency, 3, 1.0), ("tag_bw", 2_000_000, rate, 7, 1e-6)]
        {
            let program = format!("{:?}/ucx_perftest", mpi.folder);
            contest.enter(&format!("ucx_perftest of {}", mpi.name), move || {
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
    contest.claims = vec![
        Claim::new("shm 8 B latency, against the floor", latency, EverySize(1.0 / 1.25))
            .at(8..=8)
            .against_floor(),
        Claim::new("shm 1 MiB latency, against the floor", latency, EverySize(1.0 / 1.2))
            .at(1 << 20..=1 << 20)
            .against_floor(),
        Claim::new("shm 8 B latency, against `ucx_perftest`", latency, EverySize(1.0)),
        Claim::new("shm 8 B message rate, against `ucx_perftest`", rate, EverySize(3.0)),
    ];
    Ok(contest)
}

pub fn collectives(stage: &Stage) -> Result<Contest<'_>> {
    let mut contest = Contest::on_this_host();
    for test in ["osu_allreduce", "osu_alltoall", "osu_allgather", "osu_bcast"] {
        let measure = format!("{test} us");
        contest.enter_all(
            stage,
            &measure,
            &format!("coll --test {test} --sizes 4:1M"),
            "",
            &format!("{test} -m 4:1048576"),
        )?;
        contest.claims.push(Claim::new(
            format!("shm `{test}`, 2 ranks, 4 B to 1 MiB, cache-resident"),
            measure,
            Mean(2.0),
        ));
    }
    Ok(contest)
}

pub fn tcp(stage: &Stage) -> Result<Contest<'_>> {
    let (mut contest, measure) = (Contest::on_this_host(), "latency us");
    let ours = "p2p --transport tcp --test latency --duration 20ms";
    contest.enter_all(stage, measure, ours, OVER_TCP, "osu_latency -m 1:512 -i 3000")?;
    contest.enter_floor(stage, measure, "socket", powers(0, 22));
    contest.claims = vec![
        Claim::new("tcp latency to 512 B, against Open MPI", measure, EverySize(1.3)),
        Claim::new("tcp latency to 4 MiB, against bare sockets", measure, EverySize(1.0 / 1.1))
            .against_floor(),
    ];
    Ok(contest)
}

pub fn start(stage: &Stage) -> Result<Contest<'_>> {
    let (mut contest, measure) = (Contest::default(), "wall ms");
    let ours = format!(
        "cd \"$(mktemp -d)\" && {:?} p2p --test osu_latency --sizes 8 && rm -r \"$PWD\"",
        stage.fabbench
    );
    let theirs = stage
        .mpis_with("osu_latency")?
        .into_iter()
        .map(|mpi| (mpi.name.as_str(), mpi.run(PINNED, "osu_latency -m 8:8")));
    for (contestant, line) in theirs.chain([(FABBENCH, ours)]) {
        contest.enter(contestant, move || wall_time(measure, || output(&mut shell(&line))));
    }
    contest.claims.push(Claim::new(
        "Start to finish for one size, run saved, against `mpirun`",
        measure,
        EverySize(2.0),
    ));
    Ok(contest)
}
