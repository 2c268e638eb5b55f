//! `fabbench p2p` on libpsm2 and libfabric, and without them.

mod faults;
#[path = "../support/mod.rs"]
pub mod support;
mod transfers;

use std::process::Command;
use support::{Ended, FABBENCH, has_library, has_psm2, placeholder, run};

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/test-support/psm2");
const NEEDS_PSM2: &str = "libpsm2 and user namespaces";

/// Runs a script, in which `p2p` stands for `fabbench p2p`.
fn under(mut wrapper: Command, script: &str) -> Ended {
    let script = format!("p2p() {{ {FABBENCH:?} p2p \"$@\"; }}; {script}");
    run(wrapper.args(["bash", "-c", &script]))
}

fn here(script: &str) -> Ended {
    under(Command::new("env"), script)
}

fn on_placeholder(script: &str) -> Ended {
    under(placeholder(), script)
}

fn has_libfabric() -> bool {
    has_library("libfabric.so.1")
}
