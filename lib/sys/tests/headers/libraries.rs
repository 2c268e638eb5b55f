use crate::check;
use fabbench_sys::ofi::*;
use fabbench_sys::psm2::*;
use std::mem::offset_of;

#[test]
fn psm2_layouts_match_the_header() {
    let claims = layouts! {
        "struct psm2_ep_open_opts" psm2_ep_open_opts { timeout, unit, affinity, network_pkey, port, outsl }
        "struct psm2_mq_status" psm2_mq_status { msg_length, error_code, context }
        "struct psm2_mq_stats" psm2_mq_stats { rx_user_num, rx_sys_num, tx_eager_num, tx_rndv_num, tx_shm_num }
    };
    check(&["psm2.h", "psm2_mq.h"], &claims);
}

#[test]
fn libfabric_layouts_match_the_header() {
    let mut claims = layouts! {
        "struct fi_info" fi_info { caps, mode, addr_format, tx_attr, fabric_attr, nic }
        "struct fi_av_attr" fi_av_attr { type_, count }
        "struct fi_cq_attr" fi_cq_attr { size, format }
        "struct fi_cq_msg_entry" fi_cq_msg_entry { op_context, len }
        "struct fi_context2" fi_context2 {}
        "struct fid_mr" fid_mr { mem_desc }
    };
    // Newer releases grow these structures at the end.
    macro_rules! offsets {
        ($($type:ident . $field:ident),*) => {$(claims.push((
            format!("offsetof(struct {}, {})", stringify!($type), stringify!($field)),
            offset_of!($type, $field),
        ));)*};
    }
    offsets! {
        fi_tx_attr.inject_size, fi_tx_attr.size, fi_rx_attr.size, fi_ep_attr.max_msg_size,
        fi_domain_attr.data_progress, fi_domain_attr.mr_mode, fi_fabric_attr.prov_version,
        fi_cq_err_entry.olen, fi_cq_err_entry.err_data, fid_ep.cm, fid_ep.tagged, fid_domain.mr,
        fi_ops_tagged.send, fi_ops_tagged.inject, fi_ops_cq.strerror, fi_ops_domain.endpoint,
        fid_nic.link_attr, fi_device_attr.firmware, fi_link_attr.speed
    }
    macro_rules! mr_attributes {
        ($($field:ident),*) => {$(claims.push((
            format!("offsetof(struct fi_mr_attr, {})", stringify!($field)),
            offset_of!(MrAttributes, $field),
        ));)*};
    }
    mr_attributes!(mr_iov, iov_count, access, requested_key, auth_key, iface, device);
    claims.push(("FI_HMEM".into(), FI_HMEM as usize));
    claims.push(("FI_MR_HMEM".into(), FI_MR_HMEM as usize));
    claims.push(("FI_HMEM_CUDA".into(), FI_HMEM_CUDA as usize));
    claims.push(("FI_ADDR_UNSPEC + 1".into(), FI_ADDR_UNSPEC.wrapping_add(1) as usize));
    check(&["rdma/fi_tagged.h", "rdma/fi_cm.h"], &claims);
}
