//! `fabbench p2p` on libpsm2 and libfabric, and without them.

mod faults;
#[path = "../support/mod.rs"]
pub mod support;
mod transfers;

use std::process::Command;
use support::{Ended, FABBENCH, run};

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools");
const NEEDS_PSM2: &str = "libpsm2 and user namespaces";

/// Runs a script, in which `p2p` stands for `fabbench p2p`.
fn under(wrapper: &str, script: &str) -> Ended {
    let script = format!("p2p() {{ {FABBENCH:?} p2p \"$@\"; }}; {script}");
    run(Command::new(wrapper).args(["bash", "-c", &script]))
}

fn here(script: &str) -> Ended {
    under("env", script)
}

/// Where libpsm2 starts without an adapter, and `/dev/shm` is private.
fn on_placeholder(script: &str) -> Ended {
    under(&format!("{TOOLS}/with-psm2-placeholder"), script)
}

fn has_psm2() -> bool {
    on_placeholder("PATH=$PATH:/sbin ldconfig -p").output.stdout.contains("libpsm2.so.2")
}

fn has_libfabric() -> bool {
    here("PATH=$PATH:/sbin ldconfig -p").output.stdout.contains("libfabric.so.1")
}
