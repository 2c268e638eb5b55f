//! The worst interval of a run with `--interval`, which its total would hide.

use fabbench_results::Row;
use fabbench_results::text::{count, figure};

use super::{Ends, Summary, and_others};

/// An interval under this share of the link's best is a collapse.
const COLLAPSE: f64 = 0.5;

/// Of one link.
#[derive(Debug, Default)]
pub(super) struct Extremes {
    is_stream: bool,
    best_gbps: f64,
    /// The lowest bandwidth or the longest sample, and the end of its interval.
    worst: Option<(f64, f64)>,
    /// How many intervals had no figure, and the end of the first.
    gaps: Option<(usize, f64)>,
}

impl Extremes {
    /// The lowest bandwidth and the end of its interval, if that was a collapse.
    pub(super) fn collapse(&self) -> Option<(f64, f64)> {
        self.worst.filter(|(gbps, _)| self.is_stream && *gbps < COLLAPSE * self.best_gbps)
    }

    /// More is worse.
    fn badness(&self, value: f64) -> f64 {
        if self.is_stream { -value } else { value }
    }
}

impl Summary {
    /// Takes the row of one link's interval.
    pub fn add_interval(&mut self, row: &Row) {
        let link = self.intervals.entry(Ends(row.src.clone(), row.dst.clone())).or_default();
        let time = row.time_s.unwrap_or_default();
        link.is_stream = row.is_stream();
        link.best_gbps = link.best_gbps.max(row.bandwidth_gbit_s().unwrap_or_default());
        match if link.is_stream { row.bandwidth_gbit_s() } else { row.max_us } {
            Some(new)
                if link.worst.is_some_and(|(old, _)| link.badness(old) >= link.badness(new)) => {}
            Some(new) => link.worst = Some((new, time)),
            None => link.gaps.get_or_insert((0, time)).0 += 1,
        }
    }

    /// Gives a line on the worst interval, and any warnings.
    pub(super) fn check_intervals(&self) -> (Option<String>, Vec<String>) {
        let links = || self.intervals.iter();
        let worsts = || links().filter_map(|(ends, link)| Some((ends, link, link.worst?)));
        let worst = worsts().max_by(|a, b| a.1.badness(a.2.0).total_cmp(&b.1.badness(b.2.0)));
        let line = worst.map(|(ends, link, (value, time))| {
            let (what, unit) = if link.is_stream {
                ("lowest bandwidth", "Gb/s")
            } else {
                ("longest sample", "us")
            };
            format!(
                "The {what} was {} {unit}, on {ends} in the interval up to {time} s",
                figure(value)
            )
        });
        let low =
            Vec::from_iter(links().filter_map(|(ends, link)| Some((ends, link, link.collapse()?))));
        let collapse = low.first().map(|(ends, link, (gbps, time))| {
            format!(
                "at {time} s, {ends}{} fell to {:.1}% of its best interval. Look at that time in the logs of the hosts and switches",
                and_others(low.len()),
                100.0 * gbps / link.best_gbps
            )
        });
        let gaps = Vec::from_iter(links().filter_map(|(ends, link)| Some((ends, link.gaps?))));
        let gap = gaps.first().map(|(ends, (intervals, time))| {
            format!(
                "no figure for {} on {ends}{}, the first at {time} s: a link or a host stalled. Look at that time in their logs",
                count(*intervals, "interval"),
                and_others(gaps.len())
            )
        });
        (line, collapse.into_iter().chain(gap).collect())
    }
}
