//! Whole acceptance runs on simulated clusters.

mod counters;
mod findings;
mod gpus;
mod hardware;
mod one_host;
mod paths;
mod rails;
mod repairs;
mod resuming;
mod scale;
mod simulation;
mod soak;
mod specs;
mod switches;
mod topology_files;
