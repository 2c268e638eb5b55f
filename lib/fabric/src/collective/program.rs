//! The executor: runs any schedule on any transport.

use super::reduction::Kernel;
use super::{Schedule, Step};
use crate::transport::poll_until;
use crate::{Burst, Error, ErrorKind, Lent, Messaging, Received, Result, Sent};
use std::collections::HashMap;
use std::slice;
use std::time::Instant;

/// How a rank passes the time until a post is complete, and when it gives up.
pub trait Wait {
    /// Calls `done` until it returns true.
    fn until(&self, done: impl FnMut() -> Result<bool>) -> Result<()>;
}

/// Yields the CPU between polls, up to a deadline.
struct Deadline(Instant);

impl Wait for Deadline {
    fn until(&self, done: impl FnMut() -> Result<bool>) -> Result<()> {
        poll_until(self.0, "a collective", done)
    }
}

/// Carries out one rank's part of a collective, any number of times.
///
/// [`Program`] does so by running a schedule. A library with collectives of its own, such as MPI,
/// needs only the schedule's call and its input and output ranges.
pub trait Executor<T>: Sized {
    /// Prepares `schedule` for a transport that was connected to `peers`.
    fn prepare(transport: &mut T, schedule: &Schedule, peers: &[usize]) -> Result<Self>;

    /// Starts the collective. No other post may be using `buffer`.
    fn start<'a>(
        &'a mut self,
        transport: &'a mut T,
        buffer: &'a mut Lent,
    ) -> Result<impl InProgress + 'a>;

    /// Carries it out from start to end. A library may have a blocking call for that.
    #[inline]
    fn execute(&mut self, transport: &mut T, buffer: &mut Lent, wait: &impl Wait) -> Result<()> {
        self.start(transport, buffer)?.wait(wait)
    }

    /// Queues it `count` times with no wait between, as on a GPU, and gives `each` the nanoseconds
    /// that each one took.
    fn execute_queued(
        &mut self,
        _transport: &mut T,
        _buffer: &mut Lent,
        _wait: &impl Wait,
        _count: usize,
        _each: impl FnMut(u64),
    ) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "only NCCL can queue collectives"))
    }

    /// Runs the library's own barrier on all ranks, if it has one.
    #[inline]
    fn barrier(_transport: &mut T) -> Option<Result<()>> {
        None
    }
}

/// A collective that has started.
pub trait InProgress: Sized {
    /// Moves it along without blocking, and returns whether this rank's part is complete.
    fn test(&mut self) -> Result<bool>;

    /// Tests until it is complete.
    #[inline]
    fn wait(mut self, wait: &impl Wait) -> Result<()> {
        complete(wait, || self.test())
    }
}

/// Memory safety needs the post to be complete, so `wait` is not taken at its word.
#[inline]
fn complete(wait: &impl Wait, mut poll: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut done = false;
    while !done {
        wait.until(|| poll().inspect(|&now| done = now))?;
    }
    Ok(())
}

/// Waits for a post if there is a way to wait, and otherwise polls it once.
#[inline]
fn is_complete(wait: Option<&impl Wait>, mut poll: impl FnMut() -> Result<bool>) -> Result<bool> {
    match wait {
        Some(wait) => complete(wait, poll).map(|()| true),
        None => poll(),
    }
}

/// A schedule made ready to run, any number of times, without allocating.
pub struct Program {
    /// Their peers are link numbers.
    steps: Box<[Step]>,
    /// For each step that posts, the count that the transport gave it.
    counts: Box<[u64]>,
    kernel: Kernel,
    footprint: usize,
}

impl Program {
    /// Prepares `schedule` for a transport that was connected to `peers`.
    pub fn new(schedule: &Schedule, peers: &[usize]) -> Result<Self> {
        let links: HashMap<usize, usize> = peers.iter().copied().zip(0..).collect();
        let mut steps: Box<[Step]> = schedule.steps().into();
        for peer in steps.iter_mut().filter_map(Step::peer_mut) {
            *peer = *links.get(peer).ok_or_else(|| {
                Error::new(ErrorKind::InvalidInput, format_args!("no link leads to rank {peer}"))
            })?;
        }
        Ok(Self {
            counts: vec![0; steps.len()].into(),
            steps,
            kernel: schedule.call.reduction.kernel(),
            footprint: schedule.footprint(),
        })
    }

