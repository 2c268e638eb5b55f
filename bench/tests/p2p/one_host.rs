use crate::support::{FABBENCH, Running, children, fabbench, run, status};
use std::collections::BTreeMap;
use std::process::Command;

const PAIR_TESTS: &str = "latency,bw,bibw,PingPing,paced-latency --rate 100000";

#[test]
fn the_default_run_covers_three_tests_to_4_mib_and_says_what_it_measured() {
    let ended = run(&mut fabbench("p2p --iters 7"));
    let rows = ended.rows();
    assert_eq!(rows.len(), 3 * 23);
    assert_eq!((rows[0].size_bytes, rows[22].size_bytes), (1, 4 << 20));
    for row in &rows {
        assert_eq!(
            (&*row.transport, &*row.verify, row.samples, row.rounds),
            ("shm", "ends", Some(7), Some(5))
        );
        assert_eq!(row.bandwidth_mb_s.is_some(), row.test != "latency");
        assert!(row.spread_pct.is_some() && row.p99_us.is_none(), "{row:?}");
    }
    ended.assert_printed(0, &["Transport: shm", "all ranks share a host", "on one host"]);
    ended.assert_printed(0, &["half a round trip", "Gb/s", "kernel"]);
}

#[test]
fn a_ping_ping_is_not_called_a_round_trip() {
    let ended = run(&mut fabbench("p2p --test PingPing --sizes 8 --iters 7"));
    ended.assert_printed(0, &["each time is one message each way at once"]);
    assert!(!ended.output.stdout.contains("round trip"), "{}", ended.output);
}

#[test]
fn every_pair_test_passes_its_checks_however_buffers_are_handled() {
    for transport in ["shm", "tcp"] {
        for handling in [
            "",
            "--verify all",
            "--touch",
            "--cold-cache 1M",
            "--cold-cache 1M --verify all",
            "--window 300",
        ] {
            let sizes = "--sizes 0,3,48,49,1000,65537 --iters 12 --rounds 2";
            let rows = run(&mut fabbench(&format!(
                "p2p --transport {transport} --test {PAIR_TESTS} {sizes} {handling}"
            )))
            .rows();
            assert_eq!(rows.len(), 30, "{transport} {handling}");
        }
    }
}

#[test]
fn tests_on_many_ranks_count_every_pair() {
    for options in ["--transport shm", "--transport tcp --verify all"] {
        let tests = "multi-latency,multi-bw,multi-bibw,incast,osu_mbw_mr,Biband,loaded-latency";
        let rows = run(&mut fabbench(&format!(
            "p2p --ranks 6 --test {tests} --sizes 1000 --iters 10 --rounds 2 {options}"
        )))
        .rows();
        let samples: BTreeMap<_, _> =
            rows.iter().map(|row| (row.test.as_str(), row.samples.unwrap())).collect();
        assert_eq!(
            (
                samples["multi-latency"],
                samples["Biband"],
                samples["incast"],
                samples["loaded-latency"]
            ),
            (30, 30, 50, 10)
        );
        assert!(rows[6].slowdown.is_some() && rows[6].idle_p50_us.is_some());
    }
}

#[test]
fn ranks_that_share_a_cpu_are_flagged() {
    let cpu = status(std::process::id(), "Cpus_allowed_list").unwrap();
    let cpu = cpu.split([',', '-']).next().unwrap();
    let ended =
        run(&mut fabbench(&format!("p2p --test latency --sizes 8 --iters 100 --cpu {cpu}")));
    assert_eq!(ended.rows().len(), 1);
    assert!(ended.output.stdout.contains("more ranks than cores"), "{}", ended.output);
    assert_eq!(ended.saved().info.hosts[0].ranks[1]["cpu"].to_string(), cpu);
}

#[test]
fn a_run_that_is_neither_read_nor_saved_stops_quietly() {
    // Its thousand rounds would take twice the deadline.
    let line =
        r#"set -o pipefail; "$0" p2p --no-save --sizes 8 --duration 10m --rounds 1000 | true"#;
    let ended = run(Command::new("bash").args(["-c", line, FABBENCH]));
    assert!(ended.output.success() && ended.output.stderr.is_empty(), "{}", ended.output);
}

#[test]
#[ignore = "long: waits out a slow timetable"]
fn a_pause_between_paced_exchanges_is_not_a_dead_link() {
    let line = "p2p --test paced-latency --rate 1 --sizes 8 --iters 1 --timeout 700ms";
    assert_eq!(run(&mut fabbench(line)).rows().len(), 1);
}

#[test]
fn ten_million_samples_fit_in_24_mb_a_process() {
    let mut running =
        Running::start(&mut fabbench("p2p --test latency --sizes 8 --iters 10000000"));
    let (launcher, mut peaks) = (running.child.id(), BTreeMap::new());
    while running.child.try_wait().unwrap().is_none() {
        let agents = children(launcher);
        for process in
            agents.iter().flat_map(|&agent| children(agent)).chain(agents.clone()).chain([launcher])
        {
            let peak = status(process, "VmHWM")
                .and_then(|peak| peak.strip_suffix(" kB")?.parse::<u64>().ok());
            peaks.extend(peak.map(|kib| (process, kib * 1024)));
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert_eq!(running.wait().rows()[0].samples, Some(10_000_000));
    assert!(peaks.len() == 4 && peaks.values().all(|&bytes| bytes < 24_000_000), "{peaks:?}");
}
