//! Tests every link of a cluster and names the part at fault. Nothing here touches a fabric.
//!
//! A [`Plan`] says what to measure on a [`Layout`] of hosts and rails, with their [`Wiring`] if it
//! is known. [`run`] has a [`Backend`] measure it and retest the suspects, which fills an
//! [`Evidence`]. A [`Verdict`] judges that. A [`SavedRun`] can be resumed, or continued after a repair.
//! A [`Summary`] holds the rows of a run of `p2p` to the same limits.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod all_reduce;
mod causes;
mod evidence;
mod gpu;
mod heat_map;
mod input;
pub mod journal;
mod layout;
pub mod line_rate;
mod matrix;
mod measurement;
mod plan;
mod resume;
mod runner;
mod spec;
mod summary;
mod suspects;
mod thresholds;
mod topology;
mod verdict;

pub use all_reduce::{AllReduce, test_all_reduce};
pub use evidence::{Entry, Evidence, Time};
pub use gpu::{GpuEnd, GpuOutcome, GpuPath, GpuResult};
pub use journal::SavedRun;
pub use layout::{Layout, Port, Rail};
pub use measurement::{Batch, Link, Measurement, Metric, Reading, Stage, Tuning};
pub use plan::{MOST_HOSTS, Plan, tournament_pairs, tournament_rounds};
pub use resume::Continuation;
pub use runner::{Backend, run};
pub use spec::Spec;
pub use summary::{Conclusion, Ports, Summary};
pub use topology::{Topology, Wiring};
pub use verdict::{Finding, Part, Remarks, Verdict};
