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
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        assert!(std::env::var_os("CI").is_none(), "{test} cannot be skipped in CI: needs {what}");
        // One direct write: the harness hides `eprintln!`, and parallel tests would split the line.
        let _ = std::io::stderr().write_all(format!("SKIPPED {test}: needs {what}\n").as_bytes());
    }
    present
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
