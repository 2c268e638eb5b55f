//! One attempt to carry out a request: the requester's checks, and the way to the responder.

mod operations;

use fabbench_sys::verbs::{ibv_wc_status as Status, *};

use crate::dma::Span;
use crate::endpoint::Endpoint;
use crate::port::is_up;
use crate::region::{Checked, Refused};
use crate::request::{Destination, Operation, Request};
use crate::shared::{Held, Shared};
use crate::signal;
use crate::world::require;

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
    let (length, operation) = (request.length(), request.operation);
    let most = if from.endpoint.datagram { from.endpoint.port.mtu } else { from.max_message };
    require!(
        length <= most,
        MessageLength,
        BAD_LENGTH,
        "{length} bytes in a message that can hold {most}"
    );
    require!(
        length == 8 || !operation.is_atomic(),
        AtomicShape,
        BAD_LENGTH,
        "an atomic of {length} bytes"
    );
    let allowed = from.endpoint.attr.max_rd_atomic > 0 || !operation.fetches();
    require!(
        allowed,
        OutstandingReads,
        Stop::Failed(Status::IBV_WC_LOC_QP_OP_ERR),
        "max_rd_atomic is 0"
    );
    if request.inline.is_some() {
        return Ok(Checked::default());
    }
    Checked::local(&request.list, from.endpoint.domain, operation.fetches())
        .map_err(|Refused| LOCAL_PROTECTION)
}

fn destination_gid(address: &ibv_ah_attr) -> Option<[u8; 16]> {
    // SAFETY: every view of a GID is plain bytes.
    (address.is_global != 0).then_some(unsafe { address.grh.dgid.raw })
}

/// Whether packets sent to this address reach the endpoint's port.
fn reaches(address: &ibv_ah_attr, endpoint: &Endpoint) -> bool {
    let port = &endpoint.port;
    address.dlid == port.lid
        && destination_gid(address).map_or(!port.grh_required, |gid| gid == port.gid)
}

impl<'a> Transfer<'a> {
    /// Finds the responder as the fabric would, and drops what its port would drop.
    fn route(from: &'a Requester, request: &'a Request, local: &'a [Span]) -> Result<Self, Stop> {
        let me = &from.endpoint;
        let (address, qp_num) = match request.operation {
            Operation::Datagram(Destination { address, qp_num, .. }) => (address, qp_num),
            _ => (me.attr.ah_attr, me.attr.dest_qp_num),
        };
        let lid = address.dlid;
        if request.damage.lost || is_up(me.port.lid) == Some(false) || is_up(lid) == Some(false) {
            return Err(Stop::Lost);
        }
        // A peer that has gone or failed is not the requester's mistake.
        let responder = Shared::<Endpoint>::hold(qp_num).ok_or(Stop::Lost)?;
        let to = responder.get();
        if to.is_in(ibv_qp_state::IBV_QPS_ERR) {
            return Err(Stop::Lost);
        }
        let ready = to.is_in(ibv_qp_state::IBV_QPS_RTR) || to.is_in(ibv_qp_state::IBV_QPS_RTS);
        require!(ready, PeerNotReady, Stop::Lost, "QP {qp_num} has not reached RTR");
        let found = reaches(&address, &to) && to.datagram == me.datagram;
        require!(
            found,
            Addressing,
            Stop::Lost,
            "LID {lid}, with the GRH given, does not lead to QP {qp_num}"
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
        let (me, to, length) = (&self.from.endpoint, &self.to, self.request.length());
        let answers_me = to.attr.dest_qp_num == self.from.qp_num && reaches(&to.attr.ah_attr, me);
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
        signal::raise(self.to.context, event, self.responder.id);
        self.responder.fail();
        stop
    }
}
