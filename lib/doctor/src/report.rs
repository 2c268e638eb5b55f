//! All checks together: the verdict, and the table for people.

use std::fmt;

use fabbench_results::text::{printable, some_of};
use itertools::Itertools;
use serde::Serialize;

use crate::{Check, Status};

/// Without these, nothing shows that the fabric works.
const ESSENTIAL: [&str; 8] =
    ["hardware", "port-state", "memlock", "discovery", "loopback", "reach", "gpus", "explain"];
/// More variants of one passed check than this are shown as one.
const MOST_VARIANTS: usize = 8;

/// What the checks add up to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Nothing failed, and every check that matters ran.
    Pass,
    /// Nothing failed, but a check that matters could not run.
    Incomplete,
    /// At least one check failed.
    Fail,
}

/// A doctor's report. It serialises to the JSON format and displays as the table.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// What the checks add up to.
    pub verdict: Verdict,
    /// Each host's checks from the bottom of the stack up, then those across hosts.
    pub checks: Vec<Check>,
}

impl Report {
    /// Adds the checks up.
    pub fn new(checks: Vec<Check>) -> Self {
        let verdict = if checks.iter().any(|check| check.status == Status::Fail) {
            Verdict::Fail
        } else if essential_skips(&checks).next().is_some() {
            Verdict::Incomplete
        } else {
            Verdict::Pass
        };
        Self { verdict, checks }
    }

    fn summary(&self) -> String {
        let count = |status| self.checks.iter().filter(|check| check.status == status).count();
        let [passed, skipped, warned, failed] =
            [Status::Pass, Status::Skip, Status::Warn, Status::Fail].map(count);
        let unchecked = essential_skips(&self.checks).join(", ");
        let headline = match self.verdict {
            Verdict::Fail => "Faults found".to_owned(),
            Verdict::Incomplete => format!("Not proven ({unchecked} could not be checked)"),
            Verdict::Pass if warned > 0 => "See the warnings".to_owned(),
            Verdict::Pass if skipped > 0 => "No fault found by the checks that ran".to_owned(),
            Verdict::Pass => "No fault found".to_owned(),
        };
        format!("{headline}: {failed} failed, {warned} warned, {skipped} skipped, {passed} passed.")
    }

    /// Equal checks of different hosts as one, passes first so that findings end up in view.
    fn groups(&self) -> Vec<(&Check, Vec<&str>)> {
        let passes = self.checks.iter().filter(|check| check.status == Status::Pass);
        let variants = passes.unique_by(|check| (&check.id, &check.message)).counts_by(|c| &c.id);
        let many_hosts = self.hosts().count() > MOST_VARIANTS;
        let key = |check: &'_ Check| {
            let merged =
                check.status == Status::Pass && many_hosts && variants[&check.id] > MOST_VARIANTS;
            (check.status, check.id.clone(), (!merged).then(|| check.message.clone()))
        };
        let groups = self.checks.iter().enumerate().into_group_map_by(|(_, check)| key(check));
        let ordered = groups.into_values().sorted_by_key(|group| (group[0].1.status, group[0].0));
        ordered
            .map(|group| (group[0].1, group.iter().map(|(_, c)| &*c.host).unique().collect()))
            .collect()
    }

    fn hosts(&self) -> impl Iterator<Item = &str> {
        self.checks
            .iter()
            .map(|check| &*check.host)
            .filter(|host| *host != Check::ALL_HOSTS)
            .unique()
    }

    /// The report of hosts that have no RDMA hardware and no other finding is that sentence alone.
    fn only_lacks_hardware(&self) -> Option<&Check> {
        let mut notable = self.checks.iter().filter(|check| check.is_finding());
        let lacks = |check: &Check| check.id == "hardware" && check.status == Status::Warn;
        (self.verdict == Verdict::Pass && notable.clone().all(lacks))
            .then(|| notable.next())
            .flatten()
    }
}

fn essential_skips(checks: &[Check]) -> impl Iterator<Item = &str> {
    let skipped = checks.iter().filter(|check| check.status == Status::Skip);
    skipped.map(|check| &*check.id).filter(|id| ESSENTIAL.contains(id)).unique()
}

/// A few names in full, or the first of many.
pub(crate) fn host_list(names: &[&str]) -> String {
    some_of(names, if names.len() > 4 { 3 } else { 4 })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let hosts = self.hosts().collect_vec();
        if let Some(check) = self.only_lacks_hardware() {
            let check = Check { host: host_list(&hosts), ..check.clone() };
            return writeln!(f, "{}", printable(&check.to_string()));
        }
        if !hosts.is_empty() {
            writeln!(f, "Hosts checked: {}\n", printable(&host_list(&hosts)))?;
        }
        for (check, on) in self.groups() {
            let status = ["pass", "skip", "WARN", "FAIL"][check.status as usize];
            let place = match on.len() {
                _ if hosts.len() == 1 || on == [Check::ALL_HOSTS] => String::new(),
                count if count == hosts.len() => "[all] ".to_owned(),
                _ if check.is_finding() => format!("[{}] ", on.join(", ")),
                _ => format!("[{}] ", host_list(&on)),
            };
            writeln!(f, "{status}  {:14}  {}", check.id, printable(&(place + &check.message)))?;
            if !check.remedy.is_empty() {
                writeln!(f, "{:22}-> {}", "", printable(&check.remedy))?;
            }
        }
        writeln!(f, "\n{}", self.summary())
    }
}
