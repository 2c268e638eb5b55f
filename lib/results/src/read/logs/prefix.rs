//! What a launcher or a logger writes before each line: ranks, host names and time stamps.
//!
//! There are too many forms to list. Whatever stands before a title or a column header is taken as
//! the prefix, and text of the same form is removed from the lines that follow.

use std::borrow::Cow;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Token {
    Number,
    Word,
    Punctuation(char),
}

/// The form of the prefix before the last title or header.
#[derive(Default)]
pub(super) struct Prefix(Vec<Token>);

impl Prefix {
    /// Splits a line into its prefix, which may be empty, and what the tool printed.
    pub fn split<'a>(&mut self, line: &'a str) -> (&'a str, Cow<'a, str>) {
        if let Some(start) = start_of_known_text(line) {
            self.0 = tokens(&line[..start]).map(|(token, _)| token).collect();
        }
        let mut found = tokens(line);
        let end = self.0.iter().try_fold(0, |_, expected| {
            found.next().filter(|(token, _)| token == expected).map(|(_, end)| end)
        });
        let (prefix, rest) = line.split_at(end.unwrap_or(0));
        // MPI launchers repeat their prefix wherever the program's output arrived in two pieces.
        let rest = match prefix {
            _ if prefix.ends_with(']') => rest.replace(&format!("{prefix} "), "").into(),
            _ if prefix.ends_with(">:") => rest.replace(prefix, "").into(),
            _ => rest.into(),
        };
        (prefix.trim(), rest)
    }
}

fn start_of_known_text(line: &str) -> Option<usize> {
    // perftest's title has no `#`. After a word and one space, it is part of a sentence.
    let known = pattern!(
        r"(?x) \#\ OSU[\ -] | \#\s+Intel\ ?\(R\)\ MPI | \#\ Benchmarking\s | \#\ Size\s
        | (Group\s+)?\#(bytes|repetitions)\b
        | (^|\s\s|[^A-Za-z\s]\s?) (?<title>RDMA_|Send|Atomic) [\w\ ]*\ Test
        | \#\s+(nccl-tests\ version|Collective\ test\ starting|nThread|size\s+count)"
    );
    let could_be_known = line.contains('#') || line.contains(" Test");
    let found = could_be_known.then(|| known.captures(line)).flatten()?;
    found.name("title").or(found.get(0)).map(|text| text.start())
}

/// The tokens of a text, each with the offset of its end.
fn tokens(text: &str) -> impl Iterator<Item = (Token, usize)> {
    let in_word = |c: char| c.is_alphanumeric() || matches!(c, '.' | '-' | '_');
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(super::is_separator);
        let first = rest.chars().next()?;
        let (token, after) = match first {
            '0'..='9' => (Token::Number, rest.trim_start_matches(in_word)),
            _ if in_word(first) => (Token::Word, rest.trim_start_matches(in_word)),
            _ => (Token::Punctuation(first), &rest[first.len_utf8()..]),
        };
        rest = after;
        Some((token, text.len() - rest.len()))
    })
}
