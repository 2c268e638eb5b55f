//! A comparison's outcome, problems and notes, in words.

use indexmap::{IndexMap, IndexSet};

use super::design::Design;
use super::matching::Matching;
use super::nightly::Assessed;
use super::verdict::knows_noise;
use super::{
    ALLOWANCE, Basis, Comparison, Outcome, SERIOUS, SeriesChange, TAIL_ALLOWANCE, Verdict,
};
use crate::baseline::Timeline;
use crate::history::{Entry, History, SeriesId, changed_defaults};
use crate::stats::median;
use crate::text::{count, join, printable, some_of};

const MOST_WARNINGS: usize = 5;

/// Concludes a comparison of two sides.
pub(super) fn conclude_sides(
    comparison: &mut Comparison,
    design: &Design,
    matching: &Matching,
    [base, new]: [&History; 2],
) {
    let mut problems = problems(comparison, new, &Vec::from_iter(&new.runs));
    if problems.is_empty() && comparison.series.len() < matching.pairs.len() {
        problems.extend(untrusted(base, &Vec::from_iter(&base.runs)));
    }
    if 2 * comparison.count(Verdict::Inconclusive) > comparison.series.len() {
        problems.push(format!(
            "most series are inconclusive: these runs cannot show a change as small as {}%",
            comparison.threshold_pct
        ));
    }

    let mut notes = IndexSet::new();
    notes.extend(defaults(comparison));
    let figures = || comparison.series.iter().flat_map(|series| &series.figures);
    notes.insert(match figures().next().is_some() && figures().all(|of| of.base == of.new) {
        true => "both sides hold the very same figures".to_owned(),
        false => noise(design),
    });
    notes.extend(repeats(comparison));
    if design.unused > 0 {
        notes.insert(format!(
            "only runs from the new side's boot were compared, because there are too few boots to \
             know how much boots differ. That leaves out {} of the baseline",
            count(design.unused, "run")
        ));
    }
    notes.extend(caveats(&comparison.series));
    let sides = [("baseline", base, &matching.only_base), ("new side", new, &matching.only_new)];
    for (name, history, unmatched) in sides {
        if !unmatched.is_empty() {
            let tests = describe(unmatched.iter().map(|series| &history.series[*series]));
            notes.insert(format!("{} series of the {name} had no match: {tests}", unmatched.len()));
        }
        notes.extend(history.notes.iter().cloned());
        notes.extend(warnings(history.runs.iter()).map(|w| format!("the {name} warns: {w}")));
    }
    notes.extend(incomplete(base.runs.iter(), base));

    let verdicts =
        [Verdict::Regressed, Verdict::Improved, Verdict::Unchanged, Verdict::Inconclusive];
    let counts =
        join(verdicts.map(|verdict| format!("{} {verdict}", comparison.count(verdict))), ", ");
    comparison.outcome = Outcome::of(comparison.count(Verdict::Regressed), &problems);
    comparison.headline =
        format!("{}: of {} series, {counts}", comparison.outcome, comparison.series.len());
    (comparison.problems, comparison.notes) = (problems, notes.into_iter().collect());
}

