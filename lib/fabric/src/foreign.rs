//! Loads libraries that only other programs use, so that a diagnosis can see how they behave.
//!
//! They may stall or crash: load them in a process of their own, with a deadline.

use crate::{Error, ErrorKind, Result};
use fabbench_inventory::Stack;
use fabbench_sys::Library;
use std::ffi::{CStr, c_char};

/// A system library, which stays loaded for the life of the process.
pub struct Foreign(&'static Library);

impl Foreign {
    /// Loads one of the known fabric libraries. It takes no path, since loading runs a library's code.
    ///
    /// ```compile_fail,E0308
    /// fabbench_fabric::foreign::Foreign::load("./any.so");
    /// ```
    pub fn load(stack: Stack) -> Result<Self> {
        // SAFETY: these are system libraries, whose initialisers have no preconditions.
        let library = unsafe { fabbench_sys::open(stack.soname()) };
        library.map(Self).map_err(|error| Error::new(ErrorKind::Unavailable, error))
    }

    /// UCX's release, if this is UCX.
    pub fn ucx_version(&self) -> Option<String> {
        // SAFETY: the signature is that of UCX's header, and the result is a static C string.
        unsafe {
            let version: unsafe extern "C" fn() -> *const c_char =
                *self.0.get("ucp_get_version_string").ok()?;
            Some(text(version().as_ref()?))
        }
    }
}

/// Copies a C string; null gives an empty one.
///
/// # Safety
/// `string` must be null or end in NUL.
pub(crate) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().trim().to_owned()
}
