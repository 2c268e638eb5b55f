//! A burst, checked and resolved to the addresses and keys that an adapter takes.

use super::handle::{invalid, unsupported};
use crate::memory::VERBS_KEYS;
use crate::{Access, Burst, Error, Lent, Remote, Result};
use fabbench_sys::verbs::{ibv_ah, ibv_sge};

/// The local side of evenly spaced messages. It lies within its buffer for the burst's count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    start: u64,
    /// From `start` to the current message.
    pub(super) offset: u64,
    stride: u64,
    /// The offset at which messages return to `start`. Always above `stride`.
    period: u64,
    pub(super) len: u32,
    pub(super) key: u32,
}

impl Span {
    /// `place` says which of the buffer's keys to take.
    #[inline]
    pub(super) fn new(
        buffer: &Lent,
        burst: Burst,
        max_message: usize,
        place: usize,
    ) -> Result<Self> {
        let places = burst.places();
        places.check(buffer.len())?;
        let stride = if places.count > 1 { burst.stride as u64 } else { 0 };
        let cycles = places.count < burst.count && stride > 0;
        match buffer.keys().verbs[place % VERBS_KEYS] {
            Some(key) if burst.len <= max_message => Ok(Self {
                start: buffer.address() as u64 + burst.offset as u64,
                offset: 0,
                stride,
                period: if cycles { places.count * stride } else { u64::MAX },
                len: burst.len as u32,
                key,
            }),
            key => Err(unusable_buffer_or_size(key.is_some(), burst.len, max_message)),
        }
    }

    /// One byte of a registered buffer, for every message.
    pub(super) fn byte(address: *mut u8, key: u32) -> Self {
        Self { start: address as u64, offset: 0, stride: 0, period: u64::MAX, len: 1, key }
    }

    /// Moves to the next message.
    #[inline]
    pub(super) fn advance(&mut self) {
        let next = self.offset.wrapping_add(self.stride);
        self.offset = if next >= self.period { next - self.period } else { next };
    }

    /// The same, from message `index` on.
    #[inline]
    pub(super) fn skip(self, index: u64) -> Self {
        Self { offset: self.offset_after(self.offset, index), ..self }
    }

    /// Every `step`th message.
    #[inline]
    pub(super) fn step_by(self, step: u64) -> Self {
        Self { stride: self.offset_after(0, step), ..self }
    }

    #[inline]
    fn offset_after(self, offset: u64, messages: u64) -> u64 {
        let far = u128::from(offset) + u128::from(messages) * u128::from(self.stride);
        (if far < self.period.into() { far } else { far % u128::from(self.period) }) as u64
    }

    #[inline]
    pub(super) fn address(self) -> u64 {
        self.start + self.offset
    }

    #[inline]
    pub(super) fn entry(self) -> ibv_sge {
        ibv_sge { addr: self.address(), length: self.len, lkey: self.key }
    }

    /// An empty message has no scatter entry, since some adapters read a length of 0 as 2 GiB.
    #[inline]
    pub(super) fn entries(self) -> i32 {
        (self.len > 0).into()
    }
}

#[cold]
fn unusable_buffer_or_size(registered: bool, len: usize, max_message: usize) -> Error {
    if registered {
        invalid(format_args!("a message of {len} bytes is above the path's limit of {max_message}"))
            .advise("Use smaller messages")
    } else {
        invalid("the buffer is not registered")
            .advise("Allocate or register it with this transport")
    }
}

/// Where datagrams go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Destination {
    pub(super) handle: *mut ibv_ah,
    pub(super) queue_pair: u32,
    pub(super) key: u32,
}

/// The remote side of one-sided operations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Target {
    start: u64,
    /// Whether the remote address moves as the local one does.
    moves: bool,
    pub(super) key: u32,
}

impl Target {
    /// The remote address for the current message of `span`.
    #[inline]
    pub(super) fn address(self, span: Span) -> u64 {
        self.start.wrapping_add(if self.moves { span.offset } else { 0 })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Send,
    Access { access: Access, target: Target },
    Datagram { to: Destination, number: u32 },
}

/// The first of a run of send-queue requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) verb: Verb,
    pub(super) span: Span,
    /// Whether the run's last request may go without a completion.
    pub(super) unsignalled: bool,
}

