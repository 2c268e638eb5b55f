//! A mailbox for two processes, usually on two hosts.

use super::{Mailbox, encode, take_from};
use crate::{Error, ErrorKind, Result};
use fabbench_token::{Handshake, TOKEN_VARIABLE, Token};
use std::collections::VecDeque;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

/// Unproven connections kept at once. Then the oldest is dropped.
const MAX_PENDING: usize = 64;
const PAUSE: Duration = Duration::from_millis(5);

/// A mailbox for two ranks, over a TCP connection on which both prove the same secret.
///
/// Either may start first. The secret never crosses the network, and the messages are not encrypted.
pub struct TcpMailbox {
    rank: usize,
    patience: Duration,
    stream: TcpStream,
    inbox: Receiver<String>,
}

impl TcpMailbox {
    /// Rank 0 listens at `address`, such as `0.0.0.0:7471`, and rank 1 connects to it, as in
    /// `node1:7471`. Each waits for the other for `patience`. The secret is in `FABBENCH_TOKEN`.
    pub fn join(rank: usize, address: &str, patience: Duration) -> Result<Self> {
        let secret = std::env::var(TOKEN_VARIABLE).unwrap_or_default();
        Self::join_with_secret(rank, address, &secret, patience)
    }

    /// The same, with a secret of 16 to 1024 characters.
    pub fn join_with_secret(
        rank: usize,
        address: &str,
        secret: &str,
        patience: Duration,
    ) -> Result<Self> {
        let token = Token::from_secret(secret).map_err(|why| {
            Error::new(ErrorKind::InvalidInput, why).advise(format_args!("Set {TOKEN_VARIABLE}"))
        })?;
        let deadline = Instant::now() + patience;
        let stream = match rank {
            0 => accept(address, &token, deadline),
            1 => connect(address, &token, deadline),
            _ => return Err(Error::new(ErrorKind::InvalidInput, "the rank must be 0 or 1")),
        };
        stream.and_then(|stream| Self::new(rank, stream, patience)).map_err(|error| {
            let cause = format_args!("rank {rank} cannot meet rank {} at {address}", 1 - rank);
            Error::os(ErrorKind::Connect, cause, error).advise(
                "Start both ranks with the same secret, and check the address and firewalls",
            )
        })
    }

    /// A thread reads all the time, so that a post never waits for the peer to take its mail.
    fn new(rank: usize, stream: TcpStream, patience: Duration) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_write_timeout(Some(patience))?;
        let texts = serde_json::Deserializer::from_reader(BufReader::new(stream.try_clone()?));
        let (forward, inbox) = channel();
        let read = move || {
            texts.into_iter().map_while(|text| text.ok()).try_for_each(|text| forward.send(text))
        };
        thread::Builder::new().spawn(read)?;
        Ok(Self { rank, patience, stream, inbox })
    }

    fn check_peer(&self, peer: usize) -> Result<()> {
        if peer == 1 - self.rank {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidInput, format_args!("no connection leads to rank {peer}")))
    }
}

fn accept(address: &str, token: &Token, deadline: Instant) -> io::Result<TcpStream> {
    let (listener, mut pending) = (TcpListener::bind(address)?, VecDeque::new());
    listener.set_nonblocking(true)?;
    while Instant::now() < deadline {
        pending.extend(listener.accept().and_then(|(stream, _)| Handshake::server(stream)));
        pending.drain(..pending.len().saturating_sub(MAX_PENDING));
        for mut handshake in std::mem::take(&mut pending) {
            match handshake.advance(token) {
                Ok(true) => return Ok(handshake.stream),
                Ok(false) => pending.push_back(handshake),
                Err(_) => {}
            }
        }
        thread::sleep(PAUSE);
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn connect(address: &str, token: &Token, deadline: Instant) -> io::Result<TcpStream> {
    let addresses = Vec::from_iter(address.to_socket_addrs()?);
    let mut last = io::Error::from(io::ErrorKind::TimedOut);
    for address in addresses.iter().cycle() {
        // An attempt with less time could only hide why the last one failed.
        let share = deadline.saturating_duration_since(Instant::now()) / addresses.len() as u32;
        if share < 10 * PAUSE {
            break;
        }
        match Handshake::connect(*address, token, share) {
            Ok(stream) => return Ok(stream),
            Err(error) => last = error,
        }
        thread::sleep(10 * PAUSE);
    }
    Err(last)
}

impl Mailbox for TcpMailbox {
    fn rank(&self) -> usize {
        self.rank
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    fn post(&mut self, peer: usize, text: String) -> Result<()> {
        self.check_peer(peer)?;
        self.stream.write_all(encode(&text)?.as_bytes()).map_err(|error| {
            Error::os(ErrorKind::Connect, format_args!("cannot send to rank {peer}"), error)
        })
    }

    fn take(&mut self, peer: usize, wait: Duration) -> Result<Option<String>> {
        self.check_peer(peer)?;
        take_from(&self.inbox, peer, wait)
    }
}

impl Drop for TcpMailbox {
    /// Ends the reading thread.
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
