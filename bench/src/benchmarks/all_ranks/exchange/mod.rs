//! The patterns that IMB runs on all ranks at once: rings, stencils and random partners.

mod swap;

use crate::catalog::route::Route;

use crate::benchmarks::all_ranks::{self as group, Figures, Footing, Runner, Step, Timing, Work};
use crate::catalog::route::{Fixed, Pairs, Shuffled};
use crate::commands::p2p::plan::{Plan, Planned};
use crate::exit::Failure;
use crate::job::Crew;
use crate::measure::layout::Layout;
use crate::output::Output;
use crate::protocol::pair::Handling;
use fabbench_fabric::{Messaging, Result};
use fabbench_results::{Condition, Round, Series, text};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// One pattern at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    route: Route,
    ranks: usize,
    size: usize,
    handling: Handling,
}

pub fn run(
    crew: &mut Crew,
    plan: &Plan,
    planned: &Planned,
    route: Route,
    output: &mut Output,
) -> Result<(), Failure> {
    let ranks = crew.session.ranks().len();
    // IMB-P2P touches its buffers unless told not to.
    let handling =
        Handling { touch: plan.handling.touch || route.counts_whole_job(), ..plan.handling };
    let cases = planned
        .sizes
        .iter()
        .map(|message| (Traffic { route, ranks, size: message.bytes, handling }, message.effort));
    let (name, rounds, verify) = (planned.test.name.to_owned(), plan.rounds, handling.verify);
    let (cases, sizes_named) = (cases.collect(), plan.sizes_named);
    group::run(crew, plan, &group::Test { name, rounds, verify, cases, sizes_named }, output)
}

impl Traffic {
    /// Each of a turn's messages has a place of its own, as when they are touched.
    fn layout(&self) -> Layout {
        Layout::new(
            self.size,
            self.route.at_once() as u64,
            Handling { touch: true, ..self.handling },
        )
    }
}

impl Work for Traffic {
    const MIXES_SHM: bool = false;

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn size(&self) -> usize {
        self.size
    }

    fn volume(&self) -> usize {
        self.size * self.route.messages()
    }

    fn spare_bytes(&self) -> usize {
        2 * self.handling.cold_bytes
    }

    fn shrunk(self, factor: usize) -> Self {
        Self { size: self.size.div_ceil(factor), ..self }
    }

    fn footing(&self, rank: usize) -> Result<Footing> {
        let peers = self.route.partners(rank, self.ranks).into_iter().collect();
        let buffers = vec![self.layout().capacity(self.handling); 2];
        Ok(Footing { peers, buffers, largest_message: self.size })
    }

    fn run<T: Messaging>(runner: &mut Runner<T>, step: &Step<Self>) -> Result<Timing> {
        let (Self { route, ranks, .. }, rank) = (step.work, runner.rank());
        match route {
            Route::Unirandom | Route::Birandom => {
                swap::run::<T, false>(runner, step, Pairs::new(route, rank, ranks, step.seed))
            }
            Route::Corandom => {
                swap::run::<T, false>(runner, step, Shuffled::new(rank, ranks, step.seed))
            }
            Route::Replace => swap::run::<T, true>(runner, step, Fixed::new(route, rank, ranks)),
            _ => swap::run::<T, false>(runner, step, Fixed::new(route, rank, ranks)),
        }
    }

    fn describe(&self, series: &mut Series, by_shm: bool) {
        let (grid, divisor, handling) =
            (self.route.grid(self.ranks), self.route.divisor(), self.handling);
        let from_cache = by_shm && !handling.hands_on() && handling.cold_bytes == 0;
        let sides = || text::join(grid.iter().map(usize::to_string), "x");
        let conditions = [
            (divisor > 1).then_some(Condition::DividedBy(divisor)),
            (grid.len() > 1).then(|| Condition::Grid(sides())),
            from_cache.then_some(Condition::CacheResident),
            handling.touch.then_some(Condition::BuffersTouched),
            (handling.cold_bytes > 0).then_some(Condition::ColdCache),
        ];
        series.conditions = conditions.into_iter().flatten().collect();
        series.op = "send".to_owned();
    }

    /// IMB divides by the longest of the ranks' total times. IMB-MPI1 counts what one rank sends and
    /// receives, and IMB-P2P what all ranks send.
    fn round(&self, figures: Figures) -> Round {
        let counted = if self.route.counts_whole_job() { self.ranks } else { 2 };
        let messages = u128::from(figures.standings.slowest.count())
            * (counted * self.route.messages()) as u128;
        Round {
            elapsed: Duration::from_nanos(figures.own_nanos.iter().copied().max().unwrap_or(0)),
            traffic: Some(fabbench_results::Traffic {
                bytes: messages * self.size as u128,
                messages,
            }),
            ..figures.into_round(self.route.divisor())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::benchmarks::all_ranks::rehearsal::{rehearse, tallied};
    use crate::cli::Verify;
    use crate::protocol::pair::Addresses;
    use fabbench_results::Row;

    fn traffic(route: Route, ranks: usize, verify: Verify) -> Traffic {
        Traffic {
            route,
            ranks,
            size: 3000,
            handling: Handling { verify, touch: false, cold_bytes: 0, addresses: Addresses::Same },
        }
    }

    #[test]
    fn each_formula_is_imbs() {
        // An iteration takes 12 us on one rank and 4.8 us on eleven, which is 5.4 us on average.
        for (route, micros, megabytes) in [
            (Route::Sendrecv, 5.4, 500.0),
            (Route::Exchange, 5.4, 1000.0),
            (Route::Replace, 5.4, 3000.0),
            (Route::Unirandom, 5.4, 3000.0),
            (Route::Corandom, 5.4, 3000.0),
            (Route::Birandom, 2.7, 6000.0),
            (Route::Stencil2d, 1.35, 12_000.0),
            (Route::Stencil3d, 0.9, 18_000.0),
        ] {
            let figures =
                tallied(12, route.divisor(), |rank, _| if rank == 5 { 12_000 } else { 4800 });
            let row =
                Row::of(&Series::default(), &[traffic(route, 12, Verify::Off).round(figures)]);
            assert_eq!(
                (row.rank_avg_us, row.bandwidth_mb_s),
                (Some(micros), Some(megabytes)),
                "{route:?}"
            );
            assert_eq!((row.samples, row.mean_us), (Some(100), row.rank_max_us));
        }
    }

    #[test]
    fn a_message_that_goes_astray_fails_the_round_unless_checks_are_off() {
        for route in [Route::Exchange, Route::Replace, Route::Unirandom, Route::Corandom] {
            for verify in [Verify::Off, Verify::Ends, Verify::All] {
                let work = traffic(route, 3, verify);
                assert_eq!(rehearse(work, 3, None).unwrap().standings.slowest.count(), 3);
                let failure = rehearse(work, 3, Some(work.size)).err();
                let noticed =
                    failure.is_some_and(|error| error.cause().starts_with("verification failed"));
                assert_eq!(noticed, verify != Verify::Off, "{route:?} with {verify:?}");
            }
        }
    }
}
