//! Empty messages on links of their own: acknowledgements, and the starts and ends of rounds.

use crate::measure::timer::Stopwatch;
use fabbench_fabric::{Burst, Lent, Messaging, Received, Result, Sent};

/// Notices to and from one rank.
pub struct Notices {
    pub nothing: Lent,
    given: Sent,
    next: Received,
}

impl Notices {
    pub fn new(transport: &mut impl Messaging, link: usize) -> Result<Self> {
        Ok(Self {
            nothing: transport.allocate(1)?.lend(),
            given: Sent { link, count: 0 },
            next: Received { link, count: 1 },
        })
    }

    /// Posts receives. That must happen before the other rank can have a reason to give the notices.
    #[inline]
    pub fn expect(&mut self, transport: &mut impl Messaging, count: u64) -> Result<()> {
        transport.recv(self.next.link, &self.nothing, Burst::of(0).times(count)).map(drop)
    }

    #[inline]
    pub fn give(&mut self, transport: &mut impl Messaging) -> Result<()> {
        self.given = transport.send(self.given.link, &self.nothing, Burst::of(0))?;
        Ok(())
    }

    #[inline]
    pub fn take(&mut self, transport: &mut impl Messaging, watch: &Stopwatch) -> Result<()> {
        watch.wait(|| transport.poll_received(self.next))?;
        self.next.count += 1;
        Ok(())
    }

    pub fn flush(&self, transport: &mut impl Messaging, watch: &Stopwatch) -> Result<()> {
        watch.wait(|| transport.poll_sent(self.given))
    }
}

/// Starts and ends a round on all leading ranks together, over the fabric.
///
/// Without it, pairs could run one after another, and their sum would exceed the link's rate.
#[derive(Default)]
pub struct Gate {
    pub parent: Option<Notices>,
    pub children: Vec<Notices>,
}

impl Gate {
    /// `closes` says whether [`gather`](Self::gather) will also end the round.
    pub fn arm(&mut self, transport: &mut impl Messaging, closes: bool) -> Result<()> {
        self.parent.iter_mut().try_for_each(|parent| parent.expect(transport, 1))?;
        self.children
            .iter_mut()
            .try_for_each(|child| child.expect(transport, 1 + u64::from(closes)))
    }

    /// At the root, returns once all ranks have called it.
    pub fn gather(&mut self, transport: &mut impl Messaging, watch: &Stopwatch) -> Result<()> {
        self.children.iter_mut().try_for_each(|child| child.take(transport, watch))?;
        self.parent.iter_mut().try_for_each(|parent| parent.give(transport))
    }

    /// Starts the stopwatch, on the root before any other.
    pub fn open(&mut self, transport: &mut impl Messaging, watch: &mut Stopwatch) -> Result<()> {
        self.gather(transport, watch)?;
        self.parent.iter_mut().try_for_each(|parent| parent.take(transport, watch))?;
        watch.start();
        self.children.iter_mut().try_for_each(|child| child.give(transport))
    }

    pub fn flush(&self, transport: &mut impl Messaging, watch: &Stopwatch) -> Result<()> {
        self.parent
            .iter()
            .chain(&self.children)
            .try_for_each(|notices| notices.flush(transport, watch))
    }
}
