//! `fabbench p2p` as users run it, on this host and on the adapter model.

#[path = "../support/mod.rs"]
pub mod support;

mod arguments;
mod gpu;
mod intervals;
mod kubernetes;
mod model;
mod one_host;
mod pairs;
mod perftest;
mod saved;
mod selftest;
mod summary;
