//! Where a step's messages lie in a buffer.

use crate::protocol::all_ranks::Exchange;
use crate::protocol::pair::{Addresses, Handling};
use fabbench_fabric::Burst;
use std::ops::Range;

/// Keeps the next cold window out of the prefetchers' reach, and off the same cache sets.
const COLD_GAP: usize = PAGE + CACHE_LINE;
const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    first: Burst,
    /// Window `i` lies at `(i & mask) * step`.
    mask: u64,
    step: usize,
}

impl Layout {
    pub fn new(size: usize, window: u64, handling: Handling) -> Self {
        let (messages, lines) = (Burst::of(size).times(window), size.next_multiple_of(CACHE_LINE));
        let in_a_page = PAGE.checked_div(lines).unwrap_or(0) as u32;
        let first = match handling.addresses {
            _ if handling.cold_bytes > 0 => messages.spaced(lines),
            _ if handling.touches_data() => messages.spaced(size.next_multiple_of(8)),
            Addresses::Apart => messages.spaced(size),
            Addresses::Stepped if in_a_page > 1 => messages.spaced(lines).cycling(in_a_page),
            Addresses::SteppedEvenly => {
                let cycle = (1..=in_a_page).rfind(|&cycle| window.is_multiple_of(cycle.into()));
                cycle.map_or(messages, |cycle| messages.spaced(lines).cycling(cycle))
            }
            _ => messages,
        };
        let step = (footprint(first) + COLD_GAP).next_multiple_of(CACHE_LINE);
        Self { first, mask: (handling.cold_bytes / step).next_power_of_two() as u64 - 1, step }
    }

    /// Each of the messages that a rank sends at once has its own place, as when they are touched.
    pub fn of_exchange(&Exchange { pattern, size, handling, .. }: &Exchange) -> Self {
        Self::new(size, pattern.at_once() as u64, Handling { touch: true, ..handling })
    }

    /// A buffer size that holds this layout, and any other with a smaller size or window.
    pub fn capacity(self, handling: Handling) -> usize {
        let least = if handling.addresses == Addresses::Same { 0 } else { PAGE };
        footprint(self.first).max(least) + 2 * handling.cold_bytes
    }

    /// The offsets of the words that atomics act on.
    pub fn atomic_targets(self) -> impl Iterator<Item = usize> {
        (0..self.first.cycle.max(1) as usize).map(move |word| word * self.first.stride)
    }

    /// How often a window of atomics acts on each of those words.
    #[inline]
    pub fn atomics_per_target(self) -> u64 {
        self.first.count / u64::from(self.first.cycle.max(1))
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
        let Burst { offset, len, count, stride, .. } = self.burst(index).places();
        let distinct = if stride == 0 { 1 } else { count as usize };
        (0..distinct)
            .map(move |message| offset + message * stride)
            .map(move |start| start..start + len)
    }
}

fn footprint(burst: Burst) -> usize {
    burst.stride * (burst.places().count as usize - 1) + burst.len
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::payload::Verify;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn offsets(size: usize, window: u64, addresses: Addresses) -> Vec<usize> {
        let handling = Handling { verify: Verify::Ends, touch: false, cold_bytes: 0, addresses };
        Layout::new(size, window, handling).messages(0).map(|message| message.start).collect()
    }

    #[test]
    fn small_messages_step_through_a_page_in_whole_cache_lines() {
        let every =
            |step: usize, count: usize| Vec::from_iter((0..count).map(|place| place * step));
        assert_eq!(offsets(8, 256, Addresses::Stepped), every(64, 64));
        assert_eq!(offsets(129, 64, Addresses::Stepped), every(192, 21));
        assert_eq!(offsets(2048, 64, Addresses::Stepped), [0, 2048]);
        assert_eq!(offsets(2049, 64, Addresses::Stepped), [0]);
        assert_eq!(offsets(8, 100, Addresses::SteppedEvenly), every(64, 50));
        assert_eq!(offsets(8, 256, Addresses::Same), [0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn smaller_steps_fit_in_the_capacity(
            size in prop_oneof![0..5000usize, 0..100_000usize], stepped: bool, window in 1..100u64, shrink in 1..64u64, touch: bool, cold in 0..3usize, index: u64,
        ) {
            let addresses = if stepped { Addresses::Stepped } else { Addresses::Same };
            let handling = Handling { verify: Verify::Ends, touch, cold_bytes: [0, 1000, 5 << 20][cold], addresses };
            let capacity = Layout::new(size, window, handling).capacity(handling);
            let smaller = Layout::new(size / shrink as usize, window.div_ceil(shrink), handling);
            prop_assert!(smaller.extent().end <= capacity);
            prop_assert!(smaller.messages(index).all(|message| message.end <= smaller.extent().end));
        }
    }
}
