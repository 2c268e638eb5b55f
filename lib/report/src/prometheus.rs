//! The latest figures in Prometheus' text format, for node_exporter's textfile collector.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{SystemTime, UNIX_EPOCH};

use fabbench_results::compare::Outcome;
use fabbench_results::history::{Entry, Metric, SeriesId};
use fabbench_results::text::{join, printable};
use fabbench_results::trend::{Track, Trend};
use fabbench_results::{Memory, Row};

use crate::document::optional;

/// Gauges in base units: the state of each command's last run, and the figures that it measured.
pub fn prometheus(trend: &Trend) -> String {
    let tracks = || trend.tracks.iter().filter(|track| track.current);
    let of_tracks = |name, help, value: fn(&Track) -> Option<f64>| {
        let labelled = |track| {
            Some((value(track)?, track)).map(|(v, t): (_, &Track)| (labels(&t.id, t.metric), v))
        };
        gauge(name, help, tracks().filter_map(labelled))
    };
    let mut commands = BTreeMap::<String, Vec<&Entry>>::new();
    for run in trend.latest_runs() {
        commands.entry(quoted([("command", &run.subcommand)])).or_default().push(run);
    }
    let of_commands = |name, help, value: fn(&[&Entry]) -> Option<f64>| {
        gauge(
            name,
            help,
            commands.iter().filter_map(|(label, runs)| Some((label.clone(), value(runs)?))),
        )
    };
    let of_hosts = |name, help, hosts: BTreeSet<&String>| {
        gauge(name, help, hosts.into_iter().map(|host| (quoted([("host", host)]), 1.0)))
    };
    let status = match trend.outcome {
        Outcome::Pass => 0.0,
        Outcome::Regression => 1.0,
        Outcome::Undecided => 3.0,
    };
    let gauges = [
        gauge(
            "status",
            "0 is fine, 1 is a regression, 3 is incomplete or undecided.",
            [(String::new(), status)],
        ),
        of_commands("last_run_timestamp_seconds", "When the last run began.", |runs| {
            runs.iter().filter_map(|run| run.time()).reduce(f64::max)
        }),
        of_commands("last_run_complete", "1 if the last run measured everything.", |runs| {
            Some(runs.iter().all(|run| run.failure.is_none()).into())
        }),
        of_hosts(
            "host_regressed",
            "1 for a host all of whose links are worse than the baseline.",
            trend.regressions.iter().filter_map(|regression| regression.host.as_ref()).collect(),
        ),
        of_hosts(
            "host_lost",
            "1 for a host that the last run could not measure.",
            trend.latest_runs().flat_map(|run| &run.lost_hosts).collect(),
        ),
        of_tracks("latency_seconds", "The last run's time.", |track| {
            (track.metric != Metric::Bandwidth).then_some((track.latest * 1e6).round() / 1e12)
        }),
        of_tracks("bandwidth_bytes_per_second", "The last run's bandwidth.", |track| {
            (track.metric == Metric::Bandwidth).then_some((track.latest * 1e6).round())
        }),
        of_tracks("regressed", "1 if the figure is worse than its baseline.", |track| {
            Some(f64::from(track.regressed))
        }),
    ];
    gauges.concat()
}

/// The last interval of each link of a run with `--interval`, and whether that link works.
pub fn probe_metrics(links: &[(Row, bool)], is_running: bool, now: SystemTime) -> String {
    let labels = |row: &Row, figure: &str| {
        quoted([
            ("test", &row.test),
            ("transport", &row.transport),
            ("op", &row.op),
            ("src", &row.src),
            ("dst", &row.dst),
            ("size_bytes", &row.size_bytes.to_string()),
            ("figure", &figure.to_owned()),
        ])
    };
    let rows =
        |streams| links.iter().map(|(row, _)| row).filter(move |row| row.is_stream() == streams);
    let times = rows(false).flat_map(|row| {
        let figures =
            [("p50", row.p50_us), ("mean", row.mean_us), ("p99", row.p99_us), ("max", row.max_us)];
        figures
            .into_iter()
            .filter_map(move |(name, us)| Some((labels(row, name), (us? * 1e6).round() / 1e12)))
    });
    let rates =
        rows(true).filter_map(|row| Some((labels(row, ""), (row.bandwidth_mb_s? * 1e6).round())));
    let states = links.iter().map(|(row, works)| (labels(row, ""), f64::from(*works)));
    let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as f64;
    let gauges = [
        gauge("probe_running", "0 once the probe has ended.", [(String::new(), is_running.into())]),
        gauge("probe_timestamp_seconds", "When this file was written.", [(String::new(), seconds)]),
        gauge("probe_link_up", "0 while a link has failed.", states),
        gauge("probe_latency_seconds", "The last interval's times.", times),
        gauge("probe_bandwidth_bytes_per_second", "The last interval's bandwidth.", rates),
    ];
    gauges.concat()
}

fn gauge(name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) -> String {
    let lines =
        samples.into_iter().map(|(labels, value)| format!("fabbench_{name}{labels} {value}\n"));
    let lines: String = lines.collect();
    format!("# HELP fabbench_{name} {help}\n# TYPE fabbench_{name} gauge\n{lines}")
}

fn labels(id: &SeriesId, metric: Metric) -> String {
    quoted([
        ("tool", &id.tool),
        ("test", &id.test),
        ("transport", &id.transport),
        ("op", &id.op),
        ("algorithm", &id.algorithm),
        ("ranks", &optional(id.ranks)),
        ("src", &id.src),
        ("dst", &id.dst),
        ("variant", &id.variant),
        ("sample", &optional(id.sample)),
        ("window", &optional(id.window)),
        ("method", &id.conditions.describe()),
        ("memory", &optional(Some(id.memory).filter(|memory| *memory != Memory::default()))),
        ("size_bytes", &id.size_bytes.to_string()),
        ("figure", &metric.to_string()),
    ])
}

/// Labels in braces. Those without a value are left out.
fn quoted<const N: usize>(labels: [(&str, &String); N]) -> String {
    let filled = labels.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
        format!("{name}=\"{}\"", printable(value).replace('\\', r"\\").replace('"', "\\\""))
    });
    match join(filled, ",") {
        none if none.is_empty() => none,
        all => format!("{{{all}}}"),
    }
}
