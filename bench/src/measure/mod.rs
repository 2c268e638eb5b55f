//! What timed loops are made of: the clock, message contents and places, and the costs of a round.

pub mod layout;
pub mod meter;
pub mod payload;
pub mod timer;
