//! The data path of a device that costs nothing, so that the time left is the caller's own.
//! It takes no lock: only one thread at a time may post to or poll a completion queue.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::c_int;

use fabbench_sys::verbs::*;

use super::completion::Queue;

#[derive(Default)]
pub(super) struct Ring(UnsafeCell<VecDeque<(u64, u32, ibv_wr_opcode)>>);

pub(super) fn install(ops: &mut ibv_context_ops) {
    ops.post_send = Some(post_send);
    ops.post_recv = Some(post_recv);
    ops.poll_cq = Some(poll_cq);
}

/// # Safety
/// `cq` is one of this library's queues, and no other thread is using it.
unsafe fn ring<'a>(cq: *mut ibv_cq) -> &'a mut VecDeque<(u64, u32, ibv_wr_opcode)> {
    // SAFETY: as the caller says.
    unsafe { &mut *(*cq.cast::<Queue>()).extra.costless.0.get() }
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair and a valid chain, from one thread at a time.
    unsafe {
        while let Some(wr) = next.as_ref() {
            if wr.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0 {
                ring((*qp).send_cq).push_back((wr.wr_id, (*qp).qp_num, wr.opcode));
            }
            next = wr.next;
        }
    }
    0
}

extern "C" fn post_recv(_: *mut ibv_qp, _: *mut ibv_recv_wr, _: *mut *mut ibv_recv_wr) -> c_int {
    0
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller passes one of this library's queues, from one thread at a time.
    let ring = unsafe { ring(cq) };
    for count in 0..most {
        let Some((wr_id, qp_num, posted)) = ring.pop_front() else { return count };
        let opcode = match posted {
            ibv_wr_opcode::IBV_WR_RDMA_WRITE | ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM => {
                ibv_wc_opcode::IBV_WC_RDMA_WRITE
            }
            ibv_wr_opcode::IBV_WR_RDMA_READ => ibv_wc_opcode::IBV_WC_RDMA_READ,
            ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD => ibv_wc_opcode::IBV_WC_FETCH_ADD,
            ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP => ibv_wc_opcode::IBV_WC_COMP_SWAP,
            _ => ibv_wc_opcode::IBV_WC_SEND,
        };
        // SAFETY: the caller has room for `most` completions.
        unsafe {
            out.add(count as usize).write(ibv_wc { wr_id, qp_num, opcode, ..Default::default() })
        };
    }
    most.max(0)
}
