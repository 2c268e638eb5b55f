//! One rank's buffers and links towards one partner, and what goes into those buffers.

use super::signals::Signals;
use crate::benchmarks::layout::Layout;
use crate::catalog::Op;
use crate::measure::payload::Verify;
use crate::measure::payload::{Area, Payload, read_touched, verification_failed, write_touched};
use crate::protocol::pair::{Handling, Step};
use fabbench_fabric::{Burst, Exposed, Lent, Messaging, Remote, Result};

/// Buffers that take turns, so that one can be handled while the next is posted. Often just one.
pub struct Alternating<B>(pub Vec<B>);

impl<B> Alternating<B> {
    #[inline]
    pub fn get(&self, index: u64) -> &B {
        &self.0[index as usize & (self.0.len() - 1)]
    }

    #[inline]
    fn get_mut(&mut self, index: u64) -> &mut B {
        let last = self.0.len() - 1;
        &mut self.0[index as usize & last]
    }
}

pub struct PeerBuffers {
    pub partner: usize,
    pub link: usize,
    pub signals: Signals,
    /// The local side of what this rank posts. Empty if it posts no data.
    pub send_buffers: Alternating<Lent>,
    /// Where the partner's sends land.
    pub receive_buffers: Alternating<Lent>,
    /// What the partner's one-sided operations act on.
    pub exposed: Alternating<Exposed>,
    /// The partner's exposed buffers.
    pub remotes: Alternating<Remote>,
    /// In write latency: the same pair for the other way of seeing an arrival.
    pub spare: (Alternating<Exposed>, Alternating<Remote>),
}

/// What one step's buffers should hold.
#[derive(Clone, Copy)]
pub struct Contents {
    pub op: Op,
    pub handling: Handling,
    pub layout: Layout,
    pub step: Step,
    pub own: Payload,
    pub partners: Payload,
    /// The windows below this one are answered by the partner, so nothing waits for their completion.
    pub unsignalled: u64,
}

impl Contents {
    #[inline]
    pub fn burst(&self, index: u64) -> Burst {
        Burst { unsignalled: index < self.unsignalled, ..self.layout.burst(index) }
    }

    /// The value of an atomic's target after `windows` windows. The same on both ranks.
    #[inline]
    pub fn counter(&self, windows: u64) -> u64 {
        let atomics = windows.wrapping_mul(self.layout.atomics_per_target());
        self.step.seed.wrapping_shl(40).wrapping_add(atomics)
    }
}

impl PeerBuffers {
    /// Allocates so many (send buffers, receive buffers).
    pub fn new(
        transport: &mut impl Messaging,
        partner: usize,
        [link, signal_link]: [usize; 2],
        counts: (usize, usize),
        capacity: usize,
    ) -> Result<Self> {
        let mut allocate = |count| {
            (0..count)
                .map(|_| transport.allocate_payload(capacity))
                .collect::<Result<_>>()
                .map(Alternating)
        };
        Ok(Self {
            partner,
            link,
            send_buffers: allocate(counts.0)?,
            receive_buffers: allocate(counts.1)?,
            exposed: Alternating(Vec::new()),
            remotes: Alternating(Vec::new()),
            spare: (Alternating(Vec::new()), Alternating(Vec::new())),
            signals: Signals::new(transport, signal_link)?,
        })
    }

    pub fn swap_with_spare(&mut self) {
        std::mem::swap(&mut self.exposed, &mut self.spare.0);
        std::mem::swap(&mut self.remotes, &mut self.spare.1);
    }

    /// Before a step: sources get their payload, and destinations something that cannot pass for it.
    pub fn fill(&mut self, contents: &Contents, generations: u64) -> Result<()> {
        let (extent, poison) = (contents.layout.extent(), contents.partners.poison());
        for (turn, outgoing) in self.send_buffers.0.iter_mut().enumerate() {
            let payload = if contents.op.fetches() {
                poison
            } else {
                contents.own.generation(turn as u64 % generations)
            };
            payload.fill(&mut Area::of(outgoing)?, extent.clone())?;
        }
        for incoming in &mut self.receive_buffers.0 {
            poison.fill(&mut Area::of(incoming)?, extent.clone())?;
        }
        self.exposed.0.iter().try_for_each(|exposed| match contents.op {
            op if op.is_atomic() => contents
                .layout
                .atomic_targets()
                .try_for_each(|offset| exposed.copy_in(offset, &contents.counter(0).to_ne_bytes())),
            Op::Read => contents.own.fill(&mut Area::Exposed(exposed), extent.clone()),
            _ => poison.fill(&mut Area::Exposed(exposed), extent.clone()),
        })
    }

