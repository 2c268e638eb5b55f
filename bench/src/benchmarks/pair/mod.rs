//! Tests between pairs of ranks.

pub mod figures;
pub mod launcher;
pub mod rank;
pub mod roles;
