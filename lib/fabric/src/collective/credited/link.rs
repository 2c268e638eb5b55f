//! One link's messages: small ones through the slots, large ones once the peer is ready.
//!
//! Both ends know each message's length, so the two kinds need no order between them. Small ones that
//! come early are set aside, up to a window, so that they never keep a notice from getting through.

use super::SLOTS;
use super::control::{Control, catch_up};
use crate::burst::Cursor;
use crate::{Burst, Error, ErrorKind, Lent, Messaging, Received, Result, Sent};
use std::collections::VecDeque;
use std::ops::Range;

/// The most small messages that may be sent ahead of their receives.
const WINDOW: u64 = SLOTS;

/// The pending posts of one direction. Messages are numbered in the order posted.
#[derive(Default)]
struct Posts {
    posted: u64,
    /// Bursts of small messages, each after the number of its next message.
    small: VecDeque<(u64, Cursor)>,
    large: VecDeque<Range<u64>>,
    large_posted: u64,
    large_done: u64,
}

impl Posts {
    /// Notes a burst, and returns whether its messages are large.
    #[inline]
    fn push(&mut self, buffer: &Lent, burst: Burst, eager_bytes: usize) -> Result<bool> {
        burst.check(buffer.host_len())?;
        let first = self.posted;
        // A count that wrapped would report pending messages as complete.
        self.posted = first.checked_add(burst.count).ok_or_else(too_many_messages)?;
        let large = burst.count > 0 && burst.len > eager_bytes;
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

    #[inline]
    fn next_small(&self) -> Option<&[u8]> {
        let (_, cursor) = self.small.front()?;
        // SAFETY: the message lies in a checked burst, whose cursor keeps the buffer from the caller.
        Some(unsafe { std::slice::from_raw_parts(cursor.address(), cursor.rest.len) })
    }

    /// Completes the oldest small receive, if there is one.
    #[inline]
    fn deliver(&mut self, message: &[u8]) -> Result<bool> {
        let Some((_, cursor)) = self.small.front() else { return Ok(false) };
        if message.len() != cursor.rest.len {
            return Err(Error::length_mismatch(cursor.rest.len, message.len()));
        }
        // SAFETY: as in `next_small`.
        unsafe { cursor.address().copy_from_nonoverlapping(message.as_ptr(), message.len()) };
        self.finish_small();
        Ok(true)
    }

    #[inline]
    fn finish_small(&mut self) {
        let Some((number, cursor)) = self.small.front_mut() else { return };
        *number += 1;
        cursor.advance(1);
        if cursor.rest.count == 0 {
            self.small.pop_front();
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
    small_taken: u64,
    bulk_ready: u64,
}

/// Small messages that have come before their receives, each in the place that its number gives.
struct Early {
    bytes: Box<[u8]>,
    lens: VecDeque<usize>,
}

impl Early {
    fn new(eager_bytes: usize) -> Self {
        let window = WINDOW as usize;
        Self { bytes: vec![0; window * eager_bytes].into(), lens: VecDeque::with_capacity(window) }
    }

    fn place(&mut self, number: u64, len: usize) -> &mut [u8] {
        let start = (number % WINDOW) as usize * (self.bytes.len() / WINDOW as usize);
        &mut self.bytes[start..start + len]
    }
}

pub(super) struct Link {
    control: Control,
    bulk: usize,
    sends: Posts,
    receives: Posts,
    /// Large sends whose receives are not known to be posted.
    held: VecDeque<Cursor>,
    early: Early,
    small_sent: u64,
    small_taken: u64,
    bulk_started: u64,
    /// What the peer has said, and what it has been told.
    peer_room: Room,
    told: Room,
}

impl Link {
    pub(super) fn new(control: Control, bulk: usize) -> Self {
        Self {
            early: Early::new(control.eager_bytes),
            control,
            bulk,
            sends: Posts::default(),
            receives: Posts::default(),
            held: VecDeque::new(),
            small_sent: 0,
            small_taken: 0,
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
        if self.sends.push(buffer, burst, self.control.eager_bytes)? {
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
        if self.receives.push(buffer, burst, self.control.eager_bytes)? {
            inner.recv(self.bulk, buffer, burst)?;
        }
        self.deliver_early()?;
        self.transmit(inner)?;
        Ok(self.receives.posted)
    }

    pub(super) fn progress(&mut self, inner: &mut impl Messaging) -> Result<()> {
        while let Some((header, message)) = self.control.take(inner)? {
            catch_up(&mut self.peer_room.small_taken, header.small_taken);
            catch_up(&mut self.peer_room.bulk_ready, header.bulk_ready);
            let Some(message) = message else { continue };
            // While any are set aside, no receive is waiting.
            if !self.receives.deliver(message)? {
                let number = self.small_taken + self.early.lens.len() as u64;
                self.early.place(number, message.len()).copy_from_slice(message);
                self.early.lens.push_back(message.len());
                continue;
            }
            self.small_taken += 1;
            // One more poll would only delay the caller.
            if self.receives.small.is_empty() {
                break;
            }
        }
        let (link, started) = (self.bulk, self.bulk_started);
        self.receives.finish_large(|count| inner.poll_received(Received { link, count }))?;
        self.sends
            .finish_large(|count| Ok(count <= started && inner.poll_sent(Sent { link, count })?))?;
        self.transmit(inner)
    }

    fn deliver_early(&mut self) -> Result<()> {
        while let Some(&len) = self.early.lens.front()
            && self.receives.deliver(self.early.place(self.small_taken, len))?
        {
            self.early.lens.pop_front();
            self.small_taken += 1;
        }
        Ok(())
    }

    /// Sends all that the peer has room for, and tells it of room here.
    fn transmit(&mut self, inner: &mut impl Messaging) -> Result<()> {
        // Receives beyond the depth of the queue underneath may not have reached the device.
        let bulk_ready = self.receives.large_posted.min(self.receives.large_done + SLOTS);
        let room = Room { small_taken: self.small_taken, bulk_ready };
        let counts = [room.small_taken as u8, room.bulk_ready as u8];
        while self.small_sent < self.peer_room.small_taken + WINDOW
            && let Some(message) = self.sends.next_small()
            && self.control.try_send(inner, counts, Some(message))?
        {
            self.sends.finish_small();
            (self.small_sent, self.told) = (self.small_sent + 1, room);
        }
        let has_news = room.bulk_ready > self.told.bulk_ready
            || room.small_taken - self.told.small_taken >= WINDOW / 2
            || self.control.owes_credit();
        if has_news && self.control.try_send(inner, counts, None)? {
            self.told = room;
        }
        self.release_held(inner)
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
