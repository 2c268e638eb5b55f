//! What is known of hosts and ports apart from any figure: lost hosts, doctor's checks and the spec.

use std::collections::BTreeMap;

use fabbench_doctor::{Check, Status};
use fabbench_results::text::{self, count};

use super::Analysis;
use super::findings::Subject;
use crate::Port;

const PORTS_SHOWN: usize = 4;

/// Ports, by host and rail, under what is said of them. Many ports then make one line.
#[derive(Default)]
pub(super) struct PortRemarks {
    problems: BTreeMap<String, Vec<(usize, usize)>>,
    notes: BTreeMap<String, Vec<(usize, usize)>>,
}

impl PortRemarks {
    /// Something that could not be judged.
    pub fn problem(&mut self, port: (usize, usize), words: impl Into<String>) {
        self.problems.entry(words.into()).or_default().push(port);
    }

    pub fn note(&mut self, port: (usize, usize), words: impl Into<String>) {
        self.notes.entry(words.into()).or_default().push(port);
    }
}

impl Analysis<'_> {
    pub(super) fn judge_hosts(&mut self) {
        let (layout, mut remarks) = (&self.plan.layout, PortRemarks::default());
        for (host, name) in layout.hosts.iter().enumerate() {
            if let Some((time, why)) = self.evidence.lost.get(&host) {
                self.blame
                    .add(Subject::Host(host), format!("it was lost {}: {why}", self.when(*time)));
                continue;
            }
            if let Some((time, why)) = self.evidence.lost_earlier.get(&host) {
                self.notes
                    .push(format!("{name} was lost at {time}, and has been tested since: {why}"));
            }
            self.count_ports(host, &mut remarks);
            for (rail, port) in layout.ports_of(host) {
                self.hold_to_spec((host, rail), port, &mut remarks);
            }
        }
        self.judge_rails(&mut remarks);
        self.judge_counters(&mut remarks);
        self.judge_topology(&mut remarks);
        let line = |(words, ports): (String, Vec<(usize, usize)>)| {
            let names = ports.into_iter().map(|(host, rail)| layout.end(host, rail));
            format!("{}: {words}", text::some_of(names, PORTS_SHOWN))
        };
        self.problems.extend(remarks.problems.into_iter().map(line));
        self.notes.extend(remarks.notes.into_iter().map(line));
        let failed = self.evidence.checks.iter().filter(|check| check.status == Status::Fail);
        failed.for_each(|check| self.blame_check(check));
    }

    fn count_ports(&mut self, host: usize, remarks: &mut PortRemarks) {
        let (layout, spec) = (&self.plan.layout, &self.plan.spec);
        for class in [None].into_iter().chain((0..spec.class.len()).map(Some)) {
            let terms = spec.terms(class);
            let ports =
                layout.ports_of(host).filter(|(rail, _)| layout.rails[*rail].class == class);
            let ports = ports.count();
            // A class that no host has is more likely a mistake than a fault of every host.
            if class.is_some()
                && terms.ports_per_host.is_none()
                && layout.rails.iter().all(|rail| rail.class != class)
            {
                let words = format!("it has no active port in the spec's class {}", terms.devices);
                remarks.problem((host, layout.all_rails()), words);
            }
            let Some(least) = terms.ports_per_host.filter(|&least| ports < least) else { continue };
            if layout.ports_of(host).any(|(_, port)| port.device.is_empty()) {
                let words =
                    format!("the spec counts ports, but {} shows none", self.plan.transport);
                remarks.problem((host, layout.all_rails()), words);
                continue;
            }
            let ports =
                text::join([count(ports, "active port"), terms.devices.to_string()], " among ");
            self.blame
                .add(Subject::Host(host), format!("it has {ports}, and the spec asks for {least}"));
        }
    }

    fn hold_to_spec(
        &mut self,
        (host, rail): (usize, usize),
        port: &Port,
        remarks: &mut PortRemarks,
    ) {
        let (breaches, unknown) = self.plan.terms(rail).hold(port);
        breaches.into_iter().for_each(|words| self.blame.add(Subject::Port(host, rail), words));
        unknown.into_iter().for_each(|words| remarks.problem((host, rail), words));
    }

    /// A check goes to the one port that it concerns, or else to its host.
    fn blame_check(&mut self, check: &Check) {
        let layout = &self.plan.layout;
        let subject = match layout.hosts.iter().position(|name| *name == check.host) {
            Some(host) if check.id == "launch" && self.evidence.lost.contains_key(&host) => return,
            Some(host) => {
                let is_meant = |port: &Port| check.port == Some((port.device.clone(), port.number));
                let port = layout.ports_of(host).find(|(_, port)| is_meant(port));
                port.map_or(Subject::Host(host), |(rail, _)| Subject::Port(host, rail))
            }
            None => Subject::Fabric(layout.all_rails()),
        };
        self.blame.add(subject, text::join([&check.message, &check.remedy], ". "));
    }
}
