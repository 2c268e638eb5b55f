//! Histories in which a slow link could be taken for a good one.

use std::time::{Duration, UNIX_EPOCH};

use fabbench_results::compare::{Outcome, Verdict, compare};
use fabbench_results::history::{Decision, History};
use fabbench_results::trend::trend;
use fabbench_results::{Host, Row, Run};

use crate::nights::{last_night, statuses};
use crate::world::{World, row, run};

const HOSTS: [&str; 8] = ["n1", "n2", "n3", "n4", "n5", "n6", "n7", "n8"];

/// A ring at 2% noise, in which `slow` sends `by` times slower.
fn ring_of(hosts: &[&str], night: u64, slow: &str, by: f64) -> Run {
    let next = hosts.iter().zip(hosts.iter().cycle().skip(1));
    let mut links = Vec::from_iter(next.flat_map(|(a, b)| [(*a, *b), (*b, *a)]));
    links.sort_unstable();
    links.dedup();
    let rows =
        links.iter().zip(World::new(night, 0.0).factors(0.02)).map(|(&(src, dst), noise)| {
            let row = row(25, noise * if src == slow { by } else { 1.0 });
            Row { src: src.into(), dst: dst.into(), device: "mlx5_0".into(), ..row }
        });
    let mut run = run(&format!("all/{night}"), &night.to_string(), rows.collect());
    let host = |name: &&str| Host { name: (*name).into(), boot_id: "0".into(), ..Host::default() };
    run.info.hosts = hosts.iter().map(host).collect();
    run.info.command = vec!["fabbench".into(), "p2p".into(), hosts.join(",")];
    let started = UNIX_EPOCH + Duration::from_secs((19_000 + night) * 86_400);
    run.info.started = humantime::format_rfc3339(started).to_string();
    run
}

/// Some good nights, and then nights on which n3 sends slower.
fn ring(good: usize, then: &[f64]) -> Vec<Run> {
    let slowness = [&vec![1.0; good], then].concat();
    (0..).zip(slowness).map(|(night, by)| ring_of(&HOSTS, night, "n3", by)).collect()
}

#[test]
fn an_erratic_link_does_not_become_its_own_noise() {
    let worsening = [1.3, 1.6, 1.3, 2.0, 1.4, 2.5, 1.5, 3.0, 1.35, 2.0, 1.4, 1.35];
    let found = statuses(&ring(4, &worsening));
    assert!(!found[4..].contains('0') && found.ends_with(&"1".repeat(10)), "{found}");
    let flapping = [1.6, 1.0, 1.3, 2.0, 1.4, 1.0, 2.0, 1.3].repeat(3);
    let found = statuses(&ring(4, &flapping));
    assert!(found.ends_with("10111011"), "{found}");
}

#[test]
fn a_drift_from_the_first_night_does_not_become_noise() {
    let slowness = Vec::from_iter((0..12).map(|night| 1.06f64.powi(night)).chain([1.3; 8]));
    let found = statuses(&ring(0, &slowness));
    assert!(!found[4..].contains('0'), "{found}");
    let all_hosts = (0..).zip(slowness).map(|(night, by)| {
        let mut run = ring_of(&HOSTS[..2], night, "", 1.0);
        run.rows.iter_mut().for_each(|row| row.bandwidth_mb_s = row.bandwidth_mb_s.map(|b| b / by));
        run
    });
    let found = statuses(&Vec::from_iter(all_hosts));
    assert!(!found[4..].contains('0'), "{found}");
}

#[test]
fn a_series_that_the_same_command_no_longer_gives_stays_missing() {
    let mut runs = ring(45, &[]);
    runs[5..].iter_mut().for_each(|run| run.rows.truncate(15));
    assert_eq!(last_night(&runs).outcome, Outcome::Undecided);
}

#[test]
fn an_accepted_folder_does_not_accept_its_later_nights() {
    let mut history = History::of(ring(8, &[10.0; 3]));
    history.decisions.extend([(Decision::From, "all".into())]);
    assert_eq!(trend(&history, 5.0, None).outcome, Outcome::Regression);
    history.decisions.extend([(Decision::From, "all/8".into())]);
    assert_eq!(trend(&history, 5.0, None).outcome, Outcome::Pass);
}

#[test]
fn a_check_of_two_other_hosts_clears_no_alarm() {
    let mut runs = ring(10, &[2.0]);
    runs.push(ring_of(&["n6", "n7"], 11, "", 1.0));
    let found = last_night(&runs);
    assert_eq!((found.series.len(), found.count(Verdict::Regressed)), (16, 2));
    runs.push(ring_of(&HOSTS, 12, "", 1.0));
    assert_eq!(last_night(&runs).outcome, Outcome::Pass);
}

