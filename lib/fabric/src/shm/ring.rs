//! The layout of one direction of a link, and its memory ordering.
//!
//! Only a ring's owner writes it. The owner fills a slot and then stores its stamp with release
//! ordering; the peer sees the stamp, fences, and only then reads the slot and any buffer that it
//! names. The peer publishes how many messages it has taken with release ordering as well, so its
//! reads are over before the owner reuses the slot or the buffer.
//!
//! The peer's mapping is read-only, where Rust allows only relaxed loads: hence load, then fence.

use super::parts::{AtomicU32, AtomicU64, UnsafeCell, fence};
use std::sync::atomic::Ordering;

/// The largest message that travels inside a ring.
pub const INLINE_BYTES: usize = 48;
/// The `len` of a slot whose payload is an [`Elsewhere`].
pub(super) const ELSEWHERE: u32 = u32::MAX;

/// The number of slots is a power of two.
#[repr(C)]
pub(super) struct Ring<Slots: ?Sized = [Slot]> {
    taken: Counter,
    slots: Slots,
}

/// Kept two cache lines from its neighbours, as CPUs fetch lines in pairs.
#[repr(C, align(128))]
struct Counter(AtomicU64);

#[repr(C, align(64))]
pub(super) struct Slot {
    stamp: AtomicU32,
    len: UnsafeCell<u32>,
    /// A copy of the owner's `taken`, which saves the peer a cache miss in request-reply traffic.
    taken: UnsafeCell<u64>,
    payload: UnsafeCell<[u8; INLINE_BYTES]>,
}

/// Where a large message lies in its sender's arena.
#[repr(C)]
pub(super) struct Elsewhere {
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// A slot that the peer has filled. `payload` is valid until the message is published as taken.
pub(super) struct Filled {
    pub(super) len: u32,
    pub(super) taken: u64,
    pub(super) payload: *const u8,
}

/// Differs from the stamp one lap earlier, and on the first lap from the zeroes of a new ring.
#[inline]
fn stamp(message: u64) -> u32 {
    (message as u32).wrapping_add(1)
}

impl Ring {
    #[inline]
    pub(super) fn capacity(&self) -> u64 {
        self.slots.len() as u64
    }

    #[inline]
    fn slot(&self, message: u64) -> &Slot {
        // SAFETY: a ring has at least one slot, so the mask leaves a valid index.
        unsafe { self.slots.get_unchecked(message as usize & (self.slots.len() - 1)) }
    }

    /// Publishes a message whose payload `write` supplies.
    ///
    /// # Safety
    /// The caller owns the ring, and the peer has taken the message one lap earlier.
    #[inline]
    pub(super) unsafe fn fill(
        &self,
        message: u64,
        len: u32,
        taken: u64,
        write: impl FnOnce(*mut u8),
    ) {
        let slot = self.slot(message);
        write(slot.payload.get().cast());
        // SAFETY: the peer reads nothing but the stamp until the stamp changes.
        unsafe {
            slot.len.get().write(len);
            slot.taken.get().write(taken);
        }
        slot.stamp.store(stamp(message), Ordering::Release);
    }

    /// The message, if it has been published. It must be the first that the caller has not taken.
    #[inline]
    pub(super) fn peek(&self, message: u64) -> Option<Filled> {
        let slot = self.slot(message);
        if slot.stamp.load(Ordering::Relaxed) != stamp(message) {
            return None;
        }
        fence(Ordering::Acquire);
        // SAFETY: the owner leaves a published slot alone until it is taken. Volatile reads give
        // each field one value even if a faulty owner does not.
        let (len, taken) =
            unsafe { (slot.len.get().read_volatile(), slot.taken.get().read_volatile()) };
        Some(Filled { len, taken, payload: slot.payload.get().cast() })
    }

    /// Says how many messages the ring's owner has taken from the opposite ring.
    #[inline]
    pub(super) fn publish_taken(&self, count: u64) {
        self.taken.0.store(count, Ordering::Release);
    }

    #[inline]
    pub(super) fn taken(&self) -> u64 {
        let count = self.taken.0.load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        count
    }
}

#[cfg(test)]
impl Ring {
    /// A ring as a new arena holds it.
    pub(super) fn zeroed<const SLOTS: usize>() -> Box<Self> {
        let slot = |_| Slot {
            stamp: AtomicU32::new(0),
            len: UnsafeCell::new(0),
            taken: UnsafeCell::new(0),
            payload: UnsafeCell::new([0; INLINE_BYTES]),
        };
        let slots: [Slot; SLOTS] = std::array::from_fn(slot);
        Box::new(Ring { taken: Counter(AtomicU64::new(0)), slots })
    }
}
