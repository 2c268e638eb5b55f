//! Judging a night against the nights before it.

use fabbench_results::compare::{Comparison, Outcome, Verdict, compare};
use fabbench_results::history::{Decision, History, Metric};
use fabbench_results::trend::trend;
use fabbench_results::{Host, LostHost, Row, Run};
use serde_json::json;

use crate::world::{World, open, row, run};

/// Nights of 30 series at 2% noise, in one boot.
fn nights(slowness: &[f64]) -> Vec<Run> {
    let mut world = World::new(1, 0.02);
    world.series = 30;
    let mut runs = Vec::from_iter(slowness.iter().flat_map(|by| world.boot(1, |_| *by)));
    runs.iter_mut().for_each(|run| run.info.hosts[0].boot_id = "first".into());
    runs
}

/// Each night's exit status, as a digit.
pub fn statuses(runs: &[Run]) -> String {
    let status = |nights: usize| match last_night(&runs[..nights]).outcome {
        Outcome::Pass => '0',
        Outcome::Regression => '1',
        Outcome::Undecided => '3',
    };
    (1..=runs.len()).map(status).collect()
}

pub fn last_night(runs: &[Run]) -> Comparison {
    trend(&History::of(runs.to_vec()), 5.0, None).latest
}

fn after(good: usize, then: &[f64]) -> Vec<Run> {
    nights(&[&vec![1.0; good], then].concat())
}

#[test]
fn a_regression_stays_until_it_is_repaired_and_is_no_noise_afterwards() {
    let runs = after(4, &[2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 1.0, 1.0, 1.85, 1.0]);
    assert_eq!(statuses(&runs), "30001111110010");
    let found = last_night(&runs[..10]).regressions.remove(0);
    assert_eq!((found.since.as_deref(), found.nights), (Some("night5-0"), Some(6)));
    let (base, new) = (History::of(runs[..12].to_vec()), History::of([runs[12].clone()]));
    assert_eq!(compare(&base, &new, 5.0).unwrap().count(Verdict::Regressed), 30);
}

#[test]
fn one_good_night_is_enough_of_a_baseline_and_a_bad_start_is_none() {
    assert_eq!(statuses(&after(1, &[2.0; 9])), "3111111111");
    assert_eq!(statuses(&after(1, &[1.3; 9])), "3311111111");
    assert_eq!(statuses(&nights(&[2.0, 2.0, 2.0, 1.0, 1.0, 1.0, 2.0, 2.0])), "30000011");
}

#[test]
fn a_link_that_flips_every_night_is_bad_every_other_night() {
    assert_eq!(statuses(&after(1, &[2.0, 1.0].repeat(8))), format!("3{}", "10".repeat(8)));
    let slightly = statuses(&after(4, &[1.3, 1.0].repeat(15)));
    assert!(slightly.ends_with(&"10".repeat(13)), "{slightly}");
}

#[test]
fn a_small_step_and_a_slow_drift_do_not_become_the_baseline() {
    assert!(statuses(&after(20, &[1.1; 30])).ends_with(&"1".repeat(25)));
    let drifting = nights(&Vec::from_iter((0..60).map(|night| 1.005f64.powi(night))));
    assert!(statuses(&drifting).ends_with(&"1".repeat(25)));
}

#[test]
fn a_reboot_that_slows_everything_stays_a_regression_with_its_cause() {
    let mut runs = after(6, &[1.4; 8]);
    for host in runs[6..].iter_mut().map(|run| &mut run.info.hosts[0]) {
        (host.boot_id, host.kernel) = ("second".into(), "6.12".into());
    }
    assert_eq!(statuses(&runs), "30000011111111");
    let found = last_night(&runs).regressions.remove(0);
    assert_eq!(found.rebooted, Some(true));
    assert_eq!(found.differences[0].to_string(), "kernel.release: 6.1 -> 6.12 (on a)");
}

#[test]
fn another_transport_does_not_start_a_new_baseline() {
    let mut runs = after(6, &[3.0; 4]);
    runs[6..].iter_mut().flat_map(|run| &mut run.rows).for_each(|row| row.transport = "tcp".into());
    assert_eq!(statuses(&runs), "3000001111");
    assert!(last_night(&runs).notes.iter().any(|note| note.contains("was rc and is now tcp")));
}

