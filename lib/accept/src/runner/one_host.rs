//! The check of a single host: each adapter sends to another, or else to itself.

use std::collections::BTreeSet;

use super::{Backend, Runner};
use crate::suspects::ATTEMPTS;
use crate::thresholds::Thresholds;
use crate::{Entry, Link, Metric, Reading, Stage};

/// From the port of one rail to that of another.
type Way = (usize, usize);

impl<B: Backend> Runner<'_, B> {
    /// One transfer at a time, since adapters may share a PCIe link.
    pub(super) fn check_one_host(&mut self) -> Result<(), B::Error> {
        let rails = self.plan.layout.rails.len();
        let neighbours = self.find_neighbours()?;
        let (mut tried, mut passed) = (BTreeSet::new(), Vec::<Way>::new());
        let mut checked = BTreeSet::new();
        for rail in 0..rails {
            self.backend.progress("ports", rail as u64, rails as u64);
            let own = neighbours.iter().filter(|&&(one, other)| one == rail || other == rail);
            let mut partners = Vec::from_iter(own.map(|(one, other)| one + other - rail));
            partners.resize(partners.len().max(1), rail);
            // A second partner shows which end is slow.
            for sends in [true, false] {
                for &partner in &partners {
                    let is_done = |&(from, to): &Way| rail == if sends { from } else { to };
                    let way = if sends { (rail, partner) } else { (partner, rail) };
                    if !passed.iter().any(is_done) && tried.insert(way) {
                        passed.extend(self.test_way(Metric::OneWay, way)?.then_some(way));
                    }
                }
            }
            for &partner in &partners {
                let way = (rail.min(partner), rail.max(partner));
                if checked.contains(&rail) {
                    break;
                } else if self.test_way(Metric::Integrity, way)? {
                    checked.extend([rail, partner]);
                }
            }
        }
        Ok(())
    }

    /// Tries each port with the next one, in as few steps as possible: where ports do not reach
    /// each other, each step costs a time-out.
    fn find_neighbours(&mut self) -> Result<Vec<Way>, B::Error> {
        let rails = &self.plan.layout.rails;
        let alike = |&(one, other): &Way| rails[one].class == rails[other].class;
        let count = if rails.len() > 2 { rails.len() } else { rails.len().saturating_sub(1) };
        let ways = (0..count).map(|rail| (rail, (rail + 1) % rails.len())).filter(alike);
        let mut steps: [Vec<Way>; 3] = Default::default();
        for (one, other) in ways {
            steps[if one % 2 == other % 2 { 2 } else { one % 2 }].push((one, other));
        }
        let mut neighbours = Vec::new();
        for ways in steps.into_iter().filter(|ways| !ways.is_empty()) {
            let batch = self.batch(Metric::Latency, Stage::Recheck);
            let ends = self.backend.measure_within_host(batch, &ways)?.into_iter().zip(ways);
            let works =
                ends.filter(|(end, _)| end.as_ref().is_some_and(|end| !end.reading.is_broken()));
            neighbours.extend(works.map(|(_, way)| way));
        }
        Ok(neighbours)
    }

    /// Returns whether an attempt passed.
    fn test_way(&mut self, metric: Metric, rails: Way) -> Result<bool, B::Error> {
        let ends =
            [rails.0, rails.1].map(|rail| Thresholds::new(self.plan, self.evidence, rail, metric));
        // The slower port sets the rate.
        let passes = |reading: &Reading| {
            !matches!(reading, Reading::Corrupt(..))
                && ends
                    .iter()
                    .any(|end| end.accepts(Link { rail: end.rail, from: 0, to: 0 }, reading))
        };
        for number in 0..ATTEMPTS {
            let batch = self.attempt(metric, Stage::Retest, number);
            let Some(end) = self.backend.measure_within_host(batch, &[rails])?.pop().flatten()
            else {
                break;
            };
            let passed = passes(&end.reading);
            if passed || end.reading.figure(metric).is_none() || number + 1 == ATTEMPTS {
                self.record(vec![Entry::WithinHost { metric, rails, reading: end.reading }])?;
                return Ok(passed);
            }
        }
        Ok(false)
    }
}
