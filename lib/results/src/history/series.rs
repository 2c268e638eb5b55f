//! A series' identity across runs, and the figures that are followed.

use serde::{Deserialize, Serialize};

use crate::text::{join, size};
use crate::{Condition, Conditions, Memory, Row, SampleKind, catalog};

/// What must agree for two rows to be measurements of the same thing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeriesId {
    /// The program that measured it.
    pub tool: String,
    /// The test's name.
    pub test: String,
    /// The transport's name.
    pub transport: String,
    /// The operation.
    pub op: String,
    /// A collective's algorithm.
    pub algorithm: String,
    /// How many ranks took part.
    pub ranks: Option<u64>,
    /// The sending host.
    pub src: String,
    /// The receiving host.
    pub dst: String,
    /// The device and label, where nothing else tells a run's rows apart.
    pub variant: String,
    /// What one sample times.
    pub sample: Option<SampleKind>,
    /// Messages in a window, unless fabbench chose their number.
    pub window: Option<u64>,
    /// Anything else that defines the figure.
    pub conditions: Conditions,
    /// Where the buffers are.
    pub memory: Memory,
    /// The message size.
    pub size_bytes: u64,
}

impl SeriesId {
    /// A row's series, with its device and label as the `variant` if asked.
    pub fn of(row: &Row, with_variant: bool) -> Self {
        Self {
            tool: if row.tool.is_empty() { "fabbench" } else { &row.tool }.into(),
            test: row.test.clone(),
            transport: row.transport.to_lowercase(),
            op: row.op.to_lowercase(),
            algorithm: row.algorithm.clone(),
            ranks: row.ranks,
            src: row.src.clone(),
            dst: row.dst.clone(),
            variant: if with_variant { join([&row.device, &row.label], " ") } else { "".into() },
            sample: row.sample,
            window: row.window.filter(|_| !row.conditions.contains(&Condition::DefaultWindow)),
            conditions: row.conditions.clone(),
            memory: row.memory,
            size_bytes: row.size_bytes,
        }
    }

    /// The same series between any hosts.
    #[must_use]
    pub fn without_pair(self) -> Self {
        Self { src: String::new(), dst: String::new(), ..self }
    }

    /// The series in words, without its size.
    pub fn title(&self) -> String {
        let who = match join([&self.src, &self.dst], " -> ") {
            pair if pair.is_empty() => self.ranks.map(|n| format!("{n} ranks")).unwrap_or(pair),
            pair => pair,
        };
        let Self { test, transport, op, algorithm, variant, .. } = self;
        join([test, transport, op, algorithm, &who, &self.memory.describe(), variant], " ")
    }

    /// The series in words, with its size.
    pub fn name(&self) -> String {
        format!("{}, size {}", self.title(), size(self.size_bytes))
    }

    /// fabbench's name for the test, whichever tool ran it.
    pub fn common_test(&self) -> &str {
        catalog::find(&self.test).map_or(&self.test, |test| test.name)
    }

    /// Whether bandwidth, and not latency, is what the series is about.
    pub fn is_stream(&self) -> bool {
        self.sample == Some(SampleKind::Window)
    }

    /// The step between two neighbouring values that the tool can print near this one.
    pub(crate) fn resolution(&self, metric: Metric, value: f64) -> f64 {
        const HUNDREDTH_GBIT_IN_MB: f64 = 1.25;
        match (self.tool.as_str(), metric) {
            ("fabbench", Metric::Bandwidth) => 0.0,
            ("fabbench", _) => 0.001,
            ("perftest", Metric::Bandwidth) if value % HUNDREDTH_GBIT_IN_MB == 0.0 => {
                HUNDREDTH_GBIT_IN_MB
            }
            ("nccl-tests", Metric::Bandwidth) => 10.0,
            _ => 0.01,
        }
    }
}

