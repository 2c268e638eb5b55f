//! The two ends of the protocol: the launcher's event loop, and a rank's link to it.
//!
//! Control travels on the launcher's own connections, never on the fabric under test.

mod fault;
mod launcher;
mod rank;
mod watchdog;

pub use fault::{Fault, FaultKind};
pub use launcher::{Launcher, OnFault, Replies, Requests, each};
pub use rank::{Rank, Task, out_of_step};
pub use watchdog::Phase;

/// How often idle ranks hear that the launcher is still there.
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(60);
