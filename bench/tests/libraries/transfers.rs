//! Every byte of every message is checked, from 0 B to 4 MiB.

use crate::support::{DEADLINE, FABBENCH};
use crate::{NEEDS_PSM2, has_libfabric, has_psm2, here, on_placeholder};
use fabbench_lab::{Guests, Kernel};
use fabbench_results::{Row, Run};
use fabbench_testkit::require;

/// Both sides of where the libraries change protocol.
const SIZES: [u64; 10] = [0, 1, 64, 65, 4096, 4097, 16_000, 16_385, 131_073, 4 << 20];

const TESTS: &[&str] = &["latency", "bw", "bibw"];

fn arguments(tests: &[&str]) -> String {
    let sizes = SIZES.map(|size| size.to_string()).join(",");
    format!("--test {} --verify all --sizes {sizes} --iters 2 --window 2", tests.join(","))
}

#[track_caller]
fn assert_whole(rows: Vec<Row>, tests: &[&str], transport: &str, device: &str) {
    assert_eq!(
        rows.iter().map(|row| row.size_bytes).collect::<Vec<_>>(),
        SIZES.repeat(tests.len())
    );
    for row in rows {
        assert!(row.transport == transport && row.device.starts_with(device), "{row:?}");
    }
}

#[test]
fn psm2_delivers_every_byte_and_leaves_no_file() {
    require!(has_psm2(), NEEDS_PSM2);
    let ended =
        on_placeholder(&format!("p2p --transport psm2 {} && rmdir /dev/shm", arguments(TESTS)));
    assert_whole(ended.rows(), TESTS, "psm2", "shm");
}

#[test]
fn the_shm_provider_delivers_every_byte() {
    require!(has_libfabric(), "libfabric");
    let ended = here(&format!("p2p --transport ofi --provider shm {}", arguments(TESTS)));
    assert_whole(ended.rows(), TESTS, "ofi", "shm/shm");
}

#[test]
fn the_tcp_provider_delivers_every_byte_when_fi_provider_names_it() {
    require!(has_libfabric(), "libfabric");
    let ended = here(&format!("FI_PROVIDER=tcp p2p --transport ofi {}", arguments(TESTS)));
    assert_whole(ended.rows(), TESTS, "ofi", "tcp/lo");
}

fn on_the_verbs_provider(kernels: &[Kernel], place: &str, tests: &[&str]) {
    require!(Guests::available() && has_libfabric(), Guests::NEEDS);
    let command = format!(
        "{FABBENCH:?} p2p --out run {place} --timeout 2m --transport ofi --provider verbs {}",
        arguments(tests)
    );
    let guests = Guests::boot(kernels).unwrap();
    guests.run("a", &command, 2 * DEADLINE).unwrap().checked().unwrap();
    assert_whole(Run::open(&guests.out().join("run")).unwrap().rows, tests, "ofi", "verbs/rxe0");
}

#[test]
fn the_verbs_provider_delivers_every_byte_in_a_guest() {
    on_the_verbs_provider(&[Kernel::V6_12], "", &["bw"]);
}

#[test]
#[ignore = "long: moves hundreds of megabytes over an emulated link"]
fn the_verbs_provider_delivers_every_byte_between_guests() {
    on_the_verbs_provider(&Kernel::ALL, "--hosts a,b", TESTS);
}
