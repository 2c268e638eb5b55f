//! The side of a queue pair that only its process knows: the send queue, its slots and its retries.

use std::collections::VecDeque;
use std::sync::Arc;

use fabbench_model_spec::{Device, Kind};
use fabbench_sys::verbs::{ibv_wc_status as Status, *};

use crate::endpoint::Endpoint;
use crate::port::{Direction, LocalPort, book};
use crate::queues::{Completion, Receives, Slot, complete, forget_pair};
use crate::request::{Operation, Request};
use crate::shared::Shared;
use crate::transfer::{Requester, Stop, attempt};
use crate::transition;
use crate::world::{Errno, INVALID, NO_ROOM, now, record, require};

const RETRY_FOREVER: u8 = 7;

pub struct Pair {
    pub endpoint: Arc<Shared<Endpoint>>,
    pub receives: Arc<Shared<Receives>>,
    pub device: &'static Device,
    pub send_cq: u32,
    pub signal_all: bool,
    /// Requests not yet carried out.
    waiting: VecDeque<Waiting>,
    /// Requests, done or not, that no polled completion covers yet.
    slots: VecDeque<Taken>,
    posted: u64,
}

struct Waiting {
    request: Request,
    sequence: u64,
    due: u64,
    timeouts: u8,
    refusals: u32,
}

struct Taken {
    sequence: u64,
    operation: Operation,
}

impl Pair {
    pub fn new(
        endpoint: Arc<Shared<Endpoint>>,
        receives: Arc<Shared<Receives>>,
        device: &'static Device,
        send_cq: u32,
        signal_all: bool,
    ) -> Self {
        Self {
            endpoint,
            receives,
            device,
            send_cq,
            signal_all,
            waiting: VecDeque::new(),
            slots: VecDeque::new(),
            posted: 0,
        }
    }

    pub fn modify(&mut self, attr: &ibv_qp_attr, mask: u32) -> Result<ibv_qp_state, Errno> {
        let mut endpoint = self.endpoint.lock();
        let new = transition::apply(self.device, &endpoint, attr, mask)?;
        if new.is_in(ibv_qp_state::IBV_QPS_ERR) {
            drop(endpoint);
            self.endpoint.fail();
            self.endpoint.wait_for_users();
            self.progress();
        } else {
            *endpoint = new;
            drop(endpoint);
            if new.is_in(ibv_qp_state::IBV_QPS_RESET) {
                self.discard_work();
            }
        }
        Ok(new.attr.qp_state)
    }

    /// Forgets all work, with no completions, as a reset or a destruction does.
    pub fn discard_work(&mut self) {
        self.endpoint.wait_for_users();
        self.waiting.clear();
        self.slots.clear();
        let endpoint = self.endpoint.get();
        forget_pair(self.send_cq, self.endpoint.id);
        forget_pair(endpoint.recv_cq, self.endpoint.id);
        if !endpoint.shares_receives {
            let mut receives = self.receives.lock();
            while receives.pop().is_some() {}
            receives.occupied = 0;
        }
    }

    pub fn post_receive(&self, wr_id: u64, list: &[ibv_sge]) -> Result<(), Errno> {
        let endpoint = self.endpoint.get();
        require!(
            !endpoint.shares_receives,
            WorkRequest,
            INVALID,
            "a receive posted to a QP that has an SRQ"
        );
        require!(
            !endpoint.is_in(ibv_qp_state::IBV_QPS_RESET),
            QueuePairState,
            INVALID,
            "a receive posted in RESET"
        );
        self.receives.post(wr_id, list)?;
        if self.endpoint.get().is_in(ibv_qp_state::IBV_QPS_ERR) {
            self.endpoint.fail();
        }
        Ok(())
    }

    /// The rules that refuse a request at once.
    pub fn admit(&self, request: &Request) -> Result<(), Errno> {
        let endpoint = self.endpoint.get();
        let open =
            endpoint.is_in(ibv_qp_state::IBV_QPS_RTS) || endpoint.is_in(ibv_qp_state::IBV_QPS_ERR);
        require!(open, QueuePairState, INVALID, "a send posted before RTS");
        request.check(self.device, &endpoint.attr.cap)?;
        let depth = endpoint.attr.cap.max_send_wr as usize;
        require!(
            self.slots.len() < depth,
            SendQueueFull,
            NO_ROOM,
            "no polled completion has freed one of {depth} slots"
        );
        Ok(())
    }

