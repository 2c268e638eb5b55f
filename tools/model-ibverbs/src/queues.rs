//! Completion and receive queues, which the sender's process fills and drains.

use fabbench_model_spec::Rule;
use fabbench_sys::verbs::*;

use crate::shared::{Shared, record};
use crate::signal;
use crate::world::{Errno, INVALID, NO_ROOM, broke, require};

pub const MAX_SGE: usize = 8;
pub const MAX_REQUESTS: u32 = 32768;

/// A completion queue.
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
    pub wc: ibv_wc,
    pub frees: Slot,
}

/// What polling a completion gives back.
#[derive(Clone, Copy)]
pub enum Slot {
    /// Every send slot up to the request with this sequence number.
    SendsThrough(u64),
    /// One slot of the receive queue with this id.
    Receive(u32),
}

impl Completion {
    /// Only four fields of a failed completion mean anything, so the opcode is one that no verb has.
    pub fn failed(wr_id: u64, qp_num: u32, status: ibv_wc_status, frees: Slot) -> Self {
        Self {
            wc: ibv_wc { wr_id, qp_num, status, opcode: ibv_wc_opcode(0x7f), ..Default::default() },
            frees,
        }
    }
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
        return signal::raise(queue.context, ibv_event_type::IBV_EVENT_CQ_ERR, id);
    }
    let urgent = solicited || completion.wc.status != ibv_wc_status::IBV_WC_SUCCESS;
    if queue.armed == Armed::Any || (queue.armed == Armed::Solicited && urgent) {
        queue.armed = Armed::No;
        let channel = queue.channel;
        drop(queue);
        channel.inspect(|&channel| signal::send(channel, 0, id));
    }
}

/// Removes the completions of a queue pair that is being reset or destroyed, as mlx5 does.
pub fn forget_pair(id: u32, qp_num: u32) {
    let Some(shared) = Shared::<Completions>::find(id) else { return };
    let mut queue = shared.lock();
    let all: Vec<Completion> = std::iter::from_fn(|| queue.pop()).collect();
    for completion in all {
        if completion.wc.qp_num != qp_num {
            queue.push(completion);
        } else if let Slot::Receive(receives) = completion.frees {
            free_receive_slot(receives);
        }
    }
}

/// A queue pair's own receive queue, or a shared one.
#[derive(Clone, Copy)]
pub struct Receives {
    pub context: u32,
    pub domain: u32,
    pub capacity: u32,
    pub max_sge: u32,
    /// Receives posted whose completions have not been polled.
    pub occupied: u32,
    /// An event is raised, once, when fewer than this many are left.
    pub limit: u32,
}
record!(Receives, Receive);

#[derive(Clone, Copy)]
pub struct Receive {
    pub wr_id: u64,
    entries: [ibv_sge; MAX_SGE],
    count: usize,
}

impl Receive {
    pub fn list(&self) -> &[ibv_sge] {
        &self.entries[..self.count]
    }
}

/// The rules for any scatter list.
pub fn check_list(list: &[ibv_sge], max_sge: u32) -> Result<(), Errno> {
    require!(
        list.len() <= max_sge as usize,
        WorkRequest,
        INVALID,
        "{} SGEs, of {max_sge} granted",
        list.len()
    );
    if list.iter().any(|entry| entry.length == 0) {
        broke(Rule::WorkRequest, (), "an SGE of length 0, which some adapters read as 2 GiB");
    }
    Ok(())
}

impl Shared<Receives> {
    pub fn post(&self, wr_id: u64, list: &[ibv_sge]) -> Result<(), Errno> {
        let mut queue = self.lock();
        check_list(list, queue.max_sge)?;
        let capacity = queue.capacity;
        require!(
            queue.occupied < capacity,
            ReceiveQueueFull,
            NO_ROOM,
            "all {capacity} receive slots are taken"
        );
        let mut entries = [ibv_sge::default(); MAX_SGE];
        entries[..list.len()].copy_from_slice(list);
        queue.push(Receive { wr_id, entries, count: list.len() });
        queue.occupied += 1;
        Ok(())
    }

    /// The oldest receive, and the protection domain of its keys.
    pub fn take(&self) -> Option<(Receive, u32)> {
        let mut queue = self.lock();
        let receive = queue.pop()?;
        if queue.queued() < queue.limit as usize {
            queue.limit = 0;
            signal::raise(queue.context, ibv_event_type::IBV_EVENT_SRQ_LIMIT_REACHED, self.id);
        }
        Some((receive, queue.domain))
    }
}

pub fn free_receive_slot(id: u32) {
    if let Some(receives) = Shared::<Receives>::find(id) {
        let mut queue = receives.lock();
        queue.occupied = queue.occupied.saturating_sub(1);
    }
}
