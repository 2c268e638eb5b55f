//! One rank's shared memory: its rings, then its buffers.

use super::ring::Ring;
use crate::memory::Mapping;
use crate::{Buffer, Error, ErrorKind, Result};
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::ProtFlags;
use rustix::process::{Resource, getrlimit};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

pub(super) struct Arena {
    mapping: Rc<Mapping>,
    used: usize,
}

impl Arena {
    /// Returns the arena and the file for peers to map.
    pub(super) fn new(links: usize, capacity: usize) -> Result<(Self, OwnedFd)> {
        let used = (links.max(1) * size_of::<Ring>()).next_multiple_of(rustix::param::page_size());
        let len = used.saturating_add(capacity);
        // Growing a file beyond this limit does not fail: it kills the process with SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64)
        {
            let cause =
                format!("{len} bytes of shared memory are above the file size limit of {limit}");
            return Err(Error::new(ErrorKind::Exhausted, cause).advise("Raise `ulimit -f`"));
        }
        let create = || {
            let file = memfd_create("fabbench", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, len as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok::<_, rustix::io::Errno>(file)
        };
        let file = create().map_err(|errno| {
            Error::os(
                ErrorKind::Exhausted,
                format_args!("cannot make {len} bytes of shared memory"),
                errno,
            )
            .advise("Check `ulimit -n`")
        })?;
        let mapping = Mapping::shared(file.as_fd(), len, ProtFlags::READ | ProtFlags::WRITE)?;
        Ok((Self { mapping: Rc::new(mapping), used }, file))
    }

    pub(super) fn mapping(&self) -> Rc<Mapping> {
        Rc::clone(&self.mapping)
    }

    pub(super) fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let (offset, free) = (self.used, self.mapping.len().saturating_sub(self.used));
        if len.max(1) > free {
            let cause = format_args!("{len} bytes do not fit in the {free} left of shared memory");
            return Err(
                Error::new(ErrorKind::Exhausted, cause).advise("Connect with a larger capacity")
            );
        }
        self.used += len.max(1).next_multiple_of(rustix::param::page_size());
        // SAFETY: the range is in bounds and handed out once, and peers map it read-only.
        Ok(unsafe { Buffer::within(self.mapping(), offset, len) })
    }
}

/// Maps a peer's arena, read-only.
pub(super) fn map_peer(file: &OwnedFd) -> Result<Mapping> {
    let unreadable =
        |errno| Error::os(ErrorKind::Connect, "cannot inspect a peer's shared memory", errno);
    // A file that could shrink would turn a read into SIGBUS.
    if !fcntl_get_seals(file).map_err(unreadable)?.contains(SealFlags::SHRINK) {
        return Err(Error::new(ErrorKind::Connect, "a peer's shared memory is not sealed"));
    }
    Mapping::shared(
        file.as_fd(),
        fstat(file).map_err(unreadable)?.st_size as usize,
        ProtFlags::READ,
    )
}
