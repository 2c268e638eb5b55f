//! Message contents that the receiver can work out for itself.

use fabbench_fabric::{Error, ErrorKind, Exposed, Lent, MemoryKind, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;

const CHUNK: usize = 8 << 10;
/// Each copy to or from a GPU costs microseconds, so it takes this much.
const GPU_CHUNK: usize = 1 << 20;
/// With `--touch`, one byte in this many is written and read.
const TOUCH_STEP: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verify {
    /// Not at all
    Off,
    /// After each round, outside the timed part
    #[default]
    Ends,
    /// Every message, inside the timed part, which lowers the figures
    All,
}

/// A buffer's content: each byte depends on the seed and on its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Payload {
    seed: u64,
    flip: u8,
    touch: Option<u8>,
}

/// Memory to fill or check.
pub enum Area<'a> {
    Own(&'a mut [u8]),
    Exposed(&'a Exposed),
    Gpu(&'a mut Lent),
}

impl<'a> Area<'a> {
    /// A buffer that has no post in flight.
    #[inline]
    pub fn of(buffer: &'a mut Lent) -> Result<Self> {
        match buffer.kind() {
            MemoryKind::Gpu => Ok(Self::Gpu(buffer)),
            _ => buffer.borrow_back().map(Self::Own),
        }
    }

    /// The eight bytes at `offset`, as an atomic leaves them.
    #[inline]
    pub fn word_at(&self, offset: usize) -> Result<u64> {
        let mut word = [0; 8];
        self.copy_out(offset, &mut word).map(|()| u64::from_ne_bytes(word))
    }

    fn is_on_gpu(&self) -> bool {
        match self {
            Self::Own(_) => false,
            Self::Exposed(exposed) => exposed.kind() == MemoryKind::Gpu,
            Self::Gpu(_) => true,
        }
    }

    #[inline]
    fn copy_in(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        match self {
            Self::Own(own) => own[offset..][..from.len()].copy_from_slice(from),
            Self::Exposed(exposed) => exposed.copy_in(offset, from)?,
            Self::Gpu(buffer) => buffer.copy_in(offset, from)?,
        }
        Ok(())
    }

    #[inline]
    fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        match self {
            Self::Own(own) => into.copy_from_slice(&own[offset..][..into.len()]),
            Self::Exposed(exposed) => exposed.copy_out(offset, into)?,
            Self::Gpu(buffer) => buffer.copy_out(offset, into)?,
        }
        Ok(())
    }
}

impl Payload {
    pub fn new(seed: u64, rank: usize) -> Self {
        Self { seed: mix(mix(seed) ^ rank as u64), flip: 0, touch: None }
    }

    /// Differs in every byte from the generations within 254 of it, so that stale data never passes.
    pub fn generation(self, number: u64) -> Self {
        Self { flip: (number % 255) as u8, ..self }
    }

    /// Differs in every byte from every generation: what a buffer holds until data arrives.
    pub fn poison(self) -> Self {
        Self { flip: 255, ..self }
    }

    /// As it is once `mark` is written to one byte in `TOUCH_STEP` of each message.
    pub fn touched(self, mark: u8) -> Self {
        Self { touch: Some(mark), ..self }
    }

    pub fn word(self, index: usize) -> u64 {
        mix(self.seed.wrapping_add(index as u64)) ^ u64::from_ne_bytes([self.flip; 8])
    }

    pub fn byte(self, offset: usize) -> u8 {
        self.word(offset / 8).to_le_bytes()[offset % 8]
    }

    pub fn fill(self, area: &mut Area, range: Range<usize>) -> Result<()> {
        if area.is_on_gpu() {
            return self.fill_gpu(area, range);
        }
        self.in_chunks(range, |offset, bytes| area.copy_in(offset, bytes))
    }

    #[inline(never)]
    fn fill_gpu(self, area: &mut Area, range: Range<usize>) -> Result<()> {
        let mut copy = Vec::new();
        gpu_chunks(range).try_for_each(|part| {
            copy.clear();
            self.in_chunks(part.clone(), |_, bytes| {
                copy.extend_from_slice(bytes);
                Ok(())
            })?;
            area.copy_in(part.start, &copy)
        })
    }

    /// Fails unless `range`, which is one message, holds this payload.
    pub fn check(self, area: &Area, range: Range<usize>) -> Result<()> {
        if area.is_on_gpu() {
            return self.check_gpu(area, range);
        }
        self.in_chunks(range.clone(), |offset, expected| {
            let mut copy;
            let found = match area {
                Area::Own(own) => &own[offset..][..expected.len()],
                _ => {
                    copy = [0; CHUNK];
                    area.copy_out(offset, &mut copy[..expected.len()])?;
                    &copy[..expected.len()]
                }
            };
            self.compare(&range, offset, found, expected)
        })
    }

    #[inline(never)]
    fn check_gpu(self, area: &Area, range: Range<usize>) -> Result<()> {
        let mut copy = vec![0; range.len().min(GPU_CHUNK)];
        gpu_chunks(range.clone()).try_for_each(|part| {
            area.copy_out(part.start, &mut copy[..part.len()])?;
            self.in_chunks(part.clone(), |offset, expected| {
                let found = &copy[offset - part.start..][..expected.len()];
                self.compare(&range, offset, found, expected)
            })
        })
    }

    #[inline]
    fn compare(
        self,
        message: &Range<usize>,
        offset: usize,
        found: &[u8],
        expected: &[u8],
    ) -> Result<()> {
        if found == expected {
            Ok(())
        } else {
            Err(self.mismatch(message, offset, found, expected))
        }
    }

    fn in_chunks(
        self,
        range: Range<usize>,
        mut each: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut words = [[0; 8]; CHUNK / 8 + 1];
        for offset in range.clone().step_by(CHUNK) {
            let (skip, len) = (offset % 8, CHUNK.min(range.end - offset));
            for (index, word) in words[..(skip + len).div_ceil(8)].iter_mut().enumerate() {
                *word = self.word(offset / 8 + index).to_le_bytes();
            }
            let bytes = &mut words.as_flattened_mut()[skip..][..len];
            if let Some(mark) = self.touch {
                write_touched(bytes, mark);
            }
            each(offset, bytes)?;
        }
        Ok(())
    }

    #[cold]
    fn mismatch(
        self,
        message: &Range<usize>,
        offset: usize,
        found: &[u8],
        expected: &[u8],
    ) -> Error {
        let at =
            found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        let untouched = (at..found.len()).all(|at| found[at] == self.poison().byte(offset + at));
        let (byte, size) = (offset + at - message.start, message.len());
        let what = match byte {
            0 if untouched => format!(
                "no data arrived for a message of {size} bytes, though it was reported complete"
            ),
            _ => format!(
                "byte {byte} of a message of {size} bytes is {:#04x}, not {:#04x}",
                found[at], expected[at]
            ),
        };
        verification_failed(what)
    }
}

fn gpu_chunks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(GPU_CHUNK).map(move |start| start..end.min(start + GPU_CHUNK))
}

