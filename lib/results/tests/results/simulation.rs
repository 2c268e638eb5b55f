//! Error rates in seeded simulation. The long forms print the figures that the manual gives:
//! `cargo test --release -p fabbench-results simulation -- --ignored --nocapture`.

use fabbench_results::compare::{Comparison, Outcome, Verdict, compare};
use fabbench_results::history::History;
use fabbench_results::trend::trend;

use crate::world::{World, steady, ten_slower};

/// Boots and repeats of the baseline and of the new side.
type Sides = [(usize, usize); 2];
const FIVE_RUNS: Sides = [(5, 1), (5, 1)];
const ONE_BOOT: Sides = [(1, 5), (1, 5)];
const HISTORY: Sides = [(30, 1), (1, 1)];

#[derive(Debug, Clone, Copy)]
struct Setting {
    sides: Sides,
    run_noise: f64,
    boot_noise: f64,
    shared: f64,
    skewness: f64,
}

const fn setting(sides: Sides, run_noise: f64, boot_noise: f64) -> Setting {
    Setting { sides, run_noise, boot_noise, shared: 0.5, skewness: 1.0 }
}

const SETTINGS: [Setting; 3] =
    [setting(FIVE_RUNS, 0.02, 0.0), setting(FIVE_RUNS, 0.15, 0.0), setting(ONE_BOOT, 0.02, 0.06)];

impl Setting {
    fn compare(self, seed: u64, slowdown: f64) -> Comparison {
        let mut world = World::new(seed, self.run_noise);
        (world.boot_noise, world.shared, world.skewness) =
            (self.boot_noise, self.shared, self.skewness);
        let [(base_boots, base_repeats), (boots, repeats)] = self.sides;
        let base = world.side(base_boots, base_repeats, steady);
        compare(&base, &world.side(boots, repeats, ten_slower(slowdown)), 5.0).unwrap()
    }

    fn false_alarms(self, trials: u64) -> f64 {
        share(trials, |seed| f64::from(self.compare(seed, 0.0).outcome == Outcome::Regression))
    }

    fn caught(self, trials: u64, slowdown: f64) -> f64 {
        share(trials, |seed| {
            let planted = self.compare(seed, slowdown).series.into_iter().step_by(20);
            planted.filter(|series| series.verdict == Verdict::Regressed).count() as f64 / 10.0
        })
    }
}

fn share(trials: u64, trial: impl Fn(u64) -> f64) -> f64 {
    (0..trials).map(trial).sum::<f64>() / trials as f64
}

/// The share of 40-night histories in which all ten stepped series are placed within a night.
fn steps_placed(trials: u64) -> f64 {
    share(trials, |seed| {
        let (mut world, night) = (World::new(seed, 0.02), 5 + seed as usize % 31);
        let slowness = |at: usize| ten_slower(if at < night { 0.0 } else { 0.10 });
        let history = History::of((0..40).flat_map(|at| world.boot(1, slowness(at))));
        let found = trend(&history, 5.0, None);
        let placed = found.tracks.iter().step_by(20).all(
            |track| matches!(track.levels[..], [_, step] if step.from_night.abs_diff(night) <= 1),
        );
        f64::from(placed && found.outcome == Outcome::Regression)
    })
}

fn false_trends(trials: u64, noise: f64) -> f64 {
    share(trials, |seed| {
        let history = World::new(seed, noise).side(40, 1, steady);
        f64::from(trend(&history, 5.0, None).outcome == Outcome::Regression)
    })
}

#[test]
fn a_few_trials_raise_no_false_alarm_and_catch_a_slowdown() {
    for setting in SETTINGS {
        assert_eq!(setting.false_alarms(10), 0.0, "{setting:?}");
    }
    assert!(SETTINGS[0].caught(10, 0.15) >= 0.95);
    assert_eq!(steps_placed(3), 1.0);
    assert_eq!(false_trends(3, 0.06), 0.0);
}

fn check_false_alarms(usual: Setting) {
    for (shared, skewness) in [(0.5, 1.0), (0.1, 2.0)] {
        let setting = Setting { shared, skewness, ..usual };
        let rate = setting.false_alarms(1000);
        println!("false alarms {:.1}%: {setting:?}", 100.0 * rate);
        assert!(rate <= 0.01);
    }
}

/// Checks the slowdowns, in percent, that are flagged at each level of noise.
fn check_power(sides: Sides, percents: [u32; 3]) {
    let rates = [0, 1, 2].map(|at| {
        let (noise, percent) = ([0.02, 0.06, 0.15][at], percents[at]);
        let rate = setting(sides, noise, 0.0).caught(100, f64::from(percent) / 100.0);
        println!("{sides:?}, noise {noise}, {percent}% slower: {:.1}% flagged", 100.0 * rate);
        rate
    });
    assert!(rates.iter().all(|rate| (1000.0 * rate).round() >= 950.0), "{rates:?}");
}

#[test]
#[ignore = "long: thousands of simulated comparisons"]
fn false_alarms_stay_below_one_percent() {
    SETTINGS.into_iter().chain([setting([(3, 1), (3, 1)], 0.06, 0.0)]).for_each(check_false_alarms);
}

#[test]
#[ignore = "long: thousands of simulated comparisons"]
fn slowdowns_are_caught() {
    let rate = SETTINGS[0].caught(1000, 0.15);
    println!("15% slower at 2% noise: {:.1}% of series flagged", 100.0 * rate);
    assert!(rate >= 0.95);
    check_power(FIVE_RUNS, [12, 40, 121]);
}

#[test]
#[ignore = "long: thousands of simulated comparisons"]
fn one_night_against_thirty_raises_few_false_alarms() {
    check_false_alarms(setting(HISTORY, 0.06, 0.0));
}

#[test]
#[ignore = "long: hundreds of simulated comparisons"]
fn one_night_against_thirty_catches_slowdowns() {
    check_power(HISTORY, [20, 64, 191]);
}

#[test]
#[ignore = "long: thousands of simulated histories"]
fn trend_places_steps_and_invents_none() {
    let placed = steps_placed(500);
    println!("10% step placed within a night in {:.1}% of histories", 100.0 * placed);
    assert!(placed >= 0.95);
    for noise in [0.02, 0.06, 0.15] {
        let rate = false_trends(300, noise);
        println!("noise {noise}: {:.1}% of steady histories raise an alarm", 100.0 * rate);
        assert!(rate <= 0.01);
    }
}
