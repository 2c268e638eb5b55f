//! Empty messages on links of their own: acknowledgements, and the starts and ends of rounds.

use crate::measure::timer::Timer;
use fabbench_fabric::{Burst, Lent, Messaging, Received, Result, Sent};

/// Signals to and from one rank.
pub struct Signals {
    pub empty: Lent,
    sent: Sent,
    next: Received,
}

impl Signals {
    pub fn new(transport: &mut impl Messaging, link: usize) -> Result<Self> {
        Ok(Self {
            empty: transport.allocate(1)?.lend(),
            sent: Sent { link, count: 0 },
            next: Received { link, count: 1 },
        })
    }

    /// Posts receives. That must happen before the other rank can have a reason to give the signals.
    #[inline]
    pub fn post_receives(&mut self, transport: &mut impl Messaging, count: u64) -> Result<()> {
        transport.recv(self.next.link, &self.empty, Burst::of(0).times(count)).map(drop)
    }

    #[inline]
    pub fn send(&mut self, transport: &mut impl Messaging) -> Result<()> {
        self.sent = transport.send(self.sent.link, &self.empty, Burst::of(0))?;
        Ok(())
    }

    #[inline]
    pub fn take(&mut self, transport: &mut impl Messaging, timer: &Timer) -> Result<()> {
        timer.wait(|| transport.poll_received(self.next))?;
        self.next.count += 1;
        Ok(())
    }

    pub fn flush(&self, transport: &mut impl Messaging, timer: &Timer) -> Result<()> {
        timer.wait(|| transport.poll_sent(self.sent))
    }
}

/// Starts and ends a round on all leading ranks together, over the fabric.
///
/// Without it, pairs could run one after another, and their sum would exceed the link's rate.
#[derive(Default)]
pub struct LeaderTree {
    pub parent: Option<Signals>,
    pub children: Vec<Signals>,
}

impl LeaderTree {
    /// `closes` says whether [`gather`](Self::gather) will also end the round.
    pub fn post_receives(&mut self, transport: &mut impl Messaging, closes: bool) -> Result<()> {
        self.parent.iter_mut().try_for_each(|parent| parent.post_receives(transport, 1))?;
        self.children
            .iter_mut()
            .try_for_each(|child| child.post_receives(transport, 1 + u64::from(closes)))
    }

    /// At the root, returns once all ranks have called it.
    pub fn gather(&mut self, transport: &mut impl Messaging, timer: &Timer) -> Result<()> {
        self.children.iter_mut().try_for_each(|child| child.take(transport, timer))?;
        self.parent.iter_mut().try_for_each(|parent| parent.send(transport))
    }

    /// Starts the timer, on the root before any other.
    pub fn open(&mut self, transport: &mut impl Messaging, timer: &mut Timer) -> Result<()> {
        self.gather(transport, timer)?;
        self.parent.iter_mut().try_for_each(|parent| parent.take(transport, timer))?;
        timer.start();
        self.children.iter_mut().try_for_each(|child| child.send(transport))
    }

    pub fn flush(&self, transport: &mut impl Messaging, timer: &Timer) -> Result<()> {
        self.parent
            .iter()
            .chain(&self.children)
            .try_for_each(|signals| signals.flush(transport, timer))
    }
}
