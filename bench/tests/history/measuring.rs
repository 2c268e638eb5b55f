//! `p2p --history` and `coll --history`.

use std::fs;
use std::path::{Path, PathBuf};

use fabbench_lab::{Cluster, Rate};
use fabbench_results::history::History;
use fabbench_testkit::require;

use crate::support::{Ended, FABBENCH, fabbench, run};

/// No load on this machine moves a bandwidth as far as this threshold.
const P2P: &str = "p2p --transport shm --test bw --sizes 4K --iters 200 --threshold 99.9%";

fn night(history: &Path, arguments: &str) -> Ended {
    run(fabbench(arguments).arg("--history").arg(history))
}

fn runs(history: &Path) -> Vec<PathBuf> {
    History::open(history).unwrap().runs.into_iter().map(|run| run.path).collect()
}

fn metric(history: &Path, name: &str) -> Option<f64> {
    let metrics = fs::read_to_string(history.join("fabbench.prom")).unwrap();
    let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("fabbench_{name} ")));
    value.map(|value| value.parse().unwrap())
}

/// Rewrites a saved run, as if its link had been faster.
fn speed_up(run: &Path, factor: f64) {
    let file = run.join("results.csv");
    let rate = fabbench_results::Run::open(run).unwrap().rows[0].bandwidth_mb_s.unwrap();
    let table = fs::read_to_string(&file).unwrap();
    fs::write(file, table.replace(&format!(",{rate},"), &format!(",{},", rate * factor))).unwrap();
}

#[test]
fn one_command_measures_saves_judges_and_reports() {
    let folder = tempfile::tempdir().unwrap();
    let history = &folder.path().join("history");
    night(history, P2P).assert_printed(3, &["there is no baseline yet"]);
    let second = night(history, P2P);
    assert!(second.output.stdout.starts_with("No regression in 1 series"), "{}", second.output);
    assert_eq!((second.output.code, second.output.stderr.as_str()), (0, ""));
    assert_eq!(metric(history, "last_run_complete{command=\"p2p\"}"), Some(1.0));
    assert!(metric(history, "last_run_timestamp_seconds{command=\"p2p\"}").unwrap() > 1.7e9);

    speed_up(&runs(history)[0], 1e6);
    night(history, P2P).assert_printed(1, &["bandwidth fell from", "for 2 nights"]);
    // Another command has its own verdict, and does not hide this one in the report.
    let coll = "coll --ranks 2 --transport shm --test barrier --iters 200 --threshold=99.9%";
    night(history, coll).assert_printed(3, &["Undecided"]);
    assert_eq!(metric(history, "status"), Some(1.0));
    assert!(fs::read_to_string(history.join("report.html")).unwrap().contains("<h1>Regression"));

    // This is a regression at the default threshold, and none at the history's own.
    speed_up(&runs(history)[1], 10.0);
    let accept = run(fabbench("baseline").arg(history).arg("--from").arg(&runs(history)[1]));
    accept.assert_printed(0, &["accepted from"]);
    assert_ne!(metric(history, "status"), Some(1.0));
    let rows = night(history, &format!("{P2P} --format csv --repeat 2")).output;
    assert_eq!((rows.code, rows.stdout.lines().count()), (0, 3), "{rows}");
    assert!(rows.stderr.contains("No regression"), "{rows}");
}

#[test]
fn a_run_that_fails_to_start_is_saved_as_incomplete() {
    let history = tempfile::tempdir().unwrap();
    let history = history.path();
    night(history, P2P);
    let unreachable = night(history, "p2p --hosts a.invalid,b.invalid --ssh false");
    unreachable.assert_printed(3, &["Incomplete", "a.invalid"]);
    assert_eq!(metric(history, "last_run_complete{command=\"p2p\"}"), Some(0.0));
    assert_eq!(metric(history, "status"), Some(3.0));
    night(history, "p2p --hostfile absent").assert_failed(2, &["absent"]);
    let saved = History::open(history).unwrap().runs;
    assert_eq!(Vec::from_iter(saved.iter().map(|run| run.failure.is_some())), [false, true, true]);
    night(history, P2P).assert_printed(0, &["No regression"]);
    assert_eq!(metric(history, "status"), Some(0.0));
}

#[test]
fn a_history_is_not_a_run() {
    let history = tempfile::tempdir().unwrap();
    night(history.path(), P2P);
    night(&runs(history.path())[0], P2P).assert_failed(2, &["a single run"]);
    night(history.path(), "p2p --out elsewhere").assert_failed(2, &["--out"]);
}

#[test]
#[ignore = "long: twelve nights on eight hosts"]
fn twelve_nights_on_eight_hosts_each_get_the_right_verdict() {
    require!(Cluster::available(), Cluster::NEEDS);
    let (full, half) = (Rate::mbit(100), Rate::mbit(50));
    let cluster = Cluster::start(8).unwrap();
    cluster.hosts().into_iter().for_each(|host| cluster.shape(host, full).unwrap());
    let slow = "host node03, when sending, on both of its links";
    for (night, status) in [3, 0, 0, 1, 1, 1, 0, 3, 0, 1, 1, 1].into_iter().enumerate() {
        match night {
            3 | 9 => cluster.shape_sending("node03", half).unwrap(),
            6 => cluster.shape_sending("node03", full).unwrap(),
            7 => cluster.cut("node06").unwrap(),
            8 => cluster.reconnect("node06").unwrap(),
            _ => {}
        }
        let mut command = cluster.command("node01", FABBENCH).unwrap();
        command.args(
            "p2p --transport tcp --pairs ring --test bw --sizes 16K --duration 1s".split(' '),
        );
        command.args(["--timeout", "10s", "--hosts", &cluster.hosts().join(","), "--history"]);
        let ended = run(command.arg(cluster.out().join("history")));
        println!("night {}, status {}\n{}", night + 1, ended.output.code, ended.output.stdout);
        let phrases: &[&str] = match (night, status) {
            (0, _) => &["no baseline"],
            (_, 0) => &["No regression in 16 series"],
            (_, 1) => &["2 of 16 series", slow],
            _ => &["node06", "no regression in the"],
        };
        ended.assert_printed(status, phrases);
    }
}
