//! Runs the adapter after each post and before each poll, so that it needs no CPU of its own.
//!
//! A program calls libmlx5's data path through function pointers. Each pointer is replaced by a
//! function here, which calls the original. Where libmlx5 refuses a request, the rule is recorded.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{cell::Cell, slice, thread};

use fabbench_model_spec::Rule;
use fabbench_sys::verbs::*;

use crate::adapter::adapter;
use crate::process::{broke, process};
use crate::queues::Armed;

/// After this many empty polls in a row, a thread lets others run: its peer may be waiting for its core.
const POLLS_BEFORE_YIELD: u32 = 100;

type Start = unsafe extern "C" fn(*mut ibv_qp_ex);
type Complete = unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int;

static CONTEXT: OnceLock<Original> = OnceLock::new();
static START: OnceLock<Start> = OnceLock::new();
static COMPLETE: OnceLock<Complete> = OnceLock::new();

struct Original {
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    post_srq_recv:
        unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    moves_data: bool,
}

/// The start of `ibv_cq_ex`. libmlx5 allocates every queue this large, with nulls in a classic one.
#[repr(C)]
struct ExtendedQueue {
    classic: ibv_cq,
    comp_mask: u32,
    status: u32,
    wr_id: u64,
    polling: Polling,
}

/// The first two polling functions of an extended completion queue.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Polling {
    start: Option<unsafe extern "C" fn(*mut ibv_cq, *mut c_void) -> c_int>,
    next: Option<unsafe extern "C" fn(*mut ibv_cq) -> c_int>,
}

fn original() -> &'static Original {
    CONTEXT.get().expect("set before any pointer is replaced")
}

/// Replaces the pointers of a completion queue and of its context, and gives the queue's own.
///
/// # Safety
/// libmlx5 is creating the queue.
pub unsafe fn watch_queue(cq: *mut ibv_cq) -> Polling {
    // SAFETY: libibverbs has set the context, and the caller holds the adapter's lock.
    let (ops, polling) =
        unsafe { (&mut (*(*cq).context).ops, &mut (*cq.cast::<ExtendedQueue>()).polling) };
    let saved = || {
        Some(Original {
            post_send: ops.post_send?,
            post_recv: ops.post_recv?,
            post_srq_recv: ops.post_srq_recv?,
            poll_cq: ops.poll_cq?,
            req_notify_cq: ops.req_notify_cq?,
            moves_data: process().host.moves_data,
        })
    };
    let moves_data = CONTEXT.get_or_init(|| saved().expect("libmlx5 has every verb")).moves_data;
    let before = *polling;
    ops.post_send = Some(post_send);
    ops.poll_cq = Some(poll_cq);
    polling.start = before.start.and(Some(start_poll));
    if moves_data {
        ops.post_recv = Some(post_recv);
        ops.post_srq_recv = Some(post_srq_recv);
        ops.req_notify_cq = Some(req_notify_cq);
        polling.next = before.next.and(Some(next_poll));
    }
    before
}

/// libmlx5 sets `wr_complete` after the command that leads to RTS, so the next `wr_start` replaces it.
///
/// # Safety
/// libmlx5 is creating or modifying the queue pair. It allocates each as large as an extended one.
pub unsafe fn watch_pair(qp: *mut ibv_qp_ex) {
    // SAFETY: as the caller says.
    if let Some(start) = unsafe { &mut (*qp).wr_start } {
        START.get_or_init(|| *start);
        *start = wr_start;
    }
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    let start = *START.get().expect("set before the pointer is replaced");
    // SAFETY: the caller passes a live queue pair, which `start` locks.
    unsafe {
        start(qp);
        match ((*qp).qp_base.state, (*qp).wr_complete) {
            (ibv_qp_state::IBV_QPS_RTS, Some(complete)) => {
                COMPLETE.get_or_init(|| complete);
                (*qp).wr_start = Some(start);
                (*qp).wr_complete = Some(wr_complete);
            }
            (ibv_qp_state::IBV_QPS_ERR, _) => {}
            _ => broke(Rule::QueuePairState, (), "a send posted before RTS"),
        }
    }
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    let complete = COMPLETE.get().expect("set before the pointer is replaced");
    // SAFETY: the caller passes a live queue pair.
    let (code, qp_num) = unsafe { (complete(qp), (*qp).qp_base.qp_num) };
    match code {
        0 => adapter().read_sends(qp_num),
        libc::ENOMEM => {
            broke(Rule::SendQueueFull, (), "a batch has too many requests, SGEs or inline bytes")
        }
        _ => {
            broke(Rule::WorkRequest, (), format_args!("libmlx5 refused a batch with error {code}"))
        }
    }
    code
}

/// # Safety
/// `first` points to `count` entries, if that is positive.
unsafe fn scatter_list<'a>(first: *const ibv_sge, count: c_int) -> &'a [ibv_sge] {
    // SAFETY: as the caller says.
    if count > 0 { unsafe { slice::from_raw_parts(first, count as usize) } } else { &[] }
}

