//! Completion queues and their channels, shared receive queues, and queue pairs.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut as pointer;

use fabbench_sys::verbs::*;

use super::Context;
use super::abi::*;
use super::device::MAX_COMPLETIONS;
use crate::adapter::{CompletionQueue, Owner, ReceiveQueue, adapter, release};
use crate::endpoint::{Attachment, Endpoint};
use crate::pair::Pair;
use crate::process::{Errno, INVALID, UNSUPPORTED, process, require};
use crate::queues::{Armed, Completions, MAX_SGE, Receives};
use crate::rings::{CompletionRing, Memory, ReceiveRing, SendRing};
use crate::shared::{Shared, next_id};
use crate::syscalls::File;
use crate::{doorbells, events};

pub fn create_channel() -> Result<c_int, Errno> {
    if !process().host.moves_data {
        return Err(UNSUPPORTED);
    }
    let id = next_id()?;
    File::CompletionEvents(id).assign(events::create_pipe(id)?)
}

/// Gives the handle, the number of entries, and the queue's number.
///
/// # Safety
/// libmlx5 filled in the command.
pub unsafe fn create_completion_queue(
    context: Context,
    asked: &CreateCompletionQueue,
) -> Result<[u32; 3], Errno> {
    let (entries, vector) = (asked.cqe, asked.comp_vector);
    require!(entries <= MAX_COMPLETIONS, AttributeValue, INVALID, "a CQ of {entries} entries");
    require!(vector == 0, AttributeValue, INVALID, "no completion vector {vector}");
    if asked.cqe_size != 64 {
        return Err(UNSUPPORTED);
    }
    let channel = match File::of(asked.comp_channel) {
        Some(File::CompletionEvents(id)) => Some(id),
        _ => None,
    };
    let record = Completions { context: context.id, channel, armed: Armed::No, overrun: false };
    let shared = Shared::create(record, entries as usize)?;
    let (id, mut adapter) = (shared.id, adapter());
    // SAFETY: the addresses are libmlx5's, and the ring is dropped when the queue is destroyed.
    let queue = unsafe {
        let ring =
            CompletionRing::new(Memory::at(asked.buf_addr), Memory::at(asked.db_addr), entries + 1);
        CompletionQueue {
            shared,
            ring,
            polling: doorbells::watch_queue(pointer(asked.user_handle as usize)),
        }
    };
    adapter.completion_queues.insert(id, queue);
    adapter.adopt(id, Owner::CompletionQueue(asked.user_handle), vec![]);
    Ok([id, entries, id])
}

pub fn destroy_completion_queue(id: u32) -> Result<[u32; 2], Errno> {
    let (mut adapter, acknowledged) = release(id, "a completion queue")?;
    adapter.completion_queues.remove(&id).ok_or(INVALID)?.shared.retire();
    Ok(acknowledged)
}

fn add_receive_queue(
    context: Context,
    domain: u32,
    count: u32,
    ring: ReceiveRing,
) -> Result<u32, Errno> {
    let shared = Shared::create(
        Receives { context: context.id, domain, limit: 0, gpu_wire: None },
        count as usize,
    )?;
    let id = shared.id;
    adapter().receive_queues.insert(id, ReceiveQueue { shared, ring });
    Ok(id)
}

/// Gives the handle, the two capacities, and the queue's number.
///
/// # Safety
/// libmlx5 filled in the command.
pub unsafe fn create_shared_queue(
    context: Context,
    asked: &CreateSharedQueue,
) -> Result<[u32; 4], Errno> {
    let (count, entries) = (asked.max_wr + 1, asked.max_sge as usize);
    require!(entries < MAX_SGE, AttributeValue, INVALID, "a queue of {entries} SGEs a request");
    // SAFETY: the addresses are libmlx5's, and the ring is dropped when the queue is destroyed.
    let (memory, doorbell) = unsafe { (Memory::at(asked.buf_addr), Memory::at(asked.db_addr)) };
    let bytes_each = (entries + 1).next_power_of_two().max(2) * size_of::<ibv_sge>();
    let ring = ReceiveRing::new(memory, doorbell, count, bytes_each, true);
    let id = add_receive_queue(context, asked.pd_handle, count, ring)?;
    adapter().adopt(id, Owner::SharedQueue(asked.user_handle), vec![asked.pd_handle]);
    Ok([id, asked.max_wr, asked.max_sge, id])
}

/// Sets the limit. The device cannot resize.
pub fn modify_shared_queue(asked: &ModifySharedQueue) -> Result<(), Errno> {
    if asked.attr_mask != ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 {
        return Err(INVALID);
    }
    Shared::<Receives>::find(asked.srq_handle).ok_or(INVALID)?.lock().limit = asked.srq_limit;
    Ok(())
}

