//! The `fabbench` command.
//!
//! Data flows one way: arguments, a plan, a crew of ranks, rounds of samples, rows, and a saved run.
// Tests implement `Messaging`, which is an unsafe trait.
#![cfg_attr(not(test), forbid(unsafe_code))]

mod benchmarks;
mod catalog;
mod cli;
mod commands;
mod control;
#[cfg(test)]
mod documented;
mod driver;
mod exit;
mod job;
#[cfg(feature = "manuals")]
mod manuals;
mod measure;
mod output;
mod protocol;
mod transport;

use clap::{Parser, Subcommand, ValueEnum};
use commands::{accept, coll, doctor, history, p2p, selftest};
use control::Rank;
use std::process::ExitCode;

/// Measures RDMA fabrics, tracks them over time, and says why one is broken.
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = exit::HELP)]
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
    /// Say why a fabric does not work, and how to mend it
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
    Rank { role: Role },
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Doctor,
    P2p,
    Coll,
    Accept,
    Selftest,
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::P2p(args) => exit::report(p2p::run(*args)),
        Command::Coll(args) => exit::report(coll::run(*args)),
        Command::Accept(args) => exit::report(accept::run(*args)),
        Command::History(command) => exit::report(history::run(command)),
        Command::Doctor(args) => exit::report(doctor::run(*args)),
        Command::Selftest(args) => exit::report(selftest::run(&args)),
        #[cfg(feature = "manuals")]
        Command::Manuals { share } => {
            let written = manuals::write(&<Cli as clap::CommandFactory>::command(), &share);
            exit::report(written.map(|()| exit::Status::Fine).map_err(exit::Failure::incomplete))
        }
        Command::Probe { task } => doctor::probe::serve(&task),
        Command::Rank { role: Role::Doctor } => doctor::rank::serve(),
        Command::Agent => fabbench_launch::agent::serve(),
        Command::Rank { role: Role::P2p } => Rank::serve(p2p::serve),
        Command::Rank { role: Role::Coll } => Rank::serve(coll::serve),
        Command::Rank { role: Role::Accept } => Rank::serve(accept::serve),
        Command::Rank { role: Role::Selftest } => Rank::serve(selftest::serve),
    }
}
