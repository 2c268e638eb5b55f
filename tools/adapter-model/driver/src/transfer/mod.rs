//! One attempt to carry out a request: the requester's checks, and the way to the responder.

mod operations;

use fabbench_model_spec::{Gid, UNROUTED};
use fabbench_sys::verbs::{ibv_wc_status as Status, *};

use crate::dma::Span;
use crate::endpoint::{Endpoint, gid_address};
use crate::events;
use crate::port::is_up;
use crate::process::require;
use crate::region::{Checked, Refused};
use crate::request::{Destination, Operation, Request};
use crate::shared::{Held, Shared};

const FULL_MEMBER: u16 = 0x8000;

/// Why a request did not succeed.
#[derive(Clone, Copy)]
pub enum Stop {
    /// Nothing answered.
    Lost,
    /// The responder has no receive posted, and asks for the wait that this timer code stands for.
    NotReady(u8),
    Failed(Status),
}

const LOCAL_PROTECTION: Stop = Stop::Failed(Status::IBV_WC_LOC_PROT_ERR);
const INVALID_REQUEST: Stop = Stop::Failed(Status::IBV_WC_REM_INV_REQ_ERR);
const BAD_OPERATION: Stop = Stop::Failed(Status::IBV_WC_LOC_QP_OP_ERR);
const BAD_LENGTH: Stop = Stop::Failed(Status::IBV_WC_LOC_LEN_ERR);

/// The queue pair that posted a request.
pub struct Requester {
    pub qp_num: u32,
    pub endpoint: Endpoint,
    pub max_message: u64,
    /// Reads and atomics, this one included, that an adapter could have in flight.
    pub fetches_in_flight: usize,
}

struct Transfer<'a> {
    from: &'a Requester,
    request: &'a Request,
    local: &'a [Span],
    address: ibv_ah_attr,
    responder: Held<Endpoint>,
    to: Endpoint,
}

pub fn attempt(from: &Requester, request: &Request) -> Result<(), Stop> {
    let memory = check_locally(from, request)?;
    let inline = request.inline.as_deref().map(|bytes| [Span::of(bytes)]);
    let local = inline.as_ref().map_or(&memory.spans[..], |spans| spans);
    let outcome = Transfer::route(from, request, local).and_then(|transfer| transfer.run());
    match outcome {
        // Nothing comes back from a datagram, so its sender hears only of its own faults.
        Err(Stop::Failed(Status::IBV_WC_LOC_PROT_ERR)) => outcome,
        _ if from.endpoint.datagram => Ok(()),
        _ => outcome,
    }
}

fn check_locally(from: &Requester, request: &Request) -> Result<Checked, Stop> {
    let (length, operation) = (request.length, request.operation);
    let most = if from.endpoint.datagram { from.endpoint.port.mtu } else { from.max_message };
    require!(
        length <= most,
        MessageLength,
        BAD_LENGTH,
        "{length} bytes in a message that can hold {most}"
    );
    let known = !matches!(operation, Operation::Unknown);
    require!(
        known,
        WorkRequest,
        BAD_OPERATION,
        "this queue pair has no opcode {:#x}",
        request.opcode.0
    );
    let inline_fetch = request.inline.is_some() && operation.fetches();
    require!(!inline_fetch, Inline, BAD_OPERATION, "a read or an atomic cannot be inline");
    let whole_word = length == 8 || !request.opcode.is_atomic();
    require!(whole_word, AtomicShape, BAD_LENGTH, "an atomic of {length} bytes");
    let allowed = from.endpoint.attr.max_rd_atomic > 0 || !operation.fetches();
    require!(allowed, OutstandingReads, BAD_OPERATION, "max_rd_atomic is 0");
    if request.inline.is_some() {
        return Ok(Checked::default());
    }
    Checked::local(&request.list, from.endpoint.domain, operation.fetches())
        .map_err(|Refused| LOCAL_PROTECTION)
}

/// Whether packets that one endpoint sends to this address are taken by the other.
fn reaches(from: &Endpoint, address: &ibv_ah_attr, to: &Endpoint) -> bool {
    if !to.port.ethernet && address.dlid != to.port.lid {
        return false;
    }
    if address.is_global == 0 {
        return !to.port.grh_required;
    }
    let Some(source) = from.port.source_gid(address) else { return false };
    let wanted = Gid { address: gid_address(&address.grh.dgid), kind: source.kind };
    // A connection takes packets only for the GID that it sends from.
    match to.port.source_gid(&to.attr.ah_attr) {
        Some(own) => own == wanted,
        None => to.port.gids.iter().flatten().any(|&(_, gid)| gid == wanted),
    }
}

