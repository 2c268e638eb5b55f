//! `--interval`: rows over time, their chart, and the probe of a ring.

use crate::support::{Running, eventually, fabbench, run, signal};
use fabbench_lab::{Cluster, Rate};
use fabbench_model::{Fabric, Fault, Host};
use fabbench_results::{INTERVALS_FILE, Row, Run};
use fabbench_testkit::require;
use rustix::process::Signal;
use std::fs;
use std::path::Path;
use std::time::Duration;

fn intervals(folder: &Path) -> Vec<Row> {
    Run::open(&folder.join(INTERVALS_FILE)).unwrap().rows
}

#[test]
fn each_interval_is_printed_saved_and_charted() {
    let ended = run(&mut fabbench("p2p --interval 100ms --duration 450ms --sizes 64K"));
    ended.assert_printed(0, &["time s", "\n      0.3     64K ", "The lowest bandwidth was"]);
    let (rows, total) = (intervals(&ended.run_folder()), ended.rows());
    assert_eq!(Vec::from_iter(rows.iter().flat_map(|row| row.time_s)), [0.1, 0.2, 0.3, 0.4, 0.5]);
    assert_eq!((total.len(), &*total[0].test, total[0].time_s), (1, "bw", None));
    assert_eq!(rows.iter().map(|row| row.samples).sum::<Option<u64>>(), total[0].samples);
    let report = run(fabbench("report --out page.html").arg(ended.run_folder()));
    let page = fs::read_to_string(report.folder.path().join("page.html")).unwrap();
    assert!(page.contains("<h2>Over time</h2>") && page.contains("bw at 64K"), "{page}");
}

#[test]
fn ctrl_c_is_the_normal_end_of_a_run_without_a_duration() {
    for (duration, status) in [("", 0), ("--duration 1h", 3)] {
        let line = format!("p2p --test latency --interval 100ms {duration}");
        let mut running = Running::start(&mut fabbench(&line));
        running.await_output("\n      0.2 ");
        signal(running.child.id(), Signal::INT);
        let ended = running.wait();
        assert_eq!(ended.output.code, status, "{}", ended.output);
        assert_eq!((ended.saved().info.complete, ended.saved().rows.len()), (status == 0, 1));
    }
}

#[test]
fn ctrl_c_before_the_first_figure_is_no_success() {
    let line = "p2p --test paced-latency --rate 100 --interval 1h --verbose";
    let running = Running::start(&mut fabbench(line));
    eventually("the start", || running.read("stderr").contains("warming up").then_some(()));
    std::thread::sleep(Duration::from_millis(600));
    signal(running.child.id(), Signal::INT);
    let ended = running.wait();
    assert_eq!(ended.output.code == 0, ended.saved().rows.len() == 1, "{}", ended.output);
}

#[test]
fn run_infinitely_prints_one_of_perftests_rows_for_each_interval() {
    let mut fabric = Fabric::new();
    let mut command = fabbench("ib_write_bw --run_infinitely -D 0.1 -s 4096 127.0.0.1");
    let running = Running::start(command.envs(fabric.add(Host::new("a")).env()));
    eventually("three rows", || {
        (running.read("stdout").matches("\n 4096 ").count() > 2).then_some(())
    });
    signal(running.child.id(), Signal::INT);
    let output = running.wait().output;
    assert_eq!((output.code, output.stdout.matches("#bytes").count()), (0, 1), "{output}");
}

#[test]
fn a_probe_of_a_ring_goes_on_without_a_failed_link() {
    let (mut fabric, folder) = (Fabric::new(), tempfile::tempdir().unwrap());
    for host in [Host::new("a"), Host::new("b"), Host::new("c").fault(Fault::LostOnceCut)] {
        fabric.add(host);
    }
    let file = folder.path().join("probe.prom");
    let mut command = fabbench("p2p --hosts a,b,c --pairs ring --rate 50 --interval 200ms");
    let running =
        Running::start(command.arg("--prometheus").arg(&file).arg("--ssh").arg(fabric.ssh()));
    let has = |name: &str, src: &str, end: &str| {
        let (name, src) = (format!("fabbench_probe_{name}{{"), format!("src=\"{src}\""));
        let is_it =
            |line: &str| line.starts_with(&name) && line.contains(&src) && line.contains(end);
        fs::read_to_string(&file).is_ok_and(|text| text.lines().any(is_it))
    };
    let measures = |src| has("link_up", src, "} 1") && has("latency_seconds", src, "p50");
    eventually("three links", || ["a", "b", "c"].into_iter().all(measures).then_some(()));
    fabric.cut();
    eventually("one link", || {
        (measures("a") && ["b", "c"].iter().all(|src| has("link_up", src, "} 0"))).then_some(())
    });
    signal(running.child.id(), Signal::TERM);
    running.wait().assert_failed(3, &["c -> a has failed", "2 measurements failed"]);
    assert!(fs::read_to_string(&file).unwrap().contains("fabbench_probe_running 0"));
    assert!(has("link_up", "c", "} 0") && !has("link_up", "a", ""));
}

#[test]
fn what_cannot_be_followed_is_refused() {
    for (arguments, words) in [
        ("--test latency,bw", "one --test at one size"),
        ("--sizes 8,16", "one --test at one size"),
        ("--test Sendrecv", "cannot follow Sendrecv"),
        ("--rate 1", "four exchanges"),
        ("--pairs all", "--pairs ring"),
        ("--duration 500ms", "shorter than"),
        ("--iters 5", "cannot be used with"),
    ] {
        let line = format!("p2p --hosts a,b --ssh false --interval 1s {arguments}");
        run(&mut fabbench(&line)).assert_failed(2, &[words]);
    }
    run(&mut fabbench("p2p --interval 1s --prometheus stdout/probe.prom"))
        .assert_failed(3, &["cannot write"]);
}

#[test]
#[ignore = "long: times a shaped link"]
fn a_collapse_of_three_seconds_is_placed_within_one_interval() {
    require!(Cluster::available(), Cluster::NEEDS);
    for is_cut in [false, true] {
        let cluster = Cluster::start(3).unwrap();
        let shape = |mbit| cluster.shape_pair("node02", "node03", Rate::mbit(mbit)).unwrap();
        shape(100);
        let mut command = cluster.command("node01", crate::support::FABBENCH).unwrap();
        let line = "p2p --hosts node02,node03 --sizes 16K --window 4 --interval 1s --duration 15s --out run";
        let mut running = Running::start(command.args(line.split(' ')));
        running.await_output("\n        5 ");
        std::thread::sleep(Duration::from_millis(100));
        if is_cut {
            cluster.cut("node03").unwrap()
        } else {
            shape(5)
        }
        // After a cut, TCP's fourth retransmission ends the stall at three seconds.
        std::thread::sleep(Duration::from_millis(if is_cut { 2300 } else { 3000 }));
        if is_cut {
            cluster.reconnect("node03").unwrap()
        } else {
            shape(100)
        }
        let ended = running.wait();
        println!("{}", ended.output.stdout);
        ended.assert_printed(0, &["Warning: "]);
        let rows = intervals(&ended.folder.path().join("run"));
        let low = rows.iter().filter(|row| row.bandwidth_gbit_s() < Some(0.05));
        let ends = Vec::from_iter(low.flat_map(|row| row.time_s));
        // It lasts from about 5.1 s to 8.1 s. A cut between two steps leaves intervals without figures.
        let is_placed = matches!(ends[..], [6.0 | 7.0, .., 8.0 | 9.0]);
        assert!(rows.len() == 15 && is_placed && ends.contains(&7.0), "{ends:?}");
    }
}
