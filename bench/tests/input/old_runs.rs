//! Every later version must open a run of format 1 whole.

use crate::FORMAT_1;
use crate::support::{fabbench, run};
use fabbench_results::history::SeriesId;
use fabbench_results::{Run, curves};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

fn cells(table: &str) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_reader(table.as_bytes()).deserialize().map(Result::unwrap).collect()
}

#[test]
fn every_cell_of_format_1_is_shown() {
    let saved = cells(&fs::read_to_string(format!("{FORMAT_1}/results.csv")).unwrap());
    let shown = cells(&run(fabbench("show --format csv").arg(FORMAT_1)).output.stdout);
    assert_eq!((saved.len(), shown.len()), (4, 4));
    for (saved, shown) in saved.iter().zip(shown) {
        saved.iter().for_each(|(column, cell)| assert_eq!(&shown[column], cell, "{column}"));
    }
}

#[test]
fn its_description_and_histograms_are_read() {
    let Run { info, rows, path } = Run::open(Path::new(FORMAT_1)).unwrap();
    let saved: Value = serde_json::from_slice(&fs::read(path.join("run.json")).unwrap()).unwrap();
    let read = serde_json::to_value(&info).unwrap();
    // Each round's figure is for other programs.
    for (key, value) in saved.as_object().unwrap().iter().filter(|(key, _)| *key != "series") {
        assert_eq!(&read[key], value, "{key}");
    }

    let curves = curves(&path, &Vec::from_iter(rows.iter().map(|row| &*row.hlog_tag))).unwrap();
    for row in &rows {
        let (percent, micros) = *curves[&row.hlog_tag].last().unwrap();
        let (p99, max) = (row.p99_us.unwrap(), row.max_us.unwrap());
        assert!(percent > 99.0 && (p99 * 0.999..max * 1.001).contains(&micros), "{row:?}");
    }
}

#[test]
fn new_runs_continue_its_series_unless_a_window_is_given() {
    let series = |rows: Vec<_>| Vec::from_iter(rows.iter().map(|row| SeriesId::of(row, false)));
    let old = series(Run::open(Path::new(FORMAT_1)).unwrap().rows);
    let same_as_old = |extra| {
        let test = "p2p --transport shm --test latency,bw --sizes 8,4K --iters 20 --rounds 1";
        let new = series(run(&mut fabbench(&format!("{test} {extra}"))).rows());
        let pairs = old.iter().cloned().zip(new);
        Vec::from_iter(pairs.map(|(old, new)| old.without_pair() == new.without_pair()))
    };
    assert_eq!(same_as_old(""), [true; 4]);
    assert_eq!(same_as_old("--window 64"), [true, true, false, false]);
}
