//! Verbs on the adapter model, which refuses what hardware refuses and can be made to fail.

use crate::support::{Ended, fabbench, run, run_on_model};
use fabbench_model::{Fabric, Fault, Host, Link, Stage};
use fabbench_results::Row;
use std::time::Duration;

const BRIEF: &str = "--iters 6 --rounds 2";
const OPERATIONS: [&str; 6] = ["send", "write", "write-imm", "read", "fetch-add", "cmp-swap"];

fn between(a: Host, b: Host, arguments: &str) -> (Ended, Fabric) {
    run_on_model([a, b], &format!("p2p --hosts a,b {arguments}"))
}

/// The rows of a run on healthy hosts, which must break no rule and meet no empty receive queue.
#[track_caller]
fn clean(arguments: &str) -> Vec<Row> {
    let (ended, fabric) = between(Host::new("a"), Host::new("b"), arguments);
    let rows = ended.rows();
    fabric.report().assert_clean();
    rows
}

fn with_fault(fault: Fault, arguments: &str) -> Ended {
    between(Host::new("a").fault(fault), Host::new("b").fault(fault), arguments).0
}

fn sizes(operation: &str) -> &'static str {
    if ["fetch-add", "cmp-swap"].contains(&operation) { "" } else { "--sizes 0,8,221,70000" }
}

#[test]
fn rc_is_chosen_and_described() {
    let (ended, _) = between(Host::new("a"), Host::new("b"), &format!("{BRIEF} --sizes 1,4M"));
    let rows = ended.rows();
    assert!(rows.iter().all(|row| row.transport == "rc" && (&*row.src, &*row.dst) == ("a", "b")));
    assert!(rows[2].line_rate_pct.is_some() && !rows[2].firmware.is_empty());
    ended.assert_printed(0, &["chose rc", "link 100 Gb/s", "MTU 4096"]);
}

#[test]
fn every_operation_keeps_the_adapters_rules() {
    for operation in OPERATIONS {
        for verify in ["ends", "all"] {
            let rows =
                clean(&format!("--op {operation} --verify {verify} {BRIEF} {}", sizes(operation)));
            let whole = ["read", "fetch-add", "cmp-swap"].contains(&operation);
            assert_eq!(
                rows[0].sample.unwrap().to_string(),
                if whole { "round-trip" } else { "half-round-trip" }
            );
        }
    }
}

#[test]
fn data_is_verified_on_roce() {
    for options in ["--op send", "--op write", "--op read", "--transport ud"] {
        let [a, b] = ["a", "b"].map(|name| Host::new(name).roce());
        let (ended, fabric) =
            between(a, b, &format!("{options} --verify all --sizes 8,3000 {BRIEF}"));
        assert!(ended.rows().len() >= 4);
        fabric.report().assert_clean();
    }
}

#[test]
fn so_does_every_option() {
    for options in [
        "--qps 3 --verify all",
        "--qps 2 --srq",
        "--qps 2 --op fetch-add --sizes 8",
        "--events",
        "--batch 1 --signal-every 1 --inline 0",
        "--tx-depth 5 --batch 5",
        "--window 700 --op write-imm",
        "--op read --outstanding-reads 2 --cold-cache 1M",
        "--op write --mtu 1024 --service-level 3 --pkey 0xffff --relaxed-ordering",
        "--transport ud --verify all",
    ] {
        let sizes = if options.contains("--sizes") { "" } else { "--sizes 8,3000" };
        assert!(clean(&format!("{BRIEF} {sizes} {options}")).len() >= 3);
    }
}

#[test]
fn so_do_tests_on_many_ranks() {
    for operation in ["send", "write"] {
        let tests = "multi-latency,multi-bibw,incast,loaded-latency,PingPing";
        assert_eq!(
            clean(&format!("--ppn 2 --test {tests} --op {operation} --sizes 2000 {BRIEF}")).len(),
            5
        );
    }
}

