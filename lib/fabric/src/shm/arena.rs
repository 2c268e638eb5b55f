//! One rank's shared memory: its rings, then its buffers.

use super::ring::{Ring, Slot};
use crate::memory::Mapping;
use crate::{Buffer, Burst, Error, ErrorKind, Result};
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{MprotectFlags, ProtFlags, mprotect};
use rustix::process::{Resource, getrlimit};
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

/// Up to this many links, each has a ring of [`MAX_SLOTS`] and the peer's whole arena is readable.
const FEW_LINKS: usize = 16;
const MAX_SLOTS: usize = 256;
const MIN_SLOTS: usize = 16;
/// Past this many separate ranges of a peer's arena, all that lies between them is readable too.
const MAX_RANGES: usize = 8;

/// The slots in each ring of a rank with this many links.
fn slots_for(links: usize) -> usize {
    (FEW_LINKS * MAX_SLOTS / links.next_power_of_two()).clamp(MIN_SLOTS, MAX_SLOTS)
}

/// Where the ring of one of `links` lies in their arena.
fn ring_bytes(link: usize, links: usize) -> Range<usize> {
    let len = size_of::<Ring<[Slot; 0]>>() + slots_for(links) * size_of::<Slot>();
    link.saturating_mul(len)..link.saturating_add(1).saturating_mul(len)
}

fn ring_in(arena: &Mapping, link: usize, links: usize) -> *const Ring {
    let start = arena.address().wrapping_add(ring_bytes(link, links).start);
    std::ptr::slice_from_raw_parts(start.cast::<Slot>(), slots_for(links)) as *const Ring
}

pub(super) struct Arena {
    mapping: Rc<Mapping>,
    links: usize,
    used: usize,
}

impl Arena {
    /// Returns the arena and the file for peers to map.
    pub(super) fn new(links: usize, capacity: usize) -> Result<(Self, OwnedFd)> {
        let used =
            ring_bytes(links.max(1), links).start.next_multiple_of(rustix::param::page_size());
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
        Ok((Self { mapping: Rc::new(mapping), links, used }, file))
    }

    pub(super) fn mapping(&self) -> Rc<Mapping> {
        Rc::clone(&self.mapping)
    }

    pub(super) fn ring(&self, link: usize) -> *const Ring {
        assert!(link < self.links);
        ring_in(&self.mapping, link, self.links)
    }

    pub(super) fn has_few_links(&self) -> bool {
        self.links <= FEW_LINKS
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

/// A peer's arena as one link sees it. It is never writable.
///
/// With a page that is read, Linux maps up to 15 readable neighbours, and counts them in the reader's
/// resident size, which some schedulers sum and limit. So pages can be kept unreadable until needed.
pub(super) struct PeerArena {
    mapping: Mapping,
    /// The peer's ring for this link, which is readable.
    pub(super) ring: *const Ring,
    /// The other readable bytes.
    readable: RefCell<Vec<Range<usize>>>,
    /// The start and end of the one of those that was last used.
    current: Cell<(usize, usize)>,
}

impl PeerArena {
    /// `link` is the link's number among the peer's `links`. With `whole`, all is readable at once.
    pub(super) fn map(file: &OwnedFd, link: usize, links: usize, whole: bool) -> Result<Self> {
        let unreadable =
            |errno| Error::os(ErrorKind::Connect, "cannot inspect a peer's shared memory", errno);
        // A file that could shrink would turn a read into SIGBUS.
        if !fcntl_get_seals(file).map_err(unreadable)?.contains(SealFlags::SHRINK) {
            return Err(Error::new(ErrorKind::Connect, "a peer's shared memory is not sealed"));
        }
        let len = fstat(file).map_err(unreadable)?.st_size as usize;
        if links > len || ring_bytes(link, links).end > len {
            return Err(Error::new(
                ErrorKind::Connect,
                "a peer's ring lies outside its shared memory",
            ));
        }
        let mapping = Mapping::shared(file.as_fd(), len, ProtFlags::empty())?;
        let arena = Self {
            ring: ring_in(&mapping, link, links),
            mapping,
            readable: RefCell::new(Vec::with_capacity(MAX_RANGES)),
            current: Cell::default(),
        };
        arena.allow_reading(ring_bytes(link, links))?;
        if whole {
            arena.select(0, len)?;
        }
        Ok(arena)
    }

    /// The address of `len` readable bytes.
    #[inline]
    pub(super) fn source(&self, offset: usize, len: usize) -> Result<*const u8> {
        let (start, end) = self.current.get();
        if offset < start || offset.saturating_add(len) > end {
            self.select(offset, len)?;
        }
        Ok(self.mapping.address().wrapping_add(offset))
    }

    /// Makes the bytes current. That takes a system call only where a page fault follows anyway,
    /// which in a benchmark is during the warm-up.
    #[cold]
    fn select(&self, offset: usize, len: usize) -> Result<()> {
        Burst::of(len).at(offset).check(self.mapping.len())?;
        let (mut readable, mut wanted) = (self.readable.borrow_mut(), offset..offset + len);
        let known = readable.iter().find(|it| it.start <= wanted.start && wanted.end <= it.end);
        if let Some(range) = known {
            self.current.set((range.start, range.end));
            return Ok(());
        }
        let full = readable.len() == MAX_RANGES;
        for other in
            readable.extract_if(.., |it| full || (it.start <= offset + len && offset <= it.end))
        {
            wanted = wanted.start.min(other.start)..wanted.end.max(other.end);
        }
        let pages = self.allow_reading(wanted)?;
        self.current.set((pages.start, pages.end));
        readable.push(pages);
        Ok(())
    }

    /// Takes bytes of the arena, and returns all those that share their pages.
    fn allow_reading(&self, bytes: Range<usize>) -> Result<Range<usize>> {
        let page = rustix::param::page_size();
        let pages =
            bytes.start / page * page..bytes.end.next_multiple_of(page).min(self.mapping.len());
        let start = self.mapping.address().wrapping_add(pages.start);
        // SAFETY: the pages belong to the mapping, and no access to them is taken away.
        unsafe { mprotect(start.cast(), pages.len(), MprotectFlags::READ) }.map_err(|errno| {
            Error::os(ErrorKind::Exhausted, "cannot map a peer's shared memory", errno)
                .advise("Raise the sysctl vm.max_map_count, or use fewer ranks on this host")
        })?;
        Ok(pages)
    }
}