/// Concludes the comparison of a history's latest runs with its baseline.
pub(super) fn conclude_nights(
    comparison: &mut Comparison,
    timeline: &Timeline,
    assessed: &[Assessed],
) {
    let (history, latest) = (&timeline.history, Vec::from_iter(timeline.latest_runs()));
    let mut problems = problems(comparison, history, &latest);
    problems.extend(dated_ahead(history, &latest));
    let of_series =
        Vec::from_iter(assessed.chunk_by(|a, b| a.series == b.series).map(|all| &all[0]));
    let baselines = Vec::from_iter(of_series.iter().filter_map(|main| main.baseline.as_ref()));
    let new = Vec::from_iter(of_series.iter().filter(|main| main.baseline.is_none()));
    let mut notes = IndexSet::new();
    notes.extend(defaults(comparison));
    if comparison.series.is_empty() && (problems.is_empty() || !new.is_empty()) {
        problems.push(format!(
            "there is no baseline yet: {} has no earlier night of these series. The next night will \
             be judged against this one",
            history.root.display()
        ));
    } else if !new.is_empty() {
        let tests = describe(new.iter().map(|main| &history.series[main.series]));
        notes.insert(format!("{} series are new, and have no baseline yet: {tests}", new.len()));
    }

    let mains = || comparison.series.iter().map(|series| &series.figures[0]);
    let alarm = median(mains().map(|main| main.alarm_pct.abs()));
    if 2 * baselines.iter().filter(|baseline| knows_noise(baseline)).count() > baselines.len() {
        let may_be_serious = mains().filter(|main| {
            let slowdown = |pct: &f64| main.metric.cost(1.0 + pct / 100.0).exp();
            let least = SERIOUS.max(1.0 + comparison.threshold_pct / 100.0);
            main.verdict == Verdict::Inconclusive
                && main.interval_pct.iter().flatten().map(slowdown).any(|by| by >= least)
        });
        if 2 * may_be_serious.count() > comparison.series.len() {
            problems.push(
                "the nights differ too much to rule out a large slowdown in most series. Use idle \
                 hosts, or measure more with --repeat"
                    .to_owned(),
            );
        }
    }
    if !baselines.is_empty() {
        let nights = median(baselines.iter().map(|baseline| baseline.nights as f64)) as usize;
        let from = median(baselines.iter().map(|baseline| baseline.from_night as f64)) as usize;
        notes.insert(format!(
            "the baseline is {} from {} on. A change on a single night counts from about {alarm:.0}%",
            count(nights, "good night"),
            timeline.nights[from].title(),
        ));
    }
    // A changed definition is worth a note on its first night, and while it may explain a regression.
    let is_recent = |series: &&SeriesChange| {
        series.verdict != Verdict::Unchanged || !comparison.differences.is_empty()
    };
    notes.extend(caveats(comparison.series.iter().filter(is_recent)));
    notes.extend(
        warnings(latest.iter().copied()).map(|warning| format!("the run warns: {warning}")),
    );
    notes.extend(history.notes.iter().cloned());
    let is_earlier = |run: &&Entry| !latest.iter().any(|new| std::ptr::eq(*new, *run));
    notes.extend(incomplete(history.runs.iter().filter(is_earlier), history));

    let (all, regressed) = (comparison.series.len(), comparison.count(Verdict::Regressed));
    let lost = IndexSet::<&String>::from_iter(latest.iter().flat_map(|run| &run.lost_hosts));
    let slow =
        Vec::from_iter(comparison.regressions.iter().filter_map(|found| found.host.as_ref()));
    comparison.outcome = Outcome::of(regressed, &problems);
    let verdict = match comparison.outcome {
        Outcome::Regression => {
            let verb = if regressed == 1 { "is" } else { "are" };
            let hosts =
                if slow.len() > 1 { format!(", on {} hosts", slow.len()) } else { String::new() };
            format!("Regression: {regressed} of {all} series {verb} worse than the baseline{hosts}")
        }
        Outcome::Pass => {
            format!("No regression in {all} series over {}", count(timeline.nights.len(), "night"))
        }
        Outcome::Undecided if latest.iter().any(|run| run.failure.is_some()) => match all {
            0 => "Incomplete: nothing could be judged".to_owned(),
            _ => format!("Incomplete: no regression in the {all} series that were measured"),
        },
        Outcome::Undecided => {
            "Undecided: no regression was found, but this night does not pass".to_owned()
        }
    };
    let lost =
        (!lost.is_empty()).then(|| format!("{} could not be measured", count(lost.len(), "host")));
    let improved = Some(comparison.count(Verdict::Improved)).filter(|improved| *improved > 0);
    let improved = improved.map(|improved| format!("{improved} improved"));
    comparison.headline = join([Some(verdict), lost, improved].into_iter().flatten(), "; ");
    (comparison.problems, comparison.notes) = (problems, notes.into_iter().collect());
}

/// What keeps any kind of comparison from passing.
fn problems(comparison: &Comparison, history: &History, new: &[&Entry]) -> Vec<String> {
    let mut failures = IndexMap::new();
    for run in new.iter().filter(|run| run.failure.is_some()) {
        failures.entry(&run.failure).or_insert_with(|| run.problem());
    }
    let mut problems = Vec::from_iter(failures.into_values().flatten());
    if problems.is_empty() && !comparison.missing.is_empty() {
        let names = some_of(comparison.missing.iter().map(SeriesId::name), 3);
        let missing = comparison.missing.len();
        problems.push(format!("the new run lacks {missing} series that the baseline has: {names}"));
    }
    problems.extend(untrusted(history, new));
    let unflagged = comparison.series.iter().filter(|series| series.verdict != Verdict::Regressed);
    let suspects = Vec::from_iter(unflagged.filter_map(|series| {
        Some((&series.id, series.figures.iter().find(|figure| figure.suspect)?))
    }));
    if let Some((id, worst)) = suspects.iter().max_by(|a, b| a.1.severity_cmp(b.1))
        && comparison.regressions.is_empty()
    {
        problems.push(format!(
            "{} series may be much slower, but the noise is too large or too little known to be \
             sure. Measure again. The worst is {}: {} {:+.0}%",
            suspects.len(),
            id.name(),
            worst.metric,
            worst.change_pct,
        ));
    }
    problems
}

fn defaults(comparison: &Comparison) -> Option<String> {
    let transports = Vec::from_iter(comparison.series.iter().map(|series| &*series.id.transport));
    changed_defaults(&comparison.differences, &transports)
}

