//! Arguments, exit statuses and copies of hosts.

use crate::support::{Running, fabbench, run};
use crate::{Report, doctor};
use fabbench_doctor::Status::{Fail, Pass, Skip, Warn};
use fabbench_inventory::Inventory;
use fabbench_mockhost::{Card, MockHost};
use fabbench_results::{Host, RunInfo, RunWriter};
use std::fs::{self, File};
use std::process::Command;

fn on(host: &MockHost) -> Command {
    let mut command = doctor();
    command.arg("--root").arg(host.root());
    command
}

#[test]
fn a_copy_of_a_host_is_read_and_not_probed() {
    let host = MockHost::infiniband(1);
    let report = Report::of(&mut on(&host));
    assert_eq!(report.passes().has(Skip, "loopback", &["not run"]).host, "node1");
    host.port("state", "2: INIT");
    Report::of(doctor().env("FABBENCH_ROOT", host.root()))
        .fails_only("subnet-manager", &["opensm"]);
}

#[test]
fn ppn_counts_ranks_without_starting_them() {
    let host = MockHost::omni_path(1);
    Report::of(on(&host).args(["--ppn", "16"])).passes().has(Pass, "contexts", &[]);
    Report::of(on(&host).args(["--ppn", "200"])).fails_only("contexts", &["200 ranks"]);
}

#[test]
fn an_empty_root_proves_nothing_and_bad_input_is_refused() {
    let empty = tempfile::tempdir().unwrap();
    assert_eq!(Report::of(doctor().arg("--root").arg(empty.path())).code, 3);
    for flag in ["--root", "--explain", "--against"] {
        run(&mut fabbench(&format!("doctor {flag} /no/such"))).assert_failed(2, &["/no/such"]);
    }
}

#[test]
fn a_failed_jobs_output_is_explained_and_confirmed() {
    let host = MockHost::bare(1);
    let log = host.root().join("job.out");
    fs::write(&log, "starting\r\nn1.88PSM2 no hfi units are available (err=23)\r\n").unwrap();
    let report = Report::of(on(&host).args(["--explain", "-"]).stdin(File::open(&log).unwrap()));
    report.has(Fail, "explain", &["line 2", "Omni-Path", "Confirmed by: hardware"]);
    report.has(Fail, "hardware", &["no PCI device"]);

    fs::write(&log, "NaN in the pressure solver\n").unwrap();
    let report = Report::of(on(&host).arg("--explain").arg(&log));
    assert_eq!(report.code, 3);
    report.has(Skip, "explain", &["unknown"]);
}

#[test]
fn changes_since_a_good_run_are_listed() {
    let (host, folder) = (MockHost::infiniband(1), tempfile::tempdir().unwrap());
    let inventory = serde_json::to_value(Inventory::read(host.root())).unwrap();
    let hosts = vec![Host { name: "node1".into(), inventory, ..Host::default() }];
    let info = RunInfo { hosts, ..RunInfo::new(serde_json::Value::Null) };
    let run =
        RunWriter::create(Some(&folder.path().join("good")), info).unwrap().finish(Ok(())).unwrap();
    let against = |host: &MockHost| Report::of(on(host).arg("--against").arg(&run));
    against(&host).passes().has(Pass, "changed", &["nothing since"]);
    against(&MockHost::infiniband(2)).has(Pass, "changed", &["did not include this host"]);
    host.write("proc/sys/kernel/osrelease", "6.1.0");
    against(&host).has(Warn, "changed", &["kernel.release: 5.14.0-427.el9.x86_64 -> 6.1.0"]);
}

#[test]
fn a_job_that_cannot_start_prints_the_finding() {
    let start =
        |host: &MockHost, arguments| run(fabbench(arguments).env("FABBENCH_ROOT", host.root()));
    let busy = MockHost::omni_path(1);
    busy.device("nfreectxts", 0);
    start(&busy, "p2p --transport psm2 --device hfi1_0")
        .assert_failed(3, &["2 hardware contexts, but 0 of 16 are free"]);

    let container = MockHost::bare(1).with("made_up0", &Card::INFINIBAND);
    container.remove("dev");
    for command in ["p2p --transport rc --device made_up0", "coll --transport rc --device made_up0"]
    {
        start(&container, command).assert_failed(3, &["/dev/infiniband/uverbs0 is missing"]);
    }
}

#[test]
fn ranks_that_were_started_by_others_are_counted() {
    let (host, folder) = (MockHost::omni_path(1), tempfile::tempdir().unwrap());
    host.device("nfreectxts", 1);
    let rank = |number: &str| {
        let mut command = on(&host);
        command.envs([("OMPI_COMM_WORLD_RANK", number), ("OMPI_COMM_WORLD_SIZE", "2")]);
        command.arg("--join-dir").arg(folder.path());
        command
    };
    let follower = Running::start(&mut rank("1"));
    Report::of(&mut rank("0")).has(Warn, "contexts", &["2 ranks per host"]);
    assert_eq!(follower.wait().output.checked().unwrap(), "");
}
