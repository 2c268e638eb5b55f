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
    assert!(Site::with_nights(8).expect(0, "compare nights nights/7").contains("is 7 good nights"));
    let site = Site::with_nights(9);
    let table = site.expect(1, "compare nights nights/8");
    assert!(table.starts_with("Regression: 1 of 3") && table.contains("6.1 -> 6.12"), "{table}");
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
    for phrase in ["8 (2020-01-09)", "kernel.release: 6.1 -> 6.12", "for 4 nights", "notes.txt"] {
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

#[test]
fn a_regression_stays_until_it_is_accepted() {
    let site = Site::with_nights(12);
    let verdict = site.expect(1, "compare nights nights/11");
    assert!(verdict.contains("for 4 nights since 8 (2020-01-09)"), "{verdict}");
    assert!(verdict.lines().count() <= 24 && !verdict.contains("Other series"), "{verdict}");
    assert!(site.expect(1, "compare nights nights/11 --all").contains("Other series"));
    site.expect(0, "compare nights nights/7");
    let shown = site.expect(0, "baseline nights");
    assert!(shown.starts_with("The baseline of all 3 series starts at 0 (2020-01-01)"), "{shown}");

    assert!(site.expect(0, "baseline nights --from nights/9").contains("starts at 9 (2020-01-10)"));
    assert!(site.read("nights/baseline.txt").ends_with("\nfrom 9\n"));
    for command in ["compare nights nights/11", "compare nights nights/9", "trend nights"] {
        assert!(site.expect(0, command).starts_with("No regression in 3 series"), "{command}");
    }
    site.expect(1, "compare nights nights/8");
}

#[test]
fn an_excluded_night_does_not_count() {
    let site = Site::with_nights(9);
    site.expect(1, "trend nights");
    site.expect(0, "baseline nights --exclude 8");
    assert!(site.expect(0, "trend nights").contains("over 8 nights"));
    assert!(site.expect(2, "baseline nights --from 8").contains("is excluded"));
    assert!(site.expect(2, "baseline nights --from 80").contains("not a run in nights"));
    assert!(site.expect(2, "baseline nights --exclude nights").contains("not a run in nights"));
}

#[test]
fn the_baseline_file_may_be_edited_by_hand() {
    let site = Site::with_nights(12);
    let write = |text: &str| std::fs::write(site.path("nights/baseline.txt"), text).unwrap();
    write("\u{feff}# The new kernel\r\n\r\n  FROM\t./9/ \r\n");
    site.expect(0, "trend nights");
    write("from 99\n");
    assert!(site.expect(1, "trend nights").contains("names 99, which is not in the history"));
    write("\naccept 9\n");
    assert!(site.expect(2, "trend nights").contains("line 2 is \"accept 9\""));
}

#[test]
fn a_night_that_a_full_disk_left_empty_stops_nothing_and_does_not_pass() {
    for emptied in [&["results.csv"][..], &["run.json"], &["results.csv", "run.json"]] {
        let site = Site::with_nights(8);
        let empty = |night: u64| {
            for file in emptied {
                std::fs::write(site.path(&format!("nights/{night}/{file}")), "").unwrap();
            }
        };
        empty(3);
        for command in ["compare nights nights/7", "trend nights", "report nights --out a.html"] {
            site.expect(0, command);
        }
        empty(7);
        assert!(site.expect(3, "compare nights nights/7").contains("disk is not full"));
        assert!(site.expect(3, "trend nights --prometheus a.prom").contains("7 is incomplete"));
        let metrics = site.read("a.prom");
        assert!(metrics.contains("\nfabbench_status 3\n") && !metrics.contains("size_bytes"));
    }
}
