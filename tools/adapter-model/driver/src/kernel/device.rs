//! What a device, a port and a GID table report.

use fabbench_model_spec::{Device, GidType, Link, LinkLayer, Port};
use fabbench_sys::verbs::*;

use super::abi::{ContextReply, DeviceReply, PortReply};
use crate::adapter::adapter;
use crate::process::{Errno, INVALID};
use crate::queues::MAX_SGE;
use crate::transition::MAX_READS;

pub const MAX_COMPLETIONS: u32 = (1 << 22) - 1;
/// Receives in a queue, or 64-byte blocks in a send queue.
const MAX_REQUESTS: u32 = 32768;

pub fn describe_context(device: &Device) -> ContextReply {
    const RESOLVES_ETHERNET_ADDRESSES: u8 = 2;
    ContextReply {
        qp_tab_size: 1 << 17,
        bf_reg_size: 512,
        tot_bfregs: 16,
        num_dyn_bfregs: 1024,
        cache_line_size: 64,
        max_sq_desc_sz: device.max_request_bytes,
        max_rq_desc_sz: (MAX_SGE * size_of::<ibv_sge>()) as u16,
        max_send_wqebb: MAX_REQUESTS,
        max_recv_wr: MAX_REQUESTS,
        max_srq_recv_wr: MAX_REQUESTS - 1,
        num_ports: device.ports.len() as u16,
        cqe_version: 1,
        cmds_supp_uhw: RESOLVES_ETHERNET_ADDRESSES,
        ..Default::default()
    }
}

pub fn describe(device: &Device) -> DeviceReply {
    const PLENTY: u32 = 1 << 16;
    const MELLANOX: u32 = 0x2c9;
    const CONNECTX_7: u32 = 0x1021;
    let (entries, reads) = (MAX_SGE as u32, MAX_READS.into());
    let version = device.firmware.split('.').map(|part| part.parse().unwrap_or(0));
    DeviceReply {
        fw_ver: version.fold(0, |higher, part: u64| higher << 16 | part),
        node_guid: device.guid().to_be(),
        sys_image_guid: device.guid().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: MELLANOX,
        vendor_part_id: CONNECTX_7,
        device_cap_flags: ibv_device_cap_flags::IBV_DEVICE_RC_RNR_NAK_GEN.0,
        max_qp: PLENTY,
        max_cq: PLENTY,
        max_mr: PLENTY,
        max_pd: PLENTY,
        max_ah: PLENTY,
        max_srq: PLENTY,
        max_qp_wr: MAX_REQUESTS,
        max_srq_wr: MAX_REQUESTS - 1,
        max_sge: entries,
        max_sge_rd: entries,
        max_srq_sge: entries - 1,
        max_cqe: MAX_COMPLETIONS,
        max_qp_rd_atom: reads,
        max_qp_init_rd_atom: reads,
        max_res_rd_atom: reads * PLENTY,
        atomic_cap: if device.atomics { ibv_atomic_cap::IBV_ATOMIC_HCA.0 } else { 0 },
        max_pkeys: device.ports.iter().map(|port| port.pkeys.len() as u16).max().unwrap_or(0),
        phys_port_cnt: device.ports.len() as u8,
        ..Default::default()
    }
}

pub fn describe_port(device: &Device, &number: &u8) -> Result<PortReply, Errno> {
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    const LANES_BY_BIT: [u8; 5] = [1, 4, 8, 12, 2];
    let port = device.port(number).ok_or(INVALID)?;
    let (state, phys_state, lid) = match adapter().ports[&port.id].link() {
        Link::Active => (ibv_port_state::IBV_PORT_ACTIVE, LINK_UP, port.lid),
        Link::NoSubnetManager => (ibv_port_state::IBV_PORT_INIT, LINK_UP, 0),
        Link::Down => (ibv_port_state::IBV_PORT_DOWN, POLLING, 0),
    };
    let link_layer = match port.link_layer {
        LinkLayer::Infiniband => IBV_LINK_LAYER_INFINIBAND,
        LinkLayer::Ethernet => IBV_LINK_LAYER_ETHERNET,
    };
    Ok(PortReply {
        state: state.0 as u8,
        phys_state,
        lid,
        sm_lid: lid.min(1),
        max_mtu: ibv_mtu::IBV_MTU_4096.0 as u8,
        active_mtu: port.mtu.clamp(256, 4096).ilog2() as u8 - 7,
        gid_tbl_len: port.gids.len() as u32,
        pkey_tbl_len: port.pkeys.len() as u16,
        max_msg_sz: device.max_message,
        max_vl_num: 1,
        active_width: LANES_BY_BIT
            .iter()
            .position(|&lanes| lanes == port.lanes)
            .map_or(0, |bit| 1 << bit),
        active_speed: port.speed as u8,
        link_layer: link_layer.0 as u8,
        flags: if port.needs_grh() { IBV_QPF_GRH_REQUIRED } else { 0 },
        ..Default::default()
    })
}

pub fn gid_entry(device: &Device, port: u8, index: usize) -> Result<ibv_gid_entry, Errno> {
    let slot = device.port(port).and_then(|port| port.gids.get(index)).ok_or(INVALID)?;
    let gid = slot.ok_or(Errno(libc::ENODATA))?;
    let gid_type = match gid.kind {
        GidType::Infiniband => ibv_gid_type::IBV_GID_TYPE_IB,
        GidType::RoceV1 => ibv_gid_type::IBV_GID_TYPE_ROCE_V1,
        GidType::RoceV2 => ibv_gid_type::IBV_GID_TYPE_ROCE_V2,
    };
    Ok(ibv_gid_entry {
        gid: ibv_gid { raw: gid.address.octets() },
        gid_index: index as u32,
        port_num: port.into(),
        gid_type: gid_type.0,
        ndev_ifindex: 0,
    })
}

/// The filled slots of every port.
pub fn gid_entries(device: &Device) -> Vec<ibv_gid_entry> {
    let of_port = |(number, port): (u8, &Port)| {
        (0..port.gids.len()).filter_map(move |index| gid_entry(device, number, index).ok())
    };
    (1..).zip(&device.ports).flat_map(of_port).collect()
}
