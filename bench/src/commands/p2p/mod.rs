//! `fabbench p2p`: latency and bandwidth between ranks.

pub mod plan;

pub use crate::benchmarks::pair::rank::serve;

use crate::benchmarks::all_ranks::exchange;
use crate::benchmarks::pair::{launcher, roles};
use crate::catalog::{TESTS, Test};
use crate::cli::{Amount, Saving, Site, count, parse_size};
use crate::exit::{Failure, Status};
use crate::job::Crew;
use crate::output::{Output, first_of};
use crate::protocol::pair::Op;
use fabbench_launch::{DefaultRanks, Placement, Where};
use fabbench_results::write_out;
use plan::Plan;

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
    amount: Amount,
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
    site: Site,
    #[command(flatten)]
    saving: Saving,
}

pub fn run(args: Args) -> Result<Status, Failure> {
    if args.list {
        let lines: String =
            TESTS.iter().map(|test| format!("{:<16} {}\n", test.name, test.about)).collect();
        return write_out(&mut std::io::stdout(), lines.as_bytes())
            .map(|()| Status::Fine)
            .map_err(Failure::incomplete);
    }
    let plan = Plan::new(&args)?;
    let placement = place(&args.site.hosts, &plan)?;
    args.site.check(&placement)?;
    args.saving.check(&placement)?;
    plan.check_ranks(placement.size())?;
    Output::runs(&args.saving, |output| {
        let mut crew = Crew::start(&args.site, &placement, "p2p", plan.is_one_sided())?;
        let outcome = measure(&mut crew, &plan, output);
        // The first two hosts are in every first measurement.
        if crew.hosts.len() <= 2 {
            return outcome;
        }
        first_of(outcome, output.amend(|info| crew.describe_latecomers(info)))
    })
}

fn measure(crew: &mut Crew, plan: &Plan, output: &mut Output) -> Result<(), Failure> {
    for planned in &plan.tests {
        if let Some(route) = planned.test.route() {
            exchange::run(crew, plan, planned, route, output)?;
        }
        for parts in roles::groups(&planned.test, crew) {
            launcher::run(crew, plan, planned, &parts, output)?;
        }
    }
    Ok(())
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
