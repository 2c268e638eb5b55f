use fabbench_results::Run;
use fabbench_results::compare::{Outcome, Verdict};
use fabbench_results::history::History;
use fabbench_results::trend::{Trend, trend};

use crate::world::World;

/// Nights of 30 series at 1% noise.
fn nights(count: usize, slowness: impl Fn(usize) -> f64) -> Vec<Run> {
    let mut world = World::new(1, 0.01);
    world.series = 30;
    (0..count).flat_map(|night| world.boot(1, |_| slowness(night))).collect()
}

fn analysed(runs: Vec<Run>) -> Trend {
    trend(&History::of(runs), 5.0, None)
}

fn events(trend: &Trend) -> Vec<(usize, Verdict, usize)> {
    trend.events.iter().map(|event| (event.night, event.verdict, event.steps.len())).collect()
}

#[test]
fn series_that_moved_together_are_one_event_with_its_cause() {
    let mut runs = nights(30, |night| if night < 12 { 1.0 } else { 1.2 });
    for (night, run) in runs.iter_mut().enumerate() {
        run.info.hosts[0].kernel = if night < 12 { "6.1" } else { "6.12" }.into();
    }
    let history = History::of(runs);
    let found = trend(&history, 5.0, None);
    assert_eq!(
        (found.outcome, events(&found)),
        (Outcome::Regression, vec![(12, Verdict::Regressed, 30)])
    );
    assert_eq!(found.events[0].differences[0].to_string(), "kernel.release: 6.1 -> 6.12 (on a)");
    assert_eq!(trend(&history, 5.0, Some(15)).outcome, Outcome::Pass);
    assert_eq!(trend(&history, 30.0, None).outcome, Outcome::Pass);
}

#[test]
fn a_regression_that_was_mended_passes_and_one_half_mended_does_not() {
    let with_last =
        |last| analysed(nights(60, |night| [1.0, 1.0, 1.5, last, last, last][night / 10]));
    let mended = with_last(1.0);
    assert_eq!(events(&mended), [(20, Verdict::Regressed, 30), (30, Verdict::Improved, 30)]);
    assert_eq!((mended.outcome, with_last(1.2).outcome), (Outcome::Pass, Outcome::Regression));
}

#[test]
fn a_change_is_a_regression_at_once_and_lasting_from_its_third_night() {
    let bad_for =
        |bad| analysed(nights(30, |night| if night == 7 || night + bad >= 30 { 2.0 } else { 1.0 }));
    let early = bad_for(2);
    assert_eq!((early.outcome, events(&early)), (Outcome::Regression, vec![]));
    assert_eq!(events(&bad_for(3)), [(27, Verdict::Regressed, 30)]);
}

#[test]
fn too_few_nights_or_an_incomplete_last_one_is_undecided() {
    let mut short = analysed(nights(5, |_| 1.0));
    short.require_least_nights();
    assert_eq!(short.outcome, Outcome::Undecided);
    let mut runs = nights(9, |_| 1.0);
    runs[8].info.complete = false;
    assert_eq!(analysed(runs).outcome, Outcome::Undecided);
}

#[test]
fn reboots_that_always_move_the_level_are_noise() {
    let mut world = World::new(1, 0.005);
    (world.series, world.boot_noise) = (30, 0.06);
    assert_eq!(events(&trend(&world.side(20, 5, |_| 1.0), 5.0, None)), []);
}

#[test]
fn hosts_that_a_scheduler_picks_anew_each_night_are_one_series() {
    let mut runs = nights(20, |night| if night < 10 { 1.0 } else { 1.2 });
    for (night, run) in runs.iter_mut().enumerate() {
        run.rows.iter_mut().for_each(|row| row.src = format!("node{night}"));
    }
    assert_eq!(events(&analysed(runs)), [(10, Verdict::Regressed, 30)]);
}
