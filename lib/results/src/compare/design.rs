//! Decides which runs count as independent of each other.

use indexmap::IndexMap;
use serde::Serialize;

use crate::history::{Entry, History};

/// With fewer degrees of freedom than these, the next finer grouping tells more.
const LEAST_BATCH_FREEDOM: usize = 6;
const LEAST_BOOT_FREEDOM: usize = 3;

/// Where the estimate of noise comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// The spread between the good nights of a history.
    Nights,
    /// The spread between boots. A log or a bare CSV file counts as one.
    Boots,
    /// The spread between separately started commands, all in one boot.
    Batches,
    /// The spread between runs, all in one boot.
    Runs,
    /// Nothing tells the noise that separates the sides.
    Allowance,
}

/// Runs that share their noise, and so count once.
pub(super) type Unit<'a> = Vec<&'a Entry>;

pub(super) struct Design<'a> {
    pub basis: Basis,
    /// The baseline's units, then the new side's.
    pub units: [Vec<Unit<'a>>; 2],
    /// Baseline runs from other boots that were set aside.
    pub unused: usize,
}

impl<'a> Design<'a> {
    pub fn of(base: &'a History, new: &'a History) -> Self {
        let mut sides: [Unit; 2] = [base, new].map(|side| side.runs.iter().collect());
        let boots = group(&sides, |run| run.boot);
        let shares_boot = |run: &&Entry| boots[1].len() == 1 && run.boot == boots[1][0][0].boot;
        let same_boot = freedom(&boots) < LEAST_BOOT_FREEDOM && sides[0].iter().any(shares_boot);
        if !same_boot && freedom(&boots) > 0 {
            return Self { basis: Basis::Boots, units: boots, unused: 0 };
        }
        sides[0].retain(|run| !same_boot || shares_boot(run));
        let unused = base.runs.len() - sides[0].len();
        let batches = group(&sides, |run| run.batch);
        let (basis, units) = match freedom(&batches) {
            LEAST_BATCH_FREEDOM.. => (Basis::Batches, batches),
            _ => (Basis::Runs, sides.map(|runs| runs.into_iter().map(|run| vec![run]).collect())),
        };
        let known = same_boot && freedom(&units) > 0;
        Self { basis: if known { basis } else { Basis::Allowance }, units, unused }
    }

    pub fn runs(&self, side: usize) -> Unit<'a> {
        self.units[side].concat()
    }
}

fn group<'a>(sides: &[Unit<'a>; 2], key: fn(&Entry) -> u64) -> [Vec<Unit<'a>>; 2] {
    sides.each_ref().map(|runs| {
        let mut groups = IndexMap::<u64, Unit>::new();
        runs.iter().for_each(|run| groups.entry(key(run)).or_default().push(run));
        groups.into_values().collect()
    })
}

fn freedom(units: &[Vec<Unit>; 2]) -> usize {
    (units[0].len() + units[1].len()).saturating_sub(2)
}
