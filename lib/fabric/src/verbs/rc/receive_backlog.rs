//! The receiving side of an RC link: keeps the adapter's queues filled from what the caller posted.

use crate::verbs::request::Span;
use crate::verbs::send_backlog::{BACKLOG, ReadyPair};
use crate::verbs::state::Reliable;
use crate::verbs::{ReceiveQueue, SharedReceiveQueue};
use crate::{Burst, Lent, Result};
use std::collections::VecDeque;

struct Waiting {
    buffer: Lent,
    span: Span,
    count: u64,
}

pub(super) struct ReceiveBacklog {
    backlog: VecDeque<Waiting>,
    shared: Option<SharedReceiveQueue>,
    /// The receives taken from the caller, and those handed to the adapter.
    accepted: u64,
    pub(super) started: u64,
    /// How many must be with the adapter whenever the caller has control.
    pub(super) depth: u64,
}

/// The link's receive queues. Receive `n` goes to queue `n` modulo their number.
#[inline]
fn queues<'a>(
    shared: &'a mut Option<SharedReceiveQueue>,
    pairs: &'a mut [ReadyPair<Reliable>],
) -> (u64, impl Iterator<Item = &'a mut ReceiveQueue>) {
    let pairs = if shared.is_some() { &mut [] } else { pairs };
    let count = pairs.len().max(1) as u64;
    let shared = shared.as_mut().map(SharedReceiveQueue::receives);
    (count, shared.into_iter().chain(pairs.iter_mut().filter_map(ReadyPair::receives)))
}

/// The usual case: one queue pair, with a receive queue of its own.
#[inline]
fn only_queue(pairs: &mut [ReadyPair<Reliable>]) -> Option<&mut ReceiveQueue> {
    if let [pair] = pairs { pair.receives() } else { None }
}

impl ReceiveBacklog {
    pub(super) fn new(shared: Option<SharedReceiveQueue>, depth: usize) -> Self {
        let backlog = VecDeque::with_capacity(BACKLOG);
        Self { backlog, shared, accepted: 0, started: 0, depth: depth as u64 }
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Posts or queues receives, and returns how many were ever accepted.
    #[inline]
    pub(super) fn submit(
        &mut self,
        pairs: &mut [ReadyPair<Reliable>],
        buffer: &Lent,
        burst: Burst,
    ) -> Result<u64> {
        let limits = pairs[0].limits();
        let span = Span::new(buffer, burst, limits.max_message, limits.place)?;
        self.accepted = self.accepted.saturating_add(burst.count);
        match only_queue(pairs) {
            _ if burst.count == 0 => {}
            Some(queue) if burst.count <= queue.room() && !self.is_waiting() => {
                // SAFETY: the span was just checked for these receives.
                unsafe { queue.post_span(buffer, span, burst.count) }?;
                self.started += burst.count;
            }
            _ => {
                self.backlog.push_back(Waiting { buffer: buffer.hold(), span, count: burst.count });
                self.refill(pairs)?;
            }
        }
        Ok(self.accepted)
    }

    pub(super) fn allow_short_messages(&mut self, pairs: &mut [ReadyPair<Reliable>]) {
        queues(&mut self.shared, pairs).1.for_each(ReceiveQueue::allow_short_messages);
    }

    /// Posts as much of the backlog as fits.
    pub(super) fn refill(&mut self, pairs: &mut [ReadyPair<Reliable>]) -> Result<()> {
        while let Some(next) = self.backlog.front_mut() {
            let (width, all) = queues(&mut self.shared, pairs);
            // How far each queue's next receive is from the link's next.
            let turn = if width == 1 { 0 } else { self.started % width };
            let offset =
                |index: u64| if index >= turn { index - turn } else { index + width - turn };
            let reach = all.zip(0..).map(|(queue, index)| offset(index) + queue.room() * width);
            let count = reach.fold(next.count, u64::min);
            for (queue, index) in queues(&mut self.shared, pairs).1.zip(0..) {
                let share = count.saturating_sub(offset(index)).div_ceil(width);
                if share > 0 {
                    let span = next.span.skip(offset(index)).step_by(width);
                    // SAFETY: these are some of the receives that the span was checked for.
                    unsafe { queue.post_span(&next.buffer, span, share) }?;
                }
            }
            self.started += count;
            (next.span, next.count) = (next.span.skip(count), next.count - count);
            if next.count > 0 {
                break;
            }
            self.backlog.pop_front();
        }
        Ok(())
    }

    /// The count up to which every receive is complete.
    #[inline]
    pub(super) fn done(&mut self, pairs: &mut [ReadyPair<Reliable>]) -> u64 {
        match only_queue(pairs) {
            Some(queue) => queue.done(),
            None => self.done_on_all(pairs),
        }
    }

    #[inline(never)]
    fn done_on_all(&mut self, pairs: &mut [ReadyPair<Reliable>]) -> u64 {
        let (width, all) = queues(&mut self.shared, pairs);
        all.zip(0..).map(|(queue, index)| queue.done() * width + index).min().unwrap_or(0)
    }
}
