//! Networks in which names and addresses mislead, and only a test message finds the way.

use crate::cabling::{hosts, join, routed_roce, wired};
use crate::support::{fabbench, run};
use crate::{FABBENCH, Report, doctor};
use fabbench_doctor::Status::{Fail, Pass};
use fabbench_lab::Cluster;
use fabbench_model::{Gid, GidType, Host, Link};
use fabbench_testkit::require;
use std::net::Ipv4Addr;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(300);
const BRIEF: &str = "--test latency --sizes 8 --iters 4 --rounds 1 --timeout 120s";

fn examine(hosts: &[&str]) -> Report {
    let (_fabric, arguments) = wired(hosts);
    Report::of(doctor().arg("--live").args(arguments))
}

#[test]
fn a_ring_without_a_switch_and_crossed_rails_pass() {
    examine(&["ab ca", "bc ab", "ca bc"]).passes().has(Pass, "reach", &["3 separate networks"]);
    let crossed = examine(&["x y Own", "y x Other"]);
    crossed.passes().has(Pass, "reach", &["model2 port 1 reaches no port of b", "another use"]);
}

#[test]
fn a_miscabled_second_rail_is_named_alone() {
    let report = examine(&["x y", "x elsewhere", "x y"]);
    report.fails_only("reach", &["b: model1 port 1 reaches no port of a or c"]);
}

#[test]
fn without_a_switch_the_order_of_the_hosts_does_not_matter() {
    examine(&["ac da", "bd cb", "cb ac", "da bd"]).passes().has(Pass, "reach", &["no switch"]);
}

#[test]
fn a_port_between_two_miscabled_neighbours_is_not_blamed() {
    let report = examine(&["x y", "x lost", "x y", "x gone"]);
    let failed = report.checks.iter().filter(|check| check.is_finding());
    assert_eq!(Vec::from_iter(failed.map(|check| &check.host)), ["b", "d"], "{report:#?}");
}

#[test]
fn a_port_is_not_blamed_because_the_only_other_on_its_rail_is_down() {
    let mut hosts = hosts(&["w x y z"; 2]);
    hosts[1].devices[3].ports[0].link = Link::Down;
    let (_fabric, arguments) = join(hosts);
    Report::of(doctor().arg("--live").args(arguments)).fails_only("port-state", &["b: model3"]);
}

#[test]
fn collectives_run_on_a_ring_without_a_switch() {
    let (fabric, arguments) = wired(&["ab ca", "bc ab", "ca bc"]);
    let coll = "coll --test allreduce,alltoall --sizes 8,4K --iters 4 --rounds 1 --timeout 120s";
    run(fabbench(coll).args(arguments)).assert_printed(0, &["need different ports"]);
    fabric.report().assert_clean();
}

#[test]
fn the_ranks_of_a_host_spread_over_its_rails_except_for_an_incast() {
    let (_fabric, arguments) = wired(&["x x Storage"; 2]);
    let p2p = "p2p --test multi-bw,incast --ppn 2 --sizes 64K --iters 4 --rounds 1 --timeout 120s";
    let ended = run(fabbench(p2p).args(arguments));
    let [pairs, incast] = &ended.rows()[..] else { panic!("{}", ended.output) };
    assert_eq!([&pairs.device, &incast.device], ["model0:1 / model1:1", "model0:1"]);
    let line_rate = pairs.bandwidth_mb_s.unwrap() * 0.8 / pairs.line_rate_pct.unwrap();
    assert!((300.0..500.0).contains(&line_rate), "two ports of 200 Gb/s, not {line_rate}");
}

#[test]
fn routed_roce_with_a_vlan_beats_a_management_port_and_a_dead_address() {
    let (_fabric, arguments) = join(routed_roce(2));
    let p2p = run(fabbench(&format!("p2p {BRIEF}")).args(&arguments));
    p2p.assert_printed(0, &["link 200 Gb/s", "GID 2 (10.100.1.1", "GID 3 (10.100.2.1"]);
    Report::of(doctor().arg("--live").args(arguments)).passes();
}

/// The model has no ARP, so the second ports are put on networks of their own.
#[test]
fn two_ports_in_one_subnet_are_named_as_the_cause_of_a_stall() {
    let in_one_subnet = |(mut host, number): (Host, u8)| {
        for (port, last) in host.ports_mut().zip([number, 10 + number]) {
            let address = Ipv4Addr::new(192, 0, 2, last).to_ipv6_mapped();
            port.gids = vec![Some(Gid { address, kind: GidType::RoceV2 })];
        }
        host.roce()
    };
    let hosts = hosts(&["x lost", "x gone"]).into_iter().zip(1..);
    let (_fabric, arguments) = join(hosts.map(in_one_subnet).collect());
    let cause = ["subnet 192.0.2.0/24", "arp_ignore=1"];
    let p2p = run(fabbench("p2p --device model1 --timeout 4s").args(&arguments));
    p2p.assert_failed(3, &cause);
    assert_eq!(
        Report::of(doctor().arg("--live").args(arguments)).has(Fail, "reach", &cause).host,
        "a"
    );
}

#[test]
fn p2p_takes_the_fast_fabric_unless_a_list_excludes_it() {
    let (_fabric, arguments) = wired(&["Storage lost x", "Storage x gone"]);
    let p2p = |more: &str| run(fabbench(&format!("p2p {BRIEF} {more}")).args(&arguments));
    p2p("").assert_printed(0, &["link 200 Gb/s", "did not arrive on model1:1 to model1:1"]);
    p2p("--device ^model[1-2]").assert_printed(0, &["link 100 Gb/s"]);
    p2p("--device model0,model1").assert_failed(3, &["only the slower", "--device model0:1"]);
}

#[test]
fn libfabric_passes_over_a_container_bridge() {
    require!(Cluster::available() && crate::support::has_library("libfabric.so.1"), Cluster::NEEDS);
    let cluster = Cluster::start(2).unwrap();
    let bridge = "ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0
        ip link add v0 type veth peer name v1; ip link set v0 master docker0 up; ip link set v1 up
        until ip link show docker0 | grep -q 'state UP'; do sleep 0.1; done";
    for host in cluster.hosts() {
        cluster.run(host, bridge, DEADLINE).unwrap().checked().unwrap();
    }
    let p2p = format!("{FABBENCH} p2p --hosts node01,node02 --provider tcp {BRIEF}");
    let table = cluster.run("node01", &p2p, DEADLINE).unwrap();
    assert!(table.checked().unwrap().contains("eth0"));
}
