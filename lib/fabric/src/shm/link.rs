//! Sending and receiving over one pair of rings.

use super::arena::{Arena, PeerArena};
use super::ring::{ELSEWHERE, Elsewhere, Filled, INLINE_BYTES, Ring};
use crate::burst::Backlog;
use crate::memory::Mapping;
use crate::{Burst, Error, ErrorKind, Lent, Result};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::{copy_nonoverlapping, null};
use std::rc::Rc;

/// Above this, fetching a message early gains nothing beside the time of the copy.
const PREFETCHED_BYTES: usize = 512;

pub(super) struct Link {
    rings: Rings,
    /// Sends that found the ring full.
    sends: Backlog,
    /// Large sends that the peer has yet to copy, with their messages' numbers.
    uncopied: VecDeque<(Range<u64>, Lent)>,
    receives: Backlog,
}

struct Rings {
    outgoing: *const Ring,
    own_arena: Rc<Mapping>,
    far_arena: PeerArena,
    published: u64,
    /// How many of the published messages the peer is known to have taken.
    delivered: u64,
    taken: u64,
    /// Where the last large message lay.
    last_source: Cell<*const u8>,
}

impl Link {
    pub(super) fn new(own: &Arena, link: usize, far_arena: PeerArena) -> Self {
        let rings = Rings {
            outgoing: own.ring(link),
            own_arena: own.mapping(),
            far_arena,
            published: 0,
            delivered: 0,
            taken: 0,
            last_source: Cell::new(null()),
        };
        let uncopied = VecDeque::with_capacity(rings.outgoing().capacity() as usize + 1);
        Self { rings, sends: Backlog::new(), uncopied, receives: Backlog::new() }
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.uncopied
            .front()
            .map_or(self.rings.published, |(messages, _)| messages.start.max(self.rings.delivered))
    }

    #[inline]
    pub(super) fn received(&self) -> u64 {
        self.rings.taken
    }

    #[inline]
    pub(super) fn send(&mut self, buffer: &Lent, burst: Burst) -> Result<u64> {
        if burst.len > INLINE_BYTES
            && self.rings.offset_of(buffer.address()) >= self.rings.own_arena.len()
        {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the buffer was not allocated by this shm transport",
            ));
        }
        if self.sends.bursts.is_empty() && burst.count <= self.rings.room() {
            burst.check(buffer.host_len())?;
            // SAFETY: the burst is in bounds and, if large, in the arena; the ring has room.
            unsafe { Self::publish(&mut self.rings, &mut self.uncopied, buffer, burst) };
            self.sends.posted += burst.count;
        } else {
            self.sends.push(buffer, burst)?;
            self.publish_backlog();
        }
        // Looking now, while the message travels, keeps a cache miss away from a later send.
        if self.rings.room() == 0 {
            self.learn_what_was_taken();
        }
        Ok(self.sends.posted)
    }

    #[inline]
    pub(super) fn recv(&mut self, buffer: &Lent, burst: Burst) -> Result<u64> {
        self.receives.push(buffer, burst)
    }

    #[inline]
    pub(super) fn progress(&mut self) -> Result<()> {
        if !self.sends.bursts.is_empty() {
            self.publish_backlog();
        }
        self.take_arrivals()
    }

    /// Reads the peer's counter. That costs both sides a cache miss, so it is done only on need.
    #[inline]
    pub(super) fn learn_what_was_taken(&mut self) {
        self.rings.note_delivered(self.rings.incoming().taken());
        self.release_copied();
    }

    #[inline]
    fn release_copied(&mut self) {
        while self
            .uncopied
            .front()
            .is_some_and(|(messages, _)| messages.end <= self.rings.delivered)
        {
            self.uncopied.pop_front();
        }
    }

    fn publish_backlog(&mut self) {
        self.learn_what_was_taken();
        while let Some(cursor) = self.sends.bursts.front_mut() {
            let count = cursor.rest.count.min(self.rings.room());
            // SAFETY: `send` checked the burst, and the ring has room for this much of it.
            unsafe {
                Self::publish(
                    &mut self.rings,
                    &mut self.uncopied,
                    &cursor.buffer,
                    cursor.rest.times(count),
                )
            };
            cursor.advance(count);
            if cursor.rest.count > 0 {
                return;
            }
            self.sends.bursts.pop_front();
        }
    }

    /// # Safety
    /// The burst lies in `buffer`, which lies in the arena if the messages are large, and the ring
    /// has room for it.
    #[inline]
    unsafe fn publish(
        rings: &mut Rings,
        uncopied: &mut VecDeque<(Range<u64>, Lent)>,
        buffer: &Lent,
        burst: Burst,
    ) {
        let messages = rings.published..rings.published + burst.count;
        let (ring, taken, len) = (rings.outgoing(), rings.taken, burst.len);
        let mut from = buffer.address().wrapping_add(burst.offset);
        for message in messages.clone() {
            // SAFETY: the caller vouches for the room and for `from`. A payload holds either kind
            // of content, and is aligned for `Elsewhere`.
            unsafe {
                if len <= INLINE_BYTES {
                    ring.fill(message, len as u32, taken, |to| copy_small(from, to, len));
                } else {
                    let place = Elsewhere { offset: rings.offset_of(from), len };
                    ring.fill(message, ELSEWHERE, taken, |to| to.cast::<Elsewhere>().write(place));
                }
            }
            from = from.wrapping_add(burst.stride);
        }
        rings.published = messages.end;
        if len > INLINE_BYTES && burst.count > 0 {
            uncopied.push_back((messages, buffer.hold()));
        }
    }

    /// Fills the oldest burst of receives as far as messages have arrived.
    #[inline]
    pub(super) fn take_arrivals(&mut self) -> Result<()> {
        let Some(cursor) = self.receives.bursts.front_mut() else { return Ok(()) };
        let (first, rest) = (self.rings.taken, cursor.rest);
        let (mut count, mut delivered, mut to) = (0, 0, cursor.address());
        let ring = self.rings.incoming();
        // A lap at most, so that a sender which waits for room hears of it.
        let most = rest.count.min(ring.capacity());
        while count < most {
            let Some(slot) = ring.peek(first + count) else { break };
            // SAFETY: `recv` checked the burst, and the cursor keeps its buffer from the caller.
            unsafe { self.rings.copy_out(&slot, to, rest.len) }?;
            (count, delivered, to) = (count + 1, slot.taken, to.wrapping_add(rest.stride));
        }
        if count > 0 {
            self.rings.taken += count;
            self.rings.outgoing().publish_taken(self.rings.taken);
            cursor.advance(count);
            if count == rest.count {
                self.receives.bursts.pop_front();
            }
            self.rings.note_delivered(delivered);
            self.release_copied();
        } else if (INLINE_BYTES + 1..=PREFETCHED_BYTES).contains(&rest.len) {
            // Senders reuse buffers, so the bytes can cross together with the slot that names them.
            prefetch(self.rings.last_source.get(), rest.len);
        }
        Ok(())
    }
}

