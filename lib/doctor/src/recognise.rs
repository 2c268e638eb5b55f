//! Finds known error messages, completion statuses, events and errno values in a job's output.

use std::collections::HashMap;
use std::sync::LazyLock;

use fabbench_inventory::Interface;
use itertools::Itertools;
use memchr::{memchr2, memmem, memrchr2};
use serde::Deserialize;

/// The most of a line that is quoted.
const QUOTE_BYTES: usize = 160;
/// How far before and after a match its line is searched, so that long lines cost little.
const CONTEXT_BYTES: usize = 400;

/// An entry of `known-messages.toml`, which describes the fields that find it.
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
    #[serde(default)]
    pub checks: Vec<String>,
    /// The interface that the job was evidently using.
    pub interface: Option<Interface>,
    #[serde(default)]
    statuses: Vec<u32>,
    #[serde(default)]
    events: Vec<u32>,
    errno: Option<u32>,
    #[serde(default)]
    line_has: Vec<String>,
    #[serde(default)]
    output_has: Vec<String>,
    #[serde(default)]
    replaces: Vec<String>,
}

/// A way in which programs print a number: after one of some words, on a line about the fabric.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NumberForm {
    kind: NumberKind,
    after: Vec<String>,
    #[serde(default)]
    line_has: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
enum NumberKind {
    Status,
    Event,
    Errno,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Catalog {
    harmless: Vec<String>,
    errno_line_has: Vec<String>,
    number: Vec<NumberForm>,
    message: Vec<KnownMessage>,
}

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    toml::from_str(include_str!("../known-messages.toml")).expect("a test parses this file")
});

/// Every message that [`recognise`] knows.
pub fn known_messages() -> &'static [KnownMessage] {
    &CATALOG.message
}

/// A known message, as found in a job's output.
#[derive(Debug)]
pub struct Recognised {
    /// What it is.
    pub known: &'static KnownMessage,
    /// The errno on the same line.
    pub errno: Option<&'static KnownMessage>,
    /// The number of the first line that has it, from 1.
    pub line: usize,
    /// That line, or the part around the message.
    pub quote: String,
}

/// The known messages in `output`, each once, in the order in which they first appear.
pub fn recognise(output: Vec<u8>) -> Vec<Recognised> {
    let output = Output::new(output);
    let numbers = output.numbers();
    let found = known_messages().iter().filter_map(|known| {
        let by_number = known.numbers().filter_map(|number| numbers.get(&number).copied());
        Some((output.find(known).into_iter().chain(by_number).min()?, known))
    });
    let found = found.sorted_by_key(|(at, _)| *at).map(|(at, known)| Recognised {
        known,
        errno: None,
        line: memchr::memchr_iter(b'\n', &output.text[..at]).count() + 1,
        quote: output.quote(at),
    });
    let mut found = found.collect_vec();
    let replaced = found.iter().flat_map(|message| &message.known.replaces).collect_vec();
    found.retain(|message| !replaced.contains(&&message.known.name));

    // An errno explains the message on its line, or else stands alone.
    let (mut errnos, mut messages): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|message| message.known.errno.is_some());
    for message in &mut messages {
        message.errno = errnos.iter().find(|errno| errno.line == message.line).map(|e| e.known);
    }
    errnos.retain(|errno| messages.iter().all(|message| message.line != errno.line));
    messages.into_iter().merge_by(errnos, |a, b| a.line <= b.line).collect()
}

impl KnownMessage {
    fn numbers(&self) -> impl Iterator<Item = (NumberKind, u32)> {
        let statuses = self.statuses.iter().map(|&number| (NumberKind::Status, number));
        let events = self.events.iter().map(|&number| (NumberKind::Event, number));
        statuses.chain(events).chain(self.errno.map(|number| (NumberKind::Errno, number)))
    }
}

struct Output {
    text: Vec<u8>,
    /// The same in lower case, for searching.
    lower: Vec<u8>,
}

