//! How a command ends.

use fabbench_launch::{BadInput, Identity, LaunchError};
use std::fmt::{self, Display};
use std::io::Write;
use std::process::ExitCode;

pub const HELP: &str = "Exit status: 0 fine; 1 a verdict failed; 2 bad arguments or input; \
                        3 the run or a needed check could not be completed.";

const INTERRUPTED: &str = "interrupted";

/// The exit statuses, which scripts rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Fine = 0,
    VerdictFailed = 1,
    BadInput = 2,
    Incomplete = 3,
}

/// Why a command stopped, in words that name the host, the cause and the next step.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    pub fn bad_input(message: impl Display) -> Self {
        Self { status: Status::BadInput, message: message.to_string() }
    }

    pub fn incomplete(message: impl Display) -> Self {
        Self { status: Status::Incomplete, message: message.to_string() }
    }

    pub fn interrupted(doing: &str) -> Self {
        Self::incomplete(format_args!("{INTERRUPTED} while {doing}"))
    }

    /// Whether the user ended the run, so that nothing speaks against what was measured.
    pub fn is_interruption(&self) -> bool {
        self.message.starts_with(INTERRUPTED)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<BadInput> for Failure {
    fn from(error: BadInput) -> Self {
        Self::bad_input(error)
    }
}

impl From<LaunchError> for Failure {
    fn from(error: LaunchError) -> Self {
        Self::incomplete(error)
    }
}

impl From<fabbench_results::Error> for Failure {
    fn from(error: fabbench_results::Error) -> Self {
        match error {
            // Under srun or mpirun, the host that saves is not the one that the user typed on.
            fabbench_results::Error::Write(..) => {
                Self::incomplete(format_args!("{}: {error}", Identity::here().host_name))
            }
            _ => Self::bad_input(error),
        }
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it survives a closed pipe, and other
/// processes cannot split the line.
pub fn tell(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn report(outcome: Result<Status, Failure>) -> ExitCode {
    let status = outcome.unwrap_or_else(|failure| {
        tell(format_args!("error: {failure}"));
        failure.status
    });
    ExitCode::from(status as u8)
}
