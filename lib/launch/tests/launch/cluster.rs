//! Real sshd, Slurm and mpirun, on hosts in network namespaces.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use fabbench_lab::Cluster;
use fabbench_testkit::require;
use rustix::process::Signal;

use crate::support::*;

pub static SSH: LazyLock<Cluster> = LazyLock::new(|| Cluster::start(3).unwrap());
pub static SLURM: LazyLock<Cluster> = LazyLock::new(|| Cluster::with_slurm(3).unwrap());

/// `STARTER... FIXTURE launch ARGUMENTS` on the first host.
pub fn on(cluster: &Cluster, starter: &str, arguments: &str) -> Command {
    let mut command = cluster.command("node01", "env").unwrap();
    command.args(shell_words::split(starter).unwrap()).arg(FIXTURE);
    launching(command, arguments)
}

const TWO_BY_TWO: [&str; 4] = [
    "node02 0/4 local 0/2",
    "node02 1/4 local 1/2",
    "node03 2/4 local 0/2",
    "node03 3/4 local 1/2",
];

#[test]
fn a_job_runs_through_sshd() {
    require!(Cluster::available(), Cluster::NEEDS);
    let ended = run(&mut on(
        &SSH,
        "FI_X=1 X=1",
        "--hosts node[02-03] --ppn 2 --say '3:env FI_X' --say '3:env X'",
    ));
    assert_eq!(ended.places(), TWO_BY_TWO);
    assert_eq!(ended.replies(), ["1", "unset"]);
}

#[test]
fn the_binary_is_copied_through_sshd_past_a_noexec_home() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(2).unwrap();
    let shell = |host, line: &str| run(cluster.command(host, "sh").unwrap().args(["-c", line]));
    // The temporary folder is kept off this machine's own.
    let mounts = "mount -t tmpfs -o noexec,mode=700 home /run/home && mount -t tmpfs tmp /tmp";
    assert_eq!(shell("node02", mounts).status, Some(0));
    let line = format!(
        "cp '{FIXTURE}' /run/own && /run/own launch --hosts node01,node02 --say 0:program --say 1:program"
    );
    let ended = shell("node01", &line);
    assert_eq!(ended.replies()[0], "/run/own");
    assert!(ended.replies()[1].starts_with("/tmp/fabbench-0/"), "{ended:?}");
}

#[test]
fn a_host_that_is_down_is_named_with_the_output_of_ssh() {
    require!(Cluster::available(), Cluster::NEEDS);
    let ended = run(&mut on(&SSH, "", "--hosts node02,node03 --ssh 'ssh -p 1'"));
    ended.assert_failed(3, &["failed while connecting", "port 1: Connection refused"]);
}

#[test]
fn dropped_ssh_or_a_killed_launcher_ends_even_a_stopped_rank() {
    require!(Cluster::available(), Cluster::NEEDS);
    let start = || {
        let job = Running::ready(&mut on(&SSH, "", "--hosts node02 --hold"));
        signal(job.pids("pid")[0], Signal::STOP);
        job
    };
    let job = start();
    let is_its_child = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("PPid:\t{}\n", job.pid()))
    };
    let ssh = SSH.processes("node01").unwrap().into_iter().find(is_its_child).unwrap();
    signal(ssh, Signal::KILL);
    job.end().assert_failed(3, &["on node02 was cut off: ssh was killed"]);

    let job = start();
    signal(job.pid(), Signal::KILL);
    assert_eq!(job.end().status, None);
}

#[test]
fn in_an_allocation_ranks_start_through_srun() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    let allocation = "salloc -Q -w node[02-03] -N2 --ntasks-per-node=2";
    let ended = run(&mut on(
        &SLURM,
        &format!("{allocation} env SLURM_THREADS_PER_CORE=1"),
        "--say '3:env SLURM_STEP_NUM_TASKS' --say '3:env FABBENCH_CONTACT' \
         --say '3:env SLURM_THREADS_PER_CORE'",
    ));
    assert_eq!(ended.places(), TWO_BY_TWO);
    assert_eq!(ended.replies(), ["2", "unset", "unset"]);
    let ended = run(&mut on(&SLURM, allocation, "--remote-binary /no/such/fabbench"));
    ended.assert_failed(
        3,
        &["node03: failed while starting through srun", "No such file", "--remote-binary"],
    );
}

