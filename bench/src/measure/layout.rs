//! Where a step's messages lie in a buffer.

use crate::protocol::pair::Handling;
use fabbench_fabric::Burst;
use std::ops::Range;

/// Keeps the next cold window out of the prefetchers' reach, and off the same cache sets.
const COLD_GAP: usize = 4096 + 64;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    first: Burst,
    /// Window `i` lies at `(i & mask) * step`.
    mask: u64,
    step: usize,
}

impl Layout {
    /// Messages of a window share their bytes, as in OSU and perftest, unless each must be handled.
    pub fn new(size: usize, window: u64, handling: Handling) -> Self {
        let stride = match handling.cold_bytes {
            0 if handling.hands_on() => size.next_multiple_of(8),
            0 => 0,
            _ => size.next_multiple_of(64),
        };
        let first = Burst::of(size).times(window).spaced(stride);
        let step = (footprint(first) + COLD_GAP).next_multiple_of(64);
        Self { first, mask: (handling.cold_bytes / step).next_power_of_two() as u64 - 1, step }
    }

    /// A buffer size that holds this layout, and any other with a smaller size or window.
    pub fn capacity(self, handling: Handling) -> usize {
        footprint(self.first) + 2 * handling.cold_bytes
    }

    #[inline]
    pub fn burst(self, index: u64) -> Burst {
        self.first.at((index & self.mask) as usize * self.step)
    }

    /// How many windows pass before a place is used again.
    pub fn places(self) -> u64 {
        self.mask + 1
    }

    /// The bytes in use.
    pub fn extent(self) -> Range<usize> {
        0..self.mask as usize * self.step + footprint(self.first)
    }

    /// The distinct messages of a window.
    pub fn messages(self, index: u64) -> impl Iterator<Item = Range<usize>> {
        let Burst { offset, len, count, stride } = self.burst(index);
        let distinct = if stride == 0 { 1 } else { count as usize };
        (0..distinct)
            .map(move |message| offset + message * stride)
            .map(move |start| start..start + len)
    }
}

fn footprint(burst: Burst) -> usize {
    burst.stride * (burst.count as usize - 1) + burst.len
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::Verify;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn smaller_steps_fit_in_the_capacity(
            size in 0..100_000usize, window in 1..100u64, shrink in 1..64u64, touch: bool, cold in 0..3usize, index: u64,
        ) {
            let handling = Handling { verify: Verify::Ends, touch, cold_bytes: [0, 1000, 5 << 20][cold] };
            let capacity = Layout::new(size, window, handling).capacity(handling);
            let smaller = Layout::new(size / shrink as usize, window.div_ceil(shrink), handling);
            prop_assert!(smaller.extent().end <= capacity);
            prop_assert!(smaller.messages(index).all(|message| message.end <= smaller.extent().end));
        }
    }
}
