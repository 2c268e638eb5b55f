//! A kernel driver and a ConnectX adapter, in a library that is preloaded beneath the real
//! libibverbs and libmlx5. Tests reach it through the `fabbench-model` crate.
//!
//! The process that posts a request plays both adapters: it reads the responder's state from shared
//! records, checks the request against it, and copies the payload itself. So a transfer needs nothing
//! from the responder's threads. From the bottom up:
//!
//! - `process`, `shared`, `dma`, `events`: configuration, shared records, copies, event pipes.
//! - `rings`: the queues that libmlx5 keeps in the program's memory.
//! - `port`, `gpu`, `region`, `queues`, `endpoint`: the records, and what any process may do to them.
//! - `transition`, `request`, `transfer`: the rules for modifying, posting and delivering.
//! - `timing`: the shorter way for a host that moves no data.
//! - `pair`, `adapter`: what only the owning process knows, and the thread that retries.
//! - `doorbells`: runs the adapter after each post and before each poll.
//! - `kernel`, `syscalls`: the driver's commands, and the C library's functions that carry them.

mod adapter;
mod dma;
mod doorbells;
mod endpoint;
mod events;
mod gpu;
mod kernel;
mod pair;
mod port;
mod process;
mod queues;
mod region;
mod request;
mod rings;
mod shared;
mod syscalls;
mod timing;
mod transfer;
mod transition;
