//! The tables behind a verdict.

use fabbench_report::Sheet;
use fabbench_results::text::{self, figure};

use super::{Analysis, Finding, MOST_LISTED, Part};
use crate::evidence::{Incidents, State};
use crate::thresholds::median;
use crate::{Link, Metric};

impl Analysis<'_> {
    pub(super) fn figures(&self) -> Sheet {
        let mut rows = Vec::new();
        for (rail, thresholds) in
            self.thresholds.iter().filter(|(_, thresholds)| thresholds.metric != Metric::Integrity)
        {
            let matrix = &self.evidence.matrices[&(*rail, thresholds.metric)];
            let values = || matrix.measured().map(|(_, cell)| f64::from(cell.best));
            let Some((least, most)) = values().reduce(f64::min).zip(values().reduce(f64::max))
            else {
                continue;
            };
            let names = [
                thresholds.metric.name(),
                &self.plan.layout.rail_name(*rail),
                thresholds.metric.unit(),
            ];
            let numbers = [
                values().count().to_string(),
                figure(least),
                figure(median(values())),
                figure(most),
            ];
            rows.push(names.map(str::to_owned).into_iter().chain(numbers).collect());
        }
        Sheet {
            headings: vec!["test", "rail", "unit", "links", "least", "median", "most"],
            figures: 3..7,
            rows,
        }
    }

    /// Where ports differ, the limits shown are those of the fastest.
    pub(super) fn criteria(&self) -> Sheet {
        let mut rows = Vec::new();
        for (rail, thresholds) in
            self.thresholds.iter().filter(|(_, thresholds)| thresholds.metric != Metric::Integrity)
        {
            let links =
                self.evidence.matrices[&(*rail, thresholds.metric)].tested().map(|(link, _)| link);
            if let Some(link) = links
                .max_by(|&one, &other| thresholds.scale(one).total_cmp(&thresholds.scale(other)))
            {
                let names =
                    [thresholds.metric.name().to_owned(), self.plan.layout.rail_name(*rail)];
                rows.push(names.into_iter().chain(thresholds.rules(link)).collect());
            }
        }
        let headings =
            vec!["test", "rail", "limit by hardware", "limit by good links", "limit by spec"];
        Sheet { headings, figures: 0..0, rows }
    }

    pub(super) fn ports(&self, findings: &[Finding]) -> Sheet {
        let (layout, mut rows) = (&self.plan.layout, Vec::new());
        let mut untested = vec![false; layout.hosts.len()];
        for link in self.untested.iter().filter(|&&link| self.evidence.is_alive(link)) {
            (untested[link.from], untested[link.to]) = (true, true);
        }
        let expected =
            Vec::from_iter((0..layout.rails.len()).map(|rail| layout.expected_gbps(rail)));
        for (host, name) in layout.hosts.iter().enumerate() {
            for (rail, port) in layout.ports_of(host) {
                let blames = |finding: &Finding| match finding.part {
                    Part::Host => finding.hosts[0] == *name,
                    Part::Port => finding.hosts[0] == *name && finding.port == port.name(),
                    Part::Fabric => [rail, layout.all_rails()]
                        .iter()
                        .any(|&rail| finding.port == layout.rail_name(rail)),
                    Part::Pair | Part::Path => false,
                };
                let sent = self.median_of(|other| Link { rail, from: host, to: other });
                let verdict = match findings.iter().any(blames) {
                    true => "fail",
                    false if untested[host] || sent.is_empty() => "untested",
                    false => "pass",
                };
                rows.push(vec![
                    name.clone(),
                    port.name(),
                    verdict.to_owned(),
                    sent,
                    self.median_of(|other| Link { rail, from: other, to: host }),
                    expected[rail]
                        .as_ref()
                        .map(|by_host| figure(by_host[host]))
                        .unwrap_or_default(),
                    port.rate.as_ref().map(ToString::to_string).unwrap_or_default(),
                    port.pcie.clone(),
                    port.model.clone(),
                    port.firmware.clone(),
                    port.identity.clone(),
                ]);
            }
        }
        let headings = "host port verdict sends_gbps receives_gbps expected_gbps rate pcie model firmware identity";
        Sheet { headings: headings.split(' ').collect(), figures: 3..6, rows }
    }

    fn median_of(&self, link: impl Fn(usize) -> Link) -> String {
        let cells = (0..self.plan.layout.hosts.len())
            .map(|other| self.evidence.cell(Metric::OneWay, link(other)));
        let middle =
            median(cells.filter(|cell| cell.state == State::Measured).map(|cell| cell.best.into()));
        if middle.is_nan() { String::new() } else { figure(middle) }
    }

    /// Every link of the soak, those with the worst interval first.
    pub(super) fn soak(&mut self) -> Sheet {
        let mut links = Vec::from_iter(&self.evidence.soaks);
        links.sort_by(|one, other| one.1.worst.total_cmp(&other.1.worst));
        if let Some((link, soak)) = links.first() {
            let (pairs, worst) =
                (text::count(links.len(), "link"), Metric::TwoWay.show(soak.worst));
            let link = self.link_name(**link, false);
            self.notes.push(format!(
                "the soak loaded {pairs}; its worst interval was {worst} two-way, between {link}"
            ));
        }
        let times = |incidents: &Incidents, link: Link| {
            let both = [link, link.reversed()]
                .map(|link| incidents.get(&link).map_or(0, |incident| incident.count));
            (both[0] + both[1]).to_string()
        };
        let rows = links.into_iter().take(MOST_LISTED).map(|(&link, soak)| {
            vec![
                self.link_name(link, false),
                soak.intervals.to_string(),
                figure(soak.worst),
                figure(soak.sum / soak.intervals as f64),
                times(&self.evidence.flaps, link),
                times(&self.evidence.corruptions, link),
            ]
        });
        let headings = vec!["link", "intervals", "worst Gb/s", "mean Gb/s", "flaps", "corrupted"];
        Sheet { headings, figures: 1..6, rows: rows.collect() }
    }
}