#[test]
fn memory_is_polled_for_one_word_or_where_writes_arrive_in_order() {
    let host =
        |name, in_order| Host::new(name).device(0, |device| device.writes_in_order = in_order);
    for (b_in_order, extra, longest_polled) in [
        (true, "", 9000),
        (false, "", 8),
        (true, "--relaxed-ordering", 9000),
        (true, "--events", 0),
    ] {
        // More exchanges than a byte has values.
        let arguments =
            format!("--test ib_write_lat --sizes 1,8,9,9000 --iters 600 --rounds 1 {extra}");
        for row in between(host("a", true), host("b", b_in_order), &arguments).0.rows() {
            let method = if row.size_bytes <= longest_polled { "polling" } else { "immediate" };
            assert!(row.method.contains(method), "{row:?}");
        }
    }
}

#[test]
fn a_link_that_moves_no_data_fails_verification_for_every_operation() {
    for operation in OPERATIONS {
        for test in ["latency", "bw"] {
            let host = |name| {
                Host::new(name)
                    .device(0, |device| device.writes_in_order = false)
                    .fault(Fault::DropData)
            };
            // A write that is awaited by polling memory never seems to arrive.
            let (limit, failure) = match (test, operation) {
                ("latency", "write") => ("--timeout 3s", "nothing completes"),
                _ => ("", "verification failed"),
            };
            let arguments = format!("--test {test} --op {operation} --sizes 8 {limit}");
            let (ended, _) = between(host("a"), host("b"), &arguments);
            ended.assert_failed(3, &[failure]);
            assert!(ended.saved().rows.is_empty());
        }
    }
    for arguments in ["--transport ud --sizes 8", "--test latency --op write --sizes 9"] {
        with_fault(Fault::DropData, arguments).assert_failed(3, &["verification failed"]);
    }
}

#[test]
fn one_flipped_byte_among_many_messages_is_found_by_verify_all() {
    for operation in ["send", "write", "write-imm", "read"] {
        let arguments = format!("--test bw --op {operation} --sizes 100 --iters 50 --verify all");
        with_fault(Fault::FlipByte { every: 1001, min_bytes: 1 }, &arguments)
            .assert_failed(3, &["byte 50 of a message of 100"]);
    }
}

#[test]
fn what_is_in_flight_covers_a_long_link_unless_the_window_is_given() {
    // The round trip holds 250 MB: 238 messages of 1 MiB.
    let mut fabric = Fabric::new();
    let node = fabric.add(Host::new("a").timed(100, Duration::from_millis(10)).without_data());
    let measure = |options: &str| {
        let line = format!("p2p --verify off --rounds 1 {options}");
        run(fabbench(&line).envs(node.env()))
    };
    let in_flight = |options| {
        let rows = measure(&format!("--transport rc --sizes 1M --duration 200ms {options}")).rows();
        rows[0].in_flight.unwrap()
    };
    for options in ["--test bw", "--test bw --op write", "--test bibw"] {
        assert!(in_flight(options) > 238, "{options}");
    }
    assert_eq!(in_flight("--test bw --window 32"), 64);
    assert_eq!(in_flight("--test ib_write_bw"), 128);
    assert_eq!(in_flight("--test osu_bw"), 64);
    assert_eq!(in_flight("--test bw --op read --qps 2"), 32);
    for (options, cause) in [
        ("--duration 200ms --tx-depth 32", "the queues hold too few messages of up to 1M"),
        ("--duration 200ms --op read", "the adapters allow 16 reads"),
        ("--iters 20", "a round has too few messages of up to 1M"),
    ] {
        let notes =
            measure(&format!("--transport rc --test bw --sizes 1M {options}")).saved().info.notes;
        assert!(notes.iter().any(|note| note.contains(cause)), "{notes:?}");
    }
    fabric.report().assert_clean();
}

#[test]
fn a_window_that_the_queues_cannot_hold_is_refused() {
    let (ended, _) = between(Host::new("a"), Host::new("b"), "--test bw --sizes 8 --window 20000");
    ended.assert_failed(2, &["a window of at most 8192"]);
}

#[test]
fn a_link_that_only_keeps_time_runs_only_unverified() {
    let mut fabric = Fabric::new();
    let node = fabric.add(Host::new("a").timed(400, Duration::from_micros(3)).without_data());
    let writes = |verify| {
        run(fabbench(
            "p2p --test bw --op write --sizes 16 --window 64 --batch 1 --iters 100 --verify",
        )
        .arg(verify)
        .envs(node.env()))
    };
    assert_eq!(writes("off").rows().len(), 1);
    writes("ends").assert_failed(3, &["no data arrived"]);
}

