//! Memory, and who may touch it.
//!
//! One region passes between three owners. Only a [`Buffer`] gives slices. A [`Lent`] buffer can be
//! posted, and an [`Exposed`] one can be written by peers. A [`GpuBuffer`] stands in the first one's
//! place for a GPU's memory, which no owner gives slices of.
//!
//! A transport holds a reference to a region for as long as a device may use it, so a region in
//! flight is neither reclaimed nor freed. Forgetting the transport leaks the region, which is safe.

mod exposed;
mod gpu;
mod kind;
mod mapping;

pub use exposed::{Exposed, Remote};
pub use gpu::GpuBuffer;
pub use kind::MemoryKind;
pub(crate) use mapping::Mapping;

use crate::gpu::Gpu;
use crate::{Burst, Error, ErrorKind, Result};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;
use std::{fmt, mem, slice};

/// A device's hold on a region.
pub(crate) trait Registration {
    /// Ends the device's access. After a failure the memory must never be reused.
    fn release(self: Box<Self>) -> Result<()>;
}

/// The most verbs ports that one rank uses at a time.
pub(crate) const MAX_PORTS: usize = 16;
/// Each port has a key for domains that take a GPU's memory, and one for the others.
pub(crate) const VERBS_KEYS: usize = 2 * MAX_PORTS;

/// What transports need to name a region in a post.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// The verbs local key for each port of a rank. The adapter itself refuses a key from another
    /// protection domain.
    pub(crate) verbs: [Option<u32>; VERBS_KEYS],
    /// On iWARP, the key for reads into the region, once there has been one.
    pub(crate) verbs_read_target: [Cell<Option<u32>>; VERBS_KEYS],
    /// The libfabric descriptor, after the domain that it belongs to.
    pub(crate) ofi: Option<(NonNull<c_void>, *mut c_void)>,
}

/// The bytes that a transport is asked to register.
#[derive(Clone, Copy)]
pub(crate) struct Extent<'a> {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) gpu: Option<&'a Gpu>,
}

/// A [`Buffer`] or a [`GpuBuffer`], as registration takes them.
pub(crate) struct Owned<'a>(&'a mut Rc<Region>);

struct Region {
    start: *mut u8,
    len: usize,
    /// The bytes that the CPU can reach: all of them or, on a GPU, none.
    host_len: usize,
    keys: Keys,
    registrations: RefCell<Vec<Box<dyn Registration>>>,
    mapping: Rc<Mapping>,
    /// Set when a peer may read the region at any later time, and on a GPU.
    never_reclaimed: Cell<bool>,
}

impl Region {
    fn new(mapping: Rc<Mapping>, offset: usize, len: usize) -> Rc<Self> {
        let on_gpu = mapping.gpu().is_some();
        Rc::new(Self {
            start: mapping.address().wrapping_add(offset),
            len,
            host_len: if on_gpu { 0 } else { len },
            keys: Keys::default(),
            registrations: RefCell::default(),
            mapping,
            never_reclaimed: Cell::new(on_gpu),
        })
    }

    /// A GPU's memory is registered in whole pages.
    fn extent(&self) -> Extent<'_> {
        let gpu = self.mapping.gpu();
        Extent { start: self.start, len: gpu.map_or(self.len, |_| self.mapping.len()), gpu }
    }

    fn leak(&self) {
        mem::forget(Rc::clone(&self.mapping));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        for registration in self.registrations.take() {
            if registration.release().is_err() {
                self.leak();
            }
        }
    }
}

/// Page-aligned memory that only its owner can touch. It starts zeroed and dereferences to bytes.
pub struct Buffer(Rc<Region>);

impl Buffer {
    /// Maps `len` bytes that no transport knows yet: see [`Transport::register`] and
    /// [`Rma::expose`].
    ///
    /// [`Transport::register`]: crate::Transport::register
    /// [`Rma::expose`]: crate::Rma::expose
    pub fn new(len: usize) -> Result<Self> {
        Self::with_kind(MemoryKind::Host, len)
    }

    /// The same, in a chosen kind of memory.
    pub fn with_kind(kind: MemoryKind, len: usize) -> Result<Self> {
        let mapping = Rc::new(Mapping::private(kind, len)?);
        // SAFETY: the mapping is new, writable and at least `len` long.
        Ok(unsafe { Self::within(mapping, 0, len) })
    }

    /// The kind of memory that holds the bytes.
    pub fn kind(&self) -> MemoryKind {
        self.0.mapping.kind()
    }

    /// # Safety
    /// The range must lie in `mapping`, be writable, and be written through this buffer alone.
    pub(crate) unsafe fn within(mapping: Rc<Mapping>, offset: usize, len: usize) -> Self {
        Self(Region::new(mapping, offset, len))
    }

    /// Gives up access to the bytes so that the buffer can be posted.
    ///
    /// ```compile_fail,E0382
    /// # fn demo(mut buffer: fabbench_fabric::Buffer) {
    /// let lent = buffer.lend();
    /// buffer[0] = 1; // moved
    /// # }
    /// ```
    /// ```compile_fail,E0505
    /// # fn demo(buffer: fabbench_fabric::Buffer) -> u8 {
    /// let bytes = &buffer[..];
    /// let lent = buffer.lend(); // still borrowed
    /// bytes[0]
    /// # }
    /// ```
    #[inline]
    pub fn lend(self) -> Lent {
        Lent(self.0)
    }

    pub(crate) fn owned(&mut self) -> Owned<'_> {
        Owned(&mut self.0)
    }
}

