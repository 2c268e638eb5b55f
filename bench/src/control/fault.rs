//! Why a group of ranks gave no replies, and how that is put to the user.

use crate::exit::{Failure, FailureKind};
use crate::protocol::RankError;
use fabbench_fabric::ofi::explain_output;
use fabbench_launch::Cause;
use fabbench_results::text;
use std::fmt;
use std::time::Duration;

#[derive(Clone, Debug)]
pub enum FaultKind {
    /// A rank has ended or does not answer. It gets no more requests.
    Lost,
    /// This rank was the first to report an error.
    Failed { rank: usize, error: RankError },
    /// The ranks are running, but nothing completes.
    Stalled,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// What happened, in a few words.
    pub cause: String,
    /// The next step, or the output that explains it.
    pub advice: String,
    /// Goes between the two in a full message.
    context: String,
}

impl Fault {
    /// The rank called `name` has ended, after printing `output`.
    pub(super) fn ended(
        name: &str,
        doing: &str,
        cause: &Cause,
        output: &str,
        in_mpi: bool,
    ) -> Self {
        let advice = match output.trim() {
            "" if in_mpi => "Unless you or a scheduler ended the job, the MPI library has crashed or aborted: \
                 see what its launcher printed, and try another of its programs with the same settings"
                .to_owned(),
            "" => {
                "Check whether a scheduler ended the job, and look in that host's logs (`dmesg`) \
                   for a crash or a lack of memory"
                    .to_owned()
            }
            output => format!("Its last output:\n{}", explained(output)),
        };
        match cause {
            Cause::NotStarted(_) => Self::lost(format!("{name} {cause}"), ""),
            _ => Self::lost(format!("{name} {cause} while {doing}"), &advice),
        }
    }

    pub(super) fn silent(name: &str, doing: &str, time: Duration) -> Self {
        let cause = format!(
            "{name} has not answered for {} while {doing}: it is stopped, or its host is down or cut off",
            rounded(time)
        );
        Self::lost(cause, "Check that host; if it is only overloaded, raise --timeout")
    }

    pub(super) fn stuck(name: &str, doing: &str) -> Self {
        let cause = format!("{name} is stuck in a library or the kernel since {doing}");
        Self::lost(cause, "Look in that host's logs (`dmesg`)")
    }

    fn lost(cause: String, advice: &str) -> Self {
        Self { kind: FaultKind::Lost, cause, advice: advice.to_owned(), context: String::new() }
    }

    pub(super) fn failed(rank: usize, name: &str, doing: &str, error: RankError) -> Self {
        let cause = format!("{name} failed while {doing}: {}", error.message);
        Self { kind: FaultKind::Failed { rank, error }, ..Self::lost(cause, "") }
    }

    /// `names` are the ranks that have completed nothing for longest.
    pub(super) fn stalled(names: &[String], doing: &str, time: Duration) -> Self {
        let subject = match names {
            [] => "the ranks are".to_owned(),
            [one] => format!("{one} is"),
            several => format!("{} are", several.join(" and ")),
        };
        Self {
            kind: FaultKind::Stalled,
            cause: format!("no progress for {}", rounded(time)),
            context: format!(" while {doing}: {subject} still running, but nothing completes"),
            advice: "The link is probably down or dropping these messages: run `fabbench doctor` \
                     on these hosts. If it is only slow, raise --timeout"
                .to_owned(),
        }
    }

    /// Adds what a stalled rank has printed, since a library often says why it stalls.
    pub(super) fn quote(&mut self, name: &str, output: &str) {
        self.advice += &format!(". The last output of {name}:\n{}", explained(output));
    }

    /// Adds what another rank saw of a failed transfer.
    pub(super) fn add_witness(&mut self, name: &str, error: Option<&RankError>) {
        self.context += &match error {
            Some(error) => format!("\n{name} reported: {}", error.message),
            None => format!("\n{name} reported no error"),
        };
    }

    pub fn error(&self) -> Option<&RankError> {
        if let FaultKind::Failed { error, .. } = &self.kind { Some(error) } else { None }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::join([&(self.cause.clone() + &self.context), &self.advice], ". "))
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let refused = fault.error().is_some_and(RankError::is_refusal);
        Self::new(if refused { FailureKind::BadInput } else { FailureKind::Incomplete }, fault)
    }
}

fn explained(output: &str) -> String {
    text::join([output, explain_output(output).unwrap_or_default()], "\n")
}

fn rounded(time: Duration) -> impl fmt::Display {
    let unit = if time < Duration::from_secs(2) { 100.0 } else { 1000.0 };
    let millis = (time.as_secs_f64() * 1e3 / unit).round() * unit;
    humantime::format_duration(Duration::from_millis(millis as u64))
}
