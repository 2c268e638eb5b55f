//! `--transport mpi`, under Debian's Open MPI and MPICH.

use crate::support::{
    Ended, FABBENCH, Running, children, eventually, fabbench, is_alive, run, signal,
};
use crate::{COLLECTIVES, PATTERNS, assert_checked, assert_one_sided};
use fabbench_lab::{Cluster, workspace_root};
use fabbench_testkit::require;
use rustix::process::Signal;
use std::path::{Path, PathBuf};
use std::process::Command;

const OPEN_MPI: &str = "/usr/bin/mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none \
                        --mca btl self,vader --mca osc sm --mca mpi_yield_when_idle 1 --mca oob_tcp_if_include lo";
const MPICH: &str = "/usr/bin/mpirun.mpich";
const NEEDS: &str = "Open MPI and MPICH, with their headers";

fn available() -> bool {
    ["mpirun.openmpi", "mpicc.mpich"].iter().all(|name| Path::new("/usr/bin").join(name).exists())
}

fn under(mpirun: &str, ranks: u64, arguments: &str) -> Command {
    let mut words = mpirun.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["-n", &ranks.to_string(), FABBENCH]);
    command.args(arguments.split_whitespace()).args(["--transport", "mpi"]);
    command.env("UCX_TLS", "self,sm");
    command
}

/// Builds one of the libraries that stand in front of MPICH.
fn wrapped_mpich(name: &str, folder: &Path) -> PathBuf {
    let library = folder.join(format!("lib{name}.so"));
    let source = workspace_root().join(format!("tools/test-support/mpi/{name}.c"));
    let mut compile = Command::new("mpicc.mpich");
    let built = run(compile.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source)).output;
    assert!(built.success(), "{built}");
    library
}

fn passes(mpirun: &str, name: &str) {
    require!(available(), NEEDS);
    let rows = |ranks, arguments: &str| run(&mut under(mpirun, ranks, arguments)).rows();
    let once = "--iters 2 --rounds 1 --verify all";
    let all = rows(2, COLLECTIVES);
    assert_checked(&all, "mpi", 2);
    assert_eq!(all.iter().filter(|row| row.algorithm == "library").count(), 25);
    assert!(all.len() == 83 && all[0].device.starts_with(name), "{all:?}");

    let uneven =
        "gatherv,scatterv,allgatherv,alltoallv,reduce-scatter,bcast,Ialltoallv,osu_ireduce";
    let options = "--root 2 --op max --datatype i64 --sizes 40";
    let uneven = rows(3, &format!("coll --test {uneven} {options} {once}"));
    assert!(uneven.iter().all(|row| row.algorithm == "library"), "{uneven:?}");
    assert!(uneven.len() == 8 && uneven[7].overlap_pct.is_some(), "{uneven:?}");

    assert_checked(&rows(2, PATTERNS), "mpi", 2);
    let pairs = "p2p --test osu_latency,PingPing,bw,osu_bibw,incast --sizes 0,70000";
    assert_eq!(rows(2, &format!("{pairs} {once}")).len(), 10);
    assert_eq!(rows(2, "p2p --test bibw --window 3000 --sizes 9000 --iters 3 --rounds 1").len(), 1);
    assert_eq!(rows(2, "p2p --test PingPing --sizes 8,70000 --iters 5 --touch").len(), 2);
    assert_one_sided(|arguments| run(&mut under(mpirun, 2, arguments)));
    assert_eq!(rows(2, &format!("p2p --op write --sizes 9000 {once}")).len(), 3);
    run(&mut under(mpirun, 2, "selftest")).assert_printed(0, &[" passed, 0 skipped"]);
}

#[test]
fn all_pass_on_open_mpi() {
    passes(OPEN_MPI, "Open MPI");
}

#[test]
fn all_pass_on_mpich() {
    passes(MPICH, "MPICH");
}

#[test]
fn both_families_run_between_hosts_under_srun() {
    require!(available() && Cluster::slurm_available(), "Slurm, Open MPI and MPICH, as root");
    let cluster = Cluster::with_slurm(2).unwrap();
    let srun = |interface: &str, library: &str| {
        let mut srun = cluster.command("node01", "srun").unwrap();
        let line = "coll --transport mpi --test allreduce --sizes 8 --iters 2 --rounds 1";
        srun.args(["-N2", interface, FABBENCH]).args(line.split(' '));
        run(srun.args(["--mpi-library", library]))
    };
    assert!(srun("--mpi=pmix", "libmpi.so.40").rows()[0].device.starts_with("Open MPI"));
    assert!(srun("--mpi=pmi2", "libmpich.so.12").rows()[0].device.starts_with("MPICH"));
    let without = srun("--mpi=none", "libmpich.so.12");
    without.assert_failed(3, &["does not belong to the launcher", "--mpi=pmi2"]);
}

#[test]
fn compare_lists_a_changed_setting_and_nothing_of_the_job_and_pairs_mpi_with_another_transport() {
    require!(available(), NEEDS);
    let measure = "coll --test allreduce --sizes 8 --iters 5";
    let with =
        |limit| run(under(OPEN_MPI, 2, measure).env("OMPI_MCA_btl_vader_eager_limit", limit));
    let compare = |base: &Ended, new: &Ended| {
        run(fabbench("compare --all").arg(base.run_folder()).arg(new.run_folder())).output.stdout
    };
    let (base, new) = (with("4096"), with("8192"));
    let changes = compare(&base, &new);
    let listed = Vec::from_iter(changes.lines().filter(|line| line.contains("OMPI_")));
    assert!(!listed.is_empty(), "{changes}");
    assert!(listed.iter().all(|line| line.contains("eager_limit: 4096 -> 8192")), "{changes}");
    let across = compare(&run(&mut fabbench(measure)), &new);
    assert!(across.contains("transport was shm and is now mpi"), "{across}");
}

