//! Tests between pairs of ranks, where one rank of each pair times the exchange.

mod in_flight;
mod launcher;
pub mod plan;
pub mod rank;
pub mod roles;

pub use launcher::PairBenchmark;
