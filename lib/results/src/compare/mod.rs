//! Compares two sets of runs, holding false alarms down over the whole report.

mod design;
mod matching;
mod noise;
mod summary;
mod verdict;

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

pub use self::design::Basis;
use self::design::Design;
use self::matching::{Matching, caveat, match_series};
use self::noise::{Budget, Margins, Observed};
use self::verdict::Judge;
pub use self::verdict::{ALLOWANCE, FigureChange, TAIL_ALLOWANCE, Verdict};
use crate::history::{Difference, History, Metric, SeriesId, differences};
use crate::stats::LEAST_POOLED;

/// What a whole report comes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// Nothing regressed.
    #[strum(to_string = "No regression")]
    Pass,
    /// Something regressed.
    Regression,
    /// The data cannot say.
    Undecided,
}

impl Outcome {
    /// A regression that was found stands, whatever else is wrong.
    pub fn of(regressed: usize, problems: &[String]) -> Self {
        match (regressed, problems) {
            (0, []) => Self::Pass,
            (0, _) => Self::Undecided,
            _ => Self::Regression,
        }
    }
}

/// Two sides, compared.
#[derive(Debug, Clone, Serialize)]
pub struct Comparison {
    /// The verdict on the whole.
    pub outcome: Outcome,
    /// That verdict in a sentence.
    pub headline: String,
    /// Why the comparison is not whole. Any of these keeps it from passing.
    pub problems: Vec<String>,
    /// How it was made, and what to keep in mind.
    pub notes: Vec<String>,
    /// The smallest change that matters.
    pub threshold_pct: f64,
    /// Where the estimate of noise comes from.
    pub basis: Basis,
    /// What differs in hosts and options.
    pub differences: Vec<Difference>,
    /// The series that both sides have.
    pub series: Vec<SeriesChange>,
    /// Series that the same plan gave before, and that the new side lacks.
    pub missing: Vec<SeriesId>,
}

/// One series, compared.
#[derive(Debug, Clone, Serialize)]
pub struct SeriesChange {
    /// The series, as the new side has it.
    #[serde(flatten)]
    pub id: SeriesId,
    /// How its definition differs from the baseline's. Empty if it does not.
    pub caveat: String,
    /// Regressed if any figure is; otherwise the first figure's verdict.
    pub verdict: Verdict,
    /// Its figures, the main one first.
    pub figures: Vec<FigureChange>,
}

/// The sides have nothing to compare.
#[derive(Debug, thiserror::Error)]
#[error(
    "the sides have no series in common: the baseline has {base}, the new side {new}. \
     Series match when test, size, ranks and what a sample times agree, and only one fits"
)]
pub struct NothingInCommon {
    base: String,
    new: String,
}

/// One figure of one matched pair of series.
struct Figure<'a> {
    pair: usize,
    id: &'a SeriesId,
    metric: Metric,
    observed: Observed,
}

/// Compares `new` with `base`. Changes below `threshold_pct` percent do not matter.
pub fn compare(
    base: &History,
    new: &History,
    threshold_pct: f64,
) -> Result<Comparison, NothingInCommon> {
    let design = Design::of(base, new);
    let matching = match_series(base, new);
    let figures = observe(&design, &matching, base, new);
    if figures.is_empty() && new.runs.iter().all(|run| run.failure.is_none()) {
        return Err(NothingInCommon { base: summary::contents(base), new: summary::contents(new) });
    }
    let (margins, errors_for_alarm) = margins(&figures);
    let judge = Judge {
        threshold_pct,
        errors_for_alarm,
        noise_known: design.basis != Basis::Allowance,
        identical: figures.iter().all(|figure| figure.observed.change() == 0.0),
    };
    let judged: Vec<_> = figures.iter().zip(margins).collect();
    let series = judged.chunk_by(|a, b| a.0.pair == b.0.pair).map(|of_series| {
        let (old, now) = matching.pairs[of_series[0].0.pair];
        let figures = of_series.iter().map(|(f, m)| judge.figure(f.id, f.metric, &f.observed, *m));
        series_change(&base.series[old], &new.series[now], figures.collect())
    });
    let mut comparison = Comparison {
        outcome: Outcome::Undecided,
        headline: String::new(),
        problems: Vec::new(),
        notes: Vec::new(),
        threshold_pct,
        basis: design.basis,
        differences: differences(&design.runs(0), &design.runs(1)),
        series: series.collect(),
        missing: missing(&matching, base, new),
    };
    comparison.notes =
        summary::notes(&comparison, &design, &matching, [base, new], judge.identical);
    summary::conclude(&mut comparison, [base, new]);
    Ok(comparison)
}

