//! What timed loops are made of: the clock, message contents, and the costs of a round.

pub mod meter;
pub mod payload;
pub mod progress;
pub mod timer;
