//! `cargo xtask cluster`.

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use fabbench_lab::{Cluster, Rate, shell_code};

use crate::shell::{UserCommand, exit_code};

#[derive(clap::Args)]
pub struct Args {
    /// How many hosts: node01, node02, ...
    #[arg(long, default_value_t = 2, value_name = "N")]
    hosts: usize,
    /// Start Slurm on them
    #[arg(long)]
    slurm: bool,
    /// Shape every host's link to this many Mbit/s
    #[arg(long, value_name = "RATE", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    mbit: Option<u64>,
    #[command(flatten)]
    command: UserCommand,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let script = args.command.script()?;
    let start = if args.slurm { Cluster::with_slurm } else { Cluster::start };
    let cluster = start(args.hosts)?;
    let hosts = cluster.hosts();
    if let Some(mbit) = args.mbit {
        hosts.iter().try_for_each(|host| cluster.shape(host, Rate::mbit(mbit)))?;
    }
    let seconds = args.command.timeout.as_secs_f64().to_string();
    let mut command = cluster.command(hosts[0], "timeout")?;
    command.args(["--foreground", "--verbose", "--kill-after=5", &seconds, "bash", "-c", &script]);
    Ok(exit_code(shell_code(command.current_dir(env::current_dir()?).status()?)))
}
