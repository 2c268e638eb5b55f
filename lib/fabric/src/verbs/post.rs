//! The hot path: turns a run of requests into calls of the provider.
//!
//! The last request of a run is signalled, unless the caller will wait for a later one. So is every
//! `signal_every`th since the last signal, so that a full queue always holds one that frees it.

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
pub(super) struct Batching {
    pub(super) batch: u64,
    pub(super) signal_every: u64,
    pub(super) inline: u32,
}

/// Hands out the id and flags of each request of a run.
struct Signalling {
    id: u64,
    number: u64,
    end: u64,
    flags: u32,
    /// The next request to be signalled is the one before this.
    signal_at: u64,
    /// No signal comes later than this.
    last_signal_at: u64,
    signal_every: u64,
    /// The number after the last request that was signalled.
    signalled: u64,
}

impl Signalling {
    #[inline]
    fn left(&self) -> u64 {
        self.end - self.number
    }

    /// Takes the next requests, up to `most` and short of the next signal.
    #[inline]
    fn unsignalled(&mut self, most: u64) -> impl ExactSizeIterator<Item = (u64, u32)> + use<> {
        let Self { id, number: first, flags, .. } = *self;
        let count = most.min(self.signal_at - first - 1);
        self.number += count;
        (0..count as u32).map(move |n| (id | u64::from((first + u64::from(n)) as u16), flags))
    }

    #[inline]
    fn next(&mut self) -> (u64, u32) {
        let id = self.id | u64::from(self.number as u16);
        self.number += 1;
        if self.number < self.signal_at {
            return (id, self.flags);
        }
        self.signalled = self.number;
        self.signal_at = (self.number + self.signal_every).min(self.last_signal_at);
        (id, self.flags | SIGNALED)
    }
}

pub(super) struct Poster {
    pub(super) batching: Batching,
    interface: Interface,
    /// The number after the last request that was signalled.
    signalled: u64,
}

enum Interface {
    Classic(Classic),
    Extended(Extended),
}

impl Poster {
    pub(super) fn classic(
        queue_pair: *mut ibv_qp,
        post_send: PostSend,
        batching: Batching,
    ) -> Self {
        let chain =
            Chain::new(batching.batch as usize, |request: &mut ibv_send_wr, next, scatter| {
                (request.next, request.sg_list) = (next, scatter);
            });
        let classic = Classic { queue_pair, post_send, chain };
        Self { batching, interface: Interface::Classic(classic), signalled: 0 }
    }

    pub(super) fn extended(queue_pair: *mut ibv_qp_ex, batching: Batching) -> Self {
        Self { batching, interface: Interface::Extended(Extended(queue_pair)), signalled: 0 }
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
        let Batching { batch, signal_every, inline } = self.batching;
        let fits = (1..=inline).contains(&request.span.len) && request.pushes();
        let flags = if fits { INLINE } else { 0 };
        let end = first + count;
        let last_signal_at = if request.unsignalled { u64::MAX } else { end };
        let signalled = self.signalled;
        let signal_at = (signalled + signal_every).clamp(first + 1, last_signal_at);
        let mut signalling = Signalling {
            id,
            number: first,
            end,
            flags,
            signal_at,
            last_signal_at,
            signal_every,
            signalled,
        };
        // SAFETY: the caller's promises.
        let outcome = unsafe {
            match &mut self.interface {
                Interface::Classic(classic) if count == 1 => {
                    classic.single(request, signalling.next())
                }
                Interface::Classic(classic) => classic.lists(*request, &mut signalling, batch),
                Interface::Extended(extended) if count == 1 => {
                    extended.single(request, signalling.next())
                }
                Interface::Extended(extended) => extended.lists(*request, &mut signalling, batch),
            }
        };
        self.signalled = signalling.signalled;
        outcome
    }
}

/// Posting through `ibv_post_send`.
struct Classic {
    queue_pair: *mut ibv_qp,
    post_send: PostSend,
    chain: Chain<ibv_send_wr>,
}

impl Classic {
    #[inline(always)]
    unsafe fn single(&mut self, request: &Request, id_and_flags: (u64, u32)) -> Posted {
        let entry = self.chain.last(1);
        // SAFETY: the chain is never empty, and the caller vouches for the request.
        unsafe {
            fill(&mut *entry, request, id_and_flags);
            posted((self.post_send)(self.queue_pair, entry.cast(), &mut null_mut()))
        }
    }

