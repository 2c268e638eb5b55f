//! The ports that a user names: lists, patterns and exclusions.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

/// The limits of a filter's text, and of a number in brackets. Both are far above real use.
const MAX_LENGTH: usize = 1024;
const MAX_NUMBER: u16 = 1023;

/// A list of `NAME` or `NAME:PORT`, such as `mlx5_[0-7],ibp*:1,^mlx5_2`. The default allows all.
///
/// In a name, `*` is any text, `?` is one character, and `[0-3,10]` is one of those numbers.
/// As in `NCCL_IB_HCA`, everything after a `^` is excluded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PortFilter {
    text: String,
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

#[derive(Clone, Debug)]
struct Pattern {
    text: String,
    name: Regex,
    port: Option<u8>,
}

impl PortFilter {
    /// The filter for `--device`'s two parts: its text, and a port that applies to each name in it.
    pub fn new(names: Option<&str>, port: Option<u8>) -> Result<Self, String> {
        match (names, port) {
            (None, None) => Ok(Self::default()),
            (Some(names), None) => names.parse(),
            (names, Some(port)) => {
                let mut filter: Self = names.unwrap_or("*").parse()?;
                for pattern in filter.included.iter_mut().filter(|p| p.port.is_none()) {
                    pattern.port = Some(port);
                    pattern.text += &format!(":{port}");
                }
                let excluded = filter.excluded.iter().map(|p| format!("^{}", p.text));
                filter.text =
                    filter.included.iter().map(|p| p.text.clone()).chain(excluded).join(",");
                Ok(filter)
            }
        }
    }

    /// Whether it allows this port.
    pub fn allows(&self, device: &str, port: u8) -> bool {
        let matches = |pattern: &Pattern| pattern.matches(device, port);
        (self.included.is_empty() || self.included.iter().any(matches))
            && !self.excluded.iter().any(matches)
    }

    /// Whether it allows any port of this device.
    pub fn allows_device(&self, device: &str) -> bool {
        let matches = |pattern: &Pattern| pattern.name.is_match(device);
        (self.included.is_empty() || self.included.iter().any(matches))
            && !self.excluded.iter().any(|pattern| pattern.port.is_none() && matches(pattern))
    }

    /// Whether it says which ports to use, and not only which to leave out.
    pub fn names_ports(&self) -> bool {
        !self.included.is_empty()
    }

    /// The first name or pattern to use that matches none of `ports`.
    pub fn unmatched(&self, ports: &[(&str, u8)]) -> Option<&str> {
        let found = |pattern: &&Pattern| ports.iter().any(|(name, n)| pattern.matches(name, *n));
        self.included.iter().find(|pattern| !found(pattern)).map(|pattern| &*pattern.text)
    }

    /// The device and port, if the filter is one plain name.
    pub fn single(&self) -> Option<(&str, Option<u8>)> {
        let ([only], []) = (&self.included[..], &self.excluded[..]) else { return None };
        let name = only.text.split(':').next()?;
        (!name.contains(['*', '?', '['])).then_some((name, only.port))
    }
}

impl Pattern {
    fn matches(&self, device: &str, port: u8) -> bool {
        self.port.is_none_or(|own| own == port) && self.name.is_match(device)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (mut rest, port) = text.split_once(':').map_or((text, None), |(n, p)| (n, Some(p)));
        let number = |port: &str| {
            port.parse().ok().filter(|&port| port > 0).ok_or("ports are numbered from 1 to 255")
        };
        if rest.is_empty() {
            return Err("expected a device, such as mlx5_0, mlx5_0:1 or mlx5_[0-7]".into());
        }
        let mut regex = String::new();
        while let Some(next) = rest.chars().next() {
            rest = &rest[next.len_utf8()..];
            regex += &match next {
                '*' => ".*".to_owned(),
                '?' => ".".to_owned(),
                '[' => {
                    let (list, after) = rest.split_once(']').ok_or("a [ has no closing ]")?;
                    rest = after;
                    format!("(?:{})", numbers(list)?.iter().join("|"))
                }
                ']' => return Err("a ] has no opening [".into()),
                other => regex_lite::escape(&other.to_string()),
            };
        }
        let name = Regex::new(&format!("^{regex}$")).map_err(|error| error.to_string())?;
        Ok(Self { text: text.to_owned(), name, port: port.map(number).transpose()? })
    }
}

fn numbers(list: &str) -> Result<Vec<u16>, String> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last <= MAX_NUMBER).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
    let ranges = ranges.ok_or(format!("[{list}] is not a list of numbers up to {MAX_NUMBER}"))?;
    Ok(ranges.into_iter().flatten().unique().collect())
}

impl FromStr for PortFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("a list of devices can have at most {MAX_LENGTH} characters"));
        }
        let mut filter = Self { text: text.trim().to_owned(), ..Self::default() };
        let mut in_brackets = false;
        let items = text.split(|next| {
            in_brackets = next == '[' || in_brackets && next != ']';
            next == ',' && !in_brackets
        });
        for item in items.map(str::trim) {
            let is_excluded = item.starts_with('^') || !filter.excluded.is_empty();
            let list = if is_excluded { &mut filter.excluded } else { &mut filter.included };
            list.push(Pattern::parse(item.trim_start_matches('^'))?);
        }
        Ok(filter)
    }
}

impl TryFrom<String> for PortFilter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() { Ok(Self::default()) } else { text.parse() }
    }
}

impl From<PortFilter> for String {
    fn from(filter: PortFilter) -> Self {
        filter.text
    }
}

impl PartialEq for PortFilter {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for PortFilter {}

impl fmt::Display for PortFilter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_patterns_and_exclusions_select_ports() {
        let ports = ["mlx5_0:1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1", "mlx5_bond_0:1", "e.7:1"];
        for (text, expected) in [
            ("mlx5_1", "mlx5_1:1 mlx5_1:2"),
            ("mlx5_0, mlx5_1:2", "mlx5_0:1 mlx5_1:2"),
            ("mlx5_[0-7]:1", "mlx5_0:1 mlx5_1:1"),
            ("mlx5_[0,10-12],e.7", "mlx5_0:1 mlx5_10:1 e.7:1"),
            ("mlx5_?,^mlx5_1:1", "mlx5_0:1 mlx5_1:2"),
            ("^*bond*,mlx5_1*", "mlx5_0:1 e.7:1"),
            ("mlx5.0", ""),
        ] {
            let filter: PortFilter = text.parse().unwrap();
            let allowed = |port: &&&str| {
                let (device, number) = port.split_once(':').unwrap();
                filter.allows(device, number.parse().unwrap())
            };
            assert_eq!(ports.iter().filter(allowed).join(" "), expected, "{text}");
        }
    }

    #[test]
    fn a_separate_port_number_survives_as_text() {
        let filter = PortFilter::new(Some("a,b:1,^c"), Some(2)).unwrap();
        assert_eq!(filter.to_string(), "a:2,b:1,^c");
        assert_eq!(PortFilter::new(Some("a"), Some(2)).unwrap().single(), Some(("a", Some(2))));
    }

    #[test]
    fn malformed_text_is_refused() {
        for bad in ["", "a,", "^", "a:0", "a:x", "a[", "a]", "a[]", "a[3-1]", "a[0-9999]", "a[x]"] {
            assert!(bad.parse::<PortFilter>().is_err(), "{bad}");
        }
    }
}
