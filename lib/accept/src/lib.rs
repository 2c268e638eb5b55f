//! Tests every link of a cluster and names the part at fault. Nothing here touches a fabric.
//!
//! A [`Plan`] says what to measure on a [`Layout`] of hosts and rails. [`run`] has a [`Backend`]
//! measure it and retest the suspects, which fills an [`Evidence`]. A [`Verdict`] judges that.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod causes;
mod evidence;
mod heat_map;
pub mod journal;
mod layout;
pub mod line_rate;
mod plan;
mod runner;
mod spec;
mod suspects;
mod thresholds;
mod verdict;

pub use evidence::{Entry, Evidence, Link, Metric, Reading, Stage};
pub use layout::{Layout, Port, Rail};
pub use plan::{MOST_HOSTS, Plan, tournament_pairs, tournament_rounds};
pub use runner::{Backend, Batch, run};
pub use spec::Spec;
pub use verdict::{Finding, Part, Preflight, Verdict};
