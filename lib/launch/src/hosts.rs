//! Host lists and host files.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::Path;

use crate::{BadInput, MAX_RANKS};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_NAME_BYTES: usize = 255;

/// A host, and how many ranks it is meant for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slots {
    pub host: String,
    pub count: usize,
}

/// Expands a list such as `a,node[01-16]`, keeping order and repeats.
pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut hosts = Vec::new();
    for item in items(list) {
        hosts.extend(expand_item(item, MAX_RANKS - hosts.len())?);
    }
    Ok(hosts)
}

/// Splits at commas, semicolons and blanks outside brackets.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut in_range = false;
    let separates = move |c: char| {
        in_range = c == '[' || (in_range && c != ']');
        !in_range && (c == ',' || c == ';' || c.is_whitespace())
    };
    list.split(separates).map(|item| item.trim_matches('"')).filter(|item| !item.is_empty())
}

fn expand_item(item: &str, room: usize) -> Result<Vec<String>, String> {
    let too_many =
        || format!("{} brings the list past {MAX_RANKS} entries, the limit", quoted(item));
    let bad_range =
        || format!("{} is not a host range; write it like node[01-16,20]", quoted(item));
    let (mut names, mut rest) = (vec![String::new()], item);
    while let Some(open) = rest.find('[') {
        let close = open + rest[open..].find(']').ok_or_else(bad_range)?;
        // The parser expands eagerly, so the size is checked first.
        let count = range_size(&rest[open + 1..close]).ok_or_else(bad_range)?;
        if count.saturating_mul(names.len()) > room {
            return Err(too_many());
        }
        let numbers = hostlist_parser::parse(&rest[open..=close]).map_err(|_| bad_range())?;
        let text = &rest[..open];
        check_name(&format!("{}{text}{}", names[0], numbers.first().ok_or_else(bad_range)?))?;
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |n| format!("{name}{text}{n}")))
            .collect();
        rest = &rest[close + 1..];
    }
    if names.len() > room {
        return Err(too_many());
    }
    names.into_iter().map(|name| name + rest).map(|name| check_name(&name).map(|()| name)).collect()
}

fn range_size(ranges: &str) -> Option<usize> {
    let number = |text: &str| text.trim().parse::<u32>().ok().filter(|_| text.len() <= 12);
    ranges.split(',').try_fold(0usize, |size, range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(
            size.saturating_add(number(last)?.checked_sub(number(first)?)? as usize)
                .saturating_add(1),
        )
    })
}

/// Admits only what neither a shell nor ssh could take for anything but a host.
fn check_name(name: &str) -> Result<(), String> {
    let plain = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let (user, host) = name.split_once('@').unwrap_or(("user", name));
    if name.len() <= MAX_NAME_BYTES
        && plain(user)
        && (plain(host) || host.parse::<Ipv6Addr>().is_ok())
    {
        return Ok(());
    }
    Err(format!(
        "{} is not a host name: use letters, digits, '.', '_' and '-', starting with a letter or digit",
        quoted(name)
    ))
}

fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

/// One entry per host, in order of first mention. Host names have no letter case.
pub fn merge(entries: impl IntoIterator<Item = Slots>) -> Vec<Slots> {
    let (mut merged, mut places) = (Vec::<Slots>::new(), HashMap::new());
    for entry in entries {
        let place = *places.entry(entry.host.to_ascii_lowercase()).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(known) => known.count = known.count.saturating_add(entry.count),
            None => merged.push(entry),
        }
    }
    merged
}

pub fn read_file(path: &Path) -> Result<Vec<Slots>, BadInput> {
    let bad = |why: String| BadInput(format!("host file {}: {why}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| bad(error.to_string()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(bad(format!("larger than {} MiB, the limit", MAX_FILE_BYTES >> 20)));
    }
    parse_file(&encoding_rs::UTF_8.decode(&bytes).0).map_err(bad)
}

pub fn parse_file(text: &str) -> Result<Vec<Slots>, String> {
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let line = line.split('#').next().unwrap_or_default();
        parse_line(line, &mut entries).map_err(|why| format!("line {number}: {why}"))?;
    }
    if entries.is_empty() {
        return Err("it names no host; write one host a line".to_owned());
    }
    Ok(merge(entries))
}

/// Reads `host`, `host:N` (MPICH), `host*N` (Slurm), `host slots=N` (Open MPI) or `host N` (Grid
/// Engine), where `host` may be a range or a list.
fn parse_line(line: &str, entries: &mut Vec<Slots>) -> Result<(), String> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut latest = entries.len();
    let start = latest;
    for item in items(&line) {
        let follows_host = entries.len() > start;
        let count = match item.split_once('=') {
            Some((key, value)) if follows_host => {
                let counts = ["slots", "slot", "cpu", "count", "np"];
                counts.contains(&key.to_ascii_lowercase().as_str()).then_some(value)
            }
            None if follows_host && item.bytes().all(|byte| byte.is_ascii_digit()) => Some(item),
            _ => {
                let split =
                    item.split_once([':', '*']).filter(|_| item.parse::<Ipv6Addr>().is_err());
                let (hosts, count) =
                    split.map_or((item, None), |(hosts, count)| (hosts, Some(count)));
                latest = entries.len();
                let hosts = expand_item(hosts, MAX_RANKS - entries.len())?;
                entries.extend(hosts.into_iter().map(|host| Slots { host, count: 1 }));
                count
            }
        };
        if let Some(count) = count {
            let count =
                count.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count)).ok_or_else(
                    || format!("{} is not a number of slots from 1 to {MAX_RANKS}", quoted(count)),
                )?;
            entries[latest..].iter_mut().for_each(|entry| entry.count = count);
        }
    }
    Ok(())
}
