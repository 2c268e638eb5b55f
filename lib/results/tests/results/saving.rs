use std::fs;
use std::path::Path;

use fabbench_results::{Error, Round, Row, Run, RunInfo, RunWriter, Series, curves};
use serde_json::{Value, json};

/// Two rounds whose tail is sparse, so that an off-by-one rank shows.
fn rounds() -> Vec<Round> {
    let round = |offset: u64| (1..=777u64).map(move |n| n.pow(3) + offset * 1000).collect();
    vec![Round::new(round(80)), Round::new(round(90))]
}

fn write(folder: &Path, labels: &[&str]) -> (RunWriter, Vec<Row>) {
    let mut writer = RunWriter::create(Some(folder), RunInfo::new(json!({ "iters": 9 }))).unwrap();
    let rows = labels.iter().map(|label| {
        let series = Series { test: "a test".into(), label: (*label).into(), ..Series::default() };
        writer.append(&series, &rounds()).unwrap()
    });
    let rows = rows.collect();
    (writer, rows)
}

#[test]
fn a_finished_run_reads_back_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let labels = ["=1+1", "'=x", "'plain", "-5", " @a", "two\nlines, \"quoted\"", "größe; 6,1"];
    let (writer, rows) = write(folder.path(), &labels);
    writer.finish(Ok(())).unwrap();

    let run = Run::open(folder.path()).unwrap();
    assert_eq!((run.info.outcome(), &run.rows), (Ok(()), &rows));
    let text = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(text("results.csv").contains(",'=1+1,"));
    let info: Value = serde_json::from_str(&text("run.json")).unwrap();
    assert_eq!(info["series"][6]["rounds"][1]["samples"], 777);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    let curve = &curves(folder.path(), &[&rows[0].hlog_tag]).unwrap()[&rows[0].hlog_tag];
    assert_eq!(curve[19], (99.0, rows[0].p99_us.unwrap()));
}

#[test]
fn a_run_that_dies_at_any_byte_keeps_its_whole_rows() {
    let folder = tempfile::tempdir().unwrap();
    let (_unfinished, rows) = write(folder.path(), &["one", "two"]);
    let path = folder.path().join("results.csv");
    let text = fs::read_to_string(&path).unwrap();
    for length in text.find('\n').unwrap() + 1..=text.len() {
        fs::write(&path, &text[..length]).unwrap();
        let run = Run::open(folder.path()).unwrap();
        assert!(run.info.outcome().is_err());
        assert_eq!(run.rows, rows[..text[..length].matches('\n').count() - 1]);
    }
}

#[test]
fn a_failure_is_recorded_and_a_run_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), &["one"]).0.finish(Err("b died")).unwrap();
    for taken in [folder.path(), &folder.path().join("run.json")] {
        let again = RunWriter::create(Some(taken), RunInfo::default());
        assert!(matches!(again, Err(Error::Occupied(_))));
    }
    let run = Run::open(&folder.path().join("results.csv")).unwrap();
    assert_eq!((run.info.outcome(), run.rows.len()), (Err("b died"), 1));
}

#[test]
fn a_newer_format_and_a_huge_file_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("run.json"), r#"{"format_version": 2}"#).unwrap();
    assert!(Run::open(folder.path()).unwrap_err().to_string().contains("needs a newer fabbench"));
    let huge = folder.path().join("huge.log");
    fs::File::create(&huge).unwrap().set_len(1 << 30).unwrap();
    assert!(matches!(Run::open(&huge), Err(Error::TooLarge(..))));
}
