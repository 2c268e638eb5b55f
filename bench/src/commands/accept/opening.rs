//! Where the transport chooses the device, each rank first opens it alone. A mistyped `--device` or
//! `--provider` then ends the run, and is not taken for a fabric that carries nothing.

use super::pairs::{Request, fabric};
use crate::control::{Mishap, Phase, Rank};
use crate::exit::Failure;
use crate::job::Crew;
use crate::transport::{Needs, Task};
use fabbench_fabric::{Datagram, Description, Messaging, Result, Rma, Transport};

/// Returns what the transport says about itself. Hosts that fail where others do not are left to
/// the measurements, which blame them.
pub fn open(crew: &mut Crew, ranks: &[usize]) -> Result<Vec<String>, Failure> {
    let request = |&rank: &usize| vec![(rank, Request::Open(fabric(crew, rank, Needs::default())))];
    let requests = Vec::from_iter(ranks.iter().map(request));
    let phase = Phase::new(format!("opening {}", crew.transport));
    let replies = crew.session.ask_groups::<Description>(&phase, &requests)?;
    if let Some(opened) = replies.iter().flatten().flatten().next() {
        return Ok(opened.notes.iter().map(|note| note.trim_end_matches('.').to_owned()).collect());
    }
    let refusal = replies.into_iter().find_map(|reply| match reply {
        Err(Mishap::Failed { rank, message, .. }) => Some((crew.label(rank), message)),
        _ => None,
    });
    refusal.map_or(Ok(Vec::new()), |(host, message)| {
        let transport = crew.transport;
        Err(Failure::incomplete(format_args!("no host can open {transport}. {host}: {message}")))
    })
}

/// A rank's side.
pub struct Alone;

fn describe<T: Transport>(rank: &mut Rank, config: &T::Config) -> Result<()> {
    let description = T::connect(config, rank, &[])?.describe();
    rank.reply(&description)
}

impl Task for Alone {
    fn messaging<T: Messaging>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        describe::<T>(rank, config)
    }

    fn rma<T: Rma>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        describe::<T>(rank, config)
    }

    fn datagram<T: Datagram>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        describe::<T>(rank, config)
    }
}
