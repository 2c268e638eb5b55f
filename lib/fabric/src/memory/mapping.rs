//! Pages from the kernel.

use crate::{Error, ErrorKind, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

const HUGE_PAGE: usize = 2 << 20;

/// An `mmap`ed range, unmapped on drop.
pub(crate) struct Mapping {
    address: *mut u8,
    len: usize,
}

impl Mapping {
    pub(crate) fn private(len: usize) -> Result<Self> {
        Self::anonymous(len.max(1), MapFlags::empty()).map_err(|errno| Self::refused(len, errno))
    }

    pub(crate) fn huge(len: usize) -> Result<Self> {
        let rounded = len.max(1).checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
        Self::anonymous(rounded, MapFlags::HUGETLB | MapFlags::HUGE_2MB).map_err(|errno| {
            Error::os(
                ErrorKind::Exhausted,
                format_args!("cannot map {len} bytes of 2 MiB huge pages"),
                errno,
            )
            .advise("Reserve some with `sysctl vm.nr_hugepages=N`, or do without them")
        })
    }

    fn anonymous(len: usize, flags: MapFlags) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let address =
            unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE | flags) }?;
        Ok(Self { address: address.cast(), len })
    }

    pub(crate) fn shared(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let address = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, file, 0) };
        Ok(Self { address: address.map_err(|errno| Self::refused(len, errno))?.cast(), len })
    }

    fn refused(len: usize, errno: rustix::io::Errno) -> Error {
        Error::os(ErrorKind::Exhausted, format_args!("cannot map {len} bytes"), errno)
            .advise("Use smaller messages, or raise the job's memory limit (`ulimit -v`)")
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
