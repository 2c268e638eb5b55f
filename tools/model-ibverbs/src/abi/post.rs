//! Turns chains of C work requests into the model's own.

use std::ffi::c_int;
use std::{ptr, slice};

use fabbench_model_spec::Rule;
use fabbench_sys::verbs::{ibv_wr_opcode as Opcode, *};

use super::memory::Address;
use super::queue_pair::SharedReceives;
use super::status;
use crate::adapter::adapter;
use crate::port::Damage;
use crate::request::{Destination, Operation, Request, Target};
use crate::world::{Errno, INVALID, broke, require};

/// Posts each request of a chain, and points `bad` at the first that is refused.
///
/// # Safety
/// `first` and what `next` leads to are valid or null, and `bad` is writable.
unsafe fn post_chain<W>(
    first: *mut W,
    bad: *mut *mut W,
    next: fn(&W) -> *mut W,
    mut post: impl FnMut(&W) -> Result<(), Errno>,
) -> c_int {
    let mut at = first;
    // SAFETY: the caller vouches for the chain.
    while let Some(request) = unsafe { at.as_ref() } {
        if let Err(error) = post(request) {
            // SAFETY: the caller vouches for `bad`.
            unsafe { bad.write(at) };
            return status(Err(error));
        }
        at = next(request);
    }
    0
}

/// # Safety
/// `first` points to `count` entries, if that is positive.
unsafe fn scatter_list<'a>(first: *const ibv_sge, count: c_int) -> &'a [ibv_sge] {
    // SAFETY: as the caller says.
    if count > 0 { unsafe { slice::from_raw_parts(first, count as usize) } } else { &[] }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair and a valid chain.
    unsafe {
        let adapter = adapter();
        let pair = &adapter.pairs[&(*qp).qp_num];
        post_chain(
            wr,
            bad,
            |wr| wr.next,
            |wr| pair.post_receive(wr.wr_id, scatter_list(wr.sg_list, wr.num_sge)),
        )
    }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes one of this library's queues and a valid chain.
    unsafe {
        let receives = &(*srq.cast::<SharedReceives>()).extra;
        post_chain(
            wr,
            bad,
            |wr| wr.next,
            |wr| receives.post(wr.wr_id, scatter_list(wr.sg_list, wr.num_sge)),
        )
    }
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair and a valid chain, whose inline data is readable.
    unsafe {
        let (qp_num, datagram) = ((*qp).qp_num, (*qp).qp_type == ibv_qp_type::IBV_QPT_UD);
        let post = |wr: &ibv_send_wr| {
            adapter().post_send(qp_num, request(wr, datagram)?, |request| copy_inline(request))
        };
        post_chain(wr, bad, |wr| wr.next, post)
    }
}

/// # Safety
/// `wr` is filled in as its opcode and the queue pair's type require.
unsafe fn request(wr: &ibv_send_wr, datagram: bool) -> Result<Request, Errno> {
    let with_immediate =
        [Opcode::IBV_WR_SEND_WITH_IMM, Opcode::IBV_WR_RDMA_WRITE_WITH_IMM].contains(&wr.opcode);
    // SAFETY: as the caller says.
    unsafe {
        Ok(Request {
            wr_id: wr.wr_id,
            operation: operation(wr, datagram)?,
            immediate: if with_immediate { Some(wr.__bindgen_anon_1.imm_data) } else { None },
            flags: wr.send_flags,
            list: scatter_list(wr.sg_list, wr.num_sge).to_vec(),
            inline: None,
            damage: Damage::default(),
        })
    }
}

/// # Safety
/// As for [`request`].
unsafe fn operation(wr: &ibv_send_wr, datagram: bool) -> Result<Operation, Errno> {
    let is_send = [Opcode::IBV_WR_SEND, Opcode::IBV_WR_SEND_WITH_IMM].contains(&wr.opcode);
    require!(
        is_send || !datagram,
        WorkRequest,
        INVALID,
        "opcode {} on a UD queue pair",
        wr.opcode.0
    );
    // SAFETY: only the view of the union that the opcode selects is read, and `ah` is null or a handle.
    unsafe {
        let rdma = || Target { address: wr.wr.rdma.remote_addr, rkey: wr.wr.rdma.rkey };
        let atomic = || Target { address: wr.wr.atomic.remote_addr, rkey: wr.wr.atomic.rkey };
        Ok(match wr.opcode {
            _ if datagram => {
                let handle = wr.wr.ud.ah.cast::<Address>().as_ref();
                let handle = handle.ok_or_else(|| {
                    broke(Rule::WorkRequest, INVALID, "a datagram with no address")
                })?;
                let (qp_num, qkey) = (wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
                Operation::Datagram(Destination {
                    handle: handle.id,
                    address: handle.extra,
                    qp_num,
                    qkey,
                })
            }
            _ if is_send => Operation::Send,
            Opcode::IBV_WR_RDMA_WRITE | Opcode::IBV_WR_RDMA_WRITE_WITH_IMM => {
                Operation::Write(rdma())
            }
            Opcode::IBV_WR_RDMA_READ => Operation::Read(rdma()),
            Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Operation::FetchAdd { target: atomic(), add: wr.wr.atomic.compare_add }
            }
            Opcode::IBV_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
                target: atomic(),
                expected: wr.wr.atomic.compare_add,
                new: wr.wr.atomic.swap,
            },
            other => {
                return Err(broke(
                    Rule::WorkRequest,
                    INVALID,
                    format_args!("the device has no opcode {}", other.0),
                ));
            }
        })
    }
}

/// # Safety
/// If the request is inline, its scatter list names readable memory.
unsafe fn copy_inline(request: &mut Request) {
    if request.has(ibv_send_flags::IBV_SEND_INLINE) {
        let bytes = |entry: &ibv_sge| {
            // SAFETY: as the caller says.
            unsafe {
                slice::from_raw_parts(
                    ptr::with_exposed_provenance::<u8>(entry.addr as usize),
                    entry.length as usize,
                )
            }
        };
        request.inline = Some(
            request.list.iter().filter(|entry| entry.length > 0).flat_map(bytes).copied().collect(),
        );
    }
}
