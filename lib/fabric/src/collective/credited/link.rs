//! One link's messages: small ones in pieces through the slots, large ones once the peer is ready.
//!
//! Both ends know each message's length, so the two kinds need no order between them. Pieces that
//! come early are set aside, up to a window, so that they never keep a notice from getting through.

use super::control::{Control, Frame, PIECE_BYTES, catch_up};
use super::{EAGER_BYTES, SLOTS};
use crate::burst::Cursor;
use crate::{Burst, Error, ErrorKind, Lent, Messaging, Received, Result, Sent};
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::copy_nonoverlapping;

/// The most pieces that may be sent ahead of their receives.
const WINDOW: u64 = SLOTS;

/// The pending posts of one direction. Messages are numbered in the order posted.
#[derive(Default)]
struct Posts {
    posted: u64,
    /// Bursts of small messages, each after the number of its next message.
    small: VecDeque<(u64, Cursor)>,
    /// The bytes of the oldest small message that have been moved.
    moved: usize,
    large: VecDeque<Range<u64>>,
    large_posted: u64,
    large_done: u64,
}

impl Posts {
    /// Notes a burst, and returns whether its messages are large.
    #[inline]
    fn push(&mut self, buffer: &Lent, burst: Burst) -> Result<bool> {
        burst.check(buffer.host_len())?;
        let first = self.posted;
        // A count that wrapped would report pending messages as complete.
        self.posted = first.checked_add(burst.count).ok_or_else(too_many_messages)?;
        let large = burst.count > 0 && burst.len > EAGER_BYTES;
        if large {
            self.large.push_back(first..self.posted);
            self.large_posted += burst.count;
        } else if burst.count > 0 {
            self.small.push_back((first, Cursor { buffer: buffer.hold(), rest: burst }));
        }
        Ok(large)
    }

    #[inline]
    fn done(&self) -> u64 {
        let small = self.small.front().map_or(self.posted, |(number, _)| *number);
        self.large.front().map_or(small, |numbers| numbers.start.min(small))
    }

    /// The place and length of the next piece, and the length of its message.
    #[inline]
    fn next_piece(&self) -> Option<(*mut u8, usize, usize)> {
        let (_, cursor) = self.small.front()?;
        let len = (cursor.rest.len - self.moved).min(PIECE_BYTES);
        Some((cursor.address().wrapping_add(self.moved), len, cursor.rest.len))
    }

    #[inline]
    fn finish_piece(&mut self) {
        let Some((number, cursor)) = self.small.front_mut() else { return };
        self.moved += PIECE_BYTES;
        if self.moved >= cursor.rest.len {
            (self.moved, *number) = (0, *number + 1);
            cursor.advance(1);
            if cursor.rest.count == 0 {
                self.small.pop_front();
            }
        }
    }

    /// Finishes large messages for as long as `complete` says so of their counts on the bulk link.
    #[inline]
    fn finish_large(&mut self, mut complete: impl FnMut(u64) -> Result<bool>) -> Result<()> {
        while let Some(numbers) = self.large.front_mut()
            && complete(self.large_done + 1)?
        {
            self.large_done += 1;
            numbers.start += 1;
            if numbers.is_empty() {
                self.large.pop_front();
            }
        }
        Ok(())
    }
}

#[cold]
fn too_many_messages() -> Error {
    Error::new(ErrorKind::InvalidInput, "a link cannot carry 2^64 messages or more")
}

/// What a receiver has done that lets its peer send more.
#[derive(Clone, Copy, Default)]
struct Room {
    pieces_taken: u64,
    bulk_ready: u64,
}

pub(super) struct Link {
    control: Control,
    bulk: usize,
    sends: Posts,
    receives: Posts,
    /// Large sends whose receives are not known to be posted.
    held: VecDeque<Cursor>,
    early_pieces: VecDeque<Frame>,
    pieces_sent: u64,
    pieces_taken: u64,
    bulk_started: u64,
    /// What the peer has said, and what it has been told.
    peer_room: Room,
    told: Room,
}

impl Link {
    pub(super) fn new(control: Control, bulk: usize) -> Self {
        Self {
            control,
            bulk,
            sends: Posts::default(),
            receives: Posts::default(),
            held: VecDeque::new(),
            early_pieces: VecDeque::with_capacity(WINDOW as usize),
            pieces_sent: 0,
            pieces_taken: 0,
            bulk_started: 0,
            peer_room: Room::default(),
            told: Room::default(),
        }
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.sends.done()
    }

    #[inline]
    pub(super) fn received(&self) -> u64 {
        self.receives.done()
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.sent() == self.sends.posted && self.received() == self.receives.posted
    }

