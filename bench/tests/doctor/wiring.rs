//! Networks in which names and addresses mislead, and only a test message finds the way.

use crate::support::{fabbench, run};
use crate::{FABBENCH, Report, doctor};
use fabbench_doctor::Status::Pass;
use fabbench_lab::Cluster;
use fabbench_model::{Fabric, Host, Speed};
use fabbench_testkit::require;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(300);
const BRIEF: &str = "--test latency --sizes 8 --iters 4 --rounds 1 --timeout 120s";

/// Hosts `a`, `b` and so on, each given by the networks of its ports. Those in capitals are slow.
fn wired(hosts: &[&str]) -> (Fabric, [String; 4]) {
    let (mut fabric, mut names) = (Fabric::new(), Vec::new());
    for (name, networks) in ('a'..).map(String::from).zip(hosts) {
        let mut host = Host::new(&name).rails(networks.split(' ').count());
        for (port, network) in host.ports_mut().zip(networks.split(' ')) {
            port.network = network.into();
            port.speed =
                if network.starts_with(char::is_uppercase) { Speed::Edr } else { Speed::Hdr };
        }
        fabric.add(host);
        names.push(name);
    }
    let arguments = ["--hosts".into(), names.join(","), "--ssh".into(), fabric.ssh()];
    (fabric, arguments)
}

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
