//! `fabbench p2p`: latency and bandwidth between ranks.

mod plan;

use crate::benchmarks::all_ranks::AllRanksBenchmark;
use crate::benchmarks::pair::plan::{Message, Plan, Planned};
use crate::benchmarks::pair::{PairBenchmark, roles};
use crate::catalog::exchange::ExchangePattern;
use crate::catalog::{Op, P2P_TESTS, Test};
use crate::cli::{JobArgs, MeasureArgs, OutputArgs, count, parse_size};
use crate::commands::history::HistoryArgs;
use crate::control::OnFault;
use crate::driver;
use crate::exit::{Failure, Status, print};
use crate::job::{Job, Purpose};
use crate::output::{Output, first_of};
use crate::protocol::all_ranks::{Exchange, Work};
use crate::protocol::pair::Handling;
use fabbench_launch::{DefaultRanks, Placement, Where};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct Args {
    /// Tests to run; OSU's, IMB's and perftest's names work too
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "latency,bw,bibw", value_parser = Test::find)]
    test: Vec<Test>,
    /// Show all tests
    #[arg(long)]
    list: bool,
    /// How data moves; all but send need rc [default: send]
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
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    history: HistoryArgs,
}

pub fn run(args: Args) -> Result<Status, Failure> {
    if args.list {
        let lines: String =
            P2P_TESTS.iter().map(|test| format!("{:<16} {}\n", test.name, test.about)).collect();
        return print(lines).map(|()| Status::Fine);
    }
    args.history.around("p2p", &args.job.hosts, &args.output, |output| make_runs(&args, output))
}

fn make_runs(args: &Args, output: &OutputArgs) -> Result<(), Failure> {
    let plan = Plan::new(args)?;
    let placement = place(&args.job.hosts, &plan)?;
    args.job.check(&placement)?;
    output.check(&placement)?;
    plan.check_ranks(placement.size())?;
    let purpose = Purpose { one_sided: plan.is_one_sided(), ..Purpose::default() };
    Output::runs(output, |output| {
        let mut job = Job::start(&args.job, &placement, "p2p", purpose)?;
        let result = plan.tests.iter().try_for_each(|test| measure(&mut job, &plan, test, output));
        // The first two hosts are in every first measurement.
        if job.hosts.len() <= 2 {
            return result;
        }
        first_of(result, output.amend(|info| job.describe_later_hosts(info)))
    })
}

fn measure(
    job: &mut Job,
    plan: &Plan,
    planned: &Planned,
    output: &mut Output,
) -> Result<(), Failure> {
    if let Some(pattern) = planned.test.pattern() {
        let benchmark = exchange(job, plan, planned, pattern);
        driver::run(job, vec![benchmark], plan, plan.rounds, OnFault::Abort, output)?;
    }
    for roles in roles::groups(&planned.test, job) {
        let benchmark = PairBenchmark::new(job, plan, planned, roles);
        driver::run(job, vec![benchmark], plan, plan.rounds, OnFault::Abort, output)?;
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
    if placement.size() >= plan.least_ranks() || hosts.ranks.or(hosts.ppn).is_some() {
        return Ok(placement);
    }
    Ok(Where { ranks: Some(plan.least_ranks()), ..hosts.clone() }
        .resolve(DefaultRanks::AtLeastTwo)?)
}
