//! Libraries that stall, crash or refuse: stand-ins for the first two, and the real ones.

use crate::support::{has_psm2, placeholder};
use crate::{FABBENCH, Report, doctor, fabbench};
use fabbench_doctor::Status::{Fail, Pass, Skip, Warn};
use fabbench_inventory::{Inventory, Readiness, Stack};
use fabbench_mockhost::MockHost;
use fabbench_testkit::require;
use std::fs;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

/// Whether this machine has the library, and no adapter that would change the answers.
fn has_only(stack: Stack) -> bool {
    let here = Inventory::read(Path::new("/"));
    here.software.has(stack) == Some(true) && here.readiness() == Readiness::NoHardware
}

fn stand_in(source: &str, stack: Stack) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("library.c"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.current_dir(&folder).args(["-shared", "-fPIC", "library.c", "-o", stack.soname()]);
    assert!(compiler.status().unwrap().success());
    folder
}

#[test]
fn a_libpsm2_that_waits_for_an_adapter_is_named_and_not_waited_for() {
    require!(has_only(Stack::Psm2), "libpsm2, and no RDMA adapter");
    let folder =
        stand_in(include_str!("../../../tools/test-support/psm2/sleeping-psm2.c"), Stack::Psm2);
    let report = Report::of(doctor().env("LD_LIBRARY_PATH", folder.path()));
    let finding = report.fails_only("discovery", &["libpsm2 stalls", "libfabric", "FI_PROVIDER"]);
    assert!(!finding.message.contains("failed to appear"), "it was left to finish: {finding}");
    Report::of(&mut doctor()).passes().has(Pass, "discovery", &["libpsm2"]);
}

#[test]
fn a_crashing_or_unloadable_library_is_a_finding() {
    require!(has_only(Stack::Verbs), "libibverbs, and no RDMA adapter");
    let source = "#include <stdio.h>\n#include <stdlib.h>\n\
                  __attribute__((constructor)) static void die(void) { fputs(\"bad build\", stderr); abort(); }";
    let folder = stand_in(source, Stack::Ucx);
    fs::write(folder.path().join(Stack::Dapl.soname()), "not a library").unwrap();
    let report = Report::of(doctor().env("LD_LIBRARY_PATH", folder.path()));
    report.fails_only("discovery", &["UCX crashes", "SIGABRT", "bad build"]);
    report.has(Warn, "discovery", &["DAPL does not load"]);
}

#[test]
fn libfabrics_error_61_is_traced_to_the_setting() {
    require!(has_only(Stack::Libfabric), "libfabric, and no RDMA adapter");
    let with = |provider| Report::of(doctor().env("FI_PROVIDER", provider));
    with("verbs").fails_only("environment", &["FI_PROVIDER=verbs", "RDMA device", "-61", "tcp"]);
    with("tcp").passes().has(Pass, "discovery", &["libfabric offers tcp"]);
}

#[test]
fn libpsm2s_error_23_is_reported_or_traced_to_its_cause() {
    require!(has_only(Stack::Psm2), "libpsm2, and no RDMA adapter");
    require!(has_psm2(), "user namespaces");
    let host = MockHost::omni_path(1);
    host.remove("usr/lib64/libibverbs.so.1");
    let examine = || {
        Report::of(
            placeholder()
                .arg(FABBENCH)
                .args(doctor().get_args())
                .arg("--live")
                .arg("--root")
                .arg(host.root()),
        )
    };
    examine().has(Fail, "loopback", &["libpsm2", "error 23", "no hfi units are active"]);
    host.device("nfreectxts", 0);
    let report = examine();
    report.has(Fail, "contexts", &["0 of 16"]);
    report.has(Skip, "loopback", &["error 23", "follows from"]);
}

#[test]
fn a_library_that_is_still_working_at_the_deadline_draws_only_a_warning() {
    let source = "__attribute__((constructor)) static void spin(void) { for (;;); }";
    let (folder, host) = (stand_in(source, Stack::Ucx), MockHost::bare(1));
    let mut command = fabbench("doctor --format json --timeout 500ms --live --root");
    let report = Report::of(command.arg(host.root()).env("LD_LIBRARY_PATH", folder.path()));
    report.has(Warn, "discovery", &["UCX was still working", "raise --timeout"]);
}
