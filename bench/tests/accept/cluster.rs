//! Real ssh and TCP, on links shaped to a known rate.

use crate::support::{Ended, FABBENCH, Running, eventually, has_library, run, signal};
use crate::{alone, assert_blames};
use fabbench_lab::{Cluster, Rate};
use fabbench_mockhost::{Card, MockHost};
use fabbench_testkit::require;
use std::fs;
use std::process::Command;

const FULL: Rate = Rate::mbit(100);
const SLOW: Rate = Rate::mbit(70);

fn shaped(hosts: usize) -> Cluster {
    let cluster = Cluster::start(hosts).unwrap();
    cluster.hosts().into_iter().for_each(|host| cluster.shape(host, FULL).unwrap());
    cluster
}

fn accept(cluster: &Cluster) -> Command {
    let mut command = cluster.command("node01", FABBENCH).unwrap();
    command.args(["accept", "--transport", "tcp", "--format", "json", "--timeout", "4s"]);
    command.arg("--hosts").arg(cluster.hosts().join(","));
    command
}

/// Starts a run, and returns once it has measured for a round or two.
fn midway(cluster: &Cluster, name: &str) -> Running {
    let folder = cluster.out().join(name);
    let running = Running::start(accept(cluster).arg("--out").arg(&folder));
    eventually("some rounds", || {
        let journal = fs::read_to_string(folder.join("accept.jsonl")).ok()?;
        (journal.matches("one_way").count() > cluster.hosts().len()).then_some(())
    });
    running
}

fn healthy(hosts: usize) -> Ended {
    let ended = run(&mut accept(&shaped(hosts)));
    assert_blames(&ended.output, 0, &[]);
    ended
}

fn slow_links(hosts: usize) {
    let cluster = shaped(hosts);
    cluster.shape("node02", SLOW).unwrap();
    cluster.shape_sending("node04", SLOW).unwrap();
    cluster.shape_pair("node03", "node05", SLOW).unwrap();
    cluster.shape_pair("node05", "node03", SLOW).unwrap();
    let expected = ["node02", "node04, sending", "between node03 and node05"];
    assert_blames(&run(&mut accept(&cluster)).output, 1, &expected);
}

fn killed_host(hosts: usize) {
    let cluster = shaped(hosts);
    let running = midway(&cluster, "run");
    cluster.kill("node03").unwrap();
    // As on a full disk, the report cannot be written. The verdict must still be printed.
    fs::create_dir(cluster.out().join("run/report.html")).unwrap();
    let output = running.wait().output;
    assert_blames(&output, 1, &["node03"]);
    assert!(output.stderr.contains("cannot write in"), "{output}");
    let rows = fabbench_results::Run::open(&cluster.out().join("run")).unwrap().rows;
    let survivors = |row: &&fabbench_results::Row| row.src != "node03" && row.dst != "node03";
    let one_way =
        rows.iter().filter(survivors).filter(|row| row.test == "bw" && row.method == "under load");
    assert_eq!(one_way.count(), (hosts - 1) * (hosts - 2));
}

#[test]
fn a_healthy_cluster_passes_after_an_interruption() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), shaped(4));
    let running = midway(&cluster, "first");
    signal(running.child.id(), rustix::process::Signal::INT);
    assert_blames(&running.wait().output, 3, &[]);

    let ended = run(accept(&cluster).arg("--resume").arg(cluster.out().join("first")));
    assert_blames(&ended.output, 0, &[]);
    assert!(ended.output.stdout.contains("only compared with each other"), "{}", ended.output);
    let measured =
        ended.rows().into_iter().filter(|row| row.test == "bw" && row.method == "under load");
    assert!(measured.count() < 4 * 3);
}

#[test]
fn a_slow_host_a_slow_direction_and_a_bad_pair_are_each_named() {
    require!(Cluster::available(), Cluster::NEEDS);
    let _alone = alone();
    slow_links(6);
}

#[test]
fn a_killed_host_is_named_and_the_others_finish() {
    require!(Cluster::available(), Cluster::NEEDS);
    let _alone = alone();
    killed_host(4);
}

#[test]
fn the_switch_with_a_slow_uplink_is_named() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), shaped(6));
    let mut topology = "SwitchName=spine Switches=leaf[1-3]\n".to_owned();
    for (leaf, hosts) in (1..).zip(cluster.hosts().chunks(2)) {
        let uplink = Rate::mbit(if leaf == 2 { 40 } else { 400 });
        cluster.add_leaf(&format!("leaf{leaf}"), hosts, uplink).unwrap();
        topology += &format!("SwitchName=leaf{leaf} Nodes={}\n", hosts.join(","));
    }
    let file = cluster.out().join("topology.conf");
    fs::write(&file, topology).unwrap();
    let ended = run(accept(&cluster).arg("--topology").arg(file));
    assert_blames(&ended.output, 1, &["the uplinks of leaf2"]);
}

