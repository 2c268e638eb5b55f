//! The lines that end a run, and the verdict of `--spec`.

use crate::support::{Ended, fabbench, run, run_on_model};
use fabbench_model::{Fault, Host};
use std::fs;
use std::time::Duration;

const BRIEF: &str = "--sizes 8,64K --iters 100 --rounds 2 --window 4";

/// A port that reports 100 Gb/s and carries 1.
fn slow(name: &str) -> Host {
    Host::new(name).port(0, |port| port.bytes_per_second = Some(125_000_000))
}

fn between(hosts: [Host; 2], arguments: &str) -> Ended {
    run_on_model(hosts, &format!("p2p --hosts a,b {arguments}")).0
}

fn judged(hosts: [Host; 2], spec: &str, arguments: &str) -> Ended {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, spec).unwrap();
    between(hosts, &format!("--spec {} {arguments}", file.path().display()))
}

fn healthy() -> [Host; 2] {
    ["a", "b"].map(Host::new)
}

#[test]
fn the_summary_has_the_tables_figures_and_is_shown_again() {
    let ended = run(&mut fabbench(&format!("p2p {BRIEF}")));
    let (rows, figure) = (ended.rows(), fabbench_results::text::figure);
    let peak = rows[2..4].iter().filter_map(|row| row.bandwidth_gbit_s()).fold(0.0, f64::max);
    let latency = format!("latency  {} us at 8 B", figure(rows[0].p50_us.unwrap()));
    let bandwidth = format!("bw       {} Gb/s at its peak", figure(peak));
    ended.assert_printed(0, &["\nSummary\n", &latency, &bandwidth, "no line rate", "above."]);
    let summary = ended.output.stdout.split_once("\nSummary\n").unwrap().1;
    assert!(run(fabbench("show").arg(ended.run_folder())).output.stdout.ends_with(summary));
}

#[test]
fn a_slow_link_and_its_errors_get_warnings_but_no_verdict() {
    let hosts = [slow("a").fault(Fault::SymbolErrors { every: 100 }), slow("b")];
    let ended = between(hosts, &format!("--test bw {BRIEF}"));
    ended.assert_printed(0, &["Warning: bw on a -> b reaches only ", "fabbench doctor"]);
    ended.assert_printed(0, &["Warning: errors were counted on a -> b: symbol_error +"]);
    assert!(!ended.output.stdout.contains("nothing looks wrong"));
}

#[test]
fn the_ports_counters_confirm_every_kind_of_stream() {
    for op in ["send", "write", "read"] {
        let ended = between(healthy(), &format!("--test bw,bibw --op {op} --sizes 64K --iters 8"));
        ended.assert_printed(0, &["counters confirm the bytes: 100.7%"]);
        for row in ended.rows() {
            // 30 bytes of headers in each packet of 4096.
            assert!((row.port_data_pct.unwrap() - 100.73).abs() < 0.02, "{row:?}");
        }
    }
}

#[test]
fn counters_that_disagree_at_either_end_get_a_warning() {
    for (end, percent, words) in
        [(0, 50, "show 50.4%"), (1, 0, "show 0.0%"), (1, 150, "Other traffic")]
    {
        let mut hosts = healthy();
        hosts[end] = hosts[end].clone().fault(Fault::Miscount { percent });
        let ended = between(hosts, "--test bw --sizes 64K --iters 8");
        ended.assert_printed(0, &["Warning: in bw on a -> b, a port's data counters", words]);
    }
}

#[test]
fn each_term_of_a_spec_can_pass_and_fail() {
    let far = |name| Host::new(name).timed(100, Duration::from_micros(100));
    for (term, met, missed, test) in [
        ("min_bandwidth_gbps", "0.0001", "101", "bw"),
        ("min_bandwidth_gbps", "0.0001", "101", "multi-bw"),
        ("min_two_way_gbps", "0.0001", "201", "bibw"),
        ("max_median_us", "1e9", "99", "latency"),
        ("max_p99_us", "1e9", "99", "latency"),
        ("rate_gbps", "100", "200", "latency"),
        ("firmware", "'1.0.0'", "'2.0.0'", "latency"),
    ] {
        let window = if test == "latency" { "" } else { "--window 2" };
        let arguments = format!("--test {test} --sizes 8,64K --iters 100 --rounds 1 {window}");
        let ended = |limit| {
            let spec = format!("min_percent_of_expected = 0\n{term} = {limit}");
            judged([far("a"), far("b")], &spec, &arguments)
        };
        ended(met).assert_printed(0, &["PASS"]);
        ended(missed).assert_printed(1, &["Failed: ", "FAIL"]);
    }
}

#[test]
fn a_spec_also_brings_accepts_own_limits() {
    let arguments = format!("--test bw {BRIEF} --format csv");
    judged([slow("a"), slow("b")], "transport = 'rc'", &arguments)
        .assert_failed(1, &["min_percent_of_expected asks for 89.35 Gb/s"]);
    let hosts = [Host::new("a").fault(Fault::SymbolErrors { every: 10 }), Host::new("b")];
    judged(hosts, "min_percent_of_expected = 0", &arguments)
        .assert_failed(1, &["an error counter grew: symbol_error"]);
}

#[test]
fn what_a_run_cannot_judge_is_never_a_pass() {
    for (spec, arguments, words) in [
        ("max_p99_us = 1e9", "--test latency --sizes 8", "needs 100 samples"),
        ("min_bandwidth_gbps = 90", "--test bw --sizes 8", "measure --sizes 1M"),
        (
            "min_percent_of_expected = 1",
            "--test bw --sizes 64K --transport tcp",
            "needs a line rate",
        ),
        ("[max_per_hour]\nsymbol_error = 1", "--test bw --sizes 8 --transport tcp", "shows none"),
        ("rate_gbps = 1\nmin_bandwidth_gbps = 1e6", "--test bibw --sizes 8", "such as --test bw"),
        ("rate_gbps = 100\nmin_bandwidth_gbps = 1e6", "--test latency --sizes 8", "limits none"),
        ("min_bisection_gbps = 1", "--test latency --sizes 8", "these tests: min_bisection_gbps"),
    ] {
        judged(healthy(), spec, &format!("{arguments} --iters 5"))
            .assert_printed(3, &[words, "UNDECIDED"]);
    }
    judged(healthy(), "transport = 'rc'", "--transport tcp").assert_failed(2, &["requires rc"]);
    judged(healthy(), "speed = 1", "").assert_failed(2, &["--spec", "speed"]);
}

#[test]
fn a_copy_in_memory_meets_no_spec() {
    let spec = tempfile::NamedTempFile::new().unwrap();
    fs::write(&spec, "min_bandwidth_gbps = 1e-6").unwrap();
    run(fabbench("p2p --test bw --sizes 64K --iters 5 --spec").arg(spec.path()))
        .assert_printed(3, &["crossed no link", "UNDECIDED"]);
}
