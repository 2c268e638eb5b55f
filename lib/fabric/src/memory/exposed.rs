//! Memory that peers may read and write.

use super::{Buffer, MemoryKind, Owned, Region, Registration};
use crate::{Burst, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

/// How a peer names an [`Exposed`] buffer. Whoever has it can write there, so send it only to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    /// The address of the first byte, as the owner's adapter knows it.
    pub address: u64,
    /// The size in bytes.
    pub len: usize,
    /// The remote key.
    pub key: u64,
}

/// A buffer that is open to peers. It may change at any moment, so it gives copies, never slices.
///
/// ```compile_fail,E0608
/// # fn demo(exposed: fabbench_fabric::Exposed) -> u8 {
/// exposed[0]
/// # }
/// ```
/// ```compile_fail,E0382
/// # use fabbench_fabric::*;
/// # fn demo(transport: &mut impl Rma, buffer: Buffer) -> Result<u8> {
/// let exposed = transport.expose(buffer)?;
/// Ok(buffer[0]) // moved
/// # }
/// ```
pub struct Exposed {
    // Declared first, so that access ends before the region goes.
    access: RemoteAccess,
    region: Rc<Region>,
    remote: Remote,
}

struct RemoteAccess(Option<(Box<dyn Registration>, Rc<Region>)>);

impl RemoteAccess {
    fn end(&mut self) -> Result<()> {
        let Some((registration, region)) = self.0.take() else { return Ok(()) };
        registration.release().inspect_err(|_| region.leak())
    }
}

impl Drop for RemoteAccess {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl Exposed {
    /// `registration` must be the only one that grants remote access to `buffer`, which the caller
    /// must then drop.
    pub(crate) fn new(buffer: Owned, registration: Box<dyn Registration>, key: u64) -> Self {
        let region = Rc::clone(buffer.0);
        let remote = Remote { address: region.start as u64, len: region.len, key };
        Self { access: RemoteAccess(Some((registration, Rc::clone(&region)))), region, remote }
    }

    /// A part of an MPI window, which stays open to the peer for as long as the window lives.
    pub(crate) fn in_window(buffer: Buffer, offset: u64) -> Self {
        let mut exposed = Self::unregistered(buffer);
        exposed.remote.key = offset;
        exposed
    }

    /// A buffer that no adapter knows, for the tests of code that polls memory.
    #[doc(hidden)]
    pub fn unregistered(buffer: Buffer) -> Self {
        let remote = Remote { address: 0, len: buffer.0.len, key: 0 };
        Self { access: RemoteAccess(None), region: buffer.0, remote }
    }

    /// What a peer needs to reach this buffer.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// The kind of memory that holds the bytes.
    pub fn kind(&self) -> MemoryKind {
        self.region.mapping.kind()
    }

    /// Ends remote access and gives the buffer back. A GPU's memory is freed, which is an error.
    pub fn revoke(mut self) -> Result<Buffer> {
        self.access.end()?;
        if self.kind() == MemoryKind::Gpu {
            return Err(Error::new(ErrorKind::InvalidInput, "a GPU's memory gives no Buffer"));
        }
        if self.region.mapping.is_borrowed() {
            // No part of a window can be closed, so only a copy is safe from the peer.
            let mut copy = Buffer::new(self.region.len)?;
            return self.copy_out(0, &mut copy).map(|()| copy);
        }
        Ok(Buffer(self.region))
    }

    /// The byte at `offset`, with acquire ordering.
    ///
    /// # Panics
    /// If `offset` is out of bounds, or the buffer is on a GPU.
    #[inline]
    pub fn load(&self, offset: usize) -> u8 {
        assert!(offset < self.region.host_len);
        // SAFETY: in bounds, and this process reaches exposed memory by atomics alone.
        unsafe { AtomicU8::from_ptr(self.region.start.add(offset)) }.load(Ordering::Acquire)
    }

    /// Copies bytes out, from `offset`. A write that is under way may show in part.
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        if self.kind() == MemoryKind::Gpu {
            return self.region.copy_from_gpu(offset, into);
        }
        let (words, bytes) = self.cells(offset, into.len())?;
        let (head, tail) = into.split_at_mut(words.len() * 8);
        for (word, out) in words.iter().zip(head.as_chunks_mut().0) {
            *out = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        for (byte, out) in bytes.iter().zip(tail) {
            *out = byte.load(Ordering::Relaxed);
        }
        Ok(())
    }

    /// Copies bytes in, at `offset`.
    pub fn copy_in(&self, offset: usize, from: &[u8]) -> Result<()> {
        if self.kind() == MemoryKind::Gpu {
            return self.region.copy_to_gpu(offset, from);
        }
        let (words, bytes) = self.cells(offset, from.len())?;
        let (head, tail) = from.split_at(words.len() * 8);
        for (word, value) in words.iter().zip(head.as_chunks().0) {
            word.store(u64::from_ne_bytes(*value), Ordering::Relaxed);
        }
        for (byte, value) in bytes.iter().zip(tail) {
            byte.store(*value, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The range as whole words, if it starts on one, and the bytes left over.
    fn cells(&self, offset: usize, len: usize) -> Result<(&[AtomicU64], &[AtomicU8])> {
        Burst::of(len).at(offset).check(self.region.host_len)?;
        let start = self.region.start.wrapping_add(offset);
        // SAFETY: in bounds, and this process reaches exposed memory by atomics alone.
        let bytes = unsafe { std::slice::from_raw_parts(start.cast::<AtomicU8>(), len) };
        // SAFETY: any eight bytes are a valid word, and `Exposed` is confined to one thread, so
        // accesses of different widths never race with each other.
        Ok(match unsafe { bytes.align_to() } {
            ([], words, tail) => (words, tail),
            _ => (&[], bytes),
        })
    }
}
