//! Runs the tools in turns, and notes the state of the machine during each.

use crate::runner::Runner;
use crate::verdict::Goal;
use anyhow::{Context, Result};

/// A gap of this factor among the sorted crossing times separates two placements of the CPUs.
const GAP: f64 = 1.25;

/// (measure, size, value).
pub type Figure = (String, u64, f64);

/// The nanoseconds that a cache line typically took to cross between the two CPUs, where that is
/// watched. A hypervisor may move them within seconds, which changes every figure.
pub type Placement = Option<u64>;

#[derive(Clone, Debug)]
pub struct Observation {
    pub tool: String,
    pub placement: Placement,
    /// Whether the CPUs were still so placed when the turn ended. If not, the figure does not count.
    pub steady: bool,
    pub figure: Figure,
}

type Turn<'a> = Box<dyn Fn() -> Result<Vec<Figure>> + 'a>;

#[derive(Default)]
pub struct Comparison<'a> {
    turns: Vec<(String, Turn<'a>)>,
    pub goals: Vec<Goal>,
    /// Whether figures depend on how fast a cache line crosses between the CPUs.
    pub watches_placement: bool,
}

impl<'a> Comparison<'a> {
    pub fn on_this_host() -> Self {
        Self { watches_placement: true, ..Self::default() }
    }

    /// Adds one of a tool's runs.
    pub fn add(&mut self, tool: &str, turn: impl Fn() -> Result<Vec<Figure>> + 'a) {
        self.turns.push((tool.to_owned(), Box::new(turn)));
    }

    /// Runs everything `turns` times, in alternating order.
    pub fn run(&self, runner: &Runner, turns: usize) -> Result<Vec<Observation>> {
        let crossing = || self.watches_placement.then(|| crossing_nanos(runner)).transpose();
        let (mut runs, mut before) = (Vec::new(), crossing()?);
        for turn in 0..turns {
            for place in 0..self.turns.len() {
                let (tool, run) =
                    &self.turns[if turn % 2 == 0 { place } else { self.turns.len() - 1 - place }];
                let figures = run().with_context(|| format!("in a turn of {tool}"))?;
                let after = crossing()?;
                runs.push((tool.as_str(), [std::mem::replace(&mut before, after), after], figures));
            }
        }
        Ok(sort_by_placement(runs))
    }
}

fn crossing_nanos(runner: &Runner) -> Result<u64> {
    let mut times: Vec<u64> = runner
        .floor("line", &[8; 3])?
        .iter()
        .map(|(_, micros)| (micros * 1e3).round() as u64)
        .collect();
    times.sort_unstable();
    Ok(times[1])
}

/// Labels each run by the crossings before and after it.
fn sort_by_placement(runs: Vec<(&str, [Placement; 2], Vec<Figure>)>) -> Vec<Observation> {
    let mut crossings: Vec<u64> =
        runs.iter().flat_map(|(_, crossings, _)| *crossings).flatten().collect();
    crossings.sort_unstable();
    let groups: Vec<&[u64]> =
        crossings.chunk_by(|&faster, &slower| slower as f64 <= faster as f64 * GAP).collect();
    let typical = |crossing: u64| {
        groups.iter().find(|group| group.contains(&crossing)).map(|group| group[group.len() / 2])
    };
    let mut observations = Vec::new();
    for (tool, crossings, figures) in &runs {
        let [placement, after] = crossings.map(|crossing| crossing.and_then(typical));
        let observe = |figure: &Figure| Observation {
            tool: (*tool).to_owned(),
            placement,
            steady: placement == after,
            figure: figure.clone(),
        };
        observations.extend(figures.iter().map(observe));
    }
    observations
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_across_a_move_of_the_cpus_does_not_count() {
        let run = |crossings: [u64; 2]| ("a", crossings.map(Some), vec![(String::new(), 8, 1.0)]);
        let observations = sort_by_placement([[60, 62], [62, 260], [260, 250]].map(run).into());
        assert_eq!(
            observations.iter().map(|seen| (seen.placement, seen.steady)).collect::<Vec<_>>(),
            [(Some(62), true), (Some(62), false), (Some(260), true)]
        );
    }
}
