//! Rounds for tests: from made-up times, or with threads as ranks.

use super::runner::{Part, Runner};
use super::tally::{self, Tally};
use super::{Figures, Step, Work};
use crate::measure::timer::Stopwatch;
use fabbench_fabric::shm::{self, Shm};
use fabbench_fabric::{
    Buffer, Burst, Description, Error, ErrorKind, Lent, Mailbox, Messaging, Received, Result, Sent,
    ThreadMailbox, Transport,
};
use quanta::Clock;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// The figures of 100 iterations, each of which takes `nanos(rank, iteration)` on each rank.
pub fn tallied(ranks: usize, samples_each: u64, nanos: fn(usize, u64) -> u64) -> Figures {
    let (mut output, mut own_nanos) = ([i64::MIN; 200], Vec::new());
    for rank in 0..ranks {
        let times: Vec<u64> = (0..100).map(|iteration| nanos(rank, iteration)).collect();
        own_nanos.push(times.iter().sum());
        let mut input = [0; 1600];
        tally::enter(rank, &times, &mut input);
        for (most, &entry) in output.iter_mut().zip(input.as_chunks().0) {
            *most = i64::from_ne_bytes(entry).max(*most);
        }
    }
    let mut tally = Tally::new(ranks, samples_each);
    tally.add(output.map(i64::to_ne_bytes).as_flattened(), 100);
    Figures { standings: tally.standings(), own_nanos }
}

/// Runs one round over shared memory, where messages of `astray` bytes never reach their buffers.
pub fn rehearse<W: Work + Sync>(work: W, samples: u64, astray: Option<usize>) -> Result<Figures> {
    let faults = Faults { astray, called_off: Arc::default() };
    let step = Step { work, warm_up: 1, samples, seed: 1, read_counters: false };
    let mut timings = ThreadMailbox::run(work.ranks(), Duration::from_secs(60), |mailbox| {
        let part = Part::new(mailbox.rank(), &[work])?;
        let transport = Faulty::connect(&faults, mailbox, &part.peers)?;
        let mut runner =
            Runner::new(transport, Stopwatch::new(Clock::new(), Arc::default(), true), part)?;
        W::run(&mut runner, &step).inspect_err(|_| faults.called_off.store(true, Relaxed))
    });
    timings
        .retain(|timing| !timing.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut));
    Ok(Figures::of(timings.into_iter().collect::<Result<_>>()?).unwrap())
}

#[derive(Clone)]
struct Faults {
    astray: Option<usize>,
    /// Frees the other ranks once one has failed, as a launcher would.
    called_off: Arc<AtomicBool>,
}

struct Faulty {
    shm: Shm,
    faults: Faults,
    bin: Lent,
}

impl Faulty {
    fn unless_called_off(&self, done: bool) -> Result<bool> {
        if self.faults.called_off.load(Relaxed) {
            Err(Error::new(ErrorKind::TimedOut, "called off"))
        } else {
            Ok(done)
        }
    }
}

impl Transport for Faulty {
    type Config = Faults;

    fn connect(faults: &Faults, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        let shm = Shm::connect(&shm::Config::default(), mailbox, peers)?;
        Ok(Self {
            shm,
            faults: faults.clone(),
            bin: Buffer::new(faults.astray.unwrap_or(0))?.lend(),
        })
    }

    fn describe(&self) -> Description {
        self.shm.describe()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.shm.allocate(len)
    }

    fn register(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.shm.register(buffer)
    }

    fn progress(&mut self) -> Result<()> {
        self.shm.progress()
    }

    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.shm.poll_sent(sent).and_then(|done| self.unless_called_off(done))
    }
}

// SAFETY: every report is that of `Shm`.
unsafe impl Messaging for Faulty {
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        self.shm.send(link, buffer, burst)
    }

    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        if self.faults.astray == Some(burst.len) {
            return self.shm.recv(link, &self.bin, burst.at(0));
        }
        self.shm.recv(link, buffer, burst)
    }

    fn poll_received(&mut self, received: Received) -> Result<bool> {
        self.shm.poll_received(received).and_then(|done| self.unless_called_off(done))
    }
}
