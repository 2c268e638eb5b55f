use crate::check;
use fabbench_sys::rdmacm::*;
use fabbench_sys::verbs::*;
use std::mem::offset_of;

#[test]
fn verbs_layouts_match_the_header() {
    let mut claims = layouts! {
        "struct ibv_device" ibv_device { transport_type, name, ibdev_path }
        "struct ibv_context" ibv_context { device, ops, async_fd, abi_compat }
        "struct ibv_context_ops" ibv_context_ops { poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv }
        "struct ibv_device_attr" ibv_device_attr {
            fw_ver, max_qp_wr, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap, max_srq_wr, phys_port_cnt
        }
        "struct ibv_odp_caps" ibv_odp_caps { general_caps, per_transport_caps }
        "struct ibv_gid_entry" ibv_gid_entry { gid, gid_type, ndev_ifindex }
        "struct ibv_async_event" ibv_async_event { element, event_type }
        "struct ibv_mr" ibv_mr { addr, lkey, rkey }
        "struct ibv_comp_channel" ibv_comp_channel { fd }
        "struct ibv_cq" ibv_cq { context, cqe, async_events_completed }
        "struct ibv_srq" ibv_srq { context, events_completed }
        "struct ibv_srq_init_attr" ibv_srq_init_attr { attr }
        "struct ibv_qp" ibv_qp { context, qp_num, state, events_completed }
        "struct ibv_qp_init_attr" ibv_qp_init_attr { send_cq, srq, cap, qp_type, sq_sig_all }
        "struct ibv_qp_init_attr_ex" ibv_qp_init_attr_ex { cap, comp_mask, pd, send_ops_flags }
        "struct ibv_qp_attr" ibv_qp_attr {
            path_mtu, qkey, dest_qp_num, qp_access_flags, ah_attr, pkey_index, max_rd_atomic, port_num, rnr_retry
        }
        "struct ibv_ah_attr" ibv_ah_attr { grh, dlid, sl, is_global, port_num }
        "struct ibv_global_route" ibv_global_route { sgid_index, hop_limit, traffic_class }
        "struct ibv_sge" ibv_sge { addr, length, lkey }
        "struct ibv_send_wr" ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, wr }
        "struct ibv_recv_wr" ibv_recv_wr { wr_id, next, sg_list, num_sge }
        "struct ibv_wc" ibv_wc { wr_id, status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags }
    };
    // Newer releases grow these structures, at the far end from what is used here.
    let mut claim = |what: &str, value| claims.push((what.to_owned(), value));
    claim("offsetof(struct ibv_port_attr, flags)", offset_of!(ibv_port_attr, flags));
    claim(
        "offsetof(struct ibv_device_attr_ex, odp_caps)",
        offset_of!(ibv_device_attr_ex, odp_caps),
    );
    claim("offsetof(struct ibv_qp_ex, wr_id)", offset_of!(ibv_qp_ex, wr_id));
    claim("offsetof(struct ibv_qp_ex, wr_complete)", offset_of!(ibv_qp_ex, wr_complete));
    claim(
        "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, query_port)",
        offset_of!(verbs_context, context) - offset_of!(verbs_context, query_port),
    );
    claim("IBV_QPF_GRH_REQUIRED", IBV_QPF_GRH_REQUIRED.into());
    check(&["infiniband/verbs.h"], &claims);
}

#[test]
fn rdma_cm_layouts_match_the_header() {
    let mut claims = layouts! {
        "struct rdma_event_channel" rdma_event_channel { fd }
        "struct rdma_cm_id" rdma_cm_id { verbs, context, route, port_num }
        "struct rdma_conn_param" rdma_conn_param { private_data_len, responder_resources, srq, qp_num }
        "struct rdma_cm_event" rdma_cm_event { id, event, status, param }
    };
    claims.push(("RDMA_OPTION_ID".into(), RDMA_OPTION_ID as usize));
    claims.push(("RDMA_OPTION_ID_TOS".into(), RDMA_OPTION_ID_TOS as usize));
    check(&["rdma/rdma_cma.h"], &claims);
}

/// The 1.0 symbols of the same names take other structures.
#[test]
#[cfg(target_env = "gnu")]
fn the_table_holds_the_1_1_symbols() {
    let table = Verbs::load();
    fabbench_testkit::require!(table.is_ok(), "libibverbs");
    let table = table.unwrap();
    for (name, loaded) in [
        (c"ibv_get_device_list", table.ibv_get_device_list as usize),
        (c"ibv_open_device", table.ibv_open_device as usize),
        (c"ibv_reg_mr", table.ibv_reg_mr as usize),
        (c"ibv_create_qp", table.ibv_create_qp as usize),
        (c"ibv_modify_qp", table.ibv_modify_qp as usize),
    ] {
        // SAFETY: the strings end in NUL, and the library is loaded for good.
        let wanted = unsafe {
            let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
            libc::dlvsym(library, name.as_ptr(), c"IBVERBS_1.1".as_ptr())
        };
        assert_eq!(loaded, wanted as usize, "{name:?}");
    }
}
