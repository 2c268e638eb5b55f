use std::io::{self, Write};

use fabbench_results::{Format, Host, Printer, Round, Row, RunInfo, SampleKind, Series};
use serde_json::Value;

use crate::formulas::{micros, streamed};
use crate::world::open;

fn info() -> RunInfo {
    let host = |name: &str, kernel: &str| Host {
        name: name.into(),
        kernel: kernel.into(),
        device: "mlx5_0:1".into(),
        link_gbit_s: Some(100.0),
        mtu: Some(4096),
        ..Host::default()
    };
    RunInfo {
        tool: "fabbench".into(),
        tool_version: "1.0".into(),
        transport: "rc".into(),
        warnings: vec!["a \x1b[31mwarning".into()],
        hosts: vec![host("a", "6.1"), host("b", "6.12")],
        ..RunInfo::default()
    }
}

pub fn rows() -> Vec<Row> {
    let series = |test: &str, sample, size_bytes, window| Series {
        test: test.into(),
        transport: "rc".into(),
        ranks: 2,
        sample,
        size_bytes,
        window,
        ..Series::default()
    };
    let timed = |count| [Round::new(micros(1..=count)), Round::new(micros(2..=count))];
    let ranks = Round { rank_mean_picos: vec![3e6, 4e6], ..Round::new(micros([4])) };
    vec![
        Row::of(&series("latency", SampleKind::HalfRoundTrip, 8, None), &timed(10)),
        Row::of(&series("latency", SampleKind::HalfRoundTrip, 4096, None), &timed(600)),
        Row::of(&series("bw", SampleKind::Window, 1024, Some(64)), &[streamed(1_024_000, 1000, 1)]),
        Row::of(&series("bw", SampleKind::Window, 1 << 20, Some(4)), &[streamed(1 << 23, 8, 1)]),
        Row::of(&series("barrier", SampleKind::Operation, 0, None), &[ranks]),
    ]
}

pub fn printed(format: Format, rows: &[Row], outcome: Result<(), &str>) -> String {
    let mut out = Vec::new();
    let mut printer = Printer::new(format, &mut out, &info()).unwrap();
    rows.iter().for_each(|row| printer.row(row).unwrap());
    printer.finish(outcome).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn layouts() {
    insta::assert_snapshot!("table", printed(Format::Table, &rows(), Err("b died")));
    insta::assert_snapshot!("osu", printed(Format::Osu, &rows(), Ok(())));
    insta::assert_snapshot!("imb", printed(Format::Imb, &rows(), Ok(())));
}

#[test]
fn other_tools_layouts_read_back() {
    for format in [Format::Osu, Format::Imb] {
        let run = open(printed(format, &rows(), Err("b died"))).unwrap();
        assert_eq!(run.info.outcome(), Err("b died"));
        assert_eq!(run.rows[0].mean_us, Some(5.74));
        assert_eq!(run.rows[3].bandwidth_mb_s, Some(8388.61));
        assert_eq!(run.rows[4].rank_avg_us, Some(3.5));
    }
}

#[test]
fn json_is_whole_even_if_nobody_finishes_it() {
    let mut out = Vec::new();
    Printer::new(Format::Json, &mut out, &info()).unwrap().row(&rows()[0]).unwrap();
    let json: Value = serde_json::from_slice(&out).unwrap();
    assert_eq!(
        (&json["run"]["complete"], &json["rows"][0]["size_bytes"]),
        (&false.into(), &8.into())
    );
}

#[test]
fn json_holds_a_warning_that_came_after_the_header() {
    let mut out = Vec::new();
    let mut printer = Printer::new(Format::Json, &mut out, &info()).unwrap();
    printer.update(|info| info.warnings.push("late".into()));
    printer.finish(Ok(())).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&out).unwrap()["run"]["warnings"][1], "late");
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let (reader, mut closed) = io::pipe().unwrap();
    drop(reader);
    assert!(closed.write_all(b"x").is_err());
    Printer::new(Format::Table, closed, &info()).unwrap().row(&rows()[0]).unwrap();
    assert!(Printer::new(Format::Table, &mut [0u8; 4][..], &info()).is_err());
}

#[test]
fn the_summary_by_host_accuses_the_slow_sender_and_not_its_neighbours() {
    let ring = ["a", "b", "c", "d", "a"];
    let links = ring.windows(2).flat_map(|pair| [(pair[0], pair[1]), (pair[1], pair[0])]);
    let info = RunInfo { plan: serde_json::json!({ "pairs": "ring" }), ..RunInfo::default() };
    let mut out = Vec::new();
    let mut printer = Printer::new(Format::Table, &mut out, &info).unwrap();
    for (src, dst) in links {
        for (size_bytes, mb_s) in [(8, 1.0), (1024, if src == "c" { 500.0 } else { 1000.0 })] {
            let (test, src, dst) = ("bw".into(), src.into(), dst.into());
            let (ranks, sample, bandwidth_mb_s) = (Some(2), Some(SampleKind::Window), Some(mb_s));
            let row =
                Row { test, src, dst, ranks, size_bytes, sample, bandwidth_mb_s, ..Row::default() };
            printer.row(&row).unwrap();
        }
    }
    printer.finish(Ok(())).unwrap();
    let text = String::from_utf8(out).unwrap();
    let expected = "\
By host: the best of its links
 host  bw out 1K MB/s  bw in 1K MB/s
 a               1000           1000
 b               1000           1000
 c              500.0           1000  bw out is 50% of the median
 d               1000           1000
Slowest link in bw: c -> d, 500.0 MB/s; the median is 1000
";
    assert!(text.ends_with(expected), "{text}");
}
