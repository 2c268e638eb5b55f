//! `show`, `compare`, `trend`, `baseline` and `report`, on runs with known figures.

mod commands;
mod fixture;
mod measuring;
mod report;
#[path = "../support/mod.rs"]
pub mod support;
mod year;
