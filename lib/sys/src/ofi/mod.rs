//! libfabric. Beyond these few functions, every call goes through a table in the object it acts on.

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod types;

pub use types::*;

use libc::{c_char, c_int, c_void};

/// Stands for any peer. The header gives it as a cast, which bindgen skips.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

crate::load::function_table! {
    /// The functions that libfabric exports. Releases 1.x and 2.x share the file name.
    Ofi from "libfabric.so.1";
    required {
        fn fi_version() -> u32;
        fn fi_strerror(c_int) -> *const c_char;
        fn fi_getinfo(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
        fn fi_dupinfo(*const fi_info) -> *mut fi_info;
        fn fi_freeinfo(*mut fi_info);
        fn fi_fabric(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
    }
    optional {}
}
