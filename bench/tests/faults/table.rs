//! Runs the cases, several at once since they mostly wait.

use crate::acceptance;
use crate::cases::{self, Case, Fault, Launcher, Phase, Subcommand, Transport};
use crate::job::Job;
use crate::stage::Stage;
use crate::strike::{RUN_FOLDER, prepare, reach, repair, strike};
use crate::verdict::{check_ending, check_nothing_stays, check_rows, message};
use anyhow::{Context, Result};
use fabbench_testkit::require;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, io, thread};

/// Words that a case's name must all have, such as `Tcp Ssh`.
const FILTER: &str = "FABBENCH_FAULTS";
const AT_ONCE: usize = 5;
/// For faults that only the timeout reveals. The next is tried if the machine is so busy that the
/// job times out before the fault.
const SHORT_TIMEOUTS: [u64; 3] = [2, 6, 18];
/// For all others, which must be noticed long before.
const LONG_TIMEOUT: u64 = 120;
/// For winding down, on a busy machine.
const SLACK: Duration = Duration::from_secs(20);

#[test]
fn every_pair_of_choices() {
    require!(Stage::available(), Stage::NEEDS);
    run_all(cases::pairwise());
}

#[test]
#[ignore = "long: over a thousand cases"]
fn every_other_case() {
    require!(Stage::available(), Stage::NEEDS);
    let quick = cases::pairwise();
    // The other subcommands share p2p's launchers and transports, so one of each meets all the rest.
    let is_wanted = |case: &Case| {
        case.subcommand == Subcommand::P2p
            || case.launcher == Launcher::Ssh
            || case.transport == Transport::Rc
    };
    run_all(
        cases::all().into_iter().filter(|case| is_wanted(case) && !quick.contains(case)).collect(),
    );
}

fn run_all(mut cases: Vec<Case>) {
    let filter = env::var(FILTER).unwrap_or_default();
    let has = |case: &Case, word| case.to_string().split(' ').any(|own| own == word);
    cases.retain(|case| filter.split_whitespace().all(|word| has(case, word)));
    assert!(!cases.is_empty(), "{FILTER} matches no case here");
    let (count, waiting, failed) = (cases.len(), Mutex::new(cases), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some(case) = next() {
                    match run(case) {
                        Ok(ending) => println!("ok {case}: {ending}"),
                        Err(error) => {
                            println!("FAILED {case}: {error:#}");
                            failed.lock().unwrap().push(case.to_string());
                        }
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "of {count} cases, these failed (rerun with {FILTER}): {failed:#?}");
}

fn run(case: Case) -> Result<String> {
    let timeouts = if case.is_silent() { &SHORT_TIMEOUTS[..] } else { &[LONG_TIMEOUT] };
    let mut outcome = attempt(case, timeouts[0]);
    for &timeout in &timeouts[1..] {
        if let Err(error) = &outcome {
            println!("trying {case} again with a timeout of {timeout} s: {error:#}");
            outcome = attempt(case, timeout);
        }
    }
    outcome?
}

/// The outer error means that the fault never struck. The inner one is the verdict, and is final.
fn attempt(case: Case, timeout: u64) -> Result<Result<String>> {
    let mut stage = Stage::new(case.transport, case.launcher)?;
    stage.subcommand = case.subcommand;
    prepare(case, &mut stage)?;
    let duration = if case.phase == Phase::Timed { "300ms" } else { "5ms" };
    let tests = case.subcommand.tests().join(",");
    let work = match case.subcommand {
        Subcommand::Accept => acceptance::arguments(case, &stage)?,
        _ => format!("--test {tests} --ranks 2 --sizes 4K --rounds 1 --duration {duration}"),
    };
    let work = if case.launcher == Launcher::Join { work.replace("--ranks 2", "") } else { work };
    let arguments = format!("{work} --timeout {timeout}s --format json --out /{RUN_FOLDER}");
    let (reader, writer) = io::pipe()?;
    let pipe = (case.fault == Fault::ClosedPipe).then(|| writer.into());
    let mut job = Job::start_printing_to(&stage, &arguments, pipe)?;
    if !case.fault.is_standing() {
        reach(case, &mut job)?;
    }
    strike(case, &stage, &job)?;
    drop(reader);
    Ok(judge(case, &stage, &mut job, deadline(case, Duration::from_secs(timeout))))
}

fn deadline(case: Case, timeout: Duration) -> Duration {
    match (case.fault, case.launcher, case.phase) {
        (Fault::HostCutOff, Launcher::Join, Phase::Start) => 6 * timeout + SLACK,
        // It tries a dead link several times before it blames anything.
        _ if case.is_silent() && case.subcommand == Subcommand::Accept => {
            acceptance::MOST_TIMEOUTS * timeout + SLACK
        }
        _ if case.is_silent() => timeout + SLACK,
        // These run from start to end.
        (fault, _, phase) if fault.is_standing() || phase == Phase::Start => timeout / 2,
        _ => SLACK,
    }
}

fn judge(case: Case, stage: &Stage, job: &mut Job, deadline: Duration) -> Result<String> {
    let struck = Instant::now();
    let output = job.finish(deadline)?;
    let time = struck.elapsed();
    repair(case, stage)?;
    let ending = match case.subcommand {
        Subcommand::Accept => acceptance::check(case, stage, &output),
        _ => check_ending(case, &output).and_then(|()| check_rows(case, stage, &output)),
    };
    ending
        .and_then(|()| check_nothing_stays(stage))
        .map(|()| format!("status {} after {time:.1?}. {}", output.code, message(&output)))
        .with_context(|| format!("status {}\n{}", output.code, output.stderr))
}
