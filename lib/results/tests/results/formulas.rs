use std::time::Duration;

use fabbench_results::{Recorder, Round, Row, SampleKind, Samples, Series, Traffic, changes};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

pub fn micros(values: impl IntoIterator<Item = u64>) -> Samples {
    values.into_iter().map(|micros| micros * 1_000_000).collect()
}

pub fn streamed(bytes: u128, messages: u128, millis: u64) -> Round {
    let (traffic, elapsed) = (Some(Traffic { bytes, messages }), Duration::from_millis(millis));
    Round { traffic, elapsed, ..Round::new(micros([millis * 1000])) }
}

#[test]
fn times_cover_all_rounds_and_extremes_are_exact() {
    let nanos =
        |range: std::ops::RangeInclusive<u64>| Round::new(range.map(|n| n * 1000).collect());
    let row = Row::of(&Series::default(), &[nanos(1..=500), nanos(501..=1000)]);
    let times = [row.min_us, row.p50_us, row.mean_us, row.p99_us, row.p999_us, row.max_us];
    assert_eq!(times, [0.001, 0.5, 0.5005, 0.99, 0.999, 1.0].map(Some));
    assert_eq!((row.samples, row.spread_pct), (Some(1000), Some(100.0)));
    assert_eq!((row.bandwidth_mb_s, row.lost, row.rank_avg_us), (None, None, None));
}

#[test]
fn a_percentile_needs_a_sample_beyond_it() {
    for (count, has) in [(0, [false; 3]), (99, [true, false, false]), (100, [true, true, false])] {
        let row = Row::of(&Series::default(), &[Round::new(micros(1..=count))]);
        assert_eq!([row.p50_us, row.p99_us, row.p999_us].map(|time| time.is_some()), has);
    }
}

#[test]
fn bandwidth_is_all_bytes_over_all_time() {
    let series =
        Series { sample: SampleKind::Window, line_rate_gbit_s: Some(8.0), ..Series::default() };
    let row = Row::of(&series, &[streamed(1_000_000, 10, 1), streamed(1_000_000, 10, 3)]);
    assert_eq!([row.bandwidth_mb_s, row.messages_per_s], [Some(500.0), Some(5000.0)]);
    assert_eq!(row.line_rate_pct, Some(50.0));
}

#[test]
fn a_collective_has_figures_over_ranks() {
    let series = Series { test: "osu_allreduce".into(), ranks: 4, ..Series::default() };
    let round = |late_rank| Round {
        rank_mean_picos: vec![1e6, 2e6, 3e6, 6e6],
        late_rank,
        ..streamed(1_000_000, 1, 1)
    };
    let row = Row::of(&series, &[round(Some(3)), round(None), round(Some(3))]);
    assert_eq!([row.rank_min_us, row.rank_avg_us, row.rank_max_us], [1.0, 3.0, 6.0].map(Some));
    assert_eq!((row.bus_bandwidth_mb_s, row.late_rank), (Some(1500.0), Some(3)));
    assert_eq!(Row::of(&series, &[round(Some(3)), round(None)]).late_rank, None);
}

#[test]
fn counters_add_up_unless_one_round_is_unknown_and_load_is_set_against_idle() {
    let round = |saturating| Round {
        counters: [("clean", Some(0)), ("retries", Some(2)), ("symbols", saturating)]
            .map(|(name, growth)| (name.to_owned(), growth))
            .into(),
        idle: Some(micros([2])),
        ..Round::new(micros([7]))
    };
    let row = Row::of(&Series::default(), &[round(Some(1)), round(None)]);
    assert_eq!(row.counters, "retries=4 symbols=unknown");
    assert_eq!((row.idle_p50_us, row.slowdown), (Some(2.0), Some(3.5)));
}

#[test]
fn a_round_travels_as_small_json_and_a_damaged_one_is_refused() {
    let mut recorder = Recorder::new();
    recorder.record_picos(5);
    recorder.reset();
    (0..100_000).for_each(|n| recorder.record_picos(1_000_000 + n * 37));
    let round = Round { samples: recorder.samples(), ..streamed(u128::MAX, 1, 1) };
    assert_eq!(round.samples.min_picos(), Some(1_000_000));
    let mut value = serde_json::to_value(&round).unwrap();
    assert!(value.to_string().len() < 6000);
    assert_eq!(serde_json::from_value::<Round>(value.clone()).unwrap(), round);
    value["samples"]["nanos"] = json!("AAAA");
    assert!(serde_json::from_value::<Round>(value).is_err());
}

#[test]
fn changes_ignore_state_and_the_order_of_named_items() {
    let device = |name, firmware| json!({ "name": name, "firmware": firmware, "state": "up" });
    let before = json!({ "state": 1, "gone": [1, 2], "devices": [device("x", 1), device("y", 2)] });
    let after = json!({ "state": 2, "devices": [device("y", 3), device("x", 1)] });
    let found: Vec<_> = changes(&before, &after).iter().map(ToString::to_string).collect();
    assert_eq!(found, ["devices.y.firmware: 2 -> 3", "gone: 1, 2 -> (none)"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_durations_keep_their_median_to_three_figures(
        parts in prop::collection::vec((any::<u64>(), 0..64u32), 1..40),
    ) {
        let mut picos: Vec<u64> = parts.iter().map(|(value, shift)| value >> shift).collect();
        picos.extend([0, u64::MAX]);
        let (first, rest) = picos.split_at(picos.len() / 2);
        let mut samples: Samples = first.iter().copied().collect();
        samples.merge(&rest.iter().copied().collect());
        picos.sort_unstable();
        let exact = picos[picos.len().div_ceil(2) - 1];
        prop_assert!(samples.percentile_picos(50.0).unwrap().abs_diff(exact) <= 1000 + exact / 1000);
        prop_assert_eq!((samples.min_picos(), samples.max_picos()), (Some(0), Some(u64::MAX)));
        prop_assert_eq!(samples.sum_picos(), picos.iter().map(|p| u128::from(*p)).sum::<u128>());
    }
}
