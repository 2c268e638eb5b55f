use serde_json::Value;

use crate::fixture::{HOST, Site};

#[test]
fn show_prints_the_saved_csv() {
    let site = Site::with_nights(2);
    assert_eq!(site.expect(0, "show nights/0 --format csv"), site.read("nights/0/results.csv"));
    assert_eq!(site.expect(0, "show nights --format csv").lines().count(), 7);
}

#[test]
fn compare_leaves_tonight_out_of_the_history_and_sets_the_status() {
    assert!(Site::with_nights(8).expect(0, "compare nights nights/7").contains("7 against 1"));
    let site = Site::with_nights(9);
    let table = site.expect(1, "compare nights nights/8");
    assert!(table.contains("kernel: 6.1 -> 6.12") && table.contains("1 regressed"), "{table}");
    site.expect(0, "compare nights nights/8 --threshold 50%");
    assert!(site.expect(3, "compare nights/0 nights/8").contains("noise cannot be estimated"));
}

#[test]
fn a_history_of_tonight_alone_is_no_baseline() {
    let site = Site::with_nights(1);
    assert!(site.expect(3, "compare nights nights/0").contains("there is no baseline"));
    site.expect(0, "compare nights/0 nights/0");
}

#[test]
fn a_host_name_stays_text_in_every_format() {
    let site = Site::with_nights(9);
    let printed = |format| site.expect(1, &format!("compare nights nights/8 --format {format}"));
    let json: Value = serde_json::from_str(&printed("json")).unwrap();
    assert_eq!(json["series"][1]["src"], HOST);
    assert_eq!(json["series"][1]["verdict"], "regressed");
    assert!(printed("csv").contains(",\"'=a<script>"));
    assert!(printed("markdown").contains(r"\</script\>\|"));
    let junit = printed("junit");
    assert!(junit.contains("failures=\"1\"") && !junit.contains("<script>"), "{junit}");
}

#[test]
fn trend_names_the_night_and_its_cause_and_feeds_prometheus() {
    let site = Site::with_nights(12);
    std::os::unix::fs::symlink("11", site.path("nights/latest")).unwrap();
    std::fs::write(site.path("nights/notes.txt"), "not a log").unwrap();
    let table = site.expect(1, "trend nights --prometheus fabric.prom");
    for phrase in ["8 (2030-01-09)", "kernel: 6.1 -> 6.12", "12 nights", "notes.txt"] {
        assert!(table.contains(phrase), "no {phrase} in {table}");
    }
    assert!(
        site.read("fabric.prom").contains("size_bytes=\"64\",figure=\"median\"} 0.000001401\n")
    );
}

#[test]
fn bad_input_is_status_2_and_destroys_nothing() {
    let site = Site::with_nights(1);
    assert!(site.expect(2, "show absent").contains("cannot read absent"));
    assert!(site.expect(2, "show nights/0/latency.hlog").contains("not a run"));
    assert!(site.expect(2, "trend nights --threshold 0.05").contains("0.05% or 5%"));
    assert!(site.expect(2, "report nights --out nights/0/results.csv").contains("something else"));
    assert!(site.read("nights/0/results.csv").starts_with("test,"));
}
