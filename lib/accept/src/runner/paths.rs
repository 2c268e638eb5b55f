//! Finds one bad path among equal ones on RoCE, where switches choose a path by the flow label.

use super::{Backend, Runner};
use crate::causes::{Cause, Location};
use crate::suspects::{is_settled, sample_links};
use crate::thresholds::Thresholds;
use crate::{Batch, Entry, Stage};

/// With two equal paths, every other label leads back to the bad one.
const OTHER_LABELS: u8 = 12;

impl<B: Backend> Runner<'_, B> {
    /// Tries a cause's failing links with other flow labels. If one then passes, no port is at
    /// fault. Returns whether one did.
    pub(super) fn try_other_paths(
        &mut self,
        thresholds: &Thresholds,
        cause: &Cause,
    ) -> Result<bool, B::Error> {
        let (metric, usual) = (thresholds.metric, self.batch(thresholds.metric, Stage::Recheck));
        let mut links = sample_links(self.evidence, metric, cause);
        links.retain(|&link| {
            is_settled(self.evidence.cell(metric, link))
                && self.plan.flow_label(usual, link).is_some()
        });
        links.retain(|_| !matches!(cause.location, Location::Everywhere | Location::EqualPaths));
        for (path, &link) in (1..=OTHER_LABELS).zip(links.iter().cycle()) {
            let other = Batch { path: Some(path), ..usual };
            let end = self.measure(other, vec![link])?.pop();
            let passed = end.filter(|(_, end)| thresholds.accepts(link, &end.reading));
            let labels = self.plan.flow_label(usual, link).zip(self.plan.flow_label(other, link));
            if let Some((bad, good)) = labels.filter(|_| passed.is_some()) {
                self.record(vec![Entry::BadPath { metric, link, bad, good }])?;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
