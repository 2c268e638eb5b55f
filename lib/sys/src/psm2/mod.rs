//! libpsm2, the library of Omni-Path.

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod types;

pub use types::*;

use libc::{c_char, c_int, c_void};

crate::load::function_table! {
    /// The functions of libpsm2, all of which every release since 10.2 has.
    ///
    /// Loading takes at least 100 ms, since the library times its clock.
    Psm2 from "libpsm2.so.2";
    required {
        fn psm2_init(*mut c_int, *mut c_int) -> psm2_error;
        fn psm2_finalize() -> psm2_error;
        fn psm2_error_register_handler(psm2_ep_t, psm2_ep_errhandler_t) -> psm2_error;
        fn psm2_error_get_string(psm2_error) -> *const c_char;
        fn psm2_ep_num_devunits(*mut u32) -> psm2_error;
        fn psm2_ep_open_opts_get_defaults(*mut psm2_ep_open_opts) -> psm2_error;
        fn psm2_ep_open(*const u8, *const psm2_ep_open_opts, *mut psm2_ep_t, *mut psm2_epid_t) -> psm2_error;
        fn psm2_ep_connect(
            psm2_ep_t, c_int, *const psm2_epid_t, *const c_int, *mut psm2_error, *mut psm2_epaddr_t, i64,
        ) -> psm2_error;
        fn psm2_ep_close(psm2_ep_t, c_int, i64) -> psm2_error;
        fn psm2_mq_init(psm2_ep_t, u64, *const psm2_optkey, c_int, *mut psm2_mq_t) -> psm2_error;
        fn psm2_mq_finalize(psm2_mq_t) -> psm2_error;
        fn psm2_mq_getopt(psm2_mq_t, c_int, *mut c_void) -> psm2_error;
        fn psm2_mq_send(psm2_mq_t, psm2_epaddr_t, u32, u64, *const c_void, u32) -> psm2_error;
        fn psm2_mq_isend(
            psm2_mq_t, psm2_epaddr_t, u32, u64, *const c_void, u32, *mut c_void, *mut psm2_mq_req_t,
        ) -> psm2_error;
        fn psm2_mq_irecv(
            psm2_mq_t, u64, u64, u32, *mut c_void, u32, *mut c_void, *mut psm2_mq_req_t,
        ) -> psm2_error;
        fn psm2_mq_ipeek(psm2_mq_t, *mut psm2_mq_req_t, *mut psm2_mq_status) -> psm2_error;
        fn psm2_mq_test(*mut psm2_mq_req_t, *mut psm2_mq_status) -> psm2_error;
        fn psm2_mq_get_stats(psm2_mq_t, *mut psm2_mq_stats);
    }
    optional {}
}
