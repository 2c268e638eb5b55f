use std::path::Path;

use fabbench_accept::{Plan, Spec};
use fabbench_mockhost::MockHost;

use crate::hardware::cluster;
use crate::simulation::{Simulation, plain};

pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Spec, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Spec::open(file.path())
}

#[test]
fn the_examples_are_valid() {
    for name in ["infiniband", "roce", "omni-path"] {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../docs/specs/{name}.toml"));
        assert!(Spec::open(&path).unwrap().min_bandwidth_gbps.is_some());
    }
}

#[test]
fn a_mistake_is_refused_with_its_line() {
    for (line, phrase) in [
        ("min_bandwith_gbps = 90", "unknown field `min_bandwith_gbps`"),
        ("rate_gbps = -1", "above zero"),
        ("max_p99_us = nan", "above zero"),
        ("firmware = 20.1", "in quotes"),
        ("transport = \"ud\"", "psm2"),
        ("devices = 'mlx5_[0-'", "no closing"),
        ("class = [{ rate_gbps = 100 }]", "needs `devices`"),
        ("class = [{ devices = 'a', transport = 'rc' }]", "cannot have transport"),
        ("max_per_hour = { symbol_error = -1 }", "expected u64"),
        ("min_percent_of_expected = 900", "0 to 100"),
    ] {
        let error = parse(format!("# ordered\n\n{line}\n")).unwrap_err();
        assert!(error.contains("line 3") && error.contains(phrase), "{error}");
    }
    assert!(parse(vec![b'#'; 2 << 20]).unwrap_err().contains("1 MiB"));
}

#[test]
fn a_file_from_windows_reads_the_same() {
    let (clean, saved) = (
        "transport = 'rc'\nrate_gbps = 200\n",
        "\u{feff}transport = 'RC'\r\n\r\nrate_gbps = 200.0\r\n",
    );
    assert_eq!(parse(saved).unwrap(), parse(clean).unwrap());
    assert_eq!(
        parse(Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes))),
        parse(clean)
    );
}

#[test]
fn every_term_can_fail() {
    let plan = cluster(MockHost::infiniband, |_, _| {});
    let judge = |terms: &str| {
        Simulation::new(1, |_| 1.0).judge(&Plan { spec: parse(terms).unwrap(), ..plan.clone() })
    };
    for (key, met, missed) in [
        ("ports_per_host", "1", "2"),
        ("rate_gbps", "100", "200"),
        ("firmware", "['1', '16.35.2000']", "'16.35'"),
        ("min_bandwidth_gbps", "90", "110"),
        ("min_two_way_gbps", "180", "220"),
        ("min_bisection_gbps", "360", "420"),
        ("max_median_us", "1.2", "0.8"),
        ("max_p99_us", "2.4", "1.6"),
    ] {
        assert_eq!(judge(&format!("{key} = {met}")).0, "pass", "{key}");
        let (verdict, _, text) = judge(&format!("{key} = {missed}"));
        assert!(verdict == "fail" && text.contains("spec"), "{key}: {text}");
    }
}

#[test]
fn a_term_that_cannot_be_checked_never_passes() {
    for terms in [
        "max_p99_us = 5",
        "rate_gbps = 100",
        "firmware = '1'",
        "ports_per_host = 2",
        "min_percent_of_expected = 95",
    ] {
        let plan = Plan { spec: parse(terms).unwrap(), oversubscribed: true, ..plain(3) };
        assert_eq!(Simulation::new(1, |_| 1.0).judge(&plan).0, "incomplete", "{terms}");
    }
}

#[test]
fn a_host_that_is_missing_from_the_bisection_does_not_fail_the_fabric() {
    let plan = Plan { spec: parse("min_bisection_gbps = 540").unwrap(), ..plain(6) };
    let mut simulation = Simulation::new(1, |_| 1.0);
    assert_eq!(simulation.judge(&plan).0, "pass");
    simulation.death = Some((2, 0));
    let (_, blamed, text) = simulation.judge(&plan);
    assert!(blamed == ["n2"] && text.contains("not measured with all hosts"), "{text}");
}

#[test]
fn a_collapse_fails_a_spec_that_the_mean_meets() {
    let row = |mb_s, time_s| fabbench_results::Row {
        test: "bw".into(),
        src: "a".into(),
        dst: "b".into(),
        ranks: Some(2),
        size_bytes: 1 << 20,
        sample: Some(fabbench_results::SampleKind::Window),
        bandwidth_mb_s: Some(mb_s),
        time_s,
        ..Default::default()
    };
    let spec = fabbench_accept::Spec { min_bandwidth_gbps: Some(4.0), ..Default::default() };
    for (lowest, verdict) in [(900.0, "PASS"), (100.0, "up to 2 s: 0.8")] {
        let mut summary = fabbench_accept::Summary::default();
        summary.add_interval(&row(1000.0, Some(1.0)));
        summary.add_interval(&row(lowest, Some(2.0)));
        summary.add(&row(550.0, None), &[]);
        let lines = summary.conclude(&Default::default(), Some(&spec), 0).verdict;
        assert!(lines[0].contains(verdict), "{lines:?}");
    }
}
