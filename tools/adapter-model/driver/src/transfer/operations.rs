//! What each operation does at the responder.

use fabbench_model_spec::{GidType, Kind, Rule};
use fabbench_sys::verbs::{ibv_wc_status as Status, *};

use super::{INVALID_REQUEST, LOCAL_PROTECTION, Stop, Transfer};
use crate::dma::{self, Failure, Span};
use crate::endpoint::{GRH_BYTES, gid_address};
use crate::process::{broke, record, require};
use crate::queues::{Completion, Receive, Receives, complete};
use crate::region::{Checked, Refused};
use crate::request::{Destination, Operation, Target};
use crate::rings::{CompletionEntry, SCATTER_BYTES};
use crate::shared::{Shared, record};

const REMOTE_ACCESS: Stop = Stop::Failed(Status::IBV_WC_REM_ACCESS_ERR);

/// Locked while an atomic runs, under the responder's port.
#[derive(Clone, Copy)]
struct AtomicUnit;
record!(AtomicUnit, ());

impl Transfer<'_> {
    pub(super) fn run(&self) -> Result<(), Stop> {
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
            Operation::Unknown => unreachable!("the requester's own checks refuse it"),
        }
    }

    /// Fails the responder through the receive that the message took.
    fn reject_receive(&self, receive: &Receive, theirs: Status, mine: Status) -> Stop {
        self.responder.fail_receive(receive.index, theirs);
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
        self.check_packet(self.request.length)?;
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
        let (needed, room) = (offset + self.request.length, dma::total(&buffer.spans));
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
        let mut entry = self.completion_of(&receive, needed);
        let is_short = (1..=SCATTER_BYTES as u64).contains(&needed);
        if self.to.scatters_to_completion && is_short && !self.request.damage.emptied {
            self.move_nothing()?;
            entry = entry.carrying(&self.short_payload()?);
        } else {
            self.place(&dma::slice(&buffer.spans, offset..needed), self.to.writes_in_order)?;
        }
        self.complete_receive(entry);
        Ok(())
    }

    /// The header that fills the first 40 bytes of a datagram's buffer, if it was sent with one.
    fn routing_header(&self) -> Option<Vec<u8>> {
        const INFINIBAND: u8 = 0x1b;
        const UDP: u8 = 17;
        let source =
            self.from.endpoint.port.source_gid(&self.address).filter(|_| self.to.datagram)?;
        let (grh, length) = (&self.address.grh, (self.request.length as u16).to_be_bytes());
        let (from, to) = (source.address, gid_address(&grh.dgid));
        if let (GidType::RoceV2, Some(from), Some(to)) =
            (source.kind, from.to_ipv4_mapped(), to.to_ipv4_mapped())
        {
            // An IPv4 header takes the second half. Its checksum is left at zero.
            let fields = [
                0x45,
                grh.traffic_class,
                length[0],
                length[1],
                0,
                0,
                0,
                0,
                grh.hop_limit,
                UDP,
                0,
                0,
            ];
            return Some([&[0; 20][..], &fields, &from.octets(), &to.octets()].concat());
        }
        let first_word =
            (6 << 28 | u32::from(grh.traffic_class) << 20 | grh.flow_label).to_be_bytes();
        let next = if source.kind == GidType::RoceV2 { UDP } else { INFINIBAND };
        Some(
            [&first_word[..], &length, &[next, grh.hop_limit], &from.octets(), &to.octets()]
                .concat(),
        )
    }

    fn completion_of(&self, receive: &Receive, bytes: u64) -> CompletionEntry {
        let (opcode, immediate) = (self.request.opcode, self.request.immediate.unwrap_or(0));
        let blank = CompletionEntry::of(self.responder.id, self.to.user_index);
        let entry = blank.received(receive.index, opcode, bytes as u32, immediate);
        if !self.to.datagram {
            return entry;
        }
        entry.sent_by(
            self.from.qp_num,
            self.from.endpoint.port.lid,
            self.address.sl,
            self.address.is_global != 0,
        )
    }

    fn complete_receive(&self, entry: CompletionEntry) {
        complete(self.to.recv_cq, Completion { entry, ends: None }, self.request.solicited);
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
        let span = Span { address: target.address, length: self.request.length };
        Checked::remote(target.rkey, span, self.to.domain, right.0)
            .map_err(|Refused| self.reject(REMOTE_ACCESS))
    }

    fn write(&self, target: Target) -> Result<(), Stop> {
        let memory = self.remote_memory(target, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)?;
        let receive = self.request.immediate.map(|_| self.take_receive()).transpose()?;
        self.place(&memory.spans, self.to.writes_in_order && !memory.relaxed_ordering)?;
        if let Some((receive, _)) = receive {
            self.complete_receive(self.completion_of(&receive, self.request.length));
        }
        Ok(())
    }

    /// Copies the payload to the responder, with its last byte either strictly last or first.
    /// A payload within one aligned word is copied in one step.
    fn place(&self, remote: &[Span], in_order: bool) -> Result<(), Stop> {
        let length = self.request.length;
        if length == 0 || self.request.damage.emptied {
            return self.move_nothing();
        }
        if let [word] = remote
            && word.address % 8 + length <= 8
        {
            return dma::write(self.to.pid, &[Span::of(&self.short_payload()?)], remote)
                .map_err(copy_failed);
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

    /// A copy of the payload as it arrives.
    fn short_payload(&self) -> Result<Vec<u8>, Stop> {
        let mut bytes = vec![0; self.request.length as usize];
        dma::read(self.from.endpoint.pid, &[Span::of_mut(&mut bytes)], self.local)
            .map_err(copy_failed)?;
        if self.request.damage.flipped {
            bytes[self.request.length as usize / 2] ^= 0xff;
        }
        Ok(bytes)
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
            let middle = self.request.length / 2;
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
        let unit =
            Shared::find_or_create(self.to.port.id, AtomicUnit, 0).map_err(|_| Stop::Lost)?;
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
