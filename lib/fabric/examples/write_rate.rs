//! Streams 8-byte RDMA writes or reads over a link from this process to itself, and prints the rate.
//!
//! Usage: `write_rate [write|read] [MESSAGES] [CONFIG_AS_JSON]`

use fabbench_fabric::verbs::{Config, RcTransport};
use fabbench_fabric::{Access, Buffer, Burst, Result, Rma, Sent, ThreadMailbox, Transport};
use std::time::{Duration, Instant};

const WINDOW: u64 = 64;

fn stream(
    mailbox: &mut ThreadMailbox,
    config: &Config,
    access: Access,
    windows: u64,
) -> Result<f64> {
    let mut rc = RcTransport::connect(config, mailbox, &[0])?;
    let (local, target) = (rc.allocate(8)?.lend(), rc.expose(Buffer::new(8)?)?);
    let (remote, mut earlier) = (target.remote(), Sent::default());
    let start = Instant::now();
    let deadline = start + Duration::from_secs(600);
    for _ in 0..windows {
        let sent = rc.access(0, access, &local, Burst::of(8).times(WINDOW), &remote)?;
        rc.wait_sent(std::mem::replace(&mut earlier, sent), deadline)?;
    }
    rc.wait_sent(earlier, deadline)?;
    Ok((windows * WINDOW) as f64 / start.elapsed().as_secs_f64())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |place, default: &str| std::env::args().nth(place).unwrap_or(default.into());
    let access = if argument(1, "write") == "read" { Access::Read } else { Access::Write };
    let windows = argument(2, "1000000").parse::<u64>()?.div_ceil(WINDOW);
    let config = serde_json::from_str(&argument(3, "{}"))?;
    let patience = Duration::from_secs(10);
    let rate = ThreadMailbox::run(1, patience, |mailbox| stream(mailbox, &config, access, windows));
    for rate in rate {
        println!("{:.4} million messages a second", rate.map_err(|error| error.to_string())? / 1e6);
    }
    Ok(())
}
