//! How many windows a stream keeps in flight, so that the link never waits for an acknowledgement.

use fabbench_results::Samples;
use std::time::Duration;

/// The messages that a rank's queues hold at first, over all its partners.
pub const FIRST_QUEUES: u64 = 1 << 10;
/// The most messages in flight on a link.
pub const MOST: u64 = 1 << 14;
/// Where the queues have room, this much more is in flight, to outlast an interrupt on the sender.
const RESERVE: Duration = Duration::from_millis(1);
/// Completions that come in bursts make a window look quick, so one probe is believed only so far.
const MOST_GROWTH: f64 = 16.0;

/// A generous estimate of the locked memory that each message in flight needs in the queues.
/// A datagram also needs a receive buffer of the MTU.
pub fn locked_bytes(datagrams: bool) -> u64 {
    if datagrams { 6 << 10 } else { 3 << 10 }
}

/// The windows in flight that a link needs, and those that it is given if there is room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depth {
    pub needed: u64,
    pub ample: u64,
}

/// The fewest windows that can show their time, when a stall may have delayed some.
pub const LEAST_WINDOWS: u64 = 8;
/// A window that lasts this long is hardly changed by a stall.
const LONG_WINDOW_PICOS: u64 = 200_000_000_000;

/// Whether these windows, from so many senders, are too few to size the link by.
pub fn are_too_few(windows: &Samples, senders: u64) -> bool {
    windows.count() < LEAST_WINDOWS * senders && windows.min_picos() < Some(LONG_WINDOW_PICOS)
}

impl Depth {
    /// `windows` are the times between the ends of windows. With too few in flight they end in
    /// groups, a round trip apart, so the quicker ones still show how long one takes on the link.
    pub fn of(round_trip: Duration, windows: &Samples) -> Self {
        let mean = windows.mean_picos().unwrap_or(0.0).max(1.0);
        let quick = windows.percentile_picos(25.0).map_or(mean, |picos| picos as f64);
        let window = quick.clamp(mean / MOST_GROWTH, mean);
        let lasting =
            |time: Duration| ((time.as_secs_f64() * 1e12 / window) as u64).saturating_add(2);
        Self { needed: lasting(2 * round_trip), ample: lasting(3 * round_trip + RESERVE) }
    }
}

/// Why a stream cannot fill its link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    Queues,
    /// The adapters allow only so many reads in flight.
    Reads(u64),
    ShortRounds,
}

impl Limit {
    /// `size` is the largest that has this limit.
    pub fn explain(self, size: &str, round_trip: Duration) -> String {
        let (cause, advice) = match self {
            Self::Queues => (
                "the queues hold too few messages".to_owned(),
                format!(
                    "Queues are limited by memlock, by --tx-depth and --rx-depth, and to {MOST} messages"
                ),
            ),
            Self::Reads(reads) => (
                format!("the adapters allow {reads} reads in flight, which are too few messages"),
                "More --qps allow more reads".to_owned(),
            ),
            Self::ShortRounds => (
                "a round has too few messages".to_owned(),
                "Give more --iters or fewer --rounds, or leave out --iters".to_owned(),
            ),
        };
        format!(
            "{cause} of up to {size} to cover the round trip of {round_trip:.1?}, so those figures \
             are below the link's rate. {advice}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depth(round_trip_us: u64, windows_us: &[u64]) -> [u64; 2] {
        let windows = windows_us.iter().map(|micros| micros * 1_000_000).collect();
        let depth = Depth::of(Duration::from_micros(round_trip_us), &windows);
        [depth.needed, depth.ample]
    }

    #[test]
    fn a_slow_link_keeps_two_windows_in_flight() {
        assert_eq!(depth(100, &[50_000; 4]), [2, 2]);
    }

    #[test]
    fn a_long_link_is_sized_by_a_windows_own_time_and_not_by_the_waits() {
        let [needed, _] = depth(500, &[42, 458, 42, 458]);
        assert_eq!(needed, 2 + 1000 / 42);
    }

    #[test]
    fn one_stalled_window_decides_nothing() {
        let millis = |times: &[u64]| times.iter().map(|time| time * 1_000_000_000).collect();
        assert!(are_too_few(&millis(&[30]), 1) && are_too_few(&millis(&[1; 8]), 2));
        assert!(!are_too_few(&millis(&[1; 8]), 1) && !are_too_few(&millis(&[500]), 1));
        assert!(depth(500, &[30_000, 42, 458, 42, 458, 42, 458, 42])[1] > 8);
    }

    #[test]
    fn completions_in_a_burst_do_not_ask_for_an_endless_queue() {
        assert_eq!(depth(100, &[0, 0, 0, 6400])[0], 2 + 200 / 100);
    }
}
