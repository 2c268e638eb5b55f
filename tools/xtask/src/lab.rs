//! `cargo xtask lab`.

use std::fs::OpenOptions;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fabbench_lab::{Guests, Job, Kernel};

use crate::setup;
use crate::shell::{UserCommand, exit_code};

#[derive(clap::Args)]
pub struct Args {
    /// The kernel of each guest: a, b, c, ...
    #[arg(long, value_delimiter = ',', default_value = "6.1,6.12")]
    kernels: Vec<Kernel>,
    /// Keep the writable folder, in which the command starts, here [default: discard it]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    command: UserCommand,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let script = args.command.script()?;
    setup::kernels(&args.kernels)?;
    let mut builder = Guests::builder(&args.kernels);
    if let Some(folder) = &args.out {
        builder = builder.out(folder);
    }
    let guests = builder.boot()?;
    follow(&guests.spawn("a", &script)?, args.command.timeout).map(exit_code)
}

/// Passes on the job's output as it comes, until the job ends.
fn follow(job: &Job, timeout: Duration) -> Result<i32> {
    let open = |log| OpenOptions::new().read(true).append(true).create(true).open(log);
    let [stdout, stderr] = job.logs().map(open);
    let (mut stdout, mut stderr) = (stdout?, stderr?);
    let start = Instant::now();
    loop {
        let status = job.status(Duration::ZERO);
        io::copy(&mut stdout, &mut io::stdout())?;
        io::copy(&mut stderr, &mut io::stderr())?;
        if let Some(code) = status? {
            return Ok(code);
        }
        ensure!(start.elapsed() < timeout, "no end on guest a after {timeout:?}; raise --timeout");
        std::thread::sleep(Duration::from_millis(100));
    }
}
