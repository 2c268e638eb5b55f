//! The completion queue, and the contexts by which it names posts.

use super::info::Library;
use super::objects::{Domain, Object, call};
use super::quirks;
use crate::foreign::text;
use crate::tagged::{Message, Posted, Slots};
use crate::{Error, ErrorKind, Result};
use fabbench_sys::ofi::*;
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

const BATCH: usize = 16;
const TRY_AGAIN: isize = -libc::EAGAIN as isize;

pub(super) struct Completions {
    library: Library,
    pub(super) queue: Object<fid_cq>,
    slots: Slots,
    /// Scratch space for the provider, one per slot, as the modes `FI_CONTEXT` and `FI_CONTEXT2` ask.
    contexts: Box<[UnsafeCell<fi_context2>]>,
    entries: [fi_cq_msg_entry; BATCH],
    unread: Range<usize>,
}

impl Completions {
    pub(super) fn open(domain: &Domain, size: usize) -> Result<Self> {
        let (library, raw) = (domain.offer.library(), domain.object.raw());
        let format = fi_cq_format::FI_CQ_FORMAT_MSG;
        let asked = quirks::completion_queue_size(domain.offer.core(), size);
        let mut attributes = fi_cq_attr { size: asked, format, ..Default::default() };
        // SAFETY: the domain is open.
        let queue = unsafe {
            Object::open(library, "fi_cq_open", |out| {
                call!((*raw).ops, cq_open(raw, &mut attributes, out, null_mut()))
            })
        }?;
        Ok(Self {
            library,
            queue,
            slots: Slots::new(size),
            contexts: (0..size).map(|_| UnsafeCell::default()).collect(),
            entries: Default::default(),
            unread: 0..0,
        })
    }

    /// Holds the message's buffer and makes `call`, which gets the context to post with.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        name: &str,
        message: &Message<'_>,
        is_receive: bool,
        call: impl FnOnce(*mut c_void) -> isize,
    ) -> Result<Posted> {
        let Some(slot) = self.slots.claim(message, is_receive) else { return Ok(Posted::Refused) };
        let code = call(self.contexts[slot].get().cast());
        if code != 0 {
            self.slots.abandon(slot);
        }
        self.outcome(name, code, Posted::Pending)
    }

    /// Reads the return value of a post.
    #[inline]
    pub(super) fn outcome(&self, name: &str, code: isize, success: Posted) -> Result<Posted> {
        match code {
            0 => Ok(success),
            TRY_AGAIN => Ok(Posted::Refused),
            _ => Err(self.library.failure(name, -code as c_int)),
        }
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<Option<u64>> {
        if self.unread.is_empty() {
            let (queue, entries) = (self.queue.raw(), self.entries.as_mut_ptr().cast());
            // SAFETY: the queue is open, and there is room for this many entries of its format.
            match unsafe { call!((*queue).ops, read(queue, entries, BATCH)) } {
                TRY_AGAIN => return Ok(None),
                count @ 0.. => self.unread = 0..count as usize,
                code => return Err(self.failure(-code as c_int)),
            }
        }
        let Some(entry) = self.unread.next().map(|at| self.entries[at]) else { return Ok(None) };
        self.slots.complete(self.slot(entry.op_context), entry.len).map(Some)
    }

    /// A foreign context gives a number out of range.
    #[inline]
    fn slot(&self, context: *mut c_void) -> usize {
        context.addr().wrapping_sub(self.contexts.as_ptr().addr()) / size_of::<fi_context2>()
    }

    #[cold]
    fn failure(&mut self, errno: c_int) -> Error {
        // The spare entry is room for the fields of newer releases.
        let (queue, mut entries) = (self.queue.raw(), [fi_cq_err_entry::default(); 2]);
        let room = entries.as_mut_ptr();
        // SAFETY: the queue is open, and the entry is zeroed, as the call requires.
        let read = || unsafe { call!((*queue).ops, readerr(queue, room, 0)) };
        if errno != FI_EAVAIL.0 as c_int || read() != 1 {
            return self.library.failure("fi_cq_read", errno);
        }
        let (entry, errno) = (entries[0], entries[0].err.abs());
        self.slots.abandon(self.slot(entry.op_context));
        // Not every provider fills in the lengths.
        if errno == FI_ETRUNC.0 as c_int {
            return Error::new(ErrorKind::Transfer, "a long message met a receive for fewer bytes");
        }
        let mut room = [0; 256];
        // SAFETY: the entry's data lasts until the next read, and the text is copied at once.
        let detail = unsafe {
            (*(*queue).ops).strerror.map(|explain| {
                text(explain(queue, entry.prov_errno, entry.err_data, room.as_mut_ptr(), 255))
            })
        };
        let detail = detail.filter(|_| entry.prov_errno != 0).map(|detail| format!(" ({detail})"));
        self.library.failure(&format!("a transfer{}", detail.unwrap_or_default()), errno)
    }

    /// Keeps the pending buffers and their contexts for ever.
    pub(super) fn leak(&mut self) {
        self.slots.leak();
        std::mem::forget(std::mem::take(&mut self.contexts));
    }
}
