//! `show`, `compare`, `trend` and `report`, on runs with known figures.

mod commands;
mod fixture;
mod report;
#[path = "../support/mod.rs"]
pub mod support;
