//! Decides which series of a history are one measurement, and which are several.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;

use crate::compare::match_series;
use crate::history::{Entry, History, Night, SeriesId};

/// A series can replace one that was measured up to this many nights before.
const LONGEST_GAP: usize = 7;

/// Gives each device its own series where different commands measure the same thing on several.
pub(super) fn split_by_device(history: &mut History) {
    let has_device = |run: &&Entry| !run.setup.device.is_empty();
    let devices = history.runs.iter().filter(has_device).map(|run| run.setup.device.clone());
    let devices = BTreeSet::from_iter(devices);
    if devices.len() < 2 {
        return;
    }
    let (mut previous, mut shared) = (vec![None::<&Entry>; history.series.len()], BTreeSet::new());
    for run in history.runs.iter().filter(has_device) {
        for series in run.series().filter(|series| history.series[*series].variant.is_empty()) {
            if let Some(before) = previous[series].replace(run)
                && before.setup.device != run.setup.device
                && !before.has_command_of(run)
            {
                shared.insert(series);
            }
        }
    }
    for device in devices {
        let mut moved = Vec::from_iter(0..history.series.len());
        for &series in &shared {
            let id = SeriesId { variant: device.clone(), ..history.series[series].clone() };
            moved[series] = history.series.insert_full(id).0;
        }
        let on_device = history.runs.iter_mut().filter(|run| run.setup.device == device);
        on_device.for_each(|run| run.renumber(&moved));
    }
}

/// Joins the series between which one command line goes back and forth, as when it falls back to
/// another transport on some nights. Returns what each was called before.
pub(super) fn join_fallbacks(history: &mut History, nights: &[Night]) -> HashMap<usize, SeriesId> {
    let mut by_line = IndexMap::<u64, Vec<usize>>::new();
    for command in nights.iter().flat_map(|night| &night.commands) {
        let run = &history.runs[command[0]];
        if let Some(line) = run.command.filter(|_| run.figure_count() > 0) {
            by_line.entry(line).or_default().push(command[0]);
        }
    }
    let mut former_ids = HashMap::new();
    // The newest name is the one that stays.
    for pair in by_line.values().flat_map(|runs| runs.windows(2).rev()) {
        let runs = [pair[0], pair[1]].map(|run| &history.runs[run]);
        if runs[0].series().eq(runs[1].series()) {
            continue;
        }
        let [before, after] = runs.map(|run| BTreeSet::from_iter(run.series()));
        let ids = &history.series;
        let mut pairs = match_series([ids, ids], [&before - &after, &after - &before]).pairs;
        pairs.retain(|&(old, new)| {
            let has = |night: &Night, series| night.runs().any(|run| history.runs[run].has(series));
            (&ids[old].src, &ids[old].dst) == (&ids[new].src, &ids[new].dst)
                && !nights.iter().any(|night| has(night, old) && has(night, new))
        });
        let mut moved = Vec::from_iter(0..ids.len());
        for &(old, new) in &pairs {
            moved[old] = new;
            former_ids.entry(new).or_insert_with(|| ids[old].clone());
        }
        if !pairs.is_empty() {
            history.runs.iter_mut().for_each(|run| run.renumber(&moved));
        }
    }
    former_ids
}

/// Gives the past of a series that has ended to the one that replaced it.
///
/// Otherwise a change of transport, algorithm or host would start a new baseline, and hide a
/// slowdown. Returns what each such series was called before.
pub(super) fn join_successors(history: &mut History, nights: &[Night]) -> HashMap<usize, SeriesId> {
    let mut spans = vec![None; history.series.len()];
    for (at, night) in nights.iter().enumerate() {
        for series in night.runs().flat_map(|run| history.runs[run].series()) {
            spans[series].get_or_insert([at, at])[1] = at;
        }
    }
    let [mut begun, mut ended] = [0, 1].map(|_| vec![BTreeSet::new(); nights.len()]);
    for (series, [first, last]) in
        spans.iter().enumerate().filter_map(|(s, span)| Some((s, (*span)?)))
    {
        begun[first].insert(series);
        ended[last].insert(series);
    }
    let mut successions = Vec::new();
    for (night, new) in begun.into_iter().enumerate().filter(|(_, new)| !new.is_empty()) {
        let old = ended[night.saturating_sub(LONGEST_GAP)..night].iter().flatten().copied();
        let ids = &history.series;
        let pairs = match_series([ids, ids], [old.collect(), new]).pairs;
        for (old, new) in pairs.into_iter().filter(|(old, new)| ids[*old].tool == ids[*new].tool) {
            spans[old].iter().for_each(|[_, last]| _ = ended[*last].remove(&old));
            successions.push((old, new));
        }
    }
    let mut moved = Vec::from_iter(0..history.series.len());
    let mut former_ids = HashMap::new();
    for &(old, new) in successions.iter().rev() {
        moved[old] = moved[new];
        former_ids.entry(moved[new]).or_insert_with(|| history.series[old].clone());
    }
    if !successions.is_empty() {
        history.runs.iter_mut().for_each(|run| run.renumber(&moved));
    }
    former_ids
}
