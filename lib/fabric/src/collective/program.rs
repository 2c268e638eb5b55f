//! The executor: runs any schedule on any transport.

use super::reduction::Kernel;
use super::{Schedule, Step};
use crate::{Burst, Error, ErrorKind, Lent, Messaging, Received, Result, Sent};
use std::collections::HashMap;
use std::slice;
use std::time::Instant;

/// How a rank passes the time until a post is complete, and when it gives up.
pub trait Wait {
    /// Why it may fail.
    type Error: From<Error>;

    /// Called after each poll that finds the post on `link` still pending.
    fn idle(&mut self, link: usize) -> Result<(), Self::Error>;
}

/// Yields the CPU between polls, up to a deadline.
struct Deadline(Instant);

impl Wait for Deadline {
    type Error = Error;

    fn idle(&mut self, _: usize) -> Result<()> {
        std::thread::yield_now();
        if Instant::now() > self.0 {
            return Err(Error::new(ErrorKind::TimedOut, "a collective did not complete in time"));
        }
        Ok(())
    }
}

/// A schedule made ready to run, any number of times, without allocating.
pub struct Program {
    /// Their peers are link numbers.
    steps: Box<[Step]>,
    /// For each step that posts, the count that the transport gave it.
    tickets: Box<[u64]>,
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
            tickets: vec![0; steps.len()].into(),
            steps,
            kernel: schedule.call.reduction.kernel(),
            footprint: schedule.footprint(),
        })
    }

    /// Does this rank's part once. No other post may be using `buffer`, and none is afterwards.
    #[inline]
    pub fn run<T: Messaging, W: Wait>(
        &mut self,
        transport: &mut T,
        buffer: &mut Lent,
        wait: &mut W,
    ) -> Result<(), W::Error> {
        Burst::of(self.footprint).check(buffer.borrow_back()?.len())?;
        let base = buffer.address();
        // SAFETY: the schedule's operands lie in the footprint, apart from each other and from every
        // post of its own that could race with them, and the buffer is in no other post.
        let operands = |from, into, len| unsafe {
            (
                slice::from_raw_parts(base.add(from), len),
                slice::from_raw_parts_mut(base.add(into), len),
            )
        };
        for (number, step) in self.steps.iter().enumerate() {
            match *step {
                Step::Send { peer, from, len } => {
                    let sent = transport.send(peer, buffer, Burst::of(len).at(from))?;
                    self.tickets[number] = sent.count;
                }
                Step::Receive { peer, into, len } => {
                    let received = transport.recv(peer, buffer, Burst::of(len).at(into))?;
                    self.tickets[number] = received.count;
                }
                Step::AwaitSend { peer: link, post } => {
                    let sent = Sent { link, count: self.tickets[post] };
                    while !transport.poll_sent(sent)? {
                        wait.idle(link)?;
                    }
                }
                Step::AwaitReceive { peer: link, post } => {
                    let received = Received { link, count: self.tickets[post] };
                    while !transport.poll_received(received)? {
                        wait.idle(link)?;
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
                    unsafe { (self.kernel)(from, into) };
                }
            }
        }
        Ok(())
    }

    /// The same, giving up the CPU between polls and failing at `deadline`.
    pub fn run_until(
        &mut self,
        transport: &mut impl Messaging,
        buffer: &mut Lent,
        deadline: Instant,
    ) -> Result<()> {
        self.run(transport, buffer, &mut Deadline(deadline))
    }
}
