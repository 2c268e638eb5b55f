//! `fabbench coll`: collective operations, each timed on its slowest rank.

mod plan;

use crate::benchmarks::all_ranks as group;
use crate::benchmarks::all_ranks::collective::Operation;
use crate::catalog::collective::Selection;
use crate::cli::{Amount, Saving, Site};
use crate::control::Rank;
use crate::exit::{Failure, Status};
use crate::job::Crew;
use crate::output::Output;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use fabbench_fabric::collective::{Algorithm, Datatype, Operator};
use fabbench_launch::DefaultRanks;
use fabbench_results::write_out;
use plan::{Choice, Plan};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What")]
pub struct Args {
    /// Collectives to run, or all; OSU's and IMB's names work too
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "barrier,bcast,allreduce,alltoall"
    )]
    test: Vec<Selection>,
    /// Show all tests and their algorithms
    #[arg(long)]
    list: bool,
    /// auto picks by size and ranks; all compares them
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
    amount: Amount,
    #[command(flatten)]
    site: Site,
    #[command(flatten)]
    saving: Saving,
}

fn choices() -> Vec<Choice> {
    [Choice::Auto, Choice::All].into_iter().chain(Algorithm::ALL.map(Choice::Only)).collect()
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

pub fn run(args: Args) -> Result<Status, Failure> {
    if args.list {
        write_out(&mut std::io::stdout(), crate::catalog::collective::listing().as_bytes())
            .map_err(Failure::incomplete)?;
        return Ok(Status::Fine);
    }
    let placement = args.site.hosts.resolve(DefaultRanks::EverySlot)?;
    args.site.check(&placement)?;
    args.saving.check(&placement)?;
    let plan = Plan::new(&args, placement.size())?;
    Output::runs(&args.saving, |output| {
        let mut crew = Crew::start(&args.site, &placement, "coll", false)?;
        crew.notes.extend(plan.notes.iter().cloned());
        plan.tests.iter().try_for_each(|test| group::run(&mut crew, &plan, test, output))
    })
}

/// Serves one test as a rank.
pub fn serve(rank: &mut Rank) -> fabbench_fabric::Result<()> {
    let operations: Vec<Operation> = rank.request()?;
    group::serve(rank, &operations)
}
