//! A cluster whose links follow a formula, with seeded noise.

use std::collections::BTreeMap;
use std::time::Duration;

use fabbench_accept::journal::Journal;
use fabbench_accept::{
    Backend, Batch, Entry, Evidence, Layout, Link, Metric, Plan, Preflight, Reading, Spec, Verdict,
    run,
};
use fabbench_inventory::Counters;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

pub const GBPS: f64 = 97.0;

pub fn names(hosts: usize) -> Vec<String> {
    (0..hosts).map(|host| format!("n{host}")).collect()
}

pub fn plan(layout: Layout) -> Plan {
    Plan {
        layout,
        spec: Spec::default(),
        transport: "simulation".into(),
        quick: false,
        duration: Duration::from_millis(1),
        soak: Duration::ZERO,
        oversubscribed: false,
        try_relaxed_ordering: true,
    }
}

pub fn plain(hosts: usize) -> Plan {
    plan(Layout::plain(names(hosts)))
}

/// What a link's speed may depend on.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub link: Link,
    pub batch: Batch,
    /// The links at work.
    pub links_in_use: usize,
}

pub struct Simulation<'a> {
    /// A direction's share of full speed. At zero it is broken, and below that it corrupts.
    speed: Box<dyn Fn(Conditions) -> f64 + 'a>,
    random: SmallRng,
    pub noise: f64,
    pub measurements: usize,
    /// The run is interrupted at this measurement.
    pub limit: usize,
    /// A host, and the measurement at which it dies.
    pub death: Option<(usize, usize)>,
    pub journal: Option<Journal>,
    /// A port, and its `symbol_error` before and after.
    pub errors: ((usize, usize), [u64; 2]),
}

impl<'a> Simulation<'a> {
    pub fn new(seed: u64, speed: impl Fn(Conditions) -> f64 + 'a) -> Self {
        Self {
            speed: Box::new(speed),
            random: SmallRng::seed_from_u64(seed),
            noise: 0.02,
            measurements: 0,
            limit: usize::MAX,
            death: None,
            journal: None,
            errors: ((0, 0), [0, 0]),
        }
    }

    pub fn run(&mut self, plan: &Plan) -> Evidence {
        let mut evidence = Evidence::new(plan.layout.hosts.len());
        let _ = run(plan, &mut evidence, self);
        evidence
    }

    /// The verdict, and each finding as its subject and direction.
    pub fn judge(&mut self, plan: &Plan) -> (String, Vec<String>, String) {
        let evidence = self.run(plan);
        let verdict = verdict(plan, &evidence);
        let text = fabbench_report::Findings::document(&verdict).text();
        (verdict.verdict.to_owned(), blamed(&verdict), text)
    }

    fn reading(&mut self, at: Conditions) -> Reading {
        let Conditions { link, batch, .. } = at;
        let [there, back] =
            [link, link.reversed()].map(|link| (self.speed)(Conditions { link, ..at }));
        let noise = 1.0 + self.noise * self.random.sample::<f64, _>(StandardNormal);
        match batch.metric {
            _ if there == 0.0 || back == 0.0 => Reading::Broken("no progress".into()),
            Metric::Integrity if there < 0.0 => Reading::Corrupt(link, "a wrong byte".into()),
            Metric::Integrity if back < 0.0 => {
                Reading::Corrupt(link.reversed(), "a wrong byte".into())
            }
            Metric::Latency | Metric::Tail => Reading::Latency(noise, 2.0 * noise),
            Metric::OneWay => Reading::Bandwidth(GBPS * there.abs() * noise),
            _ => Reading::Bandwidth(GBPS * (there.abs() + back.abs()) * noise),
        }
    }
}

pub fn verdict<'a>(plan: &'a Plan, evidence: &'a Evidence) -> Verdict<'a> {
    Verdict::new(plan, evidence, Preflight::default())
}

pub fn blamed(verdict: &Verdict) -> Vec<String> {
    let words = verdict.findings.iter().map(|finding| [&finding.subject, &finding.direction]);
    words.map(|words| fabbench_results::text::join(words, ", ")).collect()
}

pub fn touches(link: Link, host: usize) -> bool {
    link.from == host || link.to == host
}

impl Backend for Simulation<'_> {
    type Error = ();

    fn measure(&mut self, batch: Batch, links: &[Link]) -> Result<Vec<Option<Reading>>, ()> {
        self.measurements += 1;
        let dead = self.lost_hosts();
        let reading = |&link: &Link| {
            let lives = dead.iter().all(|(host, _)| !touches(link, *host));
            lives.then(|| self.reading(Conditions { link, batch, links_in_use: links.len() }))
        };
        let readings = links.iter().map(reading).collect();
        if self.measurements < self.limit { Ok(readings) } else { Err(()) }
    }

    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, ()> {
        let (faulty, counts) = self.errors;
        let reading = |port| {
            let count = if port == faulty { counts[self.measurements.min(1)] } else { 0 };
            (port, Counters([("symbol_error".to_owned(), count)].into()))
        };
        Ok((0..8)
            .flat_map(|host| [(host, 0), (host, 1)])
            .filter(|_| self.journal.is_none())
            .map(reading)
            .collect())
    }

    fn lost_hosts(&self) -> Vec<(usize, String)> {
        let died = self.death.filter(|&(_, at)| self.measurements >= at);
        Vec::from_iter(died.map(|(host, _)| (host, "it was killed".to_owned())))
    }

    fn save(&mut self, entries: &[Entry]) -> Result<(), ()> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.save(entries).map_err(drop))
    }

    fn progress(&mut self, _: &str, _: u64, _: u64) {}
}
