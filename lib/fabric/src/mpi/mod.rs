//! The site's own MPI library, loaded at run time: Open MPI 4 and 5, or one of MPICH's family.
//!
//! The library's own launcher must have started the job. Each rank calls [`start`], connects any
//! number of [`Mpi`] transports, and calls [`finish`]. [`Collectives`] hands a collective to the library.
//!
//! The ranks must agree on every length, as in any MPI program. Open MPI writes a long message whole,
//! past the end of a shorter receive, before it reports the error.

mod collectives;
mod exchange;
mod locate;
mod pmi;
mod queue;
mod window;
mod world;

pub use collectives::Collectives;
pub use world::{finish, start};

use crate::{
    Buffer, Burst, Description, Error, ErrorKind, ExchangeCalls, Lent, Mailbox, Messaging,
    Received, Result, Sent, Transport, exchange,
};
use fabbench_sys::mpi::Abi;
use queue::{DEPTH, Queue};
use serde::{Deserialize, Serialize};
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use window::Window;
use world::World;

/// Every library has this many tags. No message has the last.
const TAGS: u32 = 32768;

/// Which of MPI's calls carry messages. They differ in speed, so a benchmark makes the ones that an
/// application would.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Calls {
    /// `MPI_Isend`, `MPI_Irecv` and `MPI_Testall`. Nothing blocks, as on other transports.
    #[default]
    Test,
    /// The same with `MPI_Waitall`: a poll returns only once its messages are complete. A burst of
    /// several receives reaches the library at the next poll.
    Wait,
    /// `MPI_Send`, and `MPI_Recv` when a receive is polled. For ranks that send strictly in turn.
    Blocking,
}

/// Settings for [`Mpi`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// Which calls carry messages.
    pub calls: Calls,
    /// The bytes that can be [exposed](crate::Rma::expose), in all. With any number, both ranks of a pair
    /// must give one, connect to no other rank, and drop their transports and exposed buffers together.
    pub window_bytes: Option<usize>,
}

/// Messages through the library that [`start`] has loaded. Peers are ranks of `MPI_COMM_WORLD`.
pub struct Mpi {
    world: &'static World,
    calls: Calls,
    /// Each link's sends, then its receives.
    queues: Vec<Queue>,
    /// The queues that may have messages pending, and for each queue whether it is among them.
    busy: Vec<usize>,
    is_busy: Vec<bool>,
    /// Whether any queue may have more messages than the library has been given.
    backlogged: bool,
    statuses: Buffer,
    window: Option<Window>,
}

impl Mpi {
    #[inline]
    fn queue(&mut self, number: usize) -> Result<&mut Queue> {
        self.world.ensure_open()?;
        self.queues.get_mut(number).ok_or_else(|| Error::no_link(number / 2))
    }

    /// Completes a queue's one-sided operations, if it has any.
    #[inline]
    fn flush(&mut self, number: usize) -> Result<()> {
        if self.queue(number)?.unflushed > 0 {
            self.window()?.flush()?;
            self.queues[number].note_flush();
        }
        Ok(())
    }

    /// Returns the number of messages ever posted on the queue.
    #[inline(always)]
    fn post(&mut self, number: usize, buffer: &Lent, burst: Burst) -> Result<u64> {
        let calls = self.calls;
        self.flush(number)?;
        let queue = self.queue(number)?;
        match calls {
            Calls::Blocking if queue.sends() => queue.send_blocking(buffer, burst)?,
            Calls::Blocking => queue.push(buffer, burst)?,
            Calls::Test | Calls::Wait => {
                // As in OSU and IMB, a window's receives must not delay the acknowledgement before them.
                if calls == Calls::Wait && !queue.sends() && burst.count > 1 {
                    queue.push(buffer, burst)?;
                } else {
                    queue.post(buffer, burst)?;
                }
                self.backlogged |= queue.is_waiting();
                if !std::mem::replace(&mut self.is_busy[number], true) {
                    self.busy.push(number);
                }
            }
        }
        Ok(self.queues[number].posted())
    }

    #[inline]
    fn reached(&mut self, number: usize, count: u64) -> Result<bool> {
        let missing = count.saturating_sub(self.queue(number)?.done());
        if missing == 0 {
            return Ok(true);
        }
        if self.backlogged {
            self.start_waiting()?;
        }
        if self.queues[number].unflushed > 0 {
            self.flush(number)?;
        } else if self.calls == Calls::Blocking {
            self.queues[number].receive_blocking(count)?;
        } else if self.backlogged {
            // A wait could be for a peer that itself waits for what the library has yet to be given.
            self.queues[number].complete(count, false, &mut self.statuses)?;
            self.reap()?;
        } else {
            self.reap_windows(number)?;
            self.queues[number].complete(count, self.calls != Calls::Test, &mut self.statuses)?;
        }
        Ok(self.queues[number].done() >= count)
    }

