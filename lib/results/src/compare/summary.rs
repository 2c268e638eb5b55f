//! A comparison's outcome and notes, in words.

use indexmap::IndexSet;

use super::design::Design;
use super::matching::Matching;
use super::{ALLOWANCE, Basis, Comparison, Outcome, TAIL_ALLOWANCE, Verdict};
use crate::history::{Entry, History, SeriesId};
use crate::text::{count, join, some_of};

/// Sets the problems, the outcome and the headline.
pub(super) fn conclude(comparison: &mut Comparison, [base, new]: [&History; 2]) {
    let mut problems: Vec<String> = new.runs.iter().filter_map(Entry::problem).collect();
    if base.only_surrounds(new) {
        problems.push(format!(
            "there is no baseline: {} holds only the new runs. Keep that folder for the next night",
            base.root.display()
        ));
    }
    if !comparison.missing.is_empty() {
        let names = some_of(comparison.missing.iter().map(SeriesId::name), 3);
        let missing = comparison.missing.len();
        problems
            .push(format!("the new side lacks {missing} series that the baseline has: {names}"));
    }
    if 2 * comparison.count(Verdict::Inconclusive) > comparison.series.len() {
        problems.push(format!(
            "most series are inconclusive: the runs cannot show a change of {}%",
            comparison.threshold_pct
        ));
    }
    let outcome = Outcome::of(comparison.count(Verdict::Regressed), &problems);
    let verdicts =
        [Verdict::Regressed, Verdict::Improved, Verdict::Unchanged, Verdict::Inconclusive];
    let counts =
        join(verdicts.map(|verdict| format!("{} {verdict}", comparison.count(verdict))), ", ");
    comparison.headline = format!("{outcome}: of {} series, {counts}", comparison.series.len());
    comparison.outcome = outcome;
    comparison.problems = problems;
}

pub(super) fn notes(
    comparison: &Comparison,
    design: &Design,
    matching: &Matching,
    [base, new]: [&History; 2],
    identical: bool,
) -> Vec<String> {
    let mut notes = IndexSet::new();
    if identical && !comparison.series.is_empty() {
        notes.insert("both sides hold the very same figures".to_owned());
    } else {
        notes.insert(noise(design));
    }
    notes.extend(repeats(comparison));
    if design.unused > 0 {
        notes.insert(format!(
            "the baseline has too few boots to tell their noise, so only its runs from the new \
             side's boot were used; {} set aside",
            count(design.unused, "run")
        ));
    }
    for series in comparison.series.iter().filter(|series| !series.caveat.is_empty()) {
        notes.insert(format!(
            "{} is not defined alike on both sides: {}",
            series.id.test, series.caveat
        ));
    }
    let sides = [("baseline", base, &matching.only_base), ("new side", new, &matching.only_new)];
    for (name, history, unmatched) in sides {
        if !unmatched.is_empty() {
            let tests = describe(unmatched.iter().map(|series| &history.series[*series]));
            notes.insert(format!("{} series of the {name} had no match: {tests}", unmatched.len()));
        }
        notes.extend(history.notes.iter().cloned());
        let warnings = history.runs.iter().flat_map(|run| &run.warnings);
        notes.extend(
            warnings.collect::<IndexSet<_>>().iter().take(5).map(|w| format!("{name}: {w}")),
        );
    }
    let incomplete = base.runs.iter().filter(|run| run.failure.is_some()).count();
    if incomplete > 0 {
        notes.insert(format!(
            "the baseline has {}; whole rows were used",
            count(incomplete, "incomplete run")
        ));
    }
    notes.into_iter().collect()
}

fn noise(design: &Design) -> String {
    let [base, new] = design.units.each_ref().map(Vec::len);
    match design.basis {
        Basis::Boots => format!("noise is the spread between boots or logs: {base} against {new}"),
        Basis::Batches => {
            format!("noise is the spread between commands in one boot: {base} against {new}")
        }
        Basis::Runs => {
            format!("noise is the spread between runs in one boot: {base} against {new}")
        }
        Basis::Allowance => format!(
            "noise cannot be estimated from {}, so only a change beyond {ALLOWANCE} times \
             (p99: {TAIL_ALLOWANCE} times) gets a verdict",
            if base + new > 2 { "one boot a side" } else { "one run a side" }
        ),
    }
}

fn repeats(comparison: &Comparison) -> Option<String> {
    let open = comparison.series.iter().filter(|series| series.verdict == Verdict::Inconclusive);
    let mut needed: Vec<u64> = open.filter_map(|series| series.figures[0].repeats_needed).collect();
    needed.sort_unstable();
    let (half, all) = (*needed.get(needed.len() / 2)?, *needed.last()?);
    let unit = match comparison.basis {
        Basis::Runs => "repeats",
        Basis::Batches => "separately started runs",
        Basis::Boots => "boots or logs",
        Basis::Allowance => {
            return Some(format!(
                "to settle the {} inconclusive series, start with {all} repeats a side \
                 (--repeat {all}) within one boot, or {all} boots or logs a side",
                needed.len()
            ));
        }
    };
    let count = needed.len();
    Some(if half < all {
        format!(
            "about {half} {unit} a side would settle half of the {count} inconclusive series, and {all} the rest"
        )
    } else {
        format!("about {all} {unit} a side would settle the {count} inconclusive series")
    })
}

pub(super) fn contents(history: &History) -> String {
    if history.series.is_empty() { "no rows".into() } else { describe(history.series.iter()) }
}

fn describe<'a>(series: impl Iterator<Item = &'a SeriesId>) -> String {
    let tests = series.map(|id| match id.sample {
        Some(sample) if !id.is_stream() => format!("{} ({})", id.title(), sample.describe()),
        _ => id.title(),
    });
    crate::text::printable(&some_of(tests.collect::<IndexSet<_>>(), 3))
}
