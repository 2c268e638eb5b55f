//! A connected rank: it runs iterations in batches, and takes their times to rank 0.

use super::extremes::{self, BATCH, Collector};
use super::starts::Starts;
use crate::benchmarks::layout::Layout;
use crate::measure::timer::Timer;
use crate::protocol::all_ranks::{Demand, Plan, Step, Timing, Work};
use fabbench_fabric::collective::{
    self, Algorithm, Call, Collective, CommonClock, Program, Schedule, Wait,
};
use fabbench_fabric::{Lent, Messaging, Result};
use std::collections::BTreeSet;

impl Wait for Timer {
    #[inline]
    fn until(&self, done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.wait(done)
    }
}

/// What one rank needs for all the work of a test.
pub struct RankPlan {
    pub rank: usize,
    ranks: usize,
    /// The ranks that it talks to, in order.
    pub peers: Vec<usize>,
    /// Its neighbours in the tree that reduces the times, whose root is rank 0.
    pub tree_neighbours: BTreeSet<usize>,
    /// The size of each buffer: one for a collective, and two for an exchange.
    buffers: Vec<usize>,
    reduction_bytes: usize,
    largest_message: usize,
    barrier: Schedule,
}

impl RankPlan {
    pub fn new(rank: usize, &Plan { ranks, ref works }: &Plan) -> Result<Self> {
        let reduction = extremes::schedule(rank, ranks, BATCH)?;
        let barrier = Call::new(Collective::Barrier, ranks, 0);
        let barrier = Schedule::new(&barrier, Algorithm::Dissemination, rank)?;
        let mut peers = &reduction.peers() | &barrier.peers();
        let (mut buffers, mut bytes, mut largest_message) = (1, 0, 0);
        for work in works {
            match work {
                Work::Collective(operation) => {
                    let schedule = Schedule::new(&operation.call, operation.algorithm, rank)?;
                    peers.extend(schedule.peers());
                    bytes = schedule.footprint().max(bytes);
                    for step in schedule.steps() {
                        if let collective::Step::Send { len, .. } = *step {
                            largest_message = len.max(largest_message);
                        }
                    }
                }
                Work::Exchange(exchange) => {
                    peers.extend(exchange.pattern.partners(rank, ranks));
                    bytes = Layout::of_exchange(exchange).capacity(exchange.handling).max(bytes);
                    (buffers, largest_message) = (2, exchange.size.max(largest_message));
                }
            }
        }
        Ok(Self {
            rank,
            ranks,
            peers: peers.into_iter().collect(),
            tree_neighbours: reduction.peers(),
            buffers: vec![bytes.max(1); buffers],
            reduction_bytes: reduction.footprint(),
            largest_message,
            barrier,
        })
    }

    pub fn demand(&self) -> Demand {
        let buffer_bytes = self.buffers.iter().sum::<usize>() + self.reduction_bytes;
        Demand { buffer_bytes, largest_message: self.largest_message }
    }
}

/// What a timed loop works with.
pub struct Context<T> {
    pub transport: T,
    pub timer: Timer,
    /// Those of the plan.
    pub buffers: Vec<Lent>,
    pub starts: Starts,
    own_buffer: Lent,
    barrier: Program,
}

impl<T: Messaging> Context<T> {
    #[inline]
    pub fn barrier(&mut self) -> Result<()> {
        self.barrier.run(&mut self.transport, &mut self.own_buffer, &self.timer)
    }
}

pub struct Runner<T> {
    pub context: Context<T>,
    pub plan: RankPlan,
}

impl<T: Messaging> Runner<T> {
    pub fn new(mut transport: T, timer: Timer, plan: RankPlan) -> Result<Self> {
        let own_buffer = transport.allocate(plan.reduction_bytes)?.lend();
        let allocate = |bytes: &usize| transport.allocate_payload(*bytes);
        let buffers = plan.buffers.iter().map(allocate).collect::<Result<_>>()?;
        let barrier = Program::new(&plan.barrier, &plan.peers)?;
        let clock = CommonClock::new(&mut transport, (plan.rank, plan.ranks), &plan.peers, &timer)?;
        let starts = Starts::new(clock);
        Ok(Self {
            context: Context { transport, timer, buffers, starts, own_buffer, barrier },
            plan,
        })
    }

    /// Warms up and takes the samples, each an iteration over `divisor`.
    ///
    /// `iterate` does an iteration for each place in its slice, and leaves its ticks there.
    pub fn measure(
        &mut self,
        step: &Step,
        divisor: u64,
        mut iterate: impl FnMut(&mut Context<T>, &mut [u64]) -> Result<()>,
    ) -> Result<Timing> {
        let Self { context, plan: RankPlan { rank, ranks, peers, .. } } = self;
        let layout = extremes::schedule(*rank, *ranks, step.samples.min(BATCH as u64) as usize)?;
        let mut reduce = Program::new(&layout, peers)?;
        let mut collector = (*rank == 0).then(|| Collector::new(*ranks, divisor));
        let (mut times, mut own_nanos) = ([0; BATCH], 0);

        for count in batches(step.warm_up) {
            iterate(context, &mut times[..count])?;
            context.starts.delays.clear();
        }
        context.starts.clock_error = None;
        let started = context.timer.now();
        for count in batches(step.samples) {
            let times = &mut times[..count];
            iterate(context, times)?;
            let Context { transport, own_buffer, timer, starts, .. } = context;
            times.iter_mut().for_each(|time| *time = timer.nanos(*time));
            own_nanos += times.iter().sum::<u64>();
            let input = &mut own_buffer.borrow_back()?[layout.input()];
            extremes::encode(*rank, times, &starts.delays, input);
            starts.delays.clear();
            reduce.run(transport, own_buffer, timer)?;
            if let Some(collector) = &mut collector {
                collector.add(&own_buffer.borrow_back()?[layout.output()], count);
            }
        }
        Ok(Timing {
            own_nanos,
            wall_nanos: context.timer.nanos(context.timer.now().saturating_sub(started)),
            clock_error_nanos: context.starts.clock_error,
            overlapped: None,
            extremes: collector.map(Collector::finish),
        })
    }
}

/// The sizes of the batches that make up `total` iterations.
fn batches(total: u64) -> impl Iterator<Item = usize> {
    (0..total).step_by(BATCH).map(move |done| (total - done).min(BATCH as u64) as usize)
}
