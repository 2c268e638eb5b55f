//! One direction of one link: the messages that wait, and the requests that the library has.

use super::world::World;
use crate::burst::{Backlog, push_in_place};
use crate::{Burst, Error, ErrorKind, Lent, Result};
use fabbench_sys::mpi::Abi;
use std::collections::VecDeque;
use std::ffi::c_int;

/// The most requests of one queue that the library has at a time.
pub(super) const DEPTH: usize = 1024;

/// Messages of one burst that the library has been given.
struct Started {
    _buffer: Lent,
    len: usize,
    count: usize,
}

pub(super) struct Queue {
    world: &'static World,
    sends: bool,
    peer: c_int,
    tag: c_int,
    backlog: Backlog,
    started: VecDeque<Started>,
    /// Their handles, oldest first, in the library's own width.
    requests: Vec<u8>,
    /// How many those are.
    pending: usize,
    done: u64,
    /// The latest posts, if they are one-sided. Nothing else is then pending.
    pub(super) unflushed: u64,
}

impl Queue {
    pub(super) fn new(world: &'static World, sends: bool, peer: usize, tag: c_int) -> Self {
        Self {
            world,
            sends,
            peer: peer as c_int,
            tag,
            backlog: Backlog::new(),
            started: VecDeque::with_capacity(16),
            requests: Vec::with_capacity(DEPTH * world.abi.handle_bytes()),
            pending: 0,
            done: 0,
            unflushed: 0,
        }
    }

    #[inline]
    pub(super) fn posted(&self) -> u64 {
        self.backlog.posted
    }

    #[inline]
    pub(super) fn done(&self) -> u64 {
        self.done
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.done == self.posted()
    }

