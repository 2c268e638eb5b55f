//! Shortens a `run.json` for a reader that needs neither inventories nor rounds.

use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Outline<'a> {
    #[serde(borrow, default)]
    hosts: Vec<HostOutline<'a>>,
    #[serde(borrow)]
    series: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct HostOutline<'a> {
    #[serde(borrow)]
    inventory: Option<&'a RawValue>,
}

/// Puts `null` in their place. Skipping them is many times quicker than building them.
pub(super) fn shortened(text: &str) -> serde_json::Result<String> {
    let Outline { hosts, series } = serde_json::from_str(text)?;
    let parts = hosts.iter().filter_map(|host| host.inventory).chain(series).map(RawValue::get);
    let mut parts =
        Vec::from_iter(parts.map(|part| (part.as_ptr().addr() - text.as_ptr().addr(), part.len())));
    parts.sort_unstable();
    let (mut short, mut done) = (String::new(), 0);
    for (start, length) in parts {
        short.extend([&text[done..start], "null"]);
        done = start + length;
    }
    Ok(short + &text[done..])
}
