//! The ways to move one window. Each is a type, so that a timed loop is compiled for it alone.

use super::buffers::{Contents, PeerBuffers};
use crate::catalog::Op;
use crate::measure::timer::Timer;
use fabbench_fabric::{Access, Burst, ExchangeCalls, Messaging, Received, Result, Rma, Sent};
use fabbench_results::Condition;

/// One numbered window of messages, to or from one partner.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub buffers: &'a PeerBuffers,
    pub contents: &'a Contents,
    pub index: u64,
}

impl Window<'_> {
    #[inline]
    fn access(self, transport: &mut impl Rma, access: Access) -> Result<Sent> {
        let Self { buffers, contents, index } = self;
        let (local, remote) = (buffers.send_buffers.get(index), buffers.remotes.get(index));
        transport.access(buffers.link, access, local, contents.burst(index), remote)
    }
}

pub trait TransferMethod<T: Messaging> {
    /// Whether the target learns of each window, and so can reply to it.
    const NOTIFIES_TARGET: bool = true;
    /// How it learns, where there is a choice.
    const ARRIVAL: Option<Condition> = None;
    /// Send buffers that take turns.
    const GENERATIONS: u64 = 1;

    fn post(transport: &mut T, window: Window, timer: &Timer) -> Result<Sent>;

    /// The receives that one window takes at its target.
    #[inline]
    fn receives(window: u64) -> u64 {
        window
    }

    /// Posts those receives.
    #[inline(always)]
    fn post_receives(transport: &mut T, window: Window) -> Result<Received> {
        let receives = Burst::of(0).times(Self::receives(window.contents.step.window));
        transport.recv(window.buffers.link, &window.buffers.signals.empty, receives)
    }

    /// Whether the partner's window, which `received` stands for, is here.
    #[inline]
    fn arrived(transport: &mut T, _: Window, received: Received) -> Result<bool> {
        transport.poll_received(received)
    }
}

/// Send and receive.
pub struct Sends;

impl<T: Messaging> TransferMethod<T> for Sends {
    #[inline(always)]
    fn post(transport: &mut T, window: Window, _: &Timer) -> Result<Sent> {
        let Window { buffers, contents, index } = window;
        transport.send(buffers.link, buffers.send_buffers.get(index), contents.burst(index))
    }

    #[inline(always)]
    fn post_receives(transport: &mut T, window: Window) -> Result<Received> {
        let Window { buffers, contents, index } = window;
        let burst = contents.layout.burst(index);
        transport.recv(buffers.link, buffers.receive_buffers.get(index), burst)
    }
}

/// One message each way with the calls of IMB's `PingPing`. Both are complete once they are posted.
pub struct Exchanges;

impl<T: Messaging> TransferMethod<T> for Exchanges {
    #[inline(always)]
    fn post(transport: &mut T, window: Window, _: &Timer) -> Result<Sent> {
        let Window { buffers, contents, index } = window;
        let link = &[buffers.link][..];
        let (to, from) =
            ((link, buffers.send_buffers.get(index)), (link, buffers.receive_buffers.get(index)));
        transport.exchange(ExchangeCalls::BlockingReceive, to, from, contents.burst(index))?;
        Ok(Sent::default())
    }

    #[inline]
    fn receives(_: u64) -> u64 {
        0
    }

    #[inline(always)]
    fn post_receives(_: &mut T, _: Window) -> Result<Received> {
        Ok(Received::default())
    }

    #[inline]
    fn arrived(_: &mut T, _: Window, _: Received) -> Result<bool> {
        Ok(true)
    }
}

/// Writes, reads or atomics, which the target does not see.
pub struct OneSided;

impl<T: Rma> TransferMethod<T> for OneSided {
    const NOTIFIES_TARGET: bool = false;

    #[inline(always)]
    fn post(transport: &mut T, window: Window, _: &Timer) -> Result<Sent> {
        let what = match window.contents.op {
            Op::Read => Access::Read,
            Op::FetchAdd => Access::FetchAdd(1),
            Op::CmpSwap => {
                let expected = window.contents.counter(window.index);
                Access::CompareSwap { expected, new: expected.wrapping_add(1) }
            }
            Op::Send | Op::Write | Op::WriteImm => Access::Write,
        };
        window.access(transport, what)
    }
}

/// Writes with immediate data.
pub struct WriteWithImmediate;

impl<T: Rma> TransferMethod<T> for WriteWithImmediate {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalByImmediate);

    #[inline(always)]
    fn post(transport: &mut T, window: Window, _: &Timer) -> Result<Sent> {
        window.access(transport, Access::WriteNotify)
    }
}

/// Plain writes, and once they are complete a signal, so that the target can check each.
pub struct WriteThenSend;

impl<T: Rma> TransferMethod<T> for WriteThenSend {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalBySend);

    fn post(transport: &mut T, window: Window, timer: &Timer) -> Result<Sent> {
        let written = window.access(transport, Access::Write)?;
        timer.wait(|| transport.poll_sent(written))?;
        transport.send(window.buffers.link, &window.buffers.signals.empty, Burst::of(0))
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

    #[inline(always)]
    fn post(transport: &mut T, window: Window, _: &Timer) -> Result<Sent> {
        window.access(transport, Access::Write)
    }

    #[inline]
    fn receives(_: u64) -> u64 {
        0
    }

    #[inline(always)]
    fn post_receives(_: &mut T, _: Window) -> Result<Received> {
        Ok(Received::default())
    }

    #[inline]
    fn arrived(transport: &mut T, window: Window, _: Received) -> Result<bool> {
        let Window { buffers, contents, index } = window;
        let last = contents.step.size - 1;
        let here =
            buffers.exposed.get(0).load(last) == contents.partners.generation(index & 1).byte(last);
        Ok(here || transport.progress().map(|()| false)?)
    }
}
