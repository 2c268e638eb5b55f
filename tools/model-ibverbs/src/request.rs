//! A send-queue request, and the rules that `ibv_post_send` applies at once.

use fabbench_model_spec::Device;
use fabbench_sys::verbs::*;

use crate::port::Damage;
use crate::queues::check_list;
use crate::world::{Errno, INVALID, NO_ROOM, require};

#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    Datagram(Destination),
    Write(Target),
    Read(Target),
    FetchAdd { target: Target, add: u64 },
    CompareSwap { target: Target, expected: u64, new: u64 },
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
    pub handle: u32,
    pub address: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

impl Operation {
    /// Whether data comes back, which takes one of the responder's slots for reads and atomics.
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read(_)) || self.is_atomic()
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self, Self::FetchAdd { .. } | Self::CompareSwap { .. })
    }

    pub fn completion_opcode(&self) -> ibv_wc_opcode {
        match self {
            Self::Send | Self::Datagram(_) => ibv_wc_opcode::IBV_WC_SEND,
            Self::Write(_) => ibv_wc_opcode::IBV_WC_RDMA_WRITE,
            Self::Read(_) => ibv_wc_opcode::IBV_WC_RDMA_READ,
            Self::FetchAdd { .. } => ibv_wc_opcode::IBV_WC_FETCH_ADD,
            Self::CompareSwap { .. } => ibv_wc_opcode::IBV_WC_COMP_SWAP,
        }
    }
}

pub struct Request {
    pub wr_id: u64,
    pub operation: Operation,
    pub immediate: Option<u32>,
    pub flags: u32,
    pub list: Vec<ibv_sge>,
    /// The payload, if it was copied when posted.
    pub inline: Option<Vec<u8>>,
    pub damage: Damage,
}

impl Request {
    pub fn length(&self) -> u64 {
        self.list.iter().map(|entry| u64::from(entry.length)).sum()
    }

    pub fn has(&self, flag: ibv_send_flags) -> bool {
        self.flags & flag.0 != 0
    }

    pub fn check(&self, device: &Device, granted: &ibv_qp_cap) -> Result<(), Errno> {
        check_list(&self.list, granted.max_send_sge)?;
        require!(
            device.atomics || !self.operation.is_atomic(),
            WorkRequest,
            INVALID,
            "the device has no atomics"
        );
        if self.has(ibv_send_flags::IBV_SEND_INLINE) {
            let (length, most) = (self.length(), granted.max_inline_data);
            require!(
                !self.operation.fetches(),
                Inline,
                INVALID,
                "a read or an atomic cannot be inline"
            );
            require!(
                length <= most.into(),
                Inline,
                NO_ROOM,
                "{length} inline bytes, of {most} granted"
            );
        }
        Ok(())
    }
}
