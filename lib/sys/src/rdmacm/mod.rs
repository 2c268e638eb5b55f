//! librdmacm, which connects queue pairs by IP address.

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod types;

pub use types::*;

use crate::load::function_table;
use crate::verbs::ibv_qp_attr;
use libc::{c_char, c_int, c_void, sockaddr};

/// The level of [`RDMA_OPTION_ID_TOS`].
pub const RDMA_OPTION_ID: c_int = 0;
/// The option that sets a connection's type of service, one byte long.
pub const RDMA_OPTION_ID_TOS: c_int = 0;

function_table! {
    /// The exported functions of librdmacm.
    RdmaCm from "librdmacm.so.1";
    required {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
        fn rdma_get_src_port(*mut rdma_cm_id) -> u16;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        fn rdma_event_str(rdma_cm_event_type) -> *const c_char;
    }
    optional {
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        fn rdma_establish(*mut rdma_cm_id) -> c_int;
    }
}
