//! The page that `fabbench report` writes.

use fabbench_results::Error;
use fabbench_results::compare::{Outcome, compare};
use fabbench_results::history::{Entry, History, differences};
use fabbench_results::text::{count, some_of};
use fabbench_results::trend::{LEAST_NIGHTS, Trend, trend};
use indexmap::IndexSet;
use maud::{Markup, html};

use super::{Page, curves, grid, history, section, sizes};
use crate::{Document, Findings, Section, Sheet};

/// Runs that are drawn as one line.
pub(super) struct Overlay<'a> {
    pub name: String,
    pub history: &'a History,
    pub runs: Vec<&'a Entry>,
}

/// The report on some inputs, each a run, a log or a folder of them.
///
/// The verdict compares the last input with the first. A single input gets the verdict of its
/// trend if it holds enough nights.
pub fn report(inputs: &[History], threshold_pct: f64) -> Result<String, Error> {
    let trends: Vec<Trend> = inputs.iter().map(|input| trend(input, threshold_pct, None)).collect();
    let has_history = |trend: &&Trend| trend.nights.len() >= LEAST_NIGHTS;
    let (document, overlays) = match (inputs, trends.first().filter(has_history)) {
        ([only], Some(trend)) => (trend.document(), first_and_latest(only, trend)),
        _ => (verdict(inputs, threshold_pct), inputs.iter().map(whole).collect()),
    };
    let names = inputs.iter().map(|input| input.root.display().to_string());
    let mut page = Page::new(&format!("fabbench report on {}", some_of(names, 4)), &document);
    let tests = sizes::sweeps(&overlays);
    page.add("Trends", grid(trends.iter().filter(has_history).flat_map(history::charts)));
    page.add("Against message size", grid(sizes::charts(&tests)));
    page.add("Percentiles", grid(curves::charts(&tests, &overlays)?));
    page.add("Runs and hosts", sources(&overlays));
    Ok(page.finish())
}

fn whole(history: &History) -> Overlay<'_> {
    Overlay {
        name: history.root.display().to_string(),
        history,
        runs: history.runs.iter().collect(),
    }
}

fn first_and_latest<'a>(history: &'a History, trend: &Trend) -> Vec<Overlay<'a>> {
    let ends = trend.nights.first().into_iter().chain(trend.nights.last());
    ends.map(|night| {
        let runs = night.runs.iter().map(|run| &history.runs[*run]).collect();
        Overlay { name: night.name.clone(), history, runs }
    })
    .collect()
}

fn verdict(inputs: &[History], threshold_pct: f64) -> Document {
    let [base, .., new] = inputs else { return description(inputs) };
    let mut base = base.clone();
    base.exclude(new);
    match compare(&base, new, threshold_pct) {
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
        let title = format!("From {} to {}", overlays[0].name, overlay.name);
        Section::list(title, differences(&overlays[0].runs, &overlay.runs))
    });
    html! {
        (section(&runs))
        @for changed in changes.filter(|changed| changed.len() > 0) { (section(&changed)) }
    }
}
