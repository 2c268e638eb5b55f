//! Shared memory between ranks on one host. It needs no system library and leaves no file behind.
//!
//! Each rank owns one sealed memfd, its *arena*, which peers map read-only. The arena holds the
//! rank's outgoing rings and its buffers. A message of up to [`INLINE_BYTES`] travels inside one
//! cache line of a ring. For a larger one the line says where the message lies, and the receiver
//! copies it, once, straight from the sender's buffer.
//!
//! Where all ranks talk to each other, what a link costs is paid for every pair. So a rank with many
//! links has shorter rings, and opens only those pages of a peer's arena that it reads.

mod arena;
mod connect;
mod link;
mod ring;

/// What a ring is made of. `tests/ring` builds the same ring from a model checker's parts.
mod parts {
    pub(super) use std::cell::UnsafeCell;
    pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
}

pub use ring::INLINE_BYTES;

use crate::{
    Buffer, Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, Sent,
    Transport,
};
use arena::Arena;
use link::Link;
use serde::{Deserialize, Serialize};

/// Settings for [`Shm`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// Address space for all the buffers that this rank will ever allocate, each rounded up to whole
    /// pages. Pages cost memory only once touched.
    pub capacity: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { capacity: 1 << 30 }
    }
}

/// The shared-memory transport.
pub struct Shm {
    links: Vec<Link>,
    arena: Arena,
}

impl Shm {
    #[inline]
    fn link(&mut self, link: usize) -> Result<&mut Link> {
        self.links.get_mut(link).ok_or_else(|| Error::no_link(link))
    }
}

impl Transport for Shm {
    type Config = Config;

    fn connect(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let (arena, file) = Arena::new(peers.len(), config.capacity)?;
        let far_ends = connect::exchange_arenas(mailbox, peers, &arena, &file)?;
        let link = |(link, far_arena)| Link::new(&arena, link, far_arena);
        let links = far_ends.into_iter().enumerate().map(link).collect();
        Ok(Self { links, arena })
    }

    fn describe(&self) -> Description {
        let settings = [("inline".to_owned(), INLINE_BYTES.to_string())].into();
        Description { max_message: isize::MAX as usize, settings, ..Description::default() }
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.arena.allocate(len)
    }

    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "peers can map only memory that the shm transport allocated",
        ))
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        self.links.iter_mut().try_for_each(Link::progress)
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        if self.link(sent.link)?.sent() < sent.count {
            self.link(sent.link)?.learn_what_was_taken();
            self.progress()?;
        }
        Ok(self.link(sent.link)?.sent() >= sent.count)
    }
}

// SAFETY: a message counts only once it has been copied out of, or into, its buffer.
unsafe impl Messaging for Shm {
    #[inline]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        Ok(Sent { link, count: self.link(link)?.send(buffer, burst)? })
    }

    #[inline]
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        Ok(Received { link, count: self.link(link)?.recv(buffer, burst)? })
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        let link = self.link(received.link)?;
        link.take_arrivals()?;
        if link.received() >= received.count {
            return Ok(true);
        }
        self.progress()?;
        Ok(self.link(received.link)?.received() >= received.count)
    }
}

#[cfg(test)]
mod tests {
    use super::ring::Ring;

    const SLOTS: u64 = 256;

    #[test]
    fn a_stale_slot_never_looks_new_when_stamps_wrap() {
        let ring = Ring::zeroed::<{ SLOTS as usize }>();
        let first = (1 << 32) - 3 * SLOTS;
        for message in first..first + 6 * SLOTS {
            assert!(ring.peek(message).is_none());
            // SAFETY: this thread is both ends, and has taken every earlier message.
            unsafe { ring.fill(message, 0, message, |_| ()) };
            assert_eq!(ring.peek(message).unwrap().taken, message);
        }
    }
}
