//! The slots of a control link, and the credits that keep them from being overrun.
//!
//! Each frame uses one of the peer's slots, and says how many frames its sender has taken in. The
//! last credit is kept for a frame that returns half the slots or more, so two ends cannot both run out of credits.

use super::SLOTS;
use crate::{Burst, Lent, Messaging, Received, Result, Sent};

/// The payload of a frame. A receive names its exact length, so every frame is sent whole; this
/// much still goes inline on common adapters.
pub(super) const PIECE_BYTES: usize = 128;
const FRAME_BYTES: usize = size_of::<Frame>();

/// Its counts are totals, modulo 256: none runs further ahead than [`SLOTS`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Frame {
    frames_taken: u8,
    /// Pieces that the sender has delivered to receives.
    pub(super) pieces_taken: u8,
    /// Receives that the sender has posted on the bulk link.
    pub(super) bulk_ready: u8,
    /// 1 if the frame carries a piece.
    pub(super) has_piece: u8,
    /// The length of the whole message that the piece belongs to, in little-endian order.
    pub(super) message_len: [u8; 4],
    pub(super) piece: [u8; PIECE_BYTES],
}

impl Frame {
    pub(super) const EMPTY: Self = Self {
        frames_taken: 0,
        pieces_taken: 0,
        bulk_ready: 0,
        has_piece: 0,
        message_len: [0; 4],
        piece: [0; PIECE_BYTES],
    };
}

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
    sent: u64,
    /// How many of the frames sent the peer has taken in.
    acknowledged: u64,
    taken: u64,
    /// What the peer was last told of `taken`.
    told: u64,
}

impl Control {
    /// The registered memory of one link.
    pub(super) const BYTES: usize = 2 * SLOTS as usize * FRAME_BYTES;

    /// Posts the slots, in [`Self::BYTES`] of `memory` that nothing else uses.
    pub(super) fn new(
        inner: &mut impl Messaging,
        link: usize,
        memory: &Lent,
        start: usize,
    ) -> Result<Self> {
        Burst::of(Self::BYTES).at(start).check(memory.len())?;
        inner.recv(
            link,
            memory,
            Burst::of(FRAME_BYTES).at(start).times(SLOTS).spaced(FRAME_BYTES),
        )?;
        Ok(Self { link, memory: memory.hold(), start, sent: 0, acknowledged: 0, taken: 0, told: 0 })
    }

    #[inline]
    fn slot(&self, index: u64) -> (Burst, *mut Frame) {
        let offset = self.start + index as usize * FRAME_BYTES;
        (Burst::of(FRAME_BYTES).at(offset), self.memory.address().wrapping_add(offset).cast())
    }

    /// The next frame, if it has come. Its slot is posted again.
    #[inline]
    pub(super) fn take(&mut self, inner: &mut impl Messaging) -> Result<Option<Frame>> {
        if !inner.poll_received(Received { link: self.link, count: self.taken + 1 })? {
            return Ok(None);
        }
        let (burst, slot) = self.slot(self.taken % SLOTS);
        // SAFETY: the slot is in bounds, its receive is complete, and any bytes are a frame.
        let frame = unsafe { slot.read() };
        inner.recv(self.link, &self.memory, burst)?;
        self.taken += 1;
        catch_up(&mut self.acknowledged, frame.frames_taken);
        Ok(Some(frame))
    }

    /// Whether the peer is owed enough slots for a frame to be sent for that alone.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.taken - self.told >= SLOTS / 2
    }

    /// Sends the frame, or returns false if it must wait for credit.
    #[inline]
    pub(super) fn try_send(&mut self, inner: &mut impl Messaging, frame: Frame) -> Result<bool> {
        let allowed = self.acknowledged + SLOTS - u64::from(!self.owes_credit());
        let last_use = Sent { link: self.link, count: (self.sent + 1).saturating_sub(SLOTS) };
        if self.sent >= allowed || !inner.poll_sent(last_use)? {
            return Ok(false);
        }
        let (burst, slot) = self.slot(SLOTS + self.sent % SLOTS);
        // SAFETY: the slot is in bounds, its last send is complete, and a frame needs no alignment.
        unsafe { slot.write(Frame { frames_taken: self.taken as u8, ..frame }) };
        inner.send(self.link, &self.memory, burst)?;
        (self.sent, self.told) = (self.sent + 1, self.taken);
        Ok(true)
    }
}
