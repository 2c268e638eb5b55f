//! `fabbench coll`, and the all-rank patterns of `fabbench p2p`, as users run them.

#[path = "../support/mod.rs"]
pub mod support;

mod hosts;
mod model;
mod mpi;
mod one_host;

use fabbench_results::Row;
use std::collections::BTreeSet;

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
