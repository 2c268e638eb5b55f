//! Fabrics for tests, on a machine with no RDMA hardware.
//!
//! [`Guests`] are QEMU machines on Debian kernels, joined by soft-RoCE or soft-iWARP. They are
//! emulated, so their timings say nothing about hardware. A [`Cluster`] is many hosts in network
//! namespaces that run natively, with sshd, shaped links and Slurm.
#![forbid(unsafe_code)]

mod cluster;
mod guests;
mod process;
mod scratch;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cluster::{Cluster, Rate};
pub use guests::{Driver, Guests, GuestsBuilder, Job, Kernel};
pub use process::{Output, shell_code};

/// The root of the checkout that this crate was built from.
pub fn workspace_root() -> &'static Path {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    crate_dir.ancestors().nth(2).unwrap_or(crate_dir)
}

/// Where `cargo xtask setup` keeps its Python environment.
pub fn python_environment() -> PathBuf {
    workspace_root().join("target/venv")
}

/// A Python interpreter that can `import hdrh` (PyPI's `hdrhistogram`), once one is set up.
pub fn python() -> Option<PathBuf> {
    let programs = python_environment().join("bin");
    // That package installs this script.
    programs.join("dump_hdrh").exists().then(|| programs.join("python"))
}

fn all_exist(paths: &[&str]) -> bool {
    paths.iter().all(|path| Path::new(path).exists())
}

/// Ignores poisoning: one test's panic must not take shared hosts from the others.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
