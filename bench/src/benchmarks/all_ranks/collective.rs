//! The timed loop of a collective.

use super::runner::{Context, Runner};
use crate::measure::payload::{Verify, verification_failed};
use crate::protocol::all_ranks::{Operation, Step, Timing};
use fabbench_fabric::collective::{Check, Executor, InProgress, Schedule};
use fabbench_fabric::{Messaging, Result};

/// Runs one step. `E` carries out the collective: by our schedule, or through an outside library.
pub fn run<T: Messaging, E: Executor<T>>(
    runner: &mut Runner<T>,
    Operation { call, algorithm, verify }: Operation,
    step: &Step,
) -> Result<Timing> {
    let schedule = Schedule::new(&call, algorithm, runner.plan.rank)?;
    let mut executor = E::prepare(&mut runner.context.transport, &schedule, &runner.plan.peers)?;
    let mut seed = step.seed << 40;
    let mut fill = |context: &mut Context<T>| -> Result<Check> {
        seed += 1;
        let check = Check::new(&schedule, seed);
        check.prepare(context.buffers[0].borrow_back()?);
        Ok(check)
    };
    if verify == Verify::All {
        return runner.measure(step, 1, |context, ticks| {
            ticks.chunks_mut(1).try_for_each(|ticks| {
                let check = fill(context)?;
                time(context, &mut executor, ticks)?;
                inspect(context, &check)
            })
        });
    }
    let check = fill(&mut runner.context)?;
    let timing = runner.measure(step, 1, |context, ticks| {
        // Skip the first iteration: the reduction before it evicted the buffers from the caches.
        time(context, &mut executor, &mut [0])?;
        time(context, &mut executor, ticks)
    })?;
    if verify == Verify::Ends {
        inspect(&mut runner.context, &check)?;
    }
    Ok(timing)
}

/// Each iteration ends with a barrier too, so that what follows disturbs no rank's timing.
fn time<T: Messaging>(
    context: &mut Context<T>,
    executor: &mut impl Executor<T>,
    ticks: &mut [u64],
) -> Result<()> {
    context.barrier()?;
    for ticks in ticks {
        let Context { transport, timer, buffers, .. } = context;
        let buffer = &mut buffers[0];
        let start = timer.now();
        executor.start(transport, buffer)?.wait(timer)?;
        *ticks = timer.now().saturating_sub(start);
        timer.show_progress();
        context.barrier()?;
    }
    Ok(())
}

fn inspect<T>(context: &mut Context<T>, check: &Check) -> Result<()> {
    let result = check.verify(context.buffers[0].borrow_back()?);
    result.map_err(|error| verification_failed(error.cause()))
}
