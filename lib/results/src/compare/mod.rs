//! Compares two sets of runs, holding false alarms down over the whole report.

mod design;
mod matching;
pub(crate) mod nightly;
mod noise;
mod regressions;
mod summary;
mod verdict;

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

pub use self::design::Basis;
use self::design::Design;
pub(crate) use self::matching::match_series;
use self::matching::{Matching, caveat};
use self::nightly::Assessed;
use self::noise::{Budget, Margins, Observed};
pub use self::regressions::Regression;
pub(crate) use self::regressions::rebooted;
pub use self::verdict::{ALLOWANCE, FigureChange, SERIOUS, TAIL_ALLOWANCE, Verdict};
use self::verdict::{Judge, Noise};
use crate::baseline::{Baseline, Timeline};
use crate::history::{Difference, Entry, History, Metric, SeriesId, differences};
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
    /// The series that got worse, grouped by host, link or test. The largest group is first.
    pub regressions: Vec<Regression>,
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
    /// If it regressed in a history, the first night of that.
    pub since: Option<String>,
    /// Its figures, the main one first.
    pub figures: Vec<FigureChange>,
}

/// The sides have nothing to compare.
#[derive(Debug, thiserror::Error)]
#[error(
    "the two sides have no series in common. The baseline has {base}. The new side has {new}. \
     Two series match if they have the same test, size, number of ranks and kind of sample, and \
     no other series fits"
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
    secondary: bool,
    observed: Observed,
    /// Present in a history.
    baseline: Option<&'a Baseline>,
}

/// Compares `new` with `base`. Changes below `threshold_pct` percent do not matter.
///
/// If `base` is a history of nights, `new` is judged against its accepted baseline. Otherwise all
/// runs of both sides count. Runs that both sides hold count only as new.
pub fn compare(
    base: &History,
    new: &History,
    threshold_pct: f64,
) -> Result<Comparison, NothingInCommon> {
    if is_history(base, new) {
        let (history, first_new) = base.followed_by(new);
        let timeline = Timeline::new(history, first_new, threshold_pct);
        let assessed = timeline.map(|column| Assessed::of(&timeline, column));
        if base.surrounds(new) || assessed.iter().any(|figure| figure.baseline.is_some()) {
            return Ok(nightly::compare(&timeline, &assessed));
        }
    }
    let mut base = base.clone();
    base.exclude(new);
    compare_sides(&base, new, threshold_pct)
}

/// Whether `new` is the next night of `base`, and not the other side of an experiment.
fn is_history(base: &History, new: &History) -> bool {
    let has_tool = |run: &Entry| base.runs.iter().any(|known| known.setup.tool == run.setup.tool);
    let same_tools = new.runs.iter().all(|run| run.failure.is_some() || has_tool(run));
    let has_decisions = base.decisions.iter().next().is_some();
    same_tools
        && (base.surrounds(new) || has_decisions || (base.commands() > 1 && new.commands() == 1))
}

fn compare_sides(
    base: &History,
    new: &History,
    threshold_pct: f64,
) -> Result<Comparison, NothingInCommon> {
    let design = Design::of(base, new);
    let present = [base, new].map(|side| side.runs.iter().flat_map(Entry::series).collect());
    let matching = match_series([&base.series, &new.series], present);
    let figures = observe(&design, &matching, [base, new]);
    let is_whole = |run: &Entry| run.failure.is_none() && run.oversubscribed.is_empty();
    let base_is_trusted = base.runs.iter().all(|run| run.oversubscribed.is_empty());
    if figures.is_empty()
        && new.runs.iter().all(is_whole)
        && (matching.pairs.is_empty() || base_is_trusted)
    {
        return Err(NothingInCommon { base: summary::contents(base), new: summary::contents(new) });
    }
    let noise = if design.basis == Basis::Allowance { Noise::Unknown } else { Noise::BetweenRuns };
    let mut judged = judge(&figures, noise, threshold_pct).into_iter();
    let series = figures.chunk_by(|a, b| a.pair == b.pair).map(|of_series| {
        let (old, now) = matching.pairs[of_series[0].pair];
        let (old, now) = (&base.series[old], &new.series[now]);
        SeriesChange::new(
            now.clone(),
            caveat(old, now),
            judged.by_ref().take(of_series.len()).collect(),
        )
    });
    let mut comparison = Comparison::new(design.basis, threshold_pct, series.collect());
    comparison.differences = differences(&design.runs(0), &design.runs(1));
    comparison.missing = missing(&matching, base, new);
    comparison.regressions = regressions::group(&comparison.series, &[]);
    summary::conclude_sides(&mut comparison, &design, &matching, [base, new]);
    Ok(comparison)
}

impl Comparison {
    fn new(basis: Basis, threshold_pct: f64, series: Vec<SeriesChange>) -> Self {
        Self {
            outcome: Outcome::Undecided,
            headline: String::new(),
            problems: Vec::new(),
            notes: Vec::new(),
            threshold_pct,
            basis,
            regressions: Vec::new(),
            differences: Vec::new(),
            series,
            missing: Vec::new(),
        }
    }

