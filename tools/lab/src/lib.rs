//! Fabrics for tests, on a machine with no RDMA hardware.
//!
//! [`Guests`] are QEMU machines on Debian kernels, joined by soft-RoCE. They are emulated, so
//! their timings say nothing about hardware.
#![forbid(unsafe_code)]

mod guests;
mod process;
mod scratch;

use std::path::Path;

pub use guests::{Guests, GuestsBuilder, Job, Kernel};
pub use process::Output;

/// The root of the checkout that this crate was built from.
pub fn workspace_root() -> &'static Path {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    crate_dir.ancestors().nth(2).unwrap_or(crate_dir)
}

fn all_exist(paths: &[&str]) -> bool {
    paths.iter().all(|path| Path::new(path).exists())
}