    /// A stream waits for acknowledgements and never for its sends, whose requests would pile up.
    #[inline]
    fn reap_windows(&mut self, awaited: usize) -> Result<()> {
        for &number in &self.busy {
            let queue = &mut self.queues[number];
            if queue.sends() && number != awaited && queue.posted() - queue.done() > 1 {
                queue.reap(&mut self.statuses)?;
            }
        }
        if self.busy.len() > 8 {
            self.forget_idle();
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        self.busy.iter().try_for_each(|&number| self.queues[number].reap(&mut self.statuses))?;
        self.forget_idle();
        self.start_waiting()
    }

    fn start_waiting(&mut self) -> Result<()> {
        self.backlogged = false;
        for &number in &self.busy {
            let queue = &mut self.queues[number];
            queue.start_waiting()?;
            self.backlogged |= queue.is_waiting();
        }
        Ok(())
    }

    fn forget_idle(&mut self) {
        let Self { busy, is_busy, queues, .. } = self;
        busy.retain(|&number| {
            is_busy[number] = !queues[number].is_idle();
            is_busy[number]
        });
    }
}

impl Transport for Mpi {
    type Config = Config;

    /// A link's receiver gives it a new tag, so that nothing left from an earlier link can match.
    fn connect(config: &Config, mailbox: &mut dyn Mailbox, peers: &[usize]) -> Result<Self> {
        static NEXT_TAG: AtomicU32 = AtomicU32::new(0);
        let world = World::get()?;
        if mailbox.rank() != world.rank || peers.iter().any(|&peer| peer >= world.size) {
            return Err(Error::new(ErrorKind::InvalidInput, "the ranks must be MPI's own"));
        }
        let new_tag = |_| (NEXT_TAG.fetch_add(1, Ordering::Relaxed) % (TAGS - 1)) as c_int;
        let own = Vec::from_iter(peers.iter().map(new_tag));
        let theirs = exchange(mailbox, peers, |link| own[link])?;
        let both = |(link, &peer): (usize, &usize)| {
            [Queue::new(world, true, peer, theirs[link]), Queue::new(world, false, peer, own[link])]
        };
        let queues = Vec::from_iter(peers.iter().enumerate().flat_map(both));
        Ok(Self {
            world,
            calls: config.calls,
            busy: Vec::with_capacity(queues.len()),
            is_busy: vec![false; queues.len()],
            queues,
            backlogged: false,
            window: config
                .window_bytes
                .map(|bytes| Window::new(world, peers, bytes))
                .transpose()?,
            statuses: Buffer::new(DEPTH * Abi::MOST_STATUS_BYTES)?,
        })
    }

    fn describe(&self) -> Description {
        self.world.description.clone()
    }

    /// The library registers memory by itself.
    fn register(&mut self, _: &mut Buffer) -> Result<()> {
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        self.world.ensure_open()?;
        self.reap()?;
        // With no request to test, only a probe lets the library work.
        let (world, unused) = (self.world, TAGS as c_int - 1);
        let (from, all) = (world.constants.any_source, world.constants.comm_world);
        // SAFETY: the arguments are the library's own constants.
        let code =
            unsafe { (world.functions.MPI_Iprobe)(from, unused, all, &mut 0, world.no_status()) };
        world.check("MPI_Iprobe", code)
    }

    #[inline]
    fn poll_sent(&mut self, sent: Sent) -> Result<bool> {
        self.reached(2 * sent.link, sent.count)
    }
}

// SAFETY: a message counts only once the library has completed it, and every earlier one.
unsafe impl Messaging for Mpi {
    const HAS_EXCHANGE: bool = true;

    #[inline(always)]
    fn send(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Sent> {
        Ok(Sent { link, count: self.post(2 * link, buffer, burst)? })
    }

    #[inline(always)]
    fn recv(&mut self, link: usize, buffer: &Lent, burst: Burst) -> Result<Received> {
        Ok(Received { link, count: self.post(2 * link + 1, buffer, burst)? })
    }

    #[inline]
    fn poll_received(&mut self, received: Received) -> Result<bool> {
        self.reached(2 * received.link + 1, received.count)
    }

    #[inline(always)]
    fn exchange(
        &mut self,
        calls: ExchangeCalls,
        to: (&[usize], &Lent),
        from: (&[usize], &Lent),
        places: Burst,
    ) -> Result<()> {
        self.exchange_with(calls, to, from, places)
    }
}
