//! Moves bursts through one socket.

use crate::burst::Backlog;
use crate::{Error, ErrorKind, Result};
use libc::iovec;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

pub(super) const MOST_PER_CALL: usize = 64;

pub(super) struct Link {
    stream: TcpStream,
    peer: usize,
    pub(super) outgoing: Direction,
    pub(super) incoming: Direction,
}

pub(super) struct Direction {
    pub(super) backlog: Backlog,
    pub(super) done: u64,
    /// Bytes of the oldest message that have already moved.
    partial: usize,
    batch: usize,
    pieces: [iovec; MOST_PER_CALL],
    /// Stands for an empty message.
    filler: u8,
}

impl Link {
    pub(super) fn new(stream: TcpStream, peer: usize, batch: usize) -> Result<Self> {
        stream
            .set_nodelay(true)
            .and_then(|()| stream.set_nonblocking(true))
            .map_err(|error| Error::os(ErrorKind::Connect, "cannot set up a socket", error))?;
        Ok(Self {
            stream,
            peer,
            outgoing: Direction::new(batch),
            incoming: Direction::new(MOST_PER_CALL),
        })
    }

    pub(super) fn write(&mut self) -> Result<()> {
        let socket = self.stream.as_raw_fd();
        // SAFETY: `Direction::step` passes pieces that are valid for the call, which only reads them.
        let write = |pieces: &mut [iovec]| unsafe {
            match pieces {
                [one] => libc::send(socket, one.iov_base, one.iov_len, libc::MSG_NOSIGNAL),
                many => libc::sendmsg(socket, &header(many), libc::MSG_NOSIGNAL),
            }
        };
        // Bounded, so that a long stream in one direction does not starve the other.
        for _ in 0..MOST_PER_CALL {
            if !self.outgoing.step(write).map_err(|error| self.broken(error))? {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn read(&mut self) -> Result<()> {
        let socket = self.stream.as_raw_fd();
        // SAFETY: `Direction::step` passes pieces that are valid for the call and have no references.
        let read = |pieces: &mut [iovec]| unsafe {
            match pieces {
                [one] => libc::recv(socket, one.iov_base, one.iov_len, 0),
                many => libc::recvmsg(socket, &mut header(many), 0),
            }
        };
        self.incoming.step(read).map(drop).map_err(|error| self.broken(error))
    }

    #[cold]
    fn broken(&self, error: io::Error) -> Error {
        Error::os(
            ErrorKind::Transfer,
            format_args!("the TCP connection to rank {} broke", self.peer),
            error,
        )
        .advise("Check that the peer is still running, and the network between the hosts")
    }
}

fn header(pieces: &mut [iovec]) -> libc::msghdr {
    // SAFETY: a zeroed header is an empty one.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (pieces.as_mut_ptr(), pieces.len() as _);
    header
}

impl Direction {
    fn new(batch: usize) -> Self {
        let pieces = [iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; MOST_PER_CALL];
        Self { backlog: Backlog::new(), done: 0, partial: 0, batch, pieces, filler: 0 }
    }

    /// Makes one system call for the oldest burst. Returns whether another might move more.
    fn step(&mut self, call: impl FnOnce(&mut [iovec]) -> isize) -> io::Result<bool> {
        let Some(cursor) = self.backlog.bursts.front_mut() else { return Ok(false) };
        let count = cursor.rest.count.min(self.batch as u64) as usize;
        let (first, len, stride) = match cursor.rest.len {
            0 => (&raw mut self.filler, 1, 0),
            len => (cursor.address(), len, cursor.rest.stride),
        };
        for (index, piece) in self.pieces[..count].iter_mut().enumerate() {
            let skip = if index == 0 { self.partial } else { 0 };
            *piece = iovec {
                iov_base: first.wrapping_add(index * stride + skip).cast(),
                iov_len: len - skip,
            };
        }
        let moved = match usize::try_from(call(&mut self.pieces[..count]))
            .map_err(|_| io::Error::last_os_error())
        {
            Ok(0) => {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed it"));
            }
            Ok(bytes) => self.partial + bytes,
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        let whole = moved / len;
        self.partial = moved % len;
        self.done += whole as u64;
        cursor.advance(whole as u64);
        if cursor.rest.count == 0 {
            self.backlog.bursts.pop_front();
        }
        Ok(whole == count)
    }
}
