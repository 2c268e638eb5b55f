//! `fabbench coll`: collective operations, each timed until its last rank ends.

pub mod nccl;
mod plan;

use crate::benchmarks::all_ranks::AllRanksBenchmark;
use crate::catalog::{COLLECTIVES, Test, find_collectives, nccl_tests};
use crate::cli::{JobArgs, MeasureArgs, OutputArgs};
use crate::commands::history::HistoryArgs;
use crate::control::OnFault;
use crate::driver;
use crate::exit::{Failure, Status, print};
use crate::job::{Purpose, Supervisor};
use crate::output::Output;
use crate::protocol::all_ranks::Work;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use fabbench_fabric::collective::{Algorithm, Datatype, Operator};
use fabbench_launch::DefaultRanks;
use plan::{Choice, Plan, algorithms};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct Args {
    /// Collectives to run, or all; the names of OSU, IMB and nccl-tests work too
    /// [default: barrier,bcast,allreduce,alltoall; on nccl, all_reduce_perf]
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        value_parser = find_collectives
    )]
    test: Vec<Selection>,
    /// Show all tests and their algorithms
    #[arg(long)]
    list: bool,
    /// auto picks by size and ranks, or takes the library's own; all compares them
    #[arg(long, value_name = "NAME", default_value = "auto", ignore_case = true, value_parser = one_of(choices(), Choice::name))]
    algorithm: Choice,
    /// The rank that is the source or the goal, where there is one [default: 0]
    #[arg(long, value_name = "RANK")]
    root: Option<usize>,
    /// How reductions combine numbers [default: sum]
    #[arg(long, ignore_case = true, value_parser = one_of(Operator::ALL.into(), Operator::name))]
    op: Option<Operator>,
    /// The numbers in reductions [default: f32]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = one_of(Datatype::ALL.into(), Datatype::name))]
    datatype: Option<Datatype>,
    #[command(flatten)]
    measure: MeasureArgs,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    history: HistoryArgs,
}

const DEFAULT_TESTS: [&str; 4] = ["barrier", "bcast", "allreduce", "alltoall"];

/// What one word of `--test` stands for.
type Selection = Vec<Test>;

fn listing() -> String {
    let line = |[own, osu, imb, started_osu, started_imb]: [&str; 5], last: &str| {
        format!("{own:<16}{osu:<20}{imb:<16}{started_osu:<21}{started_imb:<17}{last}\n")
    };
    let rows = COLLECTIVES.iter().map(|row| line(row.map(|test| test.name), &algorithms(&row[0])));
    let heading = ["test", "as in OSU", "as in IMB", "non-blocking, OSU", "and IMB"];
    let of_nccl = fabbench_results::text::join(nccl_tests().map(|test| test.name), ", ");
    line(heading, "algorithms")
        + &rows.collect::<String>()
        + &format!("\nas in nccl-tests: {of_nccl}\n")
}

fn choices() -> Vec<Choice> {
    [Choice::Auto, Choice::All, Choice::Only(Algorithm::Library)]
        .into_iter()
        .chain(Algorithm::ALL.map(Choice::Only))
        .collect()
}

/// Parses the name of one of `values`, which are the library's and so no `ValueEnum`.
fn one_of<T: Copy + Send + Sync + 'static>(
    values: Vec<T>,
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|&value| name(value))).try_map(move |text| {
        values
            .iter()
            .copied()
            .find(|&value| name(value).eq_ignore_ascii_case(&text))
            .ok_or("unknown name")
    })
}

pub fn run(mut args: Args) -> Result<Status, Failure> {
    if args.list {
        return print(listing()).map(|()| Status::Fine);
    }
    nccl::settle(&mut args)?;
    if args.test.is_empty() {
        args.test = DEFAULT_TESTS.into_iter().flat_map(find_collectives).collect();
    }
    args.history.around("coll", &args.job.hosts, &args.output, |output| make_runs(&args, output))
}

fn make_runs(args: &Args, output: &OutputArgs) -> Result<(), Failure> {
    let placement = match args.job.transport.capabilities().gpu_collectives {
        true => nccl::place(
            &args.job,
            if output.in_history { OnFault::Continue } else { OnFault::Abort },
        )?,
        false => args.job.hosts.resolve(DefaultRanks::EverySlot)?,
    };
    args.job.check(&placement)?;
    output.check(&placement)?;
    let plan = Plan::new(args, placement.size())?;
    Output::runs(output, |output| {
        Supervisor::run(
            &args.job,
            &placement,
            "coll",
            Purpose { collectives: true, ..Purpose::default() },
            output,
            |supervisor, output| {
                plan.tests
                    .iter()
                    .try_for_each(|test| measure(supervisor, args, &plan, test.name, output))
            },
        )
    })
}

fn measure(
    supervisor: &mut Supervisor,
    args: &Args,
    whole: &Plan,
    name: &str,
    output: &mut Output,
) -> Result<(), Failure> {
    let on_fault = supervisor.on_fault;
    supervisor.on_all_ranks(name, |job| {
        // The algorithms and sizes depend on the number of ranks, which falls if a host is lost.
        let plan = Plan::new(args, job.size())?;
        let Some(test) = plan.tests.iter().find(|test| test.name == name) else {
            return Ok(Vec::new());
        };
        plan.notes.iter().try_for_each(|note| output.note(note.clone()))?;
        let cases = test.cases.iter().map(|&(call, effort)| (Work::Collective(call), effort));
        let named = args.measure.sizes.is_some();
        let benchmark = AllRanksBenchmark::new(test.name, job, cases.collect(), named);
        driver::run(job, vec![benchmark], whole, test.rounds, on_fault, output)
    })
}
