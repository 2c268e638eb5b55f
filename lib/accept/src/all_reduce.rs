//! NCCL's all-reduce on all hosts and, if that misses the spec, the search for the slow one.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Entry, Evidence, Plan};

/// An all-reduce on all GPUs of some hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllReduce {
    /// The hosts.
    pub hosts: Vec<usize>,
    /// Its bus bandwidth in GB/s, or what went wrong.
    pub outcome: Result<f64, String>,
}

impl AllReduce {
    pub(crate) fn reaches(&self, least: f64) -> bool {
        self.outcome.as_ref().is_ok_and(|&figure| figure >= least)
    }
}

/// Measures what the spec's `min_nccl_bus_gb_s` needs. `measure` must save the entry that it gives.
pub fn test_all_reduce<E>(
    plan: &Plan,
    evidence: &mut Evidence,
    measure: impl FnMut(&[usize]) -> Result<AllReduce, E>,
) -> Result<(), E> {
    let Some(least) = plan.spec.min_nccl_bus_gb_s else { return Ok(()) };
    let hosts =
        Vec::from_iter((0..plan.layout.hosts.len()).filter(|&host| evidence.is_running(host)));
    let mut search = Search { least, evidence, measure, good: BTreeSet::new() };
    if hosts.is_empty() || search.passes(&hosts)? {
        return Ok(());
    }
    let suspects = search.halve(hosts)?;
    // Of three hosts, a pair that passes shows the third.
    if let [a, b, c] = suspects[..] {
        for pair in [[a, b], [a, c], [b, c]] {
            if search.good.is_empty() {
                search.passes(&pair)?;
            }
        }
    }
    for suspect in suspects {
        if let Some(&partner) = search.good.first().filter(|_| !search.good.contains(&suspect)) {
            search.passes(&[suspect.min(partner), suspect.max(partner)])?;
        }
    }
    Ok(())
}

struct Search<'a, M> {
    least: f64,
    evidence: &'a mut Evidence,
    measure: M,
    /// The hosts of the groups that have passed.
    good: BTreeSet<usize>,
}

impl<E, M: FnMut(&[usize]) -> Result<AllReduce, E>> Search<'_, M> {
    fn passes(&mut self, hosts: &[usize]) -> Result<bool, E> {
        let result = (self.measure)(hosts)?;
        let passes = result.reaches(self.least);
        self.good.extend(hosts.iter().filter(|_| passes));
        self.evidence.add(&Entry::AllReduce(result));
        Ok(passes)
    }

    /// Splits groups that fail, while both halves still cross the network. Returns the hosts of the last.
    fn halve(&mut self, hosts: Vec<usize>) -> Result<Vec<usize>, E> {
        /// If so many groups fail and none passes, no single host is to blame.
        const MOST_FAILING: usize = 8;
        let (mut failing, mut suspects) = (vec![hosts], Vec::new());
        while !failing.is_empty() && (failing.len() < MOST_FAILING || !self.good.is_empty()) {
            for group in std::mem::take(&mut failing) {
                if group.len() < 4 {
                    suspects.extend(group);
                    continue;
                }
                let (first, second) = group.split_at(group.len() / 2);
                for half in [first, second] {
                    failing.extend((!self.passes(half)?).then(|| half.to_vec()));
                }
            }
        }
        Ok(suspects)
    }
}
