//! InfiniBand, RoCE and iWARP through libibverbs.
//!
//! [`RcTransport`] and [`UdTransport`] choose ports and addresses, and manage the queues. They are
//! built on the safe wrappers here, which can be used alone. Every object keeps those that it was
//! made from alive, so they can be dropped in any order.
//!
//! # Messages over RC
//! ```no_run
#![doc = include_str!("../../examples/rc.rs")]
//! ```
//!
//! # Writes between two hosts
//! ```no_run
#![doc = include_str!("../../examples/write.rs")]
//! ```
//!
//! # A datagram, with the wrappers alone
//! ```no_run
#![doc = include_str!("../../examples/datagram.rs")]
//! ```

pub mod state;

mod adapter;
mod adapters;
mod chain;
mod completion;
mod config;
mod create;
mod device;
mod discovery;
mod domain;
mod gpu;
mod handle;
mod names;
mod path;
mod pcie;
mod port;
mod post;
mod provider;
mod queue_pair;
mod rc;
mod receive;
mod request;
mod send_backlog;
mod slots;
mod ud;

pub use completion::{Completion, CompletionQueue, Receipt};
pub use config::Config;
pub use create::QueueOptions;
pub use device::{Device, ports};
pub use discovery::reachable_ports;
pub use domain::{AddressHandle, MemoryOptions, ProtectionDomain};
pub use names::Event;
pub use path::Path;
pub use port::{Gid, Network, Port, PortState};
pub use queue_pair::{Endpoint, QueuePair};
pub use rc::RcTransport;
pub use receive::{ReceiveQueue, SharedReceiveQueue};
pub use ud::{GRH_LEN, UdTransport};
