//! The loop that every rank runs, whatever the command.

use crate::benchmarks::all_ranks::runner::RankPlan;
use crate::benchmarks::{Connection, Serve, all_ranks, checks, pair};
use crate::commands::doctor;
use crate::control::{Rank, Task, out_of_step};
use crate::exit::{Failure, Status};
use crate::measure::meter::{Costs, Meter};
use crate::protocol::{self, Connected, RankError, Reply, Report, Request, Survey};
use crate::transport::Config;
use fabbench_fabric::gpu::Gpu;
use fabbench_fabric::{ErrorKind, GpuBuffer, Result, mpi};
use fabbench_inventory::{Counters, Inventory, default_root};
use rustix::thread::{CpuSet, sched_getaffinity};

/// What lasts from one request to the next, until the rank disconnects.
#[derive(Default)]
struct State {
    plan: Option<RankPlan>,
    pair: Option<Serve<protocol::pair::Step, protocol::pair::PairReply>>,
    all_ranks: Option<Serve<protocol::all_ranks::Step, protocol::all_ranks::Timing>>,
    checks: Option<(Vec<String>, checks::Checks)>,
    meter: Meter,
}

/// Runs this process as a rank, until the job ends.
pub fn serve() -> Result<Status, Failure> {
    Rank::join().and_then(run).map(|()| Status::Fine).map_err(Failure::incomplete)
}

fn run(mut rank: Rank) -> Result<()> {
    let mut state = State::default();
    loop {
        match rank.next_task()? {
            Task::Serve(request) => match state.serve(&mut rank, request) {
                Ok(reply) => rank.report(&Report::Reply(reply))?,
                Err(error) if error.kind() == ErrorKind::Cancelled => {}
                Err(error) => {
                    // The report goes first, so that it is ahead of the errors that closing causes.
                    let (kind, message) = (error.kind(), error.to_string());
                    rank.report(&Report::Failed(RankError { kind, message }))?;
                    drop(std::mem::take(&mut state));
                }
            },
            Task::Cancel => {
                drop(std::mem::take(&mut state));
                rank.report(&Report::Cancelled)?;
            }
            Task::Exit => return Ok(()),
        }
    }
}

impl State {
    fn serve(&mut self, rank: &mut Rank, request: Request) -> Result<Reply> {
        rank.pin()?;
        Ok(match request {
            Request::Survey(_) => Reply::Survey(survey(rank).into()),
            Request::StartMpi(start) => {
                mpi::start(start.library.as_deref(), (rank.number, start.ranks))?;
                Reply::StartMpi(().into())
            }
            Request::FinishMpi(_) => {
                *self = Self::default();
                Reply::FinishMpi(mpi::finish()?.into())
            }
            Request::ListGpus(driver) => Reply::ListGpus(driver.0.list()?.into()),
            Request::TryGpuMemory(wanted) => {
                GpuBuffer::new(&Gpu::open(wanted.gpu)?, wanted.bytes)?;
                Reply::TryGpuMemory(().into())
            }
            Request::ReadCounters(at) => {
                Reply::ReadCounters(Counters::read(&default_root(), &at.device, at.port).into())
            }
            Request::Examine(examine) => {
                Reply::Examine(doctor::rank::examine(*examine, rank.timeout).into())
            }
            Request::Reach(reach) => Reply::Reach(doctor::rank::reach(rank, *reach)?.into()),
            Request::ConnectPair(setup) => {
                remove_leftovers_on_exit(rank, &setup.transport)?;
                let connection = pair::rank::connect(rank, &setup)?;
                let connected = self.describe(rank, &connection);
                self.pair = Some(connection.serve);
                Reply::ConnectPair(connected)
            }
            Request::StepPair(step) => {
                Reply::StepPair(measure(rank, &mut self.meter, &mut self.pair, *step)?)
            }
            Request::PlanAllRanks(plan) => {
                let plan = self.plan.insert(RankPlan::new(rank.number, &plan)?);
                Reply::PlanAllRanks(plan.demand().into())
            }
            Request::ConnectAllRanks(setup) => {
                remove_leftovers_on_exit(rank, &setup.transport)?;
                let plan = self.plan.take().ok_or_else(|| out_of_step("no plan came first"))?;
                let connection = all_ranks::rank::connect(rank, &setup, plan)?;
                let connected = self.describe(rank, &connection);
                self.all_ranks = Some(connection.serve);
                Reply::ConnectAllRanks(connected)
            }
            Request::StepAllRanks(step) => {
                Reply::StepAllRanks(measure(rank, &mut self.meter, &mut self.all_ranks, *step)?)
            }
            Request::ConnectChecks(setup) => {
                remove_leftovers_on_exit(rank, &setup.transport)?;
                let (names, connection) = checks::connect(rank, &setup)?;
                let connected = self.describe(rank, &connection);
                self.checks = Some((names, connection.serve));
                Reply::ConnectChecks(connected)
            }
            Request::ListChecks(_) => Reply::ListChecks(open(&mut self.checks)?.0.clone().into()),
            Request::RunCheck(check) => {
                Reply::RunCheck(open(&mut self.checks)?.1(rank, &mut self.meter, check.0)?.into())
            }
            Request::Disconnect(_) => {
                *self = Self::default();
                Reply::Disconnect(().into())
            }
        })
    }

    fn describe<Q, A>(&mut self, rank: &Rank, connection: &Connection<Q, A>) -> Box<Connected> {
        let description = connection.description.clone();
        self.meter = Meter::new(&description);
        Connected { description, clock: rank.timer().clock_facts() }.into()
    }
}

fn open<C>(connection: &mut Option<C>) -> Result<&mut C> {
    connection.as_mut().ok_or_else(|| out_of_step("it is not connected"))
}

fn measure<Q, A>(
    rank: &mut Rank,
    meter: &mut Meter,
    connection: &mut Option<Serve<Q, A>>,
    step: Q,
) -> Result<Box<(A, Costs)>> {
    if rank.assignment.reads_counters {
        meter.watch_counters();
    }
    Ok((open(connection)?(rank, meter, step)?, meter.costs()).into())
}

fn remove_leftovers_on_exit(rank: &Rank, transport: &Config) -> Result<()> {
    transport.leftover_prefixes().iter().try_for_each(|prefix| rank.remove_on_exit(prefix))
}

fn survey(rank: &Rank) -> Survey {
    let (allowed, system) =
        (sched_getaffinity(None).unwrap_or_default(), rustix::system::sysinfo());
    Survey {
        inventory: (rank.local_rank == 0).then(|| Box::new(Inventory::read(&default_root()))),
        allowed_cpus: (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect(),
        memory_bytes: system.totalram.saturating_mul(system.mem_unit.into()),
        memory_limit: fabbench_inventory::memory_limit(&default_root()),
    }
}
