//! Ordered links over a library that matches messages by tag, as PSM2 and libfabric do.
//!
//! A message's tag is the number of its link at the receiver. Both libraries match one sender's
//! messages in order, but may complete them in any order, so each link sorts its completions.

mod endpoint;
pub(crate) mod environment;
mod slots;
mod tag_queue;
#[cfg(test)]
mod tests;

pub use endpoint::{MatchedQueue, Message, Peer, Posted};
pub use environment::{Environment, set_environment};
pub(crate) use slots::Slots;

use crate::transport::poll_until;
use crate::{
    Buffer, Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, Sent,
    Transport, allgather, exchange,
};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tag_queue::TagQueue;

/// The most sends, and receives, that one link has pending in the library.
const MAX_DEPTH: usize = 256;

/// A transport over a [`MatchedQueue`].
pub struct Tagged<Q> {
    endpoint: Q,
    /// Each link's sends, then its receives.
    queues: Vec<TagQueue>,
    /// The queues with messages that the library has yet to be given.
    waiting: Vec<usize>,
    depth: usize,
}

const fn sends(link: usize) -> usize {
    2 * link
}

const fn receives(link: usize) -> usize {
    2 * link + 1
}

/// Within a host, both libraries copy large messages straight out of the sender's process. Yama, as
/// Ubuntu sets it, forbids that, and libpsm2 then aborts. This admits the parent's descendants.
fn allow_ptrace_by_siblings() {
    use rustix::process::{PTracer, getppid, set_ptracer};
    if let Some(parent) = getppid().filter(|parent| !parent.is_init()) {
        // It fails where there is no Yama, and so no need.
        let _ = set_ptracer(PTracer::ProcessID(parent));
    }
}

/// Socket providers keep quiet when they run out of files, so that is tried here, while they hold theirs.
fn unreachable_peer(rank: usize, error: &Error) -> Error {
    let cause = format!("cannot reach rank {rank}: {}", error.cause());
    match std::fs::File::open("/") {
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            Error::os(ErrorKind::Exhausted, cause, error)
                .advise("Raise the open-file limit (ulimit -n)")
        }
        _ => Error::new(ErrorKind::Connect, cause)
            .advise("Check that both hosts chose the same network, and run `fabbench doctor`"),
    }
}

impl<Q: MatchedQueue> Tagged<Q> {
    /// The library's endpoint.
    pub fn endpoint(&self) -> &Q {
        &self.endpoint
    }

    /// `remote_ends` gives each link's peer, and the link's number there.
    fn new(endpoint: Q, remote_ends: &[(Peer, u32)]) -> Self {
        // Every link keeps a share of the queues, or idle receives could shut out the one needed.
        let share = endpoint.capacity() / remote_ends.len().max(1);
        let depth = 1 << share.clamp(1, MAX_DEPTH).ilog2();
        let both = |(link, &(peer, remote_link))| {
            [
                TagQueue::new(sends(link), Some(peer), remote_link, depth),
                TagQueue::new(receives(link), None, link as u32, depth),
            ]
        };
        let queues: Vec<_> = remote_ends.iter().enumerate().flat_map(both).collect();
        Self { endpoint, waiting: Vec::with_capacity(queues.len()), queues, depth }
    }

    /// Crosses every link both ways. Many providers connect only on the first message, which would
    /// otherwise be timed, and would hide an unreachable peer until then.
    fn send_first_messages(&mut self, peers: &[usize], deadline: Instant) -> Result<()> {
        let nothing = self.allocate(1)?.lend();
        for queue in (0..self.queues.len()).rev() {
            self.post(queue, &nothing, Burst::of(0))?;
        }
        for queue in 0..self.queues.len() {
            poll_until(deadline, "a first message", || self.reached(queue, 1))
                .map_err(|error| unreachable_peer(peers[queue / 2], &error))?;
        }
        self.queues.iter_mut().for_each(TagQueue::restart);
        Ok(())
    }