impl Comparison {
    /// How many series have this verdict.
    pub fn count(&self, verdict: Verdict) -> usize {
        self.series.iter().filter(|series| series.verdict == verdict).count()
    }
}

fn observe<'a>(
    design: &Design,
    matching: &Matching,
    base: &History,
    new: &'a History,
) -> Vec<Figure<'a>> {
    let mut figures = Vec::new();
    for (pair, &(old, now)) in matching.pairs.iter().enumerate() {
        let id = &new.series[now];
        // Tools count the bytes of a timed operation in different ways.
        let comparable = id.is_stream() || id.tool == base.series[old].tool;
        let on_both_sides = |metric| {
            let has = |side: usize, series| {
                design.units[side].iter().flatten().any(|run| run.cost(series, metric).is_some())
            };
            has(0, old) && has(1, now) && (comparable || metric != Metric::Bandwidth)
        };
        for metric in Metric::judged(on_both_sides) {
            let observed = Observed::of(&design.units, [old, now], metric);
            figures.extend(observed.map(|observed| Figure { pair, id, metric, observed }));
        }
    }
    figures
}

/// Pools each test's figures over its sizes and pairs, and small tests with each other.
fn margins(figures: &[Figure]) -> (Vec<Margins>, f64) {
    let mut tests = BTreeMap::<_, Vec<usize>>::new();
    for (index, Figure { id, metric, .. }) in figures.iter().enumerate() {
        tests.entry((*metric, Some((&id.test, &id.transport, &id.op)))).or_default().push(index);
    }
    let mut families = BTreeMap::<_, Vec<usize>>::new();
    for ((metric, test), members) in tests {
        let test = test.filter(|_| members.len() >= LEAST_POOLED);
        families.entry((metric, test)).or_default().extend(members);
    }
    let mut budget = Budget::new(figures.len(), families.len());
    let mut margins = BTreeMap::new();
    for members in families.values() {
        let family: Vec<_> = members.iter().map(|index| &figures[*index].observed).collect();
        margins.extend(members.iter().zip(budget.margins(&family)));
    }
    (margins.into_values().collect(), budget.errors_for_alarm())
}

fn series_change(base: &SeriesId, new: &SeriesId, figures: Vec<FigureChange>) -> SeriesChange {
    let regressed = figures.iter().any(|figure| figure.verdict == Verdict::Regressed);
    let verdict = if regressed { Verdict::Regressed } else { figures[0].verdict };
    SeriesChange { id: new.clone(), caveat: caveat(base, new), verdict, figures }
}

/// The baseline's unmatched series that the new side should have had.
fn missing(matching: &Matching, base: &History, new: &History) -> Vec<SeriesId> {
    let plans: HashSet<_> = new.runs.iter().map(|run| &run.setup.plan).collect();
    let tests: HashSet<_> = new.series.iter().map(|id| (&id.tool, &id.test, id.ranks)).collect();
    let a_plan_is_unknown = plans.iter().any(|plan| plan.is_empty());
    let mut expected = HashSet::new();
    for run in &base.runs {
        let plan = &run.setup.plan;
        // Without a plan to go by, a test that is there should have all its sizes.
        let same_test = |series: &usize| {
            let id = &base.series[*series];
            tests.contains(&(&id.tool, &id.test, id.ranks))
        };
        if plan.is_empty() || a_plan_is_unknown {
            expected.extend(run.series().filter(same_test));
        } else if plans.contains(plan) {
            expected.extend(run.series());
        }
    }
    let missing = matching.only_base.iter().filter(|series| expected.contains(*series));
    missing.map(|series| base.series[*series].clone()).collect()
}
