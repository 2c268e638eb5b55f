//! The timed loop of an exchange pattern: sends and receives in turns, with no barrier between them.

use super::runner::{Context, Runner};
use crate::benchmarks::layout::Layout;
use crate::catalog::exchange::{ExchangePattern, Fixed, MOST_AT_ONCE, Pairs, Partners, Shuffled};
use crate::measure::payload::{Area, Payload, Verify, read_touched, write_touched};
use crate::protocol::all_ranks::{Exchange, Step, Timing};
use fabbench_fabric::{Burst, ExchangeCalls, Messaging, Received, Result, Sent};

/// What a loop does to its messages.
const LEAVE: u8 = 0;
const TOUCH: u8 = 1;
const CHECK: u8 = 2;

struct Exchanger {
    rank: usize,
    /// The link to each rank that has one.
    links: Vec<usize>,
    layout: Layout,
    calls: ExchangeCalls,
    seed: u64,
    /// This rank's turns so far, which say where the next messages lie.
    turns: u64,
}

/// Runs one step.
pub fn run<T: Messaging>(runner: &mut Runner<T>, work: Exchange, step: &Step) -> Result<Timing> {
    let (Exchange { pattern, ranks, .. }, rank, seed) = (work, runner.plan.rank, step.seed);
    match pattern {
        ExchangePattern::Unirandom | ExchangePattern::Birandom => {
            run_with::<T, false>(runner, work, step, Pairs::new(pattern, rank, ranks, seed))
        }
        ExchangePattern::Corandom => {
            run_with::<T, false>(runner, work, step, Shuffled::new(rank, ranks, seed))
        }
        ExchangePattern::Replace => {
            run_with::<T, true>(runner, work, step, Fixed::new(pattern, rank, ranks))
        }
        _ => run_with::<T, false>(runner, work, step, Fixed::new(pattern, rank, ranks)),
    }
}

/// `REPLACE` if each message leaves from the place where the next one arrives.
fn run_with<T: Messaging, const REPLACE: bool>(
    runner: &mut Runner<T>,
    work: Exchange,
    step: &Step,
    mut partners: impl Partners,
) -> Result<Timing> {
    let Exchange { pattern, ranks, handling, .. } = work;
    let link = |rank| runner.plan.peers.partition_point(|&peer| peer < rank);
    let (rank, layout) = (runner.plan.rank, Layout::of_exchange(&work));
    let mut exchanger = Exchanger {
        rank,
        links: (0..ranks).map(link).collect(),
        layout,
        calls: pattern.mpi_calls(),
        seed: step.seed,
        turns: 0,
    };
    for buffer in &mut runner.context.buffers {
        // Pages that were never written would all be one page of zeroes.
        Payload::new(step.seed, ranks)
            .fill(&mut Area::Own(buffer.borrow_back()?), layout.extent())?;
    }
    let timed = match (handling.verify, handling.touch) {
        (Verify::All, _) => Exchanger::time::<T, _, CHECK, REPLACE>,
        (_, true) => Exchanger::time::<T, _, TOUCH, REPLACE>,
        (_, false) => Exchanger::time::<T, _, LEAVE, REPLACE>,
    };
    let timing = runner.measure(step, pattern.divisor(), |context, ticks| {
        timed(&mut exchanger, context, &mut partners, ticks)
    })?;
    if handling.verify == Verify::Ends {
        exchanger.time::<T, _, CHECK, REPLACE>(&mut runner.context, &mut partners, &mut [0])?;
    }
    Ok(timing)
}

impl Exchanger {
    /// The iterations' ticks add up to the time between the barriers.
    fn time<T: Messaging, C: Partners, const HANDLE: u8, const REPLACE: bool>(
        &mut self,
        context: &mut Context<T>,
        partners: &mut C,
        ticks: &mut [u64],
    ) -> Result<()> {
        context.barrier()?;
        context.timer.split();
        for ticks in ticks {
            partners.iterate(|turn, to, from| {
                self.swap::<T, HANDLE, REPLACE>(context, turn, to, from)
            })?;
            *ticks = context.timer.split();
            context.timer.show_progress();
        }
        context.barrier()
    }

    #[inline]
    fn swap<T: Messaging, const HANDLE: u8, const REPLACE: bool>(
        &mut self,
        context: &mut Context<T>,
        turn: u64,
        to: &[usize],
        from: &[usize],
    ) -> Result<()> {
        self.turns += 1;
        let places @ Burst { offset, len, stride, .. } = self.layout.burst(self.turns);
        let place = |index: usize| offset + index * stride..offset + index * stride + len;
        let Context { transport, timer, buffers, .. } = context;
        let [outgoing, incoming] = buffers.get_disjoint_mut([0, 1]).expect("the plan has both");
        for index in 0..to.len() {
            let source = if REPLACE { &mut *incoming } else { &mut *outgoing };
            self.before_sending::<HANDLE>(&mut source.borrow_back()?[place(index)], turn)?;
            if REPLACE && !T::HAS_EXCHANGE {
                outgoing.borrow_back()?[place(index)]
                    .copy_from_slice(&incoming.borrow_back()?[place(index)]);
            }
        }

        let (mut sent, mut received) =
            ([Sent::default(); MOST_AT_ONCE], [Received::default(); MOST_AT_ONCE]);
        let message = |index| Burst::of(len).at(place(index).start);
        if T::HAS_EXCHANGE {
            let links = |ranks: &[usize]| -> [usize; MOST_AT_ONCE] {
                std::array::from_fn(|index| ranks.get(index).map_or(0, |&rank| self.links[rank]))
            };
            let (to, from) = (&links(to)[..to.len()], &links(from)[..from.len()]);
            transport.exchange(self.calls, (to, outgoing), (from, incoming), places)?;
        }
        let (sends, receives) = if T::HAS_EXCHANGE { (0, 0) } else { (to.len(), from.len()) };
        for (index, &peer) in to[..sends].iter().enumerate() {
            sent[index] = transport.send(self.links[peer], outgoing, message(index))?;
        }
        for (index, &peer) in from[..receives].iter().enumerate() {
            received[index] = transport.recv(self.links[peer], incoming, message(index))?;
        }
        for &received in &received[..receives] {
            timer.wait(|| transport.poll_received(received))?;
        }
        // IMB does not read what has replaced a message.
        if HANDLE == CHECK || HANDLE == TOUCH && !REPLACE {
            for (index, &peer) in from.iter().enumerate() {
                self.on_arrival::<HANDLE>(&mut incoming.borrow_back()?[place(index)], turn, peer)?;
            }
        }
        sent[..sends].iter().try_for_each(|&sent| timer.wait(|| transport.poll_sent(sent)))
    }

    #[inline]
    fn before_sending<const HANDLE: u8>(&self, message: &mut [u8], turn: u64) -> Result<()> {
        let whole = 0..message.len();
        match HANDLE {
            TOUCH => write_touched(message, turn as u8),
            CHECK => self.payload(self.rank, turn).fill(&mut Area::Own(message), whole)?,
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn on_arrival<const HANDLE: u8>(
        &self,
        message: &mut [u8],
        turn: u64,
        sender: usize,
    ) -> Result<()> {
        if HANDLE == TOUCH {
            read_touched(message);
            return Ok(());
        }
        let whole = 0..message.len();
        self.payload(sender, turn).check(&Area::Own(message), whole)
    }

    fn payload(&self, sender: usize, turn: u64) -> Payload {
        Payload::new(self.seed, sender).generation(turn)
    }
}
