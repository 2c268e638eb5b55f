//! The slots of a control link, and the credits that keep them from being overrun.
//!
//! Each frame uses one of the peer's slots, and says how many its sender has posted again. The
//! last credit is kept for a frame that returns half the slots or more, so two ends cannot both run out of credits.

use super::SLOTS;
use crate::{Burst, Lent, Messaging, Received, Result, Sent};

const HEADER_BYTES: usize = size_of::<Header>();
const CACHE_LINE: usize = 64;
/// Slots are posted again once a frame has left, or at the latest when this many wait.
const MOST_UNPOSTED: u64 = SLOTS / 4;
/// One send in this many asks for a completion.
const SIGNAL_EVERY: u64 = SLOTS / 2;

/// The start of a frame. Its counts are totals, modulo 256: none runs further ahead than [`SLOTS`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Header {
    slots_posted: u8,
    /// Small messages that the sender has delivered to receives.
    pub(super) small_taken: u8,
    /// Receives that the sender has posted on the bulk link.
    pub(super) bulk_ready: u8,
    /// 1 if a message follows.
    has_message: u8,
    /// Its length, in little-endian order.
    message_len: [u8; 4],
}

/// A header, and its message if it has one.
pub(super) type Frame<'a> = (Header, Option<&'a [u8]>);

/// Brings a total up to the value whose low byte a frame gives.
#[inline]
pub(super) fn catch_up(total: &mut u64, low_byte: u8) {
    *total += u64::from(low_byte.wrapping_sub(*total as u8));
}

pub(super) struct Control {
    link: usize,
    memory: Lent,
    /// Where this link's incoming slots start. Its outgoing ones follow.
    start: usize,
    /// The longest message that a slot holds.
    pub(super) eager_bytes: usize,
    /// Whether a frame may be shorter than its slot.
    sends_short: bool,
    sent: u64,
    /// How many slots the peer has posted again.
    acknowledged: u64,
    taken: u64,
    reposted: u64,
    /// What the peer was last told of `reposted`.
    told: u64,
}

impl Control {
    /// The registered memory of one link.
    pub(super) fn bytes(eager_bytes: usize) -> usize {
        2 * SLOTS as usize * Self::slot_bytes(eager_bytes)
    }

    #[inline]
    fn slot_bytes(eager_bytes: usize) -> usize {
        (HEADER_BYTES + eager_bytes).next_multiple_of(CACHE_LINE)
    }

    /// Posts the slots, in [`Self::bytes`] of `memory` that nothing else uses.
    pub(super) fn new(
        inner: &mut impl Messaging,
        link: usize,
        (memory, start): (&Lent, usize),
        eager_bytes: usize,
    ) -> Result<Self> {
        Burst::of(Self::bytes(eager_bytes)).at(start).check(memory.len())?;
        let (sends_short, memory) = (inner.allow_short_messages(link)?, memory.hold());
        let (sent, acknowledged, taken, reposted, told) = Default::default();
        let this = Self {
            link,
            memory,
            start,
            eager_bytes,
            sends_short,
            sent,
            acknowledged,
            taken,
            reposted,
            told,
        };
        let first = this.slot(0).0;
        inner.recv(link, &this.memory, first.times(SLOTS).spaced(first.len))?;
        Ok(this)
    }

    #[inline]
    fn slot(&self, index: u64) -> (Burst, *mut u8) {
        let len = Self::slot_bytes(self.eager_bytes);
        let offset = self.start + index as usize * len;
        (Burst::of(len).at(offset), self.memory.address().wrapping_add(offset))
    }

    /// The next frame's header and message, if it has come.
    #[inline]
    pub(super) fn take(&mut self, inner: &mut impl Messaging) -> Result<Option<Frame<'_>>> {
        if self.taken - self.reposted >= MOST_UNPOSTED {
            self.repost(inner)?;
        }
        if !inner.poll_received(Received { link: self.link, count: self.taken + 1 })? {
            return self.repost(inner).map(|()| None);
        }
        let slot = self.slot(self.taken % SLOTS).1;
        // SAFETY: the slot is in bounds, its receive is complete, and any bytes are a header.
        let header = unsafe { slot.cast::<Header>().read() };
        self.taken += 1;
        catch_up(&mut self.acknowledged, header.slots_posted);
        let len = (u32::from_le_bytes(header.message_len) as usize).min(self.eager_bytes);
        // SAFETY: these bytes lie in the slot, which cannot be posted again while they are borrowed.
        let message = unsafe { std::slice::from_raw_parts(slot.add(HEADER_BYTES), len) };
        Ok(Some((header, (header.has_message != 0).then_some(message))))
    }

    #[inline]
    fn repost(&mut self, inner: &mut impl Messaging) -> Result<()> {
        while self.reposted < self.taken {
            inner.recv(self.link, &self.memory, self.slot(self.reposted % SLOTS).0)?;
            self.reposted += 1;
        }
        Ok(())
    }

    /// Whether the peer is owed enough slots for a frame to be sent for that alone.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.reposted - self.told >= SLOTS / 2
    }

    /// Sends a frame, or returns false if it must wait for credit.
    #[inline]
    pub(super) fn try_send(
        &mut self,
        inner: &mut impl Messaging,
        [small_taken, bulk_ready]: [u8; 2],
        message: Option<&[u8]>,
    ) -> Result<bool> {
        let allowed = self.acknowledged + SLOTS - u64::from(!self.owes_credit());
        let last_use = Sent { link: self.link, count: (self.sent + 1).saturating_sub(SLOTS) };
        if self.sent >= allowed || !inner.poll_sent(last_use)? {
            return Ok(false);
        }
        let (bytes, (mut burst, slot)) =
            (message.unwrap_or_default(), self.slot(SLOTS + self.sent % SLOTS));
        assert!(bytes.len() <= self.eager_bytes);
        let header = Header {
            slots_posted: self.reposted as u8,
            small_taken,
            bulk_ready,
            has_message: message.is_some().into(),
            message_len: (bytes.len() as u32).to_le_bytes(),
        };
        // SAFETY: the slot is in bounds and holds both, and its last send is complete.
        unsafe {
            slot.cast::<Header>().write(header);
            slot.add(HEADER_BYTES).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        if self.sends_short {
            burst.len = HEADER_BYTES + bytes.len();
        }
        (self.sent, self.told) = (self.sent + 1, self.reposted);
        burst.unsignalled = !self.sent.is_multiple_of(SIGNAL_EVERY);
        inner.send(self.link, &self.memory, burst)?;
        self.repost(inner).map(|()| true)
    }
}
