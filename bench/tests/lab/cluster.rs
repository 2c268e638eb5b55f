use crate::support::{FABBENCH, run};
use crate::{alone, assert_within_2_percent};
use fabbench_lab::{Cluster, Rate};
use fabbench_testkit::require;
use std::process::Command;

fn p2p(cluster: &Cluster, arguments: &str) -> Command {
    let mut command = cluster.command("node01", FABBENCH).unwrap();
    command.arg("p2p").args(arguments.split_whitespace());
    command
}

#[test]
fn a_shaped_link_reads_as_its_payload_rate() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster, rate) = (alone(), Cluster::start(2).unwrap(), Rate::mbit(200));
    cluster.shape_sending("node01", rate).unwrap();
    let ended = run(&mut p2p(&cluster, "--hosts node01,node02 --test bw --sizes 64K,1M,4M"));
    assert!(
        ended.output.stdout.contains("chose tcp because no host has RDMA hardware"),
        "{}",
        ended.output
    );
    ended.rows().iter().for_each(|row| assert_within_2_percent(row, rate.tcp_bytes_per_second()));
}

#[test]
fn short_intervals_do_not_add_up_a_shapers_bursts() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster, rate) = (alone(), Cluster::start(2).unwrap(), Rate::mbit(20));
    cluster.shape_sending("node01", rate).unwrap();
    let line = "--hosts node01,node02 --sizes 4K --window 1 --interval 200ms --duration 2s";
    let total = run(&mut p2p(&cluster, line)).rows().remove(0);
    assert!(total.bandwidth_mb_s.unwrap() * 1e6 < 1.03 * rate.tcp_bytes_per_second(), "{total:?}");
}

#[test]
fn senders_that_share_a_link_add_up_to_its_rate() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster, rate) = (alone(), Cluster::start(2).unwrap(), Rate::mbit(200));
    cluster.shape_sending("node01", rate).unwrap();
    let rows = run(&mut p2p(
        &cluster,
        "--hosts node01,node02 --ppn 3 --test multi-bw --sizes 64K --iters 6 --rounds 2",
    ))
    .rows();
    assert_within_2_percent(&rows[0], rate.tcp_bytes_per_second());
}

#[test]
fn a_message_that_outlasts_the_timeout_on_a_live_link_is_waited_for() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), Cluster::start(3).unwrap());
    cluster.shape_pair("node02", "node03", Rate::mbit(16)).unwrap();
    let rows = run(&mut p2p(
        &cluster,
        "--hosts node02,node03 --test bw --sizes 4M --iters 1 --timeout 1s",
    ))
    .rows();
    assert!(rows[0].min_us.unwrap() > 2e6);
}

#[test]
fn the_first_host_is_measured_against_each_other_one() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (_alone, cluster) = (alone(), Cluster::start(3).unwrap());
    let rows =
        run(&mut p2p(&cluster, "--hosts node[01-03] --test latency --sizes 8 --iters 10")).rows();
    assert_eq!(
        rows.iter().map(|row| (&*row.src, &*row.dst)).collect::<Vec<_>>(),
        [("node01", "node02"), ("node01", "node03")]
    );
}