    /// Does this rank's part once. No other post may be using `buffer`, and none is afterwards.
    #[inline]
    pub fn run(
        &mut self,
        transport: &mut impl Messaging,
        buffer: &mut Lent,
        wait: &impl Wait,
    ) -> Result<()> {
        self.begin(transport, buffer)?.wait(wait)
    }

    #[inline]
    fn begin<'a, T>(
        &'a mut self,
        transport: &'a mut T,
        buffer: &'a mut Lent,
    ) -> Result<Running<'a, T>> {
        Burst::of(self.footprint).check(buffer.borrow_back()?.len())?;
        Ok(Running { program: self, transport, buffer, next: 0 })
    }

    /// Like [`run`](Self::run), giving up the CPU between polls and failing at `deadline`.
    pub fn run_until(
        &mut self,
        transport: &mut impl Messaging,
        buffer: &mut Lent,
        deadline: Instant,
    ) -> Result<()> {
        self.run(transport, buffer, &Deadline(deadline))
    }
}

impl<T: Messaging> Executor<T> for Program {
    fn prepare(_: &mut T, schedule: &Schedule, peers: &[usize]) -> Result<Self> {
        Self::new(schedule, peers)
    }

    #[inline]
    fn start<'a>(
        &'a mut self,
        transport: &'a mut T,
        buffer: &'a mut Lent,
    ) -> Result<impl InProgress + 'a> {
        let mut running = self.begin(transport, buffer)?;
        running.test().map(|_| running)
    }

    /// One pass through the steps, which is quicker than a start and a wait.
    #[inline]
    fn execute(&mut self, transport: &mut T, buffer: &mut Lent, wait: &impl Wait) -> Result<()> {
        self.run(transport, buffer, wait)
    }
}

/// It holds the transport and the buffer, so that neither can change between two steps.
struct Running<'a, T> {
    program: &'a mut Program,
    transport: &'a mut T,
    buffer: &'a Lent,
    /// The first step that is not done.
    next: usize,
}

impl<T: Messaging> InProgress for Running<'_, T> {
    #[inline]
    fn test(&mut self) -> Result<bool> {
        self.advance(None::<&Deadline>)
    }

    /// Spins on the one post that is due, which reacts sooner than a test of the whole.
    #[inline]
    fn wait(mut self, wait: &impl Wait) -> Result<()> {
        self.advance(Some(wait)).map(drop)
    }
}

impl<T: Messaging> Running<'_, T> {
    /// Returns whether all steps are done, which with `wait` they are.
    #[inline]
    fn advance(&mut self, wait: Option<&impl Wait>) -> Result<bool> {
        let Self { program, transport, buffer, next } = self;
        let base = buffer.address();
        // SAFETY: the schedule's operands lie in the footprint, apart from each other and from every
        // post of its own that could race with them, and the buffer is in no other post.
        // `Messaging` promises that a post reported complete is over.
        let operands = |from, into, len| unsafe {
            (
                slice::from_raw_parts(base.add(from), len),
                slice::from_raw_parts_mut(base.add(into), len),
            )
        };
        while let Some(step) = program.steps.get(*next) {
            match *step {
                Step::Send { peer, from, len } => {
                    let sent = transport.send(peer, buffer, Burst::of(len).at(from))?;
                    program.counts[*next] = sent.count;
                }
                Step::Receive { peer, into, len } => {
                    let received = transport.recv(peer, buffer, Burst::of(len).at(into))?;
                    program.counts[*next] = received.count;
                }
                Step::AwaitSend { peer: link, post } => {
                    let sent = Sent { link, count: program.counts[post] };
                    if !is_complete(wait, || transport.poll_sent(sent))? {
                        return Ok(false);
                    }
                }
                Step::AwaitReceive { peer: link, post } => {
                    let received = Received { link, count: program.counts[post] };
                    if !is_complete(wait, || transport.poll_received(received))? {
                        return Ok(false);
                    }
                }
                Step::Copy { from, into, len } => {
                    let (from, into) = operands(from, into, len);
                    into.copy_from_slice(from);
                }
                Step::Reduce { from, into, len } => {
                    let (from, into) = operands(from, into, len);
                    // SAFETY: the kernel suits this CPU. Buffers and their areas are aligned, and
                    // a reduction's schedule cuts them only between numbers.
                    unsafe { (program.kernel)(from, into) };
                }
            }
            *next += 1;
        }
        Ok(true)
    }
}
