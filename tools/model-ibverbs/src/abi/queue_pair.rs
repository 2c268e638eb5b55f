//! Queue pairs and shared receive queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use fabbench_model_spec::Device;
use fabbench_sys::verbs::*;

use super::completion::Queue;
use super::memory::Domain;
use super::{Handle, or_null, status};
use crate::adapter::{Adapter, adapter};
use crate::endpoint::{Attachment, Endpoint};
use crate::pair::Pair;
use crate::queues::{MAX_REQUESTS, MAX_SGE, Receives};
use crate::shared::Shared;
use crate::world::{Errno, INVALID, UNSUPPORTED, require, world};

type QueuePair = Handle<ibv_qp, ibv_qp_init_attr>;
pub(super) type SharedReceives = Handle<ibv_srq, Arc<Shared<Receives>>>;

fn check_capacity(requests: u32, entries: u32) -> Result<(), Errno> {
    require!(requests <= MAX_REQUESTS, AttributeValue, INVALID, "a queue of {requests} requests");
    require!(
        entries as usize <= MAX_SGE,
        AttributeValue,
        INVALID,
        "a queue of {entries} SGEs a request"
    );
    Ok(())
}

fn create_receives(
    domain: &Domain,
    capacity: u32,
    max_sge: u32,
) -> Result<Arc<Shared<Receives>>, Errno> {
    check_capacity(capacity, max_sge)?;
    let record = Receives {
        context: domain.home.context,
        domain: domain.id,
        capacity,
        max_sge,
        occupied: 0,
        limit: 0,
    };
    Ok(Shared::create(record, capacity as usize)?)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(domain: &Domain, init: &ibv_srq_init_attr) -> *mut SharedReceives {
    or_null(|| {
        let receives = create_receives(domain, init.attr.max_wr, init.attr.max_sge)?;
        let (id, context, srq_context) = (receives.id, domain.c.context, init.srq_context);
        let c = ibv_srq {
            context,
            srq_context,
            pd: domain.pointer(),
            handle: id,
            ..Default::default()
        };
        Ok(Handle { c, id, home: domain.home, extra: receives }.publish(vec![domain.id]))
    })
}

/// Sets the limit. The device cannot resize.
#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: &SharedReceives, attr: &ibv_srq_attr, mask: u32) -> c_int {
    let mut queue = srq.extra.lock();
    let possible = mask == ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 && attr.srq_limit <= queue.capacity;
    status(possible.then(|| queue.limit = attr.srq_limit).ok_or(INVALID))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_srq(srq: *mut SharedReceives) -> c_int {
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(srq, |_, srq| srq.extra.retire()) }
}

fn check_creation(device: &Device, init: &ibv_qp_init_attr) -> Result<(), Errno> {
    if ![ibv_qp_type::IBV_QPT_RC, ibv_qp_type::IBV_QPT_UD].contains(&init.qp_type) {
        return Err(UNSUPPORTED);
    }
    // No rule is broken: asking and being refused is the only way to learn the limit.
    if init.cap.max_inline_data > device.max_inline {
        return Err(INVALID);
    }
    check_capacity(init.cap.max_send_wr, init.cap.max_send_sge)
}

/// Grants exactly the capacities that were asked for.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(domain: &Domain, init: &ibv_qp_init_attr) -> *mut QueuePair {
    // SAFETY: each pointer is null or one of this library's handles.
    let (send_cq, recv_cq, srq) = unsafe {
        let queue = |cq: *mut ibv_cq| {
            cq.cast::<Queue>().as_ref().filter(|cq| cq.home.context == domain.home.context)
        };
        (queue(init.send_cq), queue(init.recv_cq), init.srq.cast::<SharedReceives>().as_ref())
    };
    or_null(|| {
        check_creation(domain.home.device, init)?;
        require!(
            send_cq.and(recv_cq).is_some(),
            AttributeValue,
            INVALID,
            "a QP needs two CQs of its own context"
        );
        let (send_cq, recv_cq) = send_cq.zip(recv_cq).ok_or(INVALID)?;
        let own_receives = || create_receives(domain, init.cap.max_recv_wr, init.cap.max_recv_sge);
        let receives = srq.map_or_else(own_receives, |srq| Ok(srq.extra.clone()))?;
        let parents =
            [domain.id, send_cq.id, recv_cq.id].into_iter().chain(srq.map(|srq| srq.id)).collect();
        let endpoint = Shared::create(fresh_endpoint(domain, init, recv_cq.id, receives.id), 0)?;
        let id = endpoint.id;
        adapter().pairs.insert(
            id,
            Pair::new(endpoint, receives, domain.home.device, send_cq.id, init.sq_sig_all != 0),
        );
        Ok(Handle { c: c_pair(domain, init, id), id, home: domain.home, extra: *init }
            .publish(parents))
    })
}

fn fresh_endpoint(
    domain: &Domain,
    init: &ibv_qp_init_attr,
    recv_cq: u32,
    receives: u32,
) -> Endpoint {
    Endpoint {
        pid: world().pid,
        context: domain.home.context,
        domain: domain.id,
        datagram: init.qp_type == ibv_qp_type::IBV_QPT_UD,
        writes_in_order: domain.home.device.writes_in_order,
        recv_cq,
        receives,
        shares_receives: !init.srq.is_null(),
        attr: ibv_qp_attr { cap: init.cap, ..Default::default() },
        port: Attachment::default(),
    }
}

fn c_pair(domain: &Domain, init: &ibv_qp_init_attr, id: u32) -> ibv_qp {
    let &ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, .. } = init;
    let (context, pd) = (domain.c.context, domain.pointer());
    ibv_qp {
        context,
        qp_context,
        pd,
        send_cq,
        recv_cq,
        srq,
        handle: id,
        qp_num: id,
        qp_type,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: &ibv_qp_attr, mask: u32) -> c_int {
    let mut adapter = adapter();
    // SAFETY: the caller passes a live queue pair, whose state is written only under the adapter's lock.
    let (qp_num, state) = unsafe { ((*qp).qp_num, &mut (*qp).state) };
    let pair = adapter.pairs.get_mut(&qp_num).ok_or(INVALID);
    status(pair.and_then(|pair| pair.modify(attr, mask)).map(|new| *state = new))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: &QueuePair,
    attr: &mut MaybeUninit<ibv_qp_attr>,
    _mask: c_int,
    init: &mut MaybeUninit<ibv_qp_init_attr>,
) -> c_int {
    let current = adapter().pairs[&qp.id].endpoint.get().attr;
    attr.write(ibv_qp_attr { cur_qp_state: current.qp_state, ..current });
    init.write(qp.extra);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(
    qp: &QueuePair,
    opcode: ibv_wr_opcode,
    flags: u32,
) -> c_int {
    let placed = [ibv_wr_opcode::IBV_WR_RDMA_WRITE, ibv_wr_opcode::IBV_WR_SEND].contains(&opcode);
    (qp.home.device.writes_in_order && placed && flags == 0).into()
}

/// The device has only the classic calls.
#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(_: *mut ibv_qp) -> *mut ibv_qp_ex {
    ptr::null_mut()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *mut QueuePair) -> c_int {
    let withdraw = |adapter: &mut Adapter, qp: &QueuePair| {
        let Some(mut pair) = adapter.pairs.remove(&qp.id) else { return };
        pair.endpoint.retire();
        pair.discard_work();
        if qp.c.srq.is_null() {
            pair.receives.retire();
        }
    };
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(qp, withdraw) }
}
