//! Runs a benchmark.

pub mod sweep;
