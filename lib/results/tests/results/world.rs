//! Made-up runs with known truth.

use std::path::Path;

use fabbench_results::history::History;
use fabbench_results::{Error, Host, Row, Run, RunInfo, SampleKind};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Gamma;
use serde_json::json;

/// Reads text as if it were a file.
pub fn open(content: impl AsRef<[u8]>) -> Result<Run, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    Run::open(file.path())
}

/// Eight tests of 25 sizes: even tests measure latency, odd ones bandwidth.
pub fn row(series: usize, slowness: f64) -> Row {
    let (test, size_bytes) = (series / 25, 1 << (series % 25));
    let row =
        Row { test: format!("test{test}"), transport: "rc".into(), size_bytes, ..Row::default() };
    match test % 2 {
        0 => Row { sample: Some(SampleKind::HalfRoundTrip), p50_us: Some(10.0 * slowness), ..row },
        _ => Row { sample: Some(SampleKind::Window), bandwidth_mb_s: Some(1e3 / slowness), ..row },
    }
}

pub fn run(name: &str, boot: &str, rows: Vec<Row>) -> Run {
    let host =
        Host { name: "a".into(), boot_id: boot.into(), kernel: "6.1".into(), ..Host::default() };
    let plan = json!({ "sizes": "all" });
    let info = RunInfo {
        complete: true,
        invocation: boot.into(),
        hosts: vec![host],
        plan,
        ..RunInfo::default()
    };
    Run { path: Path::new(name).to_owned(), info, rows }
}

/// A seeded source of skewed noise, part of which all series of a run share.
pub struct World {
    rng: SmallRng,
    pub series: usize,
    /// Standard deviations, as fractions.
    pub run_noise: f64,
    pub boot_noise: f64,
    /// The share of the variance that all series have in common.
    pub shared: f64,
    pub skewness: f64,
    boots: usize,
}

impl World {
    pub fn new(seed: u64, run_noise: f64) -> Self {
        let rng = SmallRng::seed_from_u64(seed);
        Self { rng, series: 200, run_noise, boot_noise: 0.0, shared: 0.5, skewness: 1.0, boots: 0 }
    }

    pub fn factors(&mut self, noise: f64) -> Vec<f64> {
        let shape = 4.0 / self.skewness.powi(2);
        let gamma = Gamma::new(shape, 1.0).unwrap();
        let mut draw = || (self.rng.sample(gamma) - shape) / shape.sqrt();
        let common = draw() * self.shared.sqrt();
        (0..self.series)
            .map(|_| 1.0 + noise * (common + draw() * (1.0 - self.shared).sqrt()))
            .collect()
    }

    /// The repeats of one new boot, each series slowed by `slowness`.
    pub fn boot(&mut self, repeats: usize, slowness: impl Fn(usize) -> f64) -> Vec<Run> {
        self.boots += 1;
        let of_boot = self.factors(self.boot_noise);
        let mut repeat = |index: usize| {
            let of_run = self.factors(self.run_noise);
            let rows = (0..self.series).map(|s| row(s, slowness(s) * of_boot[s] * of_run[s]));
            let name = format!("night{}-{index}", self.boots);
            run(&name, &format!("boot{}", self.boots), rows.collect())
        };
        (0..repeats).map(&mut repeat).collect()
    }

    pub fn side(
        &mut self,
        boots: usize,
        repeats: usize,
        slowness: impl Fn(usize) -> f64,
    ) -> History {
        History::of((0..boots).flat_map(|_| self.boot(repeats, &slowness)))
    }
}

pub fn steady(_series: usize) -> f64 {
    1.0
}

/// Slows one series in twenty.
pub fn ten_slower(by: f64) -> impl Fn(usize) -> f64 {
    move |series| if series % 20 == 0 { 1.0 + by } else { 1.0 }
}
