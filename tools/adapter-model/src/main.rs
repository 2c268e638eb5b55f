//! Runs one command on one host of the adapter model, and then prints the rules that it broke.
#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::Parser;
use fabbench_model::{Fabric, Host, Kind};

/// Runs a command where libibverbs finds the adapter model. All of its processes share the ports.
#[derive(Parser)]
struct Args {
    /// How many adapters the host has
    #[arg(long, default_value_t = 1)]
    adapters: usize,
    /// Make the ports RoCE ports, not InfiniBand ports
    #[arg(long)]
    roce: bool,
    /// Give each adapter a GPU of the stand-in CUDA driver
    #[arg(long)]
    gpus: bool,
    /// Limit the ports to 100, 200, 400 or 800 Gb/s
    #[arg(long)]
    gbps: Option<u64>,
    /// The delay each way
    #[arg(long, requires = "gbps", default_value = "1us", value_parser = humantime::parse_duration)]
    delay: Duration,
    /// Move no data and check nothing, so that tools can be timed
    #[arg(long)]
    no_data: bool,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> std::io::Result<ExitCode> {
    let args = Args::parse();
    let mut host = Host { moves_data: !args.no_data, ..Host::new("model").rails(args.adapters) };
    if args.roce {
        host = host.roce();
    }
    if args.gpus {
        host = host.with_gpus();
    }
    if let Some(gigabits) = args.gbps {
        host = host.timed(gigabits, args.delay);
    }
    let mut fabric = Fabric::new_in(Path::new("/dev/shm"));
    let status = Command::new(&args.command[0])
        .args(&args.command[1..])
        .envs(fabric.add(host).env())
        .status()?;
    let report = fabric.report();
    for event in &report.events {
        if let Kind::Broke(rule) = event.kind {
            eprintln!("adapter model: {rule:?}: {}", event.detail);
        }
    }
    Ok(if status.success() && report.broken_rules().is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
