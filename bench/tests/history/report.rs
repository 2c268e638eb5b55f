use std::process::Command;

use crate::fixture::Site;

#[test]
fn the_report_is_self_contained_and_opens_with_the_verdict() {
    let site = Site::with_nights(9);
    site.expect(0, "report nights nights/8 --out report.html");
    let page = site.read("report.html");
    let body = &page[page.find("<body>").unwrap()..];
    let parts =
        ["Regression: ", "kernel.release: 6.1", "Trends", "Against message size", "Percentiles"];
    assert!(parts.map(|part| body.find(part).expect(part)).is_sorted());
    for outside in ["<script", "<link", "src=", "href=", "could not be drawn"] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn percentiles_are_drawn_when_each_night_had_other_hosts() {
    let site = Site::with_nights(6);
    for night in 0..6 {
        let name = format!("nights/{night}/results.csv");
        let moved = site.read(&name).replace("<script>", &night.to_string());
        std::fs::write(site.path(&name), moved).unwrap();
    }
    site.expect(0, "report nights --out report.html");
    let page = site.read("report.html");
    assert!(page.contains("all pairs count as one") && page.contains("Percentiles"));
}

#[test]
fn a_report_says_why_its_inputs_were_not_compared() {
    let site = Site::with_nights(1);
    std::fs::write(site.path("other.csv"), "test,size_bytes,p50_us\nbarrier,0,1\n").unwrap();
    site.expect(0, "report nights other.csv --out report.html");
    assert!(site.read("report.html").contains("no series in common"));
}

#[test]
fn chromium_finds_the_charts_and_takes_a_host_name_as_text() {
    let present = Command::new("chromium").arg("--version").output().is_ok();
    fabbench_testkit::require!(present, "chromium");
    let site = Site::with_nights(12);
    site.expect(0, "report nights --out report.html");
    let output = Command::new("timeout")
        .args(["300", "chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"])
        .args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"])
        .arg(format!("--user-data-dir={}", site.path("profile").display()))
        .arg(site.path("report.html"))
        .output()
        .unwrap();
    let page = String::from_utf8_lossy(&output.stdout);
    assert!(page.contains("<title>fabbench: Regression: 1 of 3 series"), "{output:?}");
    assert!(page.contains("=a&lt;script&gt;") && !page.contains("<script"));
    let captions = [
        "median; worse than the baseline",
        "bands reach p99",
        "latency, size 8<",
        "latency, size 4K<",
    ];
    for caption in captions {
        assert!(page.contains(caption), "{caption}");
    }
    assert_eq!(page.matches("<svg").count(), page.matches("<figure").count());
}
