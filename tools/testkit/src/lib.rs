//! Lets a test skip visibly when this machine lacks what it needs.
#![forbid(unsafe_code)]

use std::io::Write;

/// Says whether the calling test can run, and reports the skip if not.
///
/// # Panics
/// Under `CI`, where a skip would hide a missing check.
pub fn available(present: bool, what: &str) -> bool {
    if !present {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        assert!(std::env::var_os("CI").is_none(), "{test} cannot be skipped in CI: needs {what}");
        // Written directly, since the test harness hides `eprintln!` in a passing test.
        let _ = writeln!(std::io::stderr(), "SKIPPED {test}: needs {what}");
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
