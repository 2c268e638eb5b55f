//! The run format, the readers and the statistics, through the crate's public interface.

mod comparing;
mod dirty;
mod false_passes;
mod formulas;
mod identity;
mod intervals;
mod log_modes;
mod logs;
mod nights;
mod printing;
mod saving;
mod simulation;
mod spreadsheets;
mod trends;
mod world;
