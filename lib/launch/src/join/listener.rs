//! A listening port that hands out only connections that have proved the job's token.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::{Handshake, Token};
use crate::channel::Channel;
use crate::wait::Watch;

/// Room for this many unproven connections beyond those expected. Then the oldest is dropped.
const SPARE_PENDING: usize = 128;
/// A whole cluster connects at once.
const BACKLOG: usize = 4096;

pub struct Listener {
    socket: TcpListener,
    token: Token,
    pending: BTreeMap<u64, (Handshake, SocketAddr)>,
    max_pending: usize,
    accepted: u64,
}

/// Which of a listener's sockets is ready.
#[derive(Clone, Copy)]
pub enum ListenerEvent {
    NewConnection,
    Pending(u64),
}

impl Listener {
    /// Listens on `host` alone if that is one of this host's own addresses, and else on all.
    pub fn open(host: Option<&str>, port: u16, token: Token, expected: usize) -> io::Result<Self> {
        let own = host.and_then(|host| match host {
            "localhost" => Some(IpAddr::from(Ipv4Addr::LOCALHOST)),
            _ => host.parse().ok(),
        });
        let everywhere = || {
            TcpListener::bind(
                &[IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()]
                    .map(|ip| SocketAddr::new(ip, port))[..],
            )
        };
        let socket = match own.map(|ip| TcpListener::bind((ip, port))) {
            Some(Err(error)) if error.kind() == ErrorKind::AddrNotAvailable => everywhere(),
            Some(bound) => bound,
            None => everywhere(),
        };
        let socket = socket.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on port {port}: {error}; give --join another port"),
            )
        })?;
        Self::new(socket, token, expected)
    }

    pub fn new(socket: TcpListener, token: Token, expected: usize) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        rustix::net::listen(&socket, BACKLOG as i32)?;
        let max_pending = expected.min(BACKLOG) + SPARE_PENDING;
        Ok(Self { socket, token, pending: BTreeMap::new(), max_pending, accepted: 0 })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    pub fn token(&self) -> &Token {
        &self.token
    }

    pub fn watch<'a, K: Copy>(
        &'a self,
        watch: &mut Watch<'a, K>,
        key: impl Fn(ListenerEvent) -> K,
    ) {
        for (&number, (handshake, _)) in &self.pending {
            watch.add(key(ListenerEvent::Pending(number)), handshake.stream.as_fd(), PollFlags::IN);
        }
        watch.add(key(ListenerEvent::NewConnection), self.socket.as_fd(), PollFlags::IN);
    }

    /// Gives a connection and its address once it is proven.
    pub fn handle(&mut self, event: ListenerEvent) -> io::Result<Option<(Channel, SocketAddr)>> {
        let ListenerEvent::Pending(number) = event else { return self.accept().map(|()| None) };
        let Some((mut handshake, address)) = self.pending.remove(&number) else { return Ok(None) };
        match handshake.advance(&self.token) {
            Ok(true) => return Ok(Some((Channel::socket(handshake.stream)?, address))),
            Ok(false) => drop(self.pending.insert(number, (handshake, address))),
            Err(_) => {}
        }
        Ok(None)
    }

    /// Takes few enough at a time that none is dropped before it could answer.
    fn accept(&mut self) -> io::Result<()> {
        for _ in 0..SPARE_PENDING / 4 {
            let (stream, address) = match self.socket.accept() {
                Ok(accepted) => accepted,
                Err(error)
                    if matches!(
                        Errno::from_io_error(&error),
                        Some(Errno::MFILE | Errno::NFILE)
                    ) =>
                {
                    return self.pending.pop_first().map(drop).ok_or(error);
                }
                Err(_) => break,
            };
            if let Ok(handshake) = Handshake::server(stream) {
                self.accepted += 1;
                self.pending.insert(self.accepted, (handshake, address));
            }
            if self.pending.len() > self.max_pending {
                self.pending.pop_first();
            }
        }
        Ok(())
    }
}
