//! Queue pairs, with their kind and state as types.

use super::create::Parts;
use super::handle::{AnyHandle, Handle, invalid, status};
use super::post::Poster;
use super::request::{Destination, Limits, Request, Verb};
use super::slots::{Role, Slots};
use super::state::{
    Init, Kind, ReadyToReceive, ReadyToSend, Receiving, Reliable, Reset, Unreliable,
};
use super::{
    AddressHandle, CompletionQueue, Path, ProtectionDomain, QueueOptions, ReceiveQueue,
    SharedReceiveQueue,
};
use crate::mailbox::new_token;
use crate::{Access, Burst, Error, ErrorKind, Lent, Remote, Result};
use fabbench_sys::verbs::{ibv_qp_attr_mask as Mask, *};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

/// The most there can be. For a missing receive it means without end.
pub(super) const RETRIES: u8 = 7;
/// 0.64 ms until a sender that found no receive tries again.
pub(super) const RNR_TIMER: u8 = 12;

/// What a peer needs to know of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The queue pair's number.
    pub number: u32,
    /// A random 24-bit value: its first sequence number and, for datagrams, its queue key.
    pub secret: u32,
    /// The reads and atomics that it serves at once. Lower it to limit the peer.
    pub reads: u8,
    /// Whether it serves atomics.
    pub atomics: bool,
}

/// A send queue and a receive queue. `K` is [`Reliable`] or [`Unreliable`], and `S` is its state.
///
/// Nothing can be sent before the last state:
/// ```compile_fail,E0599
/// # use fabbench_fabric::{*, verbs::*, verbs::state::*};
/// # fn demo(pair: &mut QueuePair<Reliable, ReadyToReceive>, buffer: &Lent) {
/// pair.send(buffer, Burst::of(8));
/// # }
/// ```
/// No receive can be posted in the first:
/// ```compile_fail,E0599
/// # use fabbench_fabric::{*, verbs::*, verbs::state::*};
/// # fn demo(pair: &mut QueuePair<Reliable, Reset>) {
/// pair.receives();
/// # }
/// ```
/// No state can be left out:
/// ```compile_fail,E0599
/// # use fabbench_fabric::{*, verbs::*, verbs::state::*};
/// # fn demo(pair: QueuePair<Unreliable, Init>) {
/// pair.ready_to_send();
/// # }
/// ```
/// Datagrams cannot reach remote memory:
/// ```compile_fail,E0599
/// # use fabbench_fabric::{*, verbs::*, verbs::state::*};
/// # fn demo(pair: &mut QueuePair<Unreliable, ReadyToSend>, buffer: &Lent, remote: &Remote) {
/// pair.access(Access::Write, buffer, Burst::of(8), remote);
/// # }
/// ```
pub struct QueuePair<K, S> {
    core: Core,
    types: PhantomData<(K, S)>,
}

struct Core {
    handle: Rc<Handle<ibv_qp>>,
    domain: ProtectionDomain,
    sends: Slots,
    poster: Poster,
    receives: Option<ReceiveQueue>,
    limits: Limits,
    endpoint: Endpoint,
    /// The reads that this end may have outstanding.
    reads: u8,
    destinations: Vec<Destination>,
}

impl<K: Kind> QueuePair<K, Reset> {
    /// Makes a queue pair, whose receives come from `shared` if that is given.
    pub fn new(
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
        shared: Option<&SharedReceiveQueue>,
        options: &QueueOptions,
    ) -> Result<Self> {
        let (handle, poster) =
            Parts { kind: K::TYPE, domain, completions, shared, options }.create()?;
        let handle = Rc::new(handle);
        let sends = completions.attach(handle.clone(), Role::Send, options)?;
        let receives =
            shared.is_none().then(|| ReceiveQueue::own(&handle, domain, completions, options));
        let (device, [a, b, c, ..]) = (&domain.device, new_token()?);
        let endpoint = Endpoint {
            // SAFETY: the queue pair is live.
            number: unsafe { (*handle.raw()).qp_num },
            secret: u32::from_le_bytes([a, b, c, 0]),
            reads: device.attributes().max_qp_rd_atom.clamp(0, 255) as u8,
            atomics: device.has_atomics(),
        };
        // Providers that have never been run get no request without a scatter entry.
        let padded = options.exact_lengths && !poster.is_extended();
        let limits = Limits {
            empty_send: padded.then(|| domain.spare_source()),
            reads_are_remote_writes: device.is_iwarp(),
            place: domain.key_place(),
            ..Limits::default()
        };
        let core = Core {
            handle,
            domain: domain.clone(),
            sends,
            poster,
            receives: receives.transpose()?,
            limits,
            endpoint,
            reads: device.attributes().max_qp_init_rd_atom.clamp(0, 255) as u8,
            destinations: Vec::new(),
        };
        Ok(Self { core, types: PhantomData })
    }

