//! libfabric's objects, each closed before those that it was opened from.

use super::info::{Library, Offer};
use super::quirks;
use crate::gpu::{Api, GpuId};
use crate::memory::{Extent, Owned, Registration};
use crate::{Error, ErrorKind, Result};
use fabbench_sys::ofi::*;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

/// Calls a function in one of an object's tables, as the header's inline functions do.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match (*$table).$function {
            Some(function) => function($($argument),*),
            None => -libc::ENOSYS as _,
        }
    };
}
pub(super) use call;

/// An open object. `T` starts with a `fid`, as all of libfabric's do.
pub(super) struct Object<T>(*mut T);

impl<T> Object<T> {
    /// # Safety
    /// On success `open` must store a new object.
    pub(super) unsafe fn open(
        library: Library,
        name: &str,
        open: impl FnOnce(&mut *mut T) -> c_int,
    ) -> Result<Self> {
        let mut object = null_mut();
        library.check(name, open(&mut object)).map(|()| Self(object))
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.0
    }

    pub(super) fn bind<U>(&self, library: Library, other: &Object<U>, flags: u32) -> Result<()> {
        let fid = self.0.cast::<fid>();
        // SAFETY: both objects are open.
        let code = unsafe { call!((*fid).ops, bind(fid, other.0.cast(), flags.into())) };
        library.check("fi_bind", code)
    }

    pub(super) fn enable(&self, library: Library) -> Result<()> {
        let fid = self.0.cast::<fid>();
        // SAFETY: the object is open, and this command takes no argument.
        let code = unsafe { call!((*fid).ops, control(fid, FI_ENABLE.0 as c_int, null_mut())) };
        library.check("fi_enable", code)
    }

    /// Closes the object ahead of its drop, and says whether the library let go of it.
    ///
    /// # Safety
    /// Nothing but the drop may follow.
    pub(super) unsafe fn close(&mut self) -> bool {
        let fid = std::mem::replace(&mut self.0, null_mut()).cast::<fid>();
        // SAFETY: the object is open until now.
        fid.is_null() || unsafe { call!((*fid).ops, close(fid)) } == 0
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this is the drop.
        unsafe { self.close() };
    }
}

/// A provider opened on one device. Registered buffers keep it open.
pub(super) struct Domain {
    pub(super) object: Object<fid_domain>,
    _fabric: Object<fid_fabric>,
    pub(super) offer: Offer,
    /// Providers that do not choose keys need a new one for each region.
    next_key: Cell<u64>,
}

struct Region {
    object: Object<fid_mr>,
    _domain: Rc<Domain>,
}

impl Domain {
    pub(super) fn open(offer: Offer) -> Result<Rc<Self>> {
        let (library, info) = (offer.library(), offer.raw());
        // SAFETY: the offer is a match, and outlives both objects.
        let (fabric, object) = unsafe {
            let fabric = Object::open(library, "fi_fabric", |out| {
                (library.calls.fi_fabric)((*info).fabric_attr, out, null_mut())
            })?;
            let raw: *mut fid_fabric = fabric.raw();
            let domain = Object::open(library, "fi_domain", |out| {
                call!((*raw).ops, domain(raw, info, out, null_mut()))
            })
            .map_err(|error| quirks::explain_domain_error(offer.core(), error))?;
            (fabric, domain)
        };
        Ok(Rc::new(Self { object, _fabric: fabric, offer, next_key: Cell::new(0) }))
    }

    /// Tells this domain's descriptors from another's.
    #[inline]
    pub(super) fn identity(&self) -> NonNull<c_void> {
        NonNull::from(self).cast()
    }

    pub(super) fn register(self: &Rc<Self>, buffer: Owned, ep: &Object<fid_ep>) -> Result<()> {
        let (library, raw) = (self.offer.library(), self.object.raw());
        let Extent { start, len, gpu } = buffer.extent();
        // Even an empty buffer has a page behind it.
        let (start, len) = (start.cast(), len.max(1));
        let (access, key) = (u64::from(FI_SEND | FI_RECV), self.next_key.get());
        self.next_key.set(key + 1);
        // SAFETY: the domain is open, and the buffer closes the region before it is unmapped.
        let object = unsafe {
            Object::open(library, &format!("fi_mr_reg of {len} bytes"), |out| {
                let Some(GpuId { api: Api::Cuda, ordinal }) = gpu.map(|gpu| gpu.info().id) else {
                    return call!(
                        (*raw).mr,
                        reg(raw.cast(), start, len, access, 0, key, 0, out, null_mut())
                    );
                };
                let range = libc::iovec { iov_base: start, iov_len: len };
                let attributes = MrAttributes {
                    mr_iov: &range,
                    iov_count: 1,
                    access,
                    requested_key: key,
                    iface: FI_HMEM_CUDA,
                    device: [ordinal as c_int, 0],
                    ..std::mem::zeroed()
                };
                call!((*raw).mr, regattr(raw.cast(), (&raw const attributes).cast(), 0, out))
            })
        }?;
        if self.offer.rules().mr_mode & FI_MR_ENDPOINT != 0 {
            object.bind(library, ep, 0)?;
            object.enable(library)?;
        }
        // SAFETY: the region is open.
        let descriptor = unsafe { (*object.raw()).mem_desc };
        let region = Box::new(Region { object, _domain: Rc::clone(self) });
        buffer.attach(region, |keys| keys.ofi = Some((self.identity(), descriptor)));
        Ok(())
    }
}

impl Registration for Region {
    fn release(mut self: Box<Self>) -> Result<()> {
        // SAFETY: the region is dropped next.
        let closed = unsafe { self.object.close() };
        closed.then_some(()).ok_or_else(|| Error::new(ErrorKind::Transfer, "fi_close failed"))
    }
}
