//! Memory, and who may touch it.
//!
//! One region passes between three owners. Only a [`Buffer`] gives slices. A [`Lent`] buffer can be
//! posted, and an [`Exposed`] one can be written by peers.
//!
//! A transport holds a reference to a region for as long as a device may use it, so a region in
//! flight is neither reclaimed nor freed. Forgetting the transport leaks the region, which is safe.

mod exposed;
mod kind;
mod mapping;

pub use exposed::{Exposed, Remote};
pub use kind::MemoryKind;
pub(crate) use mapping::Mapping;

use crate::{Error, ErrorKind, Result};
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

/// What transports need to name a region in a post.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// The verbs local key for each port of a rank. The adapter itself refuses a key from another
    /// protection domain.
    pub(crate) verbs: [Option<u32>; MAX_PORTS],
    /// On iWARP, the key for reads into the region, once there has been one.
    pub(crate) verbs_read_target: [Cell<Option<u32>>; MAX_PORTS],
    /// The libfabric descriptor, after the domain that it belongs to.
    pub(crate) ofi: Option<(NonNull<c_void>, *mut c_void)>,
}

struct Region {
    start: *mut u8,
    len: usize,
    keys: Keys,
    registrations: RefCell<Vec<Box<dyn Registration>>>,
    mapping: Rc<Mapping>,
    /// Set when a peer may read the region at any later time.
    never_reclaimed: Cell<bool>,
}

impl Region {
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
        let start = mapping.address().wrapping_add(offset);
        Self(Rc::new(Region {
            start,
            len,
            keys: Keys::default(),
            registrations: RefCell::default(),
            mapping,
            never_reclaimed: Cell::new(false),
        }))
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

    /// Ties a registration to the region, which releases it before unmapping.
    pub(crate) fn attach(
        &mut self,
        registration: Box<dyn Registration>,
        set: impl FnOnce(&mut Keys),
    ) {
        let region = Rc::get_mut(&mut self.0).expect("a Buffer is its region's only owner");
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
    /// Takes the buffer back, unless a post that uses it has yet to be seen complete.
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
            return Err(Error::new(ErrorKind::InvalidInput, "the buffer is still in flight"));
        }
        // SAFETY: no post holds the region, and a new one would need to borrow `self`.
        Ok(unsafe { slice::from_raw_parts_mut(self.0.start, self.0.len) })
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
        buffer.attach(Box::new(Stuck), |_| ());
        drop(buffer);
        assert!(mapping.upgrade().is_some());
    }
}