#[test]
fn failures_name_their_first_cause_and_keep_the_sizes_that_worked() {
    with_fault(Fault::RefuseTransition(Stage::ReadyToReceive), "")
        .assert_failed(3, &["connecting", "RTR"]);
    with_fault(Fault::RetryExceeded { after: 20 }, "")
        .assert_failed(3, &["RETRY_EXC", "between a and b"]);
    with_fault(Fault::PortDown { after: 20 }, "").assert_failed(3, &["PORT_ERR"]);
    let ended = with_fault(Fault::FailAbove { bytes: 4096 }, BRIEF);
    ended.assert_failed(3, &["at size 8K"]);
    assert_eq!(ended.saved().rows.last().unwrap().size_bytes, 4096);
}

#[test]
fn a_failed_transfer_quotes_what_the_peer_saw() {
    let failing = Host::new("a").fault(Fault::RetryExceeded { after: 20 });
    let (ended, _) = between(failing, Host::new("b"), "");
    ended.assert_failed(3, &["rank 0 on a", "RETRY_EXC", "rank 1 on b reported no error"]);
}

#[test]
fn broken_hardware_is_an_error_and_never_a_fallback() {
    let (ended, _) = between(
        Host::new("a"),
        Host::new("b").port(0, |port| port.link = Link::NoSubnetManager),
        "",
    );
    ended.assert_failed(3, &["b has RDMA hardware", "subnet manager"]);
}

#[test]
fn what_the_device_lacks_is_refused_by_name() {
    let plain = |name| {
        Host::new(name).device(0, |device| (device.atomics, device.max_message) = (false, 1 << 20))
    };
    for (arguments, phrase) in [
        ("--op fetch-add", "atomic"),
        ("--odp", "paging"),
        ("--sizes 2M", "at most 1M"),
        ("--transport ud --sizes 8K", "MTU"),
    ] {
        between(plain("a"), plain("b"), arguments).0.assert_failed(2, &[phrase]);
    }
}

#[test]
fn ud_stops_at_the_mtu_and_counts_what_is_lost() {
    let (ended, _) = between(Host::new("a"), Host::new("b"), &format!("--transport ud {BRIEF}"));
    assert!(ended.rows().iter().all(|row| row.size_bytes <= 4096 && row.lost == Some(0)));
    assert!(ended.output.stdout.contains("sizes above 4K are left out"), "{}", ended.output);

    let lossy = Host::new("a").fault(Fault::LoseDatagrams { every: 10 });
    for row in
        between(lossy, Host::new("b"), "--transport ud --sizes 64 --iters 200 --rounds 1").0.rows()
    {
        let (lost, timed) =
            (row.lost.unwrap() as f64, (row.samples.unwrap() * row.window.unwrap_or(1)) as f64);
        let sent = if row.test == "latency" { timed + lost } else { timed };
        assert!((lost / sent - 0.1).abs() < 0.02, "{row:?}");
    }
}

#[test]
fn what_only_a_later_pair_shows_is_told_and_saved() {
    let narrow = Host::new("c").port(0, |port| port.mtu = 1024);
    let line = "p2p --hosts a,b,c --transport ud --test latency --iters 1 --format json";
    let (ended, _) = run_on_model([Host::new("a"), Host::new("b"), narrow], line);
    ended.assert_failed(0, &["note: sizes above 1K are left out"]);
    let info = ended.saved().info;
    assert_eq!(info.notes.iter().filter(|note| note.contains("are left out")).count(), 2);
    assert_eq!((info.hosts[2].mtu, &*info.hosts[2].device), (Some(1024), "model0:1"));
    let printed: serde_json::Value = serde_json::from_str(&ended.output.stdout).unwrap();
    assert_eq!(printed["run"], serde_json::json!(info));
}

#[test]
fn growing_error_counters_stand_beside_the_result() {
    let rows =
        with_fault(Fault::SymbolErrors { every: 50 }, "--test bw --sizes 8 --iters 20").rows();
    assert!(rows[0].counters.contains("symbol_error="), "{:?}", rows[0]);
}
