//! Whole acceptance runs on simulated clusters.

mod blaming;
mod contracts;
mod physics;
mod resuming;
mod scale;
mod simulation;
