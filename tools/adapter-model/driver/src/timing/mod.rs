//! The data path of a host that moves no data: messages only take the time that the link needs.
//!
//! Tools are timed on this, so it checks nothing, and it neither allocates nor calls the kernel
//! for a message. A sender notes each message's arrival time in the receiver's inbox. Each side
//! writes the completions that are due when its program polls.

mod clock;
mod inbox;
mod polled_word;

use std::collections::{BTreeMap, VecDeque};
use std::io;

use clock::{Ticks, ticks};
use fabbench_model_spec::Port;
use fabbench_sys::verbs::ibv_qp_state;
use inbox::{Inbox, Message, Sender};
use polled_word::PolledWord;

use crate::adapter::{CompletionQueue, ReceiveQueue};
use crate::endpoint::{Endpoint, GRH_BYTES};
use crate::port::bytes_on_wire;
use crate::rings::{CompletionEntry, Opcode, SendEntry, SendRing};
use crate::transition::MAX_READS;

/// This process's queue pairs that have left RESET, and their ports.
pub struct TimedLinks {
    pairs: Vec<TimedPair>,
    ports: Vec<TimedPort>,
}

struct TimedPort {
    id: u32,
    delay: Ticks,
    /// The time for 65,536 bytes.
    pace: Ticks,
    /// When each direction is next idle.
    out_idle_at: Ticks,
    in_idle_at: Ticks,
}

struct TimedPair {
    qp_num: u32,
    endpoint: Endpoint,
    /// An index into the ports.
    port: usize,
    mtu: u64,
    sends: SendRing,
    inbox: Inbox,
    /// The pairs that this one has sent to.
    peers: Vec<Sender>,
    /// Signalled requests, oldest first.
    in_flight: VecDeque<InFlight>,
    /// When each of the last reads and atomics ends.
    reads_end_at: [Ticks; MAX_READS as usize],
    next_read: usize,
    /// On RC: how many messages the peer must have received before the newest request can complete.
    delivered: u64,
    word: PolledWord,
}

struct InFlight {
    ends_at: Ticks,
    delivered: u64,
    length: u32,
    index: u16,
    opcode: Opcode,
}

impl TimedLinks {
    pub fn new() -> Self {
        Self { pairs: Vec::new(), ports: Vec::new() }
    }

    /// Takes note of a queue pair's new attributes.
    pub fn update(
        &mut self,
        qp_num: u32,
        endpoint: Endpoint,
        sends: SendRing,
        port: &Port,
    ) -> io::Result<()> {
        let known = self.ports.iter().position(|known| known.id == port.id);
        let index = known.unwrap_or_else(|| {
            self.ports.push(TimedPort::new(port));
            self.ports.len() - 1
        });
        let is_connected = !endpoint.datagram && !endpoint.is_in(ibv_qp_state::IBV_QPS_INIT);
        let mtu = if is_connected { endpoint.path_mtu() } else { endpoint.port.mtu };
        match self.pairs.iter_mut().find(|pair| pair.qp_num == qp_num) {
            Some(pair) => (pair.endpoint, pair.port, pair.mtu) = (endpoint, index, mtu),
            None => self.pairs.push(TimedPair {
                qp_num,
                endpoint,
                port: index,
                mtu,
                sends,
                inbox: Inbox::create(qp_num)?,
                peers: Vec::new(),
                in_flight: VecDeque::with_capacity(endpoint.attr.cap.max_send_wr as usize),
                reads_end_at: [0; MAX_READS as usize],
                next_read: 0,
                delivered: 0,
                word: PolledWord::new(),
            }),
        }
        Ok(())
    }

    pub fn remove(&mut self, qp_num: u32) {
        self.pairs.retain(|pair| pair.qp_num != qp_num);
    }

    #[inline]
    pub fn read_sends(&mut self, qp_num: u32) {
        if let Some(pair) = self.pairs.iter_mut().find(|pair| pair.qp_num == qp_num) {
            pair.transmit(&mut self.ports[pair.port], ticks());
        }
    }

    /// Writes every completion that is due.
    #[inline]
    pub fn progress(
        &mut self,
        completions: &mut BTreeMap<u32, CompletionQueue>,
        receives: &mut BTreeMap<u32, ReceiveQueue>,
    ) {
        let now = ticks();
        for pair in &mut self.pairs {
            if !pair.sends.is_empty() {
                pair.transmit(&mut self.ports[pair.port], now);
            }
            pair.word.land_if_overdue(now);
            pair.receive(now, completions, receives);
            pair.complete_sends(now, completions);
        }
    }
}

impl TimedPort {
    fn new(port: &Port) -> Self {
        let pace = port.bytes_per_second.map_or(0, |rate| clock::from_nanos(65536e9 / rate as f64));
        Self {
            id: port.id,
            delay: clock::from_nanos(port.delay.as_nanos() as f64),
            pace,
            out_idle_at: 0,
            in_idle_at: 0,
        }
    }
}

