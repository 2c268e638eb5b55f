//! Judges how fast the ports' error counters grew.

use std::collections::BTreeSet;

use fabbench_inventory::{CounterClass, Growth};
use fabbench_results::text::figure;

use super::Analysis;
use super::findings::Subject;
use super::ports::PortRemarks;
use crate::Spec;
use crate::evidence::PortCounters;

/// Bit errors, which a healthy link has now and then, and how many are allowed in an hour.
const BIT_ERRORS: ([&str; 3], u64) =
    (["symbol_error", "port_rcv_errors", "port_rcv_remote_physical_errors"], 10);
const DISCARDS_PER_HOUR: u64 = 100;
/// A shorter run counts as this long, since one or two events show no rate.
const LEAST_HOURS: f64 = 0.1;
/// Words in the names of the counters that only the port's own link can raise.
const OWN_LINK: [&str; 5] = ["symbol", "link", "carrier", "port_rcv_errors", "crc"];

impl Spec {
    pub(crate) fn hourly_limit(&self, Growth { name, class, .. }: &Growth) -> Option<u64> {
        let usual = match class {
            CounterClass::Error if BIT_ERRORS.0.contains(&name.as_str()) => Some(BIT_ERRORS.1),
            CounterClass::Error => Some(0),
            CounterClass::Discard => Some(DISCARDS_PER_HOUR),
            CounterClass::Retry | CounterClass::Congestion => None,
        };
        self.max_per_hour.get(name).copied().or(usual)
    }

    /// Describes the growth, if it is more than these terms allow in that time.
    pub(crate) fn excess(&self, growth: &Growth, seconds: u32) -> Option<String> {
        let hours = (f64::from(seconds) / 3600.0).max(LEAST_HOURS);
        let (limit, by) = (self.hourly_limit(growth)?, growth.by? as f64);
        let time = humantime::format_duration(std::time::Duration::from_secs(seconds.into()));
        let allowed = match limit {
            0 => "none is allowed".to_owned(),
            _ => format!("that counts as {} an hour, and {limit} are allowed", figure(by / hours)),
        };
        (by > limit as f64 * hours)
            .then(|| format!("an error counter grew: {growth} in {time} ({allowed})"))
    }
}

impl Analysis<'_> {
    pub(super) fn judge_counters(&mut self, remarks: &mut PortRemarks) {
        let (layout, partners_of_faults) = (&self.plan.layout, self.partners_of_faults());
        for host in (0..layout.hosts.len()).filter(|host| !self.evidence.lost.contains_key(host)) {
            for (rail, _) in layout.ports_of(host).filter(|(_, port)| !port.device.is_empty()) {
                let (port, counters) = ((host, rail), self.evidence.counters.get(&(host, rail)));
                let Some(counters) = counters.filter(|counters| counters.baseline.is_none()) else {
                    remarks.problem(port, "the error counters were not read both before and after");
                    continue;
                };
                if counters.names.is_empty() {
                    remarks.note(port, "the port shows no error counters");
                }
                let limits = self.plan.terms(rail).max_per_hour.keys();
                for name in limits.filter(|name| !counters.names.contains(*name)) {
                    remarks.problem(
                        port,
                        format!("the spec limits {name}, but the port has no such counter"),
                    );
                }
                for growth in counters.growth.values() {
                    let is_innocent = partners_of_faults.contains(&port)
                        && !OWN_LINK.iter().any(|word| growth.name.contains(word));
                    self.judge_growth(port, counters, growth, is_innocent, remarks);
                }
            }
        }
    }

    fn judge_growth(
        &mut self,
        port: (usize, usize),
        counters: &PortCounters,
        growth: &Growth,
        is_innocent: bool,
        remarks: &mut PortRemarks,
    ) {
        let (Growth { name, class, by }, terms) = (growth, self.plan.terms(port.1));
        match (terms.hourly_limit(growth), *by) {
            (Some(_), None) => {
                remarks.problem(
                    port,
                    format!("{growth}; clear the counters with `perfquery -R` and run again"),
                );
            }
            (Some(_), Some(_)) if is_innocent => {
                remarks.note(port, format!("{name} grew, probably because a partner failed"));
            }
            (Some(_), Some(_)) => match terms.excess(growth, counters.seconds) {
                Some(words) => self.blame.add(Subject::Port(port.0, port.1), words),
                None => remarks.note(port, format!("{name} grew, within its limit")),
            },
            (None, Some(_)) if *class == CounterClass::Retry => {
                remarks.note(port, format!("{name} grew"))
            }
            (None, _) => {}
        }
    }

    /// A healthy port counts errors too, when it sends to a dead one.
    fn partners_of_faults(&self) -> BTreeSet<(usize, usize)> {
        let layout = &self.plan.layout;
        let broken = self.evidence.errors.keys().chain(self.evidence.flaps.keys());
        let lost = self.evidence.lost.keys().chain(self.evidence.lost_earlier.keys());
        let mut ports = BTreeSet::new();
        for &link in broken.filter(|&&link| !self.is_unexplained(link)) {
            let rails = layout.real_rails(link.rail).into_iter();
            ports.extend(rails.flat_map(|rail| [(link.from, rail), (link.to, rail)]));
        }
        // No record says whom a host was talking to when it was lost or failed.
        if lost.count() > 0 || !self.plan.retested.is_empty() {
            let hosts =
                (0..layout.hosts.len()).filter(|host| !self.plan.retested.contains_key(host));
            ports.extend(
                hosts.flat_map(|host| layout.ports_of(host).map(move |(rail, _)| (host, rail))),
            );
        }
        ports
    }
}
