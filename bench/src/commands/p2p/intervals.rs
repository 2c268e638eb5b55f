//! `--interval`: one test over time, on one link or on all links of a ring at once.

use super::pairing::Pairing;
use super::{Args, PairedPlan};
use crate::benchmarks::pair::plan::Plan;
use crate::benchmarks::pair::{PairBenchmark, roles};
use crate::catalog::{Effort, Shape, Style, Test};
use crate::cli::{Sizes, parse_time};
use crate::commands::history::{METRICS_START, save};
use crate::control::OnFault;
use crate::driver::over_time::{self, Schedule};
use crate::exit::{Failure, refuse_if};
use crate::job::{Job, Supervisor};
use crate::output::{Output, first_of};
use fabbench_report::probe_metrics;
use fabbench_results::Row;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

const SHORTEST: Duration = Duration::from_millis(100);
/// One of them warms up.
const LEAST_EXCHANGES: f64 = 4.0;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Over time")]
pub struct IntervalArgs {
    /// Print and save a row this often, for --duration or until Ctrl-C. It follows one test at one
    /// size [default: bw at 1M; with --rate, paced-latency at 8]
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with_all = ["iters", "history"])]
    pub interval: Option<Duration>,
    /// Keep the last interval's figures in this file, in Prometheus' text format
    #[arg(long, value_name = "FILE", requires = "interval")]
    prometheus: Option<PathBuf>,
}

/// Checks the arguments, and fills in the defaults of a run with `--interval`.
pub fn schedule(args: &mut Args) -> Result<Option<Schedule>, Failure> {
    let Some(interval) = args.over_time.interval else { return Ok(None) };
    if args.test.is_empty() {
        let name = if args.rate.is_some() { "paced-latency" } else { "bw" };
        args.test.extend(Test::find(name));
    }
    let test = args.test[0];
    if test.style != Style::Perftest && !args.op.is_some_and(|op| op.is_atomic()) {
        let bytes = if test.pattern.is_stream() { 1 << 20 } else { 8 };
        args.measure.sizes.get_or_insert(Sizes(vec![bytes]));
    }
    let sizes = args.measure.sizes.as_ref().map_or(1, |sizes| sizes.0.len());
    refuse_if(args.test.len() * sizes > 1, "--interval follows one --test at one size")?;
    refuse_if(
        !matches!(test.shape, Shape::Pair | Shape::AllPairs | Shape::Incast),
        format_args!("--interval cannot follow {}", test.name),
    )?;
    refuse_if(interval < SHORTEST, "the shortest --interval is 100ms")?;
    refuse_if(
        args.rate.is_some_and(|rate| rate as f64 * interval.as_secs_f64() < LEAST_EXCHANGES),
        "an interval needs at least four exchanges; raise --rate or --interval",
    )?;
    refuse_if(
        args.pairs == Pairing::All,
        "--interval keeps all links busy at once; use --pairs ring",
    )?;
    let duration = args.measure.duration;
    refuse_if(duration.is_some_and(|all| all < interval), "--duration is shorter than --interval")?;
    refuse_if(duration.is_none() && args.output.repeat > 1, "--repeat needs a --duration here")?;
    if args.pairs == Pairing::Ring {
        args.job.hosts.ppn = args.job.hosts.ppn.or(needs_ppn(args).then_some(2));
    }
    let intervals = duration.map(|all| all.as_nanos().div_ceil(interval.as_nanos()) as u32);
    Ok(Some(Schedule { interval, intervals, is_paced: test.pattern.is_paced() }))
}

/// Whether the number of ranks is still open.
fn needs_ppn(args: &Args) -> bool {
    let placement = args.job.hosts.resolve(fabbench_launch::DefaultRanks::AtLeastTwo);
    args.job.hosts.ranks.is_none() && placement.is_ok_and(|placement| !placement.is_joined())
}

/// Calibrates for one step, and not for the whole run.
pub fn shorten(plan: &mut Plan, schedule: Schedule) {
    (plan.rounds, plan.effort_named) = (1, true);
    let sizes = plan.tests.iter_mut().flat_map(|planned| &mut planned.sizes);
    sizes.for_each(|message| message.effort = Effort::Time(schedule.step()));
}

pub fn measure(
    supervisor: &mut Supervisor,
    args: &IntervalArgs,
    recorded: &PairedPlan,
    schedule: Schedule,
    output: &mut Output,
) -> Result<(), Failure> {
    let (plan, job) = (recorded.plan, supervisor.job()?);
    let (planned, test) = (&plan.tests[0], &plan.tests[0].test);
    let groups = match (test.shape, &job.hosts[..]) {
        _ if recorded.pairs == Pairing::Ring => {
            Vec::from_iter(ring(job)?.into_iter().map(|pair| roles::pairs(test.pattern, &[pair])))
        }
        (Shape::Pair, [one, other]) => {
            vec![roles::pairs(test.pattern, &[(one.ranks[0], other.ranks[0])])]
        }
        (Shape::Pair, [_, _, _, ..]) => {
            return Err(Failure::bad_input(
                "on more than two hosts, --interval needs --pairs ring",
            ));
        }
        _ => vec![roles::of_job(test, job.size())],
    };
    args.publish(&[], true)?;
    // One link's fault must not end the measurement of the others.
    let on_fault = if groups.len() > 1 { OnFault::Continue } else { OnFault::Abort };
    let benchmarks = groups.into_iter().map(|roles| PairBenchmark::new(job, plan, planned, roles));
    let (benchmarks, mut failed) = (benchmarks.collect(), Vec::new());
    let faults =
        over_time::run(job, benchmarks, recorded, (schedule, on_fault), output, &mut |rows| {
            let down = rows.iter().filter(|(_, works)| !works);
            failed = down.cloned().collect();
            args.publish(rows, true)
        });
    first_of(faults.and_then(|faults| supervisor.note(faults)), args.publish(&failed, false))
}

/// Each host's first rank sends to the next host's second, so that no link waits for another.
fn ring(job: &Job) -> Result<Vec<(usize, usize)>, Failure> {
    refuse_if(job.hosts.len() < 2, "--pairs needs at least two hosts; give --hosts")?;
    refuse_if(
        job.hosts.iter().any(|host| host.ranks.len() < 2),
        "--interval with --pairs ring needs two ranks on each host",
    )?;
    let next = job.hosts.iter().cycle().skip(1);
    Ok(job.hosts.iter().zip(next).map(|(from, to)| (from.ranks[0], to.ranks[1])).collect())
}

impl IntervalArgs {
    fn publish(&self, links: &[(Row, bool)], is_running: bool) -> Result<(), Failure> {
        let Some(path) = &self.prometheus else { return Ok(()) };
        let text = probe_metrics(links, is_running, SystemTime::now());
        save(path, &text, METRICS_START).map_err(Failure::incomplete)
    }
}
