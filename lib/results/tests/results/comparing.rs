use fabbench_results::compare::{Basis, Comparison, Outcome, Verdict, compare};
use fabbench_results::history::{History, Metric};
use fabbench_results::{Row, Run, SampleKind};
use serde_json::json;

use crate::world::{World, open, row, run, steady, ten_slower};

fn compared(base: Vec<Run>, new: Vec<Run>) -> Comparison {
    compare(&History::of(base), &History::of(new), 5.0).unwrap()
}

/// Five repeats a side, all in one boot.
fn repeats(slowness: impl Fn(usize) -> f64) -> [Vec<Run>; 2] {
    let mut world = World::new(1, 0.01);
    let mut sides = [world.boot(5, steady), world.boot(5, slowness)];
    sides.iter_mut().flatten().for_each(|run| run.info.hosts[0].boot_id = "same".into());
    sides
}

fn says(lines: &[String], text: &str) -> bool {
    lines.iter().any(|line| line.contains(text))
}

#[test]
fn repeats_in_one_boot_give_all_three_verdicts() {
    let [base, new] = repeats(|series| [1.2, 0.8, 1.0, 1.0, 1.0][series % 5]);
    let found = compared(base, new);
    assert_eq!((found.basis, found.outcome), (Basis::Runs, Outcome::Regression));
    let counts =
        [Verdict::Regressed, Verdict::Improved, Verdict::Unchanged].map(|v| found.count(v));
    assert_eq!(counts, [40, 40, 120]);
    let bandwidth = &found.series[25].figures[0];
    let [low, high] = bandwidth.interval_pct.unwrap();
    assert!(
        -19.0 < low && low < bandwidth.change_pct && bandwidth.change_pct < high && high < -14.0
    );
}

#[test]
fn one_boot_a_side_gets_a_verdict_only_beyond_the_allowance() {
    let mut world = World::new(1, 0.01);
    let base = world.boot(5, steady);
    let modest = compared(base.clone(), world.boot(5, ten_slower(0.3)));
    assert_eq!((modest.basis, modest.outcome), (Basis::Allowance, Outcome::Undecided));
    assert!(says(&modest.notes, "noise cannot be estimated from one boot on each side"));
    assert_eq!(compared(base, world.boot(5, ten_slower(0.8))).count(Verdict::Regressed), 10);
}

#[test]
fn a_baselines_history_supplies_the_noise_between_boots() {
    let mut world = World::new(1, 0.01);
    let base = world.side(20, 1, steady);
    let found = compare(&base, &world.side(1, 1, ten_slower(0.2)), 5.0).unwrap();
    assert_eq!((found.basis, found.count(Verdict::Regressed)), (Basis::Nights, 10));
}

#[test]
fn nights_in_one_boot_count_once_however_many_repeats_they_have() {
    let mut world = World::new(1, 0.001);
    world.boot_noise = 0.06;
    let mut night = |number: usize| {
        let mut runs = world.boot(5, steady);
        for run in &mut runs {
            (run.info.hosts[0].boot_id, run.info.invocation) = ("same".into(), number.to_string());
        }
        runs
    };
    let found = compared((0..10).flat_map(&mut night).collect(), [night(10), night(11)].concat());
    assert_eq!((found.basis, found.count(Verdict::Regressed)), (Basis::Batches, 0));
}

#[test]
fn noise_leaves_it_undecided_and_says_how_many_runs_would_settle_it() {
    let mut world = World::new(1, 0.15);
    let found = compare(&world.side(5, 1, steady), &world.side(5, 1, steady), 5.0).unwrap();
    assert_eq!(found.outcome, Outcome::Undecided);
    assert!(found.series[0].figures[0].repeats_needed.unwrap() > 20);
    assert!(says(&found.notes, "boots or logs on each side would decide"));
}

#[test]
fn an_incomplete_run_or_a_missing_series_cannot_pass() {
    let [base, mut new] = repeats(steady);
    assert_eq!(compared(base.clone(), new.clone()).outcome, Outcome::Pass);
    new.iter_mut().for_each(|run| run.rows.truncate(190));
    let lacking = compared(base.clone(), new.clone());
    assert_eq!((lacking.outcome, lacking.missing.len()), (Outcome::Undecided, 10));
    new.iter_mut().for_each(|run| run.info.plan = json!({ "sizes": "fewer" }));
    assert_eq!(compared(base.clone(), new.clone()).outcome, Outcome::Pass);
    new[0].info.complete = false;
    assert!(says(&compared(base, new).problems, "is incomplete"));
}

