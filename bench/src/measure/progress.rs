//! How a timed loop shows that it is alive.

use fabbench_fabric::{Error, ErrorKind, Result};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// A counter that changes whenever a rank completes something.
///
/// Timed loops check no deadline. They only store here, and the launcher judges.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Progress {
    count: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    pub fn get(&self) -> u64 {
        self.count.load(Relaxed)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.count.store(value, Relaxed);
    }

    pub fn advance(&self) {
        self.set(self.get().wrapping_add(1));
    }

    pub fn set_cancelled(&self, cancelled: bool) {
        self.cancelled.store(cancelled, Relaxed);
    }

    /// Fails once the launcher has cancelled the request. Every long wait calls this.
    pub fn check_cancelled(&self) -> Result<()> {
        match self.cancelled.load(Relaxed) {
            true => Err(Error::new(ErrorKind::Cancelled, "the test was cancelled")),
            false => Ok(()),
        }
    }
}
