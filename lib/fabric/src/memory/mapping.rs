//! Pages from the kernel.

use super::MemoryKind;
use crate::{Error, ErrorKind, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

const HUGE_PAGE: usize = 2 << 20;

/// An `mmap`ed range, unmapped on drop.
pub(crate) struct Mapping {
    address: *mut u8,
    len: usize,
    kind: MemoryKind,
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
        };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let address =
            unsafe { mmap_anonymous(null_mut(), mapped, access, MapFlags::PRIVATE | flags) };
        let address = address.map_err(|errno| Self::refused(kind, len, errno))?;
        Ok(Self { address: address.cast(), len: mapped, kind })
    }

    pub(crate) fn shared(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let address = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, file, 0) };
        let kind = MemoryKind::Host;
        let address = address.map_err(|errno| Self::refused(kind, len, errno))?;
        Ok(Self { address: address.cast(), len, kind })
    }

    fn refused(kind: MemoryKind, len: usize, errno: rustix::io::Errno) -> Error {
        let remedy = match kind {
            MemoryKind::Host => {
                "Use smaller messages, or raise the job's memory limit (`ulimit -v`)"
            }
            MemoryKind::HugePages => {
                "Reserve some with `sysctl vm.nr_hugepages=N`, or do without them"
            }
        };
        Error::os(ErrorKind::Exhausted, format_args!("cannot map {len} bytes of {kind}"), errno)
            .advise(remedy)
    }

    pub(crate) fn kind(&self) -> MemoryKind {
        self.kind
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
        let _ = unsafe { munmap(self.address.cast(), self.len) };
    }
}
