//! The launcher's listening port. It is open only until every agent has come in.
//!
//! The door sends a challenge. The caller answers with a challenge of its own and a proof, and the
//! door, if that is right, with its own proof. Until then a caller gets 64 bytes of our memory.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::token::{Block, Prover, Token, random_block};
use crate::channel::Channel;
use crate::wait::Watch;

/// With more unproven callers than this, the oldest is dropped. An agent would call again.
const MAX_CALLERS: usize = 128;

pub struct Door {
    listener: TcpListener,
    token: Token,
    callers: BTreeMap<u64, Caller>,
    calls: u64,
}

struct Caller {
    stream: TcpStream,
    address: SocketAddr,
    challenge: Block,
    answer: Vec<u8>,
}

/// The listener, or a caller by number.
pub type Knock = Option<u64>;

impl Door {
    /// Listens on `host` alone if that is one of this host's own addresses, and else on all.
    pub fn open(host: Option<&str>, port: u16, token: Token) -> io::Result<Self> {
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
        let listener = match own.map(|ip| TcpListener::bind((ip, port))) {
            Some(Err(error)) if error.kind() == ErrorKind::AddrNotAvailable => everywhere(),
            Some(bound) => bound,
            None => everywhere(),
        };
        let listener = listener.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on port {port}: {error}; give --join another port"),
            )
        })?;
        listener.set_nonblocking(true)?;
        // A whole cluster calls at once.
        rustix::net::listen(&listener, 4096)?;
        Ok(Self { listener, token, callers: BTreeMap::new(), calls: 0 })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: impl Fn(Knock) -> K) {
        for (&number, caller) in &self.callers {
            watch.add(key(Some(number)), caller.stream.as_fd(), PollFlags::IN);
        }
        watch.add(key(None), self.listener.as_fd(), PollFlags::IN);
    }

    /// Gives the connection and its address once a caller has proved itself.
    pub fn answer(&mut self, knock: Knock) -> io::Result<Option<(Channel, SocketAddr)>> {
        let Some(number) = knock else { return self.accept().map(|()| None) };
        let Some(mut caller) = self.callers.remove(&number) else { return Ok(None) };
        match caller.hear(&self.token) {
            Ok(()) => Ok(Some((Channel::socket(caller.stream)?, caller.address))),
            Err(error) => {
                if error.kind() == ErrorKind::WouldBlock {
                    self.callers.insert(number, caller);
                }
                Ok(None)
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let (mut stream, address) = match self.listener.accept() {
            Ok(accepted) => accepted,
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) =>
            {
                return self.callers.pop_first().map(drop).ok_or(error);
            }
            Err(_) => return Ok(()),
        };
        let challenge = random_block()?;
        if stream
            .set_nonblocking(true)
            .and(stream.set_nodelay(true))
            .and(stream.write_all(&challenge))
            .is_ok()
        {
            self.calls += 1;
            self.callers
                .insert(self.calls, Caller { stream, address, challenge, answer: Vec::new() });
        }
        if self.callers.len() > MAX_CALLERS {
            self.callers.pop_first();
        }
        Ok(())
    }
}

impl Caller {
    fn hear(&mut self, token: &Token) -> io::Result<()> {
        let missing = 2 * size_of::<Block>() - self.answer.len();
        (&self.stream).take(missing as u64).read_to_end(&mut self.answer)?;
        let (theirs, proof) =
            self.answer.split_at_checked(size_of::<Block>()).ok_or(ErrorKind::UnexpectedEof)?;
        let challenges = [&self.challenge, theirs];
        if !token.accepts(Prover::Agent, challenges, proof) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.stream.write_all(&token.prove(Prover::Launcher, challenges))
    }
}
