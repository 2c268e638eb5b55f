//! The result of one check.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a check came out, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It ran and found nothing wrong.
    Pass,
    /// It could not run. This is never a pass.
    Skip,
    /// Jobs can run, but may be slow or may need a setting.
    Warn,
    /// Jobs will fail, stall or fall well short of the hardware.
    Fail,
}

/// One check on one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    /// What was checked, such as `memlock`.
    pub id: String,
    /// The host, or `all` for what holds of the hosts together.
    pub host: String,
    /// How it came out.
    pub status: Status,
    /// What was found, with the evidence; for a skip, the reason.
    pub message: String,
    /// What to do; empty if nothing.
    pub remedy: String,
    /// The device and port, if the check concerns one.
    #[serde(skip)]
    pub port: Option<(String, u8)>,
}

impl Check {
    /// The `host` of a check that concerns the hosts together.
    pub const ALL_HOSTS: &str = "all";

    /// A check with no remedy.
    pub fn new(id: &str, host: &str, status: Status, message: impl Into<String>) -> Self {
        let (id, host) = (id.to_owned(), host.to_owned());
        Self { id, host, status, message: message.into(), remedy: String::new(), port: None }
    }

    /// Adds what to do.
    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }

    /// Whether it found something: a failure or a warning.
    pub fn is_finding(&self) -> bool {
        self.status >= Status::Warn
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}.", self.host, self.message)?;
        if self.remedy.is_empty() { Ok(()) } else { write!(f, " {}.", self.remedy) }
    }
}