/// A run with a wrong date would count as the last one, and hide every night until that date.
///
/// If all runs lie ahead, it is this host's clock that is wrong, and their order is still right.
fn dated_ahead(history: &History, latest: &[&Entry]) -> Option<String> {
    const DAY_SECONDS: f64 = 24.0 * 3600.0;
    let tomorrow = std::time::UNIX_EPOCH.elapsed().ok()?.as_secs_f64() + DAY_SECONDS;
    let run = latest.iter().find(|run| run.time().is_some_and(|time| time > tomorrow))?;
    history.runs.iter().filter_map(Entry::time).any(|time| time <= tomorrow).then(|| {
        format!(
            "{} is dated {}, which is in the future, so it hides newer runs. Check the clock, and \
             leave the run out with `fabbench baseline --exclude`",
            history.name_of(&run.path),
            run.date
        )
    })
}

fn untrusted(history: &History, runs: &[&Entry]) -> Option<String> {
    let series: IndexSet<usize> = (runs.iter())
        .flat_map(|run| run.series().filter(|series| !run.trusts(&history.series[*series])))
        .collect();
    let hosts = IndexSet::<&String>::from_iter(runs.iter().flat_map(|run| &run.oversubscribed));
    (!series.is_empty()).then(|| {
        format!(
            "latency is not judged in {} series, because there were more ranks than cores on \
             {}. Use fewer ranks, or measure only bandwidth",
            series.len(),
            some_of(hosts, 4)
        )
    })
}

fn caveats<'a>(series: impl IntoIterator<Item = &'a SeriesChange>) -> impl Iterator<Item = String> {
    let differing = series.into_iter().filter(|series| !series.caveat.is_empty());
    differing.map(|series| {
        format!(
            "{} is not measured in the same way as in the baseline: {}",
            series.id.test, series.caveat
        )
    })
}

fn warnings<'a>(runs: impl Iterator<Item = &'a Entry>) -> impl Iterator<Item = &'a String> {
    IndexSet::<_>::from_iter(runs.flat_map(|run| &run.warnings)).into_iter().take(MOST_WARNINGS)
}

fn incomplete<'a>(
    runs: impl DoubleEndedIterator<Item = &'a Entry>,
    history: &History,
) -> Option<String> {
    let failed = runs.rev().filter(|run| run.failure.is_some());
    let names = Vec::from_iter(failed.map(|run| history.name_of(&run.path)));
    (!names.is_empty()).then(|| {
        let (runs, names) = (count(names.len(), "incomplete run"), some_of(&names, 2));
        format!("the baseline has {runs}, of which only the finished rows count: {names}")
    })
}

fn noise(design: &Design) -> String {
    let [base, new] = design.units.each_ref().map(Vec::len);
    let units = match design.basis {
        Basis::Boots | Basis::Nights => "boots (a log counts as one boot)",
        Basis::Batches => "separately started commands, all in one boot",
        Basis::Runs => "runs, all in one boot",
        Basis::Allowance => {
            return format!(
                "noise cannot be estimated from one {} on each side. So a figure must change by a \
                 factor of {ALLOWANCE} (p99: {TAIL_ALLOWANCE}) to count",
                if base + new > 2 { "boot" } else { "run" }
            );
        }
    };
    format!(
        "noise is estimated from the differences between {units}. The baseline has {base}, and the new side has {new}"
    )
}

fn repeats(comparison: &Comparison) -> Option<String> {
    let open = comparison.series.iter().filter(|series| series.verdict == Verdict::Inconclusive);
    let mut needed: Vec<u64> = open.filter_map(|series| series.figures[0].repeats_needed).collect();
    needed.sort_unstable();
    let (half, all, count) = (*needed.get(needed.len() / 2)?, *needed.last()?, needed.len());
    let unit = match comparison.basis {
        Basis::Runs => "repeats",
        Basis::Batches => "separately started runs",
        Basis::Boots | Basis::Nights => "boots or logs",
        Basis::Allowance => {
            return Some(format!(
                "to decide the {count} inconclusive series, give each side {all} repeats in the same \
                 boot (--repeat {all}), or {all} boots or logs"
            ));
        }
    };
    Some(match half < all {
        true => format!(
            "about {half} {unit} on each side would decide half of the {count} inconclusive series, and {all} would decide all"
        ),
        false => {
            format!("about {all} {unit} on each side would decide the {count} inconclusive series")
        }
    })
}

pub(super) fn contents(history: &History) -> String {
    if history.series.is_empty() { "no rows".into() } else { describe(history.series.iter()) }
}

fn describe<'a>(series: impl Iterator<Item = &'a SeriesId>) -> String {
    let tests = series.map(|id| match id.sample {
        Some(sample) if !id.is_stream() => {
            format!("{} ({})", id.title(), sample.describe(&id.test))
        }
        _ => id.title(),
    });
    printable(&some_of(tests.collect::<IndexSet<_>>(), 3))
}
