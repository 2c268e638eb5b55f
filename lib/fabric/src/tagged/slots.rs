//! The posts that a library has yet to complete.

use super::Message;
use crate::{Error, ErrorKind, Lent, Result};

struct Slot {
    _buffer: Lent,
    id: u64,
    /// The length that a receive expects.
    expected: Option<usize>,
}

/// Holds each pending post's buffer, under a number that the library hands back.
pub(crate) struct Slots {
    slots: Box<[Option<Slot>]>,
    /// A stack, so that a shallow pipeline keeps to a few cache lines.
    free: Vec<usize>,
}

impl Slots {
    pub(crate) fn new(count: usize) -> Self {
        Self { slots: (0..count).map(|_| None).collect(), free: (0..count).rev().collect() }
    }

    #[inline]
    pub(crate) fn claim(&mut self, message: &Message<'_>, is_receive: bool) -> Option<usize> {
        let number = self.free.pop()?;
        let expected = is_receive.then_some(message.len);
        self.slots[number] =
            Some(Slot { _buffer: message.buffer.hold(), id: message.id, expected });
        Some(number)
    }

    /// Lets go of a post that the library refused or failed.
    pub(crate) fn abandon(&mut self, number: usize) {
        let _ = self.release(number);
    }

    /// Lets go of a completed post and returns its id. `arrived` counts only for a receive.
    #[inline]
    pub(crate) fn complete(&mut self, number: usize, arrived: usize) -> Result<u64> {
        let slot = self.release(number).ok_or_else(|| {
            Error::new(ErrorKind::Transfer, "the library completed something that was not posted")
        })?;
        match slot.expected {
            Some(expected) if expected != arrived => Err(Error::length_mismatch(expected, arrived)),
            _ => Ok(slot.id),
        }
    }

    #[inline]
    fn release(&mut self, number: usize) -> Option<Slot> {
        let slot = self.slots.get_mut(number)?.take()?;
        self.free.push(number);
        Some(slot)
    }

    /// Holds the pending buffers for ever, for when something may still write to them.
    pub(crate) fn leak(&mut self) {
        self.slots.iter_mut().for_each(|slot| std::mem::forget(slot.take()));
    }
}
