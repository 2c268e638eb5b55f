//! Completion queues and their channels.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{ptr, slice, thread};

use fabbench_sys::verbs::*;

use super::device::Context;
use super::{Handle, costless, or_null, zero_or_minus_one};
use crate::adapter::adapter;
use crate::queues::{Armed, Completions};
use crate::shared::Shared;
use crate::signal::Pipe;
use crate::world::{INVALID, require};

pub(super) const MAX_COMPLETIONS: c_int = (1 << 22) - 1;
/// After this many empty polls in a row, a thread lets others run: its peer may be waiting for its core.
const PATIENT_POLLS: u32 = 100;

pub(super) type Queue = Handle<ibv_cq, QueueState>;
type Channel = Handle<ibv_comp_channel, Pipe>;

pub(super) struct QueueState {
    shared: Arc<Shared<Completions>>,
    pub costless: costless::Ring,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: &Context) -> *mut Channel {
    or_null(|| {
        let pipe = Pipe::create()?;
        let c = ibv_comp_channel { context: context.pointer(), fd: pipe.fd(), refcnt: 0 };
        Ok(Handle { c, id: pipe.id, home: context.home, extra: pipe }.publish(vec![]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int {
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(channel, |_, _| ()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: &Context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: c_int,
) -> *mut Queue {
    or_null(|| {
        require!(
            (1..=MAX_COMPLETIONS).contains(&entries),
            AttributeValue,
            INVALID,
            "a CQ of {entries} entries"
        );
        require!(vector == 0, AttributeValue, INVALID, "no completion vector {vector}");
        let channel_id = channel.map(|channel| channel.id);
        let record = Completions {
            context: context.id,
            channel: channel_id,
            armed: Armed::No,
            overrun: false,
        };
        // Exactly as many as were asked for, since rounding up would hide a queue that is too small.
        let shared = Shared::create(record, entries as usize)?;
        let (id, channel) = (shared.id, channel.map_or(ptr::null_mut(), Handle::pointer));
        let c = ibv_cq {
            context: context.pointer(),
            channel,
            cq_context,
            handle: id,
            cqe: entries,
            ..Default::default()
        };
        let extra = QueueState { shared, costless: costless::Ring::default() };
        Ok(Handle { c, id, home: context.home, extra }.publish(Vec::from_iter(channel_id)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(queue: *mut Queue) -> c_int {
    // SAFETY: the caller gives up a handle that this library made.
    unsafe { Handle::destroy(queue, |_, queue| queue.extra.shared.retire()) }
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    thread_local!(static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) });
    let Ok(most @ 1..) = usize::try_from(most) else { return 0 };
    // SAFETY: the caller passes one of this library's queues, and room for `most` completions.
    let (queue, out) =
        unsafe { (&*cq.cast::<Queue>(), slice::from_raw_parts_mut(out.cast(), most)) };
    let polled = adapter().poll(&queue.extra.shared, out);
    EMPTY_POLLS.set(if polled == Some(0) { EMPTY_POLLS.get().saturating_add(1) } else { 0 });
    if EMPTY_POLLS.get() > PATIENT_POLLS {
        thread::yield_now();
    }
    polled.map_or(-1, |count| count as c_int)
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller passes one of this library's queues.
    let mut queue = unsafe { &*cq.cast::<Queue>() }.extra.shared.lock();
    queue.armed = queue.armed.max(if solicited_only == 0 { Armed::Any } else { Armed::Solicited });
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: &Channel,
    cq: &mut MaybeUninit<*mut ibv_cq>,
    cq_context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    let mut next = || loop {
        let (_, id) = channel.extra.receive()?;
        if let Some(address) = adapter().hand_out_event(id) {
            let queue = *cq.write(ptr::with_exposed_provenance_mut(address));
            // SAFETY: a queue outlives its unacknowledged events.
            cq_context.write(unsafe { (*queue).cq_context });
            return Ok(());
        }
    };
    zero_or_minus_one(next())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(queue: &Queue, events: u32) {
    adapter().acknowledge(queue.id, events);
}
