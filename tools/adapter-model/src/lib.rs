//! Runs tests on a strict model of a ConnectX adapter, beneath the real libibverbs and libmlx5. It
//! moves real data between processes and refuses what hardware refuses. See `docs/adapter-model.md`.
//!
//! To start a program on it:
//!
//! ```no_run
//! use fabbench_model::{Fabric, Fault, Host};
//!
//! let mut fabric = Fabric::new();
//! let node = fabric.add(Host::new("a").fault(Fault::FailAbove { bytes: 4096 }));
//! std::process::Command::new("fabbench").arg("p2p").envs(node.env()).status()?;
//! fabric.report().assert_clean();
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! To run the body of a test on it, use [`isolated`]. Everything here panics on failure, as tests want.
#![forbid(unsafe_code)]

mod fabric;
mod isolate;
mod report;
mod tree;

pub use fabbench_model_spec::{
    Device, Event, Fault, Gid, GidType, Gpu, Host, Kind, Link, LinkLayer, NcclFault, Port, Rule,
    Speed, Stage, UNROUTED,
};
pub use fabric::{Fabric, Node};
pub use isolate::isolated;
pub use report::Report;
