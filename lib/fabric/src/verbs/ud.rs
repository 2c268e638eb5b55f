//! The transport over unreliable datagrams.

use super::adapter::Adapter;
use super::adapters::Adapters;
use super::handle::unsupported;
use super::send_backlog::{ReadyPair, SendBacklog};
use super::state::Unreliable;
use super::{AddressHandle, Config, MemoryOptions, Network, Receipt};
use crate::{
    Arrival, Buffer, Burst, Datagram, Description, Lent, Mailbox, Result, Sent, Transport, exchange,
};
use std::collections::VecDeque;

/// The bytes before a datagram's payload in its receive buffer, for the global route header.
pub const GRH_LEN: usize = 40;
/// Where the payload starts in a slot of the ring, so that it is aligned to a cache line.
const PAYLOAD: usize = 64;

/// Numbered datagrams over UD queue pairs. See the [module](super) for an example.
///
/// Each link locks a ring of about `receive_depth` times the MTU, where datagrams land.
pub struct UdTransport {
    links: Vec<Link>,
    /// The links with arrivals to show, slots to repost or sends that wait.
    busy: Vec<usize>,
    adapters: Adapters,
}

struct Link {
    pair: [ReadyPair<Unreliable>; 1],
    sends: SendBacklog,
    ring: Lent,
    mtu: usize,
    slots: usize,
    /// The slot of the oldest arrival, which the `unposted` slots precede.
    oldest: usize,
    unposted: usize,
    arrivals: VecDeque<Receipt>,
    /// The peer's queue pair. What others send is dropped.
    peer: u32,
    is_busy: bool,
}

impl Link {
    fn new(adapter: &mut Adapter, index: usize, peer: usize) -> Result<Self> {
        let (options, path) = (adapter.options_for(index, peer), adapter.paths[&peer].clone());
        let pair = adapter.queue_pair::<Unreliable>(&options, None)?;
        let (mtu, slots) = (path.mtu, options.receive_depth);
        let mut ring = adapter.map(slots * (PAYLOAD + mtu))?;
        // A datagram that met a page fault would be dropped.
        adapter
            .domain
            .register(&mut ring, MemoryOptions { on_demand_paging: false, ..adapter.memory })?;
        let mut link = Self {
            pair: [pair.init(&path)?.ready_to_receive()?.ready_to_send()?],
            sends: SendBacklog::new(1, options.send_depth, false, false),
            ring: ring.lend(),
            mtu,
            slots,
            oldest: 0,
            unposted: slots,
            arrivals: VecDeque::with_capacity(slots),
            peer: 0,
            is_busy: false,
        };
        link.repost()?;
        Ok(link)
    }

    fn repost(&mut self) -> Result<()> {
        let Some(queue) = self.pair[0].receives() else { return Ok(()) };
        let stride = PAYLOAD + self.mtu;
        while self.unposted > 0 {
            let first = self
                .oldest
                .checked_sub(self.unposted)
                .unwrap_or(self.oldest + self.slots - self.unposted);
            let count = self.unposted.min(self.slots - first);
            let slot = Burst::of(GRH_LEN + self.mtu).at(first * stride + PAYLOAD - GRH_LEN);
            queue.post(&self.ring, slot.times(count as u64).spaced(stride))?;
            self.unposted -= count;
        }
        Ok(())
    }

    /// Shows `sink` the oldest arrival, which `receipt` describes.
    #[inline(always)]
    fn deliver(&mut self, receipt: Receipt, sink: &mut impl FnMut(Arrival<'_>)) {
        let Receipt { len, immediate, source } = receipt;
        let start = self.ring.address().wrapping_add(self.oldest * (PAYLOAD + self.mtu) + PAYLOAD);
        self.oldest = if self.oldest + 1 == self.slots { 0 } else { self.oldest + 1 };
        self.unposted += 1;
        // bnxt_re reports only the low 16 bits of the sender's number rightly.
        if let Some(number) = immediate.filter(|_| source as u16 == self.peer as u16) {
            let len = len.saturating_sub(GRH_LEN).min(self.mtu);
            // SAFETY: the slot's receive is complete, and it is not posted again until `sink` returns.
            let payload = unsafe { std::slice::from_raw_parts(start, len) };
            sink(Arrival { number, payload });
        }
    }
}

impl UdTransport {
    #[inline]
    fn link(&mut self, link: usize) -> Result<&mut Link> {
        self.links.get_mut(link).ok_or_else(|| crate::Error::no_link(link))
    }

