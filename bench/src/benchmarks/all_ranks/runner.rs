//! A connected rank: it runs iterations in batches, and takes their times to rank 0.

use super::tally::{self, BATCH, Tally};
use super::{Footing, Work};
use crate::measure::timer::Stopwatch;
use crate::protocol::all_ranks::{Demand, Step, Timing};
use fabbench_fabric::collective::{Algorithm, Call, Collective, Program, Schedule, Wait};
use fabbench_fabric::{Lent, Messaging, Result};
use std::collections::BTreeSet;
use std::time::Duration;

impl Wait for Stopwatch {
    #[inline]
    fn until(&self, done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.wait(done)
    }
}

/// One rank's place in a test.
pub struct Part {
    rank: usize,
    ranks: usize,
    /// The ranks that it talks to, in order.
    pub peers: Vec<usize>,
    /// Its neighbours in the tally's tree, whose root is rank 0.
    pub relatives: BTreeSet<usize>,
    buffers: Vec<usize>,
    tally_bytes: usize,
    largest_message: usize,
    barrier: Schedule,
}

impl Part {
    pub fn new(rank: usize, works: &[impl Work]) -> Result<Self> {
        let ranks = works.first().map_or(0, Work::ranks);
        let tally = tally::schedule(rank, ranks, BATCH)?;
        let barrier = Schedule::new(
            &Call::new(Collective::Barrier, ranks, 0),
            Algorithm::Dissemination,
            rank,
        )?;
        let mut all = Footing { peers: &tally.peers() | &barrier.peers(), ..Footing::default() };
        for work in works {
            all.cover(work.footing(rank)?);
        }
        let Footing { peers, buffers, largest_message } = all;
        let (peers, relatives, tally_bytes) =
            (peers.into_iter().collect(), tally.peers(), tally.footprint());
        Ok(Self { rank, ranks, peers, relatives, buffers, tally_bytes, largest_message, barrier })
    }

    pub fn demand(&self) -> Demand {
        let buffer_bytes = self.buffers.iter().sum::<usize>() + self.tally_bytes;
        Demand { buffer_bytes, largest_message: self.largest_message }
    }
}

/// What a timed loop works with.
pub struct Gear<T> {
    pub transport: T,
    pub watch: Stopwatch,
    /// Those that the work asked for.
    pub buffers: Vec<Lent>,
    own_buffer: Lent,
    barrier: Program,
}

impl<T: Messaging> Gear<T> {
    #[inline]
    pub fn barrier(&mut self) -> Result<()> {
        self.barrier.run(&mut self.transport, &mut self.own_buffer, &self.watch)
    }
}

pub struct Runner<T> {
    pub gear: Gear<T>,
    pub(super) part: Part,
}

impl<T: Messaging> Runner<T> {
    pub(super) fn new(mut transport: T, watch: Stopwatch, part: Part) -> Result<Self> {
        let mut allocate = |bytes: &usize| transport.allocate(*bytes).map(|buffer| buffer.lend());
        let own_buffer = allocate(&part.tally_bytes)?;
        let buffers = part.buffers.iter().map(allocate).collect::<Result<_>>()?;
        let barrier = Program::new(&part.barrier, &part.peers)?;
        Ok(Self { gear: Gear { transport, watch, buffers, own_buffer, barrier }, part })
    }

    pub fn rank(&self) -> usize {
        self.part.rank
    }

    /// The ranks at the far ends of the links, in order.
    pub fn peers(&self) -> &[usize] {
        &self.part.peers
    }

    /// Warms up and takes the samples, each an iteration over `divisor`.
    ///
    /// `iterate` does an iteration for each place in its slice, and leaves its ticks there.
    pub fn measure<W>(
        &mut self,
        step: &Step<W>,
        divisor: u64,
        mut iterate: impl FnMut(&mut Gear<T>, &mut [u64]) -> Result<()>,
    ) -> Result<Timing> {
        let Self { gear, part: Part { rank, ranks, peers, .. } } = self;
        let layout = tally::schedule(*rank, *ranks, step.samples.min(BATCH as u64) as usize)?;
        let mut reduce = Program::new(&layout, peers)?;
        let mut tally = (*rank == 0).then(|| Tally::new(*ranks, divisor));
        let nanos_per_tick = 1e9 / gear.watch.ticks(Duration::from_secs(1)) as f64;
        let nanos = |ticks: u64| (ticks as f64 * nanos_per_tick).round() as u64;
        let (mut times, mut own_nanos) = ([0; BATCH], 0);

        batches(step.warm_up).try_for_each(|count| iterate(gear, &mut times[..count]))?;
        let started = gear.watch.now();
        for count in batches(step.samples) {
            let times = &mut times[..count];
            iterate(gear, times)?;
            times.iter_mut().for_each(|time| *time = nanos(*time));
            own_nanos += times.iter().sum::<u64>();
            tally::enter(*rank, times, &mut gear.own_buffer.borrow_back()?[layout.input()]);
            reduce.run(&mut gear.transport, &mut gear.own_buffer, &gear.watch)?;
            if let Some(tally) = &mut tally {
                tally.add(&gear.own_buffer.borrow_back()?[layout.output()], count);
            }
        }
        let wall_nanos = nanos(gear.watch.now().saturating_sub(started));
        Ok(Timing { own_nanos, wall_nanos, standings: tally.map(Tally::standings) })
    }
}

/// The sizes of the batches that make up `total` iterations.
fn batches(total: u64) -> impl Iterator<Item = usize> {
    (0..total).step_by(BATCH).map(move |done| (total - done).min(BATCH as u64) as usize)
}