impl Drop for Link {
    /// The peer has its own mapping, so it can still copy a message after this end has gone.
    fn drop(&mut self) {
        self.learn_what_was_taken();
        self.uncopied.iter().for_each(|(_, buffer)| buffer.forbid_reclaiming());
    }
}

impl Rings {
    #[inline]
    fn outgoing(&self) -> &Ring {
        // SAFETY: the ring lies in the arena, which this value keeps mapped.
        unsafe { &*self.outgoing }
    }

    #[inline]
    fn incoming(&self) -> &Ring {
        // SAFETY: as for `outgoing`. All of a ring is in cells, so the peer may change it.
        unsafe { &*self.far_arena.ring }
    }

    #[inline]
    fn room(&self) -> u64 {
        self.outgoing().capacity() - (self.published - self.delivered)
    }

    #[inline]
    fn offset_of(&self, address: *const u8) -> usize {
        address.addr().wrapping_sub(self.own_arena.address().addr())
    }

    #[inline]
    fn note_delivered(&mut self, count: u64) {
        self.delivered = self.delivered.max(count.min(self.published));
    }

    /// # Safety
    /// `to` is valid for `len` bytes, and no reference to them exists.
    #[inline]
    unsafe fn copy_out(&self, slot: &Filled, to: *mut u8, len: usize) -> Result<()> {
        if len <= INLINE_BYTES && slot.len as usize == len {
            // SAFETY: a payload holds `INLINE_BYTES`.
            unsafe { copy_small(slot.payload, to, len) };
            return Ok(());
        }
        if slot.len != ELSEWHERE {
            return Err(Error::length_mismatch(len, slot.len as usize));
        }
        // SAFETY: a payload is large and aligned enough, and any bytes are a valid `Elsewhere`.
        let place = unsafe { slot.payload.cast::<Elsewhere>().read_volatile() };
        if place.len != len {
            return Err(Error::length_mismatch(len, place.len));
        }
        let from = self.far_arena.source(place.offset, len)?;
        // SAFETY: the source is in the peer's arena, as just checked, which is not one of our buffers.
        unsafe { copy_nonoverlapping(from, to, len) };
        self.last_source.set(from);
        Ok(())
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn prefetch(start: *const u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    for offset in (0..len).step_by(64) {
        // SAFETY: a prefetch is a hint, which accesses nothing and takes any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset).cast()) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: *const u8, _: usize) {}

/// Copies up to `INLINE_BYTES` by overlapping moves: a call to `memcpy` would halve the message rate.
///
/// # Safety
/// As for `copy_nonoverlapping`.
#[inline]
unsafe fn copy_small(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm below passes a width of at most `len`.
    let both_ends = |width: usize| unsafe {
        copy_nonoverlapping(from, to, width);
        copy_nonoverlapping(from.add(len - width), to.add(len - width), width);
    };
    match len {
        8..=16 => both_ends(8),
        17..=32 => both_ends(16),
        33.. => both_ends(32),
        4..=7 => both_ends(4),
        2..=3 => both_ends(2),
        1 => both_ends(1),
        0 => {}
    }
}
