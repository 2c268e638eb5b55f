//! The mail from this agent to one other: over TCP if that works, and else through the launcher.
//!
//! A packet is kept until it is acknowledged. If the connection is refused, breaks or is silent, the
//! kept packets and all later ones go through the launcher, so nothing is lost or reordered.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use socket2::{Domain, Socket, Type};

use crate::channel::Channel;
use crate::join::{Handshake, Token};
use crate::mail::Packet;
use crate::wait::Watch;
use crate::wire::FromAgent;

/// Long enough for TCP to repeat a lost first segment once.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// Keeps the wait for an acknowledgement from overflowing the clock.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// A packet that has reached this size takes no more messages.
const PACKET_BYTES: usize = 256 << 10;

/// What all of an agent's streams share.
#[derive(Default)]
pub struct Network {
    pub own_agent: usize,
    pub token: Option<Token>,
    /// How long the other agent may be silent.
    timeout: Duration,
    /// Connections made, less those that timed out. A firewall that drops segments makes this
    /// negative, and then no more connections are tried: each would delay its mail.
    balance: isize,
}

impl Network {
    pub fn configure(&mut self, own_agent: usize, job_timeout: Duration) {
        // Mail may be delayed on each of three hops, and must still arrive in time.
        (self.own_agent, self.timeout) = (own_agent, MAX_TIMEOUT.min(job_timeout / 4));
    }
}

enum Path {
    Untried(SocketAddr),
    Connecting(Handshake),
    Direct(Channel),
    Launcher,
}

pub struct Stream {
    to: usize,
    path: Path,
    /// The frames of each packet that is not yet acknowledged.
    packets: VecDeque<Vec<u8>>,
    /// How many of those are on the connection.
    in_flight: usize,
    /// How many packets came before those.
    finished: u64,
    /// When the other agent was last heard, or the wait for it began.
    heard: Instant,
}

impl Stream {
    pub fn new(to: usize, address: Option<SocketAddr>) -> Self {
        let path = address.map_or(Path::Launcher, Path::Untried);
        Self {
            to,
            path,
            packets: VecDeque::new(),
            in_flight: 0,
            finished: 0,
            heard: Instant::now(),
        }
    }

    /// For a stream that began without an address, when the job was still small.
    pub fn try_address(&mut self, address: SocketAddr) {
        self.path = Path::Untried(address);
    }

    pub fn push(&mut self, frame: &[u8]) {
        let unsent = self.packets.len() > self.in_flight;
        match self.packets.back_mut() {
            Some(last) if unsent && last.len() + frame.len() <= PACKET_BYTES => last.extend(frame),
            _ => self.packets.push_back(frame.to_vec()),
        }
    }

    pub fn deadline(&self, network: &Network) -> Option<Instant> {
        match &self.path {
            Path::Connecting(handshake) if handshake.stream.peer_addr().is_err() => {
                Some(self.heard + CONNECT_TIMEOUT.min(network.timeout))
            }
            Path::Connecting(_) => Some(self.heard + network.timeout),
            Path::Direct(_) if self.in_flight > 0 => Some(self.heard + network.timeout),
            _ => None,
        }
    }

    /// Judges the deadline by `checked`, so that this agent's own delays count against nobody.
    pub fn flush(&mut self, network: &mut Network, launcher: &mut Channel, checked: Instant) {
        if self.deadline(network).is_some_and(|deadline| deadline <= checked) {
            network.balance -= isize::from(matches!(self.path, Path::Connecting(_)));
            self.path = Path::Launcher;
        }
        if let Path::Untried(address) = self.path {
            let handshake = (network.balance >= 0).then(|| connect(address).ok()).flatten();
            self.path = handshake.map_or(Path::Launcher, Path::Connecting);
            self.heard = Instant::now();
        }
        let (from, to) = (network.own_agent, self.to);
        let packet = |number, frames: Vec<u8>| Packet { from, to, number, frames: frames.into() };
        match &mut self.path {
            Path::Direct(channel) if self.packets.len() > self.in_flight => {
                if self.in_flight == 0 {
                    self.heard = Instant::now();
                }
                for frames in self.packets.range(self.in_flight..) {
                    self.in_flight += 1;
                    channel.queue(&packet(self.finished + self.in_flight as u64, frames.clone()));
                }
                channel.flush();
            }
            Path::Launcher => {
                self.in_flight = 0;
                for frames in self.packets.drain(..) {
                    self.finished += 1;
                    launcher.queue(&FromAgent::Mail(packet(self.finished, frames)));
                }
            }
            _ => {}
        }
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: K) {
        match &self.path {
            Path::Connecting(handshake) => watch.add(key, handshake.stream.as_fd(), PollFlags::IN),
            Path::Direct(channel) => channel.watch(watch, key),
            Path::Untried(_) | Path::Launcher => {}
        }
    }

    /// Goes on with the handshake, or reads acknowledgements. A failure leaves the launcher's path.
    pub fn service(&mut self, network: &mut Network) {
        match (std::mem::replace(&mut self.path, Path::Launcher), &network.token) {
            (Path::Connecting(mut handshake), Some(token)) => match handshake.advance(token) {
                Ok(false) => self.path = Path::Connecting(handshake),
                Ok(true) => {
                    network.balance += 1;
                    self.path =
                        Channel::socket(handshake.stream).map_or(Path::Launcher, Path::Direct);
                }
                Err(_) => {}
            },
            (Path::Direct(mut channel), _) => {
                channel.flush();
                channel.fill();
                if self.read_acknowledgements(&mut channel) && !channel.is_closed() {
                    self.path = Path::Direct(channel);
                }
            }
            _ => {}
        }
    }

    /// Says whether they were the expected ones.
    fn read_acknowledgements(&mut self, channel: &mut Channel) -> bool {
        loop {
            match channel.take::<u64>() {
                Ok(Some(number)) if self.in_flight > 0 && number == self.finished + 1 => {
                    self.packets.pop_front();
                    (self.finished, self.in_flight) = (number, self.in_flight - 1);
                    self.heard = Instant::now();
                }
                Ok(None) => return true,
                _ => return false,
            }
        }
    }
}

fn connect(address: SocketAddr) -> io::Result<Handshake> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match socket.connect(&address.into()) {
        Err(error)
            if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
        {
            Err(error)
        }
        _ => Handshake::client(socket.into()),
    }
}
