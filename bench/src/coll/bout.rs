//! One collective test, as the launcher runs it: connect, sweep the sizes, disconnect.

use super::plan::{Plan, Planned};
use super::protocol::{Demand, Outcome, Setup, Step, Work};
use super::tally::late_rank;
use crate::control::Phase;
use crate::crew::Crew;
use crate::exit::Failure;
use crate::fabric::Needs;
use crate::options::{TransportName, Verify, name_of};
use crate::output::Output;
use crate::sweep::{Benchmark, Case, Dose, FILL_RATE, sweep};
use fabbench_fabric::collective::{Call, Collective, Spread, credited};
use fabbench_fabric::shm;
use fabbench_results::{Round, SampleKind, Series, Traffic, text};
use std::collections::HashSet;
use std::time::Duration;

struct Bout<'a> {
    crew: &'a mut Crew,
    plan: &'a Plan,
    planned: &'a Planned,
    ranks: Vec<usize>,
    counter_readers: HashSet<usize>,
    steps: u64,
    /// How long the last step's samples took, barriers included.
    wall_time: Duration,
}

pub fn run(
    crew: &mut Crew,
    plan: &Plan,
    planned: &Planned,
    output: &mut Output,
) -> Result<(), Failure> {
    let ranks = (0..crew.session.ranks().len()).collect();
    let mut bout = Bout {
        crew,
        plan,
        planned,
        ranks,
        counter_readers: HashSet::new(),
        steps: 0,
        wall_time: Duration::ZERO,
    };
    bout.connect(output)?;
    output.begin(|| bout.crew.run_info(plan))?;
    let cases = bout.cases(output.label());
    sweep(&mut bout, cases, plan.rounds, output)?;
    let farewells = bout.ranks.iter().map(|&rank| (rank, None::<Step>));
    bout.crew.session.ask::<()>(&Phase::new("disconnecting"), farewells).map(drop)
}

impl Bout<'_> {
    fn connect(&mut self, output: &mut Output) -> Result<(), Failure> {
        let works: Vec<Work> = self.planned.cases.iter().map(|(work, _)| *work).collect();
        let requests = self.ranks.iter().map(|&rank| (rank, &works));
        let demands: Vec<Demand> = self.crew.session.ask(&Phase::new("planning"), requests)?;
        self.crew
            .check_memory(demands.iter().map(|demand| demand.buffer_bytes as u64).enumerate())?;
        let setups = demands
            .iter()
            .enumerate()
            .map(|(rank, demand)| (rank, self.setup(rank, demand)))
            .collect();
        self.crew.connect(setups, output)?;
        self.counter_readers = self.crew.counter_readers(&self.ranks);

        let largest = demands.iter().map(|demand| demand.largest_message).max().unwrap_or(0);
        let limit = self.crew.max_message(&self.ranks);
        if largest > limit {
            let (test, transport) = (self.planned.test.name(), self.crew.transport);
            let [largest, limit] = [largest, limit].map(|bytes| text::size(bytes as u64));
            return Err(Failure::bad_input(format_args!(
                "{test} would send {largest} in a message, and {transport} carries at most {limit} on these hosts. Give smaller --sizes"
            )));
        }
        Ok(())
    }

    /// On one host the named transport carries everything, or it would not be measured at all.
    fn mixes_shm(&self) -> bool {
        (2..self.ranks.len()).contains(&self.crew.hosts.len())
    }

    fn setup(&self, rank: usize, demand: &Demand) -> Setup {
        let needs = Needs { buffer_bytes: demand.buffer_bytes, in_flight: credited::SLOTS };
        let neighbours = self
            .crew
            .host_of(rank)
            .ranks
            .iter()
            .copied()
            .filter(|&other| other != rank && self.mixes_shm());
        Setup {
            fabric: self.crew.fabric(rank, needs),
            neighbours: neighbours.collect(),
            shm: needs.shm(),
        }
    }

    fn cases(&self, label: &str) -> Vec<Case> {
        let call = self.planned.cases[0].0.call;
        let (operator, datatype) = (call.reduction.operator.name(), call.reduction.datatype.name());
        let series = Series {
            test: self.planned.test.name(),
            op: if call.collective.reduces() {
                format!("{operator}-{datatype}")
            } else {
                String::new()
            },
            sample: SampleKind::Operation,
            method: self.method(&call),
            verify: name_of(&self.plan.verify),
            ..self.crew.series(&self.ranks, label)
        };
        let case = |&(Work { call, algorithm }, effort)| Case {
            series: Series {
                algorithm: algorithm.to_string(),
                size_bytes: call.size as u64,
                ..series.clone()
            },
            effort,
            bytes_per_sample: call.volume() as u64,
        };
        self.planned.cases.iter().map(case).collect()
    }

    /// Everything besides the test's name that defines its figures.
    fn method(&self, call: &Call) -> String {
        let by_shm = self.crew.transport == TransportName::Shm || self.mixes_shm();
        let from_cache =
            by_shm && self.plan.verify != Verify::All && call.collective != Collective::Barrier;
        let parts = [
            self.mixes_shm().then(|| format!("shm within each of {} hosts", self.crew.hosts.len())),
            from_cache
                .then(|| format!("shm copies above {} B are cache-resident", shm::INLINE_BYTES)),
            (call.spread == Spread::Uneven).then(|| "uneven blocks".to_owned()),
            (call.root != 0 && call.collective.has_root()).then(|| format!("root {}", call.root)),
        ];
        text::join(parts.iter().flatten(), ", ")
    }
}

