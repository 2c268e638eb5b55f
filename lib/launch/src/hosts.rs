//! Host lists and host files.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::path::Path;

use crate::{BadInput, MAX_RANKS};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_NAME_BYTES: usize = 255;
const HOST_HEADINGS: [&str; 7] =
    ["host", "hosts", "hostname", "hostnames", "node", "nodes", "nodelist"];
const SLOT_HEADINGS: [&str; 3] = ["slots", "slot", "np"];
const MAX_TITLE_LINES: usize = 10;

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
        let ranges = rest[open + 1..close].split(',').map(parse_range);
        let ranges = ranges.collect::<Option<Vec<_>>>().ok_or_else(bad_range)?;
        let count: usize = ranges.iter().map(|(numbers, _)| numbers.len()).sum();
        if count.saturating_mul(names.len()) > room {
            return Err(too_many());
        }
        let padded =
            |(numbers, width): (Range<u32>, usize)| numbers.map(move |n| format!("{n:0width$}"));
        let numbers: Vec<_> = ranges.into_iter().flat_map(padded).collect();
        let text = &rest[..open];
        check_characters(&format!("{}{text}{}", names[0], numbers.first().ok_or_else(bad_range)?))?;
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

/// The numbers in `8` or `08-16`, and the width to which they are padded. The host-list crates
/// tried either lose the padding of `098-101` or rest on a parser that Rust is retiring.
fn parse_range(range: &str) -> Option<(Range<u32>, usize)> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let number = |digits: &str| {
        let plain = digits.len() <= 9 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<u32>().ok().filter(|_| plain)
    };
    let numbers = number(first.trim())?..number(last.trim())? + 1;
    (!numbers.is_empty()).then_some((numbers, first.trim().len()))
}

pub fn check_name(name: &str) -> Result<(), String> {
    // The resolver would take a stray number such as 2.0 for an address.
    if name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
        && name.parse::<Ipv4Addr>().is_err()
    {
        return Err(format!("{} is neither a host nor a whole number after one", quoted(name)));
    }
    check_characters(name)
}

/// Admits only what neither a shell nor ssh could take for anything but a host.
fn check_characters(name: &str) -> Result<(), String> {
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
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']));
    let table = (lines.clone().take(MAX_TITLE_LINES))
        .find_map(|(number, line)| Some((number, Columns::named_by(line)?)));
    let mut entries = Vec::new();
    for (number, line) in lines.filter(|(_, line)| items(uncommented(line)).next().is_some()) {
        let known = entries.len();
        match &table {
            Some((heading, _)) if number <= *heading => Ok(()),
            Some((_, columns)) => columns.parse_row(line, &mut entries),
            None if entries.is_empty() && is_heading(uncommented(line)) => Ok(()),
            None if ends_in_error_cell(line) => Err(hidden_slots(line)),
            None => parse_line(uncommented(line), &mut entries),
        }
        .map_err(|why| format!("line {number}: {why}"))?;
        // PBS writes a line for each core, which may be far more lines than a job has ranks.
        if known > 0 && entries.len() == known + 1 && entries[known].host == entries[known - 1].host
        {
            entries[known - 1].count += entries[known].count;
            entries.pop();
        }
    }
    if entries.is_empty() {
        return Err("it names no host; write one host a line".to_owned());
    }
    Ok(merge(entries))
}

fn uncommented(line: &str) -> &str {
    line.split_once('#').map_or(line, |(text, _)| text)
}

/// Whether what looks like a comment is a spreadsheet's `#N/A` or `#REF!`.
fn ends_in_error_cell(line: &str) -> bool {
    line.split_once('#').is_some_and(|(text, rest)| {
        text.ends_with([',', ';']) && rest.starts_with(|c: char| c.is_ascii_uppercase())
    })
}

fn hidden_slots(line: &str) -> String {
    format!("the # in {} hides the slots; write their number before any #", quoted(line))
}

/// Whether this is a column heading, as a spreadsheet or `sinfo` writes one.
fn is_heading(line: &str) -> bool {
    items(line).all(|word| is_one_of(&HOST_HEADINGS, word) || is_one_of(&SLOT_HEADINGS, word))
}

fn is_one_of(names: &[&str], word: &str) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(word.trim()))
}

