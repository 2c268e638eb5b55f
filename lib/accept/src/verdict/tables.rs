//! The tables behind a verdict.

use std::collections::BTreeSet;

use fabbench_report::Sheet;
use fabbench_results::text::figure;
use itertools::Itertools;

use super::Analysis;
use super::findings::Subject;
use crate::Metric;
use crate::evidence::Time;
use crate::matrix::{Cell, Matrix};
use crate::thresholds::{Thresholds, median};

/// The columns of ports.csv, and their headings for people.
pub(super) const PORT_COLUMNS: [(&str, &str); 13] = [
    ("host", "host"),
    ("port", "port"),
    ("verdict", "verdict"),
    ("sends_gbps", "sends, Gb/s"),
    ("receives_gbps", "receives, Gb/s"),
    ("expected_gbps", "expected, Gb/s"),
    ("rate", "rate"),
    ("pcie", "PCIe link"),
    ("model", "model"),
    ("firmware", "firmware"),
    ("identity", "GUID and serial number"),
    ("switch_port", "cabled to"),
    ("measured", "measured"),
];

/// Puts the rows that did not pass first. The verdict is the third column.
pub(super) fn sort_by_verdict(rows: &mut [Vec<String>]) {
    rows.sort_by_key(|row| {
        ["fail", "suspect", "untested"].iter().position(|v| *v == row[2]).unwrap_or(3)
    });
}

impl Analysis<'_> {
    fn judged(&self) -> impl Iterator<Item = (&Thresholds<'_>, &Matrix)> {
        let judged = self.thresholds.iter().filter(|limits| limits.metric != Metric::Integrity);
        judged.map(|limits| (limits, &self.evidence.matrices[&(limits.rail, limits.metric)]))
    }

    pub(super) fn figures(&self) -> Sheet {
        let mut rows = Vec::new();
        for (&Thresholds { rail, metric, .. }, matrix) in self.judged() {
            let values = || matrix.measured().map(|(_, cell)| f64::from(cell.best));
            let Some((least, most)) = values().minmax().into_option() else { continue };
            let names = [metric.name(), &self.plan.layout.rail_name(rail), metric.unit()];
            let numbers = [least, median(values()), most].map(figure);
            let cells = names.map(str::to_owned).into_iter().chain([values().count().to_string()]);
            rows.push(cells.chain(numbers).collect());
        }
        rows.extend(self.gpu_figures().into_iter().chain(self.all_reduce_figure()));
        let headings = vec!["test", "rail", "unit", "links", "least", "median", "most"];
        Sheet { headings, figures: 3..7, rows }
    }

    /// Where links differ, the limits shown are the highest.
    pub(super) fn criteria(&self) -> Sheet {
        let mut rows = Vec::new();
        for (limits, matrix) in self.judged() {
            let standard = |&link: &_| limits.typical(link).unwrap_or(limits.scale(link));
            let links = matrix.tested().map(|(link, _)| link);
            if let Some(link) = links.max_by(|one, other| standard(one).total_cmp(&standard(other)))
            {
                let names =
                    [limits.metric.name().to_owned(), self.plan.layout.rail_name(limits.rail)];
                rows.push(names.into_iter().chain(limits.rules(link)).collect());
            }
        }
        let headings =
            vec!["test", "rail", "limit by hardware", "limit by good links", "limit by spec"];
        Sheet { headings, figures: 0..0, rows }
    }

    /// By host: the cells that it sent, and those that it received.
    fn one_way_cells(&self, rail: usize) -> Vec<[Vec<Cell>; 2]> {
        let mut cells = vec![[Vec::new(), Vec::new()]; self.plan.layout.hosts.len()];
        let matrix = self.evidence.matrices.get(&(rail, Metric::OneWay));
        for (link, cell) in matrix.into_iter().flat_map(Matrix::measured) {
            cells[link.from][0].push(cell);
            cells[link.to][1].push(cell);
        }
        cells
    }

    /// A finding about the whole fabric proves nothing about one port, so that is only suspect.
    pub(super) fn ports(&self) -> Sheet {
        let (layout, mut rows) = (&self.plan.layout, Vec::new());
        let untested = self.untested.iter().filter(|&&link| self.evidence.is_alive(link));
        let untested = BTreeSet::from_iter(untested.flat_map(|link| [link.from, link.to]));
        for (rail, ports) in layout.rails.iter().enumerate() {
            let (cells, expected) = (self.one_way_cells(rail), layout.expected_gbps(rail));
            let is_suspect = self.blame.subjects().any(|subject| *subject == Subject::Fabric(rail));
            for (host, port) in
                ports.ports.iter().enumerate().filter_map(|(h, p)| Some((h, p.as_ref()?)))
            {
                let [sent, received] = [0, 1].map(|way| {
                    let within = self
                        .best_within_host(rail, way == 0)
                        .and_then(|(_, r)| r.figure(Metric::OneWay));
                    let gbps =
                        median(cells[host][way].iter().map(|cell| cell.best.into()).chain(within));
                    if gbps.is_nan() { String::new() } else { figure(gbps) }
                });
                // The counters are read last, so a run that was cut short lacks them.
                let counters = self.evidence.counters.get(&(host, rail));
                let is_unfinished = counters.is_some_and(|counters| counters.baseline.is_some());
                let verdict = match self.blame.subject_of_port(host, rail) {
                    Some(_) => "fail",
                    None if self.blame.subjects().any(|it| *it == Subject::Gpu(host, rail)) => {
                        "fail"
                    }
                    None if is_suspect => "suspect",
                    None if is_unfinished || untested.contains(&host) || sent.is_empty() => {
                        "untested"
                    }
                    None => "pass",
                };
                // A partner's link to a repaired host does not make its other figures newer.
                let times = cells[host].iter().flatten().map(|cell| cell.time);
                let time = times
                    .min()
                    .or(self.evidence.starts.last().copied())
                    .filter(|_| !sent.is_empty());
                let row = vec![
                    layout.hosts[host].clone(),
                    port.name(),
                    verdict.to_owned(),
                    sent,
                    received,
                    expected.as_ref().map(|by_host| figure(by_host[host])).unwrap_or_default(),
                    port.rate_text(),
                    port.pcie.clone(),
                    port.model.clone(),
                    port.firmware.clone(),
                    port.identity.clone(),
                    self.plan
                        .wiring
                        .as_ref()
                        .and_then(|w| w.switch_port(host, rail))
                        .unwrap_or_default(),
                    time.as_ref().map(Time::to_string).unwrap_or_default(),
                ];
                rows.push((host, row));
            }
        }
        rows.sort_by_key(|(host, _)| *host);
        let rows = rows.into_iter().map(|(_, row)| row).collect();
        Sheet { headings: PORT_COLUMNS.map(|(name, _)| name).to_vec(), figures: 3..6, rows }
    }
}
