//! The timed loop of a collective.

use super::runner::{Context, Runner};
use crate::measure::payload::{Verify, verification_failed};
use crate::protocol::all_ranks::{Method, Operation, Overlapped, Step, Timing};
use fabbench_fabric::collective::{Check, Collective, Executor, InProgress, Schedule};
use fabbench_fabric::{Messaging, Result};
use std::time::Duration;

/// Runs one step. `E` carries out the collective: by our schedule, or through an outside library.
pub fn run<T: Messaging, E: Executor<T>>(
    runner: &mut Runner<T>,
    operation: Operation,
    step: &Step,
) -> Result<Timing> {
    let schedule = Schedule::new(&operation.call, operation.algorithm, runner.plan.rank)?;
    let executor = E::prepare(&mut runner.context.transport, &schedule, &runner.plan.peers)?;
    let mut timed =
        TimedLoop { executor, schedule, operation, seed: step.seed << 40, compute: 0, computed: 0 };
    let mut timing = timed.measure(runner, step)?;
    if let Method::NonBlocking(_) = operation.method {
        let pure = Duration::from_nanos(timing.own_nanos / step.samples);
        timed.compute = runner.context.timer.ticks(pure).max(1);
        let again = timed.measure(runner, step)?;
        let compute_nanos = runner.context.timer.nanos(timed.computed);
        timing.overlapped = Some(Overlapped { overall_nanos: again.own_nanos, compute_nanos });
        timing.wall_nanos += again.wall_nanos;
    }
    Ok(timing)
}

struct TimedLoop<E> {
    executor: E,
    schedule: Schedule,
    operation: Operation,
    seed: u64,
    /// The ticks of computation between a non-blocking collective's start and the wait for it.
    compute: u64,
    /// The ticks that the samples' computation really took.
    computed: u64,
}

impl<E> TimedLoop<E> {
    fn measure<T: Messaging>(&mut self, runner: &mut Runner<T>, step: &Step) -> Result<Timing>
    where
        E: Executor<T>,
    {
        let check = self.fill(&mut runner.context)?;
        let mut warm_up = step.warm_up;
        let timing = runner.measure(step, 1, |context, ticks| {
            let computed = self.batch(context, ticks)?;
            match warm_up {
                0 => self.computed += computed,
                _ => warm_up -= ticks.len() as u64,
            }
            Ok(())
        })?;
        if self.operation.verify == Verify::Ends {
            inspect(&mut runner.context, &check)?;
        }
        Ok(timing)
    }

    /// Does an iteration for each place in `ticks`, and returns the ticks spent computing.
    fn batch<T: Messaging>(&mut self, context: &mut Context<T>, ticks: &mut [u64]) -> Result<u64>
    where
        E: Executor<T>,
    {
        let Operation { call, method, verify, .. } = self.operation;
        if method == Method::Queued {
            return self.queued_batch(context, ticks).map(|()| 0);
        }
        let checks_each = verify == Verify::All;
        // The reduction before the first iteration evicted the buffers from the caches.
        let skipped = usize::from(!checks_each);
        let mut computed = 0;
        for iteration in 0..skipped + ticks.len() {
            let check = checks_each.then(|| self.fill(context)).transpose()?;
            match method {
                Method::CommonStart => context.await_common_start()?,
                _ if call.collective == Collective::Barrier && iteration > 0 && !checks_each => {}
                _ => self.barrier(context)?,
            }
            let (start, end, computing) = self.time(context)?;
            context.timer.show_progress();
            if let Some(sample) = iteration.checked_sub(skipped) {
                (ticks[sample], computed) = (end.saturating_sub(start), computed + computing);
                context.starts.note(start);
            }
            if let Some(check) = check {
                self.barrier(context)?;
                inspect(context, &check)?;
            }
        }
        // What follows must disturb no rank's last iteration.
        self.barrier(context)?;
        if method == Method::CommonStart {
            context.synchronise_clocks()?;
        }
        Ok(computed)
    }

    fn queued_batch<T: Messaging>(
        &mut self,
        context: &mut Context<T>,
        ticks: &mut [u64],
    ) -> Result<()>
    where
        E: Executor<T>,
    {
        self.barrier(context)?;
        let Context { transport, timer, buffers, .. } = context;
        let mut places = ticks.iter_mut();
        self.executor.execute_queued(transport, &mut buffers[0], timer, places.len(), |nanos| {
            places
                .next()
                .into_iter()
                .for_each(|place| *place = timer.ticks(Duration::from_nanos(nanos)));
            timer.show_progress();
        })
    }

    /// Returns an iteration's first and last tick, and the ticks spent computing between them.
    #[inline]
    fn time<T: Messaging>(&mut self, context: &mut Context<T>) -> Result<(u64, u64, u64)>
    where
        E: Executor<T>,
    {
        let Context { transport, timer, buffers, .. } = context;
        let (buffer, mut computing) = (&mut buffers[0], 0);
        if !matches!(self.operation.method, Method::NonBlocking(_)) {
            let start = timer.now();
            self.executor.execute(transport, buffer, timer)?;
            return Ok((start, timer.now(), 0));
        }
        let start = timer.now();
        let running = self.executor.start(transport, buffer)?;
        if self.compute > 0 {
            let begun = timer.now();
            timer.idle_until(begun + self.compute);
            computing = timer.now() - begun;
        }
        running.wait(timer)?;
        Ok((start, timer.now(), computing))
    }

    fn barrier<T: Messaging>(&self, context: &mut Context<T>) -> Result<()>
    where
        E: Executor<T>,
    {
        E::barrier(&mut context.transport).unwrap_or_else(|| context.barrier())
    }

    fn fill<T>(&mut self, context: &mut Context<T>) -> Result<Check> {
        self.seed += 1;
        let mut check = Check::new(&self.schedule, self.seed);
        check.prepare_in(&mut context.buffers[0])?;
        Ok(check)
    }
}

fn inspect<T>(context: &mut Context<T>, check: &Check) -> Result<()> {
    let result = check.verify_in(&mut context.buffers[0]);
    result.map_err(|error| verification_failed(error.cause()))
}
