//! `fabbench selftest`: the library's conformance checks, between two ranks on real devices.

use crate::cli::JobArgs;
use crate::control::{Fault, FaultKind, OnFault, Phase, each};
use crate::exit::{Failure, Status, print, refuse_if};
use crate::job::{Job, Purpose};
use crate::protocol::{ConnectChecks, Disconnect, ListChecks, RunCheck};
use crate::transport::Needs;
use fabbench_fabric::ErrorKind;
use fabbench_fabric::conformance::Outcome;
use fabbench_launch::DefaultRanks;

const RANKS: [usize; 2] = [0, 1];
/// More than the buffers of any one check.
const NEEDS: Needs = Needs { buffer_bytes: 32 << 20, in_flight: 0 };
/// Each wait in a check may take `--timeout`, and a few pass between two signs of progress.
const TIMEOUTS_WITHOUT_PROGRESS: u32 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
}

pub fn run(Args { job: args }: &Args) -> Result<Status, Failure> {
    let placement = args.hosts.resolve(DefaultRanks::AtLeastTwo)?;
    let ranks = placement.size();
    refuse_if(
        ranks != RANKS.len(),
        format_args!(
            "selftest runs between two ranks, not {ranks}. Name two hosts or give --ranks 2; under \
             srun or mpirun, give that program -n 2"
        ),
    )?;
    refuse_if(
        args.names_gpu(),
        "selftest checks host memory; to verify a GPU's, use p2p --memory",
    )?;
    args.check(&placement)?;
    let mut job = Job::start(args, &placement, "selftest", Purpose::default())?;
    job.pin(&RANKS, false)?;
    let setup =
        |rank| (rank, ConnectChecks { transport: job.config(rank, NEEDS), with_peer: true });
    let (phase, setups) = (job.connecting(), each(RANKS.map(setup)));
    let connected = job.launcher.ask(phase, setups).map_err(|failure| job.diagnosed(failure))?;
    job.note_connected(connected);
    print_header(&job)?;
    run_checks(&mut job)
}

fn print_header(job: &Job) -> Result<(), Failure> {
    let [one, other] = RANKS.map(|rank| {
        match job.description(rank).and_then(|description| description.device.as_ref()) {
            Some(device) => format!("{} ({device})", job.label(rank)),
            None => job.label(rank).to_owned(),
        }
    });
    let (version, transport) = (env!("CARGO_PKG_VERSION"), job.transport);
    print(format_args!("# fabbench {version} selftest: {transport} between {one} and {other}\n"))?;
    job.notes.iter().try_for_each(|note| print(format_args!("# {note}\n")))
}

/// Stops at the first failure, which leaves the links in no known state.
fn run_checks(job: &mut Job) -> Result<Status, Failure> {
    let names = job.launcher.ask(Phase::new("starting"), each([(0, ListChecks)]))?.remove(0).1;
    let (time_limit, mut skipped) = (job.launcher.timeout * TIMEOUTS_WITHOUT_PROGRESS, 0);
    for (index, name) in names.iter().enumerate() {
        let phase = Phase { doing: format!("checking that {name}"), time_limit };
        let request = (phase, vec![(RANKS.into(), RunCheck(index))]);
        match job.launcher.ask_groups([request], OnFault::Continue)?.remove(0) {
            Ok(outcomes) => match outcomes.into_iter().find(|(_, one)| *one != Outcome::Passed) {
                Some((_, Outcome::Unsupported(why))) => {
                    skipped += 1;
                    print(format_args!("skip  {name}: {why}\n"))?;
                }
                _ => print(format_args!("pass  {name}\n"))?,
            },
            Err(fault) => {
                print(format_args!("FAIL  {name}: {}\n", blame(job, fault)?))?;
                let (passed, left) = (index - skipped, names.len() - index - 1);
                print(format_args!(
                    "{passed} passed, {skipped} skipped, 1 failed, {left} not run. \
                     Run `fabbench doctor` on these hosts; if the link is only slow, raise --timeout\n"
                ))?;
                return Ok(Status::VerdictFailed);
            }
        }
    }
    job.launcher.ask(Phase::new("disconnecting"), vec![(RANKS.into(), Disconnect)])?;
    job.finish()?;
    print(format_args!("{} passed, {skipped} skipped\n", names.len() - skipped))?;
    Ok(Status::Fine)
}

/// What the transport did wrong. A host that lacks something, such as locked memory, says nothing
/// against the transport: then the check could not be made.
fn blame(job: &Job, fault: Fault) -> Result<String, Failure> {
    match &fault.kind {
        FaultKind::Stalled => Ok(fault.cause),
        FaultKind::Failed { rank, error }
            if !matches!(error.kind, ErrorKind::Exhausted | ErrorKind::Unsupported) =>
        {
            Ok(format!("rank {rank} on {}: {}", job.label(*rank), error.message))
        }
        _ => Err(Failure::incomplete(fault)),
    }
}
