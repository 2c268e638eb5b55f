//! From observations to ratios.

use crate::comparison::{Observation, Placement};
use anyhow::Result;
use fabbench_results::text::{figure, size};
use statrs::statistics::Statistics;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;

pub const FABBENCH: &str = "fabbench";
pub const FLOOR: &str = "floor";
pub const HEADING: &str = "\
| Measure | Crossing, ns | fabbench | Other | Lead | Quartiles | Worst size | Target | Met |
|---|---|---|---|---|---|---|---|---|";
/// Fewer turns than this in one placement say too little.
pub const MIN_TURNS: usize = 3;

/// What a lead must reach. A lead is the other's time over fabbench's, or fabbench's rate over the other's.
#[derive(Clone, Copy)]
pub enum Target {
    /// The geometric mean over the sizes, with no size behind.
    Mean(f64),
    EverySize(f64),
    /// At every size, no further from 1 than this.
    Agree(f64),
    /// The same for the geometric mean over the sizes.
    AgreeOverSizes(f64),
}

pub struct Goal {
    pub title: String,
    /// Ends in its unit. Units with `/s` are rates.
    pub measure: String,
    pub sizes: RangeInclusive<u64>,
    /// The tool to compare with. If `None`, it is the best peer at each size.
    pub other: Option<&'static str>,
    pub target: Target,
}

impl Goal {
    pub fn new(title: impl Into<String>, measure: impl Into<String>, target: Target) -> Self {
        Self {
            title: title.into(),
            measure: measure.into(),
            sizes: 0..=u64::MAX,
            other: None,
            target,
        }
    }

    pub fn at(self, sizes: RangeInclusive<u64>) -> Self {
        Self { sizes, ..self }
    }

    pub fn against(self, tool: &'static str) -> Self {
        Self { other: Some(tool), ..self }
    }

    /// A row of the table for each placement in which every tool ran every size often enough.
    pub fn verdicts(&self, observations: &[Observation]) -> Vec<String> {
        let placements: BTreeSet<_> = observations.iter().map(|seen| seen.placement).collect();
        let rows: Vec<_> = placements
            .into_iter()
            .filter_map(|placement| self.verdict(observations, placement))
            .collect();
        if rows.is_empty() {
            vec![format!("| {} | too few turns in one placement | | | | | | | |", self.title)]
        } else {
            rows
        }
    }

    fn verdict(&self, observations: &[Observation], placement: Placement) -> Option<String> {
        let is_compared = |name: &str| {
            name == FABBENCH || self.other.map_or(name != FLOOR, |other| name == other)
        };
        let relevant = observations.iter().filter(|seen| {
            let (measure, size, _) = &seen.figure;
            *measure == self.measure && self.sizes.contains(size) && is_compared(&seen.tool)
        });
        let series = group(
            relevant,
            |seen| (seen.figure.1, &*seen.tool),
            |seen| seen.placement == placement,
        );
        // Leaving a series out could leave out the best peer, or the worst size.
        if series.values().any(|values| values.len() < MIN_TURNS) {
            return None;
        }
        let is_rate = self.measure.contains("/s");
        let lead = |ours: f64, theirs: f64| if is_rate { ours / theirs } else { theirs / ours };
        let mut pairs = Vec::new();
        for (&(size, _), ours) in series.iter().filter(|((_, name), _)| *name == FABBENCH) {
            let best = series
                .iter()
                .filter(|((other, name), _)| *other == size && *name != FABBENCH)
                .map(|(_, values)| quantile(values, 0.5))
                .min_by(|a, b| lead(1.0, *a).total_cmp(&lead(1.0, *b)));
            pairs.extend(best.map(|theirs| (size, ours, theirs)));
        }
        let leads = |share| {
            pairs
                .iter()
                .map(move |(size, ours, theirs)| (*size, lead(quantile(ours, share), *theirs)))
        };
        let mean_lead = |share| leads(share).map(|(_, lead)| lead).geometric_mean();
        let badness = |lead: f64| {
            if matches!(self.target, Target::Agree(_) | Target::AgreeOverSizes(_)) {
                (lead - 1.0).abs()
            } else {
                -lead
            }
        };
        let (worst_size, worst) =
            leads(0.5).max_by(|a, b| badness(a.1).total_cmp(&badness(b.1)))?;
        let (target, met) = match self.target {
            Target::Mean(least) => {
                (format!("{least:.2}; each 1"), mean_lead(0.5) >= least && worst >= 1.0)
            }
            Target::EverySize(least) => (format!("{least:.2}"), worst >= least),
            Target::AgreeOverSizes(within) => {
                (format!("mean 1 ± {within}"), badness(mean_lead(0.5)) <= within)
            }
            Target::Agree(within) => (format!("1 ± {within}"), badness(worst) <= within),
        };
        let (one, other) = (mean_lead(0.25), mean_lead(0.75));
        let unit = self.measure.rsplit(' ').next().unwrap_or_default();
        let cells = [
            self.title.clone(),
            label(placement),
            format!(
                "{} {unit}",
                figure(pairs.iter().map(|(_, ours, _)| quantile(ours, 0.5)).geometric_mean())
            ),
            format!(
                "{} {unit}",
                figure(pairs.iter().map(|(_, _, theirs)| theirs).geometric_mean())
            ),
            format!("{:.2}", mean_lead(0.5)),
            format!("{:.2} to {:.2}", one.min(other), one.max(other)),
            if pairs.len() > 1 {
                format!("{worst:.3} at {}", size(worst_size))
            } else {
                String::new()
            },
            target,
            if met { "yes" } else { "no" }.to_owned(),
        ];
        Some(format!("| {} |", cells.join(" | ")))
    }
}

