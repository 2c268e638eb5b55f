//! What fabbench does with measurements. Nothing here knows a fabric.
//!
//! A timed loop fills a [`Recorder`]. Its [`Samples`] go into a [`Round`], and the rounds of a
//! [`Series`] become one [`Row`], which a [`RunWriter`] saves and a [`Printer`] shows.
//! [`Run::open`] reads it back, and reads other tools' logs. A [`history::History`] holds many
//! runs, for [`compare`] and [`trend`].
//!
//! ```
//! use fabbench_results::{Recorder, Round, Row, Series};
//!
//! let mut recorder = Recorder::new();
//! recorder.record_picos(1_250_000);
//! let series = Series { test: "latency".into(), size_bytes: 8, ..Series::default() };
//! let row = Row::of(&series, &[Round::new(recorder.samples())]);
//! assert_eq!(row.p50_us, Some(1.25));
//! ```
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod baseline;
mod catalog;
mod cell;
mod changes;
pub mod compare;
mod conditions;
mod error;
mod formulas;
pub mod history;
mod info;
mod intervals;
mod memory;
mod print;
mod read;
mod replace;
mod row;
mod samples;
mod series;
mod stats;
pub mod text;
pub mod trend;
mod wide;
mod writer;

pub use catalog::NCCL_TESTS;
pub use changes::{Change, changes};
pub use conditions::{Condition, Conditions};
pub use error::Error;
pub use info::{FORMAT_VERSION, Host, LostHost, RunInfo};
pub use intervals::Intervals;
pub use memory::{Memory, MemoryKind};
pub use print::{Format, Perftest, PerftestFigure, PerftestStyle, Printer, write_out};
pub use read::{Curve, Run, TimePoint, Timeline, curves, timelines};
pub use replace::replace_file;
pub use row::Row;
pub use samples::{Recorder, Samples};
pub use series::{Overlap, Round, SampleKind, Series, Traffic};
pub use writer::RunWriter;

/// The file of a run that holds one row per series.
pub const RESULTS_FILE: &str = "results.csv";
/// The file of a run that holds one histogram per series and round.
pub const HISTOGRAM_FILE: &str = "latency.hlog";
/// The file of a run with `--interval` that holds one row per link and interval.
pub const INTERVALS_FILE: &str = "intervals.csv";
/// The file of a run that holds its plan, hosts and outcome.
pub const INFO_FILE: &str = "run.json";
