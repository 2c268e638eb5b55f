//! Lets a test skip visibly when this machine lacks what it needs, and fuzzes parsers.
#![forbid(unsafe_code)]

mod fuzz;

pub use fuzz::fuzz;
use std::io::Write;

/// Says whether the calling test can run, and reports the skip if not.
///
/// # Panics
/// Under `CI`, where a skip would hide a missing check.
pub fn available(present: bool, what: &str) -> bool {
    if !present {
        assert!(std::env::var_os("CI").is_none(), "cannot be skipped in CI: needs {what}");
        report_skip(what);
    }
    present
}

/// Reports that the calling test is skipped for want of `what`.
pub fn report_skip(what: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    // One direct write: the harness hides `eprintln!`, and parallel tests would split the line.
    let _ = std::io::stderr().write_all(format!("SKIPPED {test}: needs {what}\n").as_bytes());
}

/// Like [`require!`], for what only a host with a GPU has. That may be skipped in CI too.
#[macro_export]
macro_rules! require_gpu {
    ($present:expr, $what:expr) => {
        if !$present {
            return $crate::report_skip($what);
        }
    };
}

/// Returns from the calling test, as skipped, unless the condition holds.
#[macro_export]
macro_rules! require {
    ($present:expr, $what:expr) => {
        if !$crate::available($present, $what) {
            return;
        }
    };
}
