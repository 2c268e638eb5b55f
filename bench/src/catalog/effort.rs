//! How much of each size a test measures.

use serde::Serialize;
use std::time::Duration;

const LONGEST_DEFAULT_TIME: Duration = Duration::from_secs(5);
const ROUND_TRIPS_IN_A_ROUND: f64 = 100.0;

/// How much of one size to measure, over all rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    Time(Duration),
    /// Without `warm_up`, a tenth of each round.
    Samples {
        count: u64,
        warm_up: Option<u64>,
    },
}

impl Effort {
    /// Lengthens a default time on a long link. Each round includes the round trip in which its
    /// last window is acknowledged, which must be a small part of it.
    pub fn covering(self, round_trip: Duration, rounds: u64) -> Self {
        let enough = round_trip.mul_f64(ROUND_TRIPS_IN_A_ROUND * rounds as f64);
        match self {
            Self::Time(time) => Self::Time(time.max(enough.min(LONGEST_DEFAULT_TIME))),
            samples => samples,
        }
    }

    /// OSU's counts, which drop above 8 KiB: (timed, warm-up) for small and for large messages.
    pub fn osu(size: usize, small: (u64, u64), large: (u64, u64)) -> Self {
        let (count, warm_up) = if size <= 8 << 10 { small } else { large };
        Self::Samples { count, warm_up: Some(warm_up) }
    }

    /// IMB's counts: `most`, or fewer if they would move more than `volume` bytes.
    pub fn imb(size: usize, most: u64, volume: u64) -> Self {
        Self::Samples { count: (volume / size.max(1) as u64).clamp(1, most), warm_up: None }
    }
}
