//! How an agent finds the launcher's port and connects to it.

use std::ffi::OsStr;
use std::io;
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::{Contact, Handshake, Joining, Rendezvous, Token};
use crate::wait::after;
use crate::wire::Slot;
use crate::{agent, hydra};

/// How long one address is tried alone before the next is tried beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Serves as the agent of one rank of a job that rank 0 coordinates. Returns whether it was held.
pub fn follow(joining: &Joining, timeout: Duration) -> io::Result<bool> {
    let connected = retry(joining.timeout(timeout), |deadline| match &joining.rendezvous {
        Rendezvous::Address { host, port, token } => {
            connect_to_any(vec![host.clone()], *port, token, deadline)
        }
        Rendezvous::Files(paths) => {
            let contact = Contact::find(paths)?;
            connect_to_any(contact.hosts(), contact.port, &contact.token, deadline)
        }
    });
    let (stream, token) = connected.map_err(|error| {
        let (rank, remedy) = (joining.rank, joining.remedy());
        io::Error::other(format!("rank {rank} cannot join rank 0: {error}\n  next step: {remedy}"))
    })?;
    let (kept, Joining { rank, size, .. }) = (stream.try_clone()?, joining);
    let held = agent::serve_connection(stream, Slot::Rank { rank: *rank, size: *size }, token)?;
    if held {
        hydra::finalize();
        // The job is over, so it makes no difference how this wait ends.
        let _ = await_close(kept, timeout.saturating_mul(3));
    }
    Ok(held)
}

fn await_close(mut stream: TcpStream, timeout: Duration) -> io::Result<()> {
    stream.shutdown(Shutdown::Write)?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(timeout))?;
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

/// Serves as the agent that `srun` started on a node.
pub fn serve_node(text: &OsStr) -> io::Result<()> {
    let contact = Contact::from_text(text.as_encoded_bytes())?;
    let attempt =
        |deadline| connect_to_any(contact.hosts(), contact.port, &contact.token, deadline);
    // Giving up first gets the reason into the launcher's message.
    let (stream, token) = retry(contact.timeout / 2, attempt)
        .map_err(|error| io::Error::other(format!("cannot reach the launcher: {error}")))?;
    let node = env::var("SLURMD_NODENAME").unwrap_or_default();
    agent::serve_connection(stream, Slot::Node(node), token).map(drop)
}

/// Tries again and again, since the launcher may not be listening yet.
fn retry<T>(timeout: Duration, attempt: impl Fn(Instant) -> io::Result<T>) -> io::Result<T> {
    let (deadline, mut pause) = (after(timeout), Duration::from_millis(2));
    loop {
        match attempt(deadline) {
            Ok(value) => return Ok(value),
            Err(error) if after(2 * pause) >= deadline => return Err(error),
            Err(_) => thread::sleep(pause),
        }
        pause = ATTEMPT_DELAY.min(2 * pause);
    }
}

/// The first connection that proves to lead to the launcher. An address may lead nowhere, or to
/// another program, as with a container bridge that every host has.
fn connect_to_any(
    hosts: Vec<String>,
    port: u16,
    token: &Token,
    deadline: Instant,
) -> io::Result<(TcpStream, Token)> {
    let (report, reports) = mpsc::channel();
    let (mut waiting, mut running) = (hosts.into_iter(), 0);
    let mut errors = Vec::new();
    while Instant::now() < deadline && running + waiting.len() > 0 {
        if let Some(host) = waiting.next() {
            let (report, token) = (report.clone(), token.clone());
            thread::Builder::new().spawn(move || {
                report.send(
                    connect_to_host(&host, port, &token, deadline)
                        .map_err(|error| format!("{host} port {port}: {error}")),
                )
            })?;
            running += 1;
        }
        let left = deadline.saturating_duration_since(Instant::now());
        match reports.recv_timeout(if waiting.len() > 0 { left.min(ATTEMPT_DELAY) } else { left }) {
            Ok(Ok(stream)) => return Ok((stream, token.clone())),
            Ok(Err(error)) => {
                errors.push(error);
                running -= 1;
            }
            Err(_) => {}
        }
    }
    errors.extend((running > 0 || errors.is_empty()).then(|| format!("no answer on port {port}")));
    Err(io::Error::other(errors.join("; ")))
}

fn connect_to_host(
    host: &str,
    port: u16,
    token: &Token,
    deadline: Instant,
) -> io::Result<TcpStream> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    let share = deadline.saturating_duration_since(Instant::now()) / addresses.len().max(1) as u32;
    let mut last = Err(io::Error::other("the name has no address"));
    for address in addresses {
        last = Handshake::connect(address, token, share.max(ATTEMPT_DELAY));
        if last.is_ok() {
            break;
        }
    }
    last
}
