//! The check of a single host, on the adapter model.

use crate::support::{Ended, run_on_model};
use crate::{alone, assert_blames};
use fabbench_model::{Host, Speed};

const BYTES_PER_SECOND: u64 = 20_000_000;

/// The model carries far less than its ports claim, so the spec gives the limit.
fn check(mut host: Host, slow_port: Option<usize>) -> Ended {
    let _alone = alone();
    for (index, port) in host.ports_mut().enumerate() {
        let divisor = if slow_port == Some(index) { 20 } else { 1 };
        (port.speed, port.bytes_per_second) = (Speed::Sdr, Some(BYTES_PER_SECOND / divisor));
    }
    let spec = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&spec, "min_percent_of_expected = 0\nmin_bandwidth_gbps = 0.02").unwrap();
    let spec = spec.path().display();
    run_on_model([host], &format!("accept --hosts a --format json --duration 50ms --spec {spec}")).0
}

#[test]
fn one_slow_adapter_of_eight_is_named() {
    let ended = check(Host::new("a").rails(8), Some(5));
    assert_blames(&ended.output, 1, &["a model5:1"]);
    assert!(ended.output.stdout.contains("through its cable"), "{}", ended.output);
    let rows = ended.saved().rows;
    assert!(rows.iter().any(|row| row.op == "write"), "{rows:?}");
}

#[test]
fn a_single_adapter_is_looped_back() {
    let ended = check(Host::new("a"), None);
    assert_blames(&ended.output, 0, &[]);
    assert!(ended.output.stdout.contains("tests no cable"), "{}", ended.output);
}
