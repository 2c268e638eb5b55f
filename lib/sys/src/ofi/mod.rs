//! libfabric. Beyond these few functions, every call goes through a table in the object it acts on.

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod types;

pub use types::*;

/// The capability of messages in a device's memory.
pub const FI_HMEM: u64 = 1 << 47;
/// The mode in which such memory must be registered.
pub const FI_MR_HMEM: u32 = 1 << 10;
pub const FI_HMEM_CUDA: libc::c_uint = 1;

/// The fields of [`fi_mr_attr`]. Later releases add more, which must be zero.
#[repr(C)]
pub struct MrAttributes {
    pub mr_iov: *const libc::iovec,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context: *mut libc::c_void,
    pub auth_key_size: usize,
    pub auth_key: *mut u8,
    pub iface: libc::c_uint,
    pub padding: u32,
    /// A union, whose member for CUDA is the first of these.
    pub device: [libc::c_int; 2],
    pub later: [u64; 8],
}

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