#[test]
fn an_accepted_level_is_the_baseline_and_an_excluded_night_does_not_count() {
    let runs = after(6, &[1.5, 1.5, 1.5, 2.0]);
    let outcome = |nights: usize, decisions: &[(Decision, &str)]| {
        let mut history = History::of(runs[..nights].to_vec());
        history.decisions.extend(decisions.iter().map(|(what, run)| (*what, run.into())));
        trend(&history, 5.0, None).outcome
    };
    let accepted = (Decision::From, "night7-0");
    let all = [7, 8, 9, 10].map(|nights| outcome(nights, &[accepted]));
    assert_eq!(all, [Outcome::Pass, Outcome::Pass, Outcome::Pass, Outcome::Regression]);
    assert_eq!(outcome(10, &[accepted, (Decision::Exclude, "night10-0")]), Outcome::Pass);
}

#[test]
fn a_mean_or_a_far_tail_alone_is_a_regression_if_it_is_large() {
    let with_tails = |mean: f64, tail: f64| {
        let mut runs = after(8, &[]);
        for (night, run) in runs.iter_mut().enumerate() {
            let (row, last) = (&mut run.rows[0], night == 7);
            row.mean_us = row.p50_us.map(|time| time * if last { mean } else { 1.0 });
            row.p999_us = row.p50_us.map(|time| time * if last { 2.0 * tail } else { 2.0 });
        }
        let figures = last_night(&runs).series.remove(0).figures.into_iter();
        Vec::from_iter(figures.filter(|of| of.verdict == Verdict::Regressed).map(|of| of.metric))
    };
    assert_eq!(with_tails(1.5, 5.0), []);
    assert_eq!(with_tails(10.0, 1000.0), [Metric::Mean, Metric::P999]);
}

#[test]
fn latencies_that_the_run_called_meaningless_are_not_judged() {
    let mut runs = after(8, &[]);
    runs[7].info.hosts[0].ranks = vec![json!({ "shares_cpu": true })];
    runs[7].rows.iter_mut().for_each(|row| row.p50_us = row.p50_us.map(|time| time * 100.0));
    let sides = [0, 7].map(|night| History::of([runs[night].clone()]));
    for found in [last_night(&runs), compare(&sides[0], &sides[1], 5.0).unwrap()] {
        assert_eq!((found.outcome, found.series.len()), (Outcome::Undecided, 5));
        assert!(found.problems[0].contains("not judged in 25 series"), "{:?}", found.problems);
    }
}

#[test]
fn two_commands_of_one_night_are_one_night_and_both_are_judged() {
    let mut runs = Vec::new();
    for (night, whole) in after(7, &[2.0]).into_iter().enumerate() {
        for (hour, command) in [(2, "p2p"), (3, "coll")] {
            let mut part = whole.clone();
            part.path = format!("{night}-{command}").into();
            part.info.started = format!("2020-01-0{}T0{hour}:00:00Z", night + 1);
            part.info.command = vec!["fabbench".into(), command.into()];
            (part.info.invocation, part.info.plan) = (part.info.started.clone(), command.into());
            if command == "coll" {
                part.rows = vec![Row { test: "allreduce".into(), ..row(0, 1.0) }];
            }
            runs.push(part);
        }
    }
    let found = trend(&History::of(runs.clone()), 5.0, None);
    assert_eq!((found.nights.len(), found.outcome), (8, Outcome::Regression));
    assert_eq!((found.latest.series.len(), found.latest.count(Verdict::Regressed)), (31, 30));
    (runs[14].rows, runs[14].info.complete) = (Vec::new(), false);
    assert_eq!(last_night(&runs).outcome, Outcome::Undecided);
}

/// Eight nights of a ring of eight hosts. `slowness` is that of the last night's links.
fn ring(slowness: impl Fn(usize, usize) -> f64) -> Vec<Run> {
    let links = (0..8).flat_map(|host| [(host, (host + 1) % 8), ((host + 1) % 8, host)]);
    let night = |night: usize| {
        let rows = links.clone().map(|(from, to)| {
            let by = if night == 7 { slowness(from, to) } else { 1.0 + night as f64 / 1e3 };
            Row { test: "bw".into(), src: format!("n{from}"), dst: format!("n{to}"), ..row(25, by) }
        });
        let mut run = run(&night.to_string(), &night.to_string(), rows.collect());
        let host = |at| Host { name: format!("n{at}"), boot_id: "same".into(), ..Host::default() };
        run.info.hosts = (0..8).map(host).collect();
        run
    };
    (0..8).map(night).collect()
}

