//! The process on each host that starts its ranks, relays their messages and clears up after them.

mod leftovers;
mod ward;

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use crate::channel::Channel;
use crate::join::{self, INVITATION_VARIABLE};
use crate::process::{self, explain};
use crate::wait::{Signals, Watch, after};
use crate::wire::{self, Claim, Down, MARK, Orders, Up, VERSION};
use crate::{Cause, Identity, LinkError};
use leftovers::{SWEEPER_VARIABLE, Sweeper};
use ward::Ward;

/// How long ranks get to exit by themselves, and then to die of SIGKILL.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
/// The least silence after which a launcher is taken to be gone for good.
const LONG_SILENCE: Duration = Duration::from_secs(600);
/// With this much waiting to go to the launcher, ranks are left to wait too.
const FULL_BACKLOG: usize = 4 << 20;

/// Serves as a host's agent until its job ends. This is all of the `agent` subcommand.
pub fn serve() -> ExitCode {
    let served = if env::var_os(SWEEPER_VARIABLE).is_some() {
        leftovers::sweep()
    } else if let Some(invitation) = env::var_os(INVITATION_VARIABLE) {
        join::accept_invitation(&invitation)
    } else {
        Channel::standard_streams().and_then(|link| run(link, None))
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

pub(crate) fn run(mut launcher: Channel, claim: Option<Claim>) -> io::Result<()> {
    let signals = Signals::listen()?;
    let identity = Identity::here();
    // The name goes as text, so that a launcher of another version can read it.
    let greeting = format!("\n{MARK}host {}\n{MARK}agent {VERSION}\n", identity.host_name);
    launcher.send_bytes(greeting.as_bytes());
    launcher.send(&Up::Hello(identity, claim));
    let mut agent = Agent {
        launcher,
        signals,
        wards: BTreeMap::new(),
        sweeper: Sweeper::default(),
        timeout: None,
        last_contact: Instant::now(),
        told_to_end: false,
    };
    let relayed = agent.relay().or_else(|error| agent.excuse(error));
    agent.dismiss_ranks();
    relayed
}

#[derive(Clone, Copy)]
enum Ready {
    Signal,
    Launcher,
    Link(usize),
    Output(usize),
}

struct Agent {
    launcher: Channel,
    signals: Signals,
    wards: BTreeMap<usize, Ward>,
    sweeper: Sweeper,
    /// The job's timeout, known once orders have come.
    timeout: Option<Duration>,
    last_contact: Instant,
    told_to_end: bool,
}

impl Agent {
    fn relay(&mut self) -> io::Result<()> {
        while !self.told_to_end {
            let deadline = after(self.patience().saturating_sub(self.last_contact.elapsed()));
            if self.turn(deadline) {
                return Err(io::Error::new(
                    io::ErrorKind::Interrupted,
                    "its agent was told to stop by a signal",
                ));
            }
            while let Some(order) = self.launcher.take().map_err(invalid)? {
                self.obey(order)?;
            }
            let silent = self.last_contact.elapsed() >= self.patience();
            if silent && self.timeout.is_some() && self.wards.is_empty() {
                break;
            } else if silent || (self.launcher.is_closed() && !self.told_to_end) {
                return Err(io::Error::other("lost contact with the launcher"));
            }
        }
        Ok(())
    }

    /// Tells the launcher why the ranks are about to end. The error stands only if it cannot hear.
    fn excuse(&mut self, error: io::Error) -> io::Result<()> {
        for &rank in self.wards.keys() {
            let cause = Cause::Disconnected(error.to_string());
            self.launcher.send(&Up::Ended { rank, cause, output: String::new() });
        }
        if error.kind() == io::ErrorKind::Interrupted && !self.wards.is_empty() {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// How long the launcher may stay silent.
    fn patience(&self) -> Duration {
        match self.timeout {
            None => LONG_SILENCE,
            Some(timeout) if !self.wards.is_empty() => LONG_SILENCE.max(timeout.saturating_mul(20)),
            Some(timeout) if self.launcher.backlog() > 0 => timeout.saturating_mul(3),
            // Closing a TCP socket at once could discard the ranks' last messages.
            Some(_) => GRACE,
        }
    }

    /// Waits for something to do and does it. Says whether a signal asked the agent to stop.
    fn turn(&mut self, deadline: Instant) -> bool {
        let mut watch = Watch::new();
        self.signals.watch(&mut watch, Ready::Signal);
        self.launcher.watch(&mut watch, Ready::Launcher);
        let congested = self.launcher.backlog() > FULL_BACKLOG;
        for (&rank, ward) in &self.wards {
            ward.watch(&mut watch, Ready::Link(rank), Ready::Output(rank), congested);
        }
        let mut interrupted = false;
        for ready in watch.until(deadline) {
            match ready {
                Ready::Signal => {
                    interrupted |= self.signals.take().interrupted;
                    self.bury_the_dead();
                }
                Ready::Launcher if self.launcher.flush() | self.launcher.fill() => {
                    self.last_contact = Instant::now();
                }
                Ready::Launcher => {}
                Ready::Link(rank) => {
                    self.wards
                        .entry(rank)
                        .and_modify(|ward| ward.relay(&mut self.launcher, &mut self.sweeper));
                }
                Ready::Output(rank) => self.with_ward(rank, Ward::relay_output),
            }
        }
        interrupted
    }

    fn with_ward(&mut self, rank: usize, action: impl FnOnce(&mut Ward, &mut Channel)) {
        if let Some(ward) = self.wards.get_mut(&rank) {
            action(ward, &mut self.launcher);
        }
    }

    fn bury_the_dead(&mut self) {
        let before = self.wards.len();
        self.wards.retain(|_, ward| !ward.report_if_ended(&mut self.launcher));
        if before > 0 && self.wards.is_empty() {
            self.last_contact = Instant::now();
        }
    }

    fn obey(&mut self, order: Down) -> io::Result<()> {
        match order {
            Down::Start(orders) => self.start(&orders),
            Down::Message(rank, message) => {
                self.with_ward(rank, |ward, _| ward.deliver(&wire::frame(&message)));
            }
            Down::Broadcast(message) => {
                let frame = wire::frame(&message);
                self.wards.values_mut().for_each(|ward| ward.deliver(&frame));
            }
            Down::AskLastWords(rank) => self.with_ward(rank, Ward::report_last_words),
            Down::Refused(why) => return Err(io::Error::other(why)),
            Down::End => self.told_to_end = true,
        }
        Ok(())
    }

    fn start(&mut self, orders: &Orders) {
        self.timeout = Some(orders.timeout);
        // Ranks inherit the limit, and on sockets each may need a file for every other.
        process::make_room_for(orders.seats.first().map_or(0, |seat| seat.size));
        for seat in &orders.seats {
            match Ward::start(seat, orders) {
                Ok(ward) => drop(self.wards.insert(seat.rank, ward)),
                Err(error) => self.launcher.send(&Up::Ended {
                    rank: seat.rank,
                    cause: Cause::NotStarted(explain(&error)),
                    output: String::new(),
                }),
            }
        }
    }

    fn dismiss_ranks(&mut self) {
        for step in [Ward::close, Ward::kill] {
            self.wards.values_mut().for_each(step);
            let deadline = after(GRACE);
            while !self.wards.is_empty() && Instant::now() < deadline {
                self.turn(deadline);
            }
        }
    }
}

fn invalid(error: LinkError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
