//! The timed loop: a barrier, then one operation between two readings of the clock.

use super::protocol::{Demand, Outcome, Step, Work};
use super::tally::{self, BATCH, Tally};
use crate::options::Verify;
use crate::payload::verification_failed;
use crate::stopwatch::Stopwatch;
use fabbench_fabric::collective::{
    self, Algorithm, Call, Check, Collective, Program, Schedule, Wait,
};
use fabbench_fabric::{Lent, Messaging, Result};
use std::collections::BTreeSet;
use std::time::Duration;

impl Wait for Stopwatch {
    #[inline]
    fn until(&self, done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.wait(done)
    }
}

impl Work {
    fn schedule(&self, rank: usize) -> Result<Schedule> {
        Schedule::new(&self.call, self.algorithm, rank)
    }

    fn barrier(ranks: usize) -> Self {
        Self { call: Call::new(Collective::Barrier, ranks, 0), algorithm: Algorithm::Dissemination }
    }
}

/// One rank's place in a test.
pub struct Part {
    rank: usize,
    ranks: usize,
    /// The ranks that any of its schedules talks to.
    pub peers: Vec<usize>,
    /// Its neighbours in the tally's tree, whose root is rank 0.
    pub relatives: BTreeSet<usize>,
    /// The bytes of the test's buffer and of the tally's.
    footprints: [usize; 2],
    largest_message: usize,
}

impl Part {
    pub fn new(rank: usize, works: &[Work]) -> Result<Self> {
        let ranks = works.first().map_or(0, |work| work.call.ranks);
        let tally = tally::work(ranks, BATCH).schedule(rank)?;
        let (mut peers, mut footprint, mut largest_message) = (tally.peers(), 0, 0);
        for work in works.iter().chain([&Work::barrier(ranks)]) {
            let schedule = work.schedule(rank)?;
            peers.extend(schedule.peers());
            footprint = footprint.max(schedule.footprint());
            for step in schedule.steps() {
                if let collective::Step::Send { len, .. } = *step {
                    largest_message = largest_message.max(len);
                }
            }
        }
        let (peers, footprints) = (peers.into_iter().collect(), [footprint, tally.footprint()]);
        Ok(Self { rank, ranks, peers, relatives: tally.peers(), footprints, largest_message })
    }

    pub fn demand(&self) -> Demand {
        Demand { buffer_bytes: self.footprints.iter().sum(), largest_message: self.largest_message }
    }

    fn ready(&self, work: &Work) -> Result<(Schedule, Program)> {
        let schedule = work.schedule(self.rank)?;
        Program::new(&schedule, &self.peers).map(|program| (schedule, program))
    }
}

/// A connected rank.
pub struct Runner<'a, T> {
    pub transport: T,
    pub watch: Stopwatch,
    part: &'a Part,
    buffer: Lent,
    tally_buffer: Lent,
    barrier: Program,
}

/// The operation under test.
struct Subject {
    schedule: Schedule,
    program: Program,
    /// That of the input now in the buffer.
    seed: u64,
    check_each: bool,
}

impl<'a, T: Messaging> Runner<'a, T> {
    pub fn new(mut transport: T, watch: Stopwatch, part: &'a Part) -> Result<Self> {
        let [buffer, tally_buffer] = part.footprints.map(|bytes| transport.allocate(bytes));
        let (buffer, tally_buffer) = (buffer?.lend(), tally_buffer?.lend());
        let (_, barrier) = part.ready(&Work::barrier(part.ranks))?;
        Ok(Self { transport, watch, part, buffer, tally_buffer, barrier })
    }

    /// Runs a round, and returns its figures with the check that the buffer must then pass.
    pub fn round(&mut self, step: &Step) -> Result<(Outcome, Check)> {
        let (schedule, program) = self.part.ready(&step.work)?;
        let mut subject = Subject {
            schedule,
            program,
            seed: step.seed << 40,
            check_each: step.verify == Verify::All,
        };
        Check::new(&subject.schedule, subject.seed).prepare(self.buffer.borrow_back()?);
        let batch = step.samples.min(BATCH as u64) as usize;
        let (layout, mut reduce) = self.part.ready(&tally::work(self.part.ranks, batch))?;
        let mut tally = (self.part.rank == 0).then(|| Tally::new(self.part.ranks));
        let nanos_per_tick = 1e9 / self.watch.ticks(Duration::from_secs(1)) as f64;
        let nanos = |ticks: u64| (ticks as f64 * nanos_per_tick).round() as u64;
        let (mut times, mut own_nanos) = ([0; BATCH + 1], 0);

        for count in batches(step.warm_up) {
            self.iterate(&mut subject, &mut times[..count])?;
        }
        let started = self.watch.now();
        for count in batches(step.samples) {
            // The first is not kept, as the tally has just disturbed the caches.
            self.iterate(&mut subject, &mut times[..=count])?;
            let times = &mut times[1..=count];
            times.iter_mut().for_each(|time| *time = nanos(*time));
            own_nanos += times.iter().sum::<u64>();
            tally::enter(
                self.part.rank,
                times,
                &mut self.tally_buffer.borrow_back()?[layout.input()],
            );
            reduce.run(&mut self.transport, &mut self.tally_buffer, &self.watch)?;
            if let Some(tally) = &mut tally {
                tally.add(&self.tally_buffer.borrow_back()?[layout.output()], count);
            }
        }
        let wall_nanos = nanos(self.watch.now().saturating_sub(started));
        let outcome = Outcome {
            own_nanos,
            wall_nanos,
            standings: tally.map(Tally::standings),
            ..Outcome::default()
        };
        Ok((outcome, Check::new(&subject.schedule, subject.seed)))
    }

    pub fn verify(&mut self, check: &Check) -> Result<()> {
        check.verify(self.buffer.borrow_back()?).map_err(|error| verification_failed(error.cause()))
    }

    fn iterate(&mut self, subject: &mut Subject, ticks: &mut [u64]) -> Result<()> {
        if !subject.check_each {
            return self.time(&mut subject.program, ticks);
        }
        for ticks in ticks.chunks_mut(1) {
            subject.seed += 1;
            let check = Check::new(&subject.schedule, subject.seed);
            check.prepare(self.buffer.borrow_back()?);
            self.time(&mut subject.program, ticks)?;
            self.verify(&check)?;
        }
        Ok(())
    }

    /// Ends with a barrier as well, so that whatever follows disturbs no rank that is still timing.
    fn time(&mut self, program: &mut Program, ticks: &mut [u64]) -> Result<()> {
        let Self { transport, watch, buffer, barrier, .. } = self;
        barrier.run(transport, buffer, watch)?;
        for ticks in ticks {
            let start = watch.now();
            program.run(transport, buffer, watch)?;
            *ticks = watch.now().saturating_sub(start);
            watch.beat();
            barrier.run(transport, buffer, watch)?;
        }
        Ok(())
    }
}

/// The sizes of the batches that make up `total` iterations.
fn batches(total: u64) -> impl Iterator<Item = usize> {
    (0..total).step_by(BATCH).map(move |done| (total - done).min(BATCH as u64) as usize)
}
