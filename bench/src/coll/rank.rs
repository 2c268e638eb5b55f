//! A rank in a collective test: it connects, then serves steps until told to disconnect.

use super::protocol::{Outcome, Setup, Step, Work};
use super::timing::{Part, Runner};
use crate::control::Rank;
use crate::crew::Connected;
use crate::fabric::Task;
use crate::meter::Meter;
use crate::options::Verify;
use crate::stopwatch::Stopwatch;
use fabbench_fabric::collective::{Credited, Routed, routed, vector_instructions};
use fabbench_fabric::shm::Shm;
use fabbench_fabric::{Datagram, Error, ErrorKind, Messaging, Result, Rma, send_letter};
use quanta::Clock;

/// Serves one test.
pub fn serve(rank: &mut Rank) -> Result<()> {
    let works: Vec<Work> = rank.request()?;
    let part = Part::new(rank.number, &works)?;
    rank.reply(&part.demand())?;
    let setup: Setup = rank.request()?;
    setup.fabric.run(rank, Member { setup: &setup, part: &part })
}

struct Member<'a> {
    setup: &'a Setup,
    part: &'a Part,
}

impl Task for Member<'_> {
    fn messaging<T: Messaging<Config: Clone>>(
        self,
        rank: &mut Rank,
        config: &T::Config,
    ) -> Result<()> {
        let Setup { neighbours, shm, .. } = self.setup;
        if neighbours.is_empty() {
            return serve_steps::<T>(rank, self.part, config);
        }
        let config = routed::Config {
            local: shm.clone(),
            remote: config.clone(),
            neighbours: neighbours.clone(),
        };
        serve_steps::<Routed<Shm, T>>(rank, self.part, &config)
    }

    /// RC has no queue for messages that come early.
    fn rma<T: Rma<Config: Clone>>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        self.messaging::<Credited<T>>(rank, config)
    }

    fn datagram<T: Datagram>(self, _: &mut Rank, _: &T::Config) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "collectives need a reliable transport"))
    }
}

fn serve_steps<T: Messaging>(rank: &mut Rank, part: &Part, config: &T::Config) -> Result<()> {
    let transport = T::connect(config, rank, &part.peers)?;
    let mut description = transport.describe();
    description.settings.insert("links".into(), part.peers.len().to_string());
    description.settings.insert("reduction_instructions".into(), vector_instructions().into());
    let mut meter = Meter::new(&description);
    let watch = Stopwatch::new(Clock::new(), rank.pulse(), rank.seat.crowded);
    let mut runner = Runner::new(transport, watch, part)?;
    rank.reply(&Connected { description, clock: runner.watch.clock_facts() })?;
    while let Some(step) = rank.request::<Option<Step>>()? {
        if step.read_counters {
            meter.watch_counters();
        }
        let (outcome, check) = meter.time(|| runner.round(&step))?;
        await_all(rank, part, || runner.transport.progress())?;
        if step.verify == Verify::Ends {
            runner.verify(&check)?;
        }
        rank.reply(&Outcome { costs: meter.costs(), ..outcome })?;
    }
    drop(runner);
    rank.reply(&())
}

/// Keeps the transport moving until every rank is done, since a peer's last send may need that.
/// Word goes up the tree and down again, which takes two letters a rank.
fn await_all(
    rank: &mut Rank,
    part: &Part,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    let children = part.relatives.range(rank.number..);
    children.clone().try_for_each(|&child| rank.await_letter(child, &mut meanwhile))?;
    if let Some(&parent) = part.relatives.range(..rank.number).next() {
        send_letter(rank, parent, &())?;
        rank.await_letter::<()>(parent, &mut meanwhile)?;
    }
    children.into_iter().try_for_each(|&child| send_letter(rank, child, &()))
}