pub fn destroy_shared_queue(id: u32) -> Result<[u32; 2], Errno> {
    let (mut adapter, acknowledged) = release(id, "a shared receive queue")?;
    adapter.receive_queues.remove(&id).ok_or(INVALID)?.shared.retire();
    Ok(acknowledged)
}

/// # Safety
/// libmlx5 filled in the command.
pub unsafe fn create_pair(context: Context, asked: &CreatePair) -> Result<CreatePairReply, Errno> {
    const SCATTER_TO_COMPLETION: u32 = 2;
    /// One of the low-latency registers, which libmlx5 uses without a lock.
    const DOORBELL_REGISTER: u32 = 17;
    let datagram = match ibv_qp_type(asked.qp_type.into()) {
        ibv_qp_type::IBV_QPT_RC => false,
        ibv_qp_type::IBV_QPT_UD => true,
        _ => return Err(UNSUPPORTED),
    };
    let mut parents = vec![asked.pd_handle, asked.send_cq_handle, asked.recv_cq_handle];
    let is_here =
        |id| Shared::<Completions>::find(id).is_some_and(|cq| cq.get().context == context.id);
    let has_queues = is_here(asked.send_cq_handle) && is_here(asked.recv_cq_handle);
    require!(has_queues, AttributeValue, INVALID, "a QP needs two CQs of its own context");
    // The send queue follows the receive queue.
    let sends_at = asked.buf_addr + (u64::from(asked.rq_wqe_count) << asked.rq_wqe_shift);
    // SAFETY: the addresses are libmlx5's, and the rings are dropped when the pair is destroyed.
    let [receives, sends, doorbell] =
        [asked.buf_addr, sends_at, asked.db_addr].map(|at| unsafe { Memory::at(at) });
    let receives = if asked.is_srq != 0 {
        parents.push(asked.srq_handle);
        asked.srq_handle
    } else {
        let ring = ReceiveRing::new(
            receives,
            doorbell,
            asked.rq_wqe_count,
            1 << asked.rq_wqe_shift,
            false,
        );
        add_receive_queue(context, asked.pd_handle, asked.rq_wqe_count, ring)?
    };
    let endpoint = Endpoint {
        pid: process().pid,
        context: context.id,
        domain: asked.pd_handle,
        user_index: asked.uidx,
        datagram,
        writes_in_order: context.device.writes_in_order,
        scatters_to_completion: asked.flags & SCATTER_TO_COMPLETION != 0 && !datagram,
        send_cq: asked.send_cq_handle,
        recv_cq: asked.recv_cq_handle,
        receives,
        shares_receives: asked.is_srq != 0,
        attr: ibv_qp_attr { cap: asked.cap, ..Default::default() },
        port: Attachment::default(),
    };
    let endpoint = Shared::create(endpoint, 0)?;
    let (id, mut adapter) = (endpoint.id, adapter());
    let ring = SendRing::new(sends, doorbell, asked.sq_wqe_count, datagram);
    adapter.pairs.insert(id, Pair::new(endpoint, ring, context.device));
    adapter.adopt(id, Owner::QueuePair(asked.user_handle), parents);
    // SAFETY: libmlx5 is creating the queue pair.
    unsafe { doorbells::watch_pair(pointer(asked.user_handle as usize)) };
    Ok(CreatePairReply {
        qp_handle: id,
        qpn: id,
        cap: asked.cap,
        reserved: 0,
        bfreg_index: DOORBELL_REGISTER,
    })
}

/// # Safety
/// libmlx5 filled in the command.
pub unsafe fn modify_pair(asked: &ModifyPair) -> Result<(), Errno> {
    let mut adapter = adapter();
    adapter.modify_pair(asked.qp_handle, &asked.attributes(), asked.attr_mask)?;
    let address = adapter.address_of(asked.qp_handle).ok_or(INVALID)?;
    // SAFETY: libmlx5 is modifying the queue pair.
    unsafe { doorbells::watch_pair(pointer(address as usize)) };
    Ok(())
}

pub fn query_pair(id: u32) -> Result<QueryPairReply, Errno> {
    Ok(QueryPairReply::of(&adapter().pairs.get(&id).ok_or(INVALID)?.endpoint.get().attr))
}

pub fn destroy_pair(id: u32) -> Result<[u32; 2], Errno> {
    let (mut adapter, acknowledged) = release(id, "a queue pair")?;
    adapter.remove_pair(id);
    Ok(acknowledged)
}
