//! A linked list of work requests that is built once and posted again and again.

use fabbench_sys::verbs::ibv_sge;
use std::ptr::null_mut;

/// A work request and its only scatter entry.
#[repr(C)]
#[derive(Clone, Default)]
pub(super) struct Entry<W> {
    pub(super) request: W,
    pub(super) scatter: ibv_sge,
}

/// A list of `n` requests is the chain's last `n`, so no link ever changes.
pub(super) struct Chain<W>(Vec<Entry<W>>);

impl<W: Clone + Default> Chain<W> {
    /// `link` stores a request's successor and scatter entry in it.
    pub(super) fn new(len: usize, link: impl Fn(&mut W, *mut W, *mut ibv_sge)) -> Self {
        let mut chain = Self(vec![Entry::default(); len]);
        let mut next = null_mut();
        for count in 1..=len {
            let entry = chain.last(count as u64);
            // SAFETY: the entry is in the vector, which never grows.
            unsafe { link(&mut (*entry).request, next, &raw mut (*entry).scatter) };
            next = entry.cast();
        }
        chain
    }

    /// The first of the last `count` entries, which is valid if there are that many, and not none.
    #[inline]
    pub(super) fn last(&mut self, count: u64) -> *mut Entry<W> {
        self.0.as_mut_ptr().wrapping_add(self.0.len()).wrapping_sub(count as usize)
    }
}
