//! Live transfers on the adapter model.

use crate::{Report, doctor};
use fabbench_doctor::Status::{Fail, Pass, Skip};
use fabbench_model::{Fabric, Fault, Host, Link, Stage};

fn examine(host: Host) -> Report {
    let mut fabric = Fabric::new();
    Report::of(doctor().arg("--live").envs(fabric.add(host).env()))
}

fn examine_all(hosts: impl IntoIterator<Item = Host>, names: &str) -> Report {
    let mut fabric = Fabric::new();
    hosts.into_iter().for_each(|host| drop(fabric.add(host)));
    Report::of(doctor().args(["--live", "--hosts", names, "--ssh"]).arg(fabric.ssh()))
}

#[test]
fn every_healthy_port_is_proven_within_the_adapters_rules() {
    let mut fabric = Fabric::new();
    let report = Report::of(doctor().arg("--live").envs(fabric.add(Host::new("a").rails(2)).env()));
    for device in ["model0", "model1"] {
        report.passes().has(Pass, "loopback", &[device, "1, 4096 and 4097 B"]);
    }
    fabric.report().assert_clean();
}

#[test]
fn a_refused_transition_is_named_with_errno_attributes_and_kernel() {
    let report = examine(Host::new("a").fault(Fault::RefuseTransition(Stage::ReadyToReceive)));
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    report.fails_only(
        "loopback",
        &["ibv_modify_qp", "RTR", "22", "LID 1", kernel.trim(), "--against"],
    );
}

#[test]
fn the_first_size_that_fails_or_arrives_damaged_is_named() {
    let lossy = examine(Host::new("a").fault(Fault::FailAbove { bytes: 4096 }));
    lossy.fails_only("loopback", &["first size that fails is 4097 B"]);
    let damaging = examine(Host::new("a").fault(Fault::FlipByte { every: 1, min_bytes: 2 }));
    damaging.fails_only("loopback", &["4096 B", "verification failed"]);
}

#[test]
fn an_unreachable_or_broken_host_does_not_stop_the_rest() {
    let unmanaged = Host::new("c").port(0, |port| port.link = Link::NoSubnetManager);
    let report = examine_all([Host::new("a"), Host::new("b"), unmanaged], "a,gone,b,c");
    assert_eq!(report.has(Fail, "launch", &["Could not resolve"]).host, "gone");
    assert_eq!(report.has(Fail, "subnet-manager", &[]).host, "c");
    assert_eq!(report.has(Skip, "reach", &[]).host, "c");
    for host in ["a: ", "b: "] {
        report.has(Pass, "reach", &[host]);
    }
}

#[test]
fn the_host_that_reaches_nobody_is_blamed_alone() {
    let apart = Host::new("c").port(0, |port| port.pkeys = vec![0x8012]);
    let report = examine_all([Host::new("a"), Host::new("b"), apart, Host::new("d")], "a,b,c,d");
    report.has(Fail, "pkey", &["0x8012"]);
    report.has(Fail, "reach", &[]);
    assert!(
        report.checks.iter().all(|check| !check.is_finding() || check.host == "c"),
        "{report:#?}"
    );
}
