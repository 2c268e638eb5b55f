//! The process on each host that starts its ranks, relays their messages and cleans up after them.

mod cleanup;
mod mail;
mod rank_process;

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::channel::Channel;
use crate::join::{self, CONTACT_VARIABLE, Token};
use crate::mail::RankList;
use crate::process::{self, explain};
use crate::wait::{Signals, Watch, after};
use crate::wire::{self, FromAgent, Hello, MARK, Slot, Start, ToAgent, ToRank, VERSION};
use crate::{Cause, Identity, LinkError};
use cleanup::{CLEANER_VARIABLE, Cleaner};
use mail::{MailEvent, Router};
use rank_process::RankProcess;

/// How long ranks get to exit by themselves, and then to die of SIGKILL.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
/// The least silence after which a launcher is taken to be gone for good.
const LONG_SILENCE: Duration = Duration::from_secs(600);
/// With this much waiting to go to the launcher, ranks are left to wait too.
const FULL_BACKLOG: usize = 4 << 20;

/// Serves as a host's agent until its job ends. This is all of the `agent` subcommand.
pub fn serve() -> ExitCode {
    let served = if env::var_os(CLEANER_VARIABLE).is_some() {
        cleanup::clean()
    } else if let Some(contact) = env::var_os(CONTACT_VARIABLE) {
        join::serve_node(&contact)
    } else {
        serve_standard_streams()
    };
    ExitCode::from(report(served))
}

/// Prints the failure, if any, and gives the exit status.
pub(crate) fn report(served: io::Result<()>) -> u8 {
    let Err(error) = served else { return 0 };
    let _ =
        writeln!(io::stderr(), "fabbench on {}: {}", Identity::here().host_name, explain(&error));
    3
}

fn serve_standard_streams() -> io::Result<()> {
    // sshd sets this to the client's address and port, then its own.
    let ssh = env::var("SSH_CONNECTION").unwrap_or_default();
    let ip = |word| ssh.split(' ').nth(word)?.parse().ok();
    run(Channel::standard_streams()?, [ip(2), ip(0)], None).map(drop)
}

/// Serves on a connection on which both ends have proved `token`. Returns whether the launcher
/// [holds](crate::Job::hold_joined) this process.
pub(crate) fn serve_connection(stream: TcpStream, slot: Slot, token: Token) -> io::Result<bool> {
    let ips = [stream.local_addr(), stream.peer_addr()].map(|address| Some(address.ok()?.ip()));
    run(Channel::socket(stream)?, ips, Some((slot, token)))
}

/// `ips` are the addresses of the connection to the launcher: this end's, then the other.
fn run(
    mut launcher: Channel,
    ips: [Option<IpAddr>; 2],
    joined: Option<(Slot, Token)>,
) -> io::Result<bool> {
    let signals = Signals::listen()?;
    let (identity, (slot, token)) = (Identity::here(), joined.unzip());
    // The name goes as text, so that a launcher of another version can read it.
    let banner = format!("\n{MARK}host {}\n{MARK}agent {VERSION}\n", identity.host_name);
    launcher.queue_bytes(banner.as_bytes());
    let [own_ip, launcher_ip] = ips.map(|ip| ip.map(|ip| ip.to_canonical()));
    let (reserved_port, mail_port) = reserve_port().unzip();
    launcher.send(&FromAgent::Hello(Hello { identity, slot, own_ip, launcher_ip, mail_port }));
    let mut agent = Agent {
        launcher,
        signals,
        ranks: BTreeMap::new(),
        router: Router::default(),
        reserved_port,
        cleaner: Cleaner::default(),
        timeout: None,
        last_contact: Instant::now(),
        last_poll: Instant::now(),
        told_to_end: false,
        held: false,
    };
    agent.router.set_token(token);
    let relayed = agent.relay().or_else(|error| agent.report_failure(error));
    agent.end_ranks();
    relayed.map(|()| agent.held)
}

/// Holds a free port without listening on it, since the launcher decides whether and where to listen.
fn reserve_port() -> Option<(Socket, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into()).ok()?;
    let port = socket.local_addr().ok()?.as_socket()?.port();
    Some((socket, port))
}

#[derive(Clone, Copy)]
enum Ready {
    Signal,
    Launcher,
    Link(usize),
    Output(usize),
    Mail(MailEvent),
}

struct Agent {
    launcher: Channel,
    signals: Signals,
    ranks: BTreeMap<usize, RankProcess>,
    router: Router,
    reserved_port: Option<Socket>,
    cleaner: Cleaner,
    /// The job's timeout, known once the ranks are started.
    timeout: Option<Duration>,
    last_contact: Instant,
    last_poll: Instant,
    told_to_end: bool,
    held: bool,
}

impl Agent {
    fn relay(&mut self) -> io::Result<()> {
        while !self.told_to_end {
            let deadline = after(self.max_silence().saturating_sub(self.last_contact.elapsed()));
            if self.poll_once(deadline) {
                return Err(io::Error::new(
                    io::ErrorKind::Interrupted,
                    "its agent was told to stop by a signal",
                ));
            }
            while let Some(message) = self.launcher.take().map_err(invalid)? {
                self.handle(message)?;
            }
            self.flush();
            let silent = self.last_contact.elapsed() >= self.max_silence();
            if silent && self.timeout.is_some() && self.ranks.is_empty() {
                break;
            } else if silent || (self.launcher.is_closed() && !self.told_to_end) {
                return Err(io::Error::other("lost contact with the launcher"));
            }
        }
        Ok(())
    }

