//! Ownership of libibverbs' objects, and its ways of failing.

use crate::{Error, ErrorKind};
use libc::c_int;
use std::any::Any;
use std::cell::RefCell;
use std::ptr::NonNull;
use std::{fmt, io, mem};

/// An object of the library, and everything that must outlive it: its parents, and buffers in flight.
pub(super) struct Handle<T> {
    raw: NonNull<T>,
    destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    kept: RefCell<Vec<Box<dyn Any>>>,
}

impl<T> Handle<T> {
    /// Takes the result of a verb that gives NULL and sets errno when it fails.
    ///
    /// # Safety
    /// `raw` must be null, or a new object that `destroy` ends.
    pub(super) unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: impl Any,
    ) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy: Some(destroy), kept: RefCell::new(vec![Box::new(parents)]) })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Ends the object now, to learn whether that worked.
    pub(super) fn close(mut self) -> io::Result<()> {
        self.end()
    }

    fn end(&mut self) -> io::Result<()> {
        let Some(destroy) = self.destroy.take() else { return Ok(()) };
        // SAFETY: this is the only call, and the object's children, which keep it alive, are gone.
        let outcome = status(unsafe { destroy(self.raw()) });
        // An object that lives on may still use what it kept.
        outcome.inspect_err(|_| mem::forget(self.kept.take()))
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// A [`Handle`] of any type.
pub(super) trait AnyHandle {
    /// Holds `value` until the object has been destroyed.
    fn keep(&self, value: Box<dyn Any>);
}

impl<T> AnyHandle for Handle<T> {
    fn keep(&self, value: Box<dyn Any>) {
        self.kept.borrow_mut().push(value);
    }
}

/// Reads the result of a verb that returns an error number, or -1 with errno set.
#[inline]
pub(super) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Refuses something that the device or transport lacks.
#[cold]
pub(super) fn unsupported(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
}

/// Refuses an argument.
#[cold]
pub(super) fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

/// Whether `fd` has something to read within `wait`.
pub(super) fn readable(fd: c_int, wait: std::time::Duration) -> bool {
    let mut watch = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let milliseconds = wait.as_millis().try_into().unwrap_or(c_int::MAX);
    // SAFETY: one valid entry. A negative descriptor is ignored.
    unsafe { libc::poll(&mut watch, 1, milliseconds) > 0 && watch.revents & libc::POLLIN != 0 }
}
