//! The launcher's side of a test on all ranks.

use crate::benchmarks::figures;
use crate::catalog::Effort;
use crate::cli::name_of;
use crate::control::{Phase, Requests, each};
use crate::driver::{Benchmark, Case, Counts, FILL_RATE, Measured};
use crate::exit::{Failure, refuse_if};
use crate::job::Job;
use crate::measure::payload::Verify;
use crate::output::Output;
use crate::protocol::all_ranks::{
    Demand, Exchange, Method, Operation, Plan, Setup, Step, Timing, Work,
};
use crate::transport::Needs;
use fabbench_fabric::collective::{Call, Collective, Spread, credited};
use fabbench_fabric::mpi::Calls;
use fabbench_results::{Condition, SampleKind, Series, text};
use std::time::Duration;

pub struct AllRanksBenchmark<'a> {
    name: &'a str,
    ranks: usize,
    /// Smallest size first. Never empty.
    cases: Vec<(Work, Effort)>,
    /// If not, sizes for which there is no memory are left out.
    sizes_named: bool,
    /// For each rank, once prepared.
    demands: Vec<Demand>,
}

impl<'a> AllRanksBenchmark<'a> {
    pub fn new(name: &'a str, job: &Job, cases: Vec<(Work, Effort)>, sizes_named: bool) -> Self {
        Self { name, ranks: job.size(), cases, sizes_named, demands: Vec::new() }
    }

    /// Whether there are several hosts, and several ranks on one of them.
    fn has_neighbours(&self, job: &Job) -> bool {
        (2..self.ranks).contains(&job.hosts.len())
    }

    /// Whether the ranks of each host talk through shared memory. On one host the named transport
    /// carries everything, or it would not be measured at all.
    fn mixes_shm(&self, job: &Job) -> bool {
        self.is_collective() && self.has_neighbours(job) && !job.capabilities().own_collectives
    }

    fn is_collective(&self) -> bool {
        matches!(self.cases[0].0, Work::Collective(_))
    }

    /// Has each rank work out its peers and buffers.
    pub fn plan(&mut self, job: &mut Job) -> Result<(), Failure> {
        let works = self.cases.iter().map(|(work, _)| *work).collect();
        let plan = vec![(self.ranks(), Plan { ranks: self.ranks, works })];
        let demands = job.launcher.ask(Phase::new("planning"), plan)?;
        self.demands = demands.into_iter().map(|(_, demand)| demand).collect();
        Ok(())
    }

    /// The columns of one case's row.
    pub fn series(&self, job: &Job, label: &str, case: usize) -> Series {
        let mixed =
            self.mixes_shm(job).then_some(Condition::ShmWithinHosts(job.hosts.len() as u64));
        let by_shm = mixed.is_some() || job.capabilities().shared_memory;
        let common = Series {
            test: self.name.to_owned(),
            sample: SampleKind::Operation,
            memory: job.memory_kind(&self.ranks()).into(),
            conditions: mixed.into_iter().collect(),
            ..job.series(&self.ranks(), label)
        };
        describe(&self.cases[case].0, by_shm, common)
    }

    fn work(&self, counts: Counts) -> Work {
        self.cases[counts.case].0.shrunk(counts.shrink as usize)
    }

    fn setup(&self, job: &Job, rank: usize, demand: &Demand) -> Result<Setup, Failure> {
        let needs = Needs { buffer_bytes: demand.buffer_bytes, in_flight: credited::SLOTS };
        let (mut transport, slots) = (job.config(rank, needs), credited::SLOTS as usize);
        if let Some(config) = transport.verbs_mut() {
            // No more are ever needed, and deeper queues on hundreds of links would cost memory.
            refuse_if(
                *config.receive_depth.get_or_insert(slots) < slots,
                format_args!("{} needs an --rx-depth of at least {slots}", self.name),
            )?;
            refuse_if(
                config.huge_pages && self.mixes_shm(job),
                "--huge-pages cannot apply with several ranks on a host, whose buffers lie in shared \
                 memory; leave it out, or use --ppn 1",
            )?;
        }
        let on_host = job.host_of(rank).ranks.iter().copied();
        let neighbours = on_host.filter(|&other| other != rank && self.mixes_shm(job)).collect();
        let mpi_calls = match self.cases[0].0 {
            // A poll must return at once, so that the collective can be started and left.
            Work::Collective(Operation { method: Method::NonBlocking(_), .. }) => Calls::Test,
            _ => Calls::Wait,
        };
        Ok(Setup { transport, neighbours, shm: needs.shm(), mpi_calls })
    }
}

