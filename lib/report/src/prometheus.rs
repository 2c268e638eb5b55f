//! The latest figures in Prometheus' text format, for node_exporter's textfile collector.

use fabbench_results::Memory;
use fabbench_results::history::{Metric, SeriesId};
use fabbench_results::text::{join, printable};
use fabbench_results::trend::{Track, Trend};

use crate::document::optional;

/// Gauges in base units, for each series that is still being measured.
pub fn prometheus(trend: &Trend) -> String {
    let gauge = |name: &str, help: &str, value: fn(&Track) -> Option<f64>| {
        let lines = trend.tracks.iter().filter(|track| track.current).filter_map(|track| {
            let labels = labels(&track.id, track.metric);
            Some(format!("fabbench_{name}{{{labels}}} {}\n", value(track)?))
        });
        let lines: String = lines.collect();
        format!("# HELP fabbench_{name} {help}\n# TYPE fabbench_{name} gauge\n{lines}")
    };
    let gauges = [
        gauge("latency_seconds", "The latest night's time.", |track| {
            (track.metric != Metric::Bandwidth).then_some((track.latest * 1e6).round() / 1e12)
        }),
        gauge("bandwidth_bytes_per_second", "The latest night's bandwidth.", |track| {
            (track.metric == Metric::Bandwidth).then_some((track.latest * 1e6).round())
        }),
        gauge("regressed", "1 if the latest level is a regression.", |track| {
            Some(f64::from(track.regressed))
        }),
    ];
    gauges.concat()
}

fn labels(id: &SeriesId, metric: Metric) -> String {
    let labels = [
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
    ];
    let quoted = labels.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
        format!("{name}=\"{}\"", printable(value).replace('\\', r"\\").replace('"', "\\\""))
    });
    join(quoted, ",")
}
