//! libmlx5, for the one setting of ConnectX's queue pairs that libibverbs lacks.
#![allow(nonstandard_style)]

use crate::verbs::{ibv_context, ibv_device, ibv_qp, ibv_qp_init_attr_ex};

/// Only the fields that `comp_mask` names are read.
#[repr(C)]
#[derive(Default)]
pub struct mlx5dv_qp_init_attr {
    pub comp_mask: u64,
    pub create_flags: u32,
    pub dc_init_attr: [u64; 2],
    pub send_ops_flags: u64,
}

crate::load::constants! {
    MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1;
    MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 8;
}

crate::load::function_table! {
    /// The functions of libmlx5.
    Mlx5 from "libmlx5.so.1";
    required {
        fn mlx5dv_is_supported(*mut ibv_device) -> bool;
        fn mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
    }
    optional {}
}
