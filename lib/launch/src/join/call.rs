//! An agent's way to the launcher's door.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::token::{Block, Prover, Token, random_block};
use super::{Invitation, Joining, Meeting};
use crate::agent;
use crate::channel::Channel;
use crate::wait::after;
use crate::wire::Claim;

/// How long one address is tried alone before the next joins the race.
const HEAD_START: Duration = Duration::from_millis(250);

/// Serves as the agent of one rank of a job that rank 0 coordinates.
pub fn follow(joining: &Joining, timeout: Duration) -> io::Result<()> {
    let link = persist(joining.patience(timeout), |deadline| match &joining.meeting {
        Meeting::Address { host, port, token } => race(vec![host.clone()], *port, token, deadline),
        Meeting::Files(paths) => {
            let invitation = Invitation::find(paths)?;
            race(invitation.hosts(), invitation.port, &invitation.token, deadline)
        }
    });
    let link = link.map_err(|error| {
        let (rank, remedy) = (joining.rank, joining.remedy());
        io::Error::other(format!("rank {rank} cannot join rank 0: {error}\n  next step: {remedy}"))
    })?;
    agent::run(link, Some(Claim::Rank { rank: joining.rank, size: joining.size }))
}

/// Serves as the agent that `srun` started on a node.
pub fn accept_invitation(text: &OsStr) -> io::Result<()> {
    let invitation = Invitation::from_text(text.as_encoded_bytes())?;
    let call = |deadline| race(invitation.hosts(), invitation.port, &invitation.token, deadline);
    // Giving up first gets the reason into the launcher's message.
    let link = persist(invitation.timeout / 2, call)
        .map_err(|error| io::Error::other(format!("cannot reach the launcher: {error}")))?;
    agent::run(link, Some(Claim::Node(env::var("SLURMD_NODENAME").unwrap_or_default())))
}

/// Tries again and again, since the launcher may not be listening yet.
fn persist(
    patience: Duration,
    call: impl Fn(Instant) -> io::Result<TcpStream>,
) -> io::Result<Channel> {
    let (deadline, mut pause) = (after(patience), Duration::from_millis(2));
    loop {
        match call(deadline) {
            Ok(stream) => return Channel::socket(stream),
            Err(error) if after(2 * pause) >= deadline => return Err(error),
            Err(_) => thread::sleep(pause),
        }
        pause = HEAD_START.min(2 * pause);
    }
}

/// The first connection that proves to lead to the launcher. An address may lead nowhere, or to
/// a stranger, as with a container bridge that every host has.
fn race(hosts: Vec<String>, port: u16, token: &Token, deadline: Instant) -> io::Result<TcpStream> {
    let (report, reports) = mpsc::channel();
    let (mut waiting, mut running) = (hosts.into_iter(), 0);
    let mut complaints = Vec::new();
    while Instant::now() < deadline && running + waiting.len() > 0 {
        if let Some(host) = waiting.next() {
            let (report, token) = (report.clone(), token.clone());
            thread::Builder::new().spawn(move || {
                report.send(
                    dial(&host, port, &token, deadline)
                        .map_err(|error| format!("{host} port {port}: {error}")),
                )
            })?;
            running += 1;
        }
        let left = deadline.saturating_duration_since(Instant::now());
        match reports.recv_timeout(if waiting.len() > 0 { left.min(HEAD_START) } else { left }) {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(complaint)) => {
                complaints.push(complaint);
                running -= 1;
            }
            Err(_) => {}
        }
    }
    complaints.extend(
        (running > 0 || complaints.is_empty()).then(|| format!("no answer on port {port}")),
    );
    Err(io::Error::other(complaints.join("; ")))
}

fn dial(host: &str, port: u16, token: &Token, deadline: Instant) -> io::Result<TcpStream> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    let share = deadline.saturating_duration_since(Instant::now()) / addresses.len().max(1) as u32;
    let mut last = Err(io::Error::other("the name has no address"));
    for address in addresses {
        last = knock(address, token, share.max(HEAD_START));
        if last.is_ok() {
            break;
        }
    }
    last
}

fn knock(address: SocketAddr, token: &Token, patience: Duration) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, patience)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(patience))?;
    let (mut theirs, ours, mut proof) = (Block::default(), random_block()?, Block::default());
    stream
        .read_exact(&mut theirs)
        .map_err(|_| io::Error::other("what listens there is not rank 0"))?;
    stream.write_all(&[ours, token.prove(Prover::Agent, [&theirs, &ours])].concat())?;
    if stream.read_exact(&mut proof).is_err()
        || !token.accepts(Prover::Launcher, [&theirs, &ours], &proof)
    {
        return Err(io::Error::other("what listens there has another token"));
    }
    Ok(stream)
}
