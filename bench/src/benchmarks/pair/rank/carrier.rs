//! The ways to move one window. Each is a type, so that a timed loop is compiled for it alone.

use super::lane::{Contents, Lane};
use crate::measure::timer::Stopwatch;
use crate::protocol::pair::Op;
use fabbench_fabric::{Access, Burst, Messaging, Received, Result, Rma, Sent};
use fabbench_results::Condition;

pub trait Carrier<T: Messaging> {
    /// Whether the target learns of each window, and so can reply to it.
    const SEEN: bool = true;
    /// How it learns, where there is a choice.
    const ARRIVAL: Option<Condition> = None;
    /// Outboxes that take turns.
    const EDITIONS: u64 = 1;

    /// Posts window `index`.
    fn launch(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        watch: &Stopwatch,
    ) -> Result<Sent>;

    /// The receives that one window takes at its target.
    #[inline]
    fn receives(window: u64) -> u64 {
        window
    }

    /// Posts those receives.
    #[inline]
    fn arm(transport: &mut T, lane: &Lane, contents: &Contents, _index: u64) -> Result<Received> {
        transport.recv(
            lane.link,
            &lane.notices.nothing,
            Burst::of(0).times(Self::receives(contents.step.window)),
        )
    }

    /// Whether the partner's window `index`, which `received` stands for, is here.
    #[inline]
    fn arrived(
        transport: &mut T,
        _: &Lane,
        _: &Contents,
        _index: u64,
        received: Received,
    ) -> Result<bool> {
        transport.poll_received(received)
    }
}

/// Send and receive.
pub struct Sends;

impl<T: Messaging> Carrier<T> for Sends {
    #[inline]
    fn launch(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        _: &Stopwatch,
    ) -> Result<Sent> {
        transport.send(lane.link, lane.outboxes.get(index), contents.burst(index))
    }

    #[inline]
    fn arm(transport: &mut T, lane: &Lane, contents: &Contents, index: u64) -> Result<Received> {
        transport.recv(lane.link, lane.inboxes.get(index), contents.layout.burst(index))
    }
}

#[inline]
fn access(
    transport: &mut impl Rma,
    access: Access,
    lane: &Lane,
    contents: &Contents,
    index: u64,
) -> Result<Sent> {
    transport.access(
        lane.link,
        access,
        lane.outboxes.get(index),
        contents.burst(index),
        lane.remotes.get(index),
    )
}

/// Writes, reads or atomics, which the target does not see.
pub struct Silent;

impl<T: Rma> Carrier<T> for Silent {
    const SEEN: bool = false;

    #[inline]
    fn launch(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        _: &Stopwatch,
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
        access(transport, what, lane, contents, index)
    }
}

/// Writes with immediate data.
pub struct Immediate;

impl<T: Rma> Carrier<T> for Immediate {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalByImmediate);

    #[inline]
    fn launch(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        _: &Stopwatch,
    ) -> Result<Sent> {
        access(transport, Access::WriteNotify, lane, contents, index)
    }
}

/// Plain writes, and once they are complete a notice, so that the target can check each.
pub struct Announced;

impl<T: Rma> Carrier<T> for Announced {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalBySend);

    fn launch(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        watch: &Stopwatch,
    ) -> Result<Sent> {
        let written = access(transport, Access::Write, lane, contents, index)?;
        watch.wait(|| transport.poll_sent(written))?;
        transport.send(lane.link, &lane.notices.nothing, Burst::of(0))
    }

    fn receives(_: u64) -> u64 {
        1
    }
}

/// One plain write, whose last byte the target watches. Only where that byte proves the rest.
///
/// Two editions take turns, and they differ in every byte, so the byte awaited is never stale.
pub struct Polled;

impl<T: Rma> Carrier<T> for Polled {
    const ARRIVAL: Option<Condition> = Some(Condition::ArrivalByPolling);
    const EDITIONS: u64 = 2;

    #[inline]
    fn launch(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        _: &Stopwatch,
    ) -> Result<Sent> {
        access(transport, Access::Write, lane, contents, index)
    }

    #[inline]
    fn receives(_: u64) -> u64 {
        0
    }

    #[inline]
    fn arm(_: &mut T, _: &Lane, _: &Contents, _: u64) -> Result<Received> {
        Ok(Received::default())
    }

    #[inline]
    fn arrived(
        transport: &mut T,
        lane: &Lane,
        contents: &Contents,
        index: u64,
        _: Received,
    ) -> Result<bool> {
        let last = contents.step.size - 1;
        let here =
            lane.exposed.get(0).load(last) == contents.partners.edition(index & 1).byte(last);
        Ok(here || transport.progress().map(|()| false)?)
    }
}
