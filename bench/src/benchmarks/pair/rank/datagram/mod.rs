//! One step on a transport that may lose messages. Loss is counted, and never ends a run.

pub mod endpoint;
pub mod pings;
pub mod streams;

pub use endpoint::MOST_IN_A_WINDOW;

use super::{StepContext, barrier_before};
use crate::benchmarks::layout::Layout;
use crate::catalog::Op;
use crate::control::Rank;
use crate::measure::payload::{Area, Payload};
use crate::measure::timer::Timer;
use crate::protocol::pair::{PairReply, Role, Step, Timing};
use endpoint::Endpoint;
use fabbench_fabric::{Datagram, Lent, Result, send_mail};
use pings::{Pings, echo};
use std::time::Duration;
use streams::Streams;

/// Polls between looks at the mailbox, once a rank only answers.
const POLLS_PER_MAIL_CHECK: u32 = 256;

/// What lasts from one step to the next.
#[derive(Default)]
pub struct Unreliable {
    outgoing: Option<Lent>,
    /// Windows are numbered on across steps, so that late datagrams from an earlier one are ignored.
    next_window: u64,
}

/// How a step went.
struct Finished {
    elapsed: Duration,
    lost: Option<u64>,
    next_window: u64,
}

impl Unreliable {
    pub fn step<T: Datagram>(&mut self, context: StepContext<T>, step: Step) -> Result<PairReply> {
        let StepContext { rank, setup, transport, timer, meter } = context;
        let (role, verify) = (&setup.role, setup.handling.verify);
        let outgoing = match &mut self.outgoing {
            Some(outgoing) => outgoing,
            none => none.insert(transport.allocate(step.capacity)?.lend()),
        };
        let (layout, own) =
            (Layout::new(step.size, step.window, setup.handling), outgoing.borrow_back()?);
        for message in layout.messages(0) {
            let payload = Payload::new(step.seed, rank.number);
            payload.fill(&mut Area::Own(&mut own[message]), 0..step.size)?;
        }
        let partners = Payload::new(step.seed, role.partners[0]);
        let mut end = Endpoint::new(
            transport,
            (outgoing, layout.burst(0)),
            partners,
            verify,
            step,
            self.next_window,
            timer,
        );
        barrier_before(rank, role, || Ok(()))?;
        let run = if role.pattern.is_stream() { stream } else { ping_pong };
        let Finished { elapsed, lost, next_window } =
            meter.time(|| run(&mut end, rank, role, timer))?;
        end.flush(timer)?;
        // Where the adapter is software, a last send may complete only while its target still polls.
        barrier_before(rank, role, || end.receive(next_window, |_, _, _| ()))?;
        self.next_window = next_window;
        let timing =
            role.leads.then(|| Timing { samples: timer.samples(), elapsed, until_all: elapsed });
        Ok(PairReply { timing, lost, ..PairReply::default() })
    }
}

fn ping_pong<T: Datagram>(
    end: &mut Endpoint<T>,
    rank: &mut Rank,
    role: &Role,
    timer: &mut Timer,
) -> Result<Finished> {
    if !role.leads {
        let mut newest = end.first;
        let next_window = answer_until_mail(rank, role, timer, || echo(end, &mut newest, timer))?;
        return Ok(Finished { elapsed: Duration::ZERO, lost: None, next_window });
    }
    let mut pings = Pings::new(end.first);
    pings.run(end, end.step.warm_up, true, timer)?;
    let lost = Some(pings.run(end, end.step.samples, false, timer)?);
    let finished = Finished { elapsed: timer.since_start(), lost, next_window: pings.next };
    send_mail(rank, role.partners[0], &pings.next).map(|()| finished)
}

fn stream<T: Datagram>(
    end: &mut Endpoint<T>,
    rank: &mut Rank,
    role: &Role,
    timer: &mut Timer,
) -> Result<Finished> {
    let (step, two_way) = (end.step, !role.pattern.is_one_way(Op::Send));
    let (mut streams, mut elapsed) = (Streams::new(end.first, step), Duration::ZERO);
    let next_window = end.first + step.warm_up + step.samples;
    if role.leads || two_way {
        elapsed = streams.send_all(end, role.leads, two_way, timer)?;
    }
    // The leader writes first, so that no mail disturbs its timing.
    if role.leads {
        send_mail(rank, role.partners[0], &next_window)?;
    }
    answer_until_mail(rank, role, timer, || streams.poll(end, timer))?;
    if !role.leads {
        send_mail(rank, role.partners[0], &next_window)?;
    }
    let lost = (two_way || !role.leads)
        .then(|| (step.samples * step.window).saturating_sub(streams.arrived));
    Ok(Finished { elapsed, lost, next_window })
}

/// Any last datagram could be lost, so the end of a step comes by mail. Returns the next window.
fn answer_until_mail(
    rank: &mut Rank,
    role: &Role,
    timer: &Timer,
    mut answer: impl FnMut() -> Result<()>,
) -> Result<u64> {
    let (mut polls, mut mail) = (0u32, None);
    timer.wait(|| {
        answer()?;
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(POLLS_PER_MAIL_CHECK) {
            mail = rank.poll_mail(role.partners[0])?;
        }
        Ok(mail.is_some())
    })?;
    Ok(mail.unwrap_or_default())
}
