//! Says what the errors in a failed job's output mean, and whether the checks confirm them.

use itertools::Itertools;

use crate::{Check, Recognised, Status};

/// Says what each message means and whether `checks` confirm it, and keeps the checks that bear on it.
pub fn explain(messages: &[Recognised], checks: Vec<Check>) -> Vec<Check> {
    if messages.is_empty() {
        let unknown = "the text is unknown: it has no error message that doctor recognises";
        let unknown = Check::new("explain", Check::ALL_HOSTS, Status::Skip, unknown)
            .remedy("Run `fabbench doctor` on the job's hosts, inside its allocation");
        return checks.into_iter().filter(|c| c.status == Status::Fail).chain([unknown]).collect();
    }
    let explanations = messages.iter().map(|message| explanation(message, &checks)).collect_vec();
    let bears = |check: &Check| messages.iter().any(|m| m.known.checks.contains(&check.id));
    let relevant = checks.into_iter().filter(|check| check.status == Status::Fail || bears(check));
    explanations.into_iter().chain(relevant).collect()
}

fn explanation(message: &Recognised, checks: &[Check]) -> Check {
    let Recognised { known, errno, line, quote } = message;
    let bearing = checks.iter().filter(|check| known.checks.contains(&check.id));
    let confirming = bearing.filter(|check| check.status == Status::Fail).map(|check| &check.id);
    let (status, evidence) = match confirming.unique().join(", ") {
        _ if known.checks.is_empty() => (Status::Warn, "Doctor has no check for that".into()),
        none if none.is_empty() => (
            Status::Warn,
            "The checks did not confirm that here; run doctor on the job's own hosts".into(),
        ),
        ids => (Status::Fail, format!("Confirmed by: {ids}")),
    };
    let errno = errno.map(|errno| format!(" The call failed with {}.", errno.meaning));
    let (meaning, errno) = (&known.meaning, errno.unwrap_or_default());
    let text = format!("line {line}, \"{quote}\": {meaning}.{errno} {evidence}");
    Check::new("explain", Check::ALL_HOSTS, status, text).remedy(&known.remedy)
}
