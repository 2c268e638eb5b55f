//! Load on all rails at once, with a retest of each link that turns slow or breaks.

use std::time::Duration;

use super::{Backend, Runner};
use crate::matrix::State;
use crate::plan::tournament;
use crate::thresholds::Thresholds;
use crate::{Batch, Entry, Link, Measurement, Metric, Reading, Stage};

/// A pause this long is a link that went down, and not a busy host or a few lost packets.
const SHORTEST_OUTAGE: Duration = Duration::from_secs(2);
/// The load stops during a retest, so an interval is followed by only a few, the worst first.
const RETESTS_PER_INTERVAL: usize = 3;

impl<B: Backend> Runner<'_, B> {
    /// Goes on until each planned link has been loaded, and each host for the whole time.
    pub(super) fn soak(&mut self) -> Result<(), B::Error> {
        let (plan, rails) = (self.plan, 0..self.plan.layout.rails.len());
        if plan.soak.is_zero() {
            return Ok(());
        }
        let thresholds = Vec::from_iter(
            rails.clone().map(|rail| Thresholds::new(plan, self.evidence, rail, Metric::TwoWay)),
        );
        for links in plan.soak_rounds() {
            let is_new =
                |&link: &Link| !self.evidence.soaks.contains_key(&link) && self.can_load(link);
            if links.iter().any(is_new) {
                self.soak_interval(&thresholds, links)?;
            }
        }
        for round in 0.. {
            let running = |rail| {
                let mut hosts = plan.layout.members(rail);
                hosts.retain(|&host| self.evidence.is_running(host));
                Some((rail, hosts)).filter(|(_, hosts)| hosts.len() > 1)
            };
            let members = Vec::from_iter(rails.clone().filter_map(running));
            let mut hosts = members.iter().flat_map(|(_, hosts)| hosts);
            if hosts.all(|&host| self.evidence.soaked[host] >= plan.soak) {
                break;
            }
            let links = members.iter().flat_map(|(rail, hosts)| tournament(*rail, hosts, round));
            self.soak_interval(&thresholds, links.collect())?;
        }
        Ok(())
    }

    /// A link that is known to be dead would cost a time-out in every interval.
    fn can_load(&self, link: Link) -> bool {
        let is_dead = |host| {
            let failed = self.evidence.failed_ports.get(&(host, link.rail));
            failed.is_some_and(|port| port.reading.is_broken())
        };
        let never_worked = self.evidence.cell(Metric::TwoWay, link).state == State::Broken;
        let is_known_dead =
            is_dead(link.from) || is_dead(link.to) || never_worked && self.suspects.explains(link);
        self.evidence.can_measure(link) && !is_known_dead
    }

    /// Full load, then a check of every byte.
    fn soak_interval(
        &mut self,
        thresholds: &[Thresholds],
        mut links: Vec<Link>,
    ) -> Result<(), B::Error> {
        let (plan, start) = (self.plan, self.backend.now());
        let running = (0..plan.layout.hosts.len()).filter(|&host| self.evidence.is_running(host));
        let done = running.map(|host| self.evidence.soaked[host]).min().unwrap_or_default();
        let total = plan.soak.as_secs();
        self.backend.progress("seconds of soak", done.as_secs().min(total), total);

        links.retain(|&link| self.can_load(link));
        let (interval, mut bad) = (plan.soak_interval(), Vec::new());
        for (metric, time) in [(Metric::TwoWay, interval), (Metric::Integrity, interval / 4)] {
            let batch = Batch { time, ..self.batch(metric, Stage::Soak) };
            let mut outages = Vec::new();
            for (link, end) in self.measure(batch, std::mem::take(&mut links))? {
                let Measurement { reading, longest_wait } = end;
                outages.extend(
                    (longest_wait >= SHORTEST_OUTAGE).then_some(Entry::Outage(link, longest_wait)),
                );
                links.extend((!reading.is_broken()).then_some(link));
                // Adapters that share a PCIe link are slower together, and that is no fault.
                let alone = |gbps| gbps / plan.layout.share_with_all_rails(link);
                match reading {
                    Reading::Broken(_) => bad.push((0.0, link, None)),
                    Reading::Bandwidth(gbps)
                        if metric == Metric::TwoWay
                            && !thresholds[link.rail].passes(link, alone(gbps) as f32) =>
                    {
                        bad.push((
                            thresholds[link.rail].share_of_typical(link, alone(gbps)),
                            link,
                            Some(gbps),
                        ));
                    }
                    _ => {}
                }
            }
            self.record(outages)?;
        }
        let mut length = self.since(start);
        // With no link at work, the journal must not fill at the speed of the errors.
        if links.is_empty() {
            std::thread::sleep(plan.duration);
            length += plan.duration;
        }
        self.record(vec![Entry::Soaked(length)])?;

        bad.retain(|&(_, link, _)| !self.suspects.explains(link));
        bad.sort_by(|one, other| one.0.total_cmp(&other.0));
        for (_, link, gbps) in bad.into_iter().take(RETESTS_PER_INTERVAL) {
            self.record(Vec::from_iter(gbps.map(|gbps| Entry::SlowInterval(link, gbps))))?;
            self.retest_in_soak(&thresholds[link.rail], link)?;
        }
        Ok(())
    }

    fn retest_in_soak(&mut self, thresholds: &Thresholds, link: Link) -> Result<(), B::Error> {
        let Some(reading) = self.recheck(thresholds, link)? else { return Ok(()) };
        if !self.find_failed_ports(Metric::TwoWay, link)? {
            self.suspects.add_pair(link);
            let gbps = reading.figure(Metric::TwoWay);
            self.record(Vec::from_iter(gbps.map(|gbps| Entry::SlowAlone(link, gbps))))?;
        }
        Ok(())
    }
}
