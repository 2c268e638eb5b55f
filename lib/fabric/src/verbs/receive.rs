//! Receive queues, a queue pair's own or shared.

use super::chain::Chain;
use super::domain::refused;
use super::handle::{Handle, invalid, unsupported};
use super::request::Span;
use super::slots::{MAX_DEPTH, Role, Slots};
use super::{CompletionQueue, ProtectionDomain, QueueOptions};
use crate::{Burst, Lent, Result};
use fabbench_sys::verbs::*;
use libc::c_int;
use std::ptr::null_mut;
use std::rc::Rc;

const BATCH: u64 = 64;

type Post<T> = unsafe extern "C" fn(*mut T, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

enum Target {
    Own(*mut ibv_qp, Post<ibv_qp>),
    Shared(*mut ibv_srq, Post<ibv_srq>),
}

/// Where receives are posted. Messages take them in order.
pub struct ReceiveQueue {
    /// It keeps the target alive.
    slots: Slots,
    target: Target,
    chain: Chain<ibv_recv_wr>,
    /// The scatter entry of an empty receive. siw and bnxt_re's shared queues need one, and mlx4
    /// reads a length of 0 as 2 GiB.
    spare: Span,
    /// Which of a buffer's keys its domain has.
    place: usize,
}

impl ReceiveQueue {
    pub(super) fn own(
        queue_pair: &Rc<Handle<ibv_qp>>,
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
        options: &QueueOptions,
    ) -> Result<Self> {
        let post = completions.device.operation("ibv_post_recv", |ops| ops.post_recv)?;
        let slots = completions.attach(queue_pair.clone(), Role::Receive, options)?;
        Ok(Self::new(slots, Target::Own(queue_pair.raw(), post), domain))
    }

    fn new(slots: Slots, target: Target, domain: &ProtectionDomain) -> Self {
        let chain = Chain::new(BATCH as usize, |request: &mut ibv_recv_wr, next, scatter| {
            (request.next, request.sg_list, request.num_sge) = (next, scatter, 1);
        });
        Self { slots, target, chain, spare: domain.spare_sink(), place: domain.key_place() }
    }

    /// Posts receives, if there is [`room`](Self::room), and returns how many were ever posted.
    #[inline]
    pub fn post(&mut self, buffer: &Lent, burst: Burst) -> Result<u64> {
        let span = Span::new(buffer, burst, u32::MAX as usize, self.place)?;
        // SAFETY: the span was made from this buffer for this count.
        unsafe { self.post_span(buffer, span, burst.count) }?;
        Ok(self.slots.posted())
    }

    /// # Safety
    /// `count` messages of `span` must lie in `buffer`.
    #[inline]
    pub(super) unsafe fn post_span(
        &mut self,
        buffer: &Lent,
        mut span: Span,
        count: u64,
    ) -> Result<()> {
        let mut number = self.slots.claim(buffer, count)?;
        let (end, id) = (number + count, self.slots.id | u64::from(span.len) << 32);
        if span.len == 0 {
            span = self.spare;
        }
        while number < end {
            let batch = (end - number).min(BATCH);
            let (list, bad) = (self.chain.last(batch), &mut null_mut());
            // SAFETY: the chain has `BATCH` entries, the queue is live, and its slots hold the buffer.
            let code = unsafe {
                for place in 0..batch as usize {
                    let entry = &mut *list.add(place);
                    entry.scatter = span.entry();
                    entry.request.wr_id = id | u64::from(number as u16);
                    number += 1;
                    span.advance();
                }
                match self.target {
                    Target::Own(queue, post) => post(queue, list.cast(), bad),
                    Target::Shared(queue, post) => post(queue, list.cast(), bad),
                }
            };
            if code != 0 {
                return Err(self.slots.refusal("ibv_post_recv", code));
            }
        }
        Ok(())
    }

    pub(super) fn allow_short_messages(&mut self) {
        self.slots.state.exact.set(false);
    }

    /// How many more receives fit.
    #[inline]
    pub fn room(&self) -> u64 {
        self.slots.room()
    }

    /// How many receives polls have found complete. Asking lets go of their buffers.
    #[inline]
    pub fn done(&mut self) -> u64 {
        self.slots.done()
    }
}

/// A receive queue for several queue pairs, all on one completion queue.
pub struct SharedReceiveQueue {
    pub(super) handle: Rc<Handle<ibv_srq>>,
    pub(super) completions: Rc<Handle<ibv_cq>>,
    pub(super) domain: ProtectionDomain,
    queue: ReceiveQueue,
}

impl SharedReceiveQueue {
    /// Makes a queue of `options.receive_depth`.
    pub fn new(
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
        options: &QueueOptions,
    ) -> Result<Self> {
        let (device, depth) = (&domain.device, options.receive_depth);
        if !device.is(&completions.device) {
            return Err(invalid("the domain and the completion queue are of different devices"));
        }
        let post = device.operation("shared receive queues", |ops| ops.post_srq_recv)?;
        let most = MAX_DEPTH.min(device.attributes().max_srq_wr.max(0) as usize);
        if !(1..=most).contains(&depth) {
            return Err(unsupported(format_args!(
                "a shared receive queue of {depth} is beyond {}'s limit of {most}",
                device.name()
            )));
        }
        let attr = ibv_srq_attr { max_wr: depth as u32, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { srq_context: null_mut(), attr };
        // SAFETY: the domain is live, and the queue keeps it so.
        let handle = unsafe {
            let raw = (device.verbs().ibv_create_srq)(domain.raw(), &mut wanted);
            Handle::new(raw, device.verbs().ibv_destroy_srq, domain.clone())
        };
        let handle = Rc::new(handle.map_err(|error| {
            refused(
                device,
                format_args!("ibv_create_srq for a shared receive queue of {depth}"),
                error,
            )
        })?);
        let slots = completions.attach(handle.clone(), Role::SharedReceive, options)?;
        let queue = ReceiveQueue::new(slots, Target::Shared(handle.raw(), post), domain);
        Ok(Self { handle, completions: completions.handle.clone(), domain: domain.clone(), queue })
    }

    /// Where its receives are posted.
    #[inline]
    pub fn receives(&mut self) -> &mut ReceiveQueue {
        &mut self.queue
    }
}
