//! The launcher's side of a test: connect, sweep the sizes, disconnect.

use super::Work;
use crate::cli::{TransportName, Verify, name_of};
use crate::control::Phase;
use crate::driver::sweep::{Benchmark, Case, Dose, Effort, FILL_RATE, sweep};
use crate::exit::Failure;
use crate::job::Crew;
use crate::measure::meter::Costs;
use crate::output::Output;
use crate::protocol::all_ranks::{Demand, Figures, Setup, Step, Timing};
use crate::transport::{Fabric, Needs};
use fabbench_fabric::collective::credited;
use fabbench_results::{Condition, Round, SampleKind, Series, text};
use serde::Serialize;
use std::collections::HashSet;
use std::time::Duration;

/// One test, with every default filled in.
#[derive(Debug, Serialize)]
pub struct Test<W> {
    pub name: String,
    pub rounds: u64,
    pub verify: Verify,
    /// Smallest size first. Never empty.
    pub cases: Vec<(W, Effort)>,
    /// If not, sizes for which there is no memory are left out.
    #[serde(skip)]
    pub sizes_named: bool,
}

struct Bout<'a, W> {
    crew: &'a mut Crew,
    test: &'a Test<W>,
    /// Those of the test's cases that fit in memory.
    cases: &'a [(W, Effort)],
    ranks: Vec<usize>,
    counter_readers: HashSet<usize>,
    steps: u64,
    wall_time: Duration,
}

/// Runs `test`, which is part of `plan`.
pub fn run<W: Work>(
    crew: &mut Crew,
    plan: &impl Serialize,
    test: &Test<W>,
    output: &mut Output,
) -> Result<(), Failure> {
    let ranks = (0..crew.session.ranks().len()).collect();
    let mut bout = Bout {
        crew,
        test,
        cases: &test.cases,
        ranks,
        counter_readers: HashSet::new(),
        steps: 0,
        wall_time: Duration::ZERO,
    };
    bout.connect(output)?;
    output.begin(|| bout.crew.run_info(plan))?;
    let cases = bout.cases(output.label());
    sweep(&mut bout, cases, test.rounds, output)?;
    bout.crew.warn_of_interference(&test.name, output)?;
    output.announce(format_args!("disconnecting"));
    bout.crew.dismiss(&bout.ranks)
}

