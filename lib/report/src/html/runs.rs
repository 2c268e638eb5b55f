//! The page that `fabbench report` writes.

use std::collections::HashMap;

use fabbench_results::compare::{Outcome, compare};
use fabbench_results::history::{Entry, History, differences};
use fabbench_results::text::{count, some_of};
use fabbench_results::trend::{LEAST_NIGHTS, Trend, trend};
use indexmap::IndexSet;
use maud::{Markup, html};

use super::{Page, curves, grid, history, over_time, section, sizes};
use crate::trend::overview;
use crate::{Document, Findings, Section, Sheet};

/// Runs that are drawn as one line.
pub(super) struct Overlay<'a> {
    pub name: String,
    pub history: &'a History,
    pub runs: Vec<&'a Entry>,
    /// The pairs of hosts to draw, if not all.
    pub pairs: Option<IndexSet<(&'a str, &'a str)>>,
}

/// The report on some inputs, each a run, a log or a folder of them.
///
/// The verdict compares the last input with the first. A single history gets the verdict on its
/// latest runs.
pub fn report(inputs: &[History], threshold_pct: f64) -> String {
    let histories =
        inputs.iter().filter(|input| input.runs.len() >= LEAST_NIGHTS || input.commands() > 1);
    let trends = histories.map(|input| trend(input, threshold_pct, None));
    let trends = Vec::from_iter(trends.filter(|trend| trend.nights.len() > 1));
    match (inputs, &trends[..]) {
        ([_], [trend]) => history_report(trend),
        _ => {
            let names = some_of(inputs.iter().map(|input| input.root.display().to_string()), 4);
            let long =
                Vec::from_iter(trends.iter().filter(|trend| trend.nights.len() >= LEAST_NIGHTS));
            page(
                &names,
                &verdict(inputs, threshold_pct),
                &long,
                &Vec::from_iter(inputs.iter().map(whole)),
            )
        }
    }
}

/// The report on a history.
pub fn history_report(trend: &Trend) -> String {
    let root = trend.history().root.display().to_string();
    let subject =
        match trend.latest_runs().map(|run| &run.date).max().filter(|date| !date.is_empty()) {
            Some(date) => format!("{root}; the last run began at {date}"),
            None => root,
        };
    let trends = Vec::from_iter((trend.nights.len() > 1).then_some(trend));
    page(&subject, &overview(trend), &trends, &baseline_and_latest(trend))
}

fn page(subject: &str, document: &Document, trends: &[&Trend], overlays: &[Overlay]) -> String {
    let mut page = Page::new(&format!("fabbench report on {subject}"), document);
    let tests = sizes::sweeps(overlays);
    page.add("Trends", grid(trends.iter().flat_map(|trend| history::charts(trend))));
    let with_problems = |(charts, problems): (Vec<_>, Vec<fabbench_results::Error>)| {
        html! { (grid(charts)) @for problem in problems { p.quiet { (problem) } } }
    };
    page.add("Over time", with_problems(over_time::charts(overlays)));
    page.add("Against message size", grid(sizes::charts(&tests)));
    page.add("Percentiles", with_problems(curves::charts(&tests)));
    page.add("Runs and hosts", sources(overlays));
    page.finish()
}

fn whole(history: &History) -> Overlay<'_> {
    let (name, runs) = (history.root.display().to_string(), history.runs.iter().collect());
    Overlay { name, history, runs, pairs: None }
}

/// The last run of each command, and the first run of its baseline.
fn baseline_and_latest(trend: &Trend) -> Vec<Overlay<'_>> {
    /// Two lines for each must fit in one chart.
    const MOST_PAIRS: usize = 3;
    let history = trend.history();
    let baselines: HashMap<usize, usize> = trend
        .tracks
        .iter()
        .filter_map(|track| Some((track.series, track.baseline?.from_night)))
        .collect();
    let mut first = IndexSet::new();
    for run in trend.latest_runs() {
        let Some((series, night)) = run.series().find_map(|s| Some((s, *baselines.get(&s)?)))
        else {
            continue;
        };
        first.extend(
            trend.nights[night].runs().filter(|at| history.runs[*at].series().any(|s| s == series)),
        );
    }
    let worst = trend.regressions.iter().map(|regression| &regression.worst);
    let current = trend.tracks.iter().filter(|track| track.current).map(|track| &track.id);
    let mut pairs: IndexSet<_> = worst.chain(current).map(|id| (&*id.src, &*id.dst)).collect();
    pairs.retain(|(src, _)| !src.is_empty());
    pairs.truncate(MOST_PAIRS);
    let sides = [
        ("start of the baseline", first.iter().map(|at| &history.runs[*at]).collect::<Vec<_>>()),
        ("last run", trend.latest_runs().collect()),
    ];
    let filled = sides.into_iter().filter(|(_, runs)| !runs.is_empty());
    filled
        .map(|(name, runs)| Overlay {
            name: name.into(),
            history,
            runs,
            pairs: Some(pairs.clone()),
        })
        .collect()
}

fn verdict(inputs: &[History], threshold_pct: f64) -> Document {
    let [base, .., new] = inputs else { return description(inputs) };
    match compare(base, new, threshold_pct) {
        Ok(comparison) => {
            let mut document = comparison.document();
            let (base, new) = (base.root.display(), new.root.display());
            document.notes.insert(0, format!("{new} is judged against {base}"));
            document
        }
        Err(why) => {
            let mut document = description(inputs);
            document.notes.insert(0, why.to_string());
            document
        }
    }
}

/// All that can be said of inputs that cannot be compared.
fn description(inputs: &[History]) -> Document {
    let runs = || inputs.iter().flat_map(|input| &input.runs);
    let problems: Vec<String> = runs().filter_map(Entry::problem).collect();
    let notes =
        inputs.iter().flat_map(|input| &input.notes).chain(runs().flat_map(|r| &r.warnings));
    let series: usize = inputs.iter().map(|input| input.series.len()).sum();
    let state = if problems.is_empty() { "Complete" } else { "Incomplete" };
    Document {
        outcome: Outcome::of(0, &problems),
        headline: format!(
            "{state}: {series} series in {}, with no baseline",
            count(runs().count(), "run")
        ),
        notes: notes.cloned().collect::<IndexSet<_>>().into_iter().collect(),
        problems,
        sections: Vec::new(),
    }
}

fn sources(overlays: &[Overlay]) -> Markup {
    let rows = overlays.iter().flat_map(|overlay| &overlay.runs).map(|run| {
        let state = run.failure.clone().unwrap_or("complete".into());
        vec![run.path.display().to_string(), run.date.clone(), run.hosts.clone(), state]
    });
    let headings = vec!["run", "started", "hosts", "state"];
    let runs = Section::sheet("Runs", Sheet { headings, figures: 0..0, rows: rows.collect() });
    let changes = overlays.iter().skip(1).map(|overlay| {
        let title = format!("What differs between {} and {}", overlays[0].name, overlay.name);
        Section::list(title, differences(&overlays[0].runs, &overlay.runs))
    });
    html! {
        (section(&runs))
        @for changed in changes.filter(|changed| changed.len() > 0) { (section(&changed)) }
    }
}
