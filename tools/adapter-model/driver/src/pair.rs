//! The side of a queue pair that only its process knows: its requests and their retries.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fabbench_model_spec::{Device, Kind};
use fabbench_sys::verbs::{ibv_wc_status as Status, *};

use crate::endpoint::Endpoint;
use crate::port::{Direction, LocalPort, book, bytes_on_wire};
use crate::process::{Errno, now, record};
use crate::queues::{Completion, Receives, complete};
use crate::region::gpu_wire;
use crate::request::{Operation, Request};
use crate::rings::{CompletionEntry, SendRing};
use crate::shared::Shared;
use crate::transfer::{Requester, Stop, attempt};
use crate::transition;

const RETRY_FOREVER: u8 = 7;

pub struct Pair {
    pub endpoint: Arc<Shared<Endpoint>>,
    pub ring: SendRing,
    pub device: &'static Device,
    /// Requests not yet carried out.
    waiting: VecDeque<Waiting>,
    /// Completions whose acknowledgements are on their way back, and when those arrive.
    returning: VecDeque<(u64, Completion)>,
    /// Requests, done or not, that no polled completion covers yet.
    slots: VecDeque<Taken>,
    posted: u64,
}

struct Waiting {
    request: Request,
    sequence: u64,
    due: u64,
    /// How long its acknowledgement takes.
    delay: u64,
    timeouts: u8,
    refusals: u32,
}

struct Taken {
    sequence: u64,
    operation: Operation,
}

impl Pair {
    pub fn new(endpoint: Arc<Shared<Endpoint>>, ring: SendRing, device: &'static Device) -> Self {
        let (waiting, returning, slots) = Default::default();
        Self { endpoint, ring, device, waiting, returning, slots, posted: 0 }
    }

    /// Gives the endpoint as it is afterwards.
    pub fn modify(&mut self, attr: &ibv_qp_attr, mask: u32) -> Result<Endpoint, Errno> {
        let mut endpoint = self.endpoint.lock();
        let new = transition::apply(self.device, &endpoint, attr, mask)?;
        if new.is_in(ibv_qp_state::IBV_QPS_ERR) {
            drop(endpoint);
            self.endpoint.fail();
            self.endpoint.wait_for_users();
            self.progress();
        } else {
            *endpoint = new;
        }
        Ok(new)
    }

    /// Forgets all requests, with no completions, as a reset does.
    pub fn discard_work(&mut self) {
        self.endpoint.wait_for_users();
        self.ring.reset();
        *self = Self::new(self.endpoint.clone(), self.ring, self.device);
    }

    /// Queues the requests that the program has posted.
    pub fn read_sends(&mut self, ports: &mut BTreeMap<u32, LocalPort>) {
        let endpoint = self.endpoint.get();
        // libmlx5 clears the doorbell record only after the command that resets the queue pair.
        let is_reset = endpoint.is_in(ibv_qp_state::IBV_QPS_RESET);
        let Some(port) = ports.get_mut(&endpoint.port.id).filter(|_| !is_reset) else { return };
        while let Some(entry) = self.ring.peek() {
            self.ring.pass(&entry);
            let mut request = Request::of(&entry, &endpoint);
            request.damage = port.damage(request.length, endpoint.datagram);
            let (due, delay) = schedule(&endpoint, &request);
            self.posted += 1;
            let sequence = self.posted;
            self.slots.push_back(Taken { sequence, operation: request.operation });
            self.waiting.push_back(Waiting {
                request,
                sequence,
                due,
                delay,
                timeouts: 0,
                refusals: 0,
            });
        }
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
        let next_request = self.carry_out_requests();
        self.complete_until(now());
        next_request.into_iter().chain(self.returning.front().map(|&(due, _)| due)).min()
    }

    fn complete_until(&mut self, time: u64) {
        while let Some(&(_, completion)) = self.returning.front().filter(|(due, _)| *due <= time) {
            self.returning.pop_front();
            complete(self.endpoint.get().send_cq, completion, false);
        }
    }

    fn carry_out_requests(&mut self) -> Option<u64> {
        while let Some(mut next) = self.waiting.pop_front() {
            let endpoint = self.endpoint.get();
            if endpoint.is_in(ibv_qp_state::IBV_QPS_ERR) {
                self.finish(&next, &endpoint, Status::IBV_WC_WR_FLUSH_ERR);
            } else if next.due > now() {
                let due = next.due;
                self.waiting.push_front(next);
                return Some(due);
            } else if let Some(status) = self.try_once(&mut next, endpoint) {
                self.finish(&next, &endpoint, status);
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

    fn finish(&mut self, done: &Waiting, endpoint: &Endpoint, status: Status) {
        let (request, ends) = (&done.request, Some((self.endpoint.id, done.sequence)));
        let blank = CompletionEntry::of(self.endpoint.id, endpoint.user_index);
        if status != Status::IBV_WC_SUCCESS {
            let entry = blank.send_failed(request.index, status);
            self.returning.push_back((0, Completion { entry, ends }));
            self.complete_until(u64::MAX);
            self.endpoint.fail();
        } else if request.signalled {
            let entry = blank.sent(request.index, request.opcode, request.length as u32);
            let due = if endpoint.datagram { 0 } else { now() + done.delay };
            self.returning.push_back((due, Completion { entry, ends }));
        }
    }
}

/// When a request reaches its responder, and the delay of the way there.
fn schedule(from: &Endpoint, request: &Request) -> (u64, u64) {
    let responder = match request.operation {
        Operation::Datagram(to) => to.qp_num,
        _ => from.attr.dest_qp_num,
    };
    let to = Shared::<Endpoint>::find(responder).map(|to| to.get());
    let far_gpu = match request.operation {
        Operation::Write(target) | Operation::Read(target) => gpu_wire(target.rkey),
        _ => to.and_then(|to| Shared::<Receives>::find(to.receives)?.get().gpu_wire),
    };
    let near = (from.port.id, request.list.first().and_then(|entry| gpu_wire(entry.lkey)));
    let far = (to.map_or(0, |to| to.port.id), far_gpu);
    let (source, sink) = if request.operation.fetches() { (far, near) } else { (near, far) };
    let bytes = bytes_on_wire(request.length, from.port.mtu);
    let (leaving, entering) =
        (book(source.0, Direction::Out, bytes), book(sink.0, Direction::In, bytes));
    let gpus = [(source.1, Direction::Out), (sink.1, Direction::In)].into_iter();
    let gpus = gpus.filter_map(|(wire, way)| Some(book(wire?, way, request.length).0));
    let delay = leaving.1.max(entering.1);
    (gpus.fold(leaving.0.max(entering.0).max(now()), u64::max) + delay, delay)
}

/// InfiniBand's timer codes run 0.01, 0.02, 0.03, 0.04, 0.06, 0.08 ms and so on. Code 0 is the longest.
fn rnr_wait_ns(code: u8) -> u64 {
    match code {
        0 => 655_360_000,
        1 => 10_000,
        _ => (10_000 * (2 + u64::from(code % 2))) << (code / 2 - 1),
    }
}
