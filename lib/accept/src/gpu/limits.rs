//! What a GPU's path must reach: by its links, by other paths of its kind, and by the spec.

use std::collections::BTreeMap;

use fabbench_inventory::Distance;
use statrs::statistics::{Data, OrderStatistics};

use super::GpuEnd;
use crate::line_rate::LEAST_PERCENT;
use crate::{Metric, Plan};

/// The most by which a path may trail its peers, in percent.
const MOST_BELOW_PEERS: f64 = 12.0;

pub(crate) struct Limits<'a> {
    plan: &'a Plan,
    /// Figures between paths of one distance, by that and the class of their rails.
    peers: BTreeMap<(Distance, Option<usize>), Vec<f64>>,
}

impl<'a> Limits<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, peers: BTreeMap::new() }
    }

    fn kind(&self, end: GpuEnd) -> Option<(Distance, Option<usize>)> {
        let layout = &self.plan.layout;
        Some((
            layout.port(end.host, end.rail)?.gpu.as_ref()?.distance,
            layout.rails[end.rail].class,
        ))
    }

    /// The port's own expected rate, which makes ports of different rates comparable.
    fn scale(&self, end: GpuEnd) -> Option<f64> {
        self.plan.layout.port(end.host, end.rail)?.expected_gbps.filter(|&gbps| gbps > 0.0)
    }

    /// Notes a figure between GPUs. It shows what a kind of path can do only if both are of that kind.
    pub fn add(&mut self, ends: &[GpuEnd], gbps: f64) {
        let kind = ends.first().and_then(|&end| self.kind(end));
        if let Some(kind) = kind.filter(|_| ends.iter().all(|&end| self.kind(end) == kind)) {
            let scale = ends.iter().filter_map(|&end| self.scale(end)).reduce(f64::min);
            self.peers.entry(kind).or_default().push(gbps / scale.unwrap_or(1.0));
        }
    }

    /// The share of another figure that is not a fault.
    pub fn tolerance(&self, end: GpuEnd) -> f64 {
        1.0 - self.plan.terms(end.rail).max_percent_below_peers.unwrap_or(MOST_BELOW_PEERS) / 100.0
    }

    /// The highest limit that applies, and its rule in words.
    pub fn of(&self, end: GpuEnd) -> Option<(f64, String)> {
        let (terms, port) = (self.plan.terms(end.rail), self.plan.layout.port(end.host, end.rail)?);
        let share_of = |share: f64, gbps: f64, whose: &str| {
            (
                share * gbps,
                format!("{:.0}% of the {} {whose}", share * 100.0, Metric::OneWay.show(gbps)),
            )
        };
        // No rate is known for a way through a CPU.
        let path = port.gpu.as_ref().filter(|path| path.is_direct());
        let by_links = path.zip(self.scale(end)).map(|(path, wire)| {
            let share = terms.min_percent_of_expected.unwrap_or(LEAST_PERCENT) / 100.0;
            share_of(
                share,
                path.pcie_gbps.map_or(wire, |pcie| pcie.min(wire)),
                "that the hardware allows",
            )
        });
        let peers = self.kind(end).and_then(|kind| self.peers.get(&kind));
        let by_peers = peers.filter(|figures| figures.len() > 1).map(|figures| {
            let good = Data::new(figures.clone()).upper_quartile() * self.scale(end).unwrap_or(1.0);
            share_of(self.tolerance(end), good, "of good GPU paths")
        });
        let by_spec = terms.min_gpu_bandwidth_gbps.map(|gbps| (gbps, "the spec's".to_owned()));
        [by_links, by_peers, by_spec].into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0))
    }
}