impl Output {
    fn new(mut bytes: Vec<u8>) -> Self {
        // This also turns the ASCII in a UTF-16 file into plain ASCII.
        bytes.retain(|&byte| byte != 0);
        // Text pasted from a ticket or a web page has no-break spaces.
        let text = String::from_utf8_lossy(&bytes).replace('\u{a0}', " ").into_bytes();
        Self { lower: text.to_ascii_lowercase(), text }
    }

    /// The first place where one of a message's texts stands in the right context.
    fn find(&self, known: &KnownMessage) -> Option<usize> {
        let fits = |at: usize| match known.errno {
            Some(_) => self.starts_word(at) && self.line_has(at, &CATALOG.errno_line_has),
            None => self.line_has(at, &known.line_has),
        };
        let first =
            known.texts.iter().filter_map(|text| self.places(text).find(|at| fits(*at))).min();
        first.filter(|_| known.output_has.is_empty() || has_any(&self.lower, &known.output_has))
    }

    /// The first place of each status, event and errno that is given as a number.
    fn numbers(&self) -> HashMap<(NumberKind, u32), usize> {
        let mut first = HashMap::new();
        for (form, word) in CATALOG.number.iter().flat_map(|f| f.after.iter().map(move |w| (f, w)))
        {
            for at in self.places(word).filter(|at| self.starts_word(*at)) {
                // NVSHMEM puts its own return code before the message.
                if let Some(number) = leading_number(&self.lower[at + word.len()..])
                    && !self.lower[..at].ends_with(b"non-zero ")
                    && self.line_has(at, &form.line_has)
                {
                    let earliest = first.entry((form.kind, number)).or_insert(at);
                    *earliest = at.min(*earliest);
                }
            }
        }
        first
    }

    fn places(&self, text: &str) -> impl Iterator<Item = usize> {
        memmem::find_iter(&self.lower, &text.to_ascii_lowercase()).into_owned()
    }

    fn starts_word(&self, at: usize) -> bool {
        self.lower[..at].last().is_none_or(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_')
    }

    /// Whether the line is not a harmless one, and has one of `texts`, if any are given.
    fn line_has(&self, at: usize, texts: &[String]) -> bool {
        let line = &self.lower[self.around(at, CONTEXT_BYTES, 2 * CONTEXT_BYTES)];
        (texts.is_empty() || has_any(line, texts)) && !has_any(line, &CATALOG.harmless)
    }

    /// At most `length` bytes of the line, from at most `before` bytes before `at`.
    fn around(&self, at: usize, before: usize, length: usize) -> std::ops::Range<usize> {
        let earliest = at.saturating_sub(before);
        let start =
            earliest + memrchr2(b'\n', b'\r', &self.text[earliest..at]).map_or(0, |i| i + 1);
        let latest = self.text.len().min(start + length);
        start..memchr2(b'\n', b'\r', &self.text[start..latest]).map_or(latest, |end| start + end)
    }

    fn quote(&self, at: usize) -> String {
        let text =
            String::from_utf8_lossy(&self.text[self.around(at, QUOTE_BYTES / 2, QUOTE_BYTES)]);
        let text = anstream::adapter::strip_str(&text).to_string();
        text.replace(['\u{feff}', '\u{fffd}'], "").trim().to_owned()
    }
}

fn has_any(lower: &[u8], texts: &[String]) -> bool {
    texts.iter().any(|text| memmem::find(lower, text.to_ascii_lowercase().as_bytes()).is_some())
}

/// The number at the start of text such as `=12,`, `: -22` or ` 0xc`, if it is below 256.
fn leading_number(text: &[u8]) -> Option<u32> {
    let text = String::from_utf8_lossy(&text[..text.len().min(16)]);
    let text = text.trim_start_matches([' ', '=', ':', '(', '[', '-', '#']);
    let word = text.split(|c: char| !c.is_ascii_alphanumeric()).next()?;
    let number =
        word.strip_prefix("0x").map_or_else(|| word.parse(), |hex| u8::from_str_radix(hex, 16));
    number.ok().map(u32::from)
}
