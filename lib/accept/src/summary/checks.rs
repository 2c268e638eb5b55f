//! What looks wrong in a run, with or without a spec.

use fabbench_inventory::CounterClass;
use fabbench_results::text::{figure, some_of};
use itertools::Itertools;

use super::{Ends, Figure, LARGE, Ports, Summary, Test, and_others};
use crate::Metric;
use crate::line_rate::LEAST_PERCENT;

/// In smaller messages, headers and acknowledgements hide a wrong count.
const LEAST_COUNTED_SIZE: u64 = 4 << 10;
/// More than the headers of one packet and of its acknowledgement.
const MOST_OVERHEAD_BYTES: f64 = 200.0;
/// For management traffic, and for counters that lag a little.
const SLACK_PERCENT: f64 = 2.0;

impl Summary {
    /// Holds each peak's bytes to the ports' data counters. Gives a line if all agree, or a warning.
    pub(super) fn check_port_data(&self, ports: &Ports) -> (Option<String>, Vec<String>) {
        let (mut agreeing, mut wrong) = (Vec::new(), Vec::new());
        for test in self.tests.iter().filter(|test| test.metric.is_some()) {
            for (ends, peak) in test.links.iter().filter(|(_, f)| f.size >= LEAST_COUNTED_SIZE) {
                // Only these ports are known to count in the standard's units.
                let mtus = ends.ports(ports).map(|(_, port)| port.counted_mtu);
                let mtu = mtus.collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().min());
                let (Some(percent), Some(mtu)) = (peak.port_data_pct, mtu) else { continue };
                let headers = 100.0 * MOST_OVERHEAD_BYTES / peak.size.min(mtu.into()) as f64;
                if (-SLACK_PERCENT..=headers + SLACK_PERCENT).contains(&(percent - 100.0)) {
                    agreeing.push(percent);
                } else {
                    wrong.push((&test.name, ends, percent));
                }
            }
        }
        let Some(&(test, ends, percent)) = wrong.first() else {
            let line = agreeing.into_iter().reduce(f64::max).map(|percent| {
                format!(
                    "The ports' own counters confirm the bytes: {percent:.1}% of them, with headers"
                )
            });
            return (line, Vec::new());
        };
        let advice = if percent > 100.0 {
            "Other traffic probably shared the port. Measure again when it is idle"
        } else {
            "The data took another port, or the counters do not work, as on some virtual \
             functions. Do not trust the figure until `perfquery -x` or `ethtool -S` confirms it"
        };
        let others = and_others(wrong.iter().map(|(_, ends, _)| ends).sorted().dedup().count());
        let warning = format!(
            "in {test} on {ends}{others}, a port's data counters show {percent:.1}% of the measured bytes. {advice}"
        );
        (None, vec![warning])
    }

    /// Congestion is left out: some is normal at full load.
    pub(super) fn check_counters(&self) -> Vec<String> {
        let kinds = [
            (
                CounterClass::Error,
                "errors were counted",
                "Check the cable, and run `fabbench doctor` on both hosts",
            ),
            (
                CounterClass::Discard,
                "packets were dropped",
                "Look for congestion, and for an MTU that differs along the path",
            ),
            (
                CounterClass::Retry,
                "packets were sent again",
                "Look for loss in the switches' counters; on RoCE, check PFC, ECN and --traffic-class",
            ),
        ];
        let warning = |(class, what, advice)| {
            let grown = self
                .growth()
                .filter(|(_, growth)| growth.class == class && growth.by.is_some())
                .collect_vec();
            let (first, _) = grown.first()?;
            let own = grown.iter().filter(|(ends, _)| ends == first);
            let counters = some_of(own.map(|(_, growth)| growth.to_string()), 3);
            let others = and_others(grown.iter().map(|(ends, _)| ends).dedup().count());
            Some(format!("{what} on {first}{others}: {counters}. {advice}"))
        };
        kinds.into_iter().filter_map(warning).collect()
    }
}

impl Test {
    /// The peaks that should have filled their links, with their shares of the line rate.
    pub(super) fn judged_peaks(&self) -> impl Iterator<Item = (&Ends, &Figure, f64)> {
        let large = self.links.iter().filter(|(_, f)| f.largest_size >= LARGE);
        large
            .filter(|_| self.metric.is_some())
            .filter_map(|(ends, peak)| Some((ends, peak, peak.line_rate_pct?)))
    }

    pub(super) fn check_peak(&self, ports: &Ports) -> Option<String> {
        let least = self.metric?.least_share(LEAST_PERCENT) * 100.0;
        let low = self.judged_peaks().filter(|(.., share)| *share < least).collect_vec();
        let (ends, _, share) = low.iter().min_by(|a, b| a.2.total_cmp(&b.2))?;
        Some(format!(
            "{} on {ends}{} reaches only {share:.1}% of the line rate; a healthy link reaches {least:.0}%. {}",
            self.name,
            and_others(low.len()),
            self.advice(ends, ports)
        ))
    }

    fn advice(&self, ends: &Ends, ports: &Ports) -> String {
        if let Some((host, port, gbps)) =
            ends.ports(ports).find_map(|(host, port)| Some((host, port, port.pcie_limit_gbps()?)))
        {
            let (name, pcie, gbps) = (port.name(), &port.pcie, figure(gbps));
            return format!(
                "The PCIe link of {host} {name} ({pcie}) carries about {gbps} Gb/s: check its slot"
            );
        }
        let advice = match () {
            () if ends.ports(ports).all(|(_, port)| port.device.is_empty()) => {
                "One connection may not fill this link: try --test multi-bw --ppn 4"
            }
            () if self.reads => "Reads are often slower: try --op write, or --qps 4",
            () if self.metric == Some(Metric::TwoWay) => {
                "If one direction alone is fine, PCIe is the likely limit: run `fabbench doctor` on both hosts"
            }
            () => "Run `fabbench doctor` on both hosts, and try --op write --qps 4",
        };
        advice.to_owned()
    }
}
