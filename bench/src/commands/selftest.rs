//! `fabbench selftest`: the library's conformance suites, between two ranks on real devices.

use crate::cli::{Saving, Site};
use crate::control::{Mishap, Phase, Rank};
use crate::exit::{Failure, Status};
use crate::job::{Connected, Crew};
use crate::measure::timer::Stopwatch;
use crate::output::Output;
use crate::transport::{Fabric, Needs, Task};
use fabbench_fabric::conformance::{self, Check, Outcome};
use fabbench_fabric::{Datagram, Error, ErrorKind, Messaging, Result, Rma, Transport};
use fabbench_launch::DefaultRanks;
use fabbench_results::write_out;
use quanta::Clock;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const RANKS: [usize; 2] = [0, 1];
/// More than the buffers of any one check.
const NEEDS: Needs = Needs { buffer_bytes: 32 << 20, in_flight: 0 };
/// Each wait in a check has `--timeout` to itself, and a few pass between two beats of the pulse.
const TIMEOUTS_PER_BEAT: u32 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    site: Site,
}

/// What a connected rank is asked.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    Name,
    Run(usize),
    Disconnect,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let placement = args.site.hosts.resolve(DefaultRanks::AtLeastTwo)?;
    if placement.size() != RANKS.len() {
        return Err(Failure::bad_input(format_args!(
            "selftest runs between two ranks, not {}. Name two hosts, or give --ranks 2",
            placement.size()
        )));
    }
    args.site.check(&placement)?;
    let mut status = Status::Fine;
    Output::runs(&Saving::unsaved(), |output| {
        let mut crew = Crew::start(&args.site, &placement, "selftest", false)?;
        crew.connect(RANKS.map(|rank| (rank, crew.fabric(rank, NEEDS))).into(), output)?;
        print_header(&crew)?;
        status = run_checks(&mut crew, args.site.timeout * TIMEOUTS_PER_BEAT)?;
        Ok(())
    })?;
    Ok(status)
}

fn print(line: impl std::fmt::Display) -> Result<(), Failure> {
    write_out(&mut std::io::stdout(), format!("{line}\n").as_bytes()).map_err(Failure::incomplete)
}

fn print_header(crew: &Crew) -> Result<(), Failure> {
    let [one, other] = RANKS.map(|rank| {
        match crew.description(rank).and_then(|description| description.device.as_ref()) {
            Some(device) => format!("{} ({device})", crew.label(rank)),
            None => crew.label(rank).to_owned(),
        }
    });
    let (version, transport) = (env!("CARGO_PKG_VERSION"), crew.transport);
    print(format_args!("# fabbench {version} selftest: {transport} between {one} and {other}"))?;
    crew.notes.iter().try_for_each(|note| print(format_args!("# {note}")))
}

/// Stops at the first failure, which leaves the links in no known state.
fn run_checks(crew: &mut Crew, patience: Duration) -> Result<Status, Failure> {
    let to_both = |step| Vec::from(RANKS.map(|rank| (rank, step)));
    let names: Vec<Vec<String>> = crew.session.ask(&Phase::new("starting"), [(0, Step::Name)])?;
    let (names, mut skipped) = (names.concat(), 0);
    for (index, name) in names.iter().enumerate() {
        let phase = Phase { doing: format!("checking that {name}"), patience };
        match crew.session.ask_groups(&phase, &[to_both(Step::Run(index))])?.remove(0) {
            Ok(outcomes) => match outcomes.into_iter().find(|one| *one != Outcome::Passed) {
                Some(Outcome::Unsupported(why)) => {
                    skipped += 1;
                    print(format_args!("skip  {name}: {why}"))?;
                }
                _ => print(format_args!("pass  {name}"))?,
            },
            Err(mishap) => {
                print(format_args!("FAIL  {name}: {}", fault(crew, &phase, mishap)?))?;
                let (passed, left) = (index - skipped, names.len() - index - 1);
                print(format_args!(
                    "{passed} passed, {skipped} skipped, 1 failed, {left} not run. \
                     Run `fabbench doctor` on these hosts; if the link is only slow, raise --timeout"
                ))?;
                return Ok(Status::VerdictFailed);
            }
        }
    }
    crew.session.ask::<()>(&Phase::new("disconnecting"), to_both(Step::Disconnect))?;
    print(format_args!("{} passed, {skipped} skipped", names.len() - skipped))?;
    Ok(Status::Fine)
}

/// What the transport did wrong, or an error if the check could not be made.
fn fault(crew: &Crew, phase: &Phase, mishap: Mishap) -> Result<String, Failure> {
    // A rank's death also makes its peer fail.
    if let Some(why) = crew.session.departed.values().next() {
        return Err(Failure::incomplete(why));
    }
    match mishap {
        Mishap::Failed { rank, message, refused: false } => {
            Ok(format!("rank {rank} on {}: {message}", crew.label(rank)))
        }
        Mishap::Failed { rank, message, refused: true } => Err(Failure::incomplete(format_args!(
            "rank {rank} on {} could not go on while {}: {message}",
            crew.label(rank),
            phase.doing
        ))),
        Mishap::Stalled(why) => Ok(why),
        Mishap::Departed => Err(Failure::incomplete("a rank has gone")),
    }
}

/// Serves one selftest.
pub fn serve(rank: &mut Rank) -> Result<()> {
    rank.request::<Fabric>()?.run(rank, Suites)
}

struct Suites;

impl Task for Suites {
    fn messaging<T: Messaging>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        serve_checks(rank, config, &conformance::messaging_checks::<T>())
    }

    fn rma<T: Rma>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        let mut checks = conformance::messaging_checks::<T>();
        checks.extend(conformance::rma_checks());
        serve_checks(rank, config, &checks)
    }

    fn datagram<T: Datagram>(self, rank: &mut Rank, config: &T::Config) -> Result<()> {
        serve_checks(rank, config, &conformance::datagram_checks::<T>())
    }
}

fn serve_checks<T: Transport>(
    rank: &mut Rank,
    config: &T::Config,
    checks: &[Check<T>],
) -> Result<()> {
    let mut transport: T = conformance::connect(config, rank)?;
    let clock = Stopwatch::new(Clock::new(), rank.pulse(), rank.seat.crowded).clock_facts();
    rank.reply(&Connected { description: transport.describe(), clock })?;
    loop {
        match rank.request()? {
            Step::Name => rank.reply(&Vec::from_iter(checks.iter().map(|check| check.name)))?,
            Step::Run(index) => {
                let outcome = checks[index].run(&mut transport, rank).map_err(classify)?;
                rank.reply(&outcome)?;
            }
            Step::Disconnect => break,
        }
    }
    drop(transport);
    rank.reply(&())
}

/// The launcher hears only whether a failure was a refusal. Here that means that the host lacks
/// something, such as locked memory, which says nothing against the transport.
fn classify(error: Error) -> Error {
    use ErrorKind::{Exhausted, Transfer, Unsupported};
    let lacking = matches!(error.kind(), Exhausted | Unsupported);
    Error::new(if lacking { Unsupported } else { Transfer }, error)
}
