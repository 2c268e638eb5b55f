//! Gives conditions to rows that were saved without the `conditions` column, as by fabbench 0.1.0.
//!
//! Everything here describes what that version wrote, so it does not follow later changes.

use crate::{Condition, Row, RunInfo};

/// The phrases of `method` in lower case, with their tokens. `*` stands for a value.
const PHRASES: &[(&str, &str)] = &[
    ("arrival seen by polling memory", "arrival-by-polling"),
    ("arrival seen by immediate data", "arrival-by-immediate"),
    ("arrival announced by a send", "arrival-by-send"),
    ("shm copies above * b are cache-resident", "cache-resident"),
    ("buffers touched", "buffers-touched"),
    ("touches buffers", "buffers-touched"),
    ("from intended starts at */s", "paced=*"),
    ("shm within each of * hosts", "shm-within-hosts=*"),
    ("divided by a rank's * messages", "divided-by=*"),
    ("* grid", "grid=*"),
    ("root *", "root=*"),
    ("in company", "under-load"),
    ("retest in thinned company", "retest-in-group"),
    ("control alone", "reference-alone"),
    ("* queue pairs", "queue-pairs=*"),
    ("groups of *", "groups-of=*"),
    ("mpi_*", "datatype=mpi_*"),
    ("window creation: *", "window-creation=*"),
    ("synchronization: *", "synchronization=*"),
];

/// The tests whose window fabbench chose, unless `--window` was given.
const OWN_STREAMS: [&str; 5] = ["bw", "bibw", "multi-bw", "multi-bibw", "incast"];

pub(super) fn add_conditions(rows: &mut [Row], info: &RunInfo) {
    let is_window_option = |word: &String| word == "--window" || word.starts_with("--window=");
    let window_given = info.command.iter().any(is_window_option);
    for row in rows {
        let method = row.method.to_lowercase();
        let phrases = method.split([',', ';']).map(str::trim).filter(|phrase| !phrase.is_empty());
        row.conditions = phrases.map(condition).collect();
        row.conditions
            .insert_if(!window_given && has_default_window(row), Condition::DefaultWindow);
    }
}

/// The token of any other phrase is its words, joined by hyphens.
fn condition(phrase: &str) -> Condition {
    let known = PHRASES.iter().find_map(|(pattern, token)| match pattern.split_once('*') {
        Some((before, after)) => {
            Some(token.replace('*', phrase.strip_prefix(before)?.strip_suffix(after)?))
        }
        None => (*pattern == phrase).then(|| (*token).to_owned()),
    });
    Condition::from_token(&known.as_deref().unwrap_or(phrase).replace(char::is_whitespace, "-"))
}

/// A CSV file may have lost its `run.json`, so the window itself must also be the default one.
fn has_default_window(row: &Row) -> bool {
    use Condition::{Bisection, ReferenceAlone, RetestAlone, RetestInGroup, UnderLoad};
    let default =
        if row.size_bytes <= 64 { 256 } else { ((2 << 20) / row.size_bytes).clamp(1, 64) };
    // `accept` had windows of its own, and no option to set them.
    let by_accept = [UnderLoad, Bisection, RetestInGroup, RetestAlone, ReferenceAlone]
        .iter()
        .any(|condition| row.conditions.contains(condition));
    OWN_STREAMS.contains(&row.test.as_str())
        && (by_accept || row.window.is_none_or(|window| window == default))
}
