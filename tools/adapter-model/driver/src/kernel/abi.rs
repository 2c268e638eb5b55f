//! The commands and replies of `<rdma/ib_user_verbs.h>` and `<rdma/mlx5-abi.h>`, under the same
//! field names. Each ends with the last field that the model uses. A command that has a reply
//! starts with the reply's address, which is left out here.

use fabbench_sys::verbs::*;

/// Declares C structs of plain numbers.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Default)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structs! {
    Header { command: u32, in_words: u16, out_words: u16 }
    IoctlHeader { length: u16, object_id: u16, method_id: u16, num_attrs: u16, reserved: [u64; 2] }
    IoctlAttribute { attr_id: u16, len: u16, flags: u16, attr_data: u16, data: u64 }

    ContextReply {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, flow_action_flags: u16, comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, eth_min_inline: u8,
        clock_info_versions: u8, hca_core_clock_offset: u64, log_uar_size: u32,
        num_uars_per_page: u32, num_dyn_bfregs: u32, dump_fill_mkey: u32,
    }
    DeviceReply {
        fw_ver: u64, node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, unused: [u32; 8],
        max_ah: u32, max_fmr: u32, max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32,
        max_srq_sge: u32, max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8, reserved: u32,
    }
    PortReply {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8,
        init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, reserved: u8,
    }

    RegisterMemory { start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32 }
    CreateAddress {
        user_handle: u64, pd_handle: u32, reserved: u32, dgid: [u8; 16], flow_label: u32,
        sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved_too: u8, dlid: u16, sl: u8,
        src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    AddressReply { ah_handle: u32, response_length: u32, dmac: [u8; 6], reserved: u16 }

    CreateCompletionQueue {
        user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, reserved: u32,
        buf_addr: u64, db_addr: u64, cqe_size: u32,
    }
    CreateSharedQueue {
        user_handle: u64, pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32,
        buf_addr: u64, db_addr: u64,
    }
    ModifySharedQueue { srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32 }

    CreatePair {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, cap: ibv_qp_cap, sq_sig_all: u8, qp_type: u8, is_srq: u8, reserved: u8,
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32,
    }
    CreatePairReply { qp_handle: u32, qpn: u32, cap: ibv_qp_cap, reserved: u32, bfreg_index: u32 }
    Path {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    // The attributes in the middle of the next two, in which they agree.
    Connection {
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        pkey_index: u16, alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        path_mig_state: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
    }
    ModifyPair { dest: Path, alt_dest: Path, qp_handle: u32, attr_mask: u32, connection: Connection }
    QueryPairReply { dest: Path, alt_dest: Path, cap: ibv_qp_cap, connection: Connection }
}

/// Builds a struct from the fields of the same names in another, and then from the fields given.
macro_rules! convert {
    ($to:ident from $from:expr; $($same:ident)*; $($field:ident: $value:expr),*) => {
        $to { $($same: $from.$same,)* $($field: $value,)* ..Default::default() }
    };
}

macro_rules! address_from {
    ($from:expr) => {
        convert!(ibv_ah_attr from $from; dlid sl is_global port_num; grh: ibv_global_route {
            dgid: ibv_gid { raw: $from.dgid },
            flow_label: $from.flow_label,
            sgid_index: $from.sgid_index,
            hop_limit: $from.hop_limit,
            traffic_class: $from.traffic_class,
        })
    };
}

impl CreateAddress {
    pub fn address(&self) -> ibv_ah_attr {
        address_from!(self)
    }
}

impl ModifyPair {
    pub fn attributes(&self) -> ibv_qp_attr {
        convert!(ibv_qp_attr from self.connection;
            qkey rq_psn sq_psn dest_qp_num qp_access_flags pkey_index max_rd_atomic
            max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry;
            qp_state: ibv_qp_state(self.connection.qp_state.into()),
            path_mtu: ibv_mtu(self.connection.path_mtu.into()),
            ah_attr: address_from!(self.dest))
    }
}

impl QueryPairReply {
    pub fn of(attr: &ibv_qp_attr) -> Self {
        let (grh, state) = (&attr.ah_attr.grh, attr.qp_state.0 as u8);
        let dest = convert!(Path from attr.ah_attr; dlid sl is_global port_num;
            dgid: crate::endpoint::gid_address(&grh.dgid).octets(), flow_label: grh.flow_label,
            sgid_index: grh.sgid_index, hop_limit: grh.hop_limit, traffic_class: grh.traffic_class);
        let connection = convert!(Connection from attr;
            qkey rq_psn sq_psn dest_qp_num qp_access_flags pkey_index max_rd_atomic
            max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry;
            qp_state: state, cur_qp_state: state, path_mtu: attr.path_mtu.0 as u8);
        Self { dest, alt_dest: Path::default(), cap: attr.cap, connection }
    }
}
