//! What the check of a single host says about each port.

use fabbench_results::text;

use super::Analysis;
use super::findings::Subject;
use super::links::slow;
use crate::thresholds::Thresholds;
use crate::{Link, Metric, Reading};

/// A port that reaches no other is at fault if all the others, and at least so many, do.
const LEAST_CONNECTED: usize = 3;

impl<'a> Analysis<'a> {
    /// A port's readings of one metric, each with the rail at the other end.
    fn readings(&self, metric: Metric, rail: usize, sends: bool) -> Vec<(usize, &'a Reading)> {
        let all = self.evidence.within_host.iter().filter(|(own, ..)| *own == metric);
        let own = all.filter_map(|&(_, (from, to), ref reading)| match sends {
            true => (from == rail).then_some((to, reading)),
            false => (to == rail).then_some((from, reading)),
        });
        own.collect()
    }

    /// A port's best bandwidth in one direction, and the rail at the other end.
    pub(super) fn best_within_host(
        &self,
        rail: usize,
        sends: bool,
    ) -> Option<(usize, &'a Reading)> {
        let gbps = |reading: &Reading| reading.figure(Metric::OneWay).unwrap_or(0.0);
        let readings = self.readings(Metric::OneWay, rail, sends).into_iter();
        readings.max_by(|a, b| gbps(a.1).total_cmp(&gbps(b.1)))
    }

    pub(super) fn judge_one_host(&mut self) {
        let layout = &self.plan.layout;
        let name = |rail: usize| layout.port(0, rail).map(|port| port.name()).unwrap_or_default();
        let (mut looped, mut paired) = (Vec::new(), Vec::new());
        for rail in 0..layout.rails.len() {
            let Some((partner, _)) = self.best_within_host(rail, true) else {
                self.problems.push(format!("{} was not tested", layout.end(0, rail)));
                continue;
            };
            if partner == rail { &mut looped } else { &mut paired }.push(rail);
            self.judge_bandwidth_within_host(rail);
            self.judge_data_within_host(rail);
        }
        if let [rail] = looped[..]
            && layout.rails[rail].class.is_none()
            && paired.len() >= LEAST_CONNECTED
        {
            self.blame.add(
                Subject::Port(0, rail),
                "it reaches no other port of this host, and the others do",
            );
        }
        for (rails, how) in [
            (paired, "sent to another port of this host, through its cable"),
            (looped, "looped back inside the adapter, which tests no cable"),
        ] {
            let names = text::join(rails.iter().map(|&rail| name(rail)), ", ");
            self.notes.extend((!rails.is_empty()).then(|| text::join([&names, how], ": ")));
        }
        let spec = &self.plan.spec;
        if spec
            .max_median_us
            .or(spec.max_p99_us)
            .or(spec.min_two_way_gbps)
            .or(spec.min_bisection_gbps)
            .is_some()
        {
            self.notes.push(
                "on one host, the spec's latency, two-way and bisection terms do not apply".into(),
            );
        }
    }

    fn judge_bandwidth_within_host(&mut self, rail: usize) {
        let limits = |rail| Thresholds::new(self.plan, self.evidence, rail, Metric::OneWay);
        let link = |rail| Link { rail, from: 0, to: 0 };
        for (sends, verb) in [(true, "sending to"), (false, "receiving from")] {
            let Some((partner, reading)) = self.best_within_host(rail, sends) else { continue };
            // A partner that fails with two ports is the one at fault.
            let partner_fails =
                |&(_, other): &(usize, &Reading)| !limits(partner).accepts(link(partner), other);
            let of_partner = self.readings(Metric::OneWay, partner, !sends);
            let is_partners_fault = self.readings(Metric::OneWay, rail, sends).len() == 1
                && of_partner.iter().filter(|reading| partner_fails(reading)).count() > 1;
            if is_partners_fault
                || [rail, partner].iter().any(|&end| limits(end).accepts(link(end), reading))
            {
                continue;
            }
            let what = match reading {
                Reading::Broken(why) => format!("no data got through: {why}"),
                _ => slow(
                    &limits(rail),
                    link(rail),
                    reading.figure(Metric::OneWay).unwrap_or_default(),
                ),
            };
            let way = match self.plan.layout.port(0, partner).filter(|_| partner != rail) {
                Some(port) => format!("{verb} {}", port.name()),
                None if sends => "looped back".to_owned(),
                None => continue,
            };
            self.blame.add(Subject::Port(0, rail), format!("{way}, {what}"));
        }
    }

    /// Corrupted data fails the port that had it with all its partners, or else both ends.
    fn judge_data_within_host(&mut self, rail: usize) {
        let readings = |rail| {
            let metrics = [Metric::OneWay, Metric::Integrity].into_iter();
            let both_ways = metrics
                .flat_map(|metric| [true, false].map(|sends| self.readings(metric, rail, sends)));
            Vec::from_iter(both_ways.flatten())
        };
        let is_clean = |rail| {
            let checks =
                [true, false].map(|sends| self.readings(Metric::Integrity, rail, sends)).concat();
            checks.iter().any(|(_, reading)| matches!(reading, Reading::Bandwidth(_)))
        };
        let corrupt = readings(rail).into_iter().find_map(|(partner, reading)| match reading {
            Reading::Corrupt(_, why) if !is_clean(rail) || is_clean(partner) => Some(why),
            _ => None,
        });
        match corrupt {
            Some(why) => self.blame.add(Subject::Port(0, rail), format!("corrupted data: {why}")),
            None if is_clean(rail) => {}
            None => self.problems.push(format!(
                "the data check of {} did not finish",
                self.plan.layout.end(0, rail)
            )),
        }
    }
}
