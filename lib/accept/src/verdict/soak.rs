//! What the soak says, and whether it was complete.

use fabbench_report::Sheet;
use fabbench_results::text::{self, count, figure};

use super::{Analysis, MOST_LISTED};
use crate::evidence::Incidents;
use crate::{Link, Metric};

impl Analysis<'_> {
    pub(super) fn judge_soak(&mut self) {
        let (plan, evidence) = (self.plan, self.evidence);
        for (incidents, what) in [
            (&evidence.flaps, "it failed during the soak"),
            (&evidence.slow_alone, "it turned slow during the soak, and was still slow alone,"),
        ] {
            let links = incidents.keys().copied().filter(|&link| self.is_unexplained(link));
            self.blame_incidents(incidents, links.collect(), false, what);
        }

        let is_unloaded =
            |&link: &Link| !evidence.soaks.contains_key(&link) && self.is_unexplained(link);
        let unloaded = Vec::from_iter(plan.soak_rounds().into_iter().flatten().filter(is_unloaded));
        let short = (0..plan.layout.hosts.len())
            .filter(|host| evidence.soaked[*host] < plan.soak && !evidence.lost.contains_key(host));
        let short = Vec::from_iter(short);
        if let Some(least) = short.iter().map(|&host| evidence.soaked[host]).min() {
            let (done, asked) = (least.as_secs(), humantime::format_duration(plan.soak));
            let hosts = text::some_of(short.iter().map(|&host| &plan.layout.hosts[host]), 4);
            self.problems.push(format!("the soak ended after {done}s of {asked} on {hosts}"));
        } else if let Some(&link) = unloaded.first() {
            let (links, link) = (count(unloaded.len(), "link"), self.link_name(link, false));
            self.problems.push(format!("the soak did not load {links}, such as {link}"));
        }
        self.untested.extend(unloaded);

        let worst = evidence.soaks.iter().filter_map(|(&link, soak)| Some((link, soak.worst?)));
        if let Some((link, (gbps, time))) = worst.min_by(|a, b| a.1.0.total_cmp(&b.1.0)) {
            self.notes.push(format!(
                "the soak loaded {}; its worst interval was {} two-way, between {} {}",
                count(evidence.soaks.len(), "link"),
                Metric::TwoWay.show(gbps),
                self.link_name(link, false),
                self.when(time),
            ));
        }
    }

    /// Every link of the soak, those with the worst interval first.
    pub(super) fn soak_links(&self) -> Sheet {
        let mut links = Vec::from_iter(&self.evidence.soaks);
        let worst = |soak: &crate::evidence::Soak| soak.worst.map_or(0.0, |(gbps, _)| gbps);
        links.sort_by(|one, other| worst(one.1).total_cmp(&worst(other.1)));
        let times = |incidents: &Incidents, link: Link| {
            let both = [link, link.reversed()].into_iter().filter_map(|link| incidents.get(&link));
            both.map(|incident| incident.count).sum::<u64>().to_string()
        };
        let rows = links.into_iter().take(MOST_LISTED).map(|(&link, soak)| {
            vec![
                self.link_name(link, false),
                soak.intervals.to_string(),
                figure(worst(soak)),
                figure(soak.sum / soak.intervals.max(1) as f64),
                times(&self.evidence.flaps, link),
                times(&self.evidence.corruptions, link),
                soak.worst.map(|(_, time)| time.to_string()).unwrap_or_default(),
            ]
        });
        let headings =
            vec!["link", "intervals", "worst Gb/s", "mean Gb/s", "flaps", "corrupted", "worst at"];
        Sheet { headings, figures: 1..6, rows: rows.collect() }
    }

    pub(super) fn bad_intervals(&self) -> Sheet {
        let intervals = self.evidence.bad_intervals.iter();
        let rows = intervals.map(|(time, link, what)| {
            vec![time.to_string(), self.link_name(*link, false), what.clone()]
        });
        Sheet {
            headings: vec!["ended", "link", "what happened"],
            figures: 0..0,
            rows: rows.collect(),
        }
    }
}