impl Benchmark for Bout<'_> {
    fn measure(&mut self, case: usize, _: &mut Series, dose: Dose) -> Result<Round, Failure> {
        self.steps += 1;
        let (mut work, _) = self.planned.cases[case];
        work.call.size =
            work.call.size.div_ceil(dose.shrink as usize).next_multiple_of(work.call.unit());
        let step = Step {
            work,
            warm_up: dose.warm_up,
            samples: dose.samples,
            seed: self.steps,
            verify: self.plan.verify,
            read_counters: false,
        };
        let requests = self.ranks.iter().map(|&rank| {
            (rank, Some(Step { read_counters: self.counter_readers.contains(&rank), ..step }))
        });
        let most_on_a_host = self.crew.hosts.iter().map(|host| host.ranks.len()).max().unwrap_or(1);
        let filling =
            Duration::from_secs_f64(work.call.volume() as f64 * most_on_a_host as f64 / FILL_RATE);
        let (test, size) = (self.planned.test.name(), text::size(work.call.size as u64));
        let phase = Phase {
            doing: format!(
                "measuring {test} ({}) at size {size} on {} ranks",
                work.algorithm,
                self.ranks.len()
            ),
            patience: dose.patience.max(filling),
        };
        let outcomes: Vec<Outcome> = self.crew.session.ask(&phase, requests)?;
        self.wall_time = Duration::from_nanos(outcomes[0].wall_nanos);
        let mut round =
            round(&work, outcomes).ok_or_else(|| Failure::incomplete("rank 0 sent no figures"))?;
        // A rank that waits for a CPU is late through no fault of its own.
        round.late_rank.take_if(|_| self.crew.is_crowded());
        Ok(round)
    }

    fn wall_time(&self, _: &Round) -> Duration {
        self.wall_time
    }
}

/// Algorithm bandwidth is the call's volume over the slowest ranks' times.
pub fn round(work: &Work, mut outcomes: Vec<Outcome>) -> Option<Round> {
    let standings = outcomes.first_mut()?.standings.take()?;
    let (count, volume) = (u128::from(standings.slowest.count()), work.call.volume() as u128);
    let means: Vec<f64> =
        outcomes.iter().map(|outcome| outcome.own_nanos as f64 * 1e3 / count as f64).collect();
    let mut round = Round {
        elapsed: Duration::from_nanos((standings.slowest.sum_picos() / 1000) as u64),
        traffic: (work.call.collective != Collective::Barrier)
            .then_some(Traffic { bytes: volume * count, messages: count }),
        late_rank: late_rank(work, &standings, &means).map(|rank| rank as u32),
        rank_mean_picos: means,
        ..Round::new(standings.slowest)
    };
    outcomes.iter().for_each(|outcome| outcome.costs.add_to(&mut round));
    Some(round)
}
