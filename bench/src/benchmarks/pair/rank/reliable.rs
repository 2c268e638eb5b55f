//! One step on a reliable transport: buffers, the barriers around the timed loops, and the checks.

use super::carrier::{Announced, Carrier, Immediate, Polled, Sends, Silent};
use super::flow::Flow;
use super::lane::{Contents, Lane, Turns};
use super::notices::{Gate, Notices};
use super::round::Round;
use super::{Post, meet_all, part_ways};
use crate::benchmarks::layout::Layout;
use crate::measure::payload::Payload;
use crate::protocol::pair::{Op, Outcome, Part, Setup, Step, Timing};
use fabbench_fabric::{Exposed, Messaging, Result, Rma, send_mail};

/// Two links to each partner, for data and for notices, then those of the gate.
pub fn peers(part: &Part) -> Vec<usize> {
    let partners = part.partners.iter().flat_map(|&partner| [partner, partner]);
    partners.chain(part.parent).chain(part.children.iter().copied()).collect()
}

/// What lasts from one step to the next. The first step makes it, once the rank is finally pinned.
#[derive(Default)]
pub struct Reliable {
    lanes: Vec<Lane>,
    gate: Gate,
    /// The longest write whose arrival both ends may see by polling memory.
    longest_polled: usize,
}

impl Reliable {
    pub fn sends<T: Messaging>(&mut self, mut post: Post<T>, step: Step) -> Result<Outcome> {
        if self.lanes.is_empty() {
            self.build(&mut post, step, 1)?;
        }
        if post.setup.handling.hands_on() {
            self.run::<T, Sends, true>(post, step)
        } else {
            self.run::<T, Sends, false>(post, step)
        }
    }

    pub fn one_sided<T: Rma>(&mut self, mut post: Post<T>, step: Step) -> Result<Outcome> {
        if self.lanes.is_empty() {
            self.build_exposed(&mut post, step)?;
        }
        let Setup { op, handling, part, .. } = post.setup;
        let needs_arrivals =
            !part.pattern.is_stream() || !post.transport.complete_writes_have_arrived();
        match (op, handling.hands_on()) {
            (Op::Write, false) if (1..=self.longest_polled).contains(&step.size) => {
                self.lanes.iter_mut().for_each(Lane::swap_with_spare);
                let outcome = self.run::<T, Polled, false>(post, step);
                self.lanes.iter_mut().for_each(Lane::swap_with_spare);
                outcome
            }
            (Op::Write, false) if needs_arrivals => self.run::<T, Immediate, false>(post, step),
            (Op::Write, true) => self.run::<T, Announced, true>(post, step),
            (Op::WriteImm, false) => self.run::<T, Immediate, false>(post, step),
            (Op::WriteImm, true) => self.run::<T, Immediate, true>(post, step),
            (_, false) => self.run::<T, Silent, false>(post, step),
            (_, true) => self.run::<T, Silent, true>(post, step),
        }
    }

    fn build<T: Messaging>(
        &mut self,
        post: &mut Post<T>,
        step: Step,
        editions: usize,
    ) -> Result<()> {
        let Post { transport, setup, watch, .. } = post;
        let (outboxes, inboxes) = setup.part.buffers(setup.op, setup.handling);
        let pings = setup.part.pattern.is_ping_pong();
        // A second inbox costs cache, and only RC needs a receive posted while the last is handled.
        let inboxes = if pings && !setup.posts_receives_early { 1 } else { inboxes };
        for (index, &partner) in setup.part.partners.iter().enumerate() {
            let counts = (outboxes * editions, if setup.op == Op::Send { inboxes } else { 0 });
            self.lanes.push(Lane::new(*transport, partner, 2 * index, counts, step.capacity)?);
            watch.beat();
        }
        let mut gate = (2 * self.lanes.len()..peers(&setup.part).len())
            .map(|link| Notices::new(*transport, link));
        self.gate.parent = setup.part.parent.and_then(|_| gate.next()).transpose()?;
        self.gate.children = gate.collect::<Result<_>>()?;
        Ok(())
    }

