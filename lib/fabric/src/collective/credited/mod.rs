//! Lets a rank send before its peer has posted the receive, on a transport that cannot.
//!
//! RC has no queue for unexpected messages: one that finds no receive is refused and sent again
//! much later. So each link here is two links underneath, and nothing is sent on either until a
//! receive is known to await it.
//!
//! - On the *control* link, each end keeps [`SLOTS`] receives posted, and tells the other as it
//!   posts them anew. A message of up to [`EAGER_BYTES`] is copied through one of these slots at once.
//! - A larger one goes on the *bulk* link, uncopied, once a slot has said that its receive is posted.

mod control;
mod link;

use crate::{
    Buffer, Burst, Description, Error, Lent, Mailbox, Messaging, Received, Result, Sent, Transport,
    allgather, barrier,
};
use control::Control;
use link::Link;

/// The most receives that are counted on to be posted on one link underneath. Its receive queue must
/// be this deep.
pub const SLOTS: u64 = 16;
/// The largest message that is sent without waiting for its receive. See [`eager_bytes`].
pub const EAGER_BYTES: usize = 8 << 10;
const LEAST_EAGER_BYTES: usize = 1 << 10;
/// A rank with up to this many links has the largest slots.
const FEW_LINKS: usize = 8;

/// The eager limit that a rank offers. Each link has the lower of its two ends' offers.
///
/// It falls to 1 KiB as the links grow many, since their slots take locked memory.
pub fn eager_bytes(links: usize) -> usize {
    (EAGER_BYTES * FEW_LINKS / links.next_power_of_two()).clamp(LEAST_EAGER_BYTES, EAGER_BYTES)
}

/// A transport whose messages never arrive before their receives. It takes the settings of `T`.
pub struct Credited<T> {
    inner: T,
    links: Vec<Link>,
    /// The most that this rank offers.
    eager_bytes: usize,
    /// The links with posts pending. No other needs polling, however many there are.
    busy: Vec<usize>,
}

impl<T: Messaging> Credited<T> {
    #[inline]
    fn link(&self, link: usize) -> Result<&Link> {
        self.links.get(link).ok_or_else(|| Error::no_link(link))
    }

    #[inline]
    fn posted_on(&mut self, link: usize, was_idle: bool) {
        if was_idle && !self.links[link].is_idle() {
            self.busy.push(link);
        }
    }
}

impl<T: Messaging> Transport for Credited<T> {
    type Config = T::Config;

    fn connect(config: &T::Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let twice: Vec<usize> = peers.iter().flat_map(|&peer| [peer, peer]).collect();
        let eager_bytes = eager_bytes(peers.len());
        let offers = allgather(mailbox, peers, &eager_bytes)?;
        let mut inner = T::connect(config, mailbox, &twice)?;
        let each = Control::bytes(eager_bytes);
        let slots = inner.allocate((peers.len() * each).max(1))?.lend();
        let link = |(link, offer): (usize, usize)| {
            let place = (&slots, link * each);
            let control = Control::new(&mut inner, 2 * link, place, offer.min(eager_bytes))?;
            Ok(Link::new(control, 2 * link + 1))
        };
        let links = offers.into_iter().enumerate().map(link).collect::<Result<_>>()?;
        barrier(mailbox, peers)?;
        Ok(Self { inner, links, eager_bytes, busy: Vec::with_capacity(peers.len()) })
    }

    fn describe(&self) -> Description {
        let mut description = self.inner.describe();
        description.settings.insert("eager_bytes".into(), self.eager_bytes.to_string());
        description.settings.insert("eager_slots".into(), SLOTS.to_string());
        description
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.inner.allocate(len)
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.inner.register(buffer)
    }

    #[inline]
    fn progress(&mut self) -> Result<()> {
        if self.busy.is_empty() {
            return self.inner.progress();
        }
        for &link in &self.busy {
            self.links[link].progress(&mut self.inner)?;
        }
        self.busy.retain(|&link| !self.links[link].is_idle());
        Ok(())
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        if self.link(sent.link)?.sent() < sent.count {
            self.progress()?;
        }
        Ok(self.link(sent.link)?.sent() >= sent.count)
    }
}

// SAFETY: a message counts only once it is copied, or `T` has reported its post complete.
unsafe impl<T: Messaging> Messaging for Credited<T> {
    #[inline]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        let was_idle = self.link(link)?.is_idle();
        let count = self.links[link].send(&mut self.inner, buffer, burst)?;
        self.posted_on(link, was_idle);
        Ok(Sent { link, count })
    }

    #[inline]
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        let was_idle = self.link(link)?.is_idle();
        let count = self.links[link].recv(&mut self.inner, buffer, burst)?;
        self.posted_on(link, was_idle);
        Ok(Received { link, count })
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        if self.link(received.link)?.received() < received.count {
            self.progress()?;
        }
        Ok(self.link(received.link)?.received() >= received.count)
    }
}
