//! Development commands. Each is a module with its `Args` and a `run` that gives the exit status.
#![forbid(unsafe_code)]

mod cluster;
mod lab;
mod licences;
mod lints;
mod package;
mod pypi;
mod setup;
mod shell;
mod summary;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Development commands for fabbench
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, then run every check and test
    Test(test::Args),
    /// Install what the tests need: Debian packages, a Python environment and the lab's kernels
    Setup,
    /// Build a tarball and a .deb in target/dist, and run each
    Package(package::Args),
    /// Run a command on guest a of QEMU guests joined by soft-RoCE or soft-iWARP
    Lab(lab::Args),
    /// Run a command on node01 of a cluster in network namespaces (needs root)
    Cluster(cluster::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test(args) => test::run(&args),
        Task::Setup => setup::run(false).map(|()| ExitCode::SUCCESS),
        Task::Package(args) => package::run(&args),
        Task::Lab(args) => lab::run(&args),
        Task::Cluster(args) => cluster::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        // As `env` and `timeout` do, to stand apart from the status of a command that was run.
        ExitCode::from(125)
    })
}
