//! `fabbench accept` on the adapter model, on shaped links and between guests.

#[path = "../support/mod.rs"]
pub mod support;

mod cluster;
mod guests;
mod model;
mod one_host;
mod startup;

use fabbench_lab::Output;
use fabbench_results::text::join;
use serde_json::Value;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// These tests have known answers, so they take turns on the machine.
fn alone() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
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
