//! Pairs the series of two sides.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexSet;

use crate::history::SeriesId;
use crate::{Condition, catalog};

/// Positions of series on the two sides.
pub(crate) struct Matching {
    pub pairs: Vec<(usize, usize)>,
    pub only_base: BTreeSet<usize>,
    pub only_new: BTreeSet<usize>,
}

type Relaxation = fn(&mut SeriesId);
type MayPair = fn(&SeriesId, &SeriesId) -> bool;

/// Each step forgets more of a series' identity. None forgets the size, the memory or what a
/// sample is.
const RELAXATIONS: [Relaxation; 7] = [
    |_| {},
    |id| id.transport.clear(),
    |id| (id.variant, id.algorithm) = Default::default(),
    |id| (id.src, id.dst) = Default::default(),
    |id| (id.window, id.conditions) = Default::default(),
    |id| {
        (id.test, id.tool) = (id.common_test().to_owned(), String::new());
        id.op = id.op.replace("send", "");
    },
    |id| (id.op, id.ranks) = Default::default(),
];

/// Relaxations that later steps do not build on: after how many steps each is tried, what it
/// forgets, and which series it may pair.
const EXTRA_ATTEMPTS: [(usize, Relaxation, MayPair); 4] = [
    // The links of a replaced host can only be told apart by their other end.
    (3, |id| id.src.clear(), |_, _| true),
    (3, |id| id.dst.clear(), |_, _| true),
    // Another tool's log goes with the test of its own name, before any test like it.
    (4, as_in_a_log, are_of_two_tools),
    (
        4,
        |id| {
            as_in_a_log(id);
            id.ranks = None;
        },
        are_of_two_tools,
    ),
];

/// Forgets what other tools do not state, or state differently.
fn as_in_a_log(id: &mut SeriesId) {
    let mode = id.conditions.contains(&Condition::NonAggregate).then_some(Condition::NonAggregate);
    (id.tool, id.op, id.window) = Default::default();
    id.conditions = mode.into_iter().collect();
}

fn are_of_two_tools(a: &SeriesId, b: &SeriesId) -> bool {
    a.tool != b.tool && (a.op == b.op || a.op.is_empty() || b.op.is_empty())
}

/// Pairs what is identical, then whatever has exactly one counterpart among the rest.
pub(crate) fn match_series(
    [base, new]: [&IndexSet<SeriesId>; 2],
    [only_base, only_new]: [BTreeSet<usize>; 2],
) -> Matching {
    let mut found = Matching { pairs: Vec::new(), only_base, only_new };
    let attempts = (1..=RELAXATIONS.len()).flat_map(|steps| {
        let plain: (usize, Relaxation, MayPair) = (steps, |_| {}, |_, _| true);
        [plain]
            .into_iter()
            .chain(EXTRA_ATTEMPTS.into_iter().filter(move |(after, ..)| *after == steps))
    });
    for (steps, last, may_pair) in attempts {
        if found.only_base.is_empty() || found.only_new.is_empty() {
            break;
        }
        let mut candidates = HashMap::<SeriesId, [Vec<usize>; 2]>::new();
        let sides = [(base, &found.only_base), (new, &found.only_new)];
        for (side, (ids, unmatched)) in sides.into_iter().enumerate() {
            for &series in unmatched {
                let mut id = ids[series].clone();
                RELAXATIONS[..steps].iter().chain([&last]).for_each(|relax| relax(&mut id));
                candidates.entry(id).or_default()[side].push(series);
            }
        }
        for [old, now] in candidates.values() {
            if let (&[old], &[now]) = (&old[..], &now[..])
                && may_pair(&base[old], &new[now])
                && !conflict(&base[old], &new[now])
            {
                found.pairs.push((old, now));
                found.only_base.remove(&old);
                found.only_new.remove(&now);
            }
        }
    }
    found.pairs.sort_by_key(|(_, now)| *now);
    found
}

/// Times from a common start and times after a barrier differ by more than any regression. So do
/// non-blocking times in OSU, which averages the ranks, and in IMB, which takes the slowest.
fn conflict(a: &SeriesId, b: &SeriesId) -> bool {
    let starts_together = |id: &SeriesId| id.conditions.contains(&Condition::CommonStart);
    a.ranks.zip(b.ranks).is_some_and(|(a, b)| a != b)
        || starts_together(a) != starts_together(b)
        || catalog::is_non_blocking(&a.test) && !a.test.eq_ignore_ascii_case(&b.test)
}

/// How the definitions of two matched series differ. Empty if they do not.
pub(super) fn caveat(base: &SeriesId, new: &SeriesId) -> String {
    let number = |value: Option<u64>| value.map(|value| value.to_string()).unwrap_or_default();
    let window = |id: &SeriesId| match id.conditions.contains(&Condition::DefaultWindow) {
        true => "default".to_owned(),
        false => number(id.window),
    };
    let parts = [
        ("tool", base.tool.clone(), new.tool.clone()),
        ("test", base.test.clone(), new.test.clone()),
        ("transport", base.transport.clone(), new.transport.clone()),
        ("op", base.op.clone(), new.op.clone()),
        ("algorithm", base.algorithm.clone(), new.algorithm.clone()),
        ("ranks", number(base.ranks), number(new.ranks)),
        ("window", window(base), window(new)),
        ("method", base.conditions.describe(), new.conditions.describe()),
    ];
    let stated = |text: &str| if text.is_empty() { "unstated" } else { text }.to_owned();
    // Other tools do not name their transport.
    let counts = |what: &str| what != "transport" || base.tool == new.tool;
    let differing = parts.iter().filter(|(what, old, now)| old != now && counts(what));
    crate::text::join(
        differing.map(|(what, old, now)| {
            format!("{what} was {} and is now {}", stated(old), stated(now))
        }),
        ", ",
    )
}