#[test]
fn a_repaired_host_is_retested_under_slurm_and_the_cluster_passes() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    let (_alone, cluster) = (alone(), Cluster::with_slurm(4).unwrap());
    cluster.hosts().into_iter().for_each(|host| cluster.shape(host, FULL).unwrap());
    let accept = |nodes: &str, arguments: &str| {
        let mut command = cluster.command("node01", "salloc").unwrap();
        command.args(["-w", nodes, FABBENCH, "accept", "--format", "json", "--timeout", "30s"]);
        run(command.args(arguments.split(' '))).output
    };
    let first = cluster.out().join("first").display().to_string();
    cluster.shape("node03", Rate::mbit(40)).unwrap();
    assert_blames(
        &accept("node[01-04]", &format!("--transport tcp --out {first}")),
        1,
        &["node03"],
    );
    cluster.shape("node03", FULL).unwrap();
    let retest = accept("node[01-03]", &format!("--retest {first} --hosts node03"));
    assert_blames(&retest, 0, &[]);
    assert!(
        retest.stdout.contains("PASS: 4 hosts") && retest.stderr.contains("Testing 3 hosts"),
        "{retest}"
    );
}

#[test]
fn sockets_are_tested_only_when_asked_for() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), Cluster::start(2).unwrap());
    let mut command = cluster.command("node01", FABBENCH).unwrap();
    run(command.args(["accept", "--hosts", "node01,node02"]))
        .assert_failed(3, &["--transport tcp"]);
}

#[test]
fn a_device_that_no_host_has_accuses_nobody() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), Cluster::start(2).unwrap());
    run(accept(&cluster).args(["--device", "eht0"])).assert_failed(3, &["node01", "eht0", "eth0"]);
}

/// Under Slurm too, both from an allocation and as the tasks of a step.
#[test]
fn libfabric_is_tested_on_sockets_only_where_they_are_named() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    require!(has_library("libfabric.so.1"), "libfabric");
    let (_alone, cluster) = (alone(), Cluster::with_slurm(2).unwrap());
    // On a busy machine the two directions may differ widely.
    let spec = cluster.out().join("spec.toml");
    fs::write(&spec, "transport = 'ofi'\nmax_percent_below_peers = 100").unwrap();
    // Only a live probe finds out that a library is damaged.
    fs::write(cluster.out().join("libucp.so.0"), "damaged").unwrap();
    let accept = |launcher: &str, arguments: &str| {
        let mut command = cluster.command("node01", launcher).unwrap();
        command.env("LD_LIBRARY_PATH", cluster.out());
        command.args(["-N2", FABBENCH, "accept", "--format", "json", "--timeout", "30s", "--spec"]);
        run(command.arg(&spec).args(arguments.split_whitespace()))
    };
    let refused = accept("salloc", "").output;
    assert!(refused.code == 3 && refused.stderr.contains("--provider tcp"), "{refused}");
    let ended = accept("srun", "--provider tcp --duration 50ms");
    assert_blames(&ended.output, 0, &[]);
    assert!(ended.output.stdout.contains("uses sockets, not RDMA"), "{}", ended.output);
    let report = fs::read_to_string(ended.run_folder().join("report.html")).unwrap();
    assert!(report.contains("UCX does not load"), "{report}");
    let rows = ended.rows();
    assert!(
        rows.iter().all(|row| row.transport == "ofi" && row.size_bytes <= 64 << 10),
        "{rows:?}"
    );
}

/// The made-up hosts say that the provider's interface is an adapter of 100 Gb/s.
#[test]
fn with_libfabric_a_link_is_held_to_its_adapters_rate() {
    require!(Cluster::slurm_available(), Cluster::NEEDS_SLURM);
    require!(has_library("libfabric.so.1"), "libfabric");
    let (_alone, cluster) = (alone(), Cluster::with_slurm(2).unwrap());
    let mock = MockHost::bare(1).with("eth0", &Card::EFA);
    let mut command = cluster.command("node01", "salloc").unwrap();
    command.env("FABBENCH_ROOT", mock.root()).args(["-N2", FABBENCH, "accept"]);
    let ended = run(command.args("--provider tcp --duration 5ms --timeout 30s".split(' ')));
    ended.assert_printed(1, &["of the 90.00 Gb/s that the hardware allows"]);
}

#[test]
#[ignore = "long: waits for several time-outs"]
fn a_silent_host_and_a_dead_pair_are_told_apart() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), shaped(6));
    cluster.cut_pair("node04", "node05").unwrap();
    let running = midway(&cluster, "run");
    cluster.cut("node02").unwrap();
    assert_blames(&running.wait().output, 1, &["node02", "between node04 and node05"]);
}

/// Ten runs in a row, none of which may accuse anybody.
mod sixteen_healthy_hosts_pass {
    use super::*;

    macro_rules! trials {
        ($($name:ident)*) => {$(
            #[test]
            #[ignore = "long: 16 hosts"]
            fn $name() {
                require!(Cluster::available(), Cluster::NEEDS);
                let _alone = alone();
                let rows = healthy(16).rows();
                let retests = rows.iter().filter(|row| row.method.starts_with("retest")).count();
                println!("{} rows, of which {retests} are retests", rows.len());
                assert!(rows.len() >= 5 * 120);
            }
        )*};
    }

    trials!(run_0 run_1 run_2 run_3 run_4 run_5 run_6 run_7 run_8 run_9);
}

#[test]
#[ignore = "long: 16 hosts"]
fn slow_links_among_sixteen_hosts_are_named() {
    require!(Cluster::available(), Cluster::NEEDS);
    let _alone = alone();
    slow_links(16);
}

#[test]
#[ignore = "long: 16 hosts"]
fn a_killed_host_among_sixteen_is_named() {
    require!(Cluster::available(), Cluster::NEEDS);
    let _alone = alone();
    killed_host(16);
}