    fn build_exposed<T: Rma>(&mut self, post: &mut Post<T>, step: Step) -> Result<()> {
        let Setup { op, handling, part, .. } = post.setup;
        let may_poll = *op == Op::Write
            && part.pattern.is_ping_pong()
            && !handling.hands_on()
            && handling.cold_bytes == 0;
        let longest = if may_poll { post.transport.longest_polled_write(0) } else { 0 };
        self.build(post, step, 1 + usize::from(longest > 0))?;
        let remotes = |own: &Turns<Exposed>| Vec::from_iter(own.0.iter().map(Exposed::remote));
        for lane in &mut self.lanes {
            for _ in 0..part.buffers(*op, *handling).1 {
                let buffer = post.transport.allocate_unregistered(step.capacity)?;
                lane.exposed.0.push(post.transport.expose(buffer)?);
            }
            if longest > 0 {
                let buffer = post.transport.allocate_unregistered(step.capacity.min(longest))?;
                lane.spare.0.0.push(post.transport.expose_for_polling(buffer)?);
            }
            let offer = (remotes(&lane.exposed), remotes(&lane.spare.0), longest);
            send_mail(post.rank, lane.partner, &offer)?;
        }
        for lane in &mut self.lanes {
            let (plain, polled, partners_longest) =
                post.rank.await_mail(lane.partner, || Ok(()))?;
            (lane.remotes, lane.spare.1) = (Turns(plain), Turns(polled));
            self.longest_polled = longest.min(partners_longest);
        }
        Ok(())
    }

    fn run<T: Messaging, C: Carrier<T>, const HANDS_ON: bool>(
        &mut self,
        post: Post<T>,
        step: Step,
    ) -> Result<Outcome> {
        let Post { rank, setup, transport, watch, meter } = post;
        let Setup { part, op, handling, interval, .. } = setup;
        let layout = Layout::new(step.size, step.window, *handling);
        let total = if part.probe.is_some() { u64::MAX } else { step.warm_up + step.samples };
        let answered = part.pattern.is_ping_pong() && C::SEEN && !HANDS_ON;
        let unsignalled = if answered { total - 1 } else { 0 };
        let mut flows = Vec::new();
        for lane in &mut self.lanes {
            let (own, partners) =
                (Payload::new(step.seed, rank.number), Payload::new(step.seed, lane.partner));
            let contents =
                Contents { op: *op, handling: *handling, layout, step, own, partners, unsignalled };
            lane.fill(&contents, C::EDITIONS)?;
            watch.beat();
            flows.push(Flow::<T, C, HANDS_ON>::new(lane, contents, total));
        }
        let mut round = Round {
            transport,
            flows,
            gate: &mut self.gate,
            watch,
            part,
            step,
            interval: *interval,
        };
        round.arm()?;
        meet_all(rank, part, || round.transport.progress())?;

        let loaders = || part.loaders.iter().copied().filter(|_| step.loaded);
        loaders().try_for_each(|loader| rank.await_mail(loader, || Ok(())))?;
        let times = meter.time(|| match part.probe {
            Some(probe) if part.leads => round.lead_load(rank, probe).map(|()| None),
            Some(_) => round.follow_load(rank).map(|()| None),
            None if part.leads => round.lead().map(Some),
            None => round.follow().map(|()| None),
        })?;
        loaders().try_for_each(|loader| send_mail(rank, loader, &()))?;

        round.flush()?;
        part_ways(rank, part, || round.transport.progress())?;
        round
            .flows
            .iter_mut()
            .try_for_each(|flow| flow.lane.check_ends(&flow.contents, flow.total, C::EDITIONS))?;
        let timing = times.map(|(elapsed, until_all)| Timing {
            samples: round.watch.samples(),
            elapsed,
            until_all,
        });
        Ok(Outcome {
            timing,
            arrival: C::ARRIVAL.filter(|_| *op == Op::Write),
            ..Outcome::default()
        })
    }
}
