//! What the topology file shows, and which of its cables were tested.

use fabbench_report::Sheet;
use fabbench_results::text::{count, figure};

use super::Analysis;
use super::findings::Subject;
use super::ports::PortRemarks;
use crate::Metric;
use crate::thresholds::Thresholds;
use crate::topology::Element;

impl Analysis<'_> {
    pub(super) fn judge_topology(&mut self, remarks: &mut PortRemarks) {
        let (layout, Some(wiring)) = (&self.plan.layout, &self.plan.wiring) else { return };
        for (rail, ports) in layout.rails.iter().enumerate() {
            for host in ports.members().filter(|&host| wiring.switch_port(host, rail).is_none()) {
                if ports.is_compute && !self.evidence.lost.contains_key(&host) {
                    remarks.problem(
                        (host, rail),
                        "the topology does not show this port, so its switches were not judged",
                    );
                }
            }
            for (host, words) in wiring.degraded_ports(layout, rail) {
                self.blame.add(Subject::Port(host, rail), words);
            }
        }
        for (host, rail, other) in wiring.ports_on_wrong_leaves() {
            let words = format!("its leaf switch serves the rail of {}", layout.rail_name(other));
            self.blame.add(Subject::Port(host, rail), words);
        }
        let mut elsewhere = Vec::new();
        for (cable, words) in wiring.degraded_cables() {
            match wiring.is_between_leaves(cable) {
                true => self.blame.add(Subject::Switches(vec![Element::Cable(cable)], 0), words),
                false => elsewhere.push(wiring.name(Element::Cable(cable), layout, 0)),
            }
        }
        if let Some(first) = elsewhere.first() {
            let cables = count(elsewhere.len(), "degraded cable");
            self.notes.push(format!(
                "the topology shows {cables} that these hosts do not use, such as {first}"
            ));
        }
    }

    /// Each cable between switches, with the best one-way figure of the links that crossed it, in
    /// its slower direction. Those at fault come first.
    pub(super) fn cables(&mut self) -> Sheet {
        let Some(wiring) = self.plan.wiring.as_ref().filter(|w| w.has_routes()) else {
            return Sheet::default();
        };
        let mut best = vec![[0.0_f32; 2]; wiring.cable_count()];
        let mut passed = vec![[false; 2]; best.len()];
        let is_one_way = |limits: &&Thresholds| {
            limits.metric == Metric::OneWay && limits.rail < self.plan.layout.all_rails()
        };
        for limits in self.thresholds.iter().filter(is_one_way) {
            for (link, cell) in self.evidence.matrices[&(limits.rail, limits.metric)].measured() {
                let passes = limits.passes(link, cell.best);
                wiring.follow(link, |cable, end| {
                    best[cable][end] = best[cable][end].max(cell.best);
                    passed[cable][end] |= passes;
                });
            }
        }
        let mut verdicts = vec![None; best.len()];
        for subject in self.blame.subjects() {
            let Subject::Switches(elements, _) = subject else { continue };
            for element in elements {
                if let Element::Cable(cable) = *element {
                    verdicts[cable] = Some(if elements.len() == 1 { "fail" } else { "suspect" });
                }
            }
        }
        let row = |(cable, (best, verdict)): (usize, (&[f32; 2], Option<&str>))| {
            let gbps = best.iter().copied().filter(|&gbps| gbps > 0.0).reduce(f32::min);
            let ([one, other], rate) = wiring.cable(cable);
            // Links that fail for another reason say nothing about the cable.
            let mut ways = best.iter().zip(passed[cable]);
            let passes = gbps.is_some() && ways.all(|(&gbps, passed)| passed || gbps == 0.0);
            let verdict = verdict.unwrap_or(if passes { "pass" } else { "untested" });
            let gbps = gbps.map(|gbps| figure(gbps.into())).unwrap_or_default();
            vec![
                one,
                other,
                verdict.to_owned(),
                rate.map(ToString::to_string).unwrap_or_default(),
                gbps,
            ]
        };
        let mut rows = Vec::from_iter(best.iter().zip(verdicts).enumerate().map(row));
        rows.sort_by(|one, other| (one[0].len(), &one[0]).cmp(&(other[0].len(), &other[0])));
        super::tables::sort_by_verdict(&mut rows);
        let crossed = rows.iter().filter(|row| !row[4].is_empty()).count();
        self.notes.push(format!(
            "the tested links cross {crossed} of the {} between switches",
            count(rows.len(), "cable")
        ));
        let headings = vec!["one end", "other end", "verdict", "rate", "best Gb/s"];
        Sheet { headings, figures: 4..5, rows }
    }
}
