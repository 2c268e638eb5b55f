//! Safe, zero-copy messaging over ibverbs, PSM2, libfabric, shared memory and TCP.
//!
//! A [`Transport`] joins this rank to its peers by numbered *links*, and implements those of
//! [`Messaging`], [`Rma`] and [`Datagram`] that it can. Messages leave from and arrive in
//! [`Buffer`]s. No call blocks once the links are up, except the `wait_*` helpers, which take a
//! deadline.
#![warn(missing_docs)]

pub mod collective;
pub mod conformance;
pub mod foreign;
pub mod ofi;
pub mod psm2;
pub mod shm;
pub mod tcp;
pub mod verbs;

mod burst;
mod error;
mod mailbox;
mod memory;
mod transport;

pub use burst::Burst;
pub use error::{Error, ErrorKind, Result};
pub use mailbox::{Mailbox, ThreadMailbox, exchange, receive_letter, send_letter};
pub use memory::{Buffer, Exposed, Lent, Remote};
pub use transport::{
    Access, Arrival, Datagram, Description, Messaging, Received, Rma, Sent, Transport,
};
