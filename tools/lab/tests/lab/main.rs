//! Shows that the lab is what other tests take it to be.

mod cluster;
mod guests;

use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(120);
