//! The ways to move one window. Each is a type, so that a timed loop is compiled for it alone.

use super::buffers::{Contents, PeerBuffers};
use crate::catalog::Op;
use crate::measure::timer::Timer;
use fabbench_fabric::{Access, Burst, Messaging, Received, Result, Rma, Sent};
use fabbench_results::Condition;

pub trait TransferMethod<T: Messaging> {
    /// Whether the target learns of each window, and so can reply to it.
    const NOTIFIES_TARGET: bool = true;
    /// How it learns, where there is a choice.
    const ARRIVAL: Option<Condition> = None;
    /// Send buffers that take turns.
    const GENERATIONS: u64 = 1;

    /// Posts window `index`.
    fn post(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        timer: &Timer,
    ) -> Result<Sent>;

    /// The receives that one window takes at its target.
    #[inline]
    fn receives(window: u64) -> u64 {
        window
    }

    /// Posts those receives.
    #[inline]
    fn post_receives(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        _index: u64,
    ) -> Result<Received> {
        transport.recv(
            buffers.link,
            &buffers.signals.empty,
            Burst::of(0).times(Self::receives(contents.step.window)),
        )
    }

    /// Whether the partner's window `index`, which `received` stands for, is here.
    #[inline]
    fn arrived(
        transport: &mut T,
        _: &PeerBuffers,
        _: &Contents,
        _index: u64,
        received: Received,
    ) -> Result<bool> {
        transport.poll_received(received)
    }
}

/// Send and receive.
pub struct Sends;

impl<T: Messaging> TransferMethod<T> for Sends {
    #[inline]
    fn post(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        _: &Timer,
    ) -> Result<Sent> {
        transport.send(buffers.link, buffers.send_buffers.get(index), contents.burst(index))
    }

    #[inline]
    fn post_receives(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
    ) -> Result<Received> {
        transport.recv(
            buffers.link,
            buffers.receive_buffers.get(index),
            contents.layout.burst(index),
        )
    }
}

#[inline]
fn access(
    transport: &mut impl Rma,
    access: Access,
    buffers: &PeerBuffers,
    contents: &Contents,
    index: u64,
) -> Result<Sent> {
    transport.access(
        buffers.link,
        access,
        buffers.send_buffers.get(index),
        contents.burst(index),
        buffers.remotes.get(index),
    )
}

/// Writes, reads or atomics, which the target does not see.
pub struct OneSided;

impl<T: Rma> TransferMethod<T> for OneSided {
    const NOTIFIES_TARGET: bool = false;

    #[inline]
    fn post(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        _: &Timer,
    ) -> Result<Sent> {
        let what = match contents.op {
            Op::Read => Access::Read,
            Op::FetchAdd => Access::FetchAdd(1),
            Op::CmpSwap => {
                let expected = contents.counter(index);
                Access::CompareSwap { expected, new: expected.wrapping_add(1) }
            }
            Op::Send | Op::Write | Op::WriteImm => Access::Write,
        };
        access(transport, what, buffers, contents, index)
    }
}

/// Writes with immediate data.
pub struct WriteWithImmediate;

impl<T: Rma> TransferMethod<T> for WriteWithImmediate {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalByImmediate);

    #[inline]
    fn post(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        _: &Timer,
    ) -> Result<Sent> {
        access(transport, Access::WriteNotify, buffers, contents, index)
    }
}

/// Plain writes, and once they are complete a signal, so that the target can check each.
pub struct WriteThenSend;

impl<T: Rma> TransferMethod<T> for WriteThenSend {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalBySend);

    fn post(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        timer: &Timer,
    ) -> Result<Sent> {
        let written = access(transport, Access::Write, buffers, contents, index)?;
        timer.wait(|| transport.poll_sent(written))?;
        transport.send(buffers.link, &buffers.signals.empty, Burst::of(0))
    }

    fn receives(_: u64) -> u64 {
        1
    }
}

/// One plain write, whose last byte the target watches. Only where that byte proves the rest.
///
/// Two generations take turns, and they differ in every byte, so the byte awaited is never stale.
pub struct PolledWrite;

impl<T: Rma> TransferMethod<T> for PolledWrite {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalByPolling);
    const GENERATIONS: u64 = 2;

    #[inline]
    fn post(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        _: &Timer,
    ) -> Result<Sent> {
        access(transport, Access::Write, buffers, contents, index)
    }

    #[inline]
    fn receives(_: u64) -> u64 {
        0
    }

    #[inline]
    fn post_receives(_: &mut T, _: &PeerBuffers, _: &Contents, _: u64) -> Result<Received> {
        Ok(Received::default())
    }

    #[inline]
    fn arrived(
        transport: &mut T,
        buffers: &PeerBuffers,
        contents: &Contents,
        index: u64,
        _: Received,
    ) -> Result<bool> {
        let last = contents.step.size - 1;
        let here =
            buffers.exposed.get(0).load(last) == contents.partners.generation(index & 1).byte(last);
        Ok(here || transport.progress().map(|()| false)?)
    }
}