    /// Binds it to the port and partition of `path`.
    pub fn init(mut self, path: &Path) -> Result<QueuePair<K, Init>> {
        let reliable = K::TYPE == ibv_qp_type::IBV_QPT_RC;
        self.core.limits.max_message = if reliable { path.max_message } else { path.mtu };
        let attributes = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_INIT,
            pkey_index: path.pkey.0,
            port_num: path.port,
            qp_access_flags: self.core.domain.remote_access().0,
            qkey: self.core.endpoint.secret,
            ..Default::default()
        };
        let own = if reliable { Mask::IBV_QP_ACCESS_FLAGS } else { Mask::IBV_QP_QKEY };
        self.modify(attributes, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | own, path)?;
        Ok(self.into_state())
    }
}

impl QueuePair<Reliable, Init> {
    /// Connects it to `peer`, at the far end of `path`.
    pub fn ready_to_receive(
        mut self,
        path: &Path,
        peer: Endpoint,
    ) -> Result<QueuePair<Reliable, ReadyToReceive>> {
        self.set_peer(path, peer);
        let attributes = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTR,
            ah_attr: path.address_vector(),
            path_mtu: path.mtu_code(),
            dest_qp_num: peer.number,
            rq_psn: peer.secret,
            max_dest_rd_atomic: self.core.endpoint.reads,
            min_rnr_timer: RNR_TIMER,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, mask, format_args!("{path}, queue pair {}", peer.number))?;
        Ok(self.into_state())
    }
}

impl QueuePair<Unreliable, Init> {
    /// Starts taking in datagrams.
    pub fn ready_to_receive(self) -> Result<QueuePair<Unreliable, ReadyToReceive>> {
        let attributes = ibv_qp_attr { qp_state: ibv_qp_state::IBV_QPS_RTR, ..Default::default() };
        self.modify(attributes, Mask(0), "UD")?;
        Ok(self.into_state())
    }
}

impl<K: Kind> QueuePair<K, ReadyToReceive> {
    /// Allows sends. Post none until the peer is ready to receive.
    pub fn ready_to_send(self) -> Result<QueuePair<K, ReadyToSend>> {
        let timeout = self.core.domain.device.provider().ack_timeout();
        let attributes = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTS,
            sq_psn: self.core.endpoint.secret,
            max_rd_atomic: self.core.reads,
            timeout,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            ..Default::default()
        };
        if K::TYPE == ibv_qp_type::IBV_QPT_RC {
            let mask = Mask::IBV_QP_SQ_PSN
                | Mask::IBV_QP_MAX_QP_RD_ATOMIC
                | Mask::IBV_QP_TIMEOUT
                | Mask::IBV_QP_RETRY_CNT
                | Mask::IBV_QP_RNR_RETRY;
            let reads = self.core.reads;
            let details =
                format_args!("{reads} outstanding reads, timeout {timeout}, {RETRIES} retries");
            self.modify(attributes, mask, details)?;
        } else {
            self.modify(attributes, Mask::IBV_QP_SQ_PSN, "UD")?;
        }
        Ok(self.into_state())
    }
}

impl<K, S> QueuePair<K, S> {
    /// What to tell the peer.
    pub fn endpoint(&self) -> Endpoint {
        self.core.endpoint
    }

    /// The size up to which messages are copied into their requests.
    pub fn inline(&self) -> u32 {
        self.core.poster.batching.inline
    }

    pub(super) fn signal_every(&self) -> u64 {
        self.core.poster.batching.signal_every
    }

    /// Whether it posts through `ibv_wr_*`.
    pub fn posts_extended(&self) -> bool {
        self.core.poster.is_extended()
    }

    /// The reads and atomics that it may have outstanding.
    pub fn outstanding_reads(&self) -> u8 {
        self.core.reads
    }

    /// Decides what may be asked of `peer`.
    pub(super) fn set_peer(&mut self, path: &Path, peer: Endpoint) {
        let core = &mut self.core;
        core.reads = core.reads.min(peer.reads);
        core.limits = Limits {
            max_message: path.max_message,
            reads: core.reads > 0,
            atomics: core.reads > 0 && core.endpoint.atomics && peer.atomics,
            ..core.limits
        };
    }

    pub(super) fn into_state<Next>(self) -> QueuePair<K, Next> {
        QueuePair { core: self.core, types: PhantomData }
    }

    pub(super) fn modify(
        &self,
        mut attributes: ibv_qp_attr,
        mask: Mask,
        details: impl fmt::Display,
    ) -> Result<()> {
        let (device, mask) = (&self.core.domain.device, (mask | Mask::IBV_QP_STATE).0);
        // SAFETY: the queue pair is live. No state that is entered here discards a posted request.
        let code = unsafe {
            (device.verbs().ibv_modify_qp)(self.core.handle.raw(), &mut attributes, mask as i32)
        };
        status(code).map_err(|error| {
            let state = ["RESET", "INIT", "RTR", "RTS"].get(attributes.qp_state.0 as usize).unwrap_or(&"?");
            let remedy = match error.raw_os_error() {
                Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => {
                    "The peer's address did not resolve: check routes and ARP on this interface"
                }
                _ => "Check the GID and MTU. If they used to work, suspect a change of kernel or driver",
            };
            let action = format!(
                "ibv_modify_qp to {state} on {} ({details}, mask {mask:#x}, kernel {})",
                device.name(),
                rustix::system::uname().release().to_string_lossy()
            );
            Error::os(ErrorKind::Connect, action, error).advise(remedy)
        })
    }
}

