//! Ordered links over a library that matches messages by tag, as PSM2 and libfabric do.
//!
//! A message's tag is the number of its link at the receiver. Both libraries match one sender's
//! messages in order, but may complete them in any order, so each link sorts its completions.

mod lane;
mod queue;
mod slots;
#[cfg(test)]
mod tests;

pub use queue::{MatchedQueue, Message, Peer, Posted};
pub(crate) use slots::Slots;

use crate::transport::poll_until;
use crate::{
    Buffer, Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, Sent,
    Transport, allgather, exchange,
};
use lane::Lane;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// The most sends, and receives, that one link has pending in the library.
const DEEPEST: usize = 256;

/// A transport over a [`MatchedQueue`].
pub struct Tagged<Q> {
    queue: Q,
    /// Each link's sends, then its receives.
    lanes: Vec<Lane>,
    /// The lanes with messages that the library has yet to be given.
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
fn let_siblings_copy() {
    use rustix::process::{PTracer, getppid, set_ptracer};
    if let Some(parent) = getppid().filter(|parent| !parent.is_init()) {
        // It fails where there is no Yama, and so no need.
        let _ = set_ptracer(PTracer::ProcessID(parent));
    }
}

/// Socket providers keep quiet when they run out of files, so that is tried here, while they hold theirs.
fn unreached(rank: usize, error: &Error) -> Error {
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
        &self.queue
    }

    /// `far_ends` gives each link's peer, and the link's number there.
    fn new(queue: Q, far_ends: &[(Peer, u32)]) -> Self {
        // Every link keeps a share of the queues, or idle receives could shut out the one needed.
        let share = queue.capacity() / far_ends.len().max(1);
        let depth = 1 << share.clamp(1, DEEPEST).ilog2();
        let both = |(link, &(peer, far_link))| {
            [
                Lane::new(sends(link), Some(peer), far_link, depth),
                Lane::new(receives(link), None, link as u32, depth),
            ]
        };
        let lanes: Vec<_> = far_ends.iter().enumerate().flat_map(both).collect();
        Self { queue, waiting: Vec::with_capacity(lanes.len()), lanes, depth }
    }

    /// Crosses every link both ways. Many providers connect only on the first message, which would
    /// otherwise be timed, and would hide an unreachable peer until then.
    fn greet(&mut self, peers: &[usize], deadline: Instant) -> Result<()> {
        let nothing = self.allocate(1)?.lend();
        for lane in (0..self.lanes.len()).rev() {
            self.post(lane, &nothing, Burst::of(0))?;
        }
        for lane in 0..self.lanes.len() {
            poll_until(deadline, "a first message", || self.reached(lane, 1))
                .map_err(|error| unreached(peers[lane / 2], &error))?;
        }
        self.lanes.iter_mut().for_each(Lane::restart);
        Ok(())
    }

    /// Waits for the peers to get this far, which they may need this rank's polling to do.
    fn meet(&mut self, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<()> {
        let deadline = Instant::now() + mailbox.patience();
        mailbox.post_all(&[(peers.to_vec(), String::new())])?;
        peers.iter().try_for_each(|&peer| {
            poll_until(deadline, &format!("rank {peer}'s connecting"), || {
                Ok(mailbox.take(peer, Duration::ZERO)?.is_some() || self.step().map(|_| false)?)
            })
        })
    }

    /// Returns the number of messages ever posted on the lane.
    #[inline(always)]
    fn post(&mut self, lane: usize, buffer: &Lent, burst: Burst) -> Result<u64> {
        self.check(lane)?;
        if !self.lanes[lane].start_at_once(&mut self.queue, buffer, burst)? {
            self.enqueue(lane, buffer, burst)?;
        }
        Ok(self.lanes[lane].posted())
    }

    #[inline]
    fn check(&self, lane: usize) -> Result<()> {
        if lane < self.lanes.len() { Ok(()) } else { Err(crate::Error::no_link(lane / 2)) }
    }

    fn enqueue(&mut self, number: usize, buffer: &Lent, burst: Burst) -> Result<()> {
        self.queue.admit(buffer, burst.len)?;
        let lane = &mut self.lanes[number];
        let was_waiting = lane.is_waiting();
        lane.push(buffer, burst)?;
        if was_waiting {
            return Ok(());
        }
        let outcome = lane.top_up(&mut self.queue);
        if lane.is_waiting() {
            self.waiting.push(number);
        }
        outcome
    }

    fn top_up(&mut self) -> Result<()> {
        let outcome =
            self.waiting.iter().try_for_each(|&lane| self.lanes[lane].top_up(&mut self.queue));
        self.waiting.retain(|&lane| self.lanes[lane].is_waiting());
        outcome
    }

    /// Polls the library once, and says whether anything completed.
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let completed = self.queue.poll()?;
        if let Some(id) = completed {
            self.lanes[Lane::number(id)].complete(id);
        }
        if !self.waiting.is_empty() {
            self.top_up()?;
        }
        Ok(completed.is_some())
    }

    /// Stops at the awaited completion, since one more empty poll would be part of the latency.
    #[inline(always)]
    fn reached(&mut self, lane: usize, count: u64) -> Result<bool> {
        self.check(lane)?;
        for _ in 0..DEEPEST {
            if self.lanes[lane].done() >= count || !self.step()? {
                break;
            }
        }
        Ok(self.lanes[lane].done() >= count)
    }
}

impl<Q: MatchedQueue> Transport for Tagged<Q> {
    type Config = Q::Config;

    fn connect(config: &Q::Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let patience = mailbox.patience();
        let_siblings_copy();
        let mut queue = Q::open(config, peers.len(), patience)?;
        let addresses = allgather(mailbox, peers, &queue.address())?;
        let far_links = exchange(mailbox, peers, |link| link as u32)?;
        let by_rank: BTreeMap<_, _> = peers.iter().zip(addresses).collect();
        let (ranks, addresses): (Vec<_>, Vec<_>) = by_rank.into_iter().unzip();
        let connected: BTreeMap<&usize, Peer> =
            ranks.into_iter().zip(queue.connect(&addresses, patience)?).collect();
        let far_ends: Vec<_> =
            peers.iter().zip(far_links).map(|(rank, link)| (connected[rank], link)).collect();

        let mut this = Self::new(queue, &far_ends);
        this.greet(peers, Instant::now() + patience)?;
        this.meet(mailbox, peers)?;
        this.queue.unlist();
        Ok(this)
    }

    fn describe(&self) -> Description {
        let mut description = self.queue.describe();
        description.settings.insert("depth".into(), self.depth.to_string());
        description
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.queue.register(buffer)
    }

    fn progress(&mut self) -> Result<()> {
        for _ in 0..DEEPEST {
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
