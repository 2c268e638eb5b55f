//! Tests every link of a cluster and names the part at fault. Nothing here touches a fabric.
//!
//! A [`Plan`] says what to measure on a [`Layout`] of hosts and rails. [`conduct`] has a [`Rig`]
//! measure it and retest the suspects, which fills an [`Evidence`]. A [`Verdict`] judges that.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod bar;
mod campaign;
mod causes;
mod evidence;
mod heat;
mod inquiry;
pub mod journal;
mod layout;
pub mod physics;
mod plan;
mod spec;
mod verdict;

pub use campaign::{Order, Rig, conduct};
pub use evidence::{Entry, Evidence, Link, Outcome, Setting, Test};
pub use layout::{Layout, Port, Rail};
pub use plan::{MOST_HOSTS, Plan};
pub use spec::Spec;
pub use verdict::{Circumstances, Finding, Part, Verdict};
