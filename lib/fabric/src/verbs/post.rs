//! The hot path: turns a run of requests into calls of the provider.
//!
//! The last request of a run is signalled, and every `signal_every`th before it, so each slot is
//! followed by a completion that frees it.

use super::chain::{Chain, Entry};
use super::request::{Request, Verb};
use crate::Access;
use fabbench_sys::verbs::{ibv_wr_opcode as Opcode, *};
use libc::c_int;
use std::ptr::null_mut;

const SIGNALED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// A provider's error number.
type Posted = Result<(), c_int>;

#[inline]
fn posted(code: c_int) -> Posted {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// How runs are cut up. Neither count is zero.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) batch: u64,
    pub(super) signal_every: u64,
    pub(super) inline: u32,
}

/// Hands out the id and flags of each request of a run.
struct Marks {
    id: u64,
    number: u64,
    end: u64,
    flags: u32,
    until_signal: u64,
    signal_every: u64,
}

impl Marks {
    #[inline]
    fn left(&self) -> u64 {
        self.end - self.number
    }

    /// Passes `count` requests, which must not go beyond a signal, and marks the last of them.
    #[inline]
    fn take(&mut self, count: u64) -> (u64, u32) {
        self.number += count;
        self.until_signal -= count;
        let id = self.id | u64::from((self.number - 1) as u16);
        if self.until_signal == 0 || self.number == self.end {
            self.until_signal = self.signal_every;
            (id, self.flags | SIGNALED)
        } else {
            (id, self.flags)
        }
    }
}

pub(super) struct Poster {
    pub(super) pace: Pace,
    interface: Interface,
}

enum Interface {
    Classic(Classic),
    Extended(Extended),
}

impl Poster {
    pub(super) fn classic(queue_pair: *mut ibv_qp, post_send: PostSend, pace: Pace) -> Self {
        let chain = Chain::new(pace.batch as usize, |request: &mut ibv_send_wr, next, scatter| {
            (request.next, request.sg_list) = (next, scatter);
        });
        let signals_end_lists = pace.signal_every.is_multiple_of(pace.batch);
        let classic = Classic { queue_pair, post_send, chain, built: None, signals_end_lists };
        Self { pace, interface: Interface::Classic(classic) }
    }

    pub(super) fn extended(queue_pair: *mut ibv_qp_ex, pace: Pace) -> Self {
        Self { pace, interface: Interface::Extended(Extended(queue_pair)) }
    }

    pub(super) fn is_extended(&self) -> bool {
        matches!(self.interface, Interface::Extended(_))
    }

    /// Posts `count` requests, numbered from `first`, with `id` in their ids.
    ///
    /// # Safety
    /// The queue pair must be live, and have been created for this verb. The requests' memory and
    /// address handle must stay valid until they complete.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        request: &Request,
        id: u64,
        first: u64,
        count: u64,
    ) -> Posted {
        let Pace { batch, signal_every, inline } = self.pace;
        let fits = (1..=inline).contains(&request.span.len) && request.pushes();
        let flags = if fits { INLINE } else { 0 };
        let end = first + count;
        let marks =
            Marks { id, number: first, end, flags, until_signal: signal_every, signal_every };
        // SAFETY: the caller's promises.
        unsafe {
            match &mut self.interface {
                Interface::Classic(classic) if count == 1 => {
                    classic.single(request, (id | u64::from(first as u16), flags | SIGNALED))
                }
                Interface::Classic(classic) if request.repeats() && classic.signals_end_lists => {
                    classic.repeat(*request, marks, batch)
                }
                Interface::Classic(classic) => classic.vary(*request, marks, batch),
                Interface::Extended(extended) => extended.post(*request, marks, batch),
            }
        }
    }
}

/// Posting through `ibv_post_send`.
struct Classic {
    queue_pair: *mut ibv_qp,
    post_send: PostSend,
    chain: Chain<ibv_send_wr>,
    /// The request that the end of the chain repeats, unsignalled but for the last, and how often.
    built: Option<(Request, u64)>,
    signals_end_lists: bool,
}

impl Classic {
    /// Writing a lone request costs less than asking whether the chain already holds it.
    #[inline(always)]
    unsafe fn single(&mut self, request: &Request, mark: (u64, u32)) -> Posted {
        self.built = None;
        let entry = self.chain.last(1);
        // SAFETY: the chain is never empty, and the caller vouches for the request.
        unsafe {
            fill(&mut *entry, request, mark);
            posted((self.post_send)(self.queue_pair, entry.cast(), &mut null_mut()))
        }
    }

