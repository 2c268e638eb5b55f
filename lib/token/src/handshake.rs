//! Both ends of a new TCP connection prove that they hold the job's token.
//!
//! The server sends a challenge. The client answers with a challenge of its own and a proof, and the
//! server, if that is right, with its own proof. Until then a stranger costs 64 bytes of memory.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Block, Prover, Token, random_block};

const BLOCK_BYTES: usize = size_of::<Block>();

/// A connection that is not yet proven. It never blocks.
pub struct Handshake {
    /// Call [`Handshake::advance`] whenever this is readable. It is left non-blocking.
    pub stream: TcpStream,
    side: Prover,
    challenge: Block,
    received: Vec<u8>,
}

impl Handshake {
    /// The stream may still be connecting.
    pub fn client(stream: TcpStream) -> io::Result<Self> {
        Self::new(stream, Prover::Client)
    }

    /// Takes a connection that was just accepted, and sends the challenge.
    pub fn server(stream: TcpStream) -> io::Result<Self> {
        let mut handshake = Self::new(stream, Prover::Server)?;
        handshake.stream.write_all(&handshake.challenge)?;
        Ok(handshake)
    }

    fn new(stream: TcpStream, side: Prover) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, side, challenge: random_block()?, received: Vec::new() })
    }

    /// Connects and completes the handshake, waiting up to `timeout` for each.
    pub fn connect(address: SocketAddr, token: &Token, timeout: Duration) -> io::Result<TcpStream> {
        let mut handshake = Self::client(TcpStream::connect_timeout(&address, timeout)?)?;
        let start = Instant::now();
        loop {
            let left = Timespec::try_from(timeout.saturating_sub(start.elapsed())).ok();
            // After a failure, in practice EINTR, the loop comes here again.
            let _ = poll(&mut [PollFd::new(&handshake.stream, PollFlags::IN)], left.as_ref());
            let cause = match handshake.advance(token) {
                Ok(true) => return Ok(handshake.stream),
                Ok(false) if start.elapsed() < timeout => continue,
                _ if handshake.is_challenged() => "what listens there has another token",
                _ => "what listens there is not rank 0",
            };
            return Err(io::Error::other(cause));
        }
    }

    /// Whether the other end has sent its challenge.
    fn is_challenged(&self) -> bool {
        self.received.len() >= BLOCK_BYTES
    }

    /// Acts on what has arrived, and says whether the other end is now proven.
    pub fn advance(&mut self, token: &Token) -> io::Result<bool> {
        if !self.is_challenged() {
            if !self.read_up_to(BLOCK_BYTES)? {
                return Ok(false);
            }
            if self.side == Prover::Client {
                let proof = token.prove(Prover::Client, self.challenges());
                self.stream.write_all(&[self.challenge, proof].concat())?;
            }
        }
        if !self.read_up_to(2 * BLOCK_BYTES)? {
            return Ok(false);
        }
        let other = if self.side == Prover::Client { Prover::Server } else { Prover::Client };
        if !token.accepts(other, self.challenges(), &self.received[BLOCK_BYTES..]) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        if self.side == Prover::Server {
            self.stream.write_all(&token.prove(Prover::Server, self.challenges()))?;
        }
        Ok(true)
    }

    /// The server's challenge, then the client's.
    fn challenges(&self) -> [&[u8]; 2] {
        let theirs = &self.received[..BLOCK_BYTES];
        match self.side {
            Prover::Server => [&self.challenge, theirs],
            Prover::Client => [theirs, &self.challenge],
        }
    }

    fn read_up_to(&mut self, length: usize) -> io::Result<bool> {
        let missing = length - self.received.len();
        match (&self.stream).take(missing as u64).read_to_end(&mut self.received) {
            Ok(_) if self.received.len() < length => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }
}
