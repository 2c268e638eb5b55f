//! A cluster whose links follow a formula, with seeded noise.

use std::collections::BTreeMap;
use std::time::Duration;

use fabbench_accept::journal::Journal;
use fabbench_accept::{
    Circumstances, Entry, Evidence, Layout, Link, Order, Outcome, Plan, Rig, Spec, Test, Verdict,
    conduct,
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
        crowded: false,
        may_relax: true,
    }
}

pub fn plain(hosts: usize) -> Plan {
    plan(Layout::plain(names(hosts)))
}

/// What a link's speed may depend on.
#[derive(Clone, Copy)]
pub struct Moment {
    pub link: Link,
    pub order: Order,
    /// The links at work.
    pub company: usize,
}

pub struct Simulation<'a> {
    /// A direction's share of full speed. At zero it is broken, and below that it corrupts.
    speed: Box<dyn Fn(Moment) -> f64 + 'a>,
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
    pub fn new(seed: u64, speed: impl Fn(Moment) -> f64 + 'a) -> Self {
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
        let _ = conduct(plan, &mut evidence, self);
        evidence
    }

    /// The verdict, and each finding as its subject and direction.
    pub fn judge(&mut self, plan: &Plan) -> (String, Vec<String>, String) {
        let evidence = self.run(plan);
        let verdict = verdict(plan, &evidence);
        let text = fabbench_report::Findings::document(&verdict).text();
        (verdict.verdict.to_owned(), blamed(&verdict), text)
    }

    fn outcome(&mut self, moment: Moment) -> Outcome {
        let Moment { link, order, .. } = moment;
        let [there, back] =
            [link, link.reversed()].map(|link| (self.speed)(Moment { link, ..moment }));
        let noise = 1.0 + self.noise * self.random.sample::<f64, _>(StandardNormal);
        match order.test {
            _ if there == 0.0 || back == 0.0 => Outcome::Broken("no progress".into()),
            Test::Integrity if there < 0.0 => Outcome::Corrupt(link, "a wrong byte".into()),
            Test::Integrity if back < 0.0 => {
                Outcome::Corrupt(link.reversed(), "a wrong byte".into())
            }
            Test::Latency | Test::Tail => Outcome::Latency(noise, 2.0 * noise),
            Test::OneWay => Outcome::Bandwidth(GBPS * there.abs() * noise),
            _ => Outcome::Bandwidth(GBPS * (there.abs() + back.abs()) * noise),
        }
    }
}

pub fn verdict<'a>(plan: &'a Plan, evidence: &'a Evidence) -> Verdict<'a> {
    Verdict::new(plan, evidence, Circumstances::default())
}

pub fn blamed(verdict: &Verdict) -> Vec<String> {
    let words = verdict.findings.iter().map(|finding| [&finding.subject, &finding.direction]);
    words.map(|words| fabbench_results::text::join(words, ", ")).collect()
}

pub fn touches(link: Link, host: usize) -> bool {
    link.from == host || link.to == host
}

impl Rig for Simulation<'_> {
    type Error = ();

    fn measure(&mut self, order: Order, links: &[Link]) -> Result<Vec<Option<Outcome>>, ()> {
        self.measurements += 1;
        let dead = self.dead();
        let outcome = |&link: &Link| {
            let lives = dead.iter().all(|(host, _)| !touches(link, *host));
            lives.then(|| self.outcome(Moment { link, order, company: links.len() }))
        };
        let outcomes = links.iter().map(outcome).collect();
        if self.measurements < self.limit { Ok(outcomes) } else { Err(()) }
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

    fn dead(&self) -> Vec<(usize, String)> {
        let died = self.death.filter(|&(_, at)| self.measurements >= at);
        Vec::from_iter(died.map(|(host, _)| (host, "it was killed".to_owned())))
    }

    fn keep(&mut self, entries: &[Entry]) -> Result<(), ()> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.keep(entries).map_err(drop))
    }

    fn progress(&mut self, _: &str, _: u64, _: u64) {}
}
