//! The columns of `results.csv`.

use serde::Serialize;

use crate::cell::{Cell, Notation};
use crate::{Conditions, Memory, SampleKind};

/// Declares the columns once, for the struct, the header, the writer and the reader.
macro_rules! columns {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {
        /// The figures of one series. What does not apply is `None` or empty.
        #[derive(Debug, Clone, Default, PartialEq, Serialize)]
        pub struct Row {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Row {
            /// The header of `results.csv`.
            pub const COLUMNS: &[&str] = &[$(stringify!($name)),*];

            pub(crate) const SETTERS: &[Setter] = &[$(|row, text, notation| {
                Cell::from_cell(text, notation).map(|value| row.$name = value)
            }),*];

            pub(crate) fn cells(&self) -> Vec<String> {
                vec![$(self.$name.to_cell()),*]
            }
        }
    };
}

/// Reads one cell into a row, or says what the cell should have held.
pub(crate) type Setter = fn(&mut Row, &str, Notation) -> Result<(), &'static str>;

columns! {
    /// The test's name.
    test: String,
    /// The transport's name.
    transport: String,
    /// The operation.
    op: String,
    /// A collective's algorithm.
    algorithm: String,
    /// How many ranks took part.
    ranks: Option<u64>,
    /// The sending host.
    src: String,
    /// The receiving host.
    dst: String,
    /// The message size.
    size_bytes: u64,
    /// Samples in all rounds.
    samples: Option<u64>,
    /// The shortest sample.
    min_us: Option<f64>,
    /// The median sample.
    p50_us: Option<f64>,
    /// The mean sample.
    mean_us: Option<f64>,
    /// The 99th percentile, from 100 samples on.
    p99_us: Option<f64>,
    /// The 99.9th percentile, from 1000 samples on.
    p999_us: Option<f64>,
    /// The longest sample.
    max_us: Option<f64>,
    /// Payload that arrived, in 10^6 bytes per second.
    bandwidth_mb_s: Option<f64>,
    /// Messages that arrived, per second.
    messages_per_s: Option<f64>,
    /// Messages that never arrived.
    lost: Option<u64>,
    /// The kernel release.
    kernel: String,
    /// The device.
    device: String,
    /// The device's firmware.
    firmware: String,
    /// The user's label.
    label: String,
    /// What one sample times.
    sample: Option<SampleKind>,
    /// Messages in a window.
    window: Option<u64>,
    /// The conditions in words, for people. Rows are never matched by it.
    method: String,
    /// How payloads were checked.
    verify: String,
    /// How many rounds were measured.
    rounds: Option<u64>,
    /// The range of the rounds' figures, over their mean.
    spread_pct: Option<f64>,
    /// CPU use; 100 is one busy core.
    cpu_pct: Option<f64>,
    /// Bandwidth as a share of the line rate.
    line_rate_pct: Option<f64>,
    /// Counters that grew, as `name=growth` or `name=unknown`, separated by spaces.
    counters: String,
    /// The average of the ranks' means: what OSU and IMB report.
    rank_avg_us: Option<f64>,
    /// The lowest of the ranks' means.
    rank_min_us: Option<f64>,
    /// The highest of the ranks' means.
    rank_max_us: Option<f64>,
    /// A collective's bandwidth, scaled to the load on one link.
    bus_bandwidth_mb_s: Option<f64>,
    /// A rank that was late in most rounds.
    late_rank: Option<u64>,
    /// The median of the same probe with the load off.
    idle_p50_us: Option<f64>,
    /// The median under load over the idle one.
    slowdown: Option<f64>,
    /// The program that measured the row.
    tool: String,
    /// The tag of the row's histograms in `latency.hlog`.
    hlog_tag: String,
    /// Anything else that defines the figure.
    conditions: Conditions,
    /// Where the buffers are.
    memory: Memory,
    /// Messages kept in flight. Rows are never matched by it.
    in_flight: Option<u64>,
    /// How much of a non-blocking collective was hidden behind computation.
    overlap_pct: Option<f64>,
    /// From such a collective's start to its end, with the computation.
    overall_us: Option<f64>,
    /// That computation.
    compute_us: Option<f64>,
    /// Iterations in which a rank missed the common start.
    late_starts: Option<u64>,
    /// The most by which a rank's clock was found to differ from the common one.
    clock_error_us: Option<f64>,
    /// The standard deviation of the samples.
    stdev_us: Option<f64>,
    /// The bandwidth of the best round.
    peak_mb_s: Option<f64>,
    /// A pair's bytes by the data counters of a port, as a share of the payload.
    port_data_pct: Option<f64>,
    /// For one interval of a run: when it ended, in seconds from the start of the first.
    time_s: Option<f64>,
}

impl Row {
    /// fabbench's name for the test, whichever tool ran it.
    pub fn common_test(&self) -> &str {
        crate::catalog::find(&self.test).map_or(&self.test, |test| test.name)
    }

    /// The bandwidth in 10^9 bits a second.
    pub fn bandwidth_gbit_s(&self) -> Option<f64> {
        self.bandwidth_mb_s.map(|mb_s| mb_s / crate::formulas::MB_S_PER_GBIT_S)
    }

    /// Gb/s for a stream, else the median in microseconds.
    pub fn main_figure(&self) -> Option<f64> {
        if self.is_stream() { self.bandwidth_gbit_s() } else { self.p50_us }
    }

    /// Whether bandwidth, and not latency, is what the series is about.
    pub fn is_stream(&self) -> bool {
        self.sample == Some(SampleKind::Window)
    }

    /// The series in words, without its size and algorithm: `bw rc write a -> b`.
    pub fn title(&self) -> String {
        let who = match (self.src.as_str(), self.dst.as_str(), self.ranks) {
            ("", "", Some(ranks)) => format!("{ranks} ranks"),
            ("", "", None) => String::new(),
            (src, dst, _) => format!("{src} -> {dst}"),
        };
        let words = [&self.test, &self.transport, &self.op, &who, &self.memory.describe()];
        crate::text::join(words, " ")
    }
}
