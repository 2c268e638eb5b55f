//! Completions and receives on their way between the owner's rings and the sender's process.

use fabbench_model_spec::Rule;
use fabbench_sys::verbs::*;

use crate::events;
use crate::process::broke;
use crate::process::process;
use crate::region::gpu_wire;
use crate::rings::{CompletionEntry, ReceiveRing};
use crate::shared::{Shared, record};

pub const MAX_SGE: usize = 8;

/// The completions that the program has not polled yet.
#[derive(Clone, Copy)]
pub struct Completions {
    pub context: u32,
    pub channel: Option<u32>,
    pub armed: Armed,
    pub overrun: bool,
}
record!(Completions, Completion);

/// Which completions raise the next event. Asking for less than is armed changes nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Armed {
    No,
    Solicited,
    Any,
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub entry: CompletionEntry,
    /// For a send: the queue pair, and the sequence number up to which its requests have ended.
    pub ends: Option<(u32, u64)>,
}

/// Adds a completion to the queue with this id, and raises the event that it was armed for.
pub fn complete(id: u32, completion: Completion, solicited: bool) {
    let Some(shared) = Shared::<Completions>::find(id) else { return };
    let mut queue = shared.lock();
    if queue.overrun {
        return;
    }
    if !queue.push(completion) {
        queue.overrun = true;
        broke(
            Rule::CompletionOverrun,
            (),
            format_args!("a CQ of {} entries overran", queue.queued()),
        );
        return events::raise(queue.context, ibv_event_type::IBV_EVENT_CQ_ERR, id);
    }
    let urgent = solicited || completion.entry.is_failure();
    if queue.armed == Armed::Any || (queue.armed == Armed::Solicited && urgent) {
        queue.armed = Armed::No;
        let channel = queue.channel;
        drop(queue);
        channel.inspect(|&channel| events::send(channel, 0, id));
    }
}

/// What has been posted to a queue pair's own receive queue, or to a shared one.
#[derive(Clone, Copy)]
pub struct Receives {
    pub context: u32,
    pub domain: u32,
    /// An event is raised, once, when fewer than this many are left.
    pub limit: u32,
    /// The wire of the GPU that the latest receive is on.
    pub gpu_wire: Option<u32>,
}
record!(Receives, Receive);

#[derive(Clone, Copy)]
pub struct Receive {
    /// Its place in the receive queue.
    pub index: u16,
    entries: [ibv_sge; MAX_SGE],
    count: usize,
}

impl Receive {
    pub fn list(&self) -> &[ibv_sge] {
        &self.entries[..self.count]
    }
}

impl Shared<Receives> {
    /// Shows the senders what the program has posted.
    pub fn publish(&self, ring: &mut ReceiveRing) {
        let mut queue = self.lock();
        while let Some(index) = ring.take() {
            let mut entries = [ibv_sge::default(); MAX_SGE];
            let places = entries.iter_mut().zip(ring.list(index));
            let count = places.map(|(place, entry)| *place = entry).count();
            if !process().host.gpus.is_empty() {
                queue.gpu_wire = gpu_wire(entries[0].lkey);
            }
            assert!(
                queue.push(Receive { index, entries, count }),
                "the record is as long as the ring"
            );
        }
    }

    /// The oldest receive, and the protection domain of its keys.
    pub fn take(&self) -> Option<(Receive, u32)> {
        let mut queue = self.lock();
        let receive = queue.pop()?;
        if queue.queued() < queue.limit as usize {
            queue.limit = 0;
            events::raise(queue.context, ibv_event_type::IBV_EVENT_SRQ_LIMIT_REACHED, self.id);
        }
        Some((receive, queue.domain))
    }
}