#[test]
fn a_batch_script_is_one_launcher() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    let script =
        format!("'{FIXTURE}' launch --ppn 2 >batch.out 2>&1; echo \"status $?\" >>batch.out");
    // As if submitted from `srun -n 3 --pty bash`, whose variables the script inherits.
    let mut sbatch = SLURM.command("node01", "env").unwrap();
    sbatch.args(["SLURM_STEP_NUM_TASKS=3", "SLURM_PTY_PORT=1", "sbatch"]);
    sbatch.args([
        "-w",
        "node[02-03]",
        "-N2",
        "--ntasks-per-node=2",
        "-o/dev/null",
        "--wrap",
        &script,
    ]);
    assert_eq!(run(&mut sbatch).status, Some(0));
    let output = || fs::read_to_string(SLURM.out().join("batch.out")).unwrap_or_default();
    eventually("the batch job ends", || output().contains("status"));
    assert!(output().ends_with("status 0\n") && output().contains(TWO_BY_TWO[3]), "{}", output());
}

#[test]
fn srun_fabbench_is_one_job_with_one_output() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    let step = "srun -Q -w node[02-03] -N2 --ntasks-per-node=2";
    assert_eq!(run(&mut on(&SLURM, step, "")).places(), TWO_BY_TWO);
    assert!(files_in(SLURM.out()).iter().all(|name| !name.starts_with(".fabbench")));

    let job = Running::ready(&mut on(&SLURM, step, "--hold"));
    signal(job.pids("pid")[3], Signal::KILL);
    job.end().assert_failed(3, &["rank 3 on node03 was killed"]);

    let unshared = run(&mut on(&SLURM, step, "--join-dir /run/home --timeout 2"));
    unshared.assert_failed(
        3,
        &["rank 3: failed while joining", "no contact file in /run/home", "--join-dir"],
    );
}

#[test]
fn mpirun_fabbench_is_one_job_with_one_output() {
    for starter in [
        "/usr/bin/mpirun.openmpi --allow-run-as-root --bind-to none --host node02:2,node03:2 -n 4",
        "/usr/bin/mpiexec.hydra -hosts node02,node03 -ppn 2 -n 4",
    ] {
        let program = starter.split(' ').next().unwrap();
        require!(
            Cluster::available() && Path::new(program).exists(),
            "a cluster, Open MPI and MPICH"
        );
        assert_eq!(run(&mut on(&SSH, starter, "")).places(), TWO_BY_TWO);
    }
}

#[test]
#[ignore = "long: starts 4096 ranks"]
fn thousands_of_ranks_start_and_end() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(16).unwrap();
    let ended = run(&mut on(&cluster, "", "--hosts node[01-16] --ppn 256 --rounds 3"));
    assert_eq!(ended.places()[4095], "node16 4095/4096 local 255/256");
}

/// Starts a copy on each of two hosts, as another launcher would, with `#` as its rank.
fn start_copies(variables: &str, arguments: &str) -> Ended {
    let start = |rank: usize, host| {
        let mut command = SSH.command(host, "env").unwrap();
        command.args(variables.replace('#', &rank.to_string()).split(' ')).arg(FIXTURE);
        Running::start(&mut launching(command, arguments))
    };
    let (follower, leader) = (start(1, "node03"), start(0, "node02"));
    assert_eq!(follower.end().out, "");
    leader.end()
}

#[test]
fn the_copies_that_other_launchers_start_are_one_job() {
    require!(Cluster::available(), Cluster::NEEDS);
    let token = format!("FABBENCH_TOKEN={TOKEN}");
    let torch = "RANK=# WORLD_SIZE=2 MASTER_ADDR=node02 MASTER_PORT=29500";
    let folder = tempfile::TempDir::new().unwrap();
    let shared = format!("--join-dir {}", folder.path().display());
    for (variables, arguments) in [
        ("FLUX_TASK_RANK=# FLUX_JOB_SIZE=2 FLUX_JOB_ID=f1", shared.as_str()),
        ("PALS_RANKID=# PALS_APID=1 PMI_SIZE=2", &shared),
        ("PALS_RANKID=# PALS_APID=2", &format!("{shared} --ranks 2")),
        (&format!("JOB_COMPLETION_INDEX=# {token}"), "--join node02:7471 --ranks 2"),
        (&format!("{torch} {token}"), ""),
    ] {
        let ended = start_copies(variables, arguments);
        assert_eq!(ended.places(), ["node02 0/2 local 0/1", "node03 1/2 local 0/1"], "{variables}");
    }
    start_copies("JSM_NAMESPACE_RANK=1", "").assert_failed(2, &["--rank $JSM_NAMESPACE_RANK"]);
    start_copies("PALS_RANKID=#", "").assert_failed(2, &["PALS", "add --ranks"]);
    start_copies(&format!("{torch} TORCHELASTIC_RUN_ID=a"), "")
        .assert_failed(2, &["FABBENCH_TOKEN"]);
}