impl TimedPair {
    /// Puts the posted requests on the link.
    #[inline]
    fn transmit(&mut self, port: &mut TimedPort, now: Ticks) {
        let mut requests = 0;
        while let Some(entry) = self.sends.peek() {
            let (opcode, length) = (entry.opcode, entry.length());
            let busy = (bytes_on_wire(length, self.mtu) * port.pace) >> 16;
            let ends_at = if opcode == Opcode::READ || opcode.is_atomic() {
                self.fetch(port, now, busy)
            } else {
                let sent_at = port.out_idle_at.max(now) + busy;
                if opcode != Opcode::WRITE && !self.announce(&entry, length, sent_at + port.delay) {
                    return;
                }
                port.out_idle_at = sent_at;
                if self.endpoint.datagram { sent_at } else { sent_at + 2 * port.delay }
            };
            if entry.is_signalled() {
                let (delivered, length, index) = (self.delivered, length as u32, entry.index);
                self.in_flight.push_back(InFlight { ends_at, delivered, length, index, opcode });
            }
            self.sends.pass(&entry);
            requests += 1;
            if self.sends.is_empty() {
                let responder = self.endpoint.attr.dest_qp_num;
                return self.word.after_post(requests, entry, responder, now, ends_at, port.delay);
            }
        }
    }

    /// When a read or an atomic ends. Only `max_rd_atomic` of them are under way at a time.
    fn fetch(&mut self, port: &mut TimedPort, now: Ticks, busy: Ticks) -> Ticks {
        let slot = &mut self.reads_end_at[self.next_read];
        port.in_idle_at = port.in_idle_at.max(now.max(*slot) + port.delay) + busy;
        *slot = port.in_idle_at + port.delay;
        self.next_read += 1;
        if self.next_read >= self.endpoint.attr.max_rd_atomic.into() {
            self.next_read = 0;
        }
        *slot
    }

    /// Tells the receiver of a message. Returns false if its inbox is full, and the message must wait.
    #[inline]
    fn announce(&mut self, entry: &SendEntry, length: u64, arrives_at: Ticks) -> bool {
        let datagram = self.endpoint.datagram;
        let to = if datagram { entry.destination_qp() } else { self.endpoint.attr.dest_qp_num };
        let known = self.peers.iter().position(|peer| peer.qp_num == to);
        let Some(peer) = known.or_else(|| self.add_peer(to)) else { return datagram };
        let (opcode, immediate) = (entry.opcode, entry.immediate);
        let message =
            Message { arrives_at, length: length as u32, immediate, from: self.qp_num, opcode };
        let count = self.peers[peer].send(message, !datagram);
        if let (Some(count), false) = (count, datagram) {
            self.delivered = count;
        }
        count.is_some()
    }

    #[cold]
    fn add_peer(&mut self, qp_num: u32) -> Option<usize> {
        self.peers.push(Sender::open(qp_num).ok()?);
        Some(self.peers.len() - 1)
    }

    /// Completes the receives whose messages have arrived. A message waits until a receive is posted.
    #[inline]
    fn receive(
        &mut self,
        now: Ticks,
        completions: &mut BTreeMap<u32, CompletionQueue>,
        receives: &mut BTreeMap<u32, ReceiveQueue>,
    ) -> Option<()> {
        let mut message = self.inbox.arrived(now)?;
        let completions = &mut completions.get_mut(&self.endpoint.recv_cq)?.ring;
        let receives = &mut receives.get_mut(&self.endpoint.receives)?.ring;
        let blank = CompletionEntry::of(self.qp_num, self.endpoint.user_index);
        let header = if self.endpoint.datagram { GRH_BYTES as u32 } else { 0 };
        for _ in 0..completions.room() {
            let Some(index) = receives.take() else { break };
            let Message { length, immediate, from, opcode, .. } = message;
            completions.push(
                blank
                    .received(index, opcode, length + header, immediate)
                    .sent_by(from, 0, 0, false),
            );
            self.inbox.pass();
            let Some(next) = self.inbox.arrived(now) else { break };
            message = next;
        }
        self.inbox.acknowledge();
        Some(())
    }

    #[inline]
    fn complete_sends(
        &mut self,
        now: Ticks,
        completions: &mut BTreeMap<u32, CompletionQueue>,
    ) -> Option<()> {
        while let Some(oldest) = self.in_flight.front().filter(|oldest| oldest.ends_at <= now) {
            let ring = &mut completions.get_mut(&self.endpoint.send_cq)?.ring;
            if ring.room() == 0
                || !self.peers.first_mut().is_none_or(|peer| peer.has_received(oldest.delivered))
            {
                break;
            }
            let blank = CompletionEntry::of(self.qp_num, self.endpoint.user_index);
            ring.push(blank.sent(oldest.index, oldest.opcode, oldest.length));
            self.in_flight.pop_front();
        }
        Some(())
    }
}