/// Fills in the columns that depend on the work. `by_shm` if some messages are copies in a host.
fn describe(work: &Work, by_shm: bool, mut series: Series) -> Series {
    series.size_bytes = work.size() as u64;
    match *work {
        Work::Collective(Operation { call, algorithm, method, verify }) => {
            let (Call { collective, root, reduction, spread, .. }, conditions) =
                (call, &mut series.conditions);
            let cached = by_shm && verify != Verify::All && collective != Collective::Barrier;
            conditions.insert_if(method == Method::CommonStart, Condition::CommonStart);
            conditions.insert_if(cached, Condition::CacheResident);
            conditions.insert_if(spread == Spread::Uneven, Condition::UnevenBlocks);
            conditions.insert_if(root != 0 && collective.has_root(), Condition::Root(root as u64));
            (series.algorithm, series.verify) = (algorithm.to_string(), name_of(&verify));
            series.rank_means_only = !matches!(method, Method::CommonStart | Method::Queued);
            if collective.reduces() {
                series.op = format!("{}-{}", reduction.operator.name(), reduction.datatype.name());
            }
        }
        Work::Exchange(Exchange { pattern, ranks, handling, .. }) => {
            let (grid, divisor) = (pattern.grid(ranks), pattern.divisor());
            let sides = text::join(grid.iter().map(usize::to_string), "x");
            series.conditions = handling.conditions(by_shm);
            series.conditions.insert_if(divisor > 1, Condition::DividedBy(divisor));
            series.conditions.insert_if(grid.len() > 1, Condition::Grid(sides));
            (series.op, series.verify) = ("send".to_owned(), name_of(&handling.verify));
        }
    }
    series
}

impl Benchmark for AllRanksBenchmark<'_> {
    type Setup = Setup;
    type Step = Step;
    type Timing = Timing;

    fn name(&self) -> &str {
        self.name
    }

    fn ranks(&self) -> Vec<usize> {
        (0..self.ranks).collect()
    }

    /// Leaves out the largest default sizes until the buffers fit, and refuses named ones.
    fn prepare(&mut self, job: &mut Job, output: &mut Output) -> Result<(), Failure> {
        let (name, mut reason) = (self.name, None);
        let largest = loop {
            self.plan(job)?;
            let needs = self.demands.iter().map(|demand| demand.buffer_bytes as u64).enumerate();
            let largest = self.cases[self.cases.len() - 1].0.size();
            let smaller = self.cases.partition_point(|(work, _)| work.size() < largest);
            match job.memory_shortage(needs.clone()) {
                Some(shortage) if !self.sizes_named && smaller > 0 => reason = Some(shortage),
                _ => {
                    job.check_memory(needs)?;
                    break text::size(largest as u64);
                }
            }
            self.cases.truncate(smaller);
        };
        if let Some(reason) = reason {
            output.note(format!("in {name}, sizes above {largest} are left out: {reason}"))?;
        }
        if self.has_neighbours(job) && !self.is_collective() {
            output.warn(format!("in {name}, traffic between ranks on one host crosses no link"))?;
        }
        Ok(())
    }

    fn setups(&self, job: &Job) -> Result<Requests<Setup>, Failure> {
        let setup = |(rank, demand)| Ok((rank, self.setup(job, rank, demand)?));
        self.demands.iter().enumerate().map(setup).collect::<Result<Vec<_>, _>>().map(each)
    }

    fn cases(&mut self, job: &Job, output: &mut Output) -> Result<Vec<Case>, Failure> {
        let largest = self.demands.iter().map(|demand| demand.largest_message).max().unwrap_or(0);
        let limit = job.max_message(&self.ranks());
        let [asked, most] = [largest, limit].map(|bytes| text::size(bytes as u64));
        let (test, transport) = (self.name, job.transport);
        refuse_if(
            largest > limit,
            format_args!(
                "{test} would send {asked} in a message, and {transport} carries at most {most} on these hosts. Give smaller --sizes"
            ),
        )?;
        let case = |(index, &(work, effort)): (usize, &(Work, Effort))| Case {
            series: self.series(job, output.label(), index),
            effort,
            bytes_per_sample: work.volume() as u64,
        };
        Ok(self.cases.iter().enumerate().map(case).collect())
    }

    fn steps(&self, job: &Job, counts: Counts, seed: u64) -> (Phase, Requests<Step>) {
        let (work, Counts { warm_up, samples, .. }) = (self.work(counts), counts);
        let (algorithm, filled) = match work {
            Work::Collective(operation) => (operation.algorithm.name(), 0),
            Work::Exchange(exchange) => ("", 2 * exchange.handling.cold_bytes),
        };
        let most_on_a_host = job.hosts.iter().map(|host| host.ranks.len()).max().unwrap_or(1);
        let filling = work.volume().max(filled) as f64 * most_on_a_host as f64 / FILL_RATE;
        let what = text::join([self.name, algorithm], " by ");
        let size = text::size(self.cases[counts.case].0.size() as u64);
        let phase = Phase {
            doing: format!("measuring {what} at size {size} on {} ranks", self.ranks),
            time_limit: counts.time_limit.max(Duration::from_secs_f64(filling)),
        };
        (phase, vec![(self.ranks(), Step { work, warm_up, samples, seed })])
    }

    fn figures(&self, job: &Job, counts: Counts, timings: Vec<Timing>) -> Measured {
        let wall_time = Duration::from_nanos(timings[0].wall_nanos);
        let mut round = figures::all_ranks(&self.work(counts), timings, !self.has_neighbours(job));
        // A rank that waits for a CPU is late through no fault of its own.
        round.late_rank.take_if(|_| job.is_oversubscribed());
        Measured { round, wall_time, condition: None, in_flight: None }
    }
}
