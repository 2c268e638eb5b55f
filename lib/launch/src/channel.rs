//! A buffered byte stream that never blocks.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wait::{Poller, Watch};
use crate::{LinkError, wire};

const READ_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Channel {
    input: OwnedFd,
    /// Absent when `input` is a socket, which serves both ways.
    output: Option<OwnedFd>,
    inbox: Vec<u8>,
    consumed: usize,
    outbox: VecDeque<u8>,
    closed: bool,
    registered: EventFlags,
    /// All that has been read and written.
    pub bytes_moved: u64,
}

impl Channel {
    pub fn socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let input = socket.into();
        rustix::io::ioctl_fionbio(&input, true)?;
        Ok(Self::reading(input))
    }

    /// For a descriptor that must stay blocking. Call `fill` only once it is readable.
    pub fn reading(input: OwnedFd) -> Self {
        let (inbox, outbox) = Default::default();
        Self {
            input,
            output: None,
            inbox,
            consumed: 0,
            outbox,
            closed: false,
            registered: EventFlags::empty(),
            bytes_moved: 0,
        }
    }

    pub fn standard_streams() -> io::Result<Self> {
        let output = io::stdout().as_fd().try_clone_to_owned()?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let input = Self::socket(io::stdin().as_fd().try_clone_to_owned()?)?;
        Ok(Self { output: Some(output), ..input })
    }

    /// Keeps the connection open until this process exits, even once the channel is dropped.
    pub fn hold_until_exit(&self) -> io::Result<()> {
        self.input.try_clone().map(std::mem::forget)
    }

    fn output(&self) -> BorrowedFd<'_> {
        self.output.as_ref().unwrap_or(&self.input).as_fd()
    }

    /// Whether nothing more will arrive. What has ready can still be taken.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Bytes queued and not yet written.
    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: K) {
        if !self.closed {
            watch.add(key, self.input.as_fd(), PollFlags::IN);
        }
        self.watch_output(watch, key);
    }

    /// Like `watch`, for a socket that is in a poller's set.
    pub fn register(&mut self, poller: &Poller, key: u64) -> io::Result<()> {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, !self.closed);
        wanted.set(EventFlags::OUT, self.backlog() > 0);
        poller.change(&self.input, key, std::mem::replace(&mut self.registered, wanted), wanted)
    }

    pub fn watch_output<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: K) {
        if self.backlog() > 0 {
            watch.add(key, self.output(), PollFlags::OUT);
        }
    }

    /// Reads once, and says whether anything came.
    pub fn fill(&mut self) -> bool {
        self.inbox.drain(..std::mem::take(&mut self.consumed));
        if self.inbox.is_empty() {
            self.inbox.shrink_to(READ_BYTES);
        }
        self.inbox.reserve(READ_BYTES);
        match rustix::io::read(&self.input, spare_capacity(&mut self.inbox)) {
            Ok(read @ 1..) => {
                self.bytes_moved += read as u64;
                return true;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.closed = true,
        }
        false
    }

    /// Writes what the other end will take, and says whether it took anything.
    pub fn flush(&mut self) -> bool {
        let before = self.backlog();
        while !self.outbox.is_empty() {
            match rustix::io::write(self.output(), self.outbox.as_slices().0) {
                Ok(written) => {
                    self.bytes_moved += written as u64;
                    self.outbox.drain(..written);
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                // The reading side reports the end, after the peer's last message.
                Err(_) => self.outbox.clear(),
            }
        }
        if self.outbox.is_empty() {
            self.outbox.shrink_to(READ_BYTES);
        }
        self.backlog() < before
    }

    /// Tells the other end of a socket that nothing follows.
    pub fn close_output(&self) {
        let _ = rustix::net::shutdown(self.output(), rustix::net::Shutdown::Write);
    }

    /// Leaves the writing to the next `flush`, so that many messages take one system call.
    pub fn queue_bytes(&mut self, bytes: &[u8]) {
        self.outbox.extend(bytes);
    }

    pub fn queue(&mut self, envelope: &impl Serialize) {
        self.queue_bytes(&wire::frame(envelope));
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.queue_bytes(bytes);
        self.flush();
    }

    pub fn send(&mut self, envelope: &impl Serialize) {
        self.send_bytes(&wire::frame(envelope));
    }

    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>, LinkError> {
        let Some((envelope, length)) = wire::unframe(self.unread())? else { return Ok(None) };
        self.consumed += length;
        Ok(Some(envelope))
    }

    /// The next line, or a piece of one that is too long to wait for.
    pub fn take_line(&mut self) -> Option<String> {
        let unread = self.unread();
        let overdue = unread.len() > READ_BYTES || (self.closed && !unread.is_empty());
        let end = unread.iter().position(|&byte| byte == b'\n').map(|at| at + 1);
        let end = end.or(overdue.then_some(unread.len()))?;
        let line = String::from_utf8_lossy(&unread[..end]).into_owned();
        self.consumed += end;
        Some(line)
    }

    fn unread(&self) -> &[u8] {
        &self.inbox[self.consumed..]
    }
}
