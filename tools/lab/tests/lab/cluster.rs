use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Instant;

use fabbench_lab::{Cluster, Rate};
use fabbench_testkit::require;

use crate::DEADLINE;

fn stdout(cluster: &Cluster, host: &str, command: &str) -> String {
    cluster.run(host, command, DEADLINE).unwrap().checked().unwrap()
}

fn reaches(cluster: &Cluster, from: &str, to: &str) -> bool {
    let connect = format!("timeout 2 bash -c ': </dev/tcp/{to}/22'");
    cluster.run(from, &connect, DEADLINE).unwrap().success()
}

#[test]
fn sixteen_hosts_have_their_own_names_and_leave_nothing() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(16).unwrap();
    assert_eq!(stdout(&cluster, "node03", "hostname; ssh node16 hostname"), "node03\nnode16\n");

    let mut child = cluster.command("node02", "sleep").unwrap().arg("600").spawn().unwrap();
    let start = Instant::now();
    while !cluster.processes("node02").unwrap().contains(&child.id()) {
        assert!(start.elapsed() < DEADLINE, "the child never reached its host");
    }
    let out = cluster.out().to_owned();
    drop(cluster);
    assert_eq!(child.wait().unwrap().signal(), Some(9));
    assert!(!Path::exists(&out));
}

#[test]
fn faults_reach_only_what_they_name() {
    require!(Cluster::available(), Cluster::NEEDS);
    let cluster = Cluster::start(3).unwrap();
    cluster.cut("node02").unwrap();
    assert!(!reaches(&cluster, "node01", "node02"));
    cluster.reconnect("node02").unwrap();
    cluster.cut_pair("node01", "node03").unwrap();
    assert!(!reaches(&cluster, "node01", "node03"));
    assert!(reaches(&cluster, "node01", "node02") && reaches(&cluster, "node02", "node03"));
    cluster.kill("node03").unwrap();
    assert!(!reaches(&cluster, "node02", "node03"));
    assert!(cluster.run("node03", "true", DEADLINE).is_err());
}

/// A busy machine can only slow a transfer, so this asserts the least time that it can take.
#[test]
fn each_shaper_holds_traffic_back() {
    require!(Cluster::available(), Cluster::NEEDS);
    const BYTES: u64 = 250_000;
    let slow = Rate::mbit(2);
    let cluster = Cluster::start(4).unwrap();
    cluster.shape_sending("node01", slow).unwrap();
    cluster.shape_receiving("node02", slow).unwrap();
    cluster.shape_pair("node03", "node04", slow).unwrap();
    cluster.shape("node03", Rate::mbit(100)).unwrap();
    let least = (BYTES - 2 * slow.burst_bytes) as f64 / slow.tcp_bytes_per_second();
    for (from, to) in [("node01", "node04"), ("node04", "node02"), ("node03", "node04")] {
        let start = Instant::now();
        let count = stdout(&cluster, from, &format!("head -c {BYTES} /dev/zero | ssh {to} wc -c"));
        assert_eq!(count, format!("{BYTES}\n"));
        assert!(start.elapsed().as_secs_f64() > least, "{from} to {to} is not shaped");
    }
}

#[test]
fn srun_starts_a_rank_on_each_host() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    let cluster = Cluster::with_slurm(3).unwrap();
    let ranks = stdout(&cluster, "node02", "srun -N3 --label hostname | sort");
    assert_eq!(ranks, "0: node01\n1: node02\n2: node03\n");
}
