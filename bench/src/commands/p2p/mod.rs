//! `fabbench p2p`: latency and bandwidth between ranks.

mod intervals;
mod pairing;
pub mod perftest;
mod plan;
mod summary;

use crate::benchmarks::all_ranks::AllRanksBenchmark;
use crate::benchmarks::pair::plan::{Message, Plan, Planned};
use crate::benchmarks::pair::{PairBenchmark, roles};
use crate::catalog::exchange::ExchangePattern;
use crate::catalog::{Op, P2P_TESTS, Pattern, Shape, Test};
use crate::cli::{JobArgs, MeasureArgs, OutputArgs, count, parse_size};
use crate::commands::history::{HistoryArgs, status_of};
use crate::driver::{self, over_time::Schedule};
use crate::exit::{Failure, Status, print, refuse_if};
use crate::job::{Job, Purpose, Supervisor};
use crate::output::Output;
use crate::protocol::all_ranks::{Exchange, Work};
use crate::protocol::pair::Handling;
use fabbench_accept::Spec;
use fabbench_launch::{DefaultRanks, Placement, Where};
use fabbench_results::compare::Outcome;
use fabbench_results::{Format, PerftestStyle};
use pairing::Pairing;
use serde::Serialize;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct Args {
    /// Tests to run; OSU's, IMB's and perftest's names work too [default: latency,bw,bibw]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = Test::find)]
    test: Vec<Test>,
    /// Which hosts are measured with which. With ring and all, pairs that share no host run at the
    /// same time, and the default sizes are 8 for latency and 1K,1M for bandwidth
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pairs: Pairing,
    /// Show all tests
    #[arg(long)]
    list: bool,
    /// How data moves; all but send need rc or mpi [default: send]
    #[arg(long, value_enum, ignore_case = true)]
    op: Option<Op>,
    #[command(flatten)]
    measure: MeasureArgs,
    /// Messages in one bandwidth sample [default: 64; 256 up to 64 B; at most 2M in all]
    #[arg(long, value_name = "N", value_parser = count::<u64>(1 << 16))]
    window: Option<u64>,
    /// Write and read one byte in 64 of every message, as an application would
    #[arg(long, hide_short_help = true)]
    touch: bool,
    /// Rotate through at least this much memory, so that messages miss the CPU's caches
    #[arg(long, value_name = "SIZE", num_args = 0..=1, default_missing_value = "256M", value_parser = parse_size, hide_short_help = true)]
    cold_cache: Option<usize>,
    /// Exchanges a second, for paced-latency
    #[arg(long, value_name = "N", value_parser = count::<u64>(1_000_000_000), hide_short_help = true)]
    rate: Option<u64>,
    /// Judge the figures by this file, as `accept` does. The verdict is the exit status
    #[arg(long, value_name = "FILE.toml", conflicts_with = "history")]
    spec: Option<PathBuf>,
    #[arg(skip)]
    perftest: Option<perftest::Extras>,
    #[command(flatten)]
    over_time: intervals::IntervalArgs,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    history: HistoryArgs,
}

pub fn run(mut args: Args) -> Result<Status, Failure> {
    if args.list {
        let lines: String =
            P2P_TESTS.iter().map(|test| format!("{:<16} {}\n", test.name, test.about)).collect();
        return print(lines).map(|()| Status::Fine);
    }
    refuse_if(args.output.format == Format::Nccl, "--format nccl is for collectives; use coll")?;
    let schedule = intervals::schedule(&mut args)?;
    if args.test.is_empty() {
        args.test.extend(["latency", "bw", "bibw"].into_iter().flat_map(Test::find));
    }
    let (spec, mut verdict) = (summary::open_spec(&mut args)?, Outcome::Pass);
    let status = args.history.around("p2p", &args.job.hosts, &args.output, |output| {
        make_runs(&args, spec.as_ref(), schedule, output, &mut verdict)
    })?;
    Ok(if spec.is_some() { status_of(verdict) } else { status })
}