impl<'a> Transfer<'a> {
    /// Finds the responder as the fabric would, and drops what its port would drop.
    fn route(from: &'a Requester, request: &'a Request, local: &'a [Span]) -> Result<Self, Stop> {
        let me = &from.endpoint;
        let (address, qp_num) = match request.operation {
            Operation::Datagram(Destination { address, qp_num, .. }) => (address, qp_num),
            _ => (me.attr.ah_attr, me.attr.dest_qp_num),
        };
        let (own, far) = (me.port.source_gid(&address), gid_address(&address.grh.dgid));
        let ends = own.filter(|own| own.address != far).map(|own| [own.address, far]);
        let mut ips = ends.into_iter().flatten().filter_map(|end| end.to_ipv4_mapped());
        let is_unrouted = ips.any(|ip| ip.octets().starts_with(&UNROUTED));
        if request.damage.lost || is_unrouted || is_up(me.port.id) == Some(false) {
            return Err(Stop::Lost);
        }
        // A peer that has gone, has failed or is on another network is not the requester's mistake.
        let responder = Shared::<Endpoint>::hold(qp_num).ok_or(Stop::Lost)?;
        let to = responder.get();
        let has_port = !to.is_in(ibv_qp_state::IBV_QPS_RESET);
        let elsewhere = (to.port.network, to.port.ethernet) != (me.port.network, me.port.ethernet);
        let cut_off = has_port && (elsewhere || is_up(to.port.id) == Some(false));
        if cut_off || to.is_in(ibv_qp_state::IBV_QPS_ERR) {
            return Err(Stop::Lost);
        }
        let ready = to.is_in(ibv_qp_state::IBV_QPS_RTR) || to.is_in(ibv_qp_state::IBV_QPS_RTS);
        require!(ready, PeerNotReady, Stop::Lost, "QP {qp_num} has not reached RTR");
        let found = reaches(me, &address, &to) && to.datagram == me.datagram;
        require!(
            found,
            Addressing,
            Stop::Lost,
            "LID {} and GID {} do not lead to QP {qp_num}",
            address.dlid,
            gid_address(&address.grh.dgid)
        );
        let (mine, theirs) = (me.port.pkey, to.port.pkey);
        let same_partition = (mine ^ theirs) & !FULL_MEMBER == 0 && mine & !FULL_MEMBER != 0;
        let admitted = same_partition && (mine | theirs) & FULL_MEMBER != 0;
        require!(
            admitted,
            PartitionKey,
            Stop::Lost,
            "pkey {mine:#06x} cannot talk to {theirs:#06x}"
        );
        Ok(Self { from, request, local, address, responder, to })
    }

    fn check_connection(&self) -> Result<(), Stop> {
        let (me, to, length) = (&self.from.endpoint, &self.to, self.request.length);
        let answers_me =
            to.attr.dest_qp_num == self.from.qp_num && reaches(to, &to.attr.ah_attr, me);
        require!(
            answers_me,
            Addressing,
            Stop::Lost,
            "QP {} is connected to something else",
            self.responder.id
        );
        let (sent, expected) = (me.attr.sq_psn, to.attr.rq_psn);
        require!(
            sent == expected,
            SequenceNumber,
            Stop::Lost,
            "sq_psn is {sent}, but the peer's rq_psn is {expected}"
        );
        let (mine, theirs) = (me.path_mtu(), to.path_mtu());
        self.check_packet(length.min(mine))?;
        let agreed = mine == theirs || length <= mine.min(theirs);
        require!(
            agreed,
            PathMtu,
            self.reject(INVALID_REQUEST),
            "path MTUs of {mine} and {theirs}, for {length} bytes"
        );
        let (reads, slots) = (self.from.fetches_in_flight, to.attr.max_dest_rd_atomic);
        let has_slot = reads <= slots.into();
        require!(
            has_slot,
            OutstandingReads,
            self.reject(INVALID_REQUEST),
            "{reads} reads; the peer takes {slots}"
        );
        Ok(())
    }

    fn check_packet(&self, bytes: u64) -> Result<(), Stop> {
        let mtu = self.from.endpoint.port.mtu.min(self.to.port.mtu);
        require!(
            bytes <= mtu,
            PathMtu,
            Stop::Lost,
            "a packet of {bytes} bytes on a link of MTU {mtu}"
        );
        Ok(())
    }

    /// Fails the responder, and tells its process through an event, as no completion would.
    fn reject(&self, stop: Stop) -> Stop {
        let event = match stop {
            Stop::Failed(Status::IBV_WC_REM_ACCESS_ERR) => ibv_event_type::IBV_EVENT_QP_ACCESS_ERR,
            _ => ibv_event_type::IBV_EVENT_QP_REQ_ERR,
        };
        events::raise(self.to.context, event, self.responder.id);
        self.responder.fail();
        stop
    }
}
