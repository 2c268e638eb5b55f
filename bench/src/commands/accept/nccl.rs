//! NCCL's all-reduce for a spec. Each group of hosts is a job of its own, with a rank for each GPU.

use super::{Args, unwritable};
use crate::benchmarks::all_ranks::AllRanksBenchmark;
use crate::catalog::{Effort, nccl_tests};
use crate::cli::JobArgs;
use crate::commands::coll::nccl::place;
use crate::control::OnFault;
use crate::driver::{Benchmark, Counts, Driver};
use crate::exit::{Failure, tell};
use crate::job::{Job, Purpose};
use crate::measure::payload::Verify;
use crate::protocol::all_ranks::{Method, Operation, Work};
use crate::transport::TransportName;
use fabbench_accept::journal::Journal;
use fabbench_accept::{AllReduce, Entry, Evidence, Plan, test_all_reduce};
use fabbench_fabric::ErrorKind;
use fabbench_fabric::collective::{Algorithm, Call, Collective};
use fabbench_launch::{DefaultRanks, Where};
use fabbench_results::{Round, RunWriter, Series, text};

const DEFAULT_MEBIBYTES: usize = 4096;
const SAMPLES: u64 = 20;

/// The ranks of the other tests must have ended. `notes` takes the warnings.
pub fn run(
    args: &Args,
    plan: &Plan,
    evidence: &mut Evidence,
    (writer, journal): (&mut RunWriter, &mut Journal),
    notes: &mut Vec<String>,
) -> Result<(), Failure> {
    let size = plan.spec.nccl_size_mib.map_or(DEFAULT_MEBIBYTES, |size| size.get().into()) << 20;
    test_all_reduce(plan, evidence, |hosts| {
        let names = Vec::from_iter(hosts.iter().map(|&host| &*plan.layout.hosts[host]));
        tell(format_args!("Running NCCL's all-reduce on {}", text::some_of(&names, 4)));
        let mut job = start(&args.job, &names)?;
        let outcome = match measure(&mut job, size, &args.label)? {
            Ok((series, round)) => {
                Ok(writer.append(&series, &[round])?.bus_bandwidth_mb_s.unwrap_or(0.0) / 1000.0)
            }
            Err(why) => Err(why),
        };
        let warning = job.nccl_warning(&Vec::from_iter(0..job.size()));
        notes.extend(warning.filter(|warning| !notes.contains(warning)));
        let result = AllReduce { hosts: hosts.into(), outcome };
        journal.save(&[Entry::AllReduce(result.clone())]).map_err(unwritable(writer.folder()))?;
        Ok(result)
    })
}

fn start(args: &JobArgs, names: &[&str]) -> Result<Job, Failure> {
    if args.hosts.resolve(DefaultRanks::OnePerHost)?.is_joined() {
        return Err(Failure::incomplete(
            "NCCL's all-reduce needs ranks of its own; start accept once, and not under srun, mpirun or --join",
        ));
    }
    let hosts = Where { hosts: Some(names.join(",")), hostfile: None, ..args.hosts.clone() };
    // The options of the other tests concern ports, which NCCL chooses itself.
    let (device, memory, cpu, provider, batch, verbs) = Default::default();
    let transport = TransportName::Nccl;
    let args =
        JobArgs { hosts, transport, device, memory, cpu, provider, batch, verbs, ..args.clone() };
    let purpose = Purpose { collectives: true, ..Purpose::default() };
    let job = Job::start(&args, &place(&args, OnFault::Abort)?, "accept", purpose)?;
    if let Some(hidden) = job.hidden_gpus(0..job.size()) {
        return Err(Failure::incomplete(format!("NCCL's all-reduce needs all GPUs, and {hidden}")));
    }
    if job.size() < 2 {
        return Err(Failure::incomplete("NCCL's all-reduce needs two GPUs; name more hosts"));
    }
    Ok(job)
}

/// A fault of these hosts is a result. What a host lacks is a failure.
fn measure(
    job: &mut Job,
    size: usize,
    label: &str,
) -> Result<Result<(Series, Round), String>, Failure> {
    let call = Call::new(Collective::Allreduce, job.size(), size);
    let operation = Operation {
        call,
        algorithm: Algorithm::Library,
        method: Method::Queued,
        verify: Verify::Ends,
    };
    let case = (Work::Collective(operation), Effort::Samples { count: SAMPLES, warm_up: None });
    let name = nccl_tests().next().map_or("", |test| test.name);
    let mut benchmark = AllRanksBenchmark::new(name, job, vec![case], true);
    benchmark.plan(job)?;
    job.pin(&benchmark.ranks(), false)?;
    let mut driver = Driver::new(job, vec![benchmark], OnFault::Continue);
    driver.connect(&[0])?;
    let counts =
        Vec::from_iter(driver.healthy().into_iter().map(|group| (group, Counts::new(0, SAMPLES))));
    let result = driver.measure(&counts)?.pop();
    driver.disconnect(&driver.healthy())?;
    match (driver.faults.remove(0), result) {
        (Some(fault), _)
            if fault.error().is_some_and(|error| {
                error.is_refusal()
                    || matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Exhausted)
            }) =>
        {
            Err(Failure::incomplete(fault))
        }
        (Some(fault), _) => Ok(Err(fault.to_string())),
        (None, result) => {
            let (.., measured) = result.expect("a group without a fault has run");
            Ok(Ok((driver.benchmarks[0].series(driver.job, label, 0), measured.round)))
        }
    }
}
