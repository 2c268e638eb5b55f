//! What libfabric's error numbers and messages mean.

use crate::ErrorKind;
use std::ffi::c_int;

/// The class of an error, and the next step.
pub(super) fn meaning(errno: c_int) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match errno {
        libc::ENOMEM | libc::ENOSPC => {
            (Exhausted, "Raise `ulimit -l` for the ranks, and check that /dev/shm has room")
        }
        libc::EMFILE => (Exhausted, "Raise `ulimit -n` for the ranks"),
        libc::EPERM | libc::EACCES => {
            (Unavailable, "Check `ulimit -l`, and the permissions of the device and of /dev/shm")
        }
        libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ETIMEDOUT => {
            (Connect, "Check routes and firewalls, or name the network with --device")
        }
        libc::ECONNRESET | libc::ENOTCONN | libc::ECANCELED | libc::EPIPE => {
            (Transfer, "The peer has ended or the link has failed: run `fabbench doctor`")
        }
        _ => (Transfer, "FI_LOG_LEVEL=warn makes libfabric say more"),
    }
}

/// What it means if a rank that died or stalled wrote `stderr`, where libfabric or the libpsm2
/// beneath it had a part in that.
pub fn explain_output(stderr: &str) -> Option<&'static str> {
    let forked = stderr.contains("fork()") && stderr.contains("EFA");
    forked
        .then_some("libfabric's EFA provider aborts a process that forks: set FI_EFA_FORK_SAFE=1")
        .or_else(|| crate::psm2::explain_output(stderr))
}
