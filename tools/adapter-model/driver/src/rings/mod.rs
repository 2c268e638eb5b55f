//! The queues that libmlx5 keeps in the program's memory, laid out as `<infiniband/mlx5dv.h>` says.
//! Their numbers are big-endian.

mod completion;
mod receive;
mod send;

use std::ptr;

pub use completion::{CompletionEntry, CompletionRing, SCATTER_BYTES};
use fabbench_sys::verbs::ibv_sge;
pub use receive::ReceiveRing;
pub use send::{Opcode, SendEntry, SendRing};

/// Work queue entries are made of these.
#[derive(Clone, Copy)]
struct Segment([u8; 16]);

impl Segment {
    #[inline]
    fn bytes<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    #[inline]
    fn u32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.bytes(at))
    }

    #[inline]
    fn u64(&self, at: usize) -> u64 {
        u64::from_be_bytes(self.bytes(at))
    }

    #[inline]
    fn scatter_entry(&self) -> ibv_sge {
        ibv_sge { length: self.u32(0), lkey: self.u32(4), addr: self.u64(8) }
    }
}

/// The address of a ring, or of a doorbell record.
#[derive(Clone, Copy)]
pub struct Memory(usize);

impl Memory {
    /// # Safety
    /// The address is one that libmlx5 gave in a command. The result is used only within the size
    /// that the command gave, and only until the object is destroyed.
    pub unsafe fn at(address: u64) -> Self {
        Self(address as usize)
    }

    #[inline]
    fn pointer<T>(self, index: usize) -> *mut T {
        ptr::with_exposed_provenance_mut::<T>(self.0).wrapping_add(index)
    }

    #[inline]
    fn segment(self, index: usize) -> Segment {
        // SAFETY: see `at`. libmlx5 leaves an entry alone once its doorbell has rung.
        unsafe { self.pointer::<Segment>(index).read() }
    }

    /// One counter of a doorbell record.
    #[inline]
    fn counter(self, index: usize) -> u32 {
        use std::sync::atomic::{AtomicU32, Ordering::Acquire};
        // SAFETY: see `at`. libmlx5 writes the aligned word with one store.
        u32::from_be(unsafe { AtomicU32::from_ptr(self.pointer(index)) }.load(Acquire))
    }
}