    /// How many series have this verdict.
    pub fn count(&self, verdict: Verdict) -> usize {
        self.series.iter().filter(|series| series.verdict == verdict).count()
    }
}

impl SeriesChange {
    fn new(id: SeriesId, caveat: String, figures: Vec<FigureChange>) -> Self {
        let regressed = figures.iter().any(|figure| figure.verdict == Verdict::Regressed);
        let verdict = if regressed { Verdict::Regressed } else { figures[0].verdict };
        Self { id, caveat, verdict, since: None, figures }
    }

    /// The position of the figure that regressed most, if any did.
    pub fn worst_figure(&self) -> Option<usize> {
        let regressed =
            (0..self.figures.len()).filter(|at| self.figures[*at].verdict == Verdict::Regressed);
        regressed.max_by(|a, b| self.figures[*a].severity_cmp(&self.figures[*b]))
    }
}

fn observe<'a>(design: &Design, matching: &Matching, sides: [&'a History; 2]) -> Vec<Figure<'a>> {
    let mut figures = Vec::new();
    for (pair, &(old, now)) in matching.pairs.iter().enumerate() {
        let ids = [&sides[0].series[old], &sides[1].series[now]];
        let id = ids[1];
        // Tools count the bytes of a timed operation in different ways.
        let comparable = id.is_stream() || id.tool == ids[0].tool;
        let cost = |side: usize, run: &Entry, metric| {
            run.cost([old, now][side], metric).filter(|_| run.trusts(ids[side]))
        };
        let on_both_sides = |metric| {
            let has = |side: usize| {
                design.units[side].iter().flatten().any(|run| cost(side, run, metric).is_some())
            };
            has(0) && has(1) && (comparable || metric != Metric::Bandwidth)
        };
        for (metric, secondary) in Metric::judged(on_both_sides) {
            let observed = Observed::of(&design.units, |side, run| cost(side, run, metric));
            figures.extend(observed.map(|observed| Figure {
                pair,
                id,
                metric,
                secondary,
                observed,
                baseline: None,
            }));
        }
    }
    figures
}

fn judge(figures: &[Figure], noise: Noise, threshold_pct: f64) -> Vec<FigureChange> {
    let (margins, errors_for_alarm) = margins(figures);
    let all = Vec::from_iter(figures.iter().zip(margins));
    let judge = Judge::new(&all, errors_for_alarm, noise, threshold_pct);
    all.into_iter().map(|(figure, margins)| judge.figure(figure, margins)).collect()
}

/// Pools each test's figures over its sizes and pairs, and small tests with each other.
fn margins(figures: &[Figure]) -> (Vec<Margins>, f64) {
    let mut tests = BTreeMap::<_, Vec<usize>>::new();
    for (index, Figure { id, metric, secondary, .. }) in figures.iter().enumerate() {
        let test = Some((&id.test, &id.transport, &id.op));
        tests.entry((*secondary, *metric, test)).or_default().push(index);
    }
    let mut families = BTreeMap::<_, Vec<usize>>::new();
    for ((secondary, metric, test), members) in tests {
        let test = test.filter(|_| members.len() >= LEAST_POOLED);
        families.entry((secondary, metric, test)).or_default().extend(members);
    }
    // Secondary figures need so large a change that they add little chance of a false alarm.
    let primary = figures.iter().filter(|figure| !figure.secondary).count();
    let mut budget =
        Budget::new(primary, families.keys().filter(|(secondary, ..)| !secondary).count());
    let mut margins = BTreeMap::new();
    for members in families.values() {
        let family: Vec<_> = members.iter().map(|index| &figures[*index].observed).collect();
        margins.extend(members.iter().zip(budget.margins(&family)));
    }
    (margins.into_values().collect(), budget.errors_for_alarm())
}

/// The baseline's unmatched series that the new side should have had.
fn missing(matching: &Matching, base: &History, new: &History) -> Vec<SeriesId> {
    let plans: HashSet<_> = new.runs.iter().map(|run| run.setup.plan).collect();
    let tests: HashSet<_> = new.series.iter().map(|id| (&id.tool, &id.test, id.ranks)).collect();
    let a_plan_is_unknown = plans.contains(&None);
    let mut expected = HashSet::new();
    for run in &base.runs {
        let plan = &run.setup.plan;
        // Without a plan to go by, a test that is there should have all its sizes.
        let same_test = |series: &usize| {
            let id = &base.series[*series];
            tests.contains(&(&id.tool, &id.test, id.ranks))
        };
        if plan.is_none() || a_plan_is_unknown {
            expected.extend(run.series().filter(same_test));
        } else if plans.contains(plan) {
            expected.extend(run.series());
        }
    }
    let missing = matching.only_base.iter().filter(|series| expected.contains(*series));
    missing.map(|series| base.series[*series].clone()).collect()
}