fn label(placement: Placement) -> String {
    placement.map(|nanos| nanos.to_string()).unwrap_or_default()
}

/// Writes each tool's quartiles.
pub fn record(observations: &[Observation], path: &Path) -> Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let mut file = csv::Writer::from_path(path)?;
    file.write_record([
        "measure",
        "size_bytes",
        "crossing_ns",
        "tool",
        "turns",
        "p25",
        "median",
        "p75",
    ])?;
    let series = group(
        observations.iter(),
        |seen| (&*seen.figure.0, seen.figure.1, seen.placement, &*seen.tool),
        |_| true,
    );
    for ((measure, size, placement, tool), values) in
        series.iter().filter(|(_, values)| values.len() >= MIN_TURNS)
    {
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| figure(quantile(values, share)));
        file.write_record([
            *measure,
            &size.to_string(),
            &label(*placement),
            tool,
            &values.len().to_string(),
            &low,
            &median,
            &high,
        ])?;
    }
    Ok(file.flush()?)
}

/// Every key, with the sorted values of its steady observations that are `wanted`.
fn group<'a, K: Ord>(
    observations: impl Iterator<Item = &'a Observation>,
    key: impl Fn(&'a Observation) -> K,
    wanted: impl Fn(&Observation) -> bool,
) -> BTreeMap<K, Vec<f64>> {
    let mut groups = BTreeMap::<K, Vec<f64>>::new();
    for seen in observations {
        let value = (seen.steady && wanted(seen)).then_some(seen.figure.2);
        groups.entry(key(seen)).or_default().extend(value);
    }
    groups.values_mut().for_each(|values| values.sort_by(f64::total_cmp));
    groups
}

/// Interpolates between neighbours, so the quartiles of three turns stay inside their range.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let place = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn observed(measure: &str, rows: &[(&str, u64, f64)]) -> Vec<Observation> {
        let observe = |&(name, size, value): &(&str, u64, f64)| Observation {
            tool: name.to_owned(),
            placement: None,
            steady: true,
            figure: (measure.to_owned(), size, value),
        };
        rows.iter().cycle().take(3 * rows.len()).map(observe).collect()
    }

    #[test]
    fn the_best_peer_at_each_size_counts_and_one_slow_size_fails_a_good_mean() {
        let rows = [
            (FABBENCH, 1, 1.0),
            ("a", 1, 18.0),
            ("b", 1, 20.0),
            (FLOOR, 1, 0.5),
            (FABBENCH, 2, 2.0),
            ("a", 2, 9.0),
            ("b", 2, 1.0),
        ];
        let times = Goal::new("t", "x us", Target::Mean(2.0)).verdicts(&observed("x us", &rows));
        assert!(
            times[0].ends_with("| 3.00 | 3.00 to 3.00 | 0.500 at 2 | 2.00; each 1 | no |"),
            "{times:?}"
        );
        let rates = Goal::new("t", "x MB/s", Target::EverySize(0.05))
            .at(1..=1)
            .verdicts(&observed("x MB/s", &rows));
        assert!(rates[0].ends_with("| 0.05 | 0.05 to 0.05 |  | 0.05 | yes |"), "{rates:?}");
    }

    #[test]
    fn a_named_tool_counts_although_another_is_better() {
        let rows = [(FABBENCH, 1, 8.0), ("default", 1, 2.0), ("tuned", 1, 10.0)];
        let goal = Goal::new("t", "x MB/s", Target::EverySize(3.0)).against("default");
        let printed = goal.verdicts(&observed("x MB/s", &rows));
        assert!(printed[0].ends_with("| 4.00 | 4.00 to 4.00 |  | 3.00 | yes |"), "{printed:?}");
    }

    #[test]
    fn a_peer_or_a_size_with_too_few_turns_is_never_just_left_out() {
        let rows = [
            (FABBENCH, 1, 2.0),
            ("fast", 1, 1.0),
            ("slow", 1, 4.0),
            (FABBENCH, 2, 9.0),
            ("slow", 2, 4.0),
        ];
        let goal = Goal::new("t", "x us", Target::EverySize(1.0));
        let spoilers: [fn(&mut Observation); 2] =
            [|seen| seen.steady = false, |seen| seen.placement = Some(260)];
        assert!(goal.verdicts(&observed("x us", &rows))[0].ends_with("| no |"));
        for (turn, spoil) in [1, 3].into_iter().zip(spoilers) {
            let mut observations = observed("x us", &rows);
            spoil(&mut observations[turn]);
            let printed = goal.verdicts(&observations);
            assert!(printed[0].contains("too few turns"), "{printed:?}");
        }
    }
}
