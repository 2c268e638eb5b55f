//! One step on a transport that may lose messages. Loss is counted, and never ends a run.

mod end;
mod pings;
mod streams;

pub use end::MOST_IN_A_WINDOW;

use super::{Post, meet_all};
use crate::benchmarks::layout::Layout;
use crate::control::Rank;
use crate::measure::payload::{Area, Payload};
use crate::measure::timer::Stopwatch;
use crate::protocol::pair::{Outcome, Part, Pattern, Step, Timing};
use end::End;
use fabbench_fabric::{Datagram, Lent, Result, send_mail};
use pings::{Pings, echo};
use std::time::Duration;
use streams::Streams;

/// Polls between looks at the mailbox, once a rank only answers.
const POLLS_PER_LOOK: u32 = 256;

/// What lasts from one step to the next.
#[derive(Default)]
pub struct Lossy {
    outbox: Option<Lent>,
    /// Windows are numbered on across steps, so that stragglers from an earlier one are ignored.
    next_window: u64,
}

/// How a step went.
struct Tally {
    elapsed: Duration,
    lost: Option<u64>,
    next_window: u64,
}

impl Lossy {
    pub fn step<T: Datagram>(&mut self, post: Post<T>, step: Step) -> Result<Outcome> {
        let Post { rank, setup, transport, watch, meter } = post;
        let (part, verify) = (&setup.part, setup.handling.verify);
        let outbox = match &mut self.outbox {
            Some(outbox) => outbox,
            none => none.insert(transport.allocate(step.capacity)?.lend()),
        };
        let (layout, own) =
            (Layout::new(step.size, step.window, setup.handling), outbox.borrow_back()?);
        for message in layout.messages(0) {
            let payload = Payload::new(step.seed, rank.number);
            payload.fill(&mut Area::Own(&mut own[message]), 0..step.size)?;
        }
        let partners = Payload::new(step.seed, part.partners[0]);
        let mut end = End::new(
            transport,
            (outbox, layout.burst(0)),
            partners,
            verify,
            step,
            self.next_window,
            watch,
        );
        meet_all(rank, part, || Ok(()))?;
        let run = if part.pattern.is_stream() { stream } else { ping_pong };
        let Tally { elapsed, lost, next_window } =
            meter.time(|| run(&mut end, rank, part, watch))?;
        end.flush(watch)?;
        self.next_window = next_window;
        let timing =
            part.leads.then(|| Timing { samples: watch.samples(), elapsed, until_all: elapsed });
        Ok(Outcome { timing, lost, ..Outcome::default() })
    }
}

fn ping_pong<T: Datagram>(
    end: &mut End<T>,
    rank: &mut Rank,
    part: &Part,
    watch: &mut Stopwatch,
) -> Result<Tally> {
    if !part.leads {
        let mut newest = end.first;
        let next_window = answer_until_told(rank, part, watch, || echo(end, &mut newest, watch))?;
        return Ok(Tally { elapsed: Duration::ZERO, lost: None, next_window });
    }
    let mut pings = Pings::new(end.first);
    pings.run(end, end.step.warm_up, true, watch)?;
    let lost = Some(pings.run(end, end.step.samples, false, watch)?);
    let tally = Tally { elapsed: watch.since_start(), lost, next_window: pings.next };
    send_mail(rank, part.partners[0], &pings.next).map(|()| tally)
}

fn stream<T: Datagram>(
    end: &mut End<T>,
    rank: &mut Rank,
    part: &Part,
    watch: &mut Stopwatch,
) -> Result<Tally> {
    let (step, two_way) = (end.step, part.pattern == Pattern::TwoWay);
    let (mut streams, mut elapsed) = (Streams::new(end.first, step), Duration::ZERO);
    let next_window = end.first + step.warm_up + step.samples;
    if part.leads || two_way {
        elapsed = streams.send_all(end, part.leads, two_way, watch)?;
    }
    // The leader writes first, so that no mail disturbs its timing.
    if part.leads {
        send_mail(rank, part.partners[0], &next_window)?;
    }
    answer_until_told(rank, part, watch, || streams.poll(end, watch))?;
    if !part.leads {
        send_mail(rank, part.partners[0], &next_window)?;
    }
    let lost = (two_way || !part.leads)
        .then(|| (step.samples * step.window).saturating_sub(streams.arrived));
    Ok(Tally { elapsed, lost, next_window })
}

/// Any last datagram could be lost, so the end of a step comes by mail. Returns the next window.
fn answer_until_told(
    rank: &mut Rank,
    part: &Part,
    watch: &Stopwatch,
    mut answer: impl FnMut() -> Result<()>,
) -> Result<u64> {
    let (mut polls, mut letter) = (0u32, None);
    watch.wait(|| {
        answer()?;
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(POLLS_PER_LOOK) {
            letter = rank.poll_mail(part.partners[0])?;
        }
        Ok(letter.is_some())
    })?;
    Ok(letter.unwrap_or_default())
}
