//! A rank's side of a test on all ranks.

use super::runner::{RankPlan, Runner};
use super::{collective, exchange};
use crate::benchmarks::Connection;
use crate::control::{Rank, out_of_step};
use crate::protocol::all_ranks::{Setup, Step, Timing, Work};
use crate::transport::Visitor;
use fabbench_fabric::collective::{
    Algorithm, Credited, Executor, Program, Routed, routed, vector_instructions,
};
use fabbench_fabric::shm::Shm;
use fabbench_fabric::{Messaging, Result, Rma, send_mail};
use std::collections::BTreeSet;

pub fn connect(rank: &mut Rank, setup: &Setup, plan: RankPlan) -> Result<Connection<Step, Timing>> {
    setup.transport.with_mpi_calls(setup.mpi_calls, false).dispatch(Connector { rank, setup, plan })
}

/// Runs one step of any kind.
pub fn run<T: Messaging>(runner: &mut Runner<T>, step: &Step) -> Result<Timing> {
    match step.work {
        Work::Exchange(work) => exchange::run(runner, work, step),
        Work::Collective(_) => run_collective::<T, Program>(runner, step),
    }
}

/// Exchanges never mix transports, so they need not be compiled for a mixed one.
fn run_collective<T: Messaging, E: Executor<T>>(
    runner: &mut Runner<T>,
    step: &Step,
) -> Result<Timing> {
    let Work::Collective(work) = step.work else { return Err(out_of_step("no collective")) };
    collective::run::<T, E>(runner, work, step)
}

struct Connector<'a> {
    rank: &'a mut Rank,
    setup: &'a Setup,
    plan: RankPlan,
}

impl Visitor for Connector<'_> {
    type Output = Connection<Step, Timing>;

    fn messaging<T: Messaging<Config: Clone> + 'static>(
        self,
        config: &T::Config,
    ) -> Result<Self::Output> {
        let Setup { neighbours, shm, .. } = self.setup;
        if neighbours.is_empty() {
            return self.open::<T>(config, run);
        }
        let (local, remote, neighbours) = (shm.clone(), config.clone(), neighbours.clone());
        self.open::<Routed<Shm, T>>(
            &routed::Config { local, remote, neighbours },
            run_collective::<_, Program>,
        )
    }

    fn library<T: Messaging<Config: Clone> + 'static, E: Executor<T>>(
        self,
        config: &T::Config,
    ) -> Result<Self::Output> {
        self.open::<T>(config, |runner, step| match step.work {
            Work::Collective(work) if work.algorithm == Algorithm::Library => {
                collective::run::<T, E>(runner, work, step)
            }
            _ => run(runner, step),
        })
    }

    fn collectives_only<T: Messaging + 'static, E: Executor<T>>(
        self,
        config: &T::Config,
    ) -> Result<Self::Output> {
        self.open::<T>(config, run_collective::<T, E>)
    }

    /// RC has no queue for messages that come early.
    fn rma<T: Rma<Config: Clone> + 'static>(self, config: &T::Config) -> Result<Self::Output> {
        self.messaging::<Credited<T>>(config)
    }
}

impl Connector<'_> {
    fn open<T: Messaging + 'static>(
        self,
        config: &T::Config,
        run: fn(&mut Runner<T>, &Step) -> Result<Timing>,
    ) -> Result<Connection<Step, Timing>> {
        let Self { rank, plan, .. } = self;
        let transport = T::connect(config, rank, &plan.peers)?;
        let mut description = transport.describe();
        description.settings.insert("peers".into(), plan.peers.len().to_string());
        description.settings.insert("vector_instructions".into(), vector_instructions().into());
        let mut runner = Runner::new(transport, rank.timer(), plan)?;
        Ok(Connection {
            description,
            serve: Box::new(move |rank, meter, step| {
                let timing = meter.time(|| run(&mut runner, &step))?;
                let Runner { context, plan } = &mut runner;
                await_all(rank, &plan.tree_neighbours, || context.transport.progress())?;
                Ok(timing)
            }),
        })
    }
}

/// Keeps the transport moving until every rank is done, since a peer's last send may need that.
/// Mail goes up the tree and down again, which takes two messages a rank.
fn await_all(
    rank: &mut Rank,
    tree_neighbours: &BTreeSet<usize>,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut children = tree_neighbours.range(rank.number..);
    children.clone().try_for_each(|&child| rank.await_mail(child, &mut meanwhile))?;
    if let Some(&parent) = tree_neighbours.range(..rank.number).next() {
        send_mail(rank, parent, &())?;
        rank.await_mail::<()>(parent, &mut meanwhile)?;
    }
    children.try_for_each(|&child| send_mail(rank, child, &()))
}
