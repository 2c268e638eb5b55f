//! Input that is too large, damaged or old.

mod fuzzing;
mod limits;
mod old_runs;
#[path = "../support/mod.rs"]
pub mod support;

/// A run that version 0.1.0 saved, with its kernel command line shortened. Never rewrite it: users
/// have such runs.
const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/input/format-1");
