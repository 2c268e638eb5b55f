//! A send queue's entries.

use fabbench_sys::verbs::*;

use super::{Memory, Segment};
use crate::request::Target;

const SEGMENTS_PER_BLOCK: usize = 4;
const SEND_COUNTER: usize = 1;
const INLINE: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Opcode(pub u8);

impl Opcode {
    pub const WRITE: Self = Self(0x08);
    pub const WRITE_WITH_IMMEDIATE: Self = Self(0x09);
    pub const SEND: Self = Self(0x0a);
    pub const SEND_WITH_IMMEDIATE: Self = Self(0x0b);
    pub const READ: Self = Self(0x10);
    pub const COMPARE_SWAP: Self = Self(0x11);
    pub const FETCH_ADD: Self = Self(0x12);

    pub fn is_send(self) -> bool {
        matches!(self, Self::SEND | Self::SEND_WITH_IMMEDIATE)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::COMPARE_SWAP | Self::FETCH_ADD)
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SEND_WITH_IMMEDIATE | Self::WRITE_WITH_IMMEDIATE)
    }
}

#[derive(Clone, Copy)]
pub struct SendRing {
    entries: Memory,
    doorbell: Memory,
    /// The number of segments, less one.
    mask: usize,
    datagram: bool,
    /// The first block that has not been read.
    next: u16,
}

impl SendRing {
    pub fn new(entries: Memory, doorbell: Memory, blocks: u32, datagram: bool) -> Self {
        let mask = (blocks as usize * SEGMENTS_PER_BLOCK).saturating_sub(1);
        Self { entries, doorbell, mask, datagram, next: 0 }
    }

    pub fn reset(&mut self) {
        self.next = 0;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.doorbell.counter(SEND_COUNTER) as u16 == self.next
    }

    /// The oldest entry that has been posted and not yet passed.
    #[inline]
    pub fn peek(&self) -> Option<SendEntry> {
        if self.is_empty() {
            return None;
        }
        let first = usize::from(self.next) * SEGMENTS_PER_BLOCK;
        let control = self.entries.segment(first & self.mask);
        let opcode = Opcode(control.0[3]);
        let headers = match opcode {
            _ if self.datagram => 4,
            _ if opcode.is_send() => 1,
            _ if opcode.is_atomic() => 3,
            _ => 2,
        };
        Some(SendEntry {
            entries: self.entries,
            mask: self.mask,
            first,
            headers,
            segments: usize::from(control.0[7] & 0x3f),
            index: self.next,
            opcode,
            flags: control.0[11],
            immediate: u32::from_ne_bytes(control.bytes(12)),
        })
    }

    #[inline]
    pub fn pass(&mut self, entry: &SendEntry) {
        self.next = self.next.wrapping_add(entry.segments.div_ceil(SEGMENTS_PER_BLOCK) as u16);
    }
}

/// One request. It can be read until its completion is written.
pub struct SendEntry {
    entries: Memory,
    mask: usize,
    first: usize,
    /// How many of the segments come before the data.
    headers: usize,
    segments: usize,
    flags: u8,
    /// What its completion names it by.
    pub index: u16,
    pub opcode: Opcode,
    /// In the network's byte order.
    pub immediate: u32,
}

/// Where a datagram goes.
pub struct AddressVector {
    pub qkey: u32,
    pub qp_num: u32,
    pub mac: [u8; 6],
    /// With the service level and the GRH flag as InfiniBand encodes them.
    pub address: ibv_ah_attr,
}

impl SendEntry {
    #[inline]
    fn segment(&self, number: usize) -> Segment {
        self.entries.segment((self.first + number) & self.mask)
    }

    pub fn is_signalled(&self) -> bool {
        self.flags & 8 != 0
    }

    pub fn is_solicited(&self) -> bool {
        self.flags & 2 != 0
    }

    pub fn target(&self) -> Target {
        Target { address: self.segment(1).u64(0), rkey: self.segment(1).u32(8) }
    }

    /// What an atomic adds or swaps in, and what it compares with.
    pub fn operands(&self) -> (u64, u64) {
        (self.segment(2).u64(0), self.segment(2).u64(8))
    }

    #[inline]
    pub fn destination_qp(&self) -> u32 {
        self.segment(1).u32(8) & 0xff_ffff
    }

    pub fn address_vector(&self) -> AddressVector {
        let [keys, route, gid] = [1, 2, 3].map(|number| self.segment(number));
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: gid.0 },
            flow_label: route.u32(12) & 0xf_ffff,
            sgid_index: (route.u32(12) >> 20) as u8,
            hop_limit: route.0[11],
            traffic_class: route.0[10],
        };
        let address = ibv_ah_attr {
            grh,
            dlid: u16::from_be_bytes(keys.bytes(14)),
            sl: keys.0[12] & 0xf,
            is_global: (route.u32(12) >> 30 & 1) as u8,
            ..Default::default()
        };
        AddressVector {
            qkey: keys.u32(0),
            qp_num: self.destination_qp(),
            mac: route.bytes(4),
            address,
        }
    }

    #[inline]
    fn inline_length(&self) -> Option<u32> {
        let count =
            if self.segments > self.headers { self.segment(self.headers).u32(0) } else { 0 };
        (count & INLINE != 0).then_some(count & !INLINE)
    }

    /// The payload, if libmlx5 copied it into the entry.
    pub fn inline(&self) -> Option<Vec<u8>> {
        let length = self.inline_length()? as usize;
        let bytes = (self.headers..self.segments).flat_map(|number| self.segment(number).0);
        Some(bytes.skip(size_of::<u32>()).take(length).collect())
    }

    /// The scatter list, which is empty if the payload is inline.
    #[inline]
    pub fn list(&self) -> impl Iterator<Item = ibv_sge> {
        let end = if self.inline_length().is_some() { 0 } else { self.segments };
        (self.headers..end).map(|number| self.segment(number).scatter_entry())
    }

    #[inline]
    pub fn length(&self) -> u64 {
        let listed = || self.list().map(|entry| u64::from(entry.length)).sum();
        self.inline_length().map_or_else(listed, u64::from)
    }
}
