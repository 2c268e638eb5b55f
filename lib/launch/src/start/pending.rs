//! The exchange with one host, from the first byte until its agent has said who it is.

use std::time::{Duration, Instant};

use crate::HostFailure;
use crate::connection::Connection;
use crate::process::printable;
use crate::ssh::Ssh;
use crate::wait::after;
use crate::wire::{FromAgent, Hello, MARK, VERSION};

const COPY_PIECE: usize = 256 << 10;
pub const VERSION_CHECK: &str = "checking versions";
const NAME_A_BINARY: &str =
    "install a build of this version that runs on the host, and name it with --remote-binary PATH";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Locating,
    Copying { sent: usize },
    Starting,
    Identifying,
}

/// An agent that is being started.
pub struct PendingAgent {
    pub connection: Connection,
    pub host: String,
    pub deadline: Instant,
    phase: Phase,
    timeout: Duration,
}

impl PendingAgent {
    pub fn new(connection: Connection, host: &str, phase: Phase, timeout: Duration) -> Self {
        Self { connection, host: host.to_owned(), deadline: after(timeout), phase, timeout }
    }

    /// Acts on what has ready, and gives the agent's first message once that has.
    pub fn advance(&mut self, ssh: Option<&Ssh>) -> Result<Option<Hello>, HostFailure> {
        while self.phase != Phase::Identifying
            && let Some(line) = self.connection.link.take_line()
        {
            match line.strip_prefix(MARK) {
                Some(status) => self.read_status(printable(status.as_bytes()).trim(), ssh)?,
                None if line.trim().is_empty() => {}
                None => {
                    self.connection.process.iter_mut().for_each(|it| it.remember(line.as_bytes()))
                }
            }
        }
        if let Some(ssh) = ssh {
            self.copy_more(ssh)?;
        }
        if self.phase == Phase::Identifying {
            match self.connection.link.take() {
                Ok(Some(FromAgent::Hello(hello))) => return Ok(Some(hello)),
                Ok(None) => {}
                _ => return Err(self.garbled()),
            }
        }
        match self.connection.ending() {
            Some(ending) => Err(self.failure(&ending)),
            None if Instant::now() < self.deadline => Ok(None),
            None => Err(self.failure(&format!("no progress for {:?}", self.timeout))),
        }
    }

    fn read_status(&mut self, status: &str, ssh: Option<&Ssh>) -> Result<(), HostFailure> {
        let (word, detail) = status.split_once(' ').unwrap_or((status, ""));
        match (word, ssh) {
            ("shell", _) => self.phase = Phase::Locating,
            ("hash", Some(ssh)) => {
                let program = ssh.program().map_err(|error| self.failure(&error.to_string()))?;
                self.connection.link.send_bytes(format!("{}\n", program.hash).as_bytes());
            }
            ("send", _) => self.phase = Phase::Copying { sent: 0 },
            ("got", _) => {}
            // So far, an agent that connected by TCP is known only by its address.
            ("host", _) if self.connection.process.is_none() => detail.clone_into(&mut self.host),
            ("run", _) => self.phase = Phase::Starting,
            ("agent", _) if detail == VERSION => self.phase = Phase::Identifying,
            ("agent", _) => {
                let cause = format!("it runs version {detail}, and the launcher runs {VERSION}");
                return Err(HostFailure {
                    phase: VERSION_CHECK.to_owned(),
                    ..self.failure(&cause)
                });
            }
            ("refused", _) => return Err(self.failure(detail)),
            _ => return Ok(()),
        }
        self.deadline = after(self.timeout);
        Ok(())
    }

    /// Queues the binary piece by piece, so that memory does not grow with the number of hosts.
    fn copy_more(&mut self, ssh: &Ssh) -> Result<(), HostFailure> {
        while let Phase::Copying { sent } = self.phase
            && self.connection.link.backlog() == 0
        {
            let program = ssh.program().map_err(|error| self.failure(&error.to_string()))?;
            let Some(piece) = program.bytes[sent..].chunks(COPY_PIECE).next() else { break };
            self.connection.link.send_bytes(piece);
            self.phase = Phase::Copying { sent: sent + piece.len() };
        }
        Ok(())
    }

    fn garbled(&mut self) -> HostFailure {
        let remedy = "give --ssh a command that opens no terminal, and keep background programs in \
                      the login scripts from printing";
        HostFailure {
            remedy: remedy.to_owned(),
            ..self.failure("the agent's first message was garbled")
        }
    }

    fn failure(&mut self, what: &str) -> HostFailure {
        let log_in = format!(
            "check that `ssh {} true` works without a prompt, or pass --ssh 'COMMAND'",
            self.host
        );
        let (phase, remedy) = match self.phase {
            Phase::Connecting => ("connecting", log_in.as_str()),
            Phase::Locating => ("looking for the binary", NAME_A_BINARY),
            Phase::Copying { .. } => ("copying the binary", NAME_A_BINARY),
            Phase::Starting | Phase::Identifying => ("starting the agent", NAME_A_BINARY),
        };
        HostFailure::new(&self.host, phase, &quoting(what, &self.connection.last_output()), remedy)
    }
}

/// What happened, followed by another program's output.
pub fn quoting(what: &str, words: &str) -> String {
    if words.is_empty() {
        what.to_owned()
    } else {
        format!("{what}: {}", words.replace('\n', "\n    "))
    }
}
