//! A completion queue's entries.

use std::sync::atomic::{AtomicU8, Ordering::Release};

use fabbench_sys::verbs::ibv_wc_status as Status;

use super::{Memory, Opcode};

/// A received payload of up to this many bytes travels in the completion, and libmlx5 copies it.
pub const SCATTER_BYTES: usize = 32;

const BYTES: usize = 64;
/// The byte that holds the entry's kind, and the bit that hands the entry to the program.
const KIND_AND_OWNER: usize = BYTES - 1;
const SENT: u8 = 0;
const RECEIVED_WRITE: u8 = 1;
const RECEIVED_SEND: u8 = 2;
const RECEIVED_SEND_WITH_IMMEDIATE: u8 = 3;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;

#[derive(Clone, Copy)]
pub struct CompletionEntry([u8; BYTES]);

impl CompletionEntry {
    /// An entry for the queue pair with this number, which libmlx5 knows by `user_index`.
    #[inline]
    pub fn of(qp_num: u32, user_index: u32) -> Self {
        Self([0; BYTES]).with(56, &qp_num.to_be_bytes()).with(32, &user_index.to_be_bytes())
    }

    #[inline]
    fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    #[inline]
    fn completes(self, kind: u8, index: u16, length: u32) -> Self {
        self.with(KIND_AND_OWNER, &[kind << 4])
            .with(60, &index.to_be_bytes())
            .with(44, &length.to_be_bytes())
    }

    #[inline]
    pub fn sent(self, index: u16, opcode: Opcode, length: u32) -> Self {
        self.completes(SENT, index, length).with(56, &[opcode.0])
    }

    #[inline]
    pub fn received(self, index: u16, opcode: Opcode, length: u32, immediate: u32) -> Self {
        let kind = match opcode {
            Opcode::SEND => RECEIVED_SEND,
            Opcode::SEND_WITH_IMMEDIATE => RECEIVED_SEND_WITH_IMMEDIATE,
            _ => RECEIVED_WRITE,
        };
        self.completes(kind, index, length).with(36, &immediate.to_ne_bytes())
    }

    /// Adds where a datagram came from.
    #[inline]
    pub fn sent_by(self, qp_num: u32, lid: u16, service_level: u8, has_grh: bool) -> Self {
        let flags = u32::from(has_grh) << 28 | u32::from(service_level) << 24;
        self.with(22, &lid.to_be_bytes()).with(24, &(flags | qp_num).to_be_bytes())
    }

    pub fn carrying(mut self, payload: &[u8]) -> Self {
        const HOLDS_PAYLOAD: u8 = 4;
        self.0[KIND_AND_OWNER] |= HOLDS_PAYLOAD;
        self.with(0, payload)
    }

    pub fn send_failed(self, index: u16, status: Status) -> Self {
        self.completes(SEND_FAILED, index, 0).with(55, &[syndrome(status)])
    }

    pub fn receive_failed(self, index: u16, status: Status) -> Self {
        self.completes(RECEIVE_FAILED, index, 0).with(55, &[syndrome(status)])
    }

    pub fn is_failure(&self) -> bool {
        self.0[KIND_AND_OWNER] >> 4 >= SEND_FAILED
    }
}

fn syndrome(status: Status) -> u8 {
    match status {
        Status::IBV_WC_LOC_LEN_ERR => 0x01,
        Status::IBV_WC_LOC_QP_OP_ERR => 0x02,
        Status::IBV_WC_LOC_PROT_ERR => 0x04,
        Status::IBV_WC_WR_FLUSH_ERR => 0x05,
        Status::IBV_WC_REM_INV_REQ_ERR => 0x12,
        Status::IBV_WC_REM_ACCESS_ERR => 0x13,
        Status::IBV_WC_REM_OP_ERR => 0x14,
        Status::IBV_WC_RETRY_EXC_ERR => 0x15,
        Status::IBV_WC_RNR_RETRY_EXC_ERR => 0x16,
        other => unreachable!("the model never fails a request with {other:?}"),
    }
}

pub struct CompletionRing {
    entries: Memory,
    doorbell: Memory,
    /// A power of two.
    count: u32,
    written: u32,
}

impl CompletionRing {
    pub fn new(entries: Memory, doorbell: Memory, count: u32) -> Self {
        Self { entries, doorbell, count, written: 0 }
    }

    /// How many more entries fit before the program polls.
    #[inline]
    pub fn room(&self) -> u32 {
        self.count - (self.written.wrapping_sub(self.doorbell.counter(0)) & 0xff_ffff)
    }

    /// Adds an entry, for which there must be room.
    #[inline]
    pub fn push(&mut self, CompletionEntry(entry): CompletionEntry) {
        let place = self.entries.pointer::<u8>((self.written & (self.count - 1)) as usize * BYTES);
        let owner = u8::from(self.written & self.count != 0);
        // SAFETY: the entry is inside the ring. libmlx5 reads it only once its last byte says so.
        unsafe {
            place.copy_from_nonoverlapping(entry.as_ptr(), KIND_AND_OWNER);
            AtomicU8::from_ptr(place.add(KIND_AND_OWNER))
                .store(entry[KIND_AND_OWNER] | owner, Release);
        }
        self.written = self.written.wrapping_add(1);
    }
}