    /// Queues a request that was admitted.
    pub fn enqueue(&mut self, mut request: Request, port: &mut LocalPort) {
        let endpoint = self.endpoint.get();
        let (operation, length) = (request.operation, request.length());
        request.damage = port.damage(length, endpoint.datagram);
        let peer = if let Operation::Datagram(to) = operation {
            to.address.dlid
        } else {
            endpoint.attr.ah_attr.dlid
        };
        let (source, sink) =
            if operation.fetches() { (peer, endpoint.port.lid) } else { (endpoint.port.lid, peer) };
        let due = book(source, Direction::Out, length).max(book(sink, Direction::In, length));
        self.posted += 1;
        self.slots.push_back(Taken { sequence: self.posted, operation });
        self.waiting.push_back(Waiting {
            request,
            sequence: self.posted,
            due,
            timeouts: 0,
            refusals: 0,
        });
    }

    pub fn free_slots_through(&mut self, sequence: u64) {
        self.slots.drain(..self.slots.partition_point(|slot| slot.sequence <= sequence));
    }

    /// Whether a request that no polled completion covers names this address handle.
    pub fn uses_address(&self, handle: u32) -> bool {
        self.slots
            .iter()
            .any(|slot| matches!(slot.operation, Operation::Datagram(to) if to.handle == handle))
    }

    /// Carries out the requests that are due, in order, and says when the next one is.
    pub fn progress(&mut self) -> Option<u64> {
        while let Some(mut next) = self.waiting.pop_front() {
            let endpoint = self.endpoint.get();
            if endpoint.is_in(ibv_qp_state::IBV_QPS_ERR) {
                self.finish(&next, Status::IBV_WC_WR_FLUSH_ERR);
            } else if next.due > now() {
                let due = next.due;
                self.waiting.push_front(next);
                return Some(due);
            } else if let Some(status) = self.try_once(&mut next, endpoint) {
                self.finish(&next, status);
            } else {
                self.waiting.push_front(next);
            }
        }
        None
    }

    /// The request's final status, or `None` if it has been given a time for another try.
    fn try_once(&self, next: &mut Waiting, endpoint: Endpoint) -> Option<Status> {
        let attr = &endpoint.attr;
        if next.timeouts > attr.retry_cnt {
            return Some(Status::IBV_WC_RETRY_EXC_ERR);
        }
        let from = Requester {
            qp_num: self.endpoint.id,
            endpoint,
            max_message: self.device.max_message.into(),
            fetches_in_flight: self.fetches_in_flight(next, attr.max_rd_atomic),
        };
        match attempt(&from, &next.request) {
            Ok(()) => return Some(Status::IBV_WC_SUCCESS),
            Err(Stop::Failed(status)) => return Some(status),
            Err(Stop::Lost) => {
                next.timeouts += 1;
                next.due =
                    if attr.timeout == 0 { u64::MAX } else { now() + (4096 << attr.timeout) };
            }
            Err(Stop::NotReady(timer)) => {
                if next.refusals == 0 {
                    record(
                        Kind::ReceiverNotReady,
                        format_args!("QP {} has no receive posted", attr.dest_qp_num),
                    );
                }
                next.refusals = next.refusals.saturating_add(1);
                if attr.rnr_retry != RETRY_FOREVER && next.refusals > attr.rnr_retry.into() {
                    return Some(Status::IBV_WC_RNR_RETRY_EXC_ERR);
                }
                next.due = now() + rnr_wait_ns(timer);
            }
        }
        None
    }

    /// The worst case: until its completion is polled, a program cannot know that a read has ended.
    fn fetches_in_flight(&self, next: &Waiting, own_limit: u8) -> usize {
        if !next.request.operation.fetches() {
            return 0;
        }
        let so_far = self.slots.iter().take_while(|slot| slot.sequence <= next.sequence);
        so_far.filter(|slot| slot.operation.fetches()).take(own_limit.into()).count()
    }

    fn finish(&self, done: &Waiting, status: Status) {
        let (request, qp_num, frees) =
            (&done.request, self.endpoint.id, Slot::SendsThrough(done.sequence));
        if status != Status::IBV_WC_SUCCESS {
            complete(self.send_cq, Completion::failed(request.wr_id, qp_num, status, frees), false);
            self.endpoint.fail();
        } else if self.signal_all || request.has(ibv_send_flags::IBV_SEND_SIGNALED) {
            let byte_len = if request.operation.fetches() { request.length() as u32 } else { 0 };
            let opcode = request.operation.completion_opcode();
            let wc =
                ibv_wc { wr_id: request.wr_id, qp_num, opcode, byte_len, ..Default::default() };
            complete(self.send_cq, Completion { wc, frees }, false);
        }
    }
}

/// InfiniBand's timer codes run 0.01, 0.02, 0.03, 0.04, 0.06, 0.08 ms and so on. Code 0 is the longest.
fn rnr_wait_ns(code: u8) -> u64 {
    match code {
        0 => 655_360_000,
        1 => 10_000,
        _ => (10_000 * (2 + u64::from(code % 2))) << (code / 2 - 1),
    }
}
