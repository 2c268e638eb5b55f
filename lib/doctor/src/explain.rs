//! Recognises well-known errors in a failed job's output.

use std::sync::LazyLock;

use fabbench_inventory::Interface;
use itertools::Itertools;
use memchr::{memchr2, memmem, memrchr2};
use serde::Deserialize;

use crate::{Check, Status};

/// The most of a line that is quoted.
const QUOTE_BYTES: usize = 160;

/// An entry of `known-messages.toml`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownMessage {
    /// A short name.
    pub name: String,
    /// Any of these, in any letter case, identifies it.
    pub texts: Vec<String>,
    /// What it means.
    pub meaning: String,
    /// What to do if no check finds the cause.
    pub remedy: String,
    /// The checks that would confirm it.
    pub checks: Vec<String>,
    /// The interface that the job was evidently using.
    pub interface: Option<Interface>,
}

/// Every message that [`recognise`] knows.
pub fn known_messages() -> &'static [KnownMessage] {
    #[derive(Deserialize)]
    struct File {
        message: Vec<KnownMessage>,
    }
    static FILE: LazyLock<File> = LazyLock::new(|| {
        toml::from_str(include_str!("../known-messages.toml")).expect("a test parses this file")
    });
    &FILE.message
}

/// A known message, as found in a job's output.
#[derive(Debug)]
pub struct Recognised {
    /// What it is.
    pub known: &'static KnownMessage,
    /// The number of the first line that has it, from 1.
    pub line: usize,
    /// That line, or the part around the message.
    pub quote: String,
}

/// The known messages in `output`, each once, in the order in which they first appear.
pub fn recognise(mut output: Vec<u8>) -> Vec<Recognised> {
    // This also turns the ASCII in a UTF-16 file into plain ASCII.
    output.retain(|&byte| byte != 0);
    // Text pasted from a ticket or a web page has no-break spaces.
    let output = String::from_utf8_lossy(&output).replace('\u{a0}', " ").into_bytes();
    let lower = output.to_ascii_lowercase();
    let found = known_messages().iter().filter_map(|known| {
        let places = known.texts.iter().map(|text| text.to_ascii_lowercase());
        Some((places.filter_map(|text| memmem::find(&lower, text.as_bytes())).min()?, known))
    });
    let quote = |at: usize| {
        let start = memrchr2(b'\n', b'\r', &output[..at]).map_or(0, |end| end + 1);
        let line = &output[start.max(at.saturating_sub(QUOTE_BYTES / 2))..];
        let end = memchr2(b'\n', b'\r', line).unwrap_or(line.len()).min(QUOTE_BYTES);
        let text = anstream::adapter::strip_str(&String::from_utf8_lossy(&line[..end])).to_string();
        text.replace(['\u{feff}', '\u{fffd}'], "").trim().to_owned()
    };
    let line = |at: usize| memchr::memchr_iter(b'\n', &output[..at]).count() + 1;
    (found.sorted_by_key(|(at, _)| *at))
        .map(|(at, known)| Recognised { known, line: line(at), quote: quote(at) })
        .collect()
}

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
    let Recognised { known, line, quote } = message;
    let bearing = checks.iter().filter(|check| known.checks.contains(&check.id));
    let confirming = bearing.filter(|check| check.status == Status::Fail).map(|check| &check.id);
    let (status, evidence) = match confirming.unique().join(", ") {
        none if none.is_empty() => {
            (Status::Warn, "No check fails for that on the hosts examined".into())
        }
        ids => (Status::Fail, format!("Confirmed by: {ids}")),
    };
    let text = format!("line {line}, \"{quote}\": {}. {evidence}", known.meaning);
    Check::new("explain", Check::ALL_HOSTS, status, text).remedy(&known.remedy)
}
