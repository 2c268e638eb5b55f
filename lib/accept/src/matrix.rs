//! One metric of every link of a rail.

use crate::evidence::Time;
use crate::{Link, Metric, Reading, Stage, Tuning};

/// A row with more cells than this is indexed by host. A quick run's rows stay below it.
const MOST_SPARSE_CELLS: usize = 32;
/// A tuning is credited with a figure only if it improved it by this factor, which noise does not.
const TUNING_GAIN: f32 = 1.1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Untested,
    Measured,
    /// It has never given a figure.
    Broken,
    Corrupt,
}

/// One metric of one link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cell {
    /// The figure of the first pass, or zero.
    pub first: f32,
    pub best: f32,
    /// When it was last measured.
    pub time: Time,
    pub state: State,
    pub retests: u8,
    /// How many of the retests were alone.
    pub alone: u8,
    /// What a retest needed to reach the best figure.
    pub tuning: Tuning,
}

impl Cell {
    pub fn update(&mut self, metric: Metric, stage: Stage, tuning: Tuning, reading: &Reading) {
        self.retests = self.retests.saturating_add(u8::from(stage != Stage::FirstPass));
        self.alone = self.alone.saturating_add(u8::from(stage == Stage::Retest));
        let Some(figure) = reading.figure(metric).map(|figure| figure as f32) else {
            if self.state != State::Measured {
                self.state = if reading.is_broken() { State::Broken } else { State::Corrupt };
            }
            return;
        };
        if stage == Stage::FirstPass {
            self.first = figure;
        } else if self.state == State::Measured && figure > self.best * TUNING_GAIN {
            self.tuning = tuning;
        }
        if self.state != State::Measured || (figure < self.best) == metric.is_latency() {
            (self.best, self.state) = (figure, State::Measured);
        }
    }
}

/// The cells of one sending host.
#[derive(Clone, Debug, Default)]
struct Row {
    cells: Vec<Cell>,
    /// The receiving host of each cell. Empty once `cells` is indexed by host.
    hosts: Vec<usize>,
}

impl Row {
    fn index(&self, host: usize) -> Option<usize> {
        match self.hosts.len() < self.cells.len() {
            true => Some(host),
            false => self.hosts.iter().position(|&other| other == host),
        }
    }

    fn cell_mut(&mut self, host: usize, hosts: usize) -> &mut Cell {
        let index = self.index(host).unwrap_or_else(|| {
            if self.cells.len() < MOST_SPARSE_CELLS {
                self.cells.push(Cell::default());
                self.hosts.push(host);
                return self.cells.len() - 1;
            }
            let sparse = std::mem::replace(&mut self.cells, vec![Cell::default(); hosts]);
            let known = std::mem::take(&mut self.hosts).into_iter().zip(sparse);
            known.for_each(|(host, cell)| self.cells[host] = cell);
            host
        });
        &mut self.cells[index]
    }
}

#[derive(Debug)]
pub(crate) struct Matrix {
    rail: usize,
    rows: Vec<Row>,
}

impl Matrix {
    pub fn new(rail: usize, hosts: usize) -> Self {
        Self { rail, rows: vec![Row::default(); hosts] }
    }

    pub fn get(&self, link: Link) -> Cell {
        let row = &self.rows[link.from];
        row.index(link.to).map_or_else(Cell::default, |index| row.cells[index])
    }

    pub fn get_mut(&mut self, link: Link) -> &mut Cell {
        let hosts = self.rows.len();
        self.rows[link.from].cell_mut(link.to, hosts)
    }

    pub fn tested(&self) -> impl Iterator<Item = (Link, Cell)> {
        self.rows.iter().enumerate().flat_map(move |(from, row)| {
            let cells = row.cells.iter().enumerate();
            cells.filter(|(_, cell)| cell.state != State::Untested).map(move |(index, cell)| {
                let to = row.hosts.get(index).copied().unwrap_or(index);
                (Link { rail: self.rail, from, to }, *cell)
            })
        })
    }

    pub fn measured(&self) -> impl Iterator<Item = (Link, Cell)> {
        self.tested().filter(|(_, cell)| cell.state == State::Measured)
    }
}
