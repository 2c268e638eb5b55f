//! The only data that a timed link moves: the last aligned word of a write that is posted alone.
//!
//! In a ping-pong by writes, both programs poll memory and call no verb, so nothing would run the
//! adapter. The call that posts the write therefore waits for its arrival time and copies the word.
//! That must never slow a stream. So it happens only when this write and the request before it
//! each had the link to itself. Any other word lands late, and only if no request follows it.

use fabbench_sys::verbs::ibv_access_flags;

use super::clock::{Ticks, from_nanos, ticks};
use crate::dma::{self, Span};
use crate::endpoint::Endpoint;
use crate::region::Checked;
use crate::rings::{Opcode, SendEntry};
use crate::shared::Shared;

const LATE_NANOS: f64 = 1e6;

pub struct PolledWord {
    /// It is always the newest request, so its entry is still in the ring.
    waiting: Option<Write>,
    late: Ticks,
    /// When the last request's acknowledgement comes back.
    idle_at: Ticks,
    /// How many requests have been posted since the link was last idle.
    requests: u64,
}

struct Write {
    entry: SendEntry,
    responder: u32,
    arrives_at: Ticks,
}

impl PolledWord {
    pub fn new() -> Self {
        Self { waiting: None, late: from_nanos(LATE_NANOS), idle_at: 0, requests: 0 }
    }

    /// Counts the requests of one post. The last of them is `entry`, which ends at `ends_at`.
    #[inline]
    pub fn after_post(
        &mut self,
        requests: u64,
        entry: SendEntry,
        responder: u32,
        now: Ticks,
        ends_at: Ticks,
        delay: Ticks,
    ) {
        let is_lone_write = requests == 1 && entry.opcode == Opcode::WRITE;
        self.waiting =
            is_lone_write.then(|| Write { entry, responder, arrives_at: ends_at - delay });
        let was_idle = now >= self.idle_at;
        let is_ping_pong = was_idle && self.requests == 1;
        self.requests = requests + if was_idle { 0 } else { self.requests };
        self.idle_at = ends_at;
        if is_ping_pong && let Some(write) = self.waiting.take() {
            write.land();
            // The copy may outlast the round trip. A stream's next request must not find the link idle.
            self.idle_at = ticks() + delay / 2;
        }
    }

    #[inline]
    pub fn land_if_overdue(&mut self, now: Ticks) {
        let overdue = self.waiting.take_if(|write| now > write.arrives_at + self.late);
        overdue.and_then(|write| write.land());
    }
}

impl Write {
    /// Waits for the arrival time, and copies the word if the keys allow it.
    #[cold]
    fn land(&self) -> Option<()> {
        let (target, length) = (self.entry.target(), self.entry.length());
        let end = target.address + length;
        let bytes = length.min(end.checked_sub(1)? % 8 + 1);
        let to = Shared::<Endpoint>::find(self.responder)?.get();
        let (word, right) = (
            Span { address: end - bytes, length: bytes },
            ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
        );
        let remote = Checked::remote(target.rkey, word, to.domain, right.0).ok()?;
        let inline = self.entry.inline();
        let listed = self
            .entry
            .list()
            .map(|entry| Span { address: entry.addr, length: entry.length.into() });
        let payload = Vec::from_iter(listed.chain(inline.as_deref().map(Span::of)));
        let local = dma::slice(&payload, length - bytes..length);
        while ticks() < self.arrives_at {}
        dma::write(to.pid, &local, &remote.spans).ok()
    }
}
