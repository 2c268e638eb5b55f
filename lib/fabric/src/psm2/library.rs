//! Starting libpsm2, which a process can do only once, and receiving its errors.

use super::{explain, hardware_fault, has_device_node};
use crate::foreign::text;
use crate::{Error, ErrorKind, Result};
use fabbench_sys::psm2::*;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

/// Whether a [`Library`] exists.
static CLAIMED: AtomicBool = AtomicBool::new(false);
/// The version of the interface, once `psm2_init` has succeeded.
static STARTED: Mutex<Option<(c_int, c_int)>> = Mutex::new(None);

thread_local! {
    /// The library's own message for its latest error. One number covers many causes.
    static LAST_MESSAGE: Cell<Option<String>> = const { Cell::new(None) };
}

/// The sole right to call the initialised library, which allows a process one endpoint at a time.
pub struct Library {
    pub(super) calls: &'static Psm2,
    version: (c_int, c_int),
}

impl Library {
    /// Loads and initialises libpsm2 on the first call. It is finalised as the process exits.
    ///
    /// Without a device node this fails at once: some releases would wait 15 s for one.
    pub fn init() -> Result<Self> {
        let root = Path::new("/");
        if !has_device_node(root)
            && let Some(obstacle) = hardware_fault(root)
        {
            return Err(obstacle);
        }
        Self::init_regardless()
    }

    /// The same, whatever the hardware: for diagnosis, in a process that has a deadline.
    pub fn init_regardless() -> Result<Self> {
        let calls = Psm2::load().map_err(|error| {
            Error::new(ErrorKind::Unavailable, format_args!("cannot load libpsm2: {error}"))
                .advise("Install libpsm2-2 (Debian, Ubuntu) or libpsm2 (RHEL, Rocky)")
        })?;
        if CLAIMED.swap(true, Ordering::Acquire) {
            return Err(Error::new(ErrorKind::Exhausted, "PSM2 is already in use in this process")
                .advise("Give each rank a process of its own"));
        }
        let mut this = Self { calls, version: (0, 0) };
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        this.version = started.map_or_else(|| this.start(), Ok)?;
        *started = Some(this.version);
        Ok(this)
    }

    /// The major and minor version of the library's interface.
    pub fn version(&self) -> (i32, i32) {
        self.version
    }

    /// How many adapters the library finds. Where there is none, 10.x releases take 15 s to say so.
    pub fn units(&self) -> Result<u32> {
        let mut units = 0;
        // SAFETY: the library is initialised.
        let code = unsafe { (self.calls.psm2_ep_num_devunits)(&mut units) };
        self.check("psm2_ep_num_devunits", code).map(|()| units)
    }

    fn start(&self) -> Result<(c_int, c_int)> {
        let (mut major, mut minor) = (PSM2_VERNO_MAJOR as c_int, PSM2_VERNO_MINOR as c_int);
        // SAFETY: a handler may be registered before `psm2_init`, and both pointers are live.
        let code = unsafe {
            (self.calls.psm2_error_register_handler)(null_mut(), Some(save_error_message));
            (self.calls.psm2_init)(&mut major, &mut minor)
        };
        self.check("psm2_init", code)?;
        // SAFETY: `finalize` is fit to run at exit.
        unsafe { libc::atexit(finalize) };
        Ok((major, minor))
    }

    #[inline]
    pub(super) fn check(&self, call: &str, code: psm2_error) -> Result<()> {
        if code == psm2_error::PSM2_OK { Ok(()) } else { Err(self.failure(call, code)) }
    }

    #[cold]
    fn failure(&self, call: &str, code: psm2_error) -> Error {
        let message = LAST_MESSAGE.take().unwrap_or_else(|| {
            // SAFETY: the library has a static text for any number.
            unsafe { text((self.calls.psm2_error_get_string)(code)) }
        });
        let (kind, remedy) = explain::meaning(code);
        let cause =
            format!("{call} failed with error {}: {}", code.0, message.trim_end_matches('.'));
        let suspect = kind == ErrorKind::Unavailable || call == "psm2_init";
        match suspect.then(|| hardware_fault(Path::new("/"))).flatten() {
            Some(obstacle) => {
                Error::new(obstacle.kind(), cause).advise(format!("Cause: {obstacle}"))
            }
            None => Error::new(kind, cause).advise(remedy),
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        CLAIMED.store(false, Ordering::Release);
    }
}

unsafe extern "C" fn save_error_message(
    _: psm2_ep_t,
    code: psm2_error,
    message: *const c_char,
    _: psm2_error_token_t,
) -> psm2_error {
    // SAFETY: the library passes a C string.
    let _ = LAST_MESSAGE.try_with(|kept| kept.set(Some(unsafe { text(message) })));
    code
}

/// Removes the files that the job's ranks share in `/dev/shm`.
extern "C" fn finalize() {
    if let (false, Ok(calls)) = (CLAIMED.swap(true, Ordering::Acquire), Psm2::load()) {
        // SAFETY: no `Library` exists, and none can be made from here on.
        unsafe { (calls.psm2_finalize)() };
    }
}
