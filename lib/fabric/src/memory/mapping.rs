//! Pages from the kernel, or from a GPU's driver.

use super::MemoryKind;
use crate::gpu::Gpu;
use crate::{Error, ErrorKind, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use std::any::Any;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::rc::Rc;

const HUGE_PAGE: usize = 2 << 20;
/// A GPU maps this much at a time for an adapter. No host has larger ordinary pages.
const GPU_PAGE: usize = 64 << 10;

/// A range of whole pages, given back on drop.
pub(crate) struct Mapping {
    address: *mut u8,
    len: usize,
    kind: MemoryKind,
    /// The GPU that holds the range, and the start of the allocation there.
    gpu: Option<(Gpu, u64)>,
    /// What frees the range, if a library allocated it.
    owner: Option<Rc<dyn Any>>,
}

impl Mapping {
    /// At least `len` zeroed bytes, for this process alone.
    pub(crate) fn private(kind: MemoryKind, len: usize) -> Result<Self> {
        let (mapped, flags) = match kind {
            MemoryKind::Host => (len.max(1), MapFlags::empty()),
            MemoryKind::HugePages => (
                len.max(1).checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX),
                MapFlags::HUGETLB | MapFlags::HUGE_2MB,
            ),
            MemoryKind::Gpu => {
                return Err(Error::new(ErrorKind::InvalidInput, "a Buffer cannot be on a GPU")
                    .advise("Make a GpuBuffer"));
            }
        };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let address =
            unsafe { mmap_anonymous(null_mut(), mapped, access, MapFlags::PRIVATE | flags) };
        let address = address.map_err(|errno| Self::refused(kind, len, errno))?;
        Ok(Self { address: address.cast(), len: mapped, kind, gpu: None, owner: None })
    }

    /// At least `len` zeroed bytes on `gpu`.
    pub(crate) fn on_gpu(gpu: &Gpu, len: usize) -> Result<Self> {
        let len = len.clamp(1, isize::MAX as usize).next_multiple_of(GPU_PAGE);
        // The driver may start an allocation within a page.
        let start = gpu.0.allocate(len + GPU_PAGE)?;
        let address = start.next_multiple_of(GPU_PAGE as u64);
        let (kind, gpu_and_start) = (MemoryKind::Gpu, Some((gpu.clone(), start)));
        let mapping =
            Self { address: address as *mut u8, len, kind, gpu: gpu_and_start, owner: None };
        // SAFETY: the range lies in the new allocation.
        unsafe { gpu.0.zero(address, len) }.map(|()| mapping)
    }

    /// # Safety
    /// The range must be host memory that stays valid for as long as `owner` lives.
    pub(crate) unsafe fn borrowed(address: *mut u8, len: usize, owner: Rc<dyn Any>) -> Self {
        Self { address, len, kind: MemoryKind::Host, gpu: None, owner: Some(owner) }
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.owner.is_some()
    }

    pub(crate) fn shared(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let address = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, file, 0) };
        let kind = MemoryKind::Host;
        let address = address.map_err(|errno| Self::refused(kind, len, errno))?;
        Ok(Self { address: address.cast(), len, kind, gpu: None, owner: None })
    }

    fn refused(kind: MemoryKind, len: usize, errno: rustix::io::Errno) -> Error {
        let remedy = match kind {
            MemoryKind::HugePages => {
                "Reserve some with `sysctl vm.nr_hugepages=N`, or do without them"
            }
            _ => "Use smaller messages, or raise the job's memory limit (`ulimit -v`)",
        };
        Error::os(ErrorKind::Exhausted, format_args!("cannot map {len} bytes of {kind}"), errno)
            .advise(remedy)
    }

    #[inline]
    pub(crate) fn kind(&self) -> MemoryKind {
        self.kind
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref().map(|(gpu, _)| gpu)
    }

    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.address
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and every region inside it keeps this value alive.
        unsafe {
            match &self.gpu {
                Some((gpu, start)) => gpu.0.free(*start),
                None if self.is_borrowed() => {}
                None => drop(munmap(self.address.cast(), self.len)),
            }
        }
    }
}