#[test]
fn a_faulty_library_is_reported_with_its_own_output_and_earlier_rows_are_saved() {
    require!(available(), NEEDS);
    let folder = tempfile::tempdir().unwrap();
    let library = wrapped_mpich("faulty-mpich", folder.path());
    for (fault, phrases) in [
        ("abort", ["rank 1 on", "the library's own words"]),
        ("hang", ["no progress for 3s", "the library's own words"]),
        ("error", ["MPI_Allreduce of MPICH", "Invalid count"]),
        ("corrupt", ["verification failed", "rank 1's result of allreduce"]),
    ] {
        let mut command =
            under(MPICH, 2, "coll --test allreduce --sizes 8,64 --iters 2 --rounds 1");
        command.args(["--timeout", if fault == "hang" { "3s" } else { "60s" }]);
        let ended = run(command.arg("--mpi-library").arg(&library).env("FAULT", fault));
        ended.assert_failed(3, &phrases);
        assert!(!ended.output.stdout.contains("BAD TERMINATION"), "{}", ended.output);
        assert_eq!(Vec::from_iter(ended.saved().rows.iter().map(|row| row.size_bytes)), [8]);
    }
    let mut ring = under(MPICH, 2, "p2p --test Sendrecv --sizes 8 --iters 2");
    run(ring.arg("--mpi-library").arg(&library)).assert_failed(3, &["verification failed"]);
}

#[test]
fn imbs_exchanges_make_imbs_calls() {
    require!(available(), NEEDS);
    let folder = tempfile::tempdir().unwrap();
    let library = wrapped_mpich("traced-mpich", folder.path());
    for (test, ranks, calls) in [
        ("PingPing", 2, "Isend Recv"),
        ("Sendrecv", 2, "Sendrecv"),
        ("SendRecv_Replace", 2, "Sendrecv_replace"),
        ("Exchange", 2, "Isend Recv"),
        ("Birandom", 2, "Irecv Send"),
        ("Corandom", 2, "Irecv Send"),
        ("Unirandom", 2, "Send Recv"),
        ("Stencil2D", 4, "Irecv Isend"),
    ] {
        let line = format!("p2p --test {test} --sizes 777 --iters 9 --rounds 1");
        let mut command = under(MPICH, ranks, &line);
        let trace = folder.path().join(test);
        let ended = run(command.arg("--mpi-library").arg(&library).env("TRACE", &trace));
        assert_eq!(ended.rows().len(), 1);
        let made = std::fs::read_to_string(trace).unwrap();
        let (mut made, mut calls) =
            (Vec::from_iter(made.lines()), Vec::from_iter(calls.split(' ')));
        // Chance decides whether a rank first sends or receives.
        if test == "Unirandom" {
            made.sort_unstable();
            calls.sort_unstable();
        }
        assert_eq!(made, calls, "{test}");
    }
}

#[test]
fn hydra_ends_a_job_in_which_a_process_is_stopped() {
    require!(available(), NEEDS);
    let mut job = Running::start(&mut under(MPICH, 2, "p2p --interval 100ms --timeout 3s"));
    job.await_output("time s");
    let is_rank_1 = |process: &u32| {
        let variables = std::fs::read(format!("/proc/{process}/environ")).unwrap();
        variables.split(|&byte| byte == 0).any(|variable| variable == b"PMI_RANK=1")
    };
    let proxy = children(job.child.id())[0];
    let agent = children(proxy).into_iter().find(is_rank_1).unwrap();
    signal(agent, Signal::STOP);
    let output = job.wait().output;
    assert!(!output.success() && output.stderr.contains("rank 1 on"), "{output}");
    eventually("the agent to end", || (!is_alive(agent)).then_some(()));
}

#[test]
fn the_wrong_library_or_none_is_named() {
    require!(available(), NEEDS);
    for (library, phrase) in
        [("libmpich.so.12", "does not belong to the launcher"), ("libm.so.6", "cannot load an MPI")]
    {
        run(&mut under(OPEN_MPI, 2, &format!("coll --mpi-library {library}")))
            .assert_failed(3, &[phrase]);
    }
}

#[test]
fn too_few_ranks_for_a_test_are_refused_as_such() {
    require!(available(), NEEDS);
    run(&mut under(MPICH, 2, "p2p --test Stencil2D"))
        .assert_failed(2, &["Stencil2D needs at least 4 ranks, not 2"]);
}

#[test]
fn without_mpirun_the_command_to_type_is_given() {
    let line = format!("mpirun -n 4 -host a:2,b:2 {FABBENCH} coll --transport mpi --sizes 8\n");
    run(&mut fabbench("coll --hosts a,b --transport mpi --ppn=2 --sizes 8"))
        .assert_failed(2, &[&line]);
    run(&mut fabbench("coll --algorithm library")).assert_failed(2, &["such as mpi"]);
}
