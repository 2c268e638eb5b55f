//! The side of a queue pair that its peers see.

use std::net::Ipv6Addr;

use fabbench_model_spec::Gid;
use fabbench_sys::verbs::*;

use crate::events;
use crate::queues::{Completion, Receives, complete};
use crate::rings::CompletionEntry;
use crate::shared::{Shared, record};

/// A datagram's buffer starts with room for its routing header.
pub const GRH_BYTES: u64 = 40;
/// The most filled slots in a port's GID table.
pub const MAX_GIDS: usize = 16;

/// A queue pair, under its number.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub pid: u32,
    pub context: u32,
    pub domain: u32,
    /// What libmlx5 knows the queue pair by, in its completions.
    pub user_index: u32,
    pub datagram: bool,
    pub scatters_to_completion: bool,
    pub writes_in_order: bool,
    pub send_cq: u32,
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
    pub id: u32,
    /// A hash of the network's name.
    pub network: u64,
    pub ethernet: bool,
    pub lid: u16,
    /// The filled slots of the GID table, each with its index.
    pub gids: [Option<(u8, Gid)>; MAX_GIDS],
    pub pkey: u16,
    pub mtu: u64,
    pub grh_required: bool,
}

impl Attachment {
    /// The GID that packets to this address come from, if they have a routing header.
    pub fn source_gid(&self, address: &ibv_ah_attr) -> Option<Gid> {
        let chosen = self.gids.iter().flatten().find(|(index, _)| *index == address.grh.sgid_index);
        chosen.filter(|_| address.is_global != 0).map(|&(_, gid)| gid)
    }
}

pub fn gid_address(gid: &ibv_gid) -> Ipv6Addr {
    // SAFETY: every view of a GID is plain bytes.
    Ipv6Addr::from(unsafe { gid.raw })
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
                events::raise(
                    endpoint.context,
                    ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED,
                    self.id,
                );
            }
        } else if let Some(receives) = Shared::<Receives>::find(endpoint.receives) {
            while let Some((receive, _)) = receives.take() {
                self.fail_receive(receive.index, ibv_wc_status::IBV_WC_WR_FLUSH_ERR);
            }
        }
    }

    pub fn fail_receive(&self, index: u16, status: ibv_wc_status) {
        let endpoint = self.get();
        let entry = CompletionEntry::of(self.id, endpoint.user_index).receive_failed(index, status);
        complete(endpoint.recv_cq, Completion { entry, ends: None }, false);
    }
}
