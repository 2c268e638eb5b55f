//! What is known of hosts and ports apart from any figure: deaths, doctor's checks, the spec
//! and the counters.

use std::collections::BTreeMap;

use fabbench_doctor::{Check, Status};
use fabbench_inventory::{CounterClass, Counters};
use fabbench_results::text::{self, count};

use super::Analysis;
use super::findings::Subject;
use crate::Port;

const SHOWN: usize = 4;

/// Ports that could not be fully judged, by the reason.
type Gaps = BTreeMap<String, Vec<String>>;

impl Analysis<'_> {
    pub(super) fn judge_hosts(&mut self, checks: &[Check]) {
        let layout = &self.plan.layout;
        let (main_rails, mut gaps, mut asides) = (layout.main_rails(), Gaps::new(), Gaps::new());
        for (host, name) in layout.hosts.iter().enumerate() {
            if let Some(why) = self.evidence.dead.get(&host) {
                self.blame.add(Subject::Host(host), why);
                continue;
            }
            if let Some(why) = self.evidence.earlier_deaths.get(&host) {
                self.notes.push(format!("before this run was resumed, {name} was lost: {why}"));
            }
            for &rail in main_rails.iter().filter(|&&rail| layout.port(host, rail).is_none()) {
                let words = format!(
                    "it has no active port where other hosts have {}",
                    layout.rail_name(rail)
                );
                self.blame.add(Subject::Host(host), words);
            }
            let ports = layout.ports_of(host).count();
            let least = self.plan.spec.ports_per_host.filter(|&least| ports < least);
            if least.is_some() && layout.ports_of(host).any(|(_, port)| port.device.is_empty()) {
                let why = format!("the spec counts ports, but {} shows none", self.plan.transport);
                gaps.entry(why).or_default().push(name.clone());
            } else if let Some(least) = least {
                let words = format!(
                    "it has {}, and the spec asks for {least}",
                    count(ports, "active port")
                );
                self.blame.add(Subject::Host(host), words);
            }
            for (rail, port) in layout.ports_of(host) {
                let mut lacks = self.hold_to_spec(host, rail, port);
                if layout.rails[rail].members().nth(1).is_none() {
                    lacks.push(
                        "no other host has a matching port (--device leaves it out)".to_owned(),
                    );
                }
                let (unknown, remarks) = self.judge_counters(host, rail, port);
                lacks.extend(unknown);
                for (reasons, all) in [(lacks, &mut gaps), (remarks, &mut asides)] {
                    reasons
                        .into_iter()
                        .for_each(|why| all.entry(why).or_default().push(layout.end(host, rail)));
                }
            }
        }
        let lines = |gaps: Gaps| {
            gaps.into_iter().map(|(why, ports)| format!("{}: {why}", text::some_of(ports, SHOWN)))
        };
        self.problems.extend(lines(gaps));
        self.notes.extend(lines(asides));
        checks
            .iter()
            .filter(|check| check.status == Status::Fail)
            .for_each(|check| self.blame_check(check));
    }

    /// Returns what could not be checked.
    fn hold_to_spec(&mut self, host: usize, rail: usize, port: &Port) -> Vec<String> {
        let (spec, mut unknown) = (&self.plan.spec, Vec::new());
        let mut blame = |words| self.blame.add(Subject::Port(host, rail), words);
        match (spec.rate_gbps, &port.rate) {
            (Some(least), Some(rate)) if rate.gbps < least => {
                blame(format!("its rate is {rate}, and the spec asks for {least} Gb/s"));
            }
            (Some(_), None) => {
                unknown.push("the spec names a rate, but the port shows none".to_owned())
            }
            _ => {}
        }
        if !spec.firmware.is_empty() && port.firmware.is_empty() {
            unknown.push("the spec names a firmware, but the adapter shows none".to_owned());
        } else if !spec.firmware.is_empty() && !spec.firmware.contains(&port.firmware) {
            blame(format!(
                "its firmware is {}, and the spec asks for {}",
                port.firmware,
                spec.firmware.join(" or ")
            ));
        }
        unknown
    }

    /// Returns what keeps the port from counting as clean, and what is only worth knowing.
    fn judge_counters(
        &mut self,
        host: usize,
        rail: usize,
        port: &Port,
    ) -> (Vec<String>, Vec<String>) {
        let (mut unknown, mut remarks) = (Vec::new(), Vec::new());
        let key = (host, rail);
        match (self.evidence.baselines.get(&key), self.evidence.final_counters.get(&key)) {
            _ if port.device.is_empty() => {}
            (Some(before), Some(_)) if before.0.is_empty() => {
                remarks.push("the port shows no error counters".to_owned())
            }
            (Some(before), Some(after)) => {
                for growth in Counters::growth(before, after) {
                    match (growth.class, growth.by) {
                        (CounterClass::Error | CounterClass::Discard, Some(_)) => {
                            self.blame.add(
                                Subject::Port(host, rail),
                                format!("an error counter grew: {growth}"),
                            );
                        }
                        (CounterClass::Error | CounterClass::Discard, None) => {
                            unknown.push(format!(
                                "{growth}; clear the counters with `perfquery -R` and run again"
                            ));
                        }
                        (CounterClass::Retry, Some(_)) => {
                            remarks.push(format!("{} grew", growth.name))
                        }
                        _ => {}
                    }
                }
            }
            _ => unknown.push("the error counters were not read both before and after".to_owned()),
        }
        (unknown, remarks)
    }

    /// A check goes to the one port that it names, or else to its host.
    fn blame_check(&mut self, check: &Check) {
        let layout = &self.plan.layout;
        let subject = match layout.hosts.iter().position(|name| *name == check.host) {
            Some(host) if check.id == "launch" && self.evidence.dead.contains_key(&host) => return,
            Some(host) => {
                let words =
                    || check.message.split([' ', ',', ';']).map(|word| word.trim_end_matches(':'));
                let named = layout.ports_of(host).filter(|(_, port)| {
                    !port.device.is_empty()
                        && words().any(|word| word == port.device || word == port.name())
                });
                match Vec::from_iter(named)[..] {
                    [(rail, _)] => Subject::Port(host, rail),
                    _ => Subject::Host(host),
                }
            }
            None => Subject::Fabric(layout.all_rails()),
        };
        self.blame.add(subject, text::join([&check.message, &check.remedy], ". "));
    }
}
