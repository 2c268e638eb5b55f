//! The transport over reliable connections.

pub(super) mod cm;
mod connect;
mod credits;
mod receive_backlog;

use super::adapters::Adapters;
use super::handle::unsupported;
use super::request::{Request, Verb};
use super::send_backlog::{ReadyPair, SendBacklog};
use super::state::Reliable;
use super::{Config, MemoryOptions, Network};
use crate::gpu::Gpu;
use crate::memory::Owned;
use crate::{
    Access, Buffer, Burst, Description, Error, Exposed, GpuBuffer, Lent, Mailbox, Messaging,
    Received, Remote, Result, Rma, Sent, Transport,
};
use credits::Credits;
use receive_backlog::ReceiveBacklog;

/// A remote key has room for the keys of this many ports.
const EXPOSING_PORTS: usize = 2;

/// Messages and one-sided operations over RC queue pairs. See the [module](super) for an example.
pub struct RcTransport {
    links: Vec<Link>,
    /// The links that have something to post. Polls look at no others.
    busy: Vec<usize>,
    adapters: Adapters,
    _connections: Option<cm::Connections>,
}

struct Link {
    pairs: Vec<ReadyPair<Reliable>>,
    sends: SendBacklog,
    receives: ReceiveBacklog,
    credits: Option<Box<Credits>>,
    /// Where a remote key has the key of the peer's port.
    key_shift: u32,
    is_busy: bool,
}

impl Link {
    /// Posts what waits, and says whether the next poll must come back to this link.
    ///
    /// Just after an arrival the caller may have a reply to send, so receives that the promised
    /// depth can do without are left for the next poll.
    fn resume(&mut self, after_arrival: bool) -> Result<bool> {
        let Self { pairs, sends, receives, credits, .. } = self;
        let mut again = false;
        if receives.is_waiting() {
            again = after_arrival && receives.started - receives.done(pairs) >= receives.depth;
            if !again {
                receives.refill(pairs)?;
            }
        }
        if let Some(credits) = credits {
            sends.grant(credits.granted()?);
            let step = if receives.is_waiting() { receives.depth.div_ceil(4) } else { 1 };
            again |= credits.report(receives.started, step)?;
        }
        if sends.is_waiting() {
            sends.resume(pairs)?;
        }
        // A new credit raises no completion.
        Ok(again || credits.is_some() && sends.is_waiting())
    }

    #[inline]
    fn mark_busy(&mut self, index: usize, busy: &mut Vec<usize>) {
        if !std::mem::replace(&mut self.is_busy, true) {
            busy.push(index);
        }
    }
}

impl RcTransport {
    #[inline]
    fn link(&mut self, link: usize) -> Result<&mut Link> {
        self.links.get_mut(link).ok_or_else(|| Error::no_link(link))
    }

    #[inline(never)]
    fn resume(&mut self, after_arrival: bool) -> Result<()> {
        let mut place = 0;
        while let Some(&index) = self.busy.get(place) {
            let link = &mut self.links[index];
            link.is_busy = link.resume(after_arrival)?;
            if link.is_busy {
                place += 1;
            } else {
                self.busy.swap_remove(place);
            }
        }
        Ok(())
    }

    fn expose_as(&self, buffer: Owned, options: MemoryOptions) -> Result<Exposed> {
        let Adapters { first, further } = &self.adapters;
        match &further[..] {
            [] => first.domain.open_to_peers(None, buffer, options),
            [second] => first.domain.open_to_peers(Some(&second.domain), buffer, options),
            _ => Err(unsupported(format_args!(
                "one-sided operations can use {EXPOSING_PORTS} ports of a rank, and its peers need {}",
                further.len() + 1
            ))
            .advise("Use sends, or fewer hosts")),
        }
    }

    /// Reads and writes credits after a post, on a link that has them.
    #[inline(never)]
    fn update_credits(&mut self, index: usize) -> Result<()> {
        let link = &mut self.links[index];
        if link.resume(false)? {
            link.mark_busy(index, &mut self.busy);
        }
        Ok(())
    }