/// A figure of a series.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Metric {
    /// The median time.
    Median,
    /// The mean time; for collectives, the average of the ranks' means.
    Mean,
    /// The 99th percentile.
    P99,
    /// The 99.9th percentile.
    #[strum(to_string = "p99.9")]
    P999,
    /// Payload per second.
    Bandwidth,
    /// The time of a non-blocking collective with computation, which grows as overlap is lost.
    Overall,
}

impl Metric {
    pub(crate) const ALL: [Self; 6] =
        [Self::Median, Self::Mean, Self::P99, Self::P999, Self::Bandwidth, Self::Overall];

    /// The unit of its values.
    pub fn unit(self) -> &'static str {
        if self == Self::Bandwidth { "MB/s" } else { "us" }
    }

    /// The figures to judge, of those that are present. The first is the series' main one.
    ///
    /// Each comes with whether it is secondary: so unsteady that only a very large change counts.
    pub(crate) fn judged(present: impl Fn(Self) -> bool) -> Vec<(Self, bool)> {
        let has_median = present(Self::Median);
        let centre = if has_median { Self::Median } else { Self::Mean };
        let primary =
            [centre, Self::P99, Self::Bandwidth, Self::Overall].map(|metric| (metric, false));
        let secondary = has_median.then_some(Self::Mean).into_iter().chain([Self::P999]);
        let all = primary.into_iter().chain(secondary.map(|metric| (metric, true)));
        all.filter(|(metric, _)| present(*metric)).collect()
    }

    /// A row's value, if it has one that means something.
    pub(super) fn of(self, row: &Row) -> Option<f64> {
        // The time of a window says nothing that its bandwidth does not.
        let time = |value: Option<f64>| value.filter(|micros| !row.is_stream() && *micros > 0.0);
        // Other tools print 0.00 for what is merely too small for two decimals.
        let measured = matches!(row.tool.as_str(), "" | "fabbench") && row.size_bytes > 0;
        match self {
            Self::Median => time(row.p50_us),
            Self::Mean => time(row.rank_avg_us.or(row.mean_us)),
            Self::P99 => time(row.p99_us),
            Self::P999 => time(row.p999_us),
            Self::Overall => time(row.overall_us),
            Self::Bandwidth => row.bandwidth_mb_s.filter(|mb_s| measured || *mb_s > 0.0),
        }
    }

    /// A value on the scale of the statistics: logarithmic, and higher is worse.
    pub(crate) fn cost(self, value: f64) -> f64 {
        // A link that carried nothing must count as slow, not vanish from the comparison.
        const LEAST_VALUE: f64 = 1e-9;
        value.max(LEAST_VALUE).ln() * self.worse_sign()
    }

    pub(crate) fn raw(self, cost: f64) -> f64 {
        (cost * self.worse_sign()).exp()
    }

    /// The value of a cost, rounded for output.
    pub(crate) fn value(self, cost: f64) -> f64 {
        let value = self.raw(cost);
        crate::formulas::tidy(value).unwrap_or(value)
    }

    /// The change of the value, in percent, for a change of cost.
    pub(crate) fn percent(self, cost_change: f64) -> f64 {
        ((cost_change * self.worse_sign()).exp_m1() * 1e5).round() / 1e3 + 0.0
    }

    /// The smallest changes of cost that matter, for the better and for the worse.
    pub(crate) fn least_changes(self, threshold_pct: f64, secondary: bool) -> [f64; 2] {
        let share = threshold_pct / 100.0;
        let (down, up) = (-(-share.min(1.0)).ln_1p(), share.ln_1p());
        let factor: f64 = match self {
            Self::Mean if secondary => 2.0,
            Self::P999 => 10.0,
            _ => 1.0,
        };
        let changes = if self == Self::Bandwidth { [up, down] } else { [down, up] };
        changes.map(|change| change.max(factor.ln()))
    }

    fn worse_sign(self) -> f64 {
        if self == Self::Bandwidth { -1.0 } else { 1.0 }
    }
}
