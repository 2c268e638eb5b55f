//! One attempt to carry out a request: finding the responder, its checks, and the copy.

use fabbench_model_spec::{Kind, Rule};
use fabbench_sys::verbs::{ibv_wc_status as Status, *};

use crate::dma::{self, Failure, Span};
use crate::endpoint::Endpoint;
use crate::port::is_up;
use crate::queues::{Completion, Receive, Receives, Slot, complete};
use crate::region::{Checked, Refused};
use crate::request::{Destination, Operation, Request, Target};
use crate::shared::{Held, Shared, record};
use crate::signal;
use crate::world::{broke, record, require};

const GRH_BYTES: u64 = 40;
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
const REMOTE_ACCESS: Stop = Stop::Failed(Status::IBV_WC_REM_ACCESS_ERR);
const BAD_LENGTH: Stop = Stop::Failed(Status::IBV_WC_LOC_LEN_ERR);

/// The queue pair that posted a request.
pub struct Requester {
    pub qp_num: u32,
    pub endpoint: Endpoint,
    pub max_message: u64,
    /// Reads and atomics, this one included, that an adapter could have in flight.
    pub fetches_in_flight: usize,
}

/// Locked while an atomic runs, under the responder's LID.
#[derive(Clone, Copy)]
struct AtomicUnit;
record!(AtomicUnit, ());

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

    fn run(&self) -> Result<(), Stop> {
        if !self.to.datagram {
            self.check_connection()?;
        }
        match self.request.operation {
            Operation::Send => self.send(0),
            Operation::Datagram(destination) => self.datagram(destination),
            Operation::Write(target) => self.write(target),
            Operation::Read(target) => self.read(target),
            Operation::FetchAdd { target, add } => {
                self.atomic(target, |old| Some(old.wrapping_add(add)))
            }
            Operation::CompareSwap { target, expected, new } => {
                self.atomic(target, |old| (old == expected).then_some(new))
            }
        }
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

    /// Fails the responder through the receive that the message took.
    fn reject_receive(&self, receive: &Receive, theirs: Status, mine: Status) -> Stop {
        self.responder.fail_receive(receive.wr_id, theirs);
        self.responder.fail();
        Stop::Failed(mine)
    }

    fn take_receive(&self) -> Result<(Receive, u32), Stop> {
        let taken = Shared::<Receives>::find(self.to.receives).and_then(|receives| receives.take());
        taken.ok_or_else(|| {
            if dma::is_alive(self.to.pid) {
                Stop::NotReady(self.to.attr.min_rnr_timer)
            } else {
                Stop::Lost
            }
        })
    }

    fn datagram(&self, destination: Destination) -> Result<(), Stop> {
        // A key with its top bit set asks for the sender's own.
        let qkey = if destination.qkey >> 31 == 1 {
            self.from.endpoint.attr.qkey
        } else {
            destination.qkey
        };
        require!(
            qkey == self.to.attr.qkey,
            QueueKey,
            Stop::Lost,
            "qkey {qkey:#x} sent to {:#x}",
            self.to.attr.qkey
        );
        self.check_packet(self.request.length())?;
        self.send(GRH_BYTES).inspect_err(|stop| {
            if matches!(stop, Stop::NotReady(_)) {
                record(
                    Kind::DatagramDropped,
                    format_args!("QP {} has no receive posted", self.responder.id),
                );
            }
        })
    }

    fn send(&self, offset: u64) -> Result<(), Stop> {
        let (receive, domain) = self.take_receive()?;
        let refuse = |theirs, mine| self.reject_receive(&receive, theirs, mine);
        let buffer = Checked::local(receive.list(), domain, true)
            .map_err(|Refused| refuse(Status::IBV_WC_LOC_PROT_ERR, Status::IBV_WC_REM_OP_ERR))?;
        let (needed, room) = (offset + self.request.length(), dma::total(&buffer.spans));
        let too_long = || refuse(Status::IBV_WC_LOC_LEN_ERR, Status::IBV_WC_REM_INV_REQ_ERR);
        require!(
            needed <= room,
            MessageLength,
            too_long(),
            "{needed} bytes for a receive buffer of {room}"
        );
        if let Some(header) = self.routing_header() {
            dma::write(self.to.pid, &[Span::of(&header)], &dma::slice(&buffer.spans, 0..offset))
                .map_err(copy_failed)?;
        }
        self.place(&dma::slice(&buffer.spans, offset..needed), self.to.writes_in_order)?;
        self.complete_receive(&receive, ibv_wc_opcode::IBV_WC_RECV, needed);
        Ok(())
    }

    /// The header that fills the first 40 bytes of a datagram's buffer, if it was sent with one.
    fn routing_header(&self) -> Option<Vec<u8>> {
        const NEXT_HEADER_IS_IBA: u8 = 0x1b;
        let destination = destination_gid(&self.address).filter(|_| self.to.datagram)?;
        let grh = &self.address.grh;
        let first_word = (6 << 28 | u32::from(grh.traffic_class) << 20 | grh.flow_label & 0xf_ffff)
            .to_be_bytes();
        let length = (self.request.length() as u16).to_be_bytes();
        let source = self.from.endpoint.port.gid;
        Some(
            [&first_word[..], &length, &[NEXT_HEADER_IS_IBA, grh.hop_limit], &source, &destination]
                .concat(),
        )
    }

    fn complete_receive(&self, receive: &Receive, opcode: ibv_wc_opcode, bytes: u64) {
        let mut wc = ibv_wc {
            wr_id: receive.wr_id,
            opcode,
            byte_len: bytes as u32,
            qp_num: self.responder.id,
            ..Default::default()
        };
        if let Some(immediate) = self.request.immediate {
            wc.__bindgen_anon_1.imm_data = immediate;
            wc.wc_flags |= ibv_wc_flags::IBV_WC_WITH_IMM.0;
        }
        if self.to.datagram {
            (wc.src_qp, wc.slid, wc.sl) =
                (self.from.qp_num, self.from.endpoint.port.lid, self.address.sl);
            wc.wc_flags |= if self.address.is_global != 0 { ibv_wc_flags::IBV_WC_GRH.0 } else { 0 };
        }
        let solicited = self.request.has(ibv_send_flags::IBV_SEND_SOLICITED);
        complete(
            self.to.recv_cq,
            Completion { wc, frees: Slot::Receive(self.to.receives) },
            solicited,
        );
    }

    fn remote_memory(&self, target: Target, right: ibv_access_flags) -> Result<Checked, Stop> {
        let allowed = self.to.attr.qp_access_flags & right.0 != 0;
        require!(
            allowed,
            AccessRights,
            self.reject(REMOTE_ACCESS),
            "the responder's QP lacks access right {:#x}",
            right.0
        );
        let span = Span { address: target.address, length: self.request.length() };
        Checked::remote(target.rkey, span, self.to.domain, right.0)
            .map_err(|Refused| self.reject(REMOTE_ACCESS))
    }

    fn write(&self, target: Target) -> Result<(), Stop> {
        let memory = self.remote_memory(target, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)?;
        let receive = self.request.immediate.map(|_| self.take_receive()).transpose()?;
        self.place(&memory.spans, self.to.writes_in_order && !memory.relaxed_ordering)?;
        if let Some((receive, _)) = receive {
            self.complete_receive(
                &receive,
                ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM,
                self.request.length(),
            );
        }
        Ok(())
    }

    /// Copies the payload to the responder, with its last byte either strictly last or first.
    fn place(&self, remote: &[Span], in_order: bool) -> Result<(), Stop> {
        let length = self.request.length();
        if length == 0 || self.request.damage.emptied {
            return self.move_nothing();
        }
        let middle = length / 2;
        let flipped =
            self.request.damage.flipped.then(|| self.inverted_byte(middle)).transpose()?;
        let mut local = self.local.to_vec();
        if let Some(byte) = &flipped {
            local = [
                dma::slice(&local, 0..middle),
                vec![Span::of(byte)],
                dma::slice(&local, middle + 1..length),
            ]
            .concat();
        }
        let (body, last) = (0..length - 1, length - 1..length);
        let order = if in_order { [body, last] } else { [last, body] };
        let arrange = |spans| order.clone().map(|range| dma::slice(spans, range)).concat();
        dma::write(self.to.pid, &arrange(&local), &arrange(remote)).map_err(copy_failed)
    }

    fn inverted_byte(&self, at: u64) -> Result<[u8; 1], Stop> {
        let mut byte = [0];
        let source = dma::slice(self.local, at..at + 1);
        dma::read(self.from.endpoint.pid, &[Span::of_mut(&mut byte)], &source)
            .map_err(copy_failed)?;
        Ok([!byte[0]])
    }

    fn move_nothing(&self) -> Result<(), Stop> {
        if dma::is_alive(self.to.pid) { Ok(()) } else { Err(Stop::Lost) }
    }

    fn read(&self, target: Target) -> Result<(), Stop> {
        let memory = self.remote_memory(target, ibv_access_flags::IBV_ACCESS_REMOTE_READ)?;
        if memory.spans.is_empty() || self.request.damage.emptied {
            return self.move_nothing();
        }
        dma::read(self.to.pid, self.local, &memory.spans).map_err(copy_failed)?;
        if self.request.damage.flipped {
            let middle = self.request.length() / 2;
            self.store(&self.inverted_byte(middle)?, &dma::slice(self.local, middle..middle + 1))?;
        }
        Ok(())
    }

    fn atomic(&self, target: Target, update: impl FnOnce(u64) -> Option<u64>) -> Result<(), Stop> {
        let address = target.address;
        require!(
            address.is_multiple_of(8),
            AtomicShape,
            self.reject(INVALID_REQUEST),
            "an atomic at {address:#x}"
        );
        let memory = self.remote_memory(target, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC)?;
        if self.request.damage.emptied {
            return self.move_nothing();
        }
        let unit = Shared::find_or_create(self.to.port.lid.into(), AtomicUnit, 0)
            .map_err(|_| Stop::Lost)?;
        let _exclusive = unit.lock();
        let mut old = [0; 8];
        dma::read(self.to.pid, &[Span::of_mut(&mut old)], &memory.spans).map_err(copy_failed)?;
        if let Some(new) = update(u64::from_ne_bytes(old)) {
            dma::write(self.to.pid, &[Span::of(&new.to_ne_bytes())], &memory.spans)
                .map_err(copy_failed)?;
        }
        self.store(&old, self.local)
    }

    fn store(&self, bytes: &[u8], local: &[Span]) -> Result<(), Stop> {
        dma::write(self.from.endpoint.pid, &[Span::of(bytes)], local).map_err(copy_failed)
    }
}

fn copy_failed(failure: Failure) -> Stop {
    match failure {
        Failure::ProcessGone => Stop::Lost,
        Failure::BadMemory => broke(
            Rule::StillInUse,
            LOCAL_PROTECTION,
            "registered memory was unmapped or made read-only",
        ),
    }
}
