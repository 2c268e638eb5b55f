//! One step on a reliable transport: buffers, the barriers around the timed loops, and the checks.

use super::buffers::{Alternating, Contents, PeerBuffers};
use super::flow::Flow;
use super::patterns::StepRunner;
use super::signals::{LeaderTree, Signals};
use super::transfer::{
    Exchanges, OneSided, PolledWrite, Sends, TransferMethod, WriteThenSend, WriteWithImmediate,
};
use super::{StepContext, barrier_after, barrier_before};
use crate::benchmarks::layout::Layout;
use crate::catalog::Op;
use crate::control::Rank;
use crate::measure::payload::Payload;
use crate::measure::timer::Timer;
use crate::protocol::pair::{PairReply, Role, Setup, Step, Timing};
use fabbench_fabric::{Error, ErrorKind, Exposed, Messaging, Result, Rma, send_mail};
use std::iter::repeat_n;

/// One for data and one for signals, except in ping-pong, which has no signals.
fn links_per_partner(role: &Role) -> usize {
    if role.pattern.is_ping_pong() { 1 } else { 2 }
}

/// The links to each partner, then those of the leaders' tree.
pub fn peers(role: &Role) -> Vec<usize> {
    let partners = role.partners.iter().flat_map(|&rank| repeat_n(rank, links_per_partner(role)));
    partners.chain(role.parent).chain(role.children.iter().copied()).collect()
}

/// Keeps a target inside its library until the leader is done. A wait for mail would sleep.
fn serve_until_done(
    rank: &mut Rank,
    role: &Role,
    transport: &mut impl Messaging,
    timer: &Timer,
) -> Result<()> {
    const POLLS_BETWEEN_LOOKS: usize = 256;
    if role.leads {
        return send_mail(rank, role.partners[0], &());
    }
    timer.wait(|| {
        (0..POLLS_BETWEEN_LOOKS).try_for_each(|_| transport.progress())?;
        Ok(rank.poll_mail::<()>(role.partners[0])?.is_some())
    })
}

/// What lasts from one step to the next. The first step makes it, once the rank is finally pinned.
#[derive(Default)]
pub struct Reliable {
    partners: Vec<PeerBuffers>,
    leaders: LeaderTree,
    /// The longest write whose arrival both ends may see by polling memory.
    longest_polled: usize,
    target_must_poll: bool,
}

impl Reliable {
    pub fn sends<T: Messaging>(
        &mut self,
        mut context: StepContext<T>,
        step: Step,
    ) -> Result<PairReply> {
        if self.partners.is_empty() {
            self.build(&mut context, step, 1)?;
        }
        let Setup { role, handling, .. } = context.setup;
        match (role.pattern.is_exchange(), handling.touches_data()) {
            (true, true) if T::HAS_EXCHANGE => self.run::<T, Exchanges, true>(context, step),
            (true, false) if T::HAS_EXCHANGE => self.run::<T, Exchanges, false>(context, step),
            (_, true) => self.run::<T, Sends, true>(context, step),
            (_, false) => self.run::<T, Sends, false>(context, step),
        }
    }

    pub fn one_sided<T: Rma>(
        &mut self,
        mut context: StepContext<T>,
        step: Step,
    ) -> Result<PairReply> {
        if self.partners.is_empty() {
            self.build_exposed(&mut context, step)?;
        }
        let Setup { op, handling, role, .. } = context.setup;
        let completes_early = !context.transport.complete_writes_have_arrived();
        let needs_arrivals = completes_early || !role.pattern.is_stream();
        match (op, handling.touches_data()) {
            (Op::Write, _) if role.pattern.is_one_at_a_time() && completes_early => {
                let cause = "on iWARP, a write's completion does not show that it has arrived";
                Err(Error::new(ErrorKind::Unsupported, cause)
                    .advise("Use --test latency --op write"))
            }
            (Op::Write, _) if role.pattern.is_one_at_a_time() => {
                self.run::<T, OneSided, false>(context, step)
            }
            (Op::Write, false) if (1..=self.longest_polled).contains(&step.size) => {
                self.partners.iter_mut().for_each(PeerBuffers::swap_with_spare);
                let reply = self.run::<T, PolledWrite, false>(context, step);
                self.partners.iter_mut().for_each(PeerBuffers::swap_with_spare);
                reply
            }
            (Op::Write, false) if needs_arrivals => {
                self.run::<T, WriteWithImmediate, false>(context, step)
            }
            // One send could overtake the writes on another queue pair.
            (Op::Write, true) if completes_early => {
                self.run::<T, WriteWithImmediate, true>(context, step)
            }
            (Op::Write, true) => self.run::<T, WriteThenSend, true>(context, step),
            (Op::WriteImm, false) => self.run::<T, WriteWithImmediate, false>(context, step),
            (Op::WriteImm, true) => self.run::<T, WriteWithImmediate, true>(context, step),
            (_, false) => self.run::<T, OneSided, false>(context, step),
            (_, true) => self.run::<T, OneSided, true>(context, step),
        }
    }

