//! Groups runs into commands and nights.

use std::path::Path;

use indexmap::IndexMap;
use serde::Serialize;

use super::decisions::holds;
use super::{Decision, Entry, History};

/// Different commands that start within this many seconds belong to one night.
const NIGHT_SECONDS: f64 = 12.0 * 3600.0;
/// A command that has not run for this many nights is no longer judged.
const NIGHTS_TO_RETIRE: usize = 30;

/// One command with its repeats, or several that measured different things at about one time.
#[derive(Debug, Clone, Serialize)]
pub struct Night {
    /// Its path below the history's folder.
    pub name: String,
    /// When it began. Empty if unknown.
    pub date: String,
    /// The positions in the history of each command's runs.
    #[serde(skip)]
    pub commands: Vec<Vec<usize>>,
}

impl Night {
    /// The positions of its runs in the history.
    pub fn runs(&self) -> impl Iterator<Item = usize> {
        self.commands.iter().flatten().copied()
    }

    /// Its name, with its day unless the name already holds it.
    pub fn title(&self) -> String {
        match self.date.get(..10) {
            Some(day) if !self.name.contains(day) => format!("{} ({day})", self.name),
            _ => self.name.clone(),
        }
    }
}

/// The nights, oldest first.
pub(crate) fn nights(history: &History) -> Vec<Night> {
    let mut commands = IndexMap::<(u64, Option<usize>), Vec<usize>>::new();
    for (index, run) in history.runs.iter().enumerate() {
        // Repeats sit together in a folder of their own.
        let alone = folder_of(history, run).is_none().then_some(index);
        commands.entry((run.batch, alone)).or_default().push(index);
    }
    let mut nights: Vec<Vec<Vec<usize>>> = Vec::new();
    let mut measured = Measured::new(history);
    for command in commands.into_values() {
        let first = &history.runs[command[0]];
        // A run that is wholly unreadable may be any command, so it is a night of its own.
        let is_known = first.command.is_some() || first.figure_count() > 0;
        match nights.last_mut().filter(|_| is_known) {
            Some(night)
                if same_time(history, &history.runs[night[0][0]], first)
                    && !measured.repeats(&command) =>
            {
                measured.add(&command);
                night.push(command);
            }
            _ => {
                measured = Measured::new(history);
                measured.add(&command);
                nights.push(vec![command]);
            }
        }
    }
    nights.into_iter().map(|commands| named(history, commands)).collect()
}

fn named(history: &History, commands: Vec<Vec<usize>>) -> Night {
    let runs = Vec::from_iter(commands.iter().flatten().map(|run| &history.runs[*run]));
    let holds_all = |folder: &&Path| runs.iter().all(|run| run.path.starts_with(folder));
    let below_root = runs[0].path.ancestors().take_while(|folder| *folder != history.root);
    let name = match below_root.filter(|folder| folder.file_name().is_some()).find(holds_all) {
        Some(folder) => folder,
        None if commands[0].len() > 1 => folder_of(history, runs[0]).unwrap_or(&runs[0].path),
        None => &runs[0].path,
    };
    Night { name: history.name_of(name), date: runs[0].date.clone(), commands }
}

fn folder_of<'a>(history: &History, run: &'a Entry) -> Option<&'a Path> {
    run.path.parent().filter(|parent| *parent != history.root)
}

fn same_time(history: &History, earlier: &Entry, later: &Entry) -> bool {
    match earlier.time().zip(later.time()) {
        Some((earlier, later)) => (0.0..NIGHT_SECONDS).contains(&(later - earlier)),
        None => folder_of(history, earlier).is_some_and(|f| later.path.parent() == Some(f)),
    }
}

/// For each run, whether a baseline starts with it.
///
/// An accepted folder may still grow, so only the first time that it measures something counts.
pub(crate) fn accepted_runs(history: &History, nights: &[Night]) -> Vec<bool> {
    let mut accepted = vec![false; history.runs.len()];
    for (_, name) in history.decisions.iter().filter(|(decision, _)| *decision == Decision::From) {
        let mut earlier = Measured::new(history);
        for command in nights.iter().flat_map(|night| &night.commands) {
            let mut inside = command.clone();
            inside.retain(|run| holds(&history.root, name, &history.runs[*run].path));
            if inside.iter().any(|run| history.runs[*run].figure_count() > 0) {
                let is_first = !earlier.repeats(&inside);
                inside.iter().for_each(|run| accepted[*run] |= is_first);
                earlier.add(&inside);
            }
        }
    }
    accepted
}

/// The runs of the last time that each command ran, unless it has been retired.
///
/// Only runs from position `first` on are considered.
pub(crate) fn latest_runs(
    history: &History,
    nights: &[Night],
    accepted: &[bool],
    first: usize,
) -> Vec<usize> {
    let mut later = Measured::new(history);
    let mut latest = Vec::new();
    // The subcommands whose runs of earlier nights are out of date. `None` stands for all.
    let mut closed: Vec<Option<&str>> = Vec::new();
    for night in nights.iter().rev().take(NIGHTS_TO_RETIRE) {
        let (later_commands, later_closed) = (later.commands.len(), closed.len());
        for command in night.commands.iter().rev() {
            let run = &history.runs[command[0]];
            let kind = run.command.map(|_| run.subcommand.as_str());
            let is_alike = |other: Option<&str>| kind.zip(other).is_none_or(|(a, b)| a == b);
            // A command that failed to start, perhaps for a typing mistake, is not expected again.
            let is_empty = command.iter().all(|run| history.runs[*run].figure_count() == 0);
            let mut next = later.commands[..later_commands].iter();
            let retired = (is_empty && next.any(|next| is_alike(Some(&next.subcommand))))
                || closed[..later_closed].iter().copied().any(is_alike);
            let is_latest = !retired && !later.supersedes(command);
            latest.extend(command.iter().filter(|run| is_latest && **run >= first));
            closed.extend(((is_latest && is_empty) || accepted[command[0]]).then_some(kind));
            // Once it is passed over, an empty run must not hide the night before it.
            if !(is_empty && retired) {
                later.add(command);
            }
        }
    }
    latest.sort_unstable();
    latest
}

/// What some commands have measured.
struct Measured<'a> {
    history: &'a History,
    series: Vec<bool>,
    /// Each command's first run.
    commands: Vec<&'a Entry>,
}

impl<'a> Measured<'a> {
    fn new(history: &'a History) -> Self {
        Self { history, series: vec![false; history.series.len()], commands: Vec::new() }
    }

    fn add(&mut self, command: &[usize]) {
        let runs = command.iter().map(|run| &self.history.runs[*run]);
        runs.flat_map(Entry::series).for_each(|series| self.series[series] = true);
        self.commands.push(&self.history.runs[command[0]]);
    }

    /// Whether those commands leave nothing of this one to judge. A check of a few links does not.
    fn supersedes(&self, command: &[usize]) -> bool {
        let run = &self.history.runs[command[0]];
        let is_same_job = |later: &&Entry| later.command == run.command || later.has_job_of(run);
        let mut series = command.iter().flat_map(|run| self.history.runs[*run].series());
        self.repeats(command)
            && (run.command.is_none()
                || self.commands.iter().any(is_same_job)
                || series.all(|series| self.series[series]))
    }

    /// Whether this is one of those commands again, or measures one of their series.
    fn repeats(&self, command: &[usize]) -> bool {
        let line = self.history.runs[command[0]].command;
        let runs = command.iter().map(|run| &self.history.runs[*run]);
        (line.is_some() && self.commands.iter().any(|known| known.command == line))
            || runs.flat_map(Entry::series).any(|series| self.series[series])
    }
}
