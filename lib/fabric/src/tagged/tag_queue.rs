//! One direction of one link.

use super::{MatchedQueue, Message, Peer, Posted};
use crate::burst::Backlog;
use crate::{Burst, Lent, Result};

pub(super) struct TagQueue {
    backlog: Backlog,
    window: Window,
}

/// The messages that the library has been given, which it completes in any order.
struct Window {
    /// Where sends go. A queue without one receives.
    peer: Option<Peer>,
    tag: u32,
    /// The queue's number, in the upper half of each of its ids.
    id: u64,
    started: u64,
    /// How many messages are complete along with all before them.
    done: u64,
    /// A ring, a power of two long, that marks those complete out of turn.
    complete: Box<[bool]>,
}

impl TagQueue {
    pub(super) fn new(number: usize, peer: Option<Peer>, tag: u32, depth: usize) -> Self {
        debug_assert!(depth.is_power_of_two());
        let (id, complete) = ((number as u64) << 32, vec![false; depth].into());
        Self {
            backlog: Backlog::new(),
            window: Window { peer, tag, id, started: 0, done: 0, complete },
        }
    }

    /// The number of the queue that gave out `id`.
    #[inline]
    pub(super) fn number(id: u64) -> usize {
        (id >> 32) as usize
    }

    #[inline]
    pub(super) fn posted(&self) -> u64 {
        self.backlog.posted
    }

    #[inline]
    pub(super) fn done(&self) -> u64 {
        self.window.done
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.backlog.bursts.is_empty()
    }

    /// Counts from 0 again. Nothing may be pending.
    pub(super) fn restart(&mut self) {
        (self.backlog.posted, self.window.started, self.window.done) = (0, 0, 0);
    }

    /// Gives the library a lone message if nothing is ahead of it and there is room.
    #[inline(always)]
    pub(super) fn start_at_once(
        &mut self,
        endpoint: &mut impl MatchedQueue,
        buffer: &Lent,
        burst: Burst,
    ) -> Result<bool> {
        let started =
            burst.count == 1 && !self.is_waiting() && self.window.start(endpoint, buffer, burst)?;
        self.backlog.posted += u64::from(started);
        Ok(started)
    }

    pub(super) fn push(&mut self, buffer: &Lent, burst: Burst) -> Result<()> {
        self.backlog.push_within(buffer, burst, buffer.len()).map(drop)
    }

    /// Starts waiting messages: at most a window's worth, since small ones never fill it.
    pub(super) fn start_waiting(&mut self, endpoint: &mut impl MatchedQueue) -> Result<()> {
        for _ in 0..self.window.complete.len() {
            let Some(cursor) = self.backlog.bursts.front_mut() else { break };
            if !self.window.start(endpoint, &cursor.buffer, cursor.rest)? {
                break;
            }
            cursor.advance(1);
            if cursor.rest.count == 0 {
                self.backlog.bursts.pop_front();
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn complete(&mut self, id: u64) {
        self.window.finish(id);
    }
}

impl Window {
    /// Offers the library the burst's first message, and says whether it was taken.
    #[inline(always)]
    fn start(
        &mut self,
        endpoint: &mut impl MatchedQueue,
        buffer: &Lent,
        burst: Burst,
    ) -> Result<bool> {
        if self.started - self.done == self.complete.len() as u64 {
            return Ok(false);
        }
        let id = self.id | u64::from(self.started as u32);
        let message = Message { buffer, offset: burst.offset, len: burst.len, tag: self.tag, id };
        let posted = match self.peer {
            Some(peer) => endpoint.send(peer, message)?,
            None => endpoint.recv(message)?,
        };
        self.started += u64::from(posted != Posted::Refused);
        if posted == Posted::Complete {
            self.finish(id);
        }
        Ok(posted != Posted::Refused)
    }

    #[inline]
    fn finish(&mut self, id: u64) {
        let mask = self.complete.len() - 1;
        self.complete[id as usize & mask] = true;
        while std::mem::take(&mut self.complete[self.done as usize & mask]) {
            self.done += 1;
        }
    }
}
