use std::fs;
use std::path::Path;

use fabbench_model_spec::{Event, Kind, Rule};

/// What happened on a fabric. Each process records its first 100 events of each kind.
#[derive(Clone, Debug)]
pub struct Report {
    /// The events, oldest first.
    pub events: Vec<Event>,
}

impl Report {
    pub(crate) fn read(file: &Path) -> Self {
        let text = fs::read_to_string(file).expect("the fabric's event file");
        Self {
            events: text
                .lines()
                .map(|line| serde_json::from_str(line).expect("an event"))
                .collect(),
        }
    }

    /// The rules that were broken, in order, with immediate repeats left out.
    pub fn broken_rules(&self) -> Vec<Rule> {
        let rule =
            |event: &Event| if let Kind::Broke(rule) = event.kind { Some(rule) } else { None };
        let mut rules: Vec<Rule> = self.events.iter().filter_map(rule).collect();
        rules.dedup();
        rules
    }

    /// How many events of this kind were recorded.
    pub fn count(&self, kind: Kind) -> usize {
        self.events.iter().filter(|event| event.kind == kind).count()
    }

    /// Panics, with the particulars, if a rule was broken or an RC receiver was not ready.
    #[track_caller]
    pub fn assert_clean(&self) {
        let wrong = |event: &&Event| matches!(event.kind, Kind::Broke(_) | Kind::ReceiverNotReady);
        let first: Vec<&Event> = self.events.iter().filter(wrong).take(10).collect();
        assert!(first.is_empty(), "the adapter model objects: {first:#?}");
    }
}
