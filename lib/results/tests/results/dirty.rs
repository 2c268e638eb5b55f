//! Error rates over histories with everything that real ones have: regressions, repairs, accepted
//! levels, outliers, reboots, missing and empty nights, and slow drift.

use fabbench_results::compare::Outcome;
use fabbench_results::history::{Decision, History};
use fabbench_results::trend::trend;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::world::{World, row, run};

const NIGHTS: usize = 50;

/// Series that are slow together.
#[derive(Clone, Copy)]
struct Fault {
    series: usize,
    every: usize,
    factor: f64,
}

impl Fault {
    fn random(rng: &mut SmallRng, series: usize, factor: f64) -> Self {
        let every = [1, 20, series][rng.random_range(0..3)];
        Self { series: rng.random_range(0..every), every, factor }
    }

    fn of(self, series: usize) -> f64 {
        if series % self.every == self.series { self.factor } else { 1.0 }
    }
}

#[derive(Debug, Default)]
struct Tally {
    healthy: usize,
    /// Healthy nights that were called a regression, and undecided.
    false_alarms: [usize; 2],
    /// Nights with an unaccepted slowdown of 25% or more, and the seeds of those that passed.
    slow: usize,
    slow_and_undecided: usize,
    missed: Vec<(u64, usize, f64)>,
    empty: usize,
}

/// Judges each night as it would have been judged then.
fn judge_history(seed: u64, series: usize, tally: &mut Tally) {
    let mut rng = SmallRng::seed_from_u64(!seed);
    let mut world = World::new(seed, 0.02);
    world.series = series;
    let per_night = if seed.is_multiple_of(3) { rng.random_range(1.003..1.02) } else { 1.0 };
    let drift = Fault::random(&mut rng, series, per_night);
    let (mut lasting, mut accepted) = (vec![1.0; series], vec![1.0; series]);
    let (mut fault, mut nights_left) = (None::<Fault>, 0);
    let (mut boot, mut kernel, mut of_boot) = (0, 0, world.factors(0.01));
    let (mut runs, mut truths) = (Vec::new(), Vec::new());
    for night in 0..NIGHTS {
        let mut reboot = rng.random_bool(0.08);
        lasting.iter_mut().enumerate().for_each(|(at, level)| *level *= drift.of(at));
        if fault.is_none() && night > 0 && rng.random_bool(0.12) {
            let factor = [1.1, 1.25, 1.25, 1.4, 2.0, 10.0][rng.random_range(0..6)];
            fault = Some(Fault::random(&mut rng, series, factor));
            nights_left = [1, 1, 2, 3, 6, 15][rng.random_range(0..6)];
            if rng.random_bool(0.3) {
                (reboot, kernel) = (true, kernel + rng.random_range(0..2));
            }
        }
        if reboot {
            (boot, of_boot) = (boot + 1, world.factors(0.01));
        }
        let truth =
            Vec::from_iter((0..series).map(|at| lasting[at] * fault.map_or(1.0, |f| f.of(at))));
        let lucky = night > 2 && fault.is_none() && rng.random_bool(0.02);
        // Such a night really is faster, even if the series have drifted.
        let truth = Vec::from_iter(truth.iter().map(|by| by * if lucky { 0.7 } else { 1.0 }));
        let noise = world.factors(0.02);
        let value = |at: usize| truth[at] * of_boot[at] * noise[at];
        let mut tonight = run(
            &format!("{night}"),
            &boot.to_string(),
            (0..series).map(|at| row(at, value(at))).collect(),
        );
        (tonight.info.invocation, tonight.info.hosts[0].kernel) =
            (night.to_string(), kernel.to_string());
        let (missing, empty) =
            (night > 0 && rng.random_bool(0.05), night > 0 && rng.random_bool(0.04));
        if empty {
            (tonight.rows, tonight.info.complete) = (Vec::new(), false);
        }
        if night == 0 {
            accepted.clone_from(&truth);
        }
        let slowdown =
            truth.iter().zip(&accepted).map(|(now, then)| now / then).fold(1.0, f64::max);
        nights_left -= usize::from(fault.is_some());
        let ends = fault.is_some() && nights_left == 0;
        let is_accepted = ends && !missing && !empty && rng.random_bool(0.25);
        if is_accepted {
            (lasting, accepted) = (truth.clone(), truth);
        }
        fault = fault.filter(|_| !ends);
        if !missing {
            runs.push(tonight);
            truths.push((slowdown, empty, is_accepted));
        }
    }

    let all = History::of(runs);
    let mut history = History { runs: Vec::new(), ..all.clone() };
    for (night, (run, (slowdown, empty, is_accepted))) in all.runs.iter().zip(truths).enumerate() {
        history.runs.push(run.clone());
        let outcome = trend(&history, 5.0, None).outcome;
        if empty || night == 0 {
            assert_eq!(outcome, Outcome::Undecided, "seed {seed}, night {night}");
            tally.empty += usize::from(empty);
        } else if slowdown > 1.2499 {
            tally.slow += 1;
            tally.slow_and_undecided += usize::from(outcome == Outcome::Undecided);
            tally.missed.extend((outcome == Outcome::Pass).then_some((seed, night, slowdown)));
        } else if slowdown < 1.01 {
            tally.healthy += 1;
            tally.false_alarms[0] += usize::from(outcome == Outcome::Regression);
            tally.false_alarms[1] += usize::from(outcome == Outcome::Undecided);
        }
        history.decisions.extend(is_accepted.then(|| (Decision::From, run.path.clone())));
    }
}

fn simulate(histories: u64, series: usize) {
    let mut tally = Tally::default();
    (0..histories).for_each(|seed| judge_history(seed, series, &mut tally));
    let rate = tally.false_alarms.iter().sum::<usize>() as f64 / tally.healthy as f64;
    println!("{series} series: {:.2}% of healthy nights do not pass; {tally:?}", 100.0 * rate);
    assert!(
        tally.slow > 0 && tally.empty > 0 && tally.missed.is_empty() && rate <= 0.01,
        "{tally:?}"
    );
}

#[test]
fn a_few_dirty_histories_are_judged_rightly() {
    simulate(8, 40);
}

#[test]
fn a_drift_does_not_hide_behind_a_lucky_night_and_a_bad_one() {
    let mut tally = Tally::default();
    judge_history(192, 24, &mut tally);
    assert!(tally.slow > 0 && tally.missed.is_empty(), "{tally:?}");
}

#[test]
#[ignore = "long: thousands of simulated nights"]
fn simulation_of_dirty_histories() {
    simulate(200, 24);
    simulate(60, 200);
}
