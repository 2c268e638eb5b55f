//! `fabbench p2p` between hosts: real soft-RoCE in guests, and real ssh and TCP in namespaces.

#[path = "../support/mod.rs"]
pub mod support;

mod cluster;
mod guests;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// These tests have known answers, so they take turns on the machine.
fn alone() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[track_caller]
fn assert_within_2_percent(row: &fabbench_results::Row, bytes_per_second: f64) {
    let ratio = row.bandwidth_mb_s.unwrap() * 1e6 / bytes_per_second;
    println!("{} {} at {}: {ratio:.4} of what the link allows", row.test, row.op, row.size_bytes);
    assert!((ratio - 1.0).abs() <= 0.02, "{ratio} of what the link allows: {row:?}");
}
