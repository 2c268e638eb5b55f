//! Gives contestants turns, and notes the state of the machine during each.

use crate::stage::Stage;
use crate::verdict::Claim;
use anyhow::{Context, Result};

/// Cache-line crossings further apart than this factor belong to different placements of the CPUs.
const SAME_PLACEMENT: f64 = 1.8;

/// (measure, size, value).
pub type Figure = (String, u64, f64);

/// How far apart the two CPUs are. A hypervisor may move them within seconds, which changes every figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    /// It never changed, or is not watched.
    Any,
    Near,
    Far,
}

#[derive(Clone, Debug)]
pub struct Observation {
    pub contestant: String,
    pub placement: Placement,
    pub figure: Figure,
}

type Turn<'a> = Box<dyn Fn() -> Result<Vec<Figure>> + 'a>;

#[derive(Default)]
pub struct Contest<'a> {
    turns: Vec<(String, Turn<'a>)>,
    pub claims: Vec<Claim>,
    /// Whether figures depend on how fast a cache line crosses between the CPUs.
    pub watches_placement: bool,
}

impl<'a> Contest<'a> {
    pub fn on_this_host() -> Self {
        Self { watches_placement: true, ..Self::default() }
    }

    /// Adds one of a contestant's runs.
    pub fn enter(&mut self, contestant: &str, turn: impl Fn() -> Result<Vec<Figure>> + 'a) {
        self.turns.push((contestant.to_owned(), Box::new(turn)));
    }

    /// Runs everything `turns` times, in alternating order.
    pub fn hold(&self, stage: &Stage, turns: usize) -> Result<Vec<Observation>> {
        let crossing = || {
            if self.watches_placement {
                stage.floor("line", &[8]).map(|floor| floor[0].1)
            } else {
                Ok(1.0)
            }
        };
        let (mut runs, mut before) = (Vec::new(), crossing()?);
        for turn in 0..turns {
            for place in 0..self.turns.len() {
                let (contestant, run) =
                    &self.turns[if turn % 2 == 0 { place } else { self.turns.len() - 1 - place }];
                let figures = run().with_context(|| format!("in a turn of {contestant}"))?;
                let after = crossing()?;
                runs.push((
                    contestant.as_str(),
                    [std::mem::replace(&mut before, after), after],
                    figures,
                ));
            }
        }
        Ok(sort_by_placement(runs))
    }
}

/// Labels each run by the crossings before and after it, and drops those that saw both placements.
fn sort_by_placement(runs: Vec<(&str, [f64; 2], Vec<Figure>)>) -> Vec<Observation> {
    let crossings = || runs.iter().flat_map(|(_, crossings, _)| *crossings);
    let limit = crossings().fold(f64::INFINITY, f64::min) * SAME_PLACEMENT;
    let near =
        if crossings().all(|crossing| crossing < limit) { Placement::Any } else { Placement::Near };
    let mut observations = Vec::new();
    for (contestant, crossings, figures) in runs {
        let [placement, after] =
            crossings.map(|crossing| if crossing < limit { near } else { Placement::Far });
        let observe = |figure| Observation { contestant: contestant.to_owned(), placement, figure };
        observations.extend(figures.into_iter().filter(|_| placement == after).map(observe));
    }
    observations
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_across_a_move_of_the_cpus_is_dropped() {
        let run = |crossings| ("a", crossings, vec![(String::new(), 8, 1.0)]);
        let placements =
            |runs| sort_by_placement(runs).iter().map(|seen| seen.placement).collect::<Vec<_>>();
        assert_eq!(
            placements(vec![run([0.06, 0.07]), run([0.07, 0.26]), run([0.26, 0.25])]),
            [Placement::Near, Placement::Far]
        );
        assert_eq!(placements(vec![run([0.26, 0.25])]), [Placement::Any]);
    }
}