    /// Whether it has messages that the library has yet to be given.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.backlog.bursts.is_empty()
    }

    /// Whether a new message would overtake one that waits, or a one-sided operation.
    #[inline]
    pub(super) fn has_earlier_work(&self) -> bool {
        self.is_waiting() || self.unflushed > 0
    }

    /// The peer and the tag of its messages.
    #[inline]
    pub(super) fn envelope(&self) -> (c_int, c_int) {
        (self.peer, self.tag)
    }

    #[inline]
    pub(super) fn sends(&self) -> bool {
        self.sends
    }

    /// Returns the number of posts so far.
    #[inline]
    pub(super) fn count_one_sided(&mut self, count: u64) -> u64 {
        self.unflushed += count;
        self.backlog.posted += count;
        self.posted()
    }

    #[inline]
    pub(super) fn note_flush(&mut self) {
        self.done += std::mem::take(&mut self.unflushed);
    }

    /// Queues a burst without calling the library.
    #[inline(always)]
    pub(super) fn push(&mut self, buffer: &Lent, burst: Burst) -> Result<()> {
        int(burst.len)?;
        self.backlog.push(buffer, burst).map(drop)
    }

    /// Gives the library a burst, or as much of it as may be pending.
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: &Lent, burst: Burst) -> Result<()> {
        if self.is_waiting() || burst.count > (DEPTH - self.pending) as u64 {
            return self.push(buffer, burst).and_then(|()| self.start_waiting());
        }
        burst.check(buffer.host_len())?;
        self.backlog.posted += burst.count;
        self.start(buffer, burst)
    }

    pub(super) fn start_waiting(&mut self) -> Result<()> {
        while self.pending < DEPTH
            && let Some(cursor) = self.backlog.bursts.front_mut()
        {
            let part = cursor.rest.times(cursor.rest.count.min((DEPTH - self.pending) as u64));
            let buffer = cursor.buffer.hold();
            cursor.advance(part.count);
            if cursor.rest.count == 0 {
                self.backlog.bursts.pop_front();
            }
            self.start(&buffer, part)?;
        }
        Ok(())
    }

    /// `burst` has been checked against `buffer`.
    #[inline(always)]
    fn start(&mut self, buffer: &Lent, burst: Burst) -> Result<()> {
        let Self { world, peer, tag, .. } = *self;
        let (calls, byte, all) =
            (&world.functions, world.constants.byte, world.constants.comm_world);
        let (len, count, width) = (int(burst.len)?, burst.count as usize, world.abi.handle_bytes());
        if count == 0 {
            return Ok(());
        }
        let mut address = buffer.address().wrapping_add(burst.offset);
        push_in_place(&mut self.started, || Started {
            _buffer: buffer.hold(),
            len: burst.len,
            count,
        });
        self.pending += count;
        let first = self.requests.len();
        self.requests.resize(first + count * width, 0);
        for request in self.requests[first..].chunks_exact_mut(width) {
            let (data, request) = (address.cast(), request.as_mut_ptr());
            // SAFETY: the message lies in a buffer that is held until its request is complete. That
            // no longer one arrives is left to the peer: see the module's documentation.
            unsafe {
                match self.sends {
                    true => world.check(
                        "MPI_Isend",
                        (calls.MPI_Isend)(data, len, byte, peer, tag, all, request),
                    ),
                    false => world.check(
                        "MPI_Irecv",
                        (calls.MPI_Irecv)(data, len, byte, peer, tag, all, request),
                    ),
                }
            }?;
            address = address.wrapping_add(burst.stride);
        }
        Ok(())
    }

    /// Completes the started messages up to `count`: all of them, or without `wait` perhaps none.
    /// `statuses` has room for [`DEPTH`].
    #[inline]
    pub(super) fn complete(&mut self, count: u64, wait: bool, statuses: &mut [u8]) -> Result<bool> {
        let (world, mut flag) = (self.world, c_int::from(wait));
        let wanted = count.saturating_sub(self.done).min(self.pending as u64) as usize;
        let (calls, requests) = (&world.functions, self.requests.as_mut_ptr());
        let into = if self.sends { world.no_status() } else { statuses.as_mut_ptr() };
        // SAFETY: that many requests are pending, and there is room for their statuses.
        let code = unsafe {
            match (wanted as c_int, wait) {
                (0, _) => return Ok(false),
                (1, true) => (calls.MPI_Wait)(requests, into),
                (1, false) => (calls.MPI_Test)(requests, &mut flag, into),
                (several, true) => (calls.MPI_Waitall)(several, requests, into),
                (several, false) => (calls.MPI_Testall)(several, requests, &mut flag, into),
            }
        };
        match self.sends {
            true => world.check("a send", code),
            false => world.check_all("a receive", code, statuses, wanted),
        }?;
        let mut statuses = world.statuses(statuses);
        if flag == 0 {
            return Ok(false);
        }
        self.requests.drain(..wanted * world.abi.handle_bytes());
        (self.pending, self.done) = (self.pending - wanted, self.done + wanted as u64);
        let mut left = wanted;
        while let Some(oldest) = self.started.front_mut().filter(|_| left > 0) {
            let (count, len) = (oldest.count.min(left), oldest.len);
            (oldest.count, left) = (oldest.count - count, left - count);
            if oldest.count == 0 {
                self.started.pop_front();
            }
            if !self.sends {
                statuses.by_ref().take(count).try_for_each(|status| same_len(len, status.bytes))?;
            }
        }
        Ok(true)
    }

    /// Completes the oldest bursts, for as long as they are complete.
    #[inline]
    pub(super) fn reap(&mut self, statuses: &mut [u8]) -> Result<()> {
        while let Some(oldest) = self.started.front()
            && self.complete(self.done + oldest.count as u64, false, statuses)?
        {}
        Ok(())
    }

    /// Sends a burst with `MPI_Send`. Nothing may be pending.
    #[inline(always)]
    pub(super) fn send_blocking(&mut self, buffer: &Lent, burst: Burst) -> Result<()> {
        let Self { world, peer, tag, .. } = *self;
        let (send, byte, all) =
            (world.functions.MPI_Send, world.constants.byte, world.constants.comm_world);
        burst.check(buffer.host_len())?;
        let len = int(burst.len)?;
        for message in 0..burst.count as usize {
            let data = buffer.address().wrapping_add(burst.offset + message * burst.stride);
            // SAFETY: the message lies in the buffer, which the library is done with on return.
            world.check("MPI_Send", unsafe { send(data.cast(), len, byte, peer, tag, all) })?;
        }
        self.backlog.posted += burst.count;
        self.done += burst.count;
        Ok(())
    }

    /// Receives the waiting messages up to `count` with `MPI_Recv`. Nothing may be pending.
    #[inline]
    pub(super) fn receive_blocking(&mut self, count: u64) -> Result<()> {
        let Self { world, peer, tag, .. } = *self;
        let (receive, byte, all) =
            (world.functions.MPI_Recv, world.constants.byte, world.constants.comm_world);
        while self.done < count
            && let Some(cursor) = self.backlog.bursts.front_mut()
        {
            let (len, mut status) = (cursor.rest.len, Aligned([0; Abi::MOST_STATUS_BYTES]));
            let (data, into) = (cursor.address().cast(), status.0.as_mut_ptr());
            // SAFETY: the cursor was checked against its buffer, and its length fits an `int`.
            world.check("MPI_Recv", unsafe {
                receive(data, len as c_int, byte, peer, tag, all, into)
            })?;
            same_len(len, world.abi.status(&status.0).bytes)?;
            cursor.advance(1);
            if cursor.rest.count == 0 {
                self.backlog.bursts.pop_front();
            }
            self.done += 1;
        }
        Ok(())
    }
}

#[repr(align(8))]
struct Aligned([u8; Abi::MOST_STATUS_BYTES]);

impl Drop for Queue {
    /// The library may use a pending message's buffer at any later time.
    fn drop(&mut self) {
        self.started.drain(..).for_each(std::mem::forget);
    }
}

#[inline]
pub(super) fn same_len(expected: usize, arrived: usize) -> Result<()> {
    if arrived == expected { Ok(()) } else { Err(Error::length_mismatch(expected, arrived)) }
}

/// MPI counts in an `int`.
#[inline]
pub(super) fn int(count: usize) -> Result<c_int> {
    c_int::try_from(count).map_err(|_| {
        Error::new(ErrorKind::Unsupported, format_args!("MPI cannot count to {count}"))
            .advise("Use smaller sizes")
    })
}
