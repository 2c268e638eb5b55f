//! What got worse, by how much, since when, and what changed then.

use fabbench_results::compare::{Comparison, FigureChange, Regression, Verdict};
use fabbench_results::history::{Difference, Metric};
use fabbench_results::text::{count, figure};
use indexmap::IndexMap;

use crate::document::signed;
use crate::{Section, Sheet};

/// How many causes a regression gets where space is short.
pub(crate) const BRIEF_CAUSES: usize = 3;

/// A section for each regression, with at most `most_causes` lines on what changed.
pub(crate) fn sections(regressions: &[Regression], most_causes: usize) -> Vec<Section> {
    let section = |regression: &Regression| {
        let Regression { subject, series, worst, worst_figure, .. } = regression;
        let since =
            regression.since.as_ref().zip(regression.nights).map(|(night, nights)| match nights {
                1 => format!(", for the first time in {night}"),
                _ => format!(", for {nights} nights since {night}"),
            });
        let title = format!("Worse: {subject} ({series} series){}", since.unwrap_or_default());
        let mut lines = vec![format!("{}: {}", worst.name(), change(worst_figure))];
        let mut all = causes(&regression.differences, regression.rebooted);
        if all.len() > most_causes {
            let more = all.split_off(most_causes - 1).len();
            all.push(count(more, "other thing"));
        }
        let prefix = if regression.differences.is_empty() { "" } else { "Changed then: " };
        lines.extend(all.iter().map(|cause| format!("{prefix}{cause}")));
        Section::list(title, lines)
    };
    regressions.iter().map(section).collect()
}

fn change(of: &FigureChange) -> String {
    let name = if of.metric == Metric::Bandwidth {
        of.metric.to_string()
    } else {
        format!("{} time", of.metric)
    };
    let way = if of.new < of.base { "fell" } else { "rose" };
    let (base, new, unit) = (figure(of.base), figure(of.new), of.metric.unit());
    format!("{name} {way} from {base} to {new} {unit} ({})", signed(of.change_pct))
}

/// What changed on a night. `rebooted` is absent if that was not looked up.
pub(crate) fn causes(differences: &[Difference], rebooted: Option<bool>) -> Vec<String> {
    let mut causes = Vec::from_iter(differences.iter().map(ToString::to_string));
    causes.extend(match (rebooted, causes.is_empty()) {
        (Some(true), true) => {
            Some("A host was rebooted then, with no change in its software or settings.".into())
        }
        (Some(true), false) => Some("a host was rebooted".into()),
        (Some(false), true) => {
            Some("No reboot and no change in the hosts' software or settings was seen then.".into())
        }
        _ => None,
    });
    causes
}

/// A row for each host, the worst first. Empty with fewer than three hosts.
pub(crate) fn by_host(comparison: &Comparison) -> Section {
    let mut hosts = IndexMap::<&str, Vec<_>>::new();
    for series in comparison.series.iter().filter(|series| series.id.src != series.id.dst) {
        for host in [&series.id.src, &series.id.dst].into_iter().filter(|host| !host.is_empty()) {
            hosts.entry(host).or_default().push(series);
        }
    }
    let mut rows =
        Vec::from_iter(hosts.iter().filter(|_| hosts.len() > 2).filter_map(|(host, all)| {
            let regressed =
                all.iter().filter(|series| series.verdict == Verdict::Regressed).count();
            let worst = all.iter().max_by(|a, b| a.figures[0].severity_cmp(&b.figures[0]))?;
            let change =
                format!("{} {}", worst.figures[0].metric, signed(worst.figures[0].change_pct));
            Some((
                regressed,
                vec![
                    host.to_string(),
                    all.len().to_string(),
                    regressed.to_string(),
                    change,
                    worst.id.name(),
                ],
            ))
        }));
    rows.sort_by_key(|(regressed, _)| std::cmp::Reverse(*regressed));
    let headings = vec!["host", "series", "regressed", "worst change", "in"];
    Section::sheet(
        "By host",
        Sheet { headings, figures: 1..4, rows: rows.into_iter().map(|(_, row)| row).collect() },
    )
}
