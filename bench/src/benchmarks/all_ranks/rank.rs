//! A rank's side of a test: it connects, then serves steps until told to disconnect.

use super::Work;
use super::runner::{Part, Runner};
use crate::control::Rank;
use crate::job::Connected;
use crate::measure::meter::Meter;
use crate::measure::timer::Stopwatch;
use crate::protocol::all_ranks::{Setup, Step};
use crate::transport::Task;
use fabbench_fabric::collective::{Credited, Routed, routed, vector_instructions};
use fabbench_fabric::shm::Shm;
use fabbench_fabric::{Datagram, Error, ErrorKind, Messaging, Result, Rma, send_mail};
use quanta::Clock;
use std::collections::BTreeSet;
use std::marker::PhantomData;

/// Serves one test, whose first request was `works`.
pub fn serve<W: Work>(rank: &mut Rank, works: &[W]) -> Result<()> {
    let part = Part::new(rank.number, works)?;
    rank.reply(&part.demand())?;
    let Some(setup) = rank.request::<Option<Setup>>()? else { return rank.reply(&()) };
    setup.fabric.run(rank, Member::<W> { setup: &setup, part, work: PhantomData })
}

struct Member<'a, W> {
    setup: &'a Setup,
    part: Part,
    work: PhantomData<W>,
}

impl<W: Work> Task for Member<'_, W> {
    fn messaging<T: Messaging<Config: Clone>>(
        self,
        rank: &mut Rank,
        config: &T::Config,
    ) -> Result<()> {
        let Setup { neighbours, shm, .. } = self.setup;
        if W::MIXES_SHM && !neighbours.is_empty() {
            let config = routed::Config {
                local: shm.clone(),
                remote: config.clone(),
                neighbours: neighbours.clone(),
            };
            return serve_steps::<W, Routed<Shm, T>>(rank, self.part, &config);
        }
        serve_steps::<W, T>(rank, self.part, config)
    }

    /// RC has no queue for messages that come early.
    fn rma<T: Rma<Config: Clone>>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        self.messaging::<Credited<T>>(rank, config)
    }

    fn datagram<T: Datagram>(self, _: &mut Rank, _: &T::Config) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this test needs a reliable transport"))
    }
}

fn serve_steps<W: Work, T: Messaging>(
    rank: &mut Rank,
    part: Part,
    config: &T::Config,
) -> Result<()> {
    let transport = T::connect(config, rank, &part.peers)?;
    let mut description = transport.describe();
    description.settings.insert("peers".into(), part.peers.len().to_string());
    description.settings.insert("vector_instructions".into(), vector_instructions().into());
    let mut meter = Meter::new(&description);
    let watch = Stopwatch::new(Clock::new(), rank.pulse(), rank.seat.crowded);
    let mut runner = Runner::new(transport, watch, part)?;
    rank.reply(&Connected { description, clock: runner.gear.watch.clock_facts() })?;
    while let Some(step) = rank.request::<Option<Step<W>>>()? {
        if step.read_counters {
            meter.watch_counters();
        }
        let timing = meter.time(|| W::run(&mut runner, &step))?;
        await_all(rank, &runner.part.relatives, || runner.gear.transport.progress())?;
        rank.reply(&(timing, meter.costs()))?;
    }
    drop(runner);
    rank.reply(&())
}

/// Keeps the transport moving until every rank is done, since a peer's last send may need that.
/// Word goes up the tree and down again, which takes two letters a rank.
fn await_all(
    rank: &mut Rank,
    relatives: &BTreeSet<usize>,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut children = relatives.range(rank.number..);
    children.clone().try_for_each(|&child| rank.await_letter(child, &mut meanwhile))?;
    if let Some(&parent) = relatives.range(..rank.number).next() {
        send_mail(rank, parent, &())?;
        rank.await_letter::<()>(parent, &mut meanwhile)?;
    }
    children.try_for_each(|&child| send_mail(rank, child, &()))
}