#[test]
fn nor_does_it_after_an_empty_night() {
    let mut runs = ring(10, &[2.0, 2.0]);
    (runs[11].rows, runs[11].info.complete) = (Vec::new(), false);
    runs.push(ring_of(&["n6", "n7"], 12, "", 1.0));
    assert_eq!(last_night(&runs).count(Verdict::Regressed), 2);
}

#[test]
fn each_device_has_its_own_series() {
    let mut runs = Vec::new();
    for (first, mut second) in ring(9, &[2.0; 3]).into_iter().zip(ring(12, &[])) {
        second.path.set_extension("second");
        second.info.invocation += "second";
        second.info.command.push("--device=mlx5_1".into());
        second.rows.iter_mut().for_each(|row| row.device = "mlx5_1".into());
        runs.extend([first, second]);
    }
    let found = last_night(&runs);
    assert_eq!((found.series.len(), found.count(Verdict::Regressed)), (32, 2));
    let tonight = History::of(runs.pop());
    assert_eq!(compare(&History::of(runs), &tonight, 5.0).unwrap().outcome, Outcome::Pass);
}

#[test]
fn a_host_that_replaces_another_in_a_ring_takes_over_its_baseline() {
    let mut runs = ring(8, &[]);
    let hosts = HOSTS.map(|host| if host == "n3" { "n9" } else { host });
    runs.extend((8..11).map(|night| ring_of(&hosts, night, "n9", 2.0)));
    assert_eq!(statuses(&runs), "30000000111");
    assert_eq!(last_night(&runs).regressions[0].host.as_deref(), Some("n9"));
}

#[test]
fn a_run_from_the_future_is_a_problem() {
    let mut runs = ring(8, &[2.0]);
    runs.push(ring_of(&HOSTS, 100_000, "", 1.0));
    let found = last_night(&runs);
    assert_eq!(found.outcome, Outcome::Undecided);
    assert!(found.problems[0].contains("in the future"), "{:?}", found.problems);
}

#[test]
fn a_second_fallback_to_another_transport_is_a_regression_too() {
    let slowness = [&[10.0, 1.0, 1.0][..], &[10.0; 33]].concat();
    let mut runs = ring(8, &slowness);
    for (run, _) in runs[8..].iter_mut().zip(slowness).filter(|(_, by)| *by > 1.0) {
        run.rows.iter_mut().for_each(|row| row.transport = "tcp".into());
    }
    assert_eq!(statuses(&runs), format!("30000000100{}", "1".repeat(33)));
}

#[test]
fn a_dated_file_or_folder_without_results_is_an_incomplete_night() {
    let outcome = |name: &str, text: Option<&str>| {
        let folder = tempfile::tempdir().unwrap();
        let log = "# OSU MPI Latency Test v5.8\n# Size Latency (us)\n1 10.00\n";
        for day in [1, 2, 3, 5, 6, 7] {
            std::fs::write(folder.path().join(format!("2022-01-0{day}.txt")), log).unwrap();
        }
        let path = folder.path().join(name);
        text.map_or_else(|| std::fs::create_dir(&path), |text| std::fs::write(&path, text))
            .unwrap();
        trend(&History::open(folder.path()).unwrap(), 5.0, None).outcome
    };
    for text in [None, Some(""), Some("Couldn't connect to the server\n")] {
        assert_eq!(outcome("2022-01-08.txt", text), Outcome::Undecided, "{text:?}");
        for harmless in ["2022-01-04.txt", "2022-01-07.err", "notes.txt"] {
            assert_eq!(outcome(harmless, text), Outcome::Pass, "{harmless}, {text:?}");
        }
    }
}

#[test]
fn slow_kernels_that_were_rolled_back_are_not_the_noise_of_a_reboot() {
    let boots = [1.0, 1.4, 1.0, 1.5, 1.0, 1.3, 1.0, 1.4];
    let mut runs = ring(0, &Vec::from_iter(boots.iter().flat_map(|by| [*by; 3])));
    for (night, run) in runs.iter_mut().enumerate() {
        let boot = night / 3;
        let kernel = if boots[boot] > 1.0 { boot } else { 0 };
        for host in &mut run.info.hosts {
            (host.boot_id, host.kernel) = (boot.to_string(), kernel.to_string());
        }
    }
    assert!(statuses(&runs).ends_with("000111000111"), "{}", statuses(&runs));
    assert_eq!(last_night(&runs).count(Verdict::Regressed), 2);
}