/// Where a spreadsheet has its hosts and their slots. Its other columns are remarks.
struct Columns {
    separator: u8,
    host: usize,
    slots: Option<usize>,
}

impl Columns {
    fn named_by(line: &str) -> Option<Self> {
        let heading = uncommented(line);
        let separator = heading.bytes().find(|byte| b",;\t".contains(byte))?;
        let find = |text, names: &[&str]| {
            cells(text, separator).iter().position(|cell| is_one_of(names, uncommented(cell)))
        };
        // The slots may follow a heading such as `Rack #`.
        let (host, slots) = (find(heading, &HOST_HEADINGS)?, find(line, &SLOT_HEADINGS));
        // `node,node2` is a list.
        let is_list = slots.is_none() && heading.contains(|c: char| c.is_ascii_digit());
        (!is_list).then_some(Self { separator, host, slots })
    }

    fn parse_row(&self, line: &str, entries: &mut Vec<Slots>) -> Result<(), String> {
        let cell = |text, column| {
            Some(cells(text, self.separator).get(column)?.trim().to_owned())
                .filter(|cell| !cell.is_empty())
        };
        let slots = |text| cell(text, self.slots?);
        let row = uncommented(line);
        let host = cell(row, self.host).ok_or("the host's column is empty")?;
        match slots(row) {
            Some(count) => {
                let count = count.strip_suffix(".0").unwrap_or(&count);
                parse_line(&format!("{host} slots={count}"), entries)
            }
            None if slots(line).is_some() => Err(hidden_slots(line)),
            None => parse_line(&host, entries),
        }
    }
}

fn cells(row: &str, separator: u8) -> csv::StringRecord {
    let mut format = csv::ReaderBuilder::new();
    let reader = format.has_headers(false).delimiter(separator).from_reader(row.as_bytes());
    reader.into_records().flatten().next().unwrap_or_default()
}

/// Reads `host`, `host:N` (MPICH), `host*N` (Slurm), `host slots=N` (Open MPI) or `host N`, where
/// `host` may be a range or a list.
fn parse_line(line: &str, entries: &mut Vec<Slots>) -> Result<(), String> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let (first, mut words) = (entries.len(), items(&line).peekable());
    while let Some(word) = words.next() {
        let split = word.split_once([':', '*']).filter(|_| word.parse::<Ipv6Addr>().is_err());
        let (hosts, mut count) = split.unwrap_or((word, "1"));
        if is_one_of(&["total", "sum"], hosts) {
            return Err(format!("{} may be a total; start its line with #", quoted(hosts)));
        }
        let hosts = expand_item(hosts, MAX_RANKS - entries.len())?;
        while let Some(setting) =
            words.next_if(|word| word.contains('=') || word.parse::<i64>().is_ok())
        {
            count = slots_in(setting)?.unwrap_or(count);
            // Grid Engine goes on with a queue and a binding.
            if words.next_if(|word| word.contains(".q@")).is_some() {
                words.by_ref().for_each(drop);
            }
        }
        let count = count.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count)).ok_or_else(
            || format!("{} is not a number of slots from 1 to {MAX_RANKS}", quoted(count)),
        )?;
        entries.extend(hosts.into_iter().map(|host| Slots { host, count }));
    }
    if is_prose(&line, &entries[first..]) {
        let text = quoted(line.trim());
        return Err(format!("{text} may be a title; start it with #, or write one host a line"));
    }
    Ok(())
}

/// Several names between blanks are hosts only if they are numbered as hosts are.
fn is_prose(line: &str, named: &[Slots]) -> bool {
    let unnumbered = |slots: &Slots| !slots.host.contains(|c: char| c.is_ascii_digit());
    let separators = [',', ';'];
    let is_list = line.trim().trim_matches(separators).contains(separators);
    named.len() > 1 && !is_list && named.iter().any(unnumbered)
}

/// The number of slots that a word after a host gives, if it is about slots.
fn slots_in(setting: &str) -> Result<Option<&str>, String> {
    let (key, value) = setting.split_once('=').unwrap_or(("slots", setting));
    match key.to_ascii_lowercase().replace('-', "_").as_str() {
        "slots" | "slot" | "cpu" | "count" | "np" => Ok(Some(value)),
        "max_slots" | "ifhn" | "binding" => Ok(None),
        _ => Err(format!("unknown setting {}; only slots=N has an effect", quoted(key))),
    }
}
