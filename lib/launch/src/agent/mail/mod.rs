//! Carries mail from this agent to the others, and takes theirs.
//!
//! In a large job each host has one *relay* agent, which connects to other hosts' relays as mail for
//! them comes up. Any other agent on the host sends all its mail to the relay. So a host that fails
//! holds up only its own mail. See `job/routes.rs` for who is told which route.

mod stream;

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use crate::channel::Channel;
use crate::join::{Listener, ListenerEvent, Token};
use crate::mail::{Addressed, Mail, MailRoute, Packet, RankList};
use crate::wait::Watch;
use crate::wire;
use stream::{Network, Stream};

/// Which of a router's sockets is ready.
#[derive(Clone, Copy)]
pub enum MailEvent {
    Listener(ListenerEvent),
    Incoming(u64),
    Outgoing(usize),
}

#[derive(Default)]
pub struct Router {
    network: Network,
    own_ranks: RankList,
    /// For each rank, the agent to which its mail goes next.
    next_agent: Vec<Option<usize>>,
    addresses: BTreeMap<usize, SocketAddr>,
    streams: BTreeMap<usize, Stream>,
    listener: Option<Listener>,
    incoming: BTreeMap<u64, Channel>,
    accepted: u64,
    /// For each agent, the number of its last packet.
    received: BTreeMap<usize, u64>,
    /// Mail for this agent's own ranks.
    pub arrived: Vec<Addressed>,
}

impl Router {
    /// A later route for a rank replaces an earlier one.
    pub fn add_routes(&mut self, routes: impl IntoIterator<Item = MailRoute>) {
        for MailRoute { agent, address, ranks } in routes {
            if let Some(address) = address
                && self.addresses.insert(agent, address).is_none()
            {
                self.streams.entry(agent).and_modify(|stream| stream.try_address(address));
            }
            for rank in ranks.iter() {
                self.next_agent.resize(self.next_agent.len().max(rank + 1), None);
                self.next_agent[rank] = Some(agent);
            }
        }
    }

    /// Follows each change of routes, which may have named this agent's ranks too.
    pub fn add_own_ranks(&mut self, ranks: impl Iterator<Item = usize>, timeout: Duration) {
        ranks.for_each(|rank| self.own_ranks.push(rank));
        let agent = self.own_ranks.iter().next().unwrap_or_default();
        self.add_routes([MailRoute { agent, address: None, ranks: self.own_ranks.clone() }]);
        self.network.configure(agent, timeout);
    }

    pub fn set_token(&mut self, token: Option<Token>) {
        self.network.token = token.or(self.network.token.take());
    }

    /// If this fails, the other agents are refused, and send their mail through the launcher.
    pub fn listen(&mut self, address: SocketAddr) {
        self.listener = self.network.token.clone().and_then(|token| {
            Listener::new(TcpListener::bind(address).ok()?, token, self.addresses.len()).ok()
        });
    }

    /// Queues one copy of the message for each agent that is next on the way to some of `to`.
    pub fn route(&mut self, to: &RankList, mail: &Mail) {
        let mut by_agent = BTreeMap::<usize, RankList>::new();
        for rank in to.iter() {
            if let Some(&Some(agent)) = self.next_agent.get(rank) {
                by_agent.entry(agent).or_default().push(rank);
            }
        }
        for (agent, ranks) in by_agent {
            if agent == self.network.own_agent {
                self.arrived.push((ranks, mail.clone()));
            } else {
                let new = || Stream::new(agent, self.addresses.get(&agent).copied());
                self.streams.entry(agent).or_insert_with(new).push(&wire::frame(&(ranks, mail)));
            }
        }
    }

    /// Takes a packet from another agent, whichever way it came.
    pub fn receive(&mut self, packet: &Packet) -> io::Result<()> {
        let last = self.received.entry(packet.from).or_default();
        if packet.to != self.network.own_agent || packet.number > *last + 1 {
            return Err(io::Error::other("mail from another agent came out of order"));
        }
        if packet.number > *last {
            *last = packet.number;
            let mut frames = &packet.frames[..];
            while let Some(((to, mail), length)) =
                wire::unframe(frames).map_err(io::Error::other)?
            {
                self.route(&to, &mail);
                frames = &frames[length..];
            }
        }
        Ok(())
    }

    /// Sends what is queued. `checked` is when the sockets were last polled.
    pub fn flush(&mut self, launcher: &mut Channel, checked: Instant) {
        for stream in self.streams.values_mut() {
            stream.flush(&mut self.network, launcher, checked);
        }
    }

    /// When [`flush`](Self::flush) must be called again at the latest.
    pub fn deadline(&self) -> Option<Instant> {
        self.streams.values().filter_map(|stream| stream.deadline(&self.network)).min()
    }

    pub fn watch<'a, K: Copy>(&'a self, watch: &mut Watch<'a, K>, key: impl Fn(MailEvent) -> K) {
        if let Some(listener) = &self.listener {
            listener.watch(watch, |event| key(MailEvent::Listener(event)));
        }
        for (&number, channel) in &self.incoming {
            channel.watch(watch, key(MailEvent::Incoming(number)));
        }
        for (&agent, stream) in &self.streams {
            stream.watch(watch, key(MailEvent::Outgoing(agent)));
        }
    }

    pub fn handle(&mut self, event: MailEvent) {
        match event {
            MailEvent::Listener(event) => self.accept(event),
            MailEvent::Incoming(number) => {
                if let Some(mut channel) = self.incoming.remove(&number)
                    && self.read_packets(&mut channel).is_ok()
                    && !channel.is_closed()
                {
                    self.incoming.insert(number, channel);
                }
            }
            MailEvent::Outgoing(agent) => {
                self.streams.entry(agent).and_modify(|stream| stream.service(&mut self.network));
            }
        }
    }

    fn accept(&mut self, event: ListenerEvent) {
        match self.listener.as_mut().map(|listener| listener.handle(event)) {
            Some(Ok(Some((channel, _)))) => {
                self.accepted += 1;
                self.incoming.insert(self.accepted, channel);
            }
            // No more files can be opened, so the remaining agents must use the launcher.
            Some(Err(_)) => self.listener = None,
            Some(Ok(None)) | None => {}
        }
    }

    /// Acknowledges each packet by its number.
    fn read_packets(&mut self, channel: &mut Channel) -> io::Result<()> {
        channel.fill();
        while let Some(packet) = channel.take::<Packet>().map_err(io::Error::other)? {
            self.receive(&packet)?;
            channel.queue(&packet.number);
        }
        channel.flush();
        Ok(())
    }
}