#[test]
fn a_worse_tail_alone_is_a_regression_and_so_is_a_dead_link() {
    let [mut base, mut new] = repeats(steady);
    for (runs, tail) in [(&mut base, 2.0), (&mut new, 4.0)] {
        runs.iter_mut().for_each(|run| run.rows[0].p99_us = run.rows[0].p50_us.map(|t| t * tail));
    }
    new.iter_mut().for_each(|run| run.rows[30].bandwidth_mb_s = Some(0.0));
    let found = compared(base, new);
    let verdicts: Vec<_> = found.series[0].figures.iter().map(|f| (f.metric, f.verdict)).collect();
    assert_eq!(verdicts, [(Metric::Median, Verdict::Unchanged), (Metric::P99, Verdict::Regressed)]);
    assert_eq!([0, 30].map(|at| found.series[at].verdict), [Verdict::Regressed; 2]);
}

#[test]
fn other_fabrics_match_by_test_and_size_and_what_differs_is_listed() {
    let [base, mut new] = repeats(steady);
    for run in &mut new {
        run.info.hosts[0].inventory = json!({ "cmdline": "iommu=pt", "state": { "uptime": 5 } });
        for row in &mut run.rows {
            (row.transport, row.src) = ("tcp".into(), "c".into());
        }
    }
    let found = compared(base, new);
    assert_eq!((found.outcome, found.series.len()), (Outcome::Pass, 200));
    let differences: Vec<_> = found.differences.iter().map(ToString::to_string).collect();
    assert_eq!(differences, ["cmdline: (none) -> iommu=pt (on a)", "transport: rc -> tcp"]);
}

#[test]
fn other_definitions_match_only_with_a_caveat_and_half_never_matches_whole() {
    let log = open("# OSU MPI Latency Test v5.8\n# Size Latency (us)\n1 10.00\n").unwrap();
    let ours = |sample| {
        let (test, op, mean_us) = ("latency".into(), "send".into(), Some(12.0));
        vec![run(
            "ours",
            "boot",
            vec![Row { test, op, mean_us, sample: Some(sample), ..row(0, 1.0) }],
        )]
    };
    let found = compared(vec![log.clone()], ours(SampleKind::HalfRoundTrip));
    let figure = &found.series[0].figures[0];
    assert_eq!((figure.metric, figure.change_pct), (Metric::Mean, 20.0));
    assert!(says(&found.notes, "tool was osu and is now fabbench"));
    let refused = compare(&History::of([log]), &History::of(ours(SampleKind::RoundTrip)), 5.0);
    assert!(refused.unwrap_err().to_string().contains("a whole round trip"));
}

#[test]
fn the_last_printed_digit_is_no_regression() {
    let logs = |time| {
        vec![open(format!("# OSU MPI Latency Test\n# Size Latency (us)\n1 {time}\n")).unwrap(); 5]
    };
    assert_eq!(compared(logs("0.15"), logs("0.16")).count(Verdict::Regressed), 0);
    assert_eq!(compared(logs("0.15"), logs("0.19")).count(Verdict::Regressed), 1);
}

#[test]
fn a_test_that_a_log_holds_twice_is_averaged_and_named() {
    let block = |time| format!("# OSU MPI Reduce Latency Test\n# Size Avg Latency(us)\n4 {time}\n");
    let twice = open(block("2.00") + &block("8.00")).unwrap();
    let found = compared(vec![open(block("2.00")).unwrap()], vec![twice]);
    assert_eq!(found.series[0].figures[0].new, 4.0);
    assert!(says(&found.notes, "holds osu_reduce more than once"));
}

/// A run of these tests of `tool`, each as (name, op, time, time with computation).
fn collectives(tool: &str, tests: &[(&str, &str, f64, f64)]) -> Vec<Run> {
    let row = |&(test, op, pure, overall): &(&str, &str, f64, f64)| Row {
        tool: tool.into(),
        test: test.into(),
        op: op.into(),
        ranks: Some(2),
        size_bytes: 8,
        sample: Some(SampleKind::Operation),
        mean_us: Some(pure),
        overall_us: Some(overall),
        ..Row::default()
    };
    vec![run(tool, tool, tests.iter().map(row).collect())]
}

#[test]
fn a_loss_of_overlap_is_a_regression() {
    let side = |overall| collectives("osu", &[("osu_iallreduce", "", 100.0, overall)]);
    let found = compared(side(102.0), side(200.0));
    assert_eq!(found.outcome, Outcome::Regression);
    assert_eq!(found.series[0].figures[1].metric, Metric::Overall);
}

#[test]
fn a_log_is_paired_with_the_test_of_its_name_and_never_with_the_other_formula() {
    let log = || History::of(collectives("osu", &[("osu_iallreduce", "", 100.0, 110.0)]));
    let ours =
        [("Iallreduce", "sum-f32", 200.0, 220.0), ("osu_iallreduce", "sum-f32", 101.0, 111.0)];
    let found = compare(&log(), &History::of(collectives("fabbench", &ours)), 5.0).unwrap();
    assert_eq!(Vec::from_iter(found.series.iter().map(|one| &*one.id.test)), ["osu_iallreduce"]);
    assert!(compare(&log(), &History::of(collectives("fabbench", &ours[..1])), 5.0).is_err());
}
