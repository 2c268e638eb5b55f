//! Tests in which all of a job's ranks work together, and each sample is the slowest rank's time.

pub mod collective;
pub mod exchange;
pub mod extremes;
mod launcher;
pub mod rank;
pub mod runner;
mod starts;

pub use launcher::AllRanksBenchmark;
