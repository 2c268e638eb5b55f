//! The exported C functions.
//!
//! A pointer that the man page requires to be valid is taken as a reference, which has the same ABI.
//! Every C struct handed out is the first field of a [`Handle`], and comes back as one.

mod completion;
mod costless;
mod device;
mod memory;
mod post;
mod queue_pair;

use std::ffi::c_int;
use std::ptr;

use fabbench_model_spec::Device;

use crate::adapter::{Adapter, adapter, release};
use crate::world::Errno;

/// A C struct, and what the model keeps behind it.
#[repr(C)]
struct Handle<C, Extra = ()> {
    c: C,
    id: u32,
    home: Home,
    extra: Extra,
}

/// The context that an object belongs to.
#[derive(Clone, Copy)]
struct Home {
    context: u32,
    device: &'static Device,
}

impl<C, Extra> Handle<C, Extra> {
    /// The pointer by which the program knows this object.
    fn pointer(&self) -> *mut C {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// Hands the object to the program.
    fn publish(self, parents: Vec<u32>) -> *mut Self {
        let id = self.id;
        let handle = Box::into_raw(Box::new(self));
        adapter().adopt(id, handle.expose_provenance(), parents);
        handle
    }

    /// Frees the object, after `finish`, unless a rule forbids that.
    ///
    /// # Safety
    /// `handle` came from [`Handle::publish`], and the program does not use it after this succeeds.
    unsafe fn destroy(handle: *mut Self, finish: impl FnOnce(&mut Adapter, &Self)) -> c_int {
        // SAFETY: the handle is live until it is freed below.
        let object = unsafe { &*handle };
        let what = std::any::type_name::<C>().rsplit(':').next().unwrap_or_default();
        let released = release(object.id, what).map(|mut adapter| finish(&mut adapter, object));
        // SAFETY: `publish` made the box, and the adapter has just forgotten it.
        status(released.map(|()| drop(unsafe { Box::from_raw(handle) })))
    }
}

fn set_errno(Errno(code): Errno) {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = code };
}

/// The convention of most verbs: zero or a positive `errno`.
fn status(result: Result<(), Errno>) -> c_int {
    result.inspect_err(|&error| set_errno(error)).map_or_else(|Errno(code)| code, |()| 0)
}

/// The convention of the verbs that wait for events, and of the table queries.
fn zero_or_minus_one(result: Result<(), Errno>) -> c_int {
    -status(result).signum()
}

/// The convention of the verbs that create: null, with `errno` set.
fn or_null<T>(create: impl FnOnce() -> Result<*mut T, Errno>) -> *mut T {
    create().inspect_err(|&error| set_errno(error)).unwrap_or(ptr::null_mut())
}