fn make_runs(
    args: &Args,
    spec: Option<&Spec>,
    schedule: Option<Schedule>,
    output: &OutputArgs,
    verdict: &mut Outcome,
) -> Result<(), Failure> {
    let mut plan = Plan::new(args)?;
    args.perftest.iter().for_each(|extras| extras.apply(&mut plan, args.window.is_some()));
    schedule.into_iter().for_each(|schedule| intervals::shorten(&mut plan, schedule));
    let placement = place(&args.job.hosts, &plan)?;
    args.job.check(&placement)?;
    output.check(&placement)?;
    plan.tests.iter().try_for_each(|planned| planned.check_ranks(placement.size()))?;
    let purpose = Purpose { one_sided: plan.is_one_sided(), ..Purpose::default() };
    Output::runs(output, |output| {
        Supervisor::run(&args.job, &placement, "p2p", purpose, output, |supervisor, output| {
            let perftest = args.perftest.as_ref();
            output.summarise(perftest.and_then(|extras| extras.json.clone()));
            let style = perftest.map(|extras| extras.style);
            let plan =
                PairedPlan { plan: &plan, pairs: args.pairs, perftest: style, over_time: schedule };
            match schedule {
                Some(schedule) => {
                    intervals::measure(supervisor, &args.over_time, &plan, schedule, output)
                }
                None => plan
                    .plan
                    .tests
                    .iter()
                    .try_for_each(|test| measure(supervisor, &plan, test, output)),
            }?;
            if !output.in_history() {
                *verdict = output.conclude(&summary::ports(supervisor.job()?), spec)?;
            }
            Ok(())
        })
    })
}

/// The plan as the run records it.
#[derive(Serialize)]
struct PairedPlan<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    #[serde(skip_serializing_if = "Pairing::is_first")]
    pairs: Pairing,
    #[serde(skip_serializing_if = "Option::is_none")]
    perftest: Option<PerftestStyle>,
    #[serde(skip_serializing_if = "Option::is_none")]
    over_time: Option<Schedule>,
}

fn measure(
    supervisor: &mut Supervisor,
    recorded: &PairedPlan,
    planned: &Planned,
    output: &mut Output,
) -> Result<(), Failure> {
    let (PairedPlan { plan, pairs, .. }, test) = (recorded, &planned.test);
    let (hosts, on_fault) = (supervisor.first_ranks()?, supervisor.on_fault);
    refuse_if(
        hosts.len() < 2 && !pairs.is_first(),
        "--pairs needs at least two hosts; give --hosts",
    )?;
    if test.shape != Shape::Pair || hosts.len() == 1 {
        return supervisor.on_all_ranks(test.name, |job| {
            planned.check_ranks(job.size())?;
            if let Some(pattern) = test.pattern() {
                let benchmark = exchange(job, plan, planned, pattern);
                return driver::run(job, vec![benchmark], recorded, plan.rounds, on_fault, output);
            }
            let benchmark = PairBenchmark::new(job, plan, planned, roles::of_job(test, job.size()));
            driver::run(job, vec![benchmark], recorded, plan.rounds, on_fault, output)
        });
    }
    let symmetric = matches!(test.pattern, Pattern::TwoWay | Pattern::PingPing);
    for mut batch in pairs.batches(&hosts, symmetric) {
        let job = supervisor.job()?;
        batch.retain(|(from, to)| {
            [from, to].iter().all(|rank| !job.launcher.lost.contains_key(rank))
        });
        let benchmark = |&pair: &(usize, usize)| {
            PairBenchmark::new(job, plan, planned, roles::pairs(test.pattern, &[pair]))
        };
        let benchmarks = batch.iter().map(benchmark).collect();
        let faults = driver::run(job, benchmarks, recorded, plan.rounds, on_fault, output)?;
        supervisor.note(faults)?;
    }
    Ok(())
}

fn exchange(
    job: &Job,
    plan: &Plan,
    planned: &Planned,
    pattern: ExchangePattern,
) -> AllRanksBenchmark<'static> {
    // IMB-P2P touches its buffers unless told not to.
    let touch = plan.handling.touch || pattern.counts_whole_job();
    let (ranks, handling) = (job.size(), Handling { touch, ..plan.handling });
    let case = |&Message { bytes: size, effort, .. }: &Message| {
        (Work::Exchange(Exchange { pattern, ranks, size, handling }), effort)
    };
    let cases = planned.sizes.iter().map(case).collect();
    AllRanksBenchmark::new(planned.test.name, job, cases, plan.sizes_named)
}

/// Adds ranks where a test needs more than the default and the user has named no number.
fn place(hosts: &Where, plan: &Plan) -> Result<Placement, Failure> {
    let placement = hosts.resolve(DefaultRanks::AtLeastTwo)?;
    let is_fixed = hosts.ranks.or(hosts.ppn).is_some() || placement.is_joined();
    if is_fixed || placement.size() >= plan.least_ranks() {
        return Ok(placement);
    }
    Ok(Where { ranks: Some(plan.least_ranks()), ..hosts.clone() }
        .resolve(DefaultRanks::AtLeastTwo)?)
}
