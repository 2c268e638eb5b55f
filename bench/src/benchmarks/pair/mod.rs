//! Tests between pairs of ranks.

pub mod figures;
mod in_flight;
pub mod launcher;
pub mod rank;
pub mod roles;