impl<W: Work> Bout<'_, W> {
    fn connect(&mut self, output: &mut Output) -> Result<(), Failure> {
        let demands = self.fit_sizes(output)?;
        let setup = |(rank, demand)| Ok((rank, self.setup(rank, demand)?));
        let setups = demands.iter().enumerate().map(setup).collect::<Result<_, Failure>>()?;
        self.crew.connect(setups, output)?;
        self.counter_readers = self.crew.counter_readers(&self.ranks);
        self.check_limit(demands.iter().map(|demand| demand.largest_message).max().unwrap_or(0))?;
        if self.has_neighbours() && !W::MIXES_SHM {
            output.warn(format!(
                "in {}, traffic between ranks on one host crosses no link",
                self.test.name
            ))?;
        }
        Ok(())
    }

    /// Leaves out the largest default sizes until the buffers fit, and refuses named ones.
    fn fit_sizes(&mut self, output: &mut Output) -> Result<Vec<Demand>, Failure> {
        let mut reason = None;
        loop {
            let works: Vec<W> = self.cases.iter().map(|(work, _)| *work).collect();
            let requests = self.ranks.iter().map(|&rank| (rank, &works));
            let demands: Vec<Demand> = self.crew.session.ask(&Phase::new("planning"), requests)?;
            let needs = demands.iter().map(|demand| demand.buffer_bytes as u64).enumerate();
            let largest = works[works.len() - 1].size();
            let smaller = works.partition_point(|work| work.size() < largest);
            let may_shrink = !self.test.sizes_named && smaller > 0;
            if let Some(shortage) = self.crew.memory_shortage(needs.clone()).filter(|_| may_shrink)
            {
                (self.cases, reason) = (&self.cases[..smaller], Some(shortage));
                self.crew.dismiss(&self.ranks)?;
                continue;
            }
            self.crew.check_memory(needs)?;
            if let Some(reason) = reason {
                let (test, most) = (&self.test.name, text::size(largest as u64));
                output.note(format!("in {test}, sizes above {most} are left out: {reason}"))?;
            }
            return Ok(demands);
        }
    }

    fn check_limit(&self, largest: usize) -> Result<(), Failure> {
        let limit = self.crew.max_message(&self.ranks);
        if largest <= limit {
            return Ok(());
        }
        let (test, transport) = (&self.test.name, self.crew.transport);
        let [largest, limit] = [largest, limit].map(|bytes| text::size(bytes as u64));
        Err(Failure::bad_input(format_args!(
            "{test} would send {largest} in a message, and {transport} carries at most {limit} on these hosts. Give smaller --sizes"
        )))
    }

    /// Whether there are several hosts, and several ranks on one of them.
    fn has_neighbours(&self) -> bool {
        (2..self.ranks.len()).contains(&self.crew.hosts.len())
    }

    /// On one host the named transport carries everything, or it would not be measured at all.
    fn mixes_shm(&self) -> bool {
        W::MIXES_SHM && self.has_neighbours()
    }

    fn setup(&self, rank: usize, demand: &Demand) -> Result<Setup, Failure> {
        let needs = Needs { buffer_bytes: demand.buffer_bytes, in_flight: credited::SLOTS };
        let on_host = self.crew.host_of(rank).ranks.iter().copied();
        let neighbours = on_host.filter(|&other| other != rank && self.mixes_shm()).collect();
        let mut fabric = self.crew.fabric(rank, needs);
        // No more are ever counted on, and deeper queues on hundreds of links would cost memory.
        let slots = credited::SLOTS as usize;
        if let Fabric::Rc(config) = &mut fabric
            && *config.receive_depth.get_or_insert(slots) < slots
        {
            return Err(Failure::bad_input(format_args!(
                "{} needs an --rx-depth of at least {slots}",
                self.test.name
            )));
        }
        if self.mixes_shm() && matches!(&fabric, Fabric::Rc(config) if config.huge_pages) {
            return Err(Failure::bad_input(
                "--huge-pages cannot apply with several ranks on a host, whose buffers lie in shared \
                 memory; leave it out, or use --ppn 1",
            ));
        }
        Ok(Setup { fabric, neighbours, shm: needs.shm() })
    }

    fn cases(&self, label: &str) -> Vec<Case> {
        let mixed =
            self.mixes_shm().then_some(Condition::ShmWithinHosts(self.crew.hosts.len() as u64));
        let by_shm = mixed.is_some() || self.crew.transport == TransportName::Shm;
        let common = Series {
            test: self.test.name.clone(),
            sample: SampleKind::Operation,
            conditions: mixed.into_iter().collect(),
            verify: name_of(&self.test.verify),
            ..self.crew.series(&self.ranks, label)
        };
        let case = |&(work, effort): &(W, Effort)| {
            let mut series = Series { size_bytes: work.size() as u64, ..common.clone() };
            work.describe(&mut series, by_shm);
            Case { series, effort, bytes_per_sample: work.volume() as u64 }
        };
        self.cases.iter().map(case).collect()
    }

    fn phase(&self, work: &W, series: &Series, dose: Dose) -> Phase {
        let most_on_a_host = self.crew.hosts.iter().map(|host| host.ranks.len()).max().unwrap_or(1);
        let filling =
            work.volume().max(work.spare_bytes()) as f64 * most_on_a_host as f64 / FILL_RATE;
        let (what, size) =
            (text::join([&series.test, &series.algorithm], " by "), text::size(series.size_bytes));
        Phase {
            doing: format!("measuring {what} at size {size} on {} ranks", self.ranks.len()),
            patience: dose.patience.max(Duration::from_secs_f64(filling)),
        }
    }
}

impl<W: Work> Benchmark for Bout<'_, W> {
    fn measure(&mut self, case: usize, series: &mut Series, dose: Dose) -> Result<Round, Failure> {
        self.steps += 1;
        let work = self.cases[case].0.shrunk(dose.shrink as usize);
        let (Dose { warm_up, samples, .. }, seed) = (dose, self.steps);
        let request = |&rank: &usize| {
            let read_counters = self.counter_readers.contains(&rank);
            (rank, Some(Step { work, warm_up, samples, seed, read_counters }))
        };
        let phase = self.phase(&work, series, dose);
        let replies: Vec<(Timing, Costs)> =
            self.crew.session.ask(&phase, self.ranks.iter().map(request))?;
        let (timings, costs): (Vec<_>, Vec<_>) = replies.into_iter().unzip();
        self.wall_time = Duration::from_nanos(timings[0].wall_nanos);
        let figures =
            Figures::of(timings).ok_or_else(|| Failure::incomplete("rank 0 sent no figures"))?;
        let mut round = work.round(figures);
        round.started -= self.wall_time;
        for (rank, costs) in costs.iter().enumerate() {
            costs.add_to(&mut round);
            self.crew.note_cpu_use(rank, costs.cpu);
        }
        // A rank that waits for a CPU is late through no fault of its own.
        round.late_rank.take_if(|_| self.crew.is_crowded());
        Ok(round)
    }

    fn wall_time(&self, _: &Round) -> Duration {
        self.wall_time
    }
}
