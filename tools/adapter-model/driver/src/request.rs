//! A request that has been read from a send queue.

use fabbench_sys::verbs::*;

use crate::endpoint::Endpoint;
use crate::port::Damage;
use crate::rings::{Opcode, SendEntry};

#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    Datagram(Destination),
    Write(Target),
    Read(Target),
    FetchAdd {
        target: Target,
        add: u64,
    },
    CompareSwap {
        target: Target,
        expected: u64,
        new: u64,
    },
    /// The queue pair or the model has no such opcode.
    Unknown,
}

/// Remote memory.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: u64,
    pub rkey: u32,
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Destination {
    /// The address handle's id. Only on RoCE does the driver hear of one.
    pub handle: u32,
    pub address: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

impl Operation {
    fn of(entry: &SendEntry, from: &Endpoint) -> Self {
        match entry.opcode {
            opcode if opcode.is_send() && from.datagram => {
                Self::Datagram(Destination::of(entry, from))
            }
            _ if from.datagram => Self::Unknown,
            opcode if opcode.is_send() => Self::Send,
            Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE => Self::Write(entry.target()),
            Opcode::READ => Self::Read(entry.target()),
            Opcode::FETCH_ADD => Self::FetchAdd { target: entry.target(), add: entry.operands().0 },
            Opcode::COMPARE_SWAP => {
                let (new, expected) = entry.operands();
                Self::CompareSwap { target: entry.target(), expected, new }
            }
            _ => Self::Unknown,
        }
    }

    /// Whether data comes back, which takes one of the responder's slots for reads and atomics.
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read(_) | Self::FetchAdd { .. } | Self::CompareSwap { .. })
    }
}

impl Destination {
    fn of(entry: &SendEntry, from: &Endpoint) -> Self {
        let vector = entry.address_vector();
        let mut address = vector.address;
        if from.port.ethernet {
            (address.is_global, address.sl) = (1, address.sl >> 1);
        }
        let [_, _, handle @ ..] = vector.mac;
        Self {
            handle: u32::from_be_bytes(handle),
            address,
            qp_num: vector.qp_num,
            qkey: vector.qkey,
        }
    }

    /// The Ethernet address that the driver resolves for a handle. It comes back in each request.
    pub fn mac_for(handle: u32) -> [u8; 6] {
        let [a, b, c, d] = handle.to_be_bytes();
        [2, 0, a, b, c, d]
    }
}

pub struct Request {
    /// Its place in the send queue.
    pub index: u16,
    pub opcode: Opcode,
    pub operation: Operation,
    pub immediate: Option<u32>,
    pub signalled: bool,
    pub solicited: bool,
    pub length: u64,
    pub list: Vec<ibv_sge>,
    /// The payload, if it was copied when posted.
    pub inline: Option<Vec<u8>>,
    pub damage: Damage,
}

impl Request {
    pub fn of(entry: &SendEntry, from: &Endpoint) -> Self {
        Self {
            index: entry.index,
            opcode: entry.opcode,
            operation: Operation::of(entry, from),
            immediate: entry.opcode.has_immediate().then_some(entry.immediate),
            signalled: entry.is_signalled(),
            solicited: entry.is_solicited(),
            length: entry.length(),
            list: entry.list().collect(),
            inline: entry.inline(),
            damage: Damage::default(),
        }
    }
}