    /// Posts the request that `check` makes for `count` messages of `buffer`.
    #[inline]
    fn submit(
        &mut self,
        index: usize,
        buffer: &Lent,
        count: u64,
        check: impl FnOnce(&[ReadyPair<Reliable>]) -> Result<Request>,
    ) -> Result<Sent> {
        let link = self.link(index)?;
        let request = check(&link.pairs)?;
        // SAFETY: the request was checked against limits that a link's queue pairs share.
        let count = unsafe { link.sends.submit(&mut link.pairs, buffer, &request, count) }?;
        if link.credits.is_some() {
            self.update_credits(index)?;
        }
        Ok(Sent { link: index, count })
    }

    #[inline]
    fn is_sent(&mut self, sent: Sent) -> Result<bool> {
        let link = self.link(sent.link)?;
        Ok(link.sends.done(&mut link.pairs) >= sent.count)
    }

    #[inline]
    fn is_received(&mut self, received: Received) -> Result<bool> {
        let link = self.link(received.link)?;
        Ok(link.receives.done(&mut link.pairs) >= received.count)
    }
}

impl Transport for RcTransport {
    type Config = Config;

    fn connect(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        connect::connect(config, mailbox, peers)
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

    fn gpu(&self) -> Option<&Gpu> {
        self.adapters.first.domain.gpu().map(|(gpu, _)| gpu)
    }

    fn register_gpu(&mut self, buffer: &mut GpuBuffer) -> Result<()> {
        self.adapters
            .iter()
            .try_for_each(|adapter| adapter.domain.register_gpu(buffer, adapter.memory))
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        if !self.busy.is_empty() {
            self.resume(false)?;
        }
        let Self { links, busy, adapters, .. } = self;
        adapters.poll(|completion| {
            let link = &mut links[completion.tag()];
            if link.sends.is_waiting() || link.receives.is_waiting() {
                link.mark_busy(completion.tag(), busy);
            }
        })?;
        if self.busy.is_empty() { Ok(()) } else { self.resume(true) }
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        Ok(self.is_sent(sent)? || self.progress().and_then(|()| self.is_sent(sent))?)
    }
}

// SAFETY: counts advance only by the adapter's completions.
unsafe impl Messaging for RcTransport {
    #[inline]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        self.submit(link, buffer, burst.count, |pairs| {
            pairs[0].limits().request(Verb::Send, buffer, burst)
        })
    }

    #[inline]
    fn recv(&mut self, index: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        let link = self.link(index)?;
        let count = link.receives.submit(&mut link.pairs, buffer, burst)?;
        if link.credits.is_some() {
            self.update_credits(index)?;
        }
        Ok(Received { link: index, count })
    }

    fn allow_short_messages(&mut self, link: usize) -> Result<bool> {
        let link = self.link(link)?;
        link.receives.allow_short_messages(&mut link.pairs);
        Ok(true)
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        Ok(self.is_received(received)?
            || self.progress().and_then(|()| self.is_received(received))?)
    }
}

impl Rma for RcTransport {
    fn expose(&mut self, mut buffer: Buffer) -> Result<Exposed> {
        self.expose_as(buffer.owned(), self.adapters.first.memory)
    }

    fn expose_gpu(&mut self, mut buffer: GpuBuffer) -> Result<Exposed> {
        self.expose_as(buffer.owned(), self.adapters.first.memory)
    }

    #[inline]
    fn access(
        &mut self,
        link: usize,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<Sent> {
        let remote = &Remote { key: remote.key >> self.link(link)?.key_shift, ..*remote };
        self.submit(link, buffer, burst.count, |pairs| {
            if matches!(access, Access::CompareSwap { .. }) && pairs.len() > 1 {
                return Err(unsupported(
                    "a chain of compare-and-swaps cannot use several queue pairs",
                ));
            }
            pairs[0].access_request(access, buffer, burst, remote)
        })
    }

    fn complete_writes_have_arrived(&self) -> bool {
        self.adapters.first.port.network != Network::Iwarp
    }

    fn expose_for_polling(&mut self, mut buffer: Buffer) -> Result<Exposed> {
        let ordered = MemoryOptions { relaxed_ordering: false, ..self.adapters.first.memory };
        self.expose_as(buffer.owned(), ordered)
    }

    fn longest_polled_write(&self, link: usize) -> usize {
        match self.links.get(link) {
            // A write raises no completion event, so a caller that polled would sleep through it.
            _ if self.adapters.first.config.events => 0,
            Some(link) if link.pairs.iter().all(ReadyPair::writes_arrive_in_order) => usize::MAX,
            // One aligned word is written whole, and so needs no order.
            _ => size_of::<u64>(),
        }
    }
}
