//! A cluster whose links follow a formula, with seeded noise and a clock of its own.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use fabbench_accept::journal::Journal;
use fabbench_accept::{
    Backend, Batch, Continuation, Entry, Evidence, Layout, Link, Measurement, Metric, Plan,
    Reading, Remarks, SavedRun, Stage, Verdict, run,
};
use fabbench_inventory::Counters;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use tempfile::TempDir;

pub const GBPS: f64 = 97.0;
pub const START: &str = "2027-03-01T08:00:00Z";

pub fn names(hosts: usize) -> Vec<String> {
    (0..hosts).map(|host| format!("n{host}")).collect()
}

pub fn plan(layout: Layout) -> Plan {
    Plan {
        layout,
        transport: "simulation".into(),
        duration: Duration::from_millis(200),
        try_strict_ordering: true,
        try_writes: true,
        ..Plan::default()
    }
}

pub fn plain(hosts: usize) -> Plan {
    plan(Layout::plain(names(hosts), |_| None))
}

/// What a link's speed may depend on. Within one host, the link's ends are two rails.
#[derive(Clone, Copy)]
pub struct Conditions<'a> {
    pub link: Link,
    pub batch: Batch,
    /// All links that are measured with it.
    pub links: &'a [Link],
    /// Since the start of the run.
    pub time: Duration,
    /// Since the start of the soak; zero before it.
    pub soaked: Duration,
}

type Formula<'a, T> = Box<dyn Fn(Conditions) -> T + 'a>;

/// A verdict's word, each finding as its subject and direction, and all that is printed.
pub type Judged = (String, Vec<String>, String);

pub struct Simulation<'a> {
    /// A direction's share of full speed. At zero it is broken, and below that it corrupts.
    speed: Formula<'a, f64>,
    pub latency: Formula<'a, f64>,
    pub longest_wait: Formula<'a, Duration>,
    random: SmallRng,
    pub noise: f64,
    pub start: SystemTime,
    pub time: Duration,
    soak_start: Option<Duration>,
    /// How much longer than asked each measurement takes.
    pub slowness: f64,
    pub estimates: Vec<(Duration, Duration)>,
    pub measurements: usize,
    /// The run is interrupted at this measurement.
    pub limit: usize,
    /// A host, and the measurement at which it dies.
    pub death: Option<(usize, usize)>,
    journal: Option<Journal>,
    ports: Vec<(usize, usize)>,
    /// A port, a counter, and its values before and after.
    pub counter: ((usize, usize), &'static str, [u64; 2]),
    /// Every port's counters that do not grow.
    pub still_counters: Counters,
}

impl<'a> Simulation<'a> {
    pub fn new(seed: u64, speed: impl Fn(Conditions) -> f64 + 'a) -> Self {
        Self {
            speed: Box::new(speed),
            latency: Box::new(|_| 1.0),
            longest_wait: Box::new(|_| Duration::ZERO),
            random: SmallRng::seed_from_u64(seed),
            noise: 0.02,
            start: humantime::parse_rfc3339(START).unwrap(),
            time: Duration::ZERO,
            soak_start: None,
            slowness: 1.0,
            estimates: Vec::new(),
            measurements: 0,
            limit: usize::MAX,
            death: None,
            journal: None,
            ports: Vec::new(),
            counter: ((0, 0), "symbol_error", [0, 0]),
            still_counters: Counters::default(),
        }
    }

    pub fn healthy() -> Self {
        Self::new(1, |_| 1.0)
    }

    pub fn run(&mut self, plan: &Plan) -> Evidence {
        self.run_from(plan, Evidence::new(plan.layout.hosts.len()))
    }

    pub fn run_from(&mut self, plan: &Plan, mut evidence: Evidence) -> Evidence {
        let hosts = (0..plan.layout.hosts.len()).filter(|host| !plan.absent.contains(host));
        let ports = |host| plan.layout.ports_of(host).map(move |(rail, _)| (host, rail));
        self.ports = hosts.flat_map(ports).collect();
        let _ = run(plan, &mut evidence, self);
        evidence
    }

    pub fn judge(&mut self, plan: &Plan) -> Judged {
        judged(plan, &self.run(plan))
    }

    /// Runs with a journal, and returns its folder too.
    pub fn save(&mut self, plan: &Plan) -> (Judged, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        self.journal = Some(Journal::create(folder.path(), plan).unwrap());
        (self.judge(plan), folder)
    }

    /// Continues a saved run a day later.
    pub fn continue_run(&mut self, earlier: &Continuation) -> (Judged, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::create(folder.path(), &earlier.plan).unwrap();
        let evidence = earlier.replay(&mut journal).unwrap();
        (self.journal, self.start) = (Some(journal), self.start + Duration::from_secs(24 * 3600));
        (judged(&earlier.plan, &self.run_from(&earlier.plan, evidence)), folder)
    }

