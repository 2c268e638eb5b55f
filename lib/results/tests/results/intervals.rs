use std::time::{Duration, SystemTime};

use fabbench_results::{Intervals, Round, Row, RunInfo, RunWriter, SampleKind, Series, timelines};

use crate::formulas::{micros, streamed};

fn millis(time: u64) -> Duration {
    Duration::from_millis(time)
}

fn rows(intervals: &mut Intervals, sample: SampleKind, count: usize) -> Vec<Row> {
    let series = Series { sample, size_bytes: 1_000_000, ..Series::default() };
    (0..count).map(|_| intervals.take(&series)).collect()
}

#[test]
fn a_burst_in_the_warm_up_does_not_raise_the_rate() {
    let mut intervals = Intervals::new(millis(1000));
    let (elapsed, loop_time) = (millis(50), Some(millis(51)));
    let step = Round { elapsed, loop_time, warm_up_share: 1.0, ..streamed(5_000_000, 5, 1) };
    intervals.add(millis(0), millis(100), step);
    assert_eq!(rows(&mut intervals, SampleKind::Window, 1)[0].bandwidth_mb_s, Some(100.0));
}

#[test]
fn a_stalled_step_lowers_every_interval_that_it_covers() {
    let mut intervals = Intervals::new(millis(1000));
    // Each step moves 10 MB, half of it in its warm-up. One takes 2.5 s, nearly all in its warm-up.
    let times = [100; 10].into_iter().chain([2500]).chain([100; 5]);
    times.fold(0, |start, time| {
        let (elapsed, loop_time) = (millis(50), Some(millis(time)));
        let step = Round { elapsed, loop_time, warm_up_share: 1.0, ..streamed(5_000_000, 5, 1) };
        intervals.add(millis(start), millis(100), step);
        start + time
    });
    let rows = rows(&mut intervals, SampleKind::Window, 5);
    let figures = Vec::from_iter(rows.iter().map(|row| row.bandwidth_mb_s));
    assert_eq!(figures, [Some(100.0), Some(4.0), Some(4.0), Some(52.0), None]);
    assert!(rows.iter().all(|row| row.messages_per_s == row.bandwidth_mb_s));
    assert_eq!(
        Row::of(&Series::default(), intervals.total().as_slice()).bandwidth_mb_s,
        Some(40.0)
    );
}

#[test]
fn a_stall_in_a_latency_tests_warm_up_is_a_sample() {
    let mut intervals = Intervals::new(millis(1000));
    for (start, time) in [(0, 1000), (1000, 3900)] {
        let (elapsed, loop_time) = (millis(900), Some(millis(time)));
        intervals.add(
            millis(start),
            millis(1000),
            Round { elapsed, loop_time, ..Round::new(micros([2])) },
        );
    }
    let rows = rows(&mut intervals, SampleKind::RoundTrip, 3);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.max_us)), [Some(2.0), Some(3e6), None]);
}

#[test]
fn a_long_timeline_keeps_its_worst_interval_and_its_gaps() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = RunWriter::create(Some(folder.path()), RunInfo::default()).unwrap();
    for second in 1..=20_000 {
        let bandwidth_mb_s = (second != 5).then_some(if second == 12_345 { 125.0 } else { 1250.0 });
        let (test, sample, time_s) = ("bw".into(), Some(SampleKind::Window), Some(second.into()));
        let row = Row { test, sample, time_s, bandwidth_mb_s, ..Row::default() };
        writer.append_interval(&row, SystemTime::now()).unwrap();
    }
    let [link] = &timelines(folder.path()).unwrap()[..] else { panic!("not one link") };
    assert_eq!((link.per_point, link.points.len()), (64, 313));
    let low = Vec::from_iter(link.points.iter().filter(|point| point.value != Some(10.0)));
    assert_eq!((low.len(), low[0].time_s, low[0].value), (1, 12_345.0, Some(1.0)));
    assert!(link.points[0].has_gap && !link.points[1].has_gap);
}