#[test]
fn a_host_is_named_once_if_all_its_links_are_slow() {
    let subjects = |is_slow: fn(usize, usize) -> bool| {
        let found = last_night(&ring(|from, to| if is_slow(from, to) { 2.0 } else { 1.0 }));
        Vec::from_iter(found.regressions.into_iter().map(|regression| regression.subject))
    };
    assert_eq!(subjects(|from, _| from == 3), ["host n3, when sending, on both of its links"]);
    assert_eq!(subjects(|_, to| to == 3), ["host n3, when receiving, on both of its links"]);
    assert_eq!(subjects(|from, to| from == 3 && to == 4), ["the link between n3 and n4"]);
    assert_eq!(subjects(|_, _| true), ["8 of 8 links"]);
    let around_a_healthy_host = subjects(|from, to| [2, 4].contains(&from) || [2, 4].contains(&to));
    assert_eq!(around_a_healthy_host, [2, 4].map(|at| format!("host n{at}, on both of its links")));
}

#[test]
fn a_lost_host_keeps_the_night_from_passing_and_the_others_are_judged() {
    let mut runs = ring(|_, _| 1.0);
    runs[7].rows.retain(|row| row.src != "n5" && row.dst != "n5");
    runs[7].info.lost_hosts.push(LostHost { name: "n5".into(), ..LostHost::default() });
    (runs[7].info.complete, runs[7].info.failure) = (false, Some("n5 did not answer".into()));
    let found = last_night(&runs);
    assert_eq!((found.outcome, found.series.len()), (Outcome::Undecided, 12));
    assert_eq!(found.problems, ["7 is incomplete: n5 did not answer"]);
}

#[test]
fn hosts_are_matched_by_name_and_a_log_differs_only_in_what_it_holds() {
    let side = |names: &[&str]| {
        let mut run = run(
            "run",
            "boot",
            vec![Row { test: "latency".into(), mean_us: Some(1.0), ..row(0, 1.0) }],
        );
        let host = |(rank, name): (usize, &&str)| Host {
            name: name.to_string(),
            kernel: "6.1".into(),
            inventory: json!({ "guid": name, "os": "Debian" }),
            ranks: vec![json!({ "rank": rank })],
            ..Host::default()
        };
        (run.info.tool, run.info.hosts) =
            ("fabbench".into(), names.iter().enumerate().map(host).collect());
        run
    };
    let differences = |base: Run, new: Run| {
        let found = compare(&History::of([base]), &History::of([new]), 5.0).unwrap();
        Vec::from_iter(found.differences.iter().map(ToString::to_string))
    };
    assert_eq!(differences(side(&["a", "b"]), side(&["b", "a"])), [""; 0]);
    assert_eq!(differences(side(&["a", "b"]), side(&["b", "c"])), ["hosts: a -> c"]);
    assert_eq!(differences(side(&["a", "b"]), side(&["c", "d"])), ["hosts: a, b -> c, d"]);
    let mut log = open("# OSU MPI Latency Test v5.8\n# Size Latency (us)\n1 10.00\n").unwrap();
    log.info.hosts = vec![Host { name: "a".into(), kernel: "5.4".into(), ..Host::default() }];
    let found = differences(log, side(&["a"]));
    assert_eq!(found, ["kernel.release: 5.4 -> 6.1 (on a)", "tool: osu 5.8 -> fabbench"]);
}

#[test]
fn changed_defaults_are_named_when_the_baseline_is_older() {
    let mut runs = after(2, &[]);
    runs[0].info.hosts[0].ranks = vec![json!({ "transport": { "relaxed_ordering": "false" } })];
    runs[1].info.hosts[0].ranks = vec![json!({ "transport": { "relaxed_ordering": "true" } })];
    runs[1].info.plan = json!({ "tests": [{ "fills_link": false }, { "fills_link": true, "stepped_addresses": true }] });
    let [old, new] = [0, 1].map(|night| History::of([runs[night].clone()]));
    let note = compare(&old, &new, 5.0).unwrap().notes.remove(0);
    for words in ["Only the new side", "fill the link", "addresses", "relaxed"] {
        assert!(note.contains(words), "{note}");
    }
    assert!(compare(&new, &old, 5.0).unwrap().notes[0].contains("Only the baseline"));
    let mut on_mpi = runs[0].clone();
    on_mpi.rows.iter_mut().for_each(|row| row.transport = "mpi".into());
    let across = compare(&new, &History::of([on_mpi]), 5.0).unwrap();
    assert!(across.notes.iter().all(|note| !note.contains("defaults")), "{:?}", across.notes);

    let notes_on = |transport: &str| {
        let mut runs = runs.clone();
        runs.iter_mut()
            .flat_map(|run| &mut run.rows)
            .for_each(|row| row.transport = transport.into());
        let [old, new] = [0, 1].map(|night| History::of([runs[night].clone()]));
        let notes = compare(&old, &new, 5.0).unwrap().notes.concat();
        ["fill the link", "addresses"].map(|words| notes.contains(words))
    };
    assert_eq!(["shm", "tcp", "ud"].map(notes_on), [[false, false], [true, false], [true, true]]);
}
