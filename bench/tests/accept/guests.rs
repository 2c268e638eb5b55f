//! Real verbs: soft-RoCE between two kernels.

use crate::support::{DEADLINE, FABBENCH};
use crate::{alone, assert_blames};
use fabbench_lab::{Guests, Kernel};
use fabbench_results::Run;
use fabbench_testkit::require;

#[test]
fn acceptance_runs_over_rc() {
    require!(Guests::available(), Guests::NEEDS);
    let (_alone, guests) = (alone(), Guests::boot(&Kernel::ALL).unwrap());
    // The two directions run through different kernels, on whatever CPU is left.
    std::fs::write(guests.out().join("spec.toml"), "max_percent_below_peers = 95").unwrap();
    let command = format!(
        "{FABBENCH} accept --hosts a,b --spec spec.toml --out run --format json --timeout 60s"
    );
    let output = guests.run("a", &command, DEADLINE).unwrap();
    assert_blames(&output, 0, &[]);
    assert!(
        output.stdout.contains("emulated") && output.stdout.contains("no line rate"),
        "{output}"
    );
    let rows = Run::open(&guests.out().join("run")).unwrap().rows;
    assert!(rows.len() >= 6 && rows.iter().all(|row| row.transport == "rc"), "{rows:?}");
}