/// What a queue pair may be asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Limits {
    pub(super) max_message: usize,
    /// Which of a buffer's keys its domain has.
    pub(super) place: usize,
    pub(super) reads: bool,
    pub(super) atomics: bool,
    /// As on iWARP, where a read's target needs a key for remote writes.
    pub(super) reads_are_remote_writes: bool,
    /// What is sent in place of an empty message.
    pub(super) empty_send: Option<Span>,
}

impl Limits {
    #[inline]
    pub(super) fn request(&self, verb: Verb, buffer: &Lent, burst: Burst) -> Result<Request> {
        let mut span = Span::new(buffer, burst, self.max_message, self.place)?;
        if span.len == 0 && matches!(verb, Verb::Send) {
            span = self.empty_send.unwrap_or(span);
        }
        Ok(Request { verb, span, unsignalled: burst.unsignalled })
    }

    #[inline]
    pub(super) fn access(
        &self,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<Request> {
        let moves = burst.cycle > 0 || !is_atomic(access);
        let remote_side = if moves { burst.places() } else { Burst::of(burst.len) };
        if is_atomic(access) {
            self.check_atomic(remote_side, remote)?;
        } else if access == Access::Read && !self.reads {
            return Err(unsupported("this device or its peer does not offer RDMA reads"));
        }
        remote_side.check(remote.len)?;
        let start = remote.address.wrapping_add(remote_side.offset as u64);
        let target = Target { start, moves, key: remote.key as u32 };
        self.request(Verb::Access { access, target }, buffer, burst)
    }

    fn check_atomic(&self, words: Burst, remote: &Remote) -> Result<()> {
        let aligned = (remote.address | (words.offset | words.stride) as u64).is_multiple_of(8);
        if !self.atomics {
            Err(unsupported("this device or its peer does not offer atomic operations"))
        } else if words.len != 8 || remote.len < 8 || !aligned {
            Err(invalid("an atomic operation acts on exactly 8 aligned bytes"))
        } else {
            Ok(())
        }
    }
}

#[inline]
fn is_atomic(access: Access) -> bool {
    matches!(access, Access::FetchAdd(_) | Access::CompareSwap { .. })
}

impl Request {
    /// Moves to the next request.
    #[inline]
    pub(super) fn advance(&mut self) {
        self.span.advance();
        match &mut self.verb {
            Verb::Access { access: Access::CompareSwap { expected, new }, target }
                if !target.moves || self.span.offset == 0 =>
            {
                (*expected, *new) = (expected.wrapping_add(1), new.wrapping_add(1));
            }
            Verb::Datagram { number, .. } => *number = number.wrapping_add(1),
            _ => {}
        }
    }

    /// The same, from request `index` on. That must be no further than the posted ones reach.
    pub(super) fn skip(mut self, index: u64) -> Self {
        (0..index).for_each(|_| self.advance());
        self
    }

    /// Whether every request of the run is the same.
    #[inline]
    pub(super) fn repeats(&self) -> bool {
        let counts = matches!(
            self.verb,
            Verb::Datagram { .. } | Verb::Access { access: Access::CompareSwap { .. }, .. }
        );
        self.span.stride == 0 && !counts
    }

    /// Whether it carries data to the peer, which can then go inline.
    #[inline]
    pub(super) fn pushes(&self) -> bool {
        !matches!(self.verb, Verb::Access { access, .. } if access == Access::Read || is_atomic(access))
    }

    /// A write that notifies, as a plain write and an empty message.
    pub(super) fn split_notification(&self, limits: &Limits) -> Option<(Self, Self)> {
        let Verb::Access { access: Access::WriteNotify, target } = self.verb else { return None };
        let write = Self { verb: Verb::Access { access: Access::Write, target }, ..*self };
        let span = limits.empty_send.unwrap_or(Span { len: 0, stride: 0, ..self.span });
        Some((write, Self { verb: Verb::Send, span, ..*self }))
    }

    /// In place of an empty read, a read of `remote`'s first byte, which even an empty region has.
    pub(super) fn read_first_byte(self, remote: &Remote, into: Span) -> Self {
        let target = Target { start: remote.address, moves: false, key: remote.key as u32 };
        Self { verb: Verb::Access { access: Access::Read, target }, span: into, ..self }
    }

    /// Whether it uses up one of the peer's receives.
    pub(super) fn takes_a_receive(&self) -> bool {
        !matches!(self.verb, Verb::Access { access, .. } if access != Access::WriteNotify)
    }
}
