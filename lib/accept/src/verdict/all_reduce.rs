//! What NCCL's all-reduce says about the hosts.

use std::collections::BTreeSet;

use fabbench_results::text::{count, figure, some_of};

use super::Analysis;
use super::findings::Subject;
use crate::AllReduce;

impl Analysis<'_> {
    pub(super) fn judge_all_reduce(&mut self) {
        let (layout, all) = (&self.plan.layout, &self.evidence.all_reduces);
        let Some(least) = self.plan.spec.min_nccl_bus_gb_s else { return };
        let Some(whole) = all.first() else {
            return self
                .problems
                .push("NCCL's all-reduce, which the spec demands, was not measured".into());
        };
        let hosts = count(whole.hosts.len(), "host");
        if whole.hosts.len() < layout.hosts.len() {
            self.problems.push(format!(
                "NCCL's all-reduce ran on only {hosts}. To measure it on all, use --resume on this run"
            ));
        }
        let earlier = self.evidence.failed_all_reduces.iter().min_by_key(|one| one.hosts.len());
        if let Some(AllReduce { hosts, outcome: Err(why) }) = earlier {
            let names = some_of(hosts.iter().map(|&host| &layout.hosts[host]), 4);
            self.problems.push(format!(
                "NCCL's all-reduce failed earlier on {names} ({why}). After a repair, use --retest"
            ));
        }
        if whole.reaches(least) {
            return;
        }
        let show = |one: &AllReduce| match &one.outcome {
            Ok(bus) => format!("reaches {} GB/s of bus bandwidth", figure(*bus)),
            Err(why) => format!("fails ({why})"),
        };
        let missed = format!(
            "NCCL's all-reduce on {hosts} {}, and the spec demands {} GB/s",
            show(whole),
            figure(least)
        );
        let passed = all.iter().filter(|one| one.reaches(least));
        let good = BTreeSet::from_iter(passed.flat_map(|one| &one.hosts));
        let with_good_partner = |one: &AllReduce| match one.hosts[..] {
            [a, b] if good.contains(&a) != good.contains(&b) => {
                Some(if good.contains(&a) { (b, a) } else { (a, b) })
            }
            _ => None,
        };
        let mut blamed = BTreeSet::new();
        for (one, (host, partner)) in
            all.iter().filter_map(|one| Some((one, with_good_partner(one)?)))
        {
            if blamed.insert(host) {
                let partner = &layout.hosts[partner];
                let words =
                    format!("{missed}; with {partner}, which passes with others, it {}", show(one));
                self.blame.add(Subject::Host(host), words);
            }
        }
        match whole.hosts[..] {
            [host] => self.blame.add(Subject::Host(host), missed),
            _ if blamed.is_empty() => {
                let smaller =
                    if good.is_empty() { "no group of them passes" } else { "smaller groups pass" };
                self.blame.add(Subject::Fabric(layout.all_rails()), format!("{missed}; {smaller}"));
            }
            _ => {}
        }
    }

    /// A row for the table of figures.
    pub(super) fn all_reduce_figure(&self) -> Option<Vec<String>> {
        let bus = figure(*self.evidence.all_reduces.first()?.outcome.as_ref().ok()?);
        Some(
            ["NCCL all-reduce, bus bandwidth", "", "GB/s", "", &bus, &bus, &bus]
                .map(str::to_owned)
                .into(),
        )
    }
}