    /// Posts identical requests from a chain that is rewritten only when they change.
    #[inline(never)]
    unsafe fn repeat(&mut self, request: Request, mut marks: Marks, batch: u64) -> Posted {
        let needed = marks.left().min(batch);
        if !self.built.as_ref().is_some_and(|(built, len)| *built == request && *len >= needed) {
            self.build(&request, needed, (marks.id, marks.flags));
        }
        let (queue_pair, post_send, mut bad) = (self.queue_pair, self.post_send, null_mut());
        let (whole, last) =
            (self.chain.last(batch).cast(), self.chain.last(1).cast::<ibv_send_wr>());
        // SAFETY: the chain has `batch` entries, those posted are built, and the caller vouches for them.
        unsafe {
            while marks.left() > 0 {
                let mut run = marks.left().min(marks.signal_every);
                let signalled = marks.take(run);
                (*last).send_flags = marks.flags;
                while run > batch {
                    posted(post_send(queue_pair, whole, &mut bad))?;
                    run -= batch;
                }
                ((*last).wr_id, (*last).send_flags) = signalled;
                posted(post_send(
                    queue_pair,
                    last.cast::<Entry<ibv_send_wr>>().sub(run as usize - 1).cast(),
                    &mut bad,
                ))?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn build(&mut self, request: &Request, count: u64, mark: (u64, u32)) {
        for place in 1..=count {
            // SAFETY: `repeat` asks for no more than the chain has.
            fill(unsafe { &mut *self.chain.last(place) }, request, mark);
        }
        self.built = Some((*request, count));
    }

    #[inline(never)]
    unsafe fn vary(&mut self, mut request: Request, mut marks: Marks, batch: u64) -> Posted {
        self.built = None;
        while marks.left() > 0 {
            let count = marks.left().min(batch);
            let list = self.chain.last(count);
            // SAFETY: the chain has `batch` entries, and the caller vouches for the requests.
            unsafe {
                for place in 0..count as usize {
                    fill(&mut *list.add(place), &request, marks.take(1));
                    request = request.skip(1);
                }
                posted((self.post_send)(self.queue_pair, list.cast(), &mut null_mut()))?;
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn fill(entry: &mut Entry<ibv_send_wr>, request: &Request, mark: (u64, u32)) {
    let out = &mut entry.request;
    entry.scatter = request.span.entry();
    out.num_sge = request.span.entries();
    (out.wr_id, out.send_flags) = mark;
    out.opcode = match request.verb {
        Verb::Send => Opcode::IBV_WR_SEND,
        Verb::Datagram { to, number } => {
            out.wr.ud.ah = to.handle;
            out.wr.ud.remote_qpn = to.queue_pair;
            out.wr.ud.remote_qkey = to.key;
            out.__bindgen_anon_1.imm_data = number.to_be();
            Opcode::IBV_WR_SEND_WITH_IMM
        }
        Verb::Access { access, address, key } => {
            let (opcode, operands) = match access {
                Access::Write => (Opcode::IBV_WR_RDMA_WRITE, None),
                Access::WriteNotify => (Opcode::IBV_WR_RDMA_WRITE_WITH_IMM, None),
                Access::Read => (Opcode::IBV_WR_RDMA_READ, None),
                Access::FetchAdd(addend) => {
                    (Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, Some((addend, 0)))
                }
                Access::CompareSwap { expected, new } => {
                    (Opcode::IBV_WR_ATOMIC_CMP_AND_SWP, Some((expected, new)))
                }
            };
            if let Some((compare_add, swap)) = operands {
                out.wr.atomic.remote_addr = address;
                out.wr.atomic.rkey = key;
                out.wr.atomic.compare_add = compare_add;
                out.wr.atomic.swap = swap;
            } else {
                out.wr.rdma.remote_addr = address;
                out.wr.rdma.rkey = key;
            }
            opcode
        }
    };
}

/// Posting through `ibv_wr_*`, which writes straight into the provider's queue.
struct Extended(*mut ibv_qp_ex);

/// Calls an entry of an extended queue pair's table.
macro_rules! call {
    ($queue_pair:ident.$entry:ident($($argument:expr),*)) => {
        (*$queue_pair).$entry.ok_or(libc::EOPNOTSUPP)?($queue_pair $(, $argument)*)
    };
}

impl Extended {
    #[inline(never)]
    unsafe fn post(&self, mut request: Request, mut marks: Marks, batch: u64) -> Posted {
        let queue_pair = self.0;
        while marks.left() > 0 {
            // SAFETY: the caller vouches for the queue pair and the requests.
            unsafe {
                call!(queue_pair.wr_start());
                for _ in 0..marks.left().min(batch) {
                    if let Err(code) = self.add(&request, marks.take(1)) {
                        call!(queue_pair.wr_abort());
                        return Err(code);
                    }
                    request = request.skip(1);
                }
                posted(call!(queue_pair.wr_complete()))?;
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn add(&self, request: &Request, (id, flags): (u64, u32)) -> Posted {
        let (qp, span) = (self.0, request.span);
        // SAFETY: the caller has started a list, and vouches for the request.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (id, flags);
            match request.verb {
                Verb::Send => call!(qp.wr_send()),
                Verb::Datagram { to, number } => {
                    call!(qp.wr_send_imm(number.to_be()));
                    call!(qp.wr_set_ud_addr(to.handle, to.queue_pair, to.key));
                }
                Verb::Access { access, address, key } => match access {
                    Access::Write => call!(qp.wr_rdma_write(key, address)),
                    Access::WriteNotify => call!(qp.wr_rdma_write_imm(key, address, 0)),
                    Access::Read => call!(qp.wr_rdma_read(key, address)),
                    Access::FetchAdd(addend) => call!(qp.wr_atomic_fetch_add(key, address, addend)),
                    Access::CompareSwap { expected, new } => {
                        call!(qp.wr_atomic_cmp_swp(key, address, expected, new));
                    }
                },
            }
            if flags & INLINE != 0 {
                call!(qp.wr_set_inline_data(span.address as *mut _, span.len as usize));
            } else if span.len > 0 {
                call!(qp.wr_set_sge(span.key, span.address, span.len));
            } else {
                call!(qp.wr_set_sge_list(0, &span.entry()));
            }
        }
        Ok(())
    }
}