    #[inline]
    fn is_sent(&mut self, sent: Sent) -> Result<bool> {
        Ok(self.link(sent.link)?.pair[0].sends_done() >= sent.count)
    }

    #[inline]
    fn poll(&mut self, mut arrived: impl FnMut(&mut Link, Receipt)) -> Result<()> {
        if !self.busy.is_empty() {
            self.repost()?;
        }
        let Self { links, busy, adapters } = self;
        adapters.poll(|completion| {
            let link = &mut links[completion.tag()];
            if let Some(receipt) = completion.receipt() {
                arrived(link, receipt);
            }
            if !std::mem::replace(&mut link.is_busy, true) {
                busy.push(completion.tag());
            }
        })?;
        busy.iter().try_for_each(|&index| {
            let Link { sends, pair, .. } = &mut links[index];
            if sends.is_waiting() { sends.resume(pair) } else { Ok(()) }
        })
    }

    /// Reposts the slots that the last poll showed. Doing so only now keeps it out of a reply's way.
    fn repost(&mut self) -> Result<()> {
        let links = &mut self.links;
        self.busy.iter().try_for_each(|&index| links[index].repost())?;
        self.busy.retain(|&index| {
            links[index].is_busy = !links[index].arrivals.is_empty();
            links[index].is_busy
        });
        Ok(())
    }
}

impl Transport for UdTransport {
    type Config = Config;

    fn connect(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        config.check_for_datagrams()?;
        let mut adapters = Adapters::open::<Unreliable>(config, mailbox, peers)?;
        for Adapter { port, description, .. } in adapters.iter_mut() {
            if port.network == Network::Iwarp {
                let cause = format!("port {port} is iWARP, which has no UD");
                return Err(unsupported(cause).advise("Use RC"));
            }
            description.max_message = description.mtu.unwrap_or(port.mtu);
        }
        let links = peers
            .iter()
            .enumerate()
            .map(|(index, &peer)| Link::new(adapters.to(peer), index, peer));
        let mut links = links.collect::<Result<Vec<_>>>()?;
        let endpoints = exchange(mailbox, peers, |index| links[index].pair[0].endpoint())?;
        for ((link, endpoint), peer) in links.iter_mut().zip(endpoints).zip(peers) {
            let adapter = adapters.to(*peer);
            let address = AddressHandle::new(&adapter.domain, &adapter.paths[peer])?;
            link.pair[0].add_destination(address, endpoint)?;
            link.peer = endpoint.number;
        }
        Ok(Self { links, busy: Vec::with_capacity(peers.len()), adapters })
    }

    fn describe(&self) -> Description {
        self.adapters.describe()
    }

    fn allocate_unregistered(&mut self, len: usize) -> Result<Buffer> {
        self.adapters.first.map(len)
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.adapters.register(buffer)
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        self.poll(|link, receipt| link.arrivals.push_back(receipt))
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        Ok(self.is_sent(sent)? || self.progress().and_then(|()| self.is_sent(sent))?)
    }
}

impl Datagram for UdTransport {
    #[inline]
    fn send_datagrams(
        &mut self,
        index: usize,
        buffer: &Lent,
        burst: Burst,
        first: u32,
    ) -> Result<Sent> {
        let link = self.link(index)?;
        let request = link.pair[0].datagrams(0, buffer, burst, first)?;
        // SAFETY: the link's only queue pair has just checked the request.
        let count = unsafe { link.sends.submit(&mut link.pair, buffer, &request, burst.count) }?;
        Ok(Sent { link: index, count })
    }

    #[inline]
    fn poll_datagrams(&mut self, mut sink: impl FnMut(Arrival<'_>)) -> Result<()> {
        let mut had_arrivals = false;
        for &index in &self.busy {
            let link = &mut self.links[index];
            while let Some(receipt) = link.arrivals.pop_front() {
                link.deliver(receipt, &mut sink);
                had_arrivals = true;
            }
        }
        // With completion events a poll may sleep, which must not delay what has already arrived.
        if !(had_arrivals && self.adapters.first.config.events) {
            self.poll(|link, receipt| link.deliver(receipt, &mut sink))?;
        }
        for &index in &self.busy {
            let link = &mut self.links[index];
            if link.slots - link.unposted < self.adapters.first.receive_depth {
                link.repost()?;
            }
        }
        Ok(())
    }
}
