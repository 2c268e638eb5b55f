//! `fabbench coll`, and the all-rank patterns of `fabbench p2p`, as users run them.

#[path = "../support/mod.rs"]
pub mod support;

mod hosts;
mod model;
mod mpi;
mod nccl;
mod one_host;

use fabbench_results::{Row, Run};
use std::collections::BTreeSet;
use support::Ended;

/// Every algorithm of every collective, checked in every iteration, with small and large messages.
const COLLECTIVES: &str =
    "coll --test all --algorithm all --sizes 12,9000 --iters 2 --rounds 1 --verify all";
/// Likewise the patterns that take any number of ranks.
const PATTERNS: &str = "p2p --test sendrecv,exchange,sendrecv_replace,unirandom,birandom,corandom \
                        --sizes 0,300,9000 --iters 20 --rounds 1 --verify all";

/// Checks the rows of [`COLLECTIVES`].
#[track_caller]
fn assert_all_collectives(rows: &[Row], transport: &str, ranks: u64) {
    let tests = BTreeSet::from_iter(rows.iter().map(|row| &row.test));
    let algorithms = BTreeSet::from_iter(rows.iter().map(|row| (&row.test, &row.algorithm)));
    assert_eq!((tests.len(), algorithms.len(), rows.len()), (13, 30, 58));
    assert_checked(rows, transport, ranks);
}

#[track_caller]
fn assert_checked(rows: &[Row], transport: &str, ranks: u64) {
    for row in rows {
        assert_eq!((&*row.transport, row.ranks, &*row.verify), (transport, Some(ranks), "all"));
        // The mean of the slowest times is at least any one rank's mean, to the last digit shown.
        assert!(row.mean_us.unwrap() * 1.00001 >= row.rank_max_us.unwrap(), "{row:?}");
        assert!(
            row.rank_min_us <= row.rank_avg_us && row.rank_avg_us <= row.rank_max_us,
            "{row:?}"
        );
    }
}

/// Runs OSU's and IMB's one-sided tests, and reads their output back as those tools' logs.
#[track_caller]
fn assert_one_sided(run: impl Fn(&str) -> Ended) {
    let osu = "osu_put_latency,osu_get_latency,osu_fop_latency,osu_cas_latency,osu_put_bw,osu_get_bw,osu_put_bibw";
    let imb = "Unidir_put,Unidir_get,Fetch_and_op,Compare_and_swap";
    for (tests, format) in [(osu, "osu"), (imb, "imb")] {
        let ended =
            run(&format!("p2p --test {tests} --sizes 8 --iters 3 --rounds 1 --format {format}"));
        let (saved, log) =
            (ended.rows(), Run::open(&ended.folder.path().join("stdout")).unwrap().rows);
        assert!(log.iter().map(|row| &*row.test).eq(tests.split(',')), "{}", ended.output);
        for (read, saved) in log.iter().zip(saved) {
            let figure = |row: &Row| if row.is_stream() { row.bandwidth_mb_s } else { row.mean_us };
            assert_eq!(read.sample, saved.sample);
            assert!(
                (figure(read).unwrap() - figure(&saved).unwrap()).abs() < 0.011,
                "{}",
                ended.output
            );
        }
    }
}