    pub(super) fn send(
        &mut self,
        inner: &mut impl Messaging,
        buffer: &Lent,
        burst: Burst,
    ) -> Result<u64> {
        if self.sends.push(buffer, burst)? {
            // The later burst that the caller waits for may take another inner link.
            let rest = Burst { unsignalled: false, ..burst };
            self.held.push_back(Cursor { buffer: buffer.hold(), rest });
        }
        self.transmit(inner)?;
        Ok(self.sends.posted)
    }

    pub(super) fn recv(
        &mut self,
        inner: &mut impl Messaging,
        buffer: &Lent,
        burst: Burst,
    ) -> Result<u64> {
        if self.receives.push(buffer, burst)? {
            inner.recv(self.bulk, buffer, burst)?;
        }
        self.deliver()?;
        self.transmit(inner)?;
        Ok(self.receives.posted)
    }

    pub(super) fn progress(&mut self, inner: &mut impl Messaging) -> Result<()> {
        while let Some(frame) = self.control.take(inner)? {
            catch_up(&mut self.peer_room.pieces_taken, frame.pieces_taken);
            catch_up(&mut self.peer_room.bulk_ready, frame.bulk_ready);
            if frame.has_piece != 0 {
                self.early_pieces.push_back(frame);
            }
        }
        self.deliver()?;
        let (link, started) = (self.bulk, self.bulk_started);
        self.receives.finish_large(|count| inner.poll_received(Received { link, count }))?;
        self.sends
            .finish_large(|count| Ok(count <= started && inner.poll_sent(Sent { link, count })?))?;
        self.transmit(inner)
    }

    /// Copies the pieces that have come into the receives that await them.
    fn deliver(&mut self) -> Result<()> {
        while let Some(frame) = self.early_pieces.front()
            && let Some((to, len, message_len)) = self.receives.next_piece()
        {
            let arrived = u32::from_le_bytes(frame.message_len) as usize;
            if arrived != message_len {
                return Err(Error::length_mismatch(message_len, arrived));
            }
            // SAFETY: the piece lies in a checked burst, whose cursor keeps the buffer from the
            // caller, and is no longer than a frame's.
            unsafe { copy_nonoverlapping(frame.piece.as_ptr(), to, len) };
            self.early_pieces.pop_front();
            self.receives.finish_piece();
            self.pieces_taken += 1;
        }
        Ok(())
    }

    /// Sends all that the peer has room for, and tells it of room here.
    fn transmit(&mut self, inner: &mut impl Messaging) -> Result<()> {
        // Receives beyond the depth of the queue underneath may not have reached the device.
        let bulk_ready = self.receives.large_posted.min(self.receives.large_done + SLOTS);
        let room = Room { pieces_taken: self.pieces_taken, bulk_ready };
        while self.pieces_sent < self.peer_room.pieces_taken + WINDOW
            && let Some((from, len, message_len)) = self.sends.next_piece()
        {
            let mut frame = Frame::EMPTY;
            (frame.has_piece, frame.message_len) = (1, (message_len as u32).to_le_bytes());
            // SAFETY: as in `deliver`.
            unsafe { copy_nonoverlapping(from, frame.piece.as_mut_ptr(), len) };
            if !self.try_send(inner, frame, room)? {
                break;
            }
            self.sends.finish_piece();
            self.pieces_sent += 1;
        }
        if room.bulk_ready > self.told.bulk_ready
            || room.pieces_taken - self.told.pieces_taken >= WINDOW / 2
            || self.control.owes_credit()
        {
            self.try_send(inner, Frame::EMPTY, room)?;
        }
        self.release_held(inner)
    }

    fn try_send(
        &mut self,
        inner: &mut impl Messaging,
        mut frame: Frame,
        room: Room,
    ) -> Result<bool> {
        (frame.pieces_taken, frame.bulk_ready) = (room.pieces_taken as u8, room.bulk_ready as u8);
        let sent = self.control.try_send(inner, frame)?;
        if sent {
            self.told = room;
        }
        Ok(sent)
    }

    fn release_held(&mut self, inner: &mut impl Messaging) -> Result<()> {
        while self.bulk_started < self.peer_room.bulk_ready
            && let Some(cursor) = self.held.front_mut()
        {
            let count = cursor.rest.count.min(self.peer_room.bulk_ready - self.bulk_started);
            inner.send(self.bulk, &cursor.buffer, cursor.rest.times(count))?;
            self.bulk_started += count;
            cursor.advance(count);
            if cursor.rest.count == 0 {
                self.held.pop_front();
            }
        }
        Ok(())
    }
}
