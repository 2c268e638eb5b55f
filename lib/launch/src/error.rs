//! What can go wrong, in words for the user.

use std::fmt;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

use crate::Identity;
use crate::process::explain;

/// A mistake in the arguments or a host file, found before anything starts.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub(crate) String);

/// Why a job did not start.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    /// These hosts could not take part. Never empty.
    #[error("{}", summarise(.0))]
    Hosts(Vec<HostFailure>),
    /// The launcher got SIGINT, SIGTERM or SIGHUP.
    #[error("interrupted while starting")]
    Interrupted,
    /// The launcher's own host refused something.
    #[error("cannot start the job from {}: {}", Identity::here().host_name, explain(.0))]
    System(#[from] io::Error),
}

fn summarise(failures: &[HostFailure]) -> String {
    const SHOWN: usize = 8;
    let mut lines: Vec<_> = failures.iter().take(SHOWN).map(HostFailure::to_string).collect();
    if failures.len() > SHOWN {
        lines.push(format!("and {} more", failures.len() - SHOWN));
    }
    lines.join("\n")
}

/// A host on which no rank could be started.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{host}: failed while {phase}: {cause}\n  next step: {remedy}")]
pub struct HostFailure {
    /// The host as the user named it.
    pub host: String,
    /// What was under way, such as "connecting".
    pub phase: String,
    /// What happened, with the words of ssh or the remote shell.
    pub cause: String,
    /// What to try.
    pub remedy: String,
}

impl HostFailure {
    pub(crate) fn new(host: &str, phase: &str, cause: &str, remedy: &str) -> Self {
        Self { host: host.into(), phase: phase.into(), cause: cause.into(), remedy: remedy.into() }
    }
}

/// Why a rank is gone. Displays as a predicate: "rank 1 *was killed by SIGKILL*".
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// It exited with this status, which may be 0.
    Exited(i32),
    /// This signal killed it.
    Signal(i32),
    /// It could not be started.
    NotStarted(String),
    /// Its agent, or the connection to it, ended.
    Disconnected(String),
    /// It or its agent sent something that cannot be understood.
    Garbled(String),
}

impl From<ExitStatus> for Cause {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Exited(status.code().unwrap_or(-1)), Self::Signal)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Signal(number) => match signal_hook::low_level::signal_name(*number) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {number}"),
            },
            Self::NotStarted(why) => write!(f, "could not be started: {why}"),
            Self::Disconnected(why) => write!(f, "was cut off: {why}"),
            Self::Garbled(why) => write!(f, "broke the control protocol: {why}"),
        }
    }
}

/// Why a control message could not be sent or received.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The other end has closed the link: the job is over.
    #[error("the control link was closed")]
    Closed,
    /// The deadline passed. After a receive, the link is still usable.
    #[error("the control link was silent for too long")]
    TimedOut,
    /// The message exceeds [`MAX_MESSAGE_BYTES`](crate::MAX_MESSAGE_BYTES).
    #[error("a control message of {0} bytes exceeds the limit of {limit}", limit = crate::MAX_MESSAGE_BYTES)]
    TooLarge(usize),
    /// The bytes are not a message of the expected type.
    #[error("unreadable control message ({0}); every host must run the same build")]
    Malformed(String),
    /// The system refused an operation on the link.
    #[error("control link: {0}")]
    System(#[from] io::Error),
}
