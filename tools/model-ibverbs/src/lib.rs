//! A stand-in for `libibverbs.so.1` that moves real data between processes and refuses what an
//! InfiniBand adapter refuses. Tests reach it through the `fabbench-model` crate.
//!
//! The process that posts a request plays both adapters: it reads the responder's state from shared
//! records, checks the request against it, and copies the payload itself. So a transfer needs nothing
//! from the responder's threads. From the bottom up:
//!
//! - `world`, `shared`, `dma`, `signal`: configuration, shared records, copies, event pipes.
//! - `port`, `region`, `queues`, `endpoint`: the records, and what any process may do to them.
//! - `transition`, `request`, `transfer`: the rules for modifying, posting and delivering.
//! - `pair`, `adapter`: what only the owning process knows, and the thread that retries.
//! - `abi`: the exported C functions.

mod abi;
mod adapter;
mod dma;
mod endpoint;
mod pair;
mod port;
mod queues;
mod region;
mod request;
mod shared;
mod signal;
mod transfer;
mod transition;
mod world;
