//! `fabbench selftest`, on this host and on the adapter model.

use crate::support::{Ended, fabbench, run, run_on_model};
use fabbench_model::{Fabric, Fault, Host, Stage};

fn on_model(host: impl Fn(Host) -> Host, arguments: &str) -> (Ended, Fabric) {
    let line = format!("selftest --hosts a,b --timeout 30 {arguments}");
    run_on_model(["a", "b"].map(Host::new).map(host), &line)
}

#[test]
fn one_host_passes_and_saves_nothing() {
    for transport in ["shm", "tcp"] {
        let ended = run(&mut fabbench(&format!("selftest --transport {transport} --timeout 60")));
        ended.assert_printed(0, &[transport, "pass  links are", "\n7 passed, 0 skipped\n"]);
        assert!(!ended.folder.path().join("fabbench-results").exists());
    }
}

#[test]
fn a_healthy_adapter_passes_every_suite() {
    for (arguments, total) in [("", "13 passed"), ("--transport ud", "3 passed")] {
        let (ended, fabric) = on_model(|host| host, arguments);
        ended.assert_printed(0, &["a (model0) and b (model0)", &format!("\n{total}, 0 skipped")]);
        // The suites overfill receive queues on purpose, so senders may have to retry.
        assert_eq!(fabric.report().broken_rules(), []);
    }
}

#[test]
fn so_does_one_on_roce() {
    for (arguments, total) in [("", "13 passed"), ("--transport ud", "3 passed")] {
        let (ended, fabric) = on_model(Host::roce, arguments);
        ended.assert_printed(0, &[&format!("\n{total}, 0 skipped")]);
        assert_eq!(fabric.report().broken_rules(), []);
    }
}

#[test]
fn a_missing_operation_is_skipped_and_not_passed() {
    let (ended, _) = on_model(|host| host.device(0, |device| device.atomics = false), "--qps 2");
    ended.assert_printed(0, &["skip  each addition", "11 passed, 2 skipped"]);
}

#[test]
fn damaged_bytes_fail_their_check() {
    let fault = Fault::FlipByte { every: 1, min_bytes: 4000 };
    let (ended, _) = on_model(|host| host.fault(fault), "");
    ended.assert_printed(1, &["FAIL  every size", "wrong bytes", "1 failed, 12 not run"]);
}

#[test]
fn no_connection_is_no_verdict() {
    let (ended, _) =
        on_model(|host| host.fault(Fault::RefuseTransition(Stage::ReadyToReceive)), "");
    ended.assert_failed(3, &["while connecting by rc"]);
    run(&mut fabbench("selftest --ranks 3")).assert_failed(2, &["two ranks, not 3"]);
}
