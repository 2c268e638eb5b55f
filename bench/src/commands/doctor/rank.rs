//! A host's side: reads the inventory, runs the probes, and relays the mail of transfers to others.

use super::child;
use super::probe::{Task, job_key};
use crate::control::Rank;
use crate::exit::Failure;
use crate::protocol::probe::{End, EndResult, Examine, Reach};
use fabbench_doctor::{Host, Probe, ProbeResult};
use fabbench_fabric::{Error, ErrorKind, Result, send_mail};
use fabbench_inventory::{Inventory, default_root};
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

const RELAY_INTERVAL: Duration = Duration::from_millis(1);

/// Examines this host. The caller names it.
pub fn examine(Examine { root, live, requirements }: Examine, timeout: Duration) -> Host {
    let root = root.unwrap_or_else(default_root);
    let mut host = Host { requirements, ..Host::new("", Inventory::read(&root)) };
    host.read_counters(&root);
    if live || root == Path::new("/") {
        host.probes = Some(run_probes(Probe::plan(&host.inventory, &host.requirements), timeout));
    }
    host
}

/// Discovery comes first, so that no transfer waits on a library already known to stall.
fn run_probes(probes: Vec<Probe>, timeout: Duration) -> Vec<ProbeResult> {
    let (transfers, questions): (Vec<_>, Vec<_>) =
        probes.into_iter().partition(|probe| matches!(probe, Probe::Loopback(_)));
    let mut results =
        at_once(questions, |probe| child::run(&Task::alone(probe, timeout), None).result);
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

/// This rank's end of the socket to a child that runs one end of a transfer.
struct Relay {
    socket: BufReader<UnixStream>,
    /// The part of a line that has come.
    line: Vec<u8>,
    peer: usize,
    closed: bool,
}

/// Runs a child for each end, and returns their results by number.
pub fn reach(rank: &mut Rank, Reach { ends, key }: Reach) -> Result<Vec<(usize, EndResult)>> {
    let (mut relays, mut tasks) = (HashMap::new(), Vec::new());
    for End { number, port, peer } in ends {
        let sockets =
            UnixStream::pair().and_then(|pair| pair.0.set_nonblocking(true).map(|()| pair));
        let (ours, theirs) = sockets
            .map_err(|error| Error::os(ErrorKind::Exhausted, "cannot make a socket", error))?;
        let socket = BufReader::new(ours);
        relays.insert(number, Relay { socket, line: Vec::new(), peer, closed: false });
        let task =
            Task { side: number % 2, key, ..Task::alone(Probe::Loopback(port), rank.timeout) };
        tasks.push((number, task, theirs));
    }
    let run = |(number, task, socket)| (number, child::run(&task, Some(socket)));
    thread::scope(|scope| {
        let children = scope.spawn(|| at_once(tasks, run));
        while !children.is_finished() {
            relay(rank, &mut relays)?;
            thread::sleep(RELAY_INTERVAL);
        }
        relay(rank, &mut relays).map(|()| joined(children))
    })
}

/// Passes on what has come from either side. Mail holds an end's number and a line for that end, or
/// no line once the other end is gone.
fn relay(rank: &mut Rank, relays: &mut HashMap<usize, Relay>) -> Result<()> {
    for (number, relay) in relays.iter_mut() {
        while !relay.closed {
            let line = match relay.socket.read_until(b'\n', &mut relay.line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Ok(1..) => String::from_utf8(std::mem::take(&mut relay.line)).ok(),
                _ => None,
            };
            relay.closed = line.is_none();
            send_mail(rank, relay.peer, &(number ^ 1, line))?;
        }
    }
    for peer in relays.values().map(|relay| relay.peer) {
        while let Some((number, line)) = rank.poll_mail::<(usize, Option<String>)>(peer)? {
            // A child that has ended needs no mail, and has its own result.
            let _ = relays.get(&number).map(|relay| match line {
                Some(line) => relay.socket.get_ref().write_all(line.as_bytes()),
                None => relay.socket.get_ref().shutdown(std::net::Shutdown::Write),
            });
        }
    }
    Ok(())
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
