//! `fabbench accept` on the adapter model, on shaped links and between guests.

#[path = "../support/mod.rs"]
pub mod support;

#[path = "../support/wiring.rs"]
pub mod cabling;

mod cluster;
mod gpu;
mod guests;
mod machines;
mod model;
mod one_host;
mod startup;
mod wiring;

use fabbench_lab::Output;
use fabbench_results::text::join;
use serde_json::Value;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// These tests have known answers, so they take turns on the machine.
fn alone() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `accept` on hosts of the model, with no limit on speed: the model copies data at the pace of
/// this machine, far below what its ports claim.
fn accept_any_speed(hosts: &[String]) -> support::Ended {
    let spec = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&spec, "min_percent_of_expected = 0\nmax_percent_below_peers = 100").unwrap();
    let mut accept = support::fabbench("accept --format json --duration 1ms --timeout 20s --spec");
    support::run(accept.arg(spec.path()).args(hosts))
}

/// Checks the status of a run with `--format json`, and each finding's subject and direction.
#[track_caller]
fn assert_blames(output: &Output, code: i32, expected: &[&str]) {
    let verdict: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    let words = |finding: &Value| {
        join(["subject", "direction"].map(|key| finding[key].as_str().unwrap()), ", ")
    };
    let blamed = Vec::from_iter(verdict["findings"].as_array().unwrap().iter().map(words));
    assert_eq!(blamed, expected, "{output}");
    assert_eq!(output.code, code, "{output}");
}
