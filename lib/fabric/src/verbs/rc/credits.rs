//! Tells the peer how many receives are posted. On iWARP a message that finds none ends the
//! connection, where InfiniBand would try again.

use crate::verbs::outbox::Lane;
use crate::verbs::state::Reliable;
use crate::verbs::{MemoryOptions, ProtectionDomain};
use crate::{Access, Buffer, Burst, Exposed, Lent, Remote, Result};

/// A count and its complement, so that a half-written one is recognised.
const LEN: usize = 16;

/// Where the peer writes its count.
pub(super) fn letterbox(domain: &ProtectionDomain) -> Result<Exposed> {
    domain.expose(Buffer::new(LEN)?, MemoryOptions::default())
}

pub(super) struct Credits {
    /// A queue pair of its own, so that a count never waits behind the messages that need it.
    lane: Lane<Reliable>,
    outgoing: Lent,
    incoming: Exposed,
    remote: Remote,
    told: u64,
}

impl Credits {
    pub(super) fn new(
        domain: &ProtectionDomain,
        lane: Lane<Reliable>,
        incoming: Exposed,
        remote: Remote,
    ) -> Result<Self> {
        let mut outgoing = Buffer::new(LEN)?;
        domain.register(&mut outgoing, MemoryOptions::default())?;
        Ok(Self { lane, outgoing: outgoing.lend(), incoming, remote, told: 0 })
    }

    /// The peer's latest count, or 0 while it is being written.
    pub(super) fn granted(&self) -> Result<u64> {
        let mut words = [[0; 8]; 2];
        self.incoming.copy_out(0, words.as_flattened_mut())?;
        let [count, complement] = words.map(u64::from_le_bytes);
        Ok(if count == !complement { count } else { 0 })
    }

    /// Reports `posted` if it has grown by `step`. Returns whether that has to be tried again.
    pub(super) fn tell(&mut self, posted: u64, step: u64) -> Result<bool> {
        if posted - self.told < step {
            return Ok(false);
        }
        self.lane.sends_done();
        if self.lane.send_room() == 0 {
            return Ok(true);
        }
        let words = [posted, !posted].map(u64::to_le_bytes);
        self.outgoing.borrow_back()?.copy_from_slice(words.as_flattened());
        self.lane.access(Access::Write, &self.outgoing, Burst::of(LEN), &self.remote)?;
        self.told = posted;
        Ok(false)
    }
}
