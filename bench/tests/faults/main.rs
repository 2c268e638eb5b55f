//! fabbench as an unlucky user meets it: things break, neighbours share the hosts, runs are long.

#[path = "../support/mod.rs"]
pub mod support;

mod acceptance;
mod cases;
mod endurance;
mod field;
mod job;
mod sharing;
mod stage;
mod strike;
mod table;
mod verdict;
