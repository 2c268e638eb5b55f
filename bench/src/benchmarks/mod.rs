//! The benchmarks, in two timing engines, and the conformance checks.
//!
//! In [`pair`], one rank of each pair times the exchange. In [`all_ranks`], an iteration lasts until
//! its last rank ends. Each has a launcher's side, which the driver runs, and a rank's side.

pub mod all_ranks;
pub mod checks;
pub mod figures;
mod lateness;
pub mod layout;
pub mod pair;

use crate::control::Rank;
use crate::measure::meter::Meter;
use fabbench_fabric::{Description, Result};

/// Serves requests on a transport that it owns. This is the last dynamic call before a timed loop.
pub type Serve<Q, A> = Box<dyn FnMut(&mut Rank, &mut Meter, Q) -> Result<A>>;

/// A rank's open links.
pub struct Connection<Q, A> {
    pub description: Description,
    pub serve: Serve<Q, A>,
}