/// libmlx5 leaves such an entry out, but other providers pass it on.
fn check_no_entry_is_empty(list: &[ibv_sge]) {
    if list.iter().any(|entry| entry.length == 0) {
        broke(Rule::WorkRequest, (), "an SGE of length 0, which some adapters read as 2 GiB");
    }
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let original = original();
    // SAFETY: the caller passes a live queue pair and a valid chain. A refusal sets `bad`.
    unsafe {
        let code = (original.post_send)(qp, first, bad);
        adapter().read_sends((*qp).qp_num);
        if original.moves_data {
            for request in std::iter::successors(first.as_ref(), |request| request.next.as_ref()) {
                check_no_entry_is_empty(scatter_list(request.sg_list, request.num_sge));
            }
        }
        if code != 0 {
            record_refused_send(&*qp, &**bad, scatter_list((**bad).sg_list, (**bad).num_sge), code);
        }
        code
    }
}

#[cold]
fn record_refused_send(qp: &ibv_qp, request: &ibv_send_wr, list: &[ibv_sge], code: c_int) {
    let granted = adapter().pairs[&qp.qp_num].endpoint.get().attr.cap;
    let length: u64 = list.iter().map(|entry| u64::from(entry.length)).sum();
    let inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0;
    let rule = if ![ibv_qp_state::IBV_QPS_RTS, ibv_qp_state::IBV_QPS_ERR].contains(&qp.state) {
        Rule::QueuePairState
    } else if code != libc::ENOMEM || list.len() > granted.max_send_sge as usize {
        Rule::WorkRequest
    } else if inline && length > granted.max_inline_data.into() {
        Rule::Inline
    } else {
        Rule::SendQueueFull
    };
    broke(rule, (), format_args!("libmlx5 refused a request of {length} bytes with error {code}"));
}

/// # Safety
/// `first` is a valid chain.
unsafe fn check_receives(first: *const ibv_recv_wr, code: c_int, is_reset: bool) -> c_int {
    // SAFETY: as the caller says.
    unsafe {
        for request in std::iter::successors(first.as_ref(), |request| request.next.as_ref()) {
            check_no_entry_is_empty(scatter_list(request.sg_list, request.num_sge));
        }
    }
    match code {
        0 => code,
        _ if is_reset => broke(Rule::QueuePairState, code, "a receive posted in RESET"),
        libc::ENOMEM => broke(Rule::ReceiveQueueFull, code, "every receive slot is taken"),
        _ => broke(
            Rule::WorkRequest,
            code,
            format_args!("libmlx5 refused a receive with error {code}"),
        ),
    }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue pair and a valid chain.
    unsafe {
        let code = (original().post_recv)(qp, first, bad);
        adapter().read_own_receives((*qp).qp_num);
        check_receives(first, code, (*qp).state == ibv_qp_state::IBV_QPS_RESET)
    }
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue and a valid chain.
    unsafe {
        let code = (original().post_srq_recv)(srq, first, bad);
        adapter().read_receives((*srq).handle);
        check_receives(first, code, false)
    }
}

fn yield_if_idle(found: bool) {
    thread_local!(static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) });
    if original().moves_data {
        EMPTY_POLLS.set(if found { 0 } else { EMPTY_POLLS.get().saturating_add(1) });
        if EMPTY_POLLS.get() > POLLS_BEFORE_YIELD {
            thread::yield_now();
        }
    }
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller keeps the rules of `ibv_poll_cq`.
    let count = unsafe {
        adapter().write_completions((*cq).handle, most.max(0) as u32);
        (original().poll_cq)(cq, most, out)
    };
    yield_if_idle(count != 0);
    count
}

/// Writes the next completion, if there is one, and gives libmlx5's functions to read it with.
fn prepare_poll(id: u32) -> Polling {
    let mut adapter = adapter();
    adapter.write_completions(id, 1);
    adapter.completion_queues[&id].polling
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq, attributes: *mut c_void) -> c_int {
    // SAFETY: the caller keeps the rules of `ibv_start_poll`.
    let code = unsafe {
        prepare_poll((*cq).handle).start.map_or(libc::EINVAL, |start| start(cq, attributes))
    };
    yield_if_idle(code == 0);
    code
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the caller keeps the rules of `ibv_next_poll`.
    unsafe { prepare_poll((*cq).handle).next.map_or(libc::EINVAL, |next| next(cq)) }
}

unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller passes a live queue.
    let (code, id) = unsafe { ((original().req_notify_cq)(cq, solicited_only), (*cq).handle) };
    let adapter = adapter();
    let mut queue = adapter.completion_queues[&id].shared.lock();
    queue.armed = queue.armed.max(if solicited_only == 0 { Armed::Any } else { Armed::Solicited });
    code
}