    #[inline(never)]
    unsafe fn lists(
        &mut self,
        mut request: Request,
        signalling: &mut Signalling,
        batch: u64,
    ) -> Posted {
        while signalling.left() > 0 {
            let count = signalling.left().min(batch);
            let list = self.chain.last(count);
            // SAFETY: the chain has `batch` entries, and the caller vouches for the requests.
            unsafe {
                for place in 0..count as usize {
                    fill(&mut *list.add(place), &request, signalling.next());
                    request.advance();
                }
                posted((self.post_send)(self.queue_pair, list.cast(), &mut null_mut()))?;
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn fill(entry: &mut Entry<ibv_send_wr>, request: &Request, id_and_flags: (u64, u32)) {
    let out = &mut entry.request;
    entry.scatter = request.span.entry();
    out.num_sge = request.span.entries();
    (out.wr_id, out.send_flags) = id_and_flags;
    out.opcode = match request.verb {
        Verb::Send => Opcode::IBV_WR_SEND,
        Verb::Datagram { to, number } => {
            out.wr.ud.ah = to.handle;
            out.wr.ud.remote_qpn = to.queue_pair;
            out.wr.ud.remote_qkey = to.key;
            out.__bindgen_anon_1.imm_data = number.to_be();
            Opcode::IBV_WR_SEND_WITH_IMM
        }
        Verb::Access { access, target } => {
            let (address, key) = (target.address(request.span), target.key);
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
    #[inline(always)]
    unsafe fn single(&self, request: &Request, id_and_flags: (u64, u32)) -> Posted {
        // SAFETY: the caller vouches for the request.
        unsafe {
            self.start()?;
            self.add(request, id_and_flags).map_err(|code| self.abort(code))?;
            self.complete()
        }
    }

    #[inline(never)]
    unsafe fn lists(&self, request: Request, signalling: &mut Signalling, batch: u64) -> Posted {
        // The usual verbs are spelled out, so that each gets a loop with no test of the verb in it.
        let of = |verb| Request { verb, ..request };
        // SAFETY: the caller vouches for the requests.
        unsafe {
            match request.verb {
                Verb::Send => self.lists_of(of(Verb::Send), signalling, batch),
                Verb::Access { access: Access::Write, target } => self.lists_of(
                    of(Verb::Access { access: Access::Write, target }),
                    signalling,
                    batch,
                ),
                Verb::Access { access: Access::Read, target } => self.lists_of(
                    of(Verb::Access { access: Access::Read, target }),
                    signalling,
                    batch,
                ),
                _ => self.lists_of(request, signalling, batch),
            }
        }
    }

    #[inline(always)]
    unsafe fn lists_of(
        &self,
        mut request: Request,
        signalling: &mut Signalling,
        batch: u64,
    ) -> Posted {
        while signalling.left() > 0 {
            let mut left = signalling.left().min(batch);
            // SAFETY: the caller vouches for the requests.
            unsafe {
                self.start()?;
                while left > 0 {
                    let unsignalled = signalling.unsignalled(left - 1);
                    left -= unsignalled.len() as u64 + 1;
                    for id_and_flags in unsignalled {
                        self.add(&request, id_and_flags).map_err(|code| self.abort(code))?;
                        request.advance();
                    }
                    self.add(&request, signalling.next()).map_err(|code| self.abort(code))?;
                    request.advance();
                }
                self.complete()?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn start(&self) -> Posted {
        let qp = self.0;
        // SAFETY: the caller vouches for the queue pair.
        unsafe { call!(qp.wr_start()) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn complete(&self) -> Posted {
        let qp = self.0;
        // SAFETY: the caller has started a list.
        posted(unsafe { call!(qp.wr_complete()) })
    }

    /// Drops the list that was started, and passes the reason on.
    #[cold]
    unsafe fn abort(&self, code: c_int) -> c_int {
        // SAFETY: the caller has started a list.
        unsafe { (*self.0).wr_abort.inspect(|abort| abort(self.0)) };
        code
    }

    #[inline(always)]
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
                Verb::Access { access, target } => {
                    let (address, key) = (target.address(span), target.key);
                    match access {
                        Access::Write => call!(qp.wr_rdma_write(key, address)),
                        Access::WriteNotify => call!(qp.wr_rdma_write_imm(key, address, 0)),
                        Access::Read => call!(qp.wr_rdma_read(key, address)),
                        Access::FetchAdd(addend) => {
                            call!(qp.wr_atomic_fetch_add(key, address, addend));
                        }
                        Access::CompareSwap { expected, new } => {
                            call!(qp.wr_atomic_cmp_swp(key, address, expected, new));
                        }
                    }
                }
            }
            if flags & INLINE != 0 {
                call!(qp.wr_set_inline_data(span.address() as *mut _, span.len as usize));
            } else if span.len > 0 {
                call!(qp.wr_set_sge(span.key, span.address(), span.len));
            } else {
                call!(qp.wr_set_sge_list(0, &span.entry()));
            }
        }
        Ok(())
    }
}
