//! Whole acceptance runs on simulated clusters.

mod findings;
mod hardware;
mod resuming;
mod scale;
mod simulation;
mod specs;
