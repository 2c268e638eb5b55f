//! Alternates fabbench with its peers and the floor, and prints ratios with their spread.
#![forbid(unsafe_code)]

mod comparison;
mod comparisons;
mod runner;
mod verdict;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use comparisons::Name;
use fabbench_lab::workspace_root;
use runner::Runner;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use verdict::MIN_TURNS;

/// Times fabbench side by side with its peers, on CPUs 0 and 1. Run nothing else meanwhile.
#[derive(Parser)]
#[command(bin_name = "cargo speed")]
struct Args {
    /// Comparisons to run [default: all]
    comparisons: Vec<Name>,
    /// A folder with one MPI's mpirun and its OSU and IMB programs, and perhaps ucx_perftest; repeatable
    #[arg(long, value_name = "FOLDER")]
    mpi: Vec<PathBuf>,
    /// How often each tool runs [default: 9, or 3 for bandwidth on modelled links]
    #[arg(long)]
    turns: Option<usize>,
    /// Save each tool's quartiles in results/speed
    #[arg(long)]
    record: bool,
    /// The program to time, in place of a fresh release build
    #[arg(long, value_name = "FILE")]
    fabbench: Option<PathBuf>,
    #[arg(long, hide = true)]
    isolated: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        !cfg!(debug_assertions),
        "the adapter model is built in this profile: use `cargo speed`"
    );
    ensure!(
        args.turns.is_none_or(|turns| turns >= MIN_TURNS),
        "a verdict needs --turns {MIN_TURNS} or more"
    );
    if !args.isolated {
        return isolate(&args);
    }
    runner::output(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    let fabbench =
        args.fabbench.unwrap_or_else(|| workspace_root().join("target/release/fabbench"));
    let runner = Runner::new(std::path::absolute(fabbench)?, &args.mpi)?;
    let names = if args.comparisons.is_empty() {
        clap::ValueEnum::value_variants()
    } else {
        &args.comparisons[..]
    };
    println!("{}", verdict::HEADING);
    // One comparison's failure need not cost the figures of the others.
    let mut failures = 0;
    for &name in names {
        if let Err(error) =
            compare(name, &runner, args.turns.unwrap_or(name.default_turns()), args.record)
        {
            eprintln!("error: {name}: {error:#}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of {} comparisons failed", names.len());
    Ok(())
}

fn compare(name: Name, runner: &Runner, turns: usize, record: bool) -> Result<()> {
    let comparison = comparisons::build(name, runner).context("cannot set it up")?;
    let observations = comparison.run(runner, turns)?;
    let verdicts = comparison.goals.iter().flat_map(|goal| goal.verdicts(&observations));
    verdicts.for_each(|line| println!("{line}"));
    if record {
        let file = workspace_root().join(format!("results/speed/{name}.csv"));
        verdict::record(&observations, &file)?;
    }
    Ok(())
}

/// Builds, then starts again with loopback as the only network: the peers listen on every interface.
/// The CPUs are narrowed too, or fabbench could choose others than its peers are given.
fn isolate(args: &Args) -> Result<()> {
    if args.fabbench.is_none() {
        let mut build = Command::new("cargo");
        build.args(["build", "--release", "--package", "fabbench"]).current_dir(workspace_root());
        ensure!(build.status()?.success(), "the build failed");
    }
    let mut unshare = Command::new("unshare");
    unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user")).arg("--net");
    let error = unshare
        .args(["taskset", "-c", "0,1"])
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .arg("--isolated")
        .exec();
    Err(error).context("cannot run unshare")
}
