//! The `fabbench` command.
//!
//! Data flows one way: arguments, a plan, a job of ranks, rounds of samples, rows, and a saved run.
// Tests implement `Messaging`, which is an unsafe trait.
#![cfg_attr(not(test), forbid(unsafe_code))]

mod benchmarks;
mod catalog;
mod cli;
mod commands;
mod control;
mod driver;
mod exit;
mod job;
#[cfg(feature = "manuals")]
mod manuals;
mod measure;
mod output;
mod protocol;
mod rank;
#[cfg(test)]
#[path = "../tests/unit/mod.rs"]
mod tests;
mod transport;

use clap::{Parser, Subcommand};
use commands::p2p::perftest;
use commands::{accept, coll, doctor, history, p2p, selftest};
use std::process::ExitCode;

/// Measures RDMA fabrics, tracks them over time, and says why one is broken.
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = format!("{}\n\n{}", perftest::HELP, exit::HELP))]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency and bandwidth between ranks
    P2p(Box<p2p::Args>),
    /// Measure collective operations on many ranks
    Coll(Box<coll::Args>),
    /// Test every link of a cluster, and name the part at fault
    Accept(Box<accept::Args>),
    #[command(flatten)]
    History(history::Command),
    /// Say why a fabric does not work, and how to fix it
    Doctor(Box<doctor::Args>),
    /// Check that a transport delivers what it should between two ranks
    Selftest(Box<selftest::Args>),
    /// Call one fabric library; doctor runs this
    #[command(hide = true)]
    Probe { task: String },
    /// Start one host's ranks; the launcher runs this
    #[command(hide = true)]
    Agent,
    /// Write man pages and shell completions; `cargo xtask package` runs this
    #[cfg(feature = "manuals")]
    #[command(hide = true)]
    Manuals { share: std::path::PathBuf },
    /// Be one rank; an agent runs this
    #[command(hide = true)]
    Rank {
        /// Tells jobs apart in a list of processes
        command: String,
    },
}

fn main() -> ExitCode {
    let words = Vec::from_iter(std::env::args_os());
    if let Some((test, flags)) = perftest::recognise(&words) {
        return exit::report(perftest::translate(test, flags).and_then(p2p::run));
    }
    exit::report(match Cli::parse().command {
        Command::P2p(args) => p2p::run(*args),
        Command::Coll(args) => coll::run(*args),
        Command::Accept(args) => accept::run(*args),
        Command::History(command) => history::run(command),
        Command::Doctor(args) => doctor::run(*args),
        Command::Selftest(args) => selftest::run(&args),
        #[cfg(feature = "manuals")]
        Command::Manuals { share } => {
            let written = manuals::write(&<Cli as clap::CommandFactory>::command(), &share);
            written.map(|()| exit::Status::Fine).map_err(exit::Failure::incomplete)
        }
        Command::Probe { task } => doctor::probe::serve(&task),
        Command::Rank { .. } => rank::serve(),
        Command::Agent => return fabbench_launch::agent::serve(),
    })
}
