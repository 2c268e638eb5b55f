//! A host's side: reads the inventory, runs the probes, and relays letters for exchanges with others.

use super::probe::{JobKey, Task, job_key};
use super::{Visit, child};
use crate::exit::{Failure, Status, report};
use fabbench_doctor::{Host, Probe, ProbePort, ProbeResult, Requirements};
use fabbench_inventory::{Inventory, default_root};
use fabbench_launch::{LinkError, RankLink, Sender};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

/// How long a rank waits for an order while the launcher waits for other hosts.
const IDLE: Duration = Duration::from_secs(3600);

/// One end of an exchange between hosts. Ends 2N and 2N + 1 belong together.
type End = usize;

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Examine(Visit, Requirements),
    Reach {
        ends: Vec<(End, ProbePort)>,
        key: JobKey,
        timeout: Duration,
    },
    /// A line for an end, or `None` once the other end is gone.
    Letter(End, Option<String>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Examined(Box<Host>),
    Letter(End, Option<String>),
    Reached(Vec<(End, ProbeResult)>),
}

/// Runs this process as the rank role `doctor`.
pub fn serve() -> ExitCode {
    report(match RankLink::inherit().and_then(obey) {
        Ok(()) | Err(LinkError::Closed) => Ok(Status::Fine),
        Err(error) => Err(Failure::incomplete(error)),
    })
}

fn obey(mut link: RankLink) -> Result<(), LinkError> {
    let mut sockets = HashMap::new();
    loop {
        match link.receiver.recv(Instant::now() + IDLE)? {
            Order::Examine(visit, wants) => {
                link.sender.send(&Report::Examined(Box::new(examine(&visit, wants))))?;
            }
            Order::Reach { ends, key, timeout } => {
                sockets = reach(&link.sender, ends, key, timeout)?
            }
            // A child that has ended needs no letters, and has its own result.
            Order::Letter(end, Some(line)) => {
                drop(sockets.get_mut(&end).map(|to| writeln!(to, "{line}")))
            }
            Order::Letter(end, None) => {
                drop(sockets.get(&end).map(|to| to.shutdown(std::net::Shutdown::Write)))
            }
        }
    }
}

/// Examines this host. The caller names it.
pub(super) fn examine(visit: &Visit, wants: Requirements) -> Host {
    let root = visit.root.clone().unwrap_or_else(default_root);
    let mut host = Host { requirements: wants, ..Host::new("", Inventory::read(&root)) };
    host.read_counters(&root);
    if visit.live || root == Path::new("/") {
        host.probes =
            Some(run_probes(Probe::plan(&host.inventory, &host.requirements), visit.timeout));
    }
    host
}

/// Discovery comes first, so that no transfer waits on a library already known to stall.
fn run_probes(probes: Vec<Probe>, timeout: Duration) -> Vec<ProbeResult> {
    let (transfers, questions): (Vec<_>, Vec<_>) =
        probes.into_iter().partition(|probe| matches!(probe, Probe::Loopback(_)));
    let mut results = at_once(questions, |probe| child::run(&Task::alone(probe, timeout), None));
    let answers = results.as_slice();
    let loopbacks = at_once(transfers, |probe| match probe.is_blocked_by(answers) {
        true => ProbeResult::not_run(probe, "its library does not answer"),
        false => {
            loopback(&probe, timeout).unwrap_or_else(|error| ProbeResult::not_run(probe, error))
        }
    });
    results.extend(loopbacks);
    results
}

/// Two processes, since PSM2 allows each only one endpoint.
fn loopback(probe: &Probe, timeout: Duration) -> Result<ProbeResult, Failure> {
    let (key, sockets) = (job_key()?, UnixStream::pair().map_err(Failure::incomplete)?);
    let end = |side, socket| {
        child::run(&Task { side, key, ..Task::alone(probe.clone(), timeout) }, Some(socket))
    };
    thread::scope(|scope| {
        let second = scope.spawn(|| end(1, sockets.1));
        let first = end(0, sockets.0);
        Ok(child::first_cause([first, joined(second)]))
    })
}

/// Starts a child for each end, and returns the sockets that take their letters.
fn reach(
    sender: &Sender,
    ends: Vec<(End, ProbePort)>,
    key: JobKey,
    timeout: Duration,
) -> io::Result<HashMap<End, UnixStream>> {
    let (mut sockets, mut tasks) = (HashMap::new(), Vec::new());
    for (end, transfer) in ends {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(timeout))?;
        let (letters, sender) = (BufReader::new(ours.try_clone()?), sender.clone());
        thread::spawn(move || {
            let mut lines = letters.lines().map_while(Result::ok).map(Some).chain([None]);
            lines.try_for_each(|line| sender.send(&Report::Letter(end, line)))
        });
        sockets.insert(end, ours);
        tasks.push((
            end,
            Task { side: end % 2, key, ..Task::alone(Probe::Loopback(transfer), timeout) },
            theirs,
        ));
    }
    let sender = sender.clone();
    thread::spawn(move || {
        let results = at_once(tasks, |(end, task, socket)| (end, child::run(&task, Some(socket))));
        sender.send(&Report::Reached(results))
    });
    Ok(sockets)
}

fn at_once<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(joined).collect()
    })
}

fn joined<R>(thread: thread::ScopedJoinHandle<R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
