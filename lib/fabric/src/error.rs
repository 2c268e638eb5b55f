//! The library's one error type: a cause, and where there is one, a next step.

use std::{fmt, io};

/// What a fallible call in this library returns.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of a failure, for callers that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A library, device or port is missing or down.
    Unavailable,
    /// The device or transport lacks what was asked for.
    Unsupported,
    /// The caller's arguments cannot be right.
    InvalidInput,
    /// A limit on memory, locked memory or queues was reached.
    Exhausted,
    /// A link could not be brought up.
    Connect,
    /// A transfer failed, or the peer went away.
    Transfer,
    /// A deadline passed.
    TimedOut,
    /// A transfer completed, but its data was wrong.
    Corrupt,
    /// The caller ended a wait early.
    Cancelled,
}

/// A failure. It is one pointer wide, so that results stay in registers in timed loops.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    cause: String,
    remedy: Option<String>,
    errno: Option<i32>,
}

impl Error {
    /// A failure that `cause` explains.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, cause: cause.to_string(), remedy: None, errno: None }))
    }

    /// The operating system's or a library's refusal of `action`.
    #[cold]
    pub fn os(kind: ErrorKind, action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let mut this = Self::new(kind, format_args!("{action}: {error}"));
        this.0.errno = error.raw_os_error();
        this
    }

    /// Adds the error number, for a cause that already gives its meaning.
    pub(crate) fn with_errno(mut self, errno: i32) -> Self {
        self.0.errno = Some(errno);
        self
    }

    /// Adds the next step for the user.
    #[cold]
    #[must_use]
    pub fn advise(mut self, remedy: impl fmt::Display) -> Self {
        self.0.remedy = Some(remedy.to_string());
        self
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong, without the remedy.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// The next step, if one is known.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref()
    }

    /// The error number behind the failure, if there is one.
    pub fn errno(&self) -> Option<i32> {
        self.0.errno
    }

    #[cold]
    pub(crate) fn no_link(link: usize) -> Self {
        Self::new(ErrorKind::InvalidInput, format_args!("there is no link {link}"))
    }

    #[cold]
    pub(crate) fn length_mismatch(expected: usize, arrived: usize) -> Self {
        Self::new(
            ErrorKind::Transfer,
            format_args!("a message of {arrived} bytes met a receive for {expected} bytes"),
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause())?;
        self.remedy().map_or(Ok(()), |remedy| write!(f, ". {remedy}"))
    }
}

impl std::error::Error for Error {}

impl From<fabbench_inventory::Fault> for Error {
    fn from(fault: fabbench_inventory::Fault) -> Self {
        Self::new(ErrorKind::Unavailable, fault.message).advise(fault.remedy)
    }
}

/// Joins items with commas, for a message.
pub(crate) fn listed(items: impl IntoIterator<Item: fmt::Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
