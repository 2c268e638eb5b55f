//! Buffers in a GPU's memory.

use super::{Lent, Mapping, Owned, Region};
use crate::Result;
use crate::gpu::Gpu;
use std::fmt;
use std::rc::Rc;

/// Memory on a GPU. It starts zeroed. The CPU cannot reach it, so it gives copies, never slices.
///
/// ```compile_fail,E0608
/// # fn demo(buffer: fabbench_fabric::GpuBuffer) -> u8 {
/// buffer[0]
/// # }
/// ```
/// It cannot be opened for polling:
/// ```compile_fail,E0308
/// # use fabbench_fabric::*;
/// # fn demo(transport: &mut impl Rma, buffer: GpuBuffer) {
/// transport.expose_for_polling(buffer);
/// # }
/// ```
/// Nor can it be registered as host memory is, for queue pairs that copy small messages with the CPU:
/// ```compile_fail,E0308
/// # use fabbench_fabric::*;
/// # fn demo(transport: &mut impl Transport, mut buffer: GpuBuffer) {
/// transport.register(&mut buffer);
/// # }
/// ```
pub struct GpuBuffer(pub(super) Rc<Region>);

impl GpuBuffer {
    /// Allocates `len` bytes that no transport knows yet.
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        Ok(Self(Region::new(Rc::new(Mapping::on_gpu(gpu, len)?), 0, len)))
    }

    /// Makes the buffer one that can be posted. That too gives only copies.
    pub fn lend(self) -> Lent {
        Lent(self.0)
    }

    pub(crate) fn owned(&mut self) -> Owned<'_> {
        Owned(&mut self.0)
    }

    /// The size of the buffer in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the buffer has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies bytes in, at `offset`.
    pub fn copy_in(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.0.copy_to_gpu(offset, from)
    }

    /// Copies bytes out, from `offset`.
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.0.copy_from_gpu(offset, into)
    }
}

impl Region {
    pub(super) fn copy_to_gpu(&self, offset: usize, from: &[u8]) -> Result<()> {
        // SAFETY: the range is checked, and nothing makes a reference to a GPU's memory.
        self.on_gpu(offset, from.len(), |gpu, address| unsafe { gpu.0.copy_in(address, from) })
    }

    pub(super) fn copy_from_gpu(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: the range is checked, and nothing makes a reference to a GPU's memory.
        self.on_gpu(offset, into.len(), |gpu, address| unsafe { gpu.0.copy_out(address, into) })
    }

    fn on_gpu(
        &self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(&Gpu, u64) -> Result<()>,
    ) -> Result<()> {
        crate::Burst::of(len).at(offset).check(self.len)?;
        let gpu = self.mapping.gpu().expect("callers have checked the kind");
        if len == 0 { Ok(()) } else { copy(gpu, self.start as u64 + offset as u64) }
    }
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} bytes)", self.0.len)
    }
}
