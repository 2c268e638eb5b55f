//! How a command ends.

use fabbench_launch::{BadInput, Identity, LaunchError, LinkError};
use std::fmt::{self, Display};
use std::io::Write;
use std::process::ExitCode;

pub const HELP: &str = "Exit status: 0 fine; 1 a verdict failed; 2 bad arguments or input; \
                        3 the run or a needed check could not be completed.";

/// The exit statuses, which scripts rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Fine = 0,
    VerdictFailed = 1,
    BadInput = 2,
    Incomplete = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    BadInput,
    Incomplete,
    /// The user ended the run, so what was measured until then is valid.
    Interrupted,
    /// The rows are neither saved nor read, as after `| head`. This is not an error.
    OutputClosed,
}

/// Why a command stopped. The message names the host, the cause and the next step.
#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn bad_input(message: impl Display) -> Self {
        Self::new(FailureKind::BadInput, message)
    }

    pub fn incomplete(message: impl Display) -> Self {
        Self::new(FailureKind::Incomplete, message)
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

impl From<LinkError> for Failure {
    fn from(error: LinkError) -> Self {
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

/// Refuses arguments that are `wrong`.
pub fn refuse_if(wrong: bool, why: impl Display) -> Result<(), Failure> {
    if wrong { Err(Failure::bad_input(why)) } else { Ok(()) }
}

/// Writes a line to standard error. Unlike `eprintln!`, it survives a closed pipe, and other
/// processes cannot split the line.
pub fn tell(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Writes to standard output.
pub fn print(text: impl Display) -> Result<(), Failure> {
    let text = text.to_string();
    fabbench_results::write_out(&mut std::io::stdout(), text.as_bytes()).map_err(unprintable)
}

pub fn unprintable(error: std::io::Error) -> Failure {
    Failure::incomplete(format_args!("cannot write to standard output: {error}"))
}

pub fn report(result: Result<Status, Failure>) -> ExitCode {
    let status = result.unwrap_or_else(|failure| {
        let status = match failure.kind {
            FailureKind::OutputClosed => return Status::Fine,
            FailureKind::BadInput => Status::BadInput,
            FailureKind::Incomplete | FailureKind::Interrupted => Status::Incomplete,
        };
        tell(format_args!("error: {failure}"));
        status
    });
    ExitCode::from(status as u8)
}
