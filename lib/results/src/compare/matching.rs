//! Pairs the series of two sides.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexSet;

use crate::Condition;
use crate::history::SeriesId;

/// Positions of series on the two sides.
pub(crate) struct Matching {
    pub pairs: Vec<(usize, usize)>,
    pub only_base: BTreeSet<usize>,
    pub only_new: BTreeSet<usize>,
}

type Relaxation = fn(&mut SeriesId);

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

/// How many of those steps keep the hosts.
const STEPS_WITH_HOSTS: usize = 3;
/// Tried after them. The links of a replaced host can only be told apart by their other end.
const ONE_END: [Relaxation; 2] = [|id| id.src.clear(), |id| id.dst.clear()];

/// Pairs what is identical, then whatever has exactly one counterpart among the rest.
pub(crate) fn match_series(
    [base, new]: [&IndexSet<SeriesId>; 2],
    [only_base, only_new]: [BTreeSet<usize>; 2],
) -> Matching {
    let mut found = Matching { pairs: Vec::new(), only_base, only_new };
    let attempts = (1..=RELAXATIONS.len()).flat_map(|steps| {
        let one_end = ONE_END.into_iter().filter(move |_| steps == STEPS_WITH_HOSTS);
        std::iter::once(None).chain(one_end.map(Some)).map(move |end| (steps, end))
    });
    for (steps, end) in attempts {
        if found.only_base.is_empty() || found.only_new.is_empty() {
            break;
        }
        let mut candidates = HashMap::<SeriesId, [Vec<usize>; 2]>::new();
        let sides = [(base, &found.only_base), (new, &found.only_new)];
        for (side, (ids, unmatched)) in sides.into_iter().enumerate() {
            for &series in unmatched {
                let mut id = ids[series].clone();
                RELAXATIONS[..steps].iter().chain(&end).for_each(|relax| relax(&mut id));
                candidates.entry(id).or_default()[side].push(series);
            }
        }
        for [old, now] in candidates.values() {
            if let (&[old], &[now]) = (&old[..], &now[..])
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

/// Times from a common start and times after a barrier differ by more than any regression.
fn conflict(a: &SeriesId, b: &SeriesId) -> bool {
    let starts_together = |id: &SeriesId| id.conditions.contains(&Condition::CommonStart);
    a.ranks.zip(b.ranks).is_some_and(|(a, b)| a != b) || starts_together(a) != starts_together(b)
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