    fn build<T: Messaging>(
        &mut self,
        context: &mut StepContext<T>,
        step: Step,
        generations: usize,
    ) -> Result<()> {
        let StepContext { transport, setup, timer, .. } = context;
        let (send_buffers, receive_buffers) = setup.role.buffers(setup.op, setup.handling);
        let links = links_per_partner(&setup.role);
        let pings = setup.role.pattern.is_ping_pong();
        // A second receive buffer costs cache, and only RC needs a receive posted while the last is handled.
        let receive_buffers =
            if pings && !setup.posts_receives_early { 1 } else { receive_buffers };
        for (index, &partner) in setup.role.partners.iter().enumerate() {
            let counts = (
                send_buffers * generations,
                if setup.op == Op::Send { receive_buffers } else { 0 },
            );
            self.partners.push(PeerBuffers::new(
                *transport,
                partner,
                [links * index, links * (index + 1) - 1],
                counts,
                step.capacity,
            )?);
            timer.show_progress();
        }
        let mut leaders = (links * self.partners.len()..peers(&setup.role).len())
            .map(|link| Signals::new(*transport, link));
        self.leaders.parent = setup.role.parent.and_then(|_| leaders.next()).transpose()?;
        self.leaders.children = leaders.collect::<Result<_>>()?;
        Ok(())
    }

    fn build_exposed<T: Rma>(&mut self, context: &mut StepContext<T>, step: Step) -> Result<()> {
        let Setup { op, handling, role, .. } = context.setup;
        let may_poll = *op == Op::Write
            && role.pattern.is_ping_pong()
            && !role.pattern.is_one_at_a_time()
            && !handling.touches_data()
            && handling.cold_bytes == 0
            && context.transport.gpu().is_none();
        self.target_must_poll = context.transport.target_must_poll();
        let longest = if may_poll { context.transport.longest_polled_write(0) } else { 0 };
        self.build(context, step, 1 + usize::from(longest > 0))?;
        let remotes =
            |own: &Alternating<Exposed>| Vec::from_iter(own.0.iter().map(Exposed::remote));
        for buffers in &mut self.partners {
            for _ in 0..role.buffers(*op, *handling).1 {
                buffers.exposed.0.push(context.transport.expose_payload(step.capacity)?);
            }
            if longest > 0 {
                let buffer = context.transport.allocate_unregistered(step.capacity.min(longest))?;
                buffers.spare.0.0.push(context.transport.expose_for_polling(buffer)?);
            }
            let offer = (remotes(&buffers.exposed), remotes(&buffers.spare.0), longest);
            send_mail(context.rank, buffers.partner, &offer)?;
        }
        for buffers in &mut self.partners {
            let (plain, polled, partners_longest) =
                context.rank.await_mail(buffers.partner, || Ok(()))?;
            (buffers.remotes, buffers.spare.1) = (Alternating(plain), Alternating(polled));
            self.longest_polled = longest.min(partners_longest);
        }
        Ok(())
    }

    fn run<T: Messaging, M: TransferMethod<T>, const TOUCHES_DATA: bool>(
        &mut self,
        context: StepContext<T>,
        step: Step,
    ) -> Result<PairReply> {
        let StepContext { rank, setup, transport, timer, meter } = context;
        let Setup { role, op, handling, interval, .. } = setup;
        let layout = Layout::new(step.size, step.window, *handling);
        let total = if role.load_for.is_some() { u64::MAX } else { step.warm_up + step.samples };
        let answered = role.pattern.is_ping_pong() && M::NOTIFIES_TARGET && !TOUCHES_DATA;
        let unsignalled = if answered { total - 1 } else { 0 };
        let mut flows = Vec::new();
        for buffers in &mut self.partners {
            let (own, partners) =
                (Payload::new(step.seed, rank.number), Payload::new(step.seed, buffers.partner));
            let contents =
                Contents { op: *op, handling: *handling, layout, step, own, partners, unsignalled };
            buffers.fill(&contents, M::GENERATIONS)?;
            timer.show_progress();
            flows.push(Flow::<T, M, TOUCHES_DATA>::new(buffers, contents, total));
        }
        let mut runner = StepRunner {
            transport,
            flows,
            leaders: &mut self.leaders,
            timer,
            role,
            step,
            interval: *interval,
        };
        runner.post_receives()?;
        barrier_before(rank, role, || runner.transport.progress())?;

        let load_leaders = || role.load_leaders.iter().copied().filter(|_| step.loaded);
        load_leaders().try_for_each(|loader| rank.await_mail(loader, || Ok(())))?;
        let times = meter.time(|| match role.load_for {
            Some(load_for) if role.leads => runner.lead_load(rank, load_for).map(|()| None),
            Some(_) => runner.follow_load(rank).map(|()| None),
            None if role.leads => runner.lead().map(Some),
            None => runner.follow().map(|()| None),
        })?;
        load_leaders().try_for_each(|loader| send_mail(rank, loader, &()))?;

        runner.flush()?;
        if self.target_must_poll {
            serve_until_done(rank, role, runner.transport, runner.timer)?;
        }
        barrier_after(rank, role, || runner.transport.progress())?;
        runner.flows.iter_mut().try_for_each(|flow| {
            flow.buffers.check_ends(&flow.contents, flow.total, M::GENERATIONS)
        })?;
        let timing = times.map(|(elapsed, until_all)| Timing {
            samples: runner.timer.samples(),
            elapsed,
            until_all,
        });
        Ok(PairReply {
            timing,
            arrival: M::ARRIVAL.filter(|_| *op == Op::Write),
            ..PairReply::default()
        })
    }
}