impl Owned<'_> {
    pub(crate) fn extent(&self) -> Extent<'_> {
        self.0.extent()
    }

    /// Ties a registration to the region, which releases it before unmapping.
    pub(crate) fn attach(self, registration: Box<dyn Registration>, set: impl FnOnce(&mut Keys)) {
        let region = Rc::get_mut(self.0).expect("a buffer is its region's only owner");
        set(&mut region.keys);
        region.registrations.get_mut().push(registration);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: a Buffer exists only while no post or peer can write its region.
        unsafe { slice::from_raw_parts(self.0.start, self.0.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: a Buffer exists only while no post or peer can use its region.
        unsafe { slice::from_raw_parts_mut(self.0.start, self.0.len) }
    }
}

/// A buffer that may be in flight, in any number of posts at once. It gives no access to its bytes.
///
/// ```compile_fail,E0608
/// # fn demo(lent: fabbench_fabric::Lent) -> u8 {
/// lent[0]
/// # }
/// ```
/// Dropping it early is safe: the memory stays registered until its last post completes.
pub struct Lent(Rc<Region>);

impl Lent {
    /// Takes the buffer back, unless a post that uses it has yet to be seen complete, or it is
    /// on a GPU.
    #[inline]
    pub fn reclaim(self) -> Result<Buffer, Self> {
        if self.in_flight() { Err(self) } else { Ok(Buffer(self.0)) }
    }

    /// Reclaims the bytes for the length of a borrow, during which nothing can be posted.
    ///
    /// ```compile_fail,E0502
    /// # use fabbench_fabric::*;
    /// # fn demo(transport: &mut impl Messaging, mut lent: Lent) -> Result<()> {
    /// let bytes = lent.borrow_back()?;
    /// transport.recv(0, &lent, Burst::of(1))?; // still borrowed
    /// bytes[0] = 1;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn borrow_back(&mut self) -> Result<&mut [u8]> {
        if self.in_flight() {
            return Err(self.out_of_reach());
        }
        // SAFETY: no post holds the region, and a new one would need to borrow `self`.
        Ok(unsafe { slice::from_raw_parts_mut(self.0.start, self.0.len) })
    }

    #[cold]
    fn out_of_reach(&self) -> Error {
        let on_gpu = self.is_idle_on_gpu();
        let why = if on_gpu { "on a GPU, and gives only copies" } else { "still in flight" };
        Error::new(ErrorKind::InvalidInput, format_args!("the buffer is {why}"))
    }

    /// Copies bytes in at `offset`, whatever the kind of memory, unless a post is in flight.
    pub fn copy_in(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        if self.is_idle_on_gpu() {
            return self.0.copy_to_gpu(offset, from);
        }
        Burst::of(from.len()).at(offset).check(self.len())?;
        self.borrow_back().map(|bytes| bytes[offset..][..from.len()].copy_from_slice(from))
    }

    /// Copies bytes out from `offset`, in the same way.
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        if self.is_idle_on_gpu() {
            return self.0.copy_from_gpu(offset, into);
        }
        Burst::of(into.len()).at(offset).check(self.len())?;
        if self.in_flight() {
            return Err(self.out_of_reach());
        }
        // SAFETY: in bounds, no post holds the region, and none can start during this call.
        into.copy_from_slice(unsafe {
            slice::from_raw_parts(self.0.start.add(offset), into.len())
        });
        Ok(())
    }

    fn is_idle_on_gpu(&self) -> bool {
        self.kind() == MemoryKind::Gpu && Rc::strong_count(&self.0) == 1
    }

    /// The kind of memory that holds the bytes.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.0.mapping.kind()
    }

    /// The bounds for a transport that copies with the CPU. On a GPU, no message fits them.
    #[inline]
    pub(crate) fn host_len(&self) -> usize {
        self.0.host_len
    }

    pub(crate) fn extent(&self) -> Extent<'_> {
        self.0.extent()
    }

    /// The size of the buffer in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the buffer has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    fn in_flight(&self) -> bool {
        Rc::strong_count(&self.0) > 1 || self.0.never_reclaimed.get()
    }

    /// Counts the buffer as in flight from now on, for a post whose end cannot be learned. Dropping
    /// it still unmaps it.
    pub(crate) fn forbid_reclaiming(&self) {
        self.0.never_reclaimed.set(true);
    }

    /// Ties one more registration to the region, which releases it before unmapping.
    pub(crate) fn attach(&self, registration: Box<dyn Registration>) {
        self.0.registrations.borrow_mut().push(registration);
    }

    /// The reference that a transport keeps until a post completes or the device is torn down.
    #[inline]
    pub(crate) fn hold(&self) -> Self {
        Self(Rc::clone(&self.0))
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.0.start
    }

    #[inline]
    pub(crate) fn keys(&self) -> &Keys {
        &self.0.keys
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.0.len)
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lent({} bytes)", self.0.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_buffer_cannot_be_touched_even_if_the_holder_is_forgotten() {
        let mut lent = Buffer::new(8).unwrap().lend();
        let hold = lent.hold();
        assert!(lent.borrow_back().is_err());
        drop(hold);
        assert_eq!(lent.borrow_back().unwrap(), [0; 8]);
        mem::forget(lent.hold());
        assert!(lent.reclaim().is_err());
    }

    #[test]
    fn memory_that_a_device_will_not_release_stays_mapped() {
        struct Stuck;
        impl Registration for Stuck {
            fn release(self: Box<Self>) -> Result<()> {
                Err(Error::new(ErrorKind::Transfer, "busy"))
            }
        }
        let mut buffer = Buffer::new(8).unwrap();
        let mapping = Rc::downgrade(&buffer.0.mapping);
        buffer.owned().attach(Box::new(Stuck), |_| ());
        drop(buffer);
        assert!(mapping.upgrade().is_some());
    }
}
