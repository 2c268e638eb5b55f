//! `cargo xtask lab`.

use std::fs::OpenOptions;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fabbench_lab::{Driver, Guests, Job, Kernel};

use crate::setup;
use crate::shell::{UserCommand, exit_code};

#[derive(clap::Args)]
pub struct Args {
    /// The kernel of each guest: a, b, c, ... [default: 6.1,6.12, or 6.1,6.1 with siw]
    #[arg(long, value_delimiter = ',')]
    kernels: Option<Vec<Kernel>>,
    /// The RDMA driver: rxe (soft-RoCE) or siw (soft-iWARP)
    #[arg(long, default_value_t)]
    driver: Driver,
    /// Keep the writable folder, in which the command starts, here [default: discard it]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    command: UserCommand,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let script = args.command.script()?;
    let kernels = args.kernels.as_deref().unwrap_or(match args.driver {
        Driver::Rxe => &Kernel::ALL,
        Driver::Siw => &[Kernel::V6_1; 2],
    });
    setup::kernels(kernels)?;
    let mut builder = Guests::builder(kernels).driver(args.driver);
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
