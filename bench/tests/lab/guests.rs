use crate::support::{DEADLINE, FABBENCH, assert_failed};
use crate::{alone, assert_within_2_percent};
use fabbench_lab::{Driver, Guests, Kernel, Output};
use fabbench_results::{Row, Run};
use fabbench_testkit::require;
use std::collections::BTreeSet;
use std::sync::{LazyLock, MutexGuard};

static GUESTS: LazyLock<Guests> =
    LazyLock::new(|| Guests::boot(&[Kernel::V6_1, Kernel::V6_12]).unwrap());

/// A turn on the guests, whose fabric link is put right afterwards.
struct Lab(#[expect(dead_code, reason = "held for the turn")] MutexGuard<'static, ()>);

impl Lab {
    fn take() -> Self {
        Self(alone())
    }

    fn on(&self, host: &str, command: &str) {
        GUESTS.run(host, command, DEADLINE).unwrap().checked().unwrap();
    }

    fn p2p(&self, arguments: &str) -> Output {
        GUESTS
            .run(
                "a",
                &format!("rm -rf run; {FABBENCH} p2p --hosts a,b --out run {arguments}"),
                DEADLINE,
            )
            .unwrap()
    }

    #[track_caller]
    fn rows(&self, arguments: &str) -> Vec<Row> {
        let output = self.p2p(arguments);
        assert!(output.success(), "{output}");
        Run::open(&GUESTS.out().join("run")).unwrap().rows
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for host in ["a", "b"] {
            let _ =
                GUESTS.run(host, "tc qdisc del dev eth0 root; ip link set eth0 mtu 4200", DEADLINE);
        }
    }
}

#[test]
fn the_main_job_chooses_rc_between_two_kernels() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    let output = lab.p2p("");
    assert!(output.success(), "{output}");
    for phrase in ["chose rc", "software device", "MTU 4096", "kernel 6.1.", "kernel 6.12."] {
        assert!(output.stdout.contains(phrase), "no {phrase:?} in {output}");
    }
    let run = Run::open(&GUESTS.out().join("run")).unwrap();
    assert!(run.info.complete && run.rows.len() == 69);
    assert!(
        run.rows.iter().all(|row| row.transport == "rc"
            && row.verify == "ends"
            && !row.counters.contains("rnr")),
        "{output}"
    );
}

#[test]
fn every_operation_verifies_on_soft_roce() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    for options in [
        "--op write --sizes 1,9000",
        "--op write-imm --sizes 9000 --rdma-cm",
        "--op read --sizes 9000",
        "--op fetch-add",
        "--op cmp-swap",
    ] {
        assert!(lab.rows(&format!("--iters 2 --rounds 1 --verify all {options}")).len() >= 3);
    }
}

/// Runs the conformance suites and every collective between the guests, checking all data.
fn selftest_and_coll_pass(guests: &Guests, selftest_total: &str) {
    let fabbench = |arguments: &str| {
        let command = format!("rm -rf run; {FABBENCH} {arguments} --hosts a,b --timeout 60s");
        guests.run("a", &command, DEADLINE).unwrap().checked().unwrap()
    };
    let report = fabbench("selftest");
    assert!(report.contains(selftest_total), "{report}");
    fabbench("coll --test all --sizes 12,5000 --iters 2 --rounds 1 --verify all --out run");
    let rows = Run::open(&guests.out().join("run")).unwrap().rows;
    let tests = BTreeSet::from_iter(rows.iter().map(|row| &row.test));
    assert!(tests.len() >= 13, "{tests:?}");
    assert!(rows.iter().all(|row| row.transport == "rc" && row.verify == "all"), "{rows:?}");
}

#[test]
fn selftest_and_coll_pass_on_soft_roce() {
    require!(Guests::available(), Guests::NEEDS);
    let _lab = Lab::take();
    selftest_and_coll_pass(&GUESTS, "13 passed, 0 skipped");
}

#[test]
fn p2p_selftest_and_coll_pass_on_soft_iwarp() {
    require!(Guests::available(), Guests::NEEDS);
    let _turn = alone();
    let guests = Guests::builder(&[Kernel::V6_1; 2]).driver(Driver::Siw).boot().unwrap();
    for options in [
        "--sizes 0,1,9000,1M",
        "--op write --sizes 1,9000",
        "--op write-imm --sizes 9000",
        "--op read --sizes 0,9000",
    ] {
        let command = format!(
            "rm -rf run; {FABBENCH} p2p --hosts a,b --out run --timeout 60s \
             --window 4 --iters 2 --rounds 1 --verify all {options}"
        );
        let report = guests.run("a", &command, DEADLINE).unwrap().checked().unwrap();
        assert!(report.contains("chose rc") || options.contains("--op"), "{report}");
        assert!(report.contains("siw0"), "{report}");
        let rows = Run::open(&guests.out().join("run")).unwrap().rows;
        assert!(rows.len() >= 3 && rows.iter().all(|row| row.verify == "all"), "{rows:?}");
    }
    // iWARP has no atomics.
    selftest_and_coll_pass(&guests, "11 passed, 2 skipped");
}

