//! What differs between two descriptions of a host or a plan.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::Value;

/// One fact that differs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    /// Where the fact is, such as `devices.mlx5_0.firmware`.
    pub path: String,
    /// The earlier value, if there was one.
    pub before: Option<String>,
    /// The later value, if there is one.
    pub after: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [before, after] = [&self.before, &self.after].map(|v| v.as_deref().unwrap_or("(none)"));
        f.write_str(&crate::text::printable(&format!("{}: {before} -> {after}", self.path)))
    }
}

/// Lists the facts that differ, sorted by path.
///
/// The top-level key `state` holds what changes by itself, and is ignored. Items of a list are
/// matched by their `name` where each has its own, so that their order does not matter.
pub fn changes(before: &Value, after: &Value) -> Vec<Change> {
    let (before, after) = (facts(before), facts(after));
    let paths: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    (paths.into_iter())
        .filter(|path| before.get(*path) != after.get(*path))
        .map(|path| Change {
            path: path.clone(),
            before: before.get(path).cloned(),
            after: after.get(path).cloned(),
        })
        .collect()
}

/// Values by path.
pub(crate) type Facts = BTreeMap<String, String>;

pub(crate) fn facts(value: &Value) -> Facts {
    let mut facts = Facts::new();
    flatten("", value, &mut facts);
    facts
}

fn flatten(path: &str, value: &Value, facts: &mut Facts) {
    let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
    match value {
        Value::Null => {}
        Value::Object(fields) => (fields.iter())
            .filter(|(key, _)| !(path.is_empty() && *key == "state"))
            .for_each(|(key, field)| flatten(&below(key), field, facts)),
        Value::Array(items) if items.iter().any(|item| item.is_object() || item.is_array()) => {
            let names: BTreeSet<&str> = items.iter().filter_map(name).collect();
            for (index, item) in items.iter().enumerate() {
                let key = name(item).filter(|_| names.len() == items.len());
                flatten(&below(key.unwrap_or(&index.to_string())), item, facts);
            }
        }
        Value::Array(items) if items.is_empty() => {}
        Value::Array(items) => {
            facts.insert(path.to_owned(), crate::text::join(items.iter().map(plain), ", "));
        }
        scalar => {
            facts.insert(path.to_owned(), plain(scalar));
        }
    }
}

fn name(item: &Value) -> Option<&str> {
    item.get("name")?.as_str()
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
