use crate::support::{fabbench, run};
use fabbench_results::Run;
use fabbench_testkit::require;
use std::fs;
use std::process::Command;

const SHORT: &str = "p2p --test latency,bw --sizes 8,4K --iters 2000";

#[test]
fn csv_output_the_saved_file_and_show_agree() {
    let ended = run(fabbench(SHORT).args(["--format", "csv", "--label", "=night, \"one\""]));
    let folder = ended.run_folder();
    assert_eq!(ended.output.stdout, fs::read_to_string(folder.join("results.csv")).unwrap());
    assert_eq!(run(fabbench("show --format csv").arg(&folder)).output.stdout, ended.output.stdout);
    assert_eq!(ended.rows()[0].label, "=night, \"one\"");
    let rank = &ended.saved().info.hosts[0].ranks[0];
    assert!(rank["state"]["clock_cost_ns"].is_number() && rank["clock"].is_string(), "{rank}");
}

#[test]
fn a_run_is_never_overwritten() {
    let first = run(&mut fabbench(SHORT));
    run(fabbench(SHORT).arg("--out").arg(first.run_folder()))
        .assert_failed(2, &["never overwritten"]);
    assert_eq!(first.rows().len(), 4);
}

#[test]
fn repeats_are_separate_runs_under_one_csv_header() {
    let ended = run(&mut fabbench(&format!("{SHORT} --repeat 3 --out runs --format csv")));
    assert_eq!(ended.output.stdout.lines().count(), 1 + 3 * 4, "{}", ended.output);
    for repeat in 1..=3 {
        let run = Run::open(&ended.folder.path().join(format!("runs/run-{repeat}"))).unwrap();
        assert!(run.info.complete && run.rows.len() == 4);
    }
}

#[test]
fn json_is_whole_even_when_nothing_starts() {
    let ended = run(&mut fabbench("p2p --hosts a,a --ssh false --format json"));
    ended.assert_failed(3, &["a: "]);
    let document: serde_json::Value = serde_json::from_str(&ended.output.stdout).unwrap();
    assert!(document.to_string().contains("\"complete\":false"), "{document}");
}

#[test]
fn pythons_hdrhistogram_gets_the_csvs_counts_and_percentiles() {
    let python = fabbench_lab::python();
    require!(python.is_some(), "Python's hdrhistogram (`cargo xtask setup`)");
    let ended = run(&mut fabbench(SHORT));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/p2p/read_hlog.py");
    let read =
        run(Command::new(python.unwrap()).arg(script).arg(ended.run_folder().join("latency.hlog")));
    let by_tag: serde_json::Value = serde_json::from_str(&read.output.checked().unwrap()).unwrap();
    for row in ended.rows() {
        let figure = |name: &str| by_tag[&row.hlog_tag][name].as_f64().unwrap();
        assert_eq!(figure("count"), 2000.0);
        for (name, micros) in [("50", row.p50_us), ("99", row.p99_us), ("99.9", row.p999_us)] {
            let nanos = micros.unwrap() * 1000.0;
            assert!(
                (figure(name) - nanos).abs() <= 1.0 + nanos / 1000.0,
                "p{name} of {row:?}: {by_tag}"
            );
        }
    }
}
