//! A burst, checked and resolved to the addresses and keys that an adapter takes.

use super::handle::{invalid, unsupported};
use crate::{Access, Burst, Error, Lent, Remote, Result};
use fabbench_sys::verbs::{ibv_ah, ibv_sge};

/// The local side of evenly spaced messages. It lies within its buffer for the burst's count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) stride: u64,
    pub(super) len: u32,
    pub(super) key: u32,
}

impl Span {
    #[inline]
    pub(super) fn new(buffer: &Lent, burst: Burst, max_message: usize) -> Result<Self> {
        burst.check(buffer.len())?;
        match buffer.keys().verbs {
            Some(key) if burst.len <= max_message => Ok(Self {
                address: buffer.address() as u64 + burst.offset as u64,
                stride: if burst.count > 1 { burst.stride as u64 } else { 0 },
                len: burst.len as u32,
                key,
            }),
            key => Err(unfit(key.is_some(), burst.len, max_message)),
        }
    }

    /// The same, from message `index` on.
    #[inline]
    pub(super) fn skip(self, index: u64) -> Self {
        Self { address: self.address.wrapping_add(index.wrapping_mul(self.stride)), ..self }
    }

    /// Every `step`th message.
    pub(super) fn step_by(self, step: u64) -> Self {
        Self { stride: self.stride.wrapping_mul(step), ..self }
    }

    #[inline]
    pub(super) fn entry(self) -> ibv_sge {
        ibv_sge { addr: self.address, length: self.len, lkey: self.key }
    }

    /// An empty message has no scatter entry, since some adapters read a length of 0 as 2 GiB.
    #[inline]
    pub(super) fn entries(self) -> i32 {
        (self.len > 0).into()
    }
}

#[cold]
fn unfit(registered: bool, len: usize, max_message: usize) -> Error {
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Send,
    Access { access: Access, address: u64, key: u32 },
    Datagram { to: Destination, number: u32 },
}

/// The first of a run of send-queue requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) verb: Verb,
    pub(super) span: Span,
}

/// What a queue pair may be asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Limits {
    pub(super) max_message: usize,
    pub(super) reads: bool,
    pub(super) atomics: bool,
}

impl Limits {
    #[inline]
    pub(super) fn request(&self, verb: Verb, buffer: &Lent, burst: Burst) -> Result<Request> {
        Ok(Request { verb, span: Span::new(buffer, burst, self.max_message)? })
    }

    #[inline]
    pub(super) fn access(
        &self,
        access: Access,
        buffer: &Lent,
        burst: Burst,
        remote: &Remote,
    ) -> Result<Request> {
        let offset = if is_atomic(access) {
            self.check_atomic(burst, remote)?;
            0
        } else if access == Access::Read && !self.reads {
            return Err(unsupported("this device or its peer does not offer RDMA reads"));
        } else {
            burst.check(remote.len)?;
            burst.offset as u64
        };
        let (address, key) = (remote.address.wrapping_add(offset), remote.key as u32);
        self.request(Verb::Access { access, address, key }, buffer, burst)
    }

    fn check_atomic(&self, burst: Burst, remote: &Remote) -> Result<()> {
        if !self.atomics {
            Err(unsupported("this device or its peer does not offer atomic operations"))
        } else if burst.len != 8 || remote.len < 8 || !remote.address.is_multiple_of(8) {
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
    /// The same, from request `index` on.
    #[inline]
    pub(super) fn skip(mut self, index: u64) -> Self {
        match &mut self.verb {
            Verb::Send | Verb::Access { access: Access::FetchAdd(_), .. } => {}
            Verb::Access { access: Access::CompareSwap { expected, new }, .. } => {
                (*expected, *new) = (expected.wrapping_add(index), new.wrapping_add(index));
            }
            Verb::Access { address, .. } => {
                *address = address.wrapping_add(index.wrapping_mul(self.span.stride));
            }
            Verb::Datagram { number, .. } => *number = number.wrapping_add(index as u32),
        }
        Self { span: self.span.skip(index), ..self }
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
    pub(super) fn split_notice(&self) -> Option<(Self, Self)> {
        let Verb::Access { access: Access::WriteNotify, address, key } = self.verb else {
            return None;
        };
        let write = Self { verb: Verb::Access { access: Access::Write, address, key }, ..*self };
        Some((write, Self { verb: Verb::Send, span: Span { len: 0, stride: 0, ..self.span } }))
    }

    /// Whether it uses up one of the peer's receives.
    pub(super) fn takes_a_receive(&self) -> bool {
        !matches!(self.verb, Verb::Access { access, .. } if access != Access::WriteNotify)
    }
}
