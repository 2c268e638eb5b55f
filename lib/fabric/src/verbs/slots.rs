//! The state of a work queue: what is posted, what is complete, and which buffers are in use.

use super::QueueOptions;
use super::handle::{AnyHandle, status};
use crate::{Error, ErrorKind, Lent, Result};
use libc::c_int;
use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

/// The deepest work queue. A request's id holds only 16 bits of its number.
pub(super) const MAX_DEPTH: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Send,
    Receive,
    /// Receives that any of several queue pairs may take, and so finish out of order.
    SharedReceive,
}

/// What the completion queue knows of one work queue.
pub(super) struct QueueState {
    /// The requests before this one are all complete.
    done: Cell<u64>,
    /// Receives that finished ahead of an earlier one, as those of a shared queue can.
    early: Box<[Cell<bool>]>,
    pub(super) role: Role,
    /// Whether a message shorter than its receive is a failure.
    pub(super) exact: Cell<bool>,
    pub(super) tag: usize,
    pub(super) label: String,
}

impl QueueState {
    /// Counts the request whose number ends in these bits.
    #[inline]
    pub(super) fn record(&self, low_bits: u16) {
        let mut done = self.done.get();
        let number = done + u64::from(low_bits.wrapping_sub(done as u16));
        if self.early.is_empty() {
            return self.done.set(number + 1);
        }
        let flag = |number: u64| &self.early[number as usize & (self.early.len() - 1)];
        flag(number).set(true);
        while flag(done).replace(false) {
            done += 1;
        }
        self.done.set(done);
    }
}

/// A work queue's slots, and the buffers that its requests use.
///
/// Adapters free a slot only when a completion at or after it is polled, so that is what counts.
pub(super) struct Slots {
    pub(super) state: Rc<QueueState>,
    /// Bits 16 to 31 of each request's id. Below is its number, and above a receive's length.
    pub(super) id: u64,
    depth: u64,
    posted: u64,
    /// Each buffer, with the count of requests at which it is free.
    holds: VecDeque<(u64, Lent)>,
    owner: Rc<dyn AnyHandle>,
}

impl Slots {
    /// The slots of `owner`'s queue, which is number `index` on its completion queue.
    pub(super) fn new(
        owner: Rc<dyn AnyHandle>,
        role: Role,
        index: u16,
        options: &QueueOptions,
    ) -> Self {
        let depth = options.depth(role);
        let flags = if role == Role::SharedReceive { depth.next_power_of_two() } else { 0 };
        let state = Rc::new(QueueState {
            done: Cell::new(0),
            early: vec![Cell::new(false); flags].into(),
            role,
            exact: Cell::new(options.exact_lengths && role != Role::Send),
            tag: options.tag,
            label: options.label.clone(),
        });
        let holds = VecDeque::with_capacity(depth + 1);
        Self { state, id: u64::from(index) << 16, depth: depth as u64, posted: 0, holds, owner }
    }

    #[inline]
    pub(super) fn room(&self) -> u64 {
        self.depth - (self.posted - self.state.done.get())
    }

    #[inline]
    pub(super) fn posted(&self) -> u64 {
        self.posted
    }

    /// How many requests are complete. It lets go of their buffers.
    #[inline]
    pub(super) fn done(&mut self) -> u64 {
        let done = self.state.done.get();
        while self.holds.front().is_some_and(|(until, _)| *until <= done) {
            self.holds.pop_front();
        }
        done
    }

    /// Takes `count` slots for requests on `buffer`, and returns the number of the first.
    #[inline]
    pub(super) fn claim(&mut self, buffer: &Lent, count: u64) -> Result<u64> {
        if count > self.room() {
            return Err(self.full(count));
        }
        let first = self.posted;
        self.posted += count;
        match self.holds.back_mut() {
            Some((until, held)) if held.is(buffer) => *until = self.posted,
            _ => {
                self.done();
                self.holds.push_back((self.posted, buffer.hold()));
            }
        }
        Ok(first)
    }

    #[cold]
    fn full(&self, count: u64) -> Error {
        let cause = format!("{count} requests do not fit in {} free slots", self.room());
        Error::new(ErrorKind::Exhausted, cause).advise("Poll the completion queue first")
    }

    #[cold]
    pub(super) fn refusal(&self, verb: &str, code: c_int) -> Error {
        let error = status(code).err().unwrap_or_else(|| std::io::ErrorKind::Other.into());
        Error::os(ErrorKind::Transfer, format_args!("{verb} on {}", self.state.label), error)
            .advise("The queue may have failed: look for the driver's messages in `dmesg`")
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.owner.keep(Box::new(std::mem::take(&mut self.holds)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(done: u64, early: usize) -> QueueState {
        let early = vec![Cell::new(false); early].into();
        QueueState {
            done: Cell::new(done),
            early,
            role: Role::Send,
            exact: Cell::new(false),
            tag: 0,
            label: String::new(),
        }
    }

    #[test]
    fn a_completion_covers_earlier_sends_across_the_wrap_of_its_number() {
        let sends = state(0x2_fff0, 0);
        sends.record(0x000f);
        assert_eq!(sends.done.get(), 0x3_0010);
    }

    #[test]
    fn a_shared_queue_counts_only_an_unbroken_run() {
        let receives = state(0xffff, 4);
        let seen = [1, 0, 0xffff, 2].map(|number| {
            receives.record(number);
            receives.done.get()
        });
        assert_eq!(seen, [0xffff, 0xffff, 0x1_0002, 0x1_0003]);
    }
}