/// Writes one byte in `TOUCH_STEP` of a message. Whole lines come apart, so that the loop unrolls.
#[inline]
pub fn write_touched(message: &mut [u8], mark: u8) {
    let (lines, rest) = message.as_chunks_mut::<TOUCH_STEP>();
    lines.iter_mut().for_each(|line| line[0] = mark);
    rest.iter_mut().take(1).for_each(|byte| *byte = mark);
}

/// Reads the same bytes.
#[inline]
pub fn read_touched(message: &[u8]) {
    let (lines, rest) = message.as_chunks::<TOUCH_STEP>();
    std::hint::black_box(
        lines.iter().fold(rest.first().map_or(0, |byte| *byte), |sum, line| sum ^ line[0]),
    );
}

#[cold]
pub fn verification_failed(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Corrupt, format_args!("verification failed: {what}"))
        .advise("Do not trust this link: check the adapters, their firmware and the hosts' memory")
}

/// One round of multiply and fold: enough that no two places or seeds agree by pattern.
#[inline]
fn mix(value: u64) -> u64 {
    let product = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn filled(payload: Payload, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.end];
        payload.fill(&mut Area::Own(&mut bytes), range).unwrap();
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_flipped_bit_is_found(seed: u64, start in 0..100usize, len in 1..20_000usize, place: usize, bit in 0..8) {
            let (payload, range) = (Payload::new(seed, 1), start..start + len);
            let mut bytes = filled(payload, 0..range.end);
            payload.check(&Area::Own(&mut bytes), range.clone()).unwrap();
            bytes[start + place % len] ^= 1u8 << bit;
            let error = payload.check(&Area::Own(&mut bytes), range).unwrap_err().to_string();
            prop_assert!(error.contains(&format!("byte {} of", place % len)), "{}", error);
        }
    }

    #[test]
    fn neither_poison_nor_a_recent_generation_passes_even_for_one_byte() {
        let payload = Payload::new(7, 0);
        for number in (2..600).chain(u64::from(u32::MAX) - 2..u64::from(u32::MAX) + 3) {
            for stale in
                [payload.poison(), payload.generation(number - 1), payload.generation(number - 2)]
            {
                assert!(
                    payload
                        .generation(number)
                        .check(&Area::Own(&mut filled(stale, 0..1)), 0..1)
                        .is_err()
                );
            }
        }
        let error =
            payload.check(&Area::Own(&mut filled(payload.poison(), 0..9)), 0..9).unwrap_err();
        assert!(error.to_string().contains("no data arrived"), "{error}");
    }
}
