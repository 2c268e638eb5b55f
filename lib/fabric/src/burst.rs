//! The unit of posting: one message, or many of one length.

use crate::{Error, ErrorKind, Lent, Result};
use std::collections::VecDeque;

/// `count` messages of `len` bytes; message `i` lies at `offset + i * stride` in its buffer.
///
/// Posting a whole window in one call lets a transport check bounds once and use post lists. Only
/// messages are matched, so the two ends of a link may group them into different bursts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Burst {
    /// Where the first message starts.
    pub offset: usize,
    /// Bytes in each message.
    pub len: usize,
    /// Number of messages.
    pub count: u64,
    /// Distance between the starts of messages. With 0, all use the same bytes.
    pub stride: usize,
    /// After this many messages, the next lies at `offset` again. With 0, none does. Only the verbs
    /// transports accept a cycle.
    pub cycle: u32,
    /// The caller will not wait for this burst, but for a later one on the same link. An adapter is
    /// then not asked for a completion, so a wait for this burst alone may never end.
    pub unsignalled: bool,
}

impl Burst {
    /// One message, from the start of its buffer.
    #[inline]
    pub const fn of(len: usize) -> Self {
        Self { offset: 0, len, count: 1, stride: 0, cycle: 0, unsignalled: false }
    }

    /// The same, starting at `offset`.
    #[must_use]
    #[inline]
    pub const fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The same, with `count` messages.
    #[must_use]
    #[inline]
    pub const fn times(self, count: u64) -> Self {
        Self { count, ..self }
    }

    /// The same, with each message `stride` bytes after the last.
    #[must_use]
    #[inline]
    pub const fn spaced(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The same, returning to the first message's place after every `cycle` messages.
    #[must_use]
    #[inline]
    pub const fn cycling(self, cycle: u32) -> Self {
        Self { cycle, ..self }
    }

    /// One message for each place that this burst uses.
    #[must_use]
    #[inline]
    pub fn places(self) -> Self {
        let count = if self.cycle == 0 { self.count } else { self.count.min(self.cycle.into()) };
        Self { count, cycle: 0, ..self }
    }

    /// Fails unless every message lies within `capacity` bytes, with no cycle.
    #[inline(always)]
    pub(crate) fn check(self, capacity: usize) -> Result<()> {
        let last = u128::from(self.count.saturating_sub(1)) * self.stride as u128;
        if last + self.offset as u128 + self.len as u128 <= capacity as u128 && self.cycle == 0 {
            Ok(())
        } else {
            // Passing all of `self` would copy it on every call: see `push_in_place`.
            Err(outside(self.offset, self.len, self.stride, self.count, self.cycle, capacity))
        }
    }
}

#[cold]
fn outside(
    offset: usize,
    len: usize,
    stride: usize,
    count: u64,
    cycle: u32,
    capacity: usize,
) -> Error {
    if cycle != 0 {
        return Error::new(ErrorKind::Unsupported, "only verbs can post a burst with a cycle");
    }
    let burst = Burst::of(len).at(offset).times(count).spaced(stride);
    let why = if capacity == 0 { ": the buffer is empty, or on a GPU" } else { "" };
    Error::new(
        ErrorKind::InvalidInput,
        format_args!("{burst:?} does not fit in {capacity} bytes{why}"),
    )
}

/// The part of a posted burst that a transport has yet to start. It keeps the buffer out of the
/// caller's reach.
pub(crate) struct Cursor {
    pub(crate) buffer: Lent,
    pub(crate) rest: Burst,
}

impl Cursor {
    /// The address of the next message, valid for `rest.len` bytes while `rest.count` is not 0.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.buffer.address().wrapping_add(self.rest.offset)
    }

    #[inline]
    pub(crate) fn advance(&mut self, messages: u64) {
        self.rest.count -= messages;
        self.rest.offset =
            self.rest.offset.wrapping_add(self.rest.stride.wrapping_mul(messages as usize));
    }
}

/// One direction of a link: bursts in the order posted, and how many messages that makes.
pub(crate) struct Backlog {
    pub(crate) bursts: VecDeque<Cursor>,
    pub(crate) posted: u64,
}

impl Backlog {
    pub(crate) fn new() -> Self {
        // Room for the deepest pipeline of any benchmark, so that timed loops never allocate.
        Self { bursts: VecDeque::with_capacity(16), posted: 0 }
    }

    /// Queues a burst after checking its bounds, and returns the number of messages ever posted.
    #[inline(always)]
    pub(crate) fn push(&mut self, buffer: &Lent, burst: Burst) -> Result<u64> {
        self.push_within(buffer, burst, buffer.host_len())
    }

    /// The same for a transport that can reach `capacity` bytes of the buffer.
    #[inline(always)]
    pub(crate) fn push_within(
        &mut self,
        buffer: &Lent,
        burst: Burst,
        capacity: usize,
    ) -> Result<u64> {
        burst.check(capacity)?;
        if burst.count > 0 {
            // Field by field, or this too would be a copy through the stack.
            let Burst { offset, len, count, stride, cycle, unsignalled } = burst;
            push_in_place(&mut self.bursts, || {
                let rest = Burst { offset, len, count, stride, cycle, unsignalled };
                Cursor { buffer: buffer.hold(), rest }
            });
            self.posted = self.posted.saturating_add(burst.count);
        }
        Ok(self.posted)
    }
}

/// Writes the fields straight into the queue. `push_back` copies them through the stack, and such a
/// copy stalls until all earlier stores are done, such as those of the last message to its peer.
#[inline(always)]
pub(crate) fn push_in_place<T>(queue: &mut VecDeque<T>, item: impl FnOnce() -> T) {
    queue.extend(std::iter::once_with(item));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_cover_the_last_message_and_cannot_overflow() {
        let burst = Burst::of(8).at(4).times(3).spaced(16);
        assert!(burst.check(44).is_ok());
        assert!(burst.check(43).is_err());
        assert!(burst.times(1000).cycling(3).places().check(44).is_ok());
        assert!(burst.times(1000).cycling(4).places().check(44).is_err());
        assert!(burst.cycling(3).check(44).is_err());
        assert!(Burst::of(0).at(5).check(4).is_err());
        assert!(Burst::of(8).times(u64::MAX).check(8).is_ok());
        assert!(
            Burst::of(usize::MAX)
                .at(usize::MAX)
                .times(u64::MAX)
                .spaced(usize::MAX)
                .check(usize::MAX)
                .is_err()
        );
    }
}
