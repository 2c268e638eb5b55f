//! What a round costs besides time: CPU, and the growth of its port's counters.

use fabbench_fabric::Description;
use fabbench_inventory::{Counters, default_root};
use fabbench_results::Round;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Time in timed loops, and how much of it a rank was running.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CpuUse {
    pub running: Duration,
    pub wall: Duration,
}

impl CpuUse {
    pub fn share(self) -> f64 {
        self.running.div_duration_f64(self.wall.max(Duration::from_nanos(1)))
    }
}

/// One rank's costs in one round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Costs {
    pub cpu: CpuUse,
    /// `None` where the growth is unknown.
    pub counters: BTreeMap<String, Option<u64>>,
    /// The growth of the port's data counters.
    pub port_bytes: Option<u64>,
}

impl Costs {
    /// Gives a round its busiest rank's CPU share, its first rank's time, and the growth on all ports.
    pub fn add_to(&self, round: &mut Round) {
        round.cpu_share = Some(round.cpu_share.unwrap_or(0.0).max(self.cpu.share()));
        round.port_bytes.extend(self.port_bytes);
        round.loop_time.get_or_insert(self.cpu.wall);
        round.count(&self.counters);
    }
}

/// A port's error counters, and its bytes.
type Reading = (Counters, Option<u64>);

/// Lives in a rank for as long as its links.
#[derive(Default)]
pub struct Meter {
    port: Option<(String, u8)>,
    /// The end of one round is the start of the next, since a reading can take milliseconds.
    last: Option<Reading>,
    cpu: CpuUse,
}

impl Meter {
    pub fn new(link: &Description) -> Self {
        Self { port: link.device.clone().zip(link.port), last: None, cpu: CpuUse::default() }
    }

    /// Call before a round's barrier, on the one rank for each port that reads its counters.
    pub fn watch_counters(&mut self) {
        if self.last.is_none() {
            self.last = self.read();
        }
    }

    /// Runs a timed loop.
    pub fn time<R>(&mut self, timed: impl FnOnce() -> R) -> R {
        let (started, cpu_before) = (Instant::now(), cpu_time());
        let result = timed();
        self.cpu =
            CpuUse { running: cpu_time().saturating_sub(cpu_before), wall: started.elapsed() };
        result
    }

    /// Call once the round is over on all ranks.
    pub fn costs(&mut self) -> Costs {
        let before = self.last.take();
        self.last = before.as_ref().and_then(|_| self.read());
        let mut costs = Costs { cpu: self.cpu, ..Costs::default() };
        if let Some((before, after)) = before.as_ref().zip(self.last.as_ref()) {
            let growth = Counters::growth(&before.0, &after.0).into_iter();
            costs.counters = growth.map(|growth| (growth.name, growth.by)).collect();
            costs.port_bytes = after.1.zip(before.1).and_then(|(new, old)| new.checked_sub(old));
        }
        costs
    }

    fn read(&self) -> Option<Reading> {
        let ((device, port), root) = (self.port.as_ref()?, default_root());
        Some((Counters::read(&root, device, *port), Counters::data_bytes(&root, device, *port)))
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