    /// Waits for the peers to get this far, which they may need this rank's polling to do.
    fn barrier(&mut self, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<()> {
        let deadline = Instant::now() + mailbox.patience();
        mailbox.post_all(&[(peers.to_vec(), String::new())])?;
        peers.iter().try_for_each(|&peer| {
            poll_until(deadline, &format!("the connection of rank {peer}"), || {
                Ok(mailbox.take(peer, Duration::ZERO)?.is_some() || self.step().map(|_| false)?)
            })
        })
    }

    /// Returns the number of messages ever posted on the queue.
    #[inline(always)]
    fn post(&mut self, queue: usize, buffer: &Lent, burst: Burst) -> Result<u64> {
        self.check(queue)?;
        if !self.queues[queue].start_at_once(&mut self.endpoint, buffer, burst)? {
            self.enqueue(queue, buffer, burst)?;
        }
        Ok(self.queues[queue].posted())
    }

    #[inline]
    fn check(&self, queue: usize) -> Result<()> {
        if queue < self.queues.len() { Ok(()) } else { Err(crate::Error::no_link(queue / 2)) }
    }

    fn enqueue(&mut self, number: usize, buffer: &Lent, burst: Burst) -> Result<()> {
        self.endpoint.check_message(buffer, burst.len)?;
        let queue = &mut self.queues[number];
        let was_waiting = queue.is_waiting();
        queue.push(buffer, burst)?;
        if was_waiting {
            return Ok(());
        }
        let outcome = queue.start_waiting(&mut self.endpoint);
        if queue.is_waiting() {
            self.waiting.push(number);
        }
        outcome
    }

    fn start_waiting(&mut self) -> Result<()> {
        let outcome = self
            .waiting
            .iter()
            .try_for_each(|&queue| self.queues[queue].start_waiting(&mut self.endpoint));
        self.waiting.retain(|&queue| self.queues[queue].is_waiting());
        outcome
    }

    /// Polls the library once, and says whether anything completed.
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let completed = self.endpoint.poll()?;
        if let Some(id) = completed {
            self.queues[TagQueue::number(id)].complete(id);
        }
        if !self.waiting.is_empty() {
            self.start_waiting()?;
        }
        Ok(completed.is_some())
    }

    /// Stops at the awaited completion, since one more empty poll would be part of the latency.
    #[inline(always)]
    fn reached(&mut self, queue: usize, count: u64) -> Result<bool> {
        self.check(queue)?;
        for _ in 0..MAX_DEPTH {
            if self.queues[queue].done() >= count || !self.step()? {
                break;
            }
        }
        Ok(self.queues[queue].done() >= count)
    }
}

impl<Q: MatchedQueue> Transport for Tagged<Q> {
    type Config = Q::Config;

    fn connect(config: &Q::Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let timeout = mailbox.patience();
        allow_ptrace_by_siblings();
        let discovered = Q::discover(config, mailbox, peers)?;
        let mut endpoint = Q::open(discovered.as_ref().unwrap_or(config), peers.len(), timeout)?;
        let addresses = allgather(mailbox, peers, &endpoint.address())?;
        let remote_links = exchange(mailbox, peers, |link| link as u32)?;
        let by_rank: BTreeMap<_, _> = peers.iter().zip(addresses).collect();
        let (ranks, addresses): (Vec<_>, Vec<_>) = by_rank.into_iter().unzip();
        let connected: BTreeMap<&usize, Peer> =
            ranks.into_iter().zip(endpoint.connect(&addresses, timeout)?).collect();
        let remote_ends: Vec<_> =
            peers.iter().zip(remote_links).map(|(rank, link)| (connected[rank], link)).collect();

        let mut this = Self::new(endpoint, &remote_ends);
        this.send_first_messages(peers, Instant::now() + timeout)?;
        this.barrier(mailbox, peers)?;
        this.endpoint.remove_shm_file();
        Ok(this)
    }

    fn describe(&self) -> Description {
        let mut description = self.endpoint.describe();
        description.settings.insert("depth".into(), self.depth.to_string());
        description
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.endpoint.register(buffer)
    }

    fn gpu(&self) -> Option<&crate::gpu::Gpu> {
        self.endpoint.gpu()
    }

    fn register_gpu(&mut self, buffer: &mut crate::GpuBuffer) -> Result<()> {
        self.endpoint.register_gpu(buffer)
    }

    fn progress(&mut self) -> Result<()> {
        for _ in 0..MAX_DEPTH {
            if !self.step()? {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.reached(sends(sent.link), sent.count)
    }
}

// SAFETY: a message counts only once `Q` has reported it, and every earlier one, complete.
unsafe impl<Q: MatchedQueue> Messaging for Tagged<Q> {
    #[inline]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        Ok(Sent { link, count: self.post(sends(link), buffer, burst)? })
    }

    #[inline]
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        Ok(Received { link, count: self.post(receives(link), buffer, burst)? })
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        self.reached(receives(received.link), received.count)
    }
}
