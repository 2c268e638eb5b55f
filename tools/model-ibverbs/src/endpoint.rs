//! The side of a queue pair that its peers see.

use fabbench_sys::verbs::*;

use crate::queues::{Completion, Receives, Slot, complete};
use crate::shared::{Shared, record};
use crate::signal;

/// A queue pair, under its number.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub pid: u32,
    pub context: u32,
    pub domain: u32,
    pub datagram: bool,
    pub writes_in_order: bool,
    pub recv_cq: u32,
    pub receives: u32,
    pub shares_receives: bool,
    pub attr: ibv_qp_attr,
    pub port: Attachment,
}
record!(Endpoint, ());

/// What a queue pair takes from its port on the way to INIT.
#[derive(Clone, Copy, Default)]
pub struct Attachment {
    pub lid: u16,
    pub gid: [u8; 16],
    pub pkey: u16,
    pub mtu: u64,
    pub grh_required: bool,
}

impl Endpoint {
    pub fn is_in(&self, state: ibv_qp_state) -> bool {
        self.attr.qp_state == state
    }

    pub fn path_mtu(&self) -> u64 {
        128 << self.attr.path_mtu.0
    }
}

impl Shared<Endpoint> {
    /// Moves to the error state and flushes the receives. The owner flushes the sends when it next looks.
    pub fn fail(&self) {
        let before = std::mem::replace(&mut self.lock().attr.qp_state, ibv_qp_state::IBV_QPS_ERR);
        let endpoint = self.get();
        if endpoint.shares_receives {
            if before != ibv_qp_state::IBV_QPS_ERR {
                signal::raise(
                    endpoint.context,
                    ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED,
                    self.id,
                );
            }
        } else if let Some(receives) = Shared::<Receives>::find(endpoint.receives) {
            while let Some((receive, _)) = receives.take() {
                self.fail_receive(receive.wr_id, ibv_wc_status::IBV_WC_WR_FLUSH_ERR);
            }
        }
    }

    pub fn fail_receive(&self, wr_id: u64, status: ibv_wc_status) {
        let endpoint = self.get();
        complete(
            endpoint.recv_cq,
            Completion::failed(wr_id, self.id, status, Slot::Receive(endpoint.receives)),
            false,
        );
    }
}