    pub fn resume(&mut self, folder: &TempDir, plan: &Plan) -> Judged {
        self.continue_run(&SavedRun::open(folder.path()).unwrap().resume(plan.clone()).unwrap()).0
    }

    fn measurement(&mut self, at: Conditions) -> Measurement {
        let (link, back) = (at.link, Conditions { link: at.link.reversed(), ..at });
        let [there, back] = [at, back].map(&self.speed);
        let noise = 1.0 + self.noise * self.random.sample::<f64, _>(StandardNormal);
        let reading = match at.batch.metric {
            _ if there == 0.0 || back == 0.0 => Reading::Broken("no progress".into()),
            Metric::Integrity if there < 0.0 => Reading::Corrupt(link, "a wrong byte".into()),
            Metric::Integrity if back < 0.0 => {
                Reading::Corrupt(link.reversed(), "a wrong byte".into())
            }
            Metric::Latency | Metric::Tail => {
                let latency = (self.latency)(at) * noise;
                Reading::Latency(latency, 2.0 * latency)
            }
            Metric::OneWay => Reading::Bandwidth(GBPS * there.abs() * noise),
            _ => Reading::Bandwidth(GBPS * (there.abs() + back.abs()) * noise),
        };
        Measurement { reading, longest_wait: (self.longest_wait)(at) }
    }
}

pub fn verdict<'a>(plan: &'a Plan, evidence: &'a Evidence) -> Verdict<'a> {
    Verdict::new(plan, evidence, Remarks::default())
}

pub fn judged(plan: &Plan, evidence: &Evidence) -> Judged {
    let verdict = verdict(plan, evidence);
    let words = verdict.findings.iter().map(|finding| [&finding.subject, &finding.direction]);
    let blamed = words.map(|words| fabbench_results::text::join(words, ", ")).collect();
    let text = fabbench_report::Findings::document(&verdict).text();
    (verdict.verdict.to_owned(), blamed, text)
}

/// Checks the findings, and that all the phrases are printed. No finding means a pass.
#[track_caller]
pub fn assert_judged((verdict, blamed, text): &Judged, expected: &[&str], phrases: &[&str]) {
    assert_eq!(blamed, expected, "{text}");
    assert_eq!(verdict, if expected.is_empty() { "pass" } else { "fail" }, "{text}");
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in {text}"));
}

#[track_caller]
pub fn assert_incomplete((verdict, _, text): &Judged, phrase: &str) {
    assert!(verdict == "incomplete" && text.contains(phrase), "{text}");
}

pub fn slow_if(slow: bool) -> f64 {
    if slow { 0.7 } else { 1.0 }
}

pub fn dead_if(dead: bool) -> f64 {
    if dead { 0.0 } else { 1.0 }
}

impl Backend for Simulation<'_> {
    type Error = ();

    fn measure(&mut self, batch: Batch, links: &[Link]) -> Result<Vec<Option<Measurement>>, ()> {
        self.measurements += 1;
        if batch.stage == Stage::Soak {
            self.soak_start.get_or_insert(self.time);
        }
        self.time += batch.time.mul_f64(self.slowness);
        let (time, lost) = (self.time, self.lost_hosts());
        let soaked = self.soak_start.map_or(Duration::ZERO, |start| time - start);
        let measure = |&link: &Link| {
            let lives = lost.iter().all(|(host, _)| !link.touches(*host));
            lives.then(|| self.measurement(Conditions { link, batch, links, time, soaked }))
        };
        let measurements = links.iter().map(measure).collect();
        if self.measurements < self.limit { Ok(measurements) } else { Err(()) }
    }

    fn measure_within_host(
        &mut self,
        batch: Batch,
        rails: &[(usize, usize)],
    ) -> Result<Vec<Option<Measurement>>, ()> {
        self.measure(
            batch,
            &Vec::from_iter(rails.iter().map(|&(from, to)| Link { rail: 0, from, to })),
        )
    }

    fn counters(&mut self) -> Result<BTreeMap<(usize, usize), Counters>, ()> {
        let (faulty, name, counts) = self.counter;
        let reading = |&port: &(usize, usize)| {
            let count = if port == faulty { counts[self.measurements.min(1)] } else { 0 };
            let mut counters = self.still_counters.clone();
            counters.0.insert(name.to_owned(), count);
            (port, counters)
        };
        Ok(self.ports.iter().map(reading).collect())
    }

    fn lost_hosts(&self) -> Vec<(usize, String)> {
        let died = self.death.filter(|&(_, at)| self.measurements >= at);
        Vec::from_iter(died.map(|(host, _)| (host, "it was killed".to_owned())))
    }

    fn save(&mut self, entries: &[Entry]) -> Result<(), ()> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.save(entries).map_err(drop))
    }

    fn progress(&mut self, _: &str, _: u64, _: u64) {}

    fn revise_estimate(&mut self, remaining: Duration) {
        self.estimates.push((self.time, remaining));
    }

    fn now(&self) -> SystemTime {
        self.start + self.time
    }
}