    /// In a loop that touches data, before window `index` is posted.
    pub fn handle_outgoing(&mut self, contents: &Contents, index: u64) -> Result<()> {
        let bytes = self.send_buffers.get_mut(index).borrow_back()?;
        contents.layout.messages(index).try_for_each(|message| {
            if contents.handling.verify != Verify::All {
                write_touched(&mut bytes[message], index as u8);
                return Ok(());
            }
            let payload = if contents.op.fetches() {
                contents.partners.poison()
            } else {
                contents.own.generation(index)
            };
            payload.fill(&mut Area::Own(bytes), message)
        })
    }

    /// In a loop that touches data, once the partner's window `index` has arrived.
    pub fn handle_incoming(&mut self, contents: &Contents, index: u64) -> Result<()> {
        if contents.handling.verify == Verify::All {
            return self.check_delivered(contents, index, contents.partners.generation(index));
        }
        let bytes = self.receive_buffers.get_mut(index).borrow_back()?;
        for message in contents.layout.messages(index) {
            read_touched(&bytes[message]);
        }
        Ok(())
    }

    /// After a step of `total` windows: checks what is still in the buffers.
    ///
    /// `generations` is the number of send buffers that the partner sent from in turn.
    pub fn check_ends(&mut self, contents: &Contents, total: u64, generations: u64) -> Result<()> {
        if contents.op.is_atomic() {
            self.check_counter(contents, total)?;
        }
        if contents.handling.verify != Verify::Ends {
            return Ok(());
        }
        let kept = if contents.handling.touch { 1 } else { contents.layout.places().min(total) };
        (total - kept..total).try_for_each(|index| {
            if contents.op.fetches() {
                return if self.send_buffers.0.is_empty() {
                    Ok(())
                } else {
                    self.check_fetched(contents, index)
                };
            }
            let payload = contents.partners.generation(index % generations);
            self.check_delivered(
                contents,
                index,
                if contents.handling.touch { payload.touched(index as u8) } else { payload },
            )
        })
    }

    fn check_delivered(&mut self, contents: &Contents, index: u64, payload: Payload) -> Result<()> {
        let area = match (self.receive_buffers.0.is_empty(), self.exposed.0.is_empty()) {
            (false, _) => Area::of(self.receive_buffers.get_mut(index))?,
            (_, false) => Area::Exposed(self.exposed.get(index)),
            _ => return Ok(()),
        };
        contents.layout.messages(index).try_for_each(|message| payload.check(&area, message))
    }

    /// Checks what this rank's own reads or atomics of window `index` brought back.
    pub fn check_fetched(&mut self, contents: &Contents, index: u64) -> Result<()> {
        let area = Area::of(self.send_buffers.get_mut(index))?;
        let mut messages = contents.layout.messages(index);
        if contents.op == Op::Read {
            return messages.try_for_each(|message| contents.partners.check(&area, message));
        }
        // Several queue pairs can reorder what is in flight together, and nothing else.
        let (overlap, window) = (contents.step.depth - 1, contents.step.window);
        let first = contents.counter(index.saturating_sub(overlap));
        let span = contents.counter(index + overlap + 1).wrapping_sub(first);
        let (mut sum, mut count) = (0, 0);
        for message in messages {
            let value = area.word_at(message.start)?;
            if value.wrapping_sub(first) >= span {
                return Err(verification_failed(format_args!(
                    "an atomic returned {value:#x}, not one of the {span} values from {first:#x}"
                )));
            }
            (sum, count) = (sum + value.wrapping_sub(first), count + 1);
        }
        let all_on_one_word = count == window && contents.layout.atomics_per_target() == window;
        if overlap == 0 && all_on_one_word && sum != window * (window - 1) / 2 {
            return Err(verification_failed("two atomics returned the same value"));
        }
        Ok(())
    }

    fn check_counter(&self, contents: &Contents, total: u64) -> Result<()> {
        let Some(exposed) =
            self.exposed.0.first().filter(|_| contents.handling.verify != Verify::Off)
        else {
            return Ok(());
        };
        let expected = total * contents.layout.atomics_per_target();
        contents.layout.atomic_targets().try_for_each(|offset| {
            let mut word = [0; 8];
            exposed.copy_out(offset, &mut word)?;
            match u64::from_ne_bytes(word).wrapping_sub(contents.counter(0)) {
                counted if counted == expected => Ok(()),
                counted => Err(verification_failed(format_args!(
                    "{expected} atomics moved their target by {counted}"
                ))),
            }
        })
    }
}