impl<K, S: Receiving> QueuePair<K, S> {
    /// Its receive queue, unless it uses a shared one.
    #[inline]
    pub fn receives(&mut self) -> Option<&mut ReceiveQueue> {
        self.core.receives.as_mut()
    }
}

impl<K> QueuePair<K, ReadyToSend> {
    /// How many more requests fit in the send queue. The slots of unsignalled bursts come free only
    /// once a later request is complete.
    #[inline]
    pub fn send_room(&self) -> u64 {
        self.core.sends.room()
    }

    /// How many send-queue requests polls have found complete. Asking lets go of their buffers.
    #[inline]
    pub fn sends_done(&mut self) -> u64 {
        self.core.sends.done()
    }

    #[inline]
    pub(super) fn limits(&self) -> &Limits {
        &self.core.limits
    }

    /// Posts a run, and returns how many requests were ever posted.
    ///
    /// # Safety
    /// `count` requests from `request` on must lie in `buffer`, suit this queue pair's kind and
    /// limits, and name no destination but its own.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        buffer: &Lent,
        request: &Request,
        count: u64,
    ) -> Result<u64> {
        let Core { sends, poster, .. } = &mut self.core;
        if count > 0 {
            let first = sends.claim(buffer, count)?;
            // SAFETY: the slots hold the buffer and the queue pair, and that holds its destinations.
            unsafe { poster.post(request, sends.id, first, count) }
                .map_err(|code| sends.refusal("ibv_post_send", code))?;
        }
        Ok(sends.posted())
    }
}

impl QueuePair<Reliable, ReadyToSend> {
    /// Posts messages, if there is [room](Self::send_room), and returns how many requests were ever posted.
    #[inline]
    pub fn send(&mut self, buffer: &Lent, burst: Burst) -> Result<u64> {
        let request = self.core.limits.request(Verb::Send, buffer, burst)?;
        // SAFETY: the request was just checked.
        unsafe { self.post(buffer, &request, burst.count) }
    }

    /// Posts one-sided operations, in the same way.
    #[inline]
    pub fn access(
        &mut self,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<u64> {
        let request = self.access_request(access, buffer, burst, remote)?;
        // SAFETY: the request was just checked.
        unsafe { self.post(buffer, &request, burst.count) }
    }

    #[inline]
    pub(super) fn access_request(
        &self,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<Request> {
        let Core { limits, domain, .. } = &self.core;
        let mut request = limits.access(access, buffer, burst, remote)?;
        if access != Access::Read {
            return Ok(request);
        }
        let mut target = buffer;
        // With no scatter entry, siw would read into whatever an earlier request named.
        if burst.len == 0 && (limits.reads_are_remote_writes || limits.empty_send.is_some()) {
            (request, target) =
                (request.read_first_byte(remote, domain.spare_sink()), domain.spare());
        }
        if limits.reads_are_remote_writes {
            request.span.key = domain.read_target_key(target)?;
        }
        Ok(request)
    }

    /// Whether the provider promises that each incoming write's bytes appear in order.
    pub fn writes_arrive_in_order(&self) -> bool {
        let query = self.core.domain.device.verbs().ibv_query_qp_data_in_order;
        let write = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
        // SAFETY: the queue pair is live. Any answer but 1 is a refusal or an error number.
        query.is_some_and(|query| unsafe { query(self.core.handle.raw(), write, 0) } == 1)
    }
}

impl QueuePair<Unreliable, ReadyToSend> {
    /// Keeps `address` for as long as a send might use it, and returns the destination's number.
    pub fn add_destination(&mut self, address: AddressHandle, peer: Endpoint) -> Result<usize> {
        if address.1 != self.core.domain.raw() {
            return Err(invalid("the address handle is of another protection domain"));
        }
        let to = Destination { handle: address.0.raw(), queue_pair: peer.number, key: peer.secret };
        self.core.handle.keep(Box::new(address));
        self.core.destinations.push(to);
        Ok(self.core.destinations.len() - 1)
    }

    /// Posts datagrams whose immediate data counts from `first`, if there is [room](Self::send_room),
    /// and returns how many were ever posted.
    #[inline]
    pub fn send_to(
        &mut self,
        destination: usize,
        buffer: &Lent,
        burst: Burst,
        first: u32,
    ) -> Result<u64> {
        let request = self.datagrams(destination, buffer, burst, first)?;
        // SAFETY: the request was just checked.
        unsafe { self.post(buffer, &request, burst.count) }
    }

    #[inline]
    pub(super) fn datagrams(
        &self,
        destination: usize,
        buffer: &Lent,
        burst: Burst,
        number: u32,
    ) -> Result<Request> {
        let &to = self
            .core
            .destinations
            .get(destination)
            .ok_or_else(|| invalid("no such destination"))?;
        self.core.limits.request(Verb::Datagram { to, number }, buffer, burst)
    }
}
