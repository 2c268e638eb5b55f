//! The lines that end a run, and the verdict of `--spec`.

use super::Args;
use crate::cli::spec_transport;
use crate::exit::Failure;
use crate::job::Job;
use fabbench_accept::{Port, Ports, Spec};

/// Reads `--spec`, which also chooses the transport and the ports where the arguments do not.
pub fn open_spec(args: &mut Args) -> Result<Option<Spec>, Failure> {
    let Some(path) = &args.spec else { return Ok(None) };
    let spec = Spec::open(path).map_err(Failure::bad_input)?;
    args.job.transport = spec_transport(args.job.transport, &spec)?;
    if args.job.device.is_empty() && spec.devices != Default::default() {
        args.job.device.push(spec.devices.to_string().parse().map_err(Failure::bad_input)?);
    }
    Ok(Some(spec))
}

/// The port that each host has used.
pub fn ports(job: &Job) -> Ports {
    let port = |rank| {
        let (link, inventory) = (job.description(rank)?, &job.host_of(rank).inventory);
        let mtu = link.mtu.map(|mtu| mtu as u32);
        let known = (link.adapter())
            .and_then(|name| Port::in_use(inventory, name, link.port.unwrap_or(1), mtu));
        let port = known.unwrap_or_else(|| Port::with_rate(job.line_rate(&[rank])));
        Some((job.label(rank).to_owned(), port))
    };
    (0..job.size()).filter_map(port).collect()
}