    /// Tells the launcher why the ranks are about to end. The error stands only if it cannot hear.
    fn report_failure(&mut self, error: io::Error) -> io::Result<()> {
        for &rank in self.ranks.keys() {
            let cause = Cause::Disconnected(error.to_string());
            self.launcher.queue(&FromAgent::Ended { rank, cause, output: String::new() });
        }
        self.launcher.flush();
        if error.kind() == io::ErrorKind::Interrupted && !self.ranks.is_empty() {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// How long the launcher may stay silent.
    fn max_silence(&self) -> Duration {
        match self.timeout {
            None => LONG_SILENCE,
            Some(timeout) if !self.ranks.is_empty() => LONG_SILENCE.max(timeout.saturating_mul(20)),
            Some(timeout) if self.launcher.backlog() > 0 => timeout.saturating_mul(3),
            // Closing a TCP socket at once could discard the ranks' last messages.
            Some(_) => GRACE,
        }
    }

    /// Waits for something to do and does it. Says whether a signal asked the agent to stop.
    fn poll_once(&mut self, deadline: Instant) -> bool {
        let mut watch = Watch::new();
        self.signals.watch(&mut watch, Ready::Signal);
        self.launcher.watch(&mut watch, Ready::Launcher);
        self.router.watch(&mut watch, Ready::Mail);
        let congested = self.launcher.backlog() > FULL_BACKLOG;
        for (&rank, process) in &self.ranks {
            process.watch(&mut watch, Ready::Link(rank), Ready::Output(rank), congested);
        }
        let mut interrupted = false;
        self.last_poll = Instant::now();
        for ready in watch.until(deadline.min(self.router.deadline().unwrap_or(deadline))) {
            match ready {
                Ready::Signal => {
                    interrupted |= self.signals.take().interrupted;
                    self.reap_ranks();
                }
                Ready::Launcher if self.launcher.flush() | self.launcher.fill() => {
                    self.last_contact = Instant::now();
                }
                Ready::Launcher => {}
                Ready::Link(rank) => {
                    self.ranks.entry(rank).and_modify(|process| {
                        process.relay(&mut self.launcher, &mut self.router, &mut self.cleaner);
                    });
                }
                Ready::Output(rank) => self.with_rank(rank, RankProcess::relay_output),
                Ready::Mail(event) => self.router.handle(event),
            }
        }
        interrupted
    }

    /// Writes all that has been queued since the last poll, with one call for each connection.
    fn flush(&mut self) {
        for (ranks, mail) in std::mem::take(&mut self.router.arrived) {
            self.deliver(&ranks, &ToRank::Mail(mail));
        }
        self.ranks.values_mut().for_each(RankProcess::flush);
        self.router.flush(&mut self.launcher, self.last_poll);
        self.launcher.flush();
    }

    fn deliver(&mut self, ranks: &RankList, message: &ToRank) {
        let frame = wire::frame(message);
        ranks.iter().for_each(|rank| self.with_rank(rank, |process, _| process.deliver(&frame)));
    }

    fn with_rank(&mut self, rank: usize, action: impl FnOnce(&mut RankProcess, &mut Channel)) {
        if let Some(process) = self.ranks.get_mut(&rank) {
            action(process, &mut self.launcher);
        }
    }

    fn reap_ranks(&mut self) {
        let before = self.ranks.len();
        self.ranks
            .retain(|_, process| !process.report_if_ended(&mut self.launcher, &mut self.router));
        if before > 0 && self.ranks.is_empty() {
            self.last_contact = Instant::now();
        }
    }

    fn handle(&mut self, message: ToAgent) -> io::Result<()> {
        match message {
            ToAgent::Routes(routes) => self.router.add_routes(routes),
            ToAgent::Start(start) => self.start(start),
            ToAgent::Message(ranks, message) => self.deliver(&ranks, &ToRank::Message(message)),
            ToAgent::Broadcast(message) => {
                self.deliver(&self.ranks.keys().copied().collect(), &ToRank::Message(message));
            }
            ToAgent::Mail(packet) => self.router.receive(&packet)?,
            ToAgent::AskLastOutput(rank) => self.with_rank(rank, RankProcess::report_last_output),
            ToAgent::Refused(why) => return Err(io::Error::other(why)),
            ToAgent::Hold(hold) => self.held = hold,
            ToAgent::End => self.told_to_end = true,
        }
        Ok(())
    }

    fn start(&mut self, mut start: Start) {
        self.timeout = Some(start.timeout);
        // Ranks inherit the limit, and on sockets each may need a file for every other.
        process::raise_file_limit(start.assignments.first().map_or(0, |first| first.size));
        self.router.add_routes(std::mem::take(&mut start.routes));
        self.router.add_own_ranks(start.assignments.iter().map(|it| it.rank), start.timeout);
        self.router.set_token(start.token.take());
        if let Some(address) = start.listen_at
            && let Some(reserved) = self.reserved_port.take()
        {
            drop(reserved);
            self.router.listen(address);
        }
        for assignment in &start.assignments {
            match RankProcess::start(assignment, &start) {
                Ok(process) => drop(self.ranks.insert(assignment.rank, process)),
                Err(error) => self.launcher.queue(&FromAgent::Ended {
                    rank: assignment.rank,
                    cause: Cause::NotStarted(explain(&error)),
                    output: String::new(),
                }),
            }
        }
    }

    fn end_ranks(&mut self) {
        self.router = Router::default();
        for step in [RankProcess::close, RankProcess::kill] {
            self.ranks.values_mut().for_each(step);
            let deadline = after(GRACE);
            while !self.ranks.is_empty() && Instant::now() < deadline {
                self.poll_once(deadline);
                self.flush();
            }
        }
    }
}

fn invalid(error: LinkError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
