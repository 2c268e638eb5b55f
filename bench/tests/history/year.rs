//! A year of ring nights on 200 hosts.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::support::{FABBENCH, run};

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/input/format-1");
const HOSTS: usize = 200;
const NIGHTS: u64 = 365;
/// From this night on, host 77 sends at half speed.
const FIRST_BAD: u64 = 350;

/// A description with the fixture's inventory, and eight adapters, on each host.
fn description() -> String {
    let mut info: Value =
        serde_json::from_slice(&fs::read(format!("{FORMAT_1}/run.json")).unwrap()).unwrap();
    let mut host = info["hosts"][0].clone();
    for (device, fact) in (0..8).flat_map(|device| (0..20).map(move |fact| (device, fact))) {
        host["inventory"]["devices"][format!("mlx5_{device}")][format!("fact_{fact}")] =
            json!("20.39.1002");
    }
    let named = |number| {
        host["name"] = json!(format!("n{number}"));
        host.clone()
    };
    info["hosts"] = (0..HOSTS).map(named).collect();
    info["series"] = vec![info["series"][0].clone(); 10 * HOSTS].into();
    (info["started"], info["invocation"]) = (json!("WHEN"), json!("WHEN"));
    serde_json::to_string_pretty(&info).unwrap()
}

/// Five series for each direction of each link, with uniform noise of about 2%.
fn rows(header: &str, night: u64, seed: &mut u64) -> String {
    let mut text = format!("{header}\n");
    let links =
        (0..HOSTS).flat_map(|host| [(host, (host + 1) % HOSTS), ((host + 1) % HOSTS, host)]);
    for (from, to) in links {
        for (test, size) in
            [("latency", 8), ("bw", 1024), ("bw", 1 << 20), ("bibw", 1024), ("bibw", 1 << 20)]
        {
            *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let noise = 0.965 + 0.07 * (*seed >> 40) as f64 / f64::from(1 << 24);
            let share = if from == 77 && night >= FIRST_BAD { 0.5 } else { 1.0 };
            let times =
                [0.9, 1.0, 1.1, 1.5, 3.0, 9.0].map(|time| format!("{:.6}", time * noise)).join(",");
            let (rate, sample) = match test {
                "latency" => (String::new(), "half-round-trip,"),
                _ => (format!("{:.2}", 24_000.0 * share / noise), "window,64"),
            };
            let place = "6.1.0-60-amd64,mlx5_0:1,20.39.1002";
            writeln!(
                text,
                "{test},rc,send,,2,n{from},n{to},{size},20000,{times},{rate},,,{place},,{sample},,ends,5,2.242152,99.97830,,,,,,,,,,fabbench,r1-{test}-{size}"
            )
            .unwrap();
        }
    }
    text
}

fn write_year(history: &Path) {
    let table = fs::read_to_string(format!("{FORMAT_1}/results.csv")).unwrap();
    let (description, mut seed) = (description(), 1);
    for night in 0..NIGHTS {
        let start = UNIX_EPOCH + Duration::from_secs(1_767_232_800 + night * 86_400);
        let start = humantime::format_rfc3339_seconds(start).to_string();
        let folder = history.join(&start[..10]);
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("run.json"), description.replace("WHEN", &start)).unwrap();
        fs::write(
            folder.join("results.csv"),
            rows(table.lines().next().unwrap(), night, &mut seed),
        )
        .unwrap();
    }
}

#[test]
#[ignore = "long: writes 1.5 GB"]
fn a_year_of_200_hosts_is_judged_in_500_mb_with_and_without_the_cache() {
    let history = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    write_year(history.path());
    let verdict = |what: &str, status: i32, arguments: &str| {
        let mut capped = Command::new("prlimit");
        capped.args(["--data=500000000", FABBENCH]).args(arguments.split(' ')).arg(history.path());
        let start = Instant::now();
        let output = run(&mut capped).output;
        println!("{what}: {:.1} s", start.elapsed().as_secs_f64());
        assert_eq!(output.code, status, "{output}");
        output.stdout
    };
    let first = verdict("trend", 1, "trend");
    let host =
        "host n77, when sending, on both of its links (8 series), for 15 nights since 2026-12-17";
    assert!(first.contains(host) && first.matches("Worse: ").count() == 1, "{first}");
    let measure = "p2p --transport shm --test bw --sizes 8 --iters 10 --history";
    verdict("a short run, its report and the cache", 3, measure);
    assert!(history.path().join(".fabbench-cache").exists());
    assert!(verdict("trend with the cache", 1, "trend").contains(host));
    // A run that has changed is read again.
    fs::write(history.path().join("2026-12-31/results.csv"), "").unwrap();
    assert!(verdict("trend after a change", 1, "trend").contains("for 14 nights since"));
}
