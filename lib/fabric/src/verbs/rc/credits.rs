//! Tells the peer how many receives are posted. On iWARP a message that finds none ends the
//! connection, where InfiniBand would try again.

use crate::verbs::send_backlog::ReadyPair;
use crate::verbs::state::Reliable;
use crate::verbs::{MemoryOptions, ProtectionDomain};
use crate::{Access, Buffer, Burst, Exposed, Lent, Remote, Result};

/// A count and its complement, so that a half-written one is recognised.
const LEN: usize = 16;

/// Where the peer writes its count.
pub(super) fn credit_counter(domain: &ProtectionDomain) -> Result<Exposed> {
    domain.expose(Buffer::new(LEN)?, MemoryOptions::default())
}

pub(super) struct Credits {
    /// A queue pair of its own, so that a count never waits behind the messages that need it.
    pair: ReadyPair<Reliable>,
    outgoing: Lent,
    incoming: Exposed,
    remote: Remote,
    reported: u64,
}

impl Credits {
    pub(super) fn new(
        domain: &ProtectionDomain,
        pair: ReadyPair<Reliable>,
        incoming: Exposed,
        remote: Remote,
    ) -> Result<Self> {
        let mut outgoing = Buffer::new(LEN)?;
        domain.register(&mut outgoing, MemoryOptions::default())?;
        Ok(Self { pair, outgoing: outgoing.lend(), incoming, remote, reported: 0 })
    }

    /// The peer's latest count, or 0 while it is being written.
    pub(super) fn granted(&self) -> Result<u64> {
        let mut words = [[0; 8]; 2];
        self.incoming.copy_out(0, words.as_flattened_mut())?;
        let [count, complement] = words.map(u64::from_le_bytes);
        Ok(if count == !complement { count } else { 0 })
    }

    /// Reports `posted` if it has grown by `step`. Returns whether that has to be tried again.
    pub(super) fn report(&mut self, posted: u64, step: u64) -> Result<bool> {
        if posted - self.reported < step {
            return Ok(false);
        }
        self.pair.sends_done();
        if self.pair.send_room() == 0 {
            return Ok(true);
        }
        let words = [posted, !posted].map(u64::to_le_bytes);
        self.outgoing.borrow_back()?.copy_from_slice(words.as_flattened());
        self.pair.access(Access::Write, &self.outgoing, Burst::of(LEN), &self.remote)?;
        self.reported = posted;
        Ok(false)
    }
}