/// The kernel asks for a neighbour's address only a few times, and a stalled host can miss them all.
#[test]
fn rdma_cm_connects_after_arp_has_failed_once() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    lab.on("b", "tc qdisc add dev eth0 root netem loss 100%; ip neigh flush dev eth0");
    let repair = "ip monitor neigh dev eth0 | { grep -qm1 FAILED; tc qdisc del dev eth0 root; }";
    let _repair = GUESTS.spawn("b", repair).unwrap();
    lab.rows("--rdma-cm --test latency --sizes 8 --iters 2 --rounds 1 --timeout 30s");
}

/// With perftest's 67 ms timeout, rxe sends these again, loses count, and ends the connection.
#[test]
fn late_acknowledgements_do_not_break_soft_roce() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    lab.on("a", "tc qdisc add dev eth0 root netem slot 60ms 160ms packets 40 limit 100000");
    lab.rows("--test bw --sizes 32K --window 64 --iters 1 --rounds 1 --verify all");
}

#[test]
fn sixty_milliseconds_one_way_read_as_thirty_or_a_little_more() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    // Long enough to outweigh the emulated network, which adds up to 3 ms on a busy machine.
    lab.on("a", "tc qdisc add dev eth0 root netem delay 60ms");
    let rows = lab.rows("--test ib_send_lat,ib_write_lat,ib_read_lat --iters 15");
    for (row, trips) in rows.iter().zip([1.0, 1.0, 2.0]) {
        println!("{}: {:?} us", row.test, row.p50_us);
        assert!((30_000.0..36_000.0).contains(&(row.p50_us.unwrap() / trips)), "{row:?}");
    }
}

#[test]
#[ignore = "long: streams over a slow emulated link"]
fn a_shaped_link_reads_as_its_payload_rate() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    lab.on("a", "tc qdisc add dev eth0 root tbf rate 40mbit burst 32k limit 16m");
    // Ethernet, IPv4, UDP, the transport header and its checksum.
    let payload_share = 4096.0 / (4096.0 + 14.0 + 20.0 + 8.0 + 12.0 + 4.0);
    for row in lab.rows("--test bw,ib_write_bw --sizes 64K,1M --window 16 --duration 1s --rounds 1")
    {
        assert_within_2_percent(&row, 40e6 / 8.0 * payload_share);
    }
}

#[test]
#[ignore = "long: thousands of emulated round trips"]
fn loss_is_counted_on_ud_and_shows_as_retries_on_rc() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    lab.on("a", "tc qdisc add dev eth0 root netem loss 1%");
    let latency = lab.rows("--transport ud --test latency --sizes 64 --iters 4000").remove(0);
    let bandwidth = lab.rows("--transport ud --test bw --sizes 1K --iters 150").remove(0);
    for (row, sent) in [(&latency, 4000 + latency.lost.unwrap()), (&bandwidth, 150 * 64)] {
        let percent = 100.0 * row.lost.unwrap() as f64 / sent as f64;
        println!("{}: {percent:.2}% lost", row.test);
        assert!((0.3..2.0).contains(&percent), "{row:?}");
    }
    let reliable = lab.rows("--test bw --sizes 4K --iters 20").remove(0);
    assert!(reliable.counters.contains("out_of_seq_request="), "{reliable:?}");
}

#[test]
fn unlike_mtus_and_gid_tables_need_no_flags() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    let readdress = |first: &str| {
        format!("ip -4 addr flush dev eth0; {first} ip addr add 192.0.2.2/24 dev eth0; sleep 1")
    };
    lab.on(
        "b",
        &format!(
            "ip link set eth0 mtu 1500; {}",
            readdress("ip addr add 203.0.113.2/24 dev eth0;")
        ),
    );
    let outputs = ["rc", "ud"]
        .map(|transport| lab.p2p(&format!("--transport {transport} --sizes 1K --iters 4")));
    lab.on("b", &readdress(""));
    for output in outputs {
        assert!(output.success() && output.stdout.contains("MTU 1024"), "{output}");
    }
}

#[test]
fn a_pulled_cable_ends_the_run() {
    require!(Guests::available(), Guests::NEEDS);
    let lab = Lab::take();
    let pull = "(until [ -e run/run.json ]; do sleep 0.2; done; tc qdisc add dev eth0 root netem loss 100%) &";
    let command = format!(
        "rm -rf run; {pull} {FABBENCH} p2p --hosts a,b --out run --duration 1h --timeout 5s"
    );
    assert_failed(
        &GUESTS.run("a", &command, DEADLINE).unwrap(),
        3,
        &["measuring latency", "between a and b"],
    );
    lab.on("b", "for _ in $(seq 50); do pgrep fabbench || exit 0; sleep 0.2; done; exit 1");
}

#[test]
fn a_perftest_line_connects_through_rdma_cm() {
    require!(Guests::available(), Guests::NEEDS);
    let _lab = Lab::take();
    let line = "ib_write_bw -d rxe0 -R -x 1 -T 96 -q 2 -n 20 -s 4096 -F --report_gbits b";
    let output = GUESTS.run("a", &format!("{FABBENCH} {line}"), DEADLINE).unwrap();
    assert_failed(&output, 0, &["with -R"]);
    for phrase in [" rdma_cm QPs     : ON\n", "\n 4096       40   "] {
        assert!(output.stdout.contains(phrase), "no {phrase:?} in {output}");
    }
}
